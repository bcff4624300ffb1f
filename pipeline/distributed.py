"""Scaling out on Ray. The library uses the connection that `ray.init()` made, and starts none."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NoReturn, Self, TypeVar, cast

from ops.extras import require
from ops.remote.pool import Cluster, Pool
from ops.remote.ray_actor import RayActor
from ops.runtime.threads import run_to_completion
from ops.state.actor import Actor
from ops.state.lookup_table import LookupTable
from pipeline.dsl import checks

__all__ = ["RayExecutor", "host"]

A = TypeVar("A", bound=Actor[Any])


class RayExecutor(Cluster):
    """`num_workers` Ray actors, of one CPU each, to pass as `executor=`.

    They run from the start of `async with` to its end, and serve any number of stages and
    streams. Work is pulled, so a slow consumer holds them back. One that dies is replaced,
    and its work is done again. ::

        async with RayExecutor(num_workers=16) as cluster:
            await files.parallel_interleave(read, cycle_length=64, executor=cluster).drain()
    """

    def __init__(self, num_workers: int) -> None:
        self._num_workers = checks.integer("num_workers", num_workers, least=1)
        self._open_pool: Pool[Any] | None = None

    def __repr__(self) -> str:
        return f"RayExecutor(num_workers={self._num_workers})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled: a function on a worker cannot use it")

    async def __aenter__(self) -> Self:
        _require_extra()
        from ops.remote.ray_pool import RayPool

        if self._open_pool is not None:
            raise RuntimeError(f"{self!r} is open already")
        self._open_pool = pool = RayPool(self._num_workers)
        try:
            await pool.open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        pool, self._open_pool = self._open_pool, None
        if pool is not None:
            await pool.close()

    def _pool(self) -> Pool[Any]:
        if self._open_pool is None:
            raise RuntimeError(f"the executor is not open: use `async with {self!r} as cluster`")
        return self._open_pool


def host(actor: A, *, shards: int = 1) -> AbstractAsyncContextManager[A]:
    """A copy of a table, vocabulary or variable that every Ray worker can use, for `async with`.

    It has the same methods and errors, and can be named in a checkpoint's `state`. `actor` is
    left as it was, and the copy ends with the block: export or save what you need inside.

    A table can be cut by key into several `shards`. A message is then atomic in each. ::

        async with host(LookupTable(str, "int64", 0), shards=4) as counts:
            await words.batch(1000).map(lambda b: counts.accumulate(b, 1), executor=cluster).drain()
            keys, values = await counts.export()
    """
    # A hosted actor is an `Actor` too, but has `_kind` only on the instance.
    if not isinstance(actor, Actor) or not hasattr(type(actor), "_kind"):
        raise TypeError(f"host takes a local LookupTable, Vocabulary or Variable, not {actor!r}")
    shards = checks.integer("shards", shards, least=1)
    if shards > 1:
        if not isinstance(actor, LookupTable):
            raise ValueError(f"only a LookupTable can have shards, not {actor!r}")
        if (actor._store.max_size or shards) < shards:
            raise ValueError(f"shards={shards} needs a max_size of at least that")
    return _hosting(actor, shards)


@asynccontextmanager
async def _hosting(actor: A, shards: int) -> AsyncIterator[A]:
    _require_extra()
    from ops.remote.hosted import ActorHost, HostedActor

    hosts: list[RayActor] = []

    def start() -> None:
        for _ in range(shards):
            hosts.append(RayActor.start(ActorHost, cpus=0))

    def kill() -> None:
        for each in hosts:
            each.kill()

    try:
        await run_to_completion(start)
        state: Any = await actor._export_state()
        hosted = HostedActor(type(actor), await actor._empty_like(state)._export_state(), hosts)
        await hosted._create_remotely(state)
        del state  # Or this copy of the contents would live as long as the block.
        yield cast(A, hosted)
    finally:
        await run_to_completion(kill)


def _require_extra() -> None:
    require("cloudpickle", extra="ray", feature="pipeline.distributed")
