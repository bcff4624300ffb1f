"""The operators that leave elements as they are, and decide when and whether they pass."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ops.operators.cache import Cache, Memory
from ops.operators.ignore_errors import IgnoreErrors
from ops.operators.prefetch import Prefetch
from ops.operators.progress import Progress, bar_class, expected_length
from ops.operators.tap import Tap, Tapped
from ops.operators.throttle import Allowance, Throttle
from ops.runtime import AUTOTUNE, MAX_BYTES
from pipeline.dsl import checks
from pipeline.dsl.base import Base, T, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class Flow(Base[T]):
    def prefetch(
        self, buffer_size: int = AUTOTUNE, *, max_bytes: int = MAX_BYTES, name: str | None = None
    ) -> Dataset[T]:
        """Work ahead of the consumer, by up to `buffer_size` elements and about `max_bytes`.

        An empty buffer admits an element of any size. An error waits in its place in the order.

        >>> list(Dataset.range(3).prefetch(2))
        [0, 1, 2]
        """
        size = checks.tunable("buffer_size", buffer_size, least=0)
        max_bytes = checks.integer("max_bytes", max_bytes, least=1)
        return self._then(declare("prefetch", name), Prefetch, size, max_bytes)

    def cache(
        self,
        filename: str | os.PathLike[str] | None = None,
        name: str | None = None,
        *,
        allow_pickle: bool = False,
    ) -> Dataset[T]:
        """Keep the elements of the first pass that ends without an error, for all later passes.

        In memory they are kept as they are, so do not change them in place downstream. The local
        file `filename` appears only when it is complete, and from then on is read in place of
        the input, in any process: delete it when the input changes. It holds what a checkpoint
        can, and other objects with `allow_pickle`.

        >>> calls = []
        >>> cached = Dataset.range(2).map(calls.append).cache()
        >>> len(list(cached.repeat(3))), calls
        (6, [0, 1])
        """
        label = declare("cache", name)
        if filename is None or filename == "":
            return self._then(label, Cache, Memory())
        from ops.operators.file_cache import FileCache, memory_of  # It is slow to import.

        path = checks.local_path("filename", filename)
        return self._then(label, FileCache, memory_of(path), path, allow_pickle)

    def ignore_errors(
        self,
        *types: type[BaseException],
        log_warning: bool = False,
        on_error: Callable[[Any, Any], object] | None = None,
        max_errors: int | None = None,
        name: str | None = None,
    ) -> Dataset[T]:
        """Drop the elements that failed anywhere upstream with one of `types`, or any `Exception`.

        `on_error(error, element)` gets the input of the stage that failed, or `None` if that was
        a source. `log_warning` logs each error to the logger "pipeline". Once `max_errors` have
        been dropped, further ones are raised. A fault of the run is never dropped, nor an
        `ImportError` unless you name that type.

        >>> list(Dataset.from_iterable(["1", "x", "3"]).map(int).ignore_errors(ValueError))
        [1, 3]
        """
        types = checks.error_types("types", types) or (Exception,)
        handler = checks.optional_function("on_error", on_error, unpack=False)
        most = checks.optional_integer("max_errors", max_errors, least=0)
        label = declare("ignore_errors", name)
        return self._then(label, IgnoreErrors, types, handler, log_warning, most)

    def throttle(
        self, count: int, per: checks.Seconds = 1.0, *, name: str | None = None
    ) -> Dataset[T]:
        """Let at most `count` elements pass in any `per` seconds.

        >>> list(Dataset.range(3).throttle(100))
        [0, 1, 2]
        """
        count = checks.integer("count", count, least=1)
        per = checks.seconds("per", per, positive=True)
        return self._then(declare("throttle", name), Throttle, count, per, Allowance())

    def tap(
        self, branch: Callable[[Dataset[T]], Dataset[Any]], *, name: str | None = None
    ) -> Dataset[T]:
        """Also feed every element to the pipeline that `branch` builds, and drain that.

        The slower of the two sets the pace. An error in the branch is raised to the consumer,
        and the stream ends only when the branch has. Both sides get the same objects.

        >>> seen = []
        >>> list(Dataset.range(3).tap(lambda copy: copy.map(seen.append))), seen
        ([0, 1, 2], [0, 1, 2])
        """
        checks.function("branch", branch)
        tapped = Tapped(declare("tapped", None), (), self._op.properties)
        built = branch(self._of(tapped))
        if not isinstance(built, Base):
            raise TypeError(f"branch must return a Dataset, not a {type(built).__name__}")
        if sum(op is tapped for op in built._op.walk()) != 1:
            raise ValueError("branch must build on the dataset that it is given, exactly once")
        return self._of(Tap(declare("tap", name), (self._op, built._op), tapped))

    def progress(
        self, description: str | None = None, *, total: int | None = None, name: str | None = None
    ) -> Dataset[T]:
        """Show a progress bar on standard error. It needs the extra `progress`.

        It shows a percentage and the time left if `total` is given, or if it is known how many
        elements there will be when none fails.
        """
        bar_class()
        given = checks.optional_integer("total", total, least=0)
        total = expected_length(self._op) if given is None else given
        is_estimate = given is None and total is not None and self._op.properties.cardinality < 0
        return self._then(declare("progress", name), Progress, description, total, is_estimate)
