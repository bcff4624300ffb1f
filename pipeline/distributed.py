"""Workers that outlive a run: local processes, or Ray's.

The library uses the connection that `ray.init()` made, and starts none.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from ops.extras import require
from ops.remote.pool import Cluster
from ops.remote.ray_actor import RayActor
from ops.runtime.shielding import see_through
from ops.runtime.threads import run_to_completion
from ops.state.actor import Actor
from ops.state.lookup_table import LookupTable
from pipeline.dsl import checks

if TYPE_CHECKING:
    from ops.remote.process_pool import LastingProcessPool

__all__ = ["ProcessExecutor", "RayExecutor", "host"]

A = TypeVar("A", bound=Actor[Any])


class ProcessExecutor(Cluster):
    """`num_workers` local processes, by default one for each core, to pass as `executor=`.

    They run from the start of `with` or `async with` to its end, and serve any number of stages
    and runs, on any event loop. So a later epoch starts no process. One that dies, or hangs past
    a `timeout`, is replaced. None outlives this process, even after SIGKILL.

    Each calls `init()`, which may be async, before any other function. The globals that it sets
    are there for those to read. If it fails, opening the executor raises its error.

    >>> with ProcessExecutor(2) as workers:
    ...     squares = Dataset.range(4).map(lambda x: x * x, AUTOTUNE, executor=workers)
    ...     [list(squares) for epoch in range(2)]
    [[0, 1, 4, 9], [0, 1, 4, 9]]
    """

    _open_pool: "LastingProcessPool | None"

    def __init__(
        self, num_workers: int | None = None, *, init: Callable[[], object] | None = None
    ) -> None:
        for module in ("cloudpickle", "loky"):
            require(module, extra="process", feature="ProcessExecutor")
        from ops.remote.process_pool import cores

        self._num_workers = checks.optional_integer("num_workers", num_workers, least=1) or cores()
        checks.optional_function("init", init)
        self._init = init

    def __repr__(self) -> str:
        return f"ProcessExecutor(num_workers={self._num_workers})"

    def __enter__(self) -> Self:
        pool = self._new_pool()
        try:
            pool.open_sync(self._init)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        pool, self._open_pool = self._open_pool, None
        if pool is not None:
            pool.close_sync()

    async def __aenter__(self) -> Self:
        pool = self._new_pool()
        try:
            await pool.open(self._init)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        pool, self._open_pool = self._open_pool, None
        if pool is not None and (cancelled := await see_through(pool.close)) is not None:
            raise cancelled

    def _new_pool(self) -> "LastingProcessPool":
        from ops.remote.process_pool import LastingProcessPool

        if self._open_pool is not None:
            raise RuntimeError(f"{self!r} is open already")
        self._open_pool = LastingProcessPool(self._num_workers)
        return self._open_pool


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

    def __repr__(self) -> str:
        return f"RayExecutor(num_workers={self._num_workers})"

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
