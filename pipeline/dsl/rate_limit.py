"""`RateLimit`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from ops.calls.limits import Priced, too_costly
from ops.calls.permits import Lane, Limit
from pipeline.dsl import checks


class RateLimit:
    """Allows at most `count` calls, or that much cost, in any `per` seconds.

    Give it to `map` and its relatives as `limit=`, or `acquire` it yourself. Any stages, pipelines
    and tasks of one process may share it, on any event loops. Stages take turns with one another
    and with the tasks, so none is starved, and nor is a large cost by small ones.

    >>> requests, tokens = RateLimit(50), RateLimit(90_000, per=60)
    >>> texts = Dataset.from_iterable(["to be", "or not"])
    >>> list(texts.map(str.upper, limit=[requests, tokens.by(len)]))
    ['TO BE', 'OR NOT']
    """

    def __init__(self, count: float, per: checks.Seconds = 1.0) -> None:
        if not checks.real("count", count):
            raise ValueError("count must be more than 0. To hold all calls back, use pause().")
        limit = Limit(float(count), checks.seconds("per", per, positive=True))
        self._priced = Priced(limit, None)
        self._tasks = Lane([limit])

    async def acquire(self, cost: float = 1) -> None:
        """Wait until there is room for `cost`, and take it. Callers are served in order.

        One that is cancelled takes nothing, and those behind it move up.

        >>> asyncio.run(RateLimit(100).acquire(30))
        """
        limit = self._priced.limit
        if not limit.can_hold(cost := checks.real("cost", cost)):
            raise too_costly(limit, cost)
        (await self._tasks.acquire({limit: cost})).end()

    def pause(self, seconds: checks.Seconds) -> None:
        """Let nothing through for so long, from any thread. A longer pause stays as it is."""
        self._priced.limit.pause(checks.seconds("seconds", seconds))

    def by(self, cost_func: Callable[..., float | Awaitable[float]]) -> RateLimit:
        """The same limit, of which a stage takes `cost_func(element)` for each attempt.

        For `map_batch` that is the sum over the batch. An element that costs more than `count`
        fails with `ValueError`, as it could never be let through.
        """
        other = object.__new__(type(self))
        other._priced = Priced(self._priced.limit, checks.function("cost_func", cost_func))
        other._tasks = self._tasks
        return other

    def __repr__(self) -> str:
        return repr(self._priced)

    def __copy__(self) -> RateLimit:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> RateLimit:
        return self

    def __reduce__(self) -> NoReturn:
        self._priced.limit.__reduce__()
