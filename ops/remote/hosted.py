"""An actor that lives in a Ray actor, and the handle through which any process calls it."""

import asyncio
import functools
import inspect
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import astuple
from types import MethodType
from typing import Any, cast

from ops.remote import wire
from ops.remote.pool import Answer
from ops.remote.ray_actor import RayActor
from ops.remote.shards import Shards
from ops.state.actor import Actor, ActorStats, BlockingActor, blocking
from ops.state.lookup_table import LookupTable


class Home:
    """What runs in the Ray actor: an ordinary actor, or one shard of a table."""

    _actor: Actor[Any]

    async def handle(self, method: str, data: bytes = b"") -> Answer:
        """Call a method. An error is a value, since Ray would wrap it."""
        if method == "ping":
            return "value", None
        try:
            args, kwargs = pickle.loads(data)
            if method == "settle":
                self._actor, result = args[0]._restored(args[1]), None
            else:
                result = await getattr(self._actor, method)(*args, **kwargs)
            return "value", (wire.dumps(result), self._actor.stats())
        except BaseException as error:  # A `CancelledError` too, which Ray would take for a death.
            return "error", wire.pack_error(error)


class Hosted(Actor[Any]):
    """Has the methods of the actor whose `settings` it was given, and passes their calls on."""

    def __init__(self, cls: type[Actor[Any]], settings: Any, homes: list[RayActor]) -> None:
        self._empty = empty = cls._empty_like(settings)
        super().__init__(empty._store, empty._name)
        vars(self)["_kind"] = empty._kind
        self._settings = settings
        self._homes = homes
        self._stats = [empty.stats()] * len(homes)
        self._shards = Shards(cast(LookupTable, empty), len(homes)) if len(homes) > 1 else None

    def __repr__(self) -> str:
        return f"<hosted {super().__repr__()[1:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Hosted, (type(self._empty), self._settings, self._homes)

    def __getattr__(self, name: str) -> Any:
        method = getattr(type(vars(self).get("_empty")), name, None)
        if not inspect.iscoroutinefunction(method):
            raise AttributeError(f"a hosted actor has no attribute {name!r}")
        return MethodType(_forwarding(method), self)

    @functools.cached_property
    def sync(self) -> "BlockingHosted":
        """The same methods as blocking calls, for any thread."""
        return BlockingHosted(self)

    def stats(self) -> ActorStats:
        """The counters that came with the last answer of each shard. This never waits."""
        totals = map(sum, zip(*map(astuple, self._stats), strict=True))
        return type(self._stats[0])(*totals)

    async def _settle(self, state: Any) -> None:
        """Make each home hold its part of `state`."""
        await self._send_state("settle", state, type(self._empty))

    async def _export_state(self) -> Any:
        answers = await self._gather("_export_state", self._to_all())

        def load() -> object:
            states = [pickle.loads(answer) for answer in answers]
            return states[0] if self._shards is None else self._shards.join_states(states)

        return await self._client.run(load)

    async def _import_state(self, state: Any) -> None:
        self._check_state(state)
        await self._send_state("_import_state", state)

    async def _send_state(self, method: str, state: Any, *before: Any) -> None:
        def pack() -> dict[int, bytes]:
            parts = [state] if self._shards is None else self._shards.split_state(state)
            return {i: wire.dumps(((*before, part), {})) for i, part in enumerate(parts)}

        await self._gather(method, await self._client.run(pack))

    def _to_all(self) -> dict[int, bytes]:
        return dict.fromkeys(range(len(self._homes)), wire.dumps(((), {})))

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._shards is None:
            [answer] = await self._gather(method, {0: wire.dumps((args, kwargs))})
            return pickle.loads(answer)
        messages, join = getattr(self._shards, method)(*args, **kwargs)
        packed = {shard: wire.dumps((part, {})) for shard, part in messages.items()}
        return join([pickle.loads(answer) for answer in await self._gather(method, packed)])

    async def _gather(self, method: str, messages: dict[int, bytes]) -> list[bytes]:
        # All are sent before the first wait, so that a cancellation cannot come between them.
        sent = {shard: self._homes[shard].send(method, data) for shard, data in messages.items()}
        answers = {shard: await self._wait(future) for shard, future in sent.items()}
        results = []
        for shard, (kind, content) in answers.items():
            if kind == "lost":
                raise RuntimeError(
                    f"{self!r} is gone, with its contents: its `async with` has ended, or its "
                    f"process has died. Ray says: {content}"
                )
            if kind == "error":
                raise wire.unpack_error(content)
            result, self._stats[shard] = content
            results.append(result)
        return results

    async def _wait(self, future: Future[Answer]) -> Answer:
        return future.result() if self._client.blocks else await asyncio.wrap_future(future)


class BlockingHosted(BlockingActor[Any]):
    """What `sync` of a hosted actor is."""

    def __getattr__(self, name: str) -> Any:
        method = getattr(vars(self).get("_actor"), name)
        if name.startswith("_") or not inspect.iscoroutinefunction(method):
            raise AttributeError(f"a hosted actor has no attribute {name!r}")
        return MethodType(blocking(cast(MethodType, method).__func__), self)


@functools.cache
def _forwarding(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `Hosted` with the name, signature and docstring of `method`."""

    @functools.wraps(method)
    async def call(self: Hosted, /, *args: Any, **kwargs: Any) -> Any:
        return await self._call(method.__name__, *args, **kwargs)

    return call
