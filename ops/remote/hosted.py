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
from ops.remote.shard_router import ShardRouter
from ops.state.actor import Actor, ActorStats, BlockingActor, blocking
from ops.state.lookup_table import LookupTable
from ops.state.store import State


class ActorHost:
    """What runs in the Ray actor: an ordinary actor, or one shard of a table."""

    _actor: Actor[Any]

    async def handle(self, method: str, data: bytes = b"") -> Answer:
        """Call a method of the actor with the pickled `(args, kwargs)` in `data`.

        The answer holds the pickled result and the actor's statistics. An error is returned, not
        raised, since Ray would wrap it in a class of its own. Two requests are no methods: "ping"
        shows that the process is up, and "create" makes the actor from a class and a state.
        """
        if method == "ping":
            return "value", None
        try:
            args, kwargs = pickle.loads(data)
            if method == "create":
                self._actor, result = args[0]._restored(args[1]), None
            else:
                result = await getattr(self._actor, method)(*args, **kwargs)
            return "value", (wire.dumps(result), self._actor.stats())
        except BaseException as error:  # A `CancelledError` too, which Ray would take for a death.
            return "error", wire.pack_error(error)


class HostedActor(Actor[Any]):
    """A proxy for an actor of class `cls`, which passes every call on to its `hosts`.

    `settings` is the state of an empty actor like the remote one. From it, the proxy makes a local
    one, which checks arguments and states without a round trip.
    """

    def __init__(self, cls: type[Actor[Any]], settings: Any, hosts: list[RayActor]) -> None:
        self._empty = empty = cls._empty_like(settings)
        super().__init__(empty._store, empty._name)
        vars(self)["_kind"] = empty._kind
        self._settings = settings
        self._hosts = hosts
        self._stats = [empty.stats()] * len(hosts)
        self._router = ShardRouter(cast(LookupTable, empty), len(hosts)) if len(hosts) > 1 else None

    def __repr__(self) -> str:
        return f"<hosted {super().__repr__()[1:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedActor, (type(self._empty), self._settings, self._hosts)

    def __getattr__(self, name: str) -> Any:
        # Not `self._empty`, which would come back here for ever while that is not yet set.
        method = getattr(type(vars(self).get("_empty")), name, None)
        if not inspect.iscoroutinefunction(method):
            raise AttributeError(f"a hosted actor has no attribute {name!r}")
        return MethodType(_forwarding(method), self)

    @functools.cached_property
    def sync(self) -> "BlockingHostedActor":
        """The same methods as blocking calls, for any thread."""
        return BlockingHostedActor(self)

    def stats(self) -> ActorStats:
        """The counters that came with the last answer of each shard. This never waits."""
        totals = map(sum, zip(*map(astuple, self._stats), strict=True))
        return type(self._stats[0])(*totals)

    async def _create_remotely(self, state: State) -> None:
        """Have each host create its actor, from its part of `state`."""
        await self._send_state("create", state, type(self._empty))

    async def _export_state(self) -> Any:
        no_arguments = dict.fromkeys(range(len(self._hosts)), wire.dumps(((), {})))
        answers = await self._request("_export_state", no_arguments)

        def unpack() -> State:
            states: list[State] = [pickle.loads(answer) for answer in answers]
            return states[0] if self._router is None else self._router.join_states(states)

        return await self._client.run(unpack)

    async def _import_state(self, state: Any) -> None:
        self._check_state(state)
        await self._send_state("_import_state", state)

    async def _send_state(self, method: str, state: State, *before: Any) -> None:
        """Call `method(*before, part)` on each host, with its part of `state`."""

        def pack() -> dict[int, bytes]:  # A state may be large, so this runs off the loop.
            parts = [state] if self._router is None else self._router.split_state(state)
            return {i: wire.dumps(((*before, part), {})) for i, part in enumerate(parts)}

        await self._request(method, await self._client.run(pack))

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._router is None:
            [answer] = await self._request(method, {0: wire.dumps((args, kwargs))})
            return pickle.loads(answer)
        arguments, join = getattr(self._router, method)(*args, **kwargs)
        packed = {shard: wire.dumps((part, {})) for shard, part in arguments.items()}
        return join([pickle.loads(answer) for answer in await self._request(method, packed)])

    async def _request(self, method: str, messages: dict[int, bytes]) -> list[bytes]:
        """Call `method` on some shards, each with its pickled arguments. Return pickled results."""
        # All are sent before the first wait, so that a cancellation cannot come between them.
        sent = {shard: self._hosts[shard].send(method, data) for shard, data in messages.items()}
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


class BlockingHostedActor(BlockingActor[Any]):
    """What `sync` of a hosted actor is."""

    def __getattr__(self, name: str) -> Any:
        method = getattr(vars(self).get("_actor"), name)
        if name.startswith("_") or not inspect.iscoroutinefunction(method):
            raise AttributeError(f"a hosted actor has no attribute {name!r}")
        return MethodType(blocking(cast(MethodType, method).__func__), self)


@functools.cache
def _forwarding(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `HostedActor` with the name, signature and docstring of `method`."""

    @functools.wraps(method)
    async def call(self: HostedActor, /, *args: Any, **kwargs: Any) -> Any:
        return await self._call(method.__name__, *args, **kwargs)

    return call
