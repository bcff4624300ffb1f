"""What tables, vocabularies and variables share: a mailbox, `sync`, statistics and saving."""

import functools
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import numpy as np

from ops.elements.arrays import row_pieces
from ops.errors import CheckpointError
from ops.state.clients import AsyncClient, BlockingClient, Client, run_blocking
from ops.state.costs import heavy
from ops.state.mailbox import Mailbox
from ops.state.store import State, Store

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class ActorStats:
    """How many messages an actor has taken up so far, and how many are waiting."""

    messages: int
    backlog: int


@dataclass(frozen=True)
class LookupStats(ActorStats):
    """Also how many of the keys that were looked up were there, and how many were not."""

    hits: int
    misses: int


S = TypeVar("S", bound=Store)
Stats = TypeVar("Stats", bound=ActorStats)


class Actor(Generic[S]):
    """State that any number of tasks, threads and event loops can use at once."""

    _kind: ClassVar[str]
    """The name of the public class. Saved states hold it, so a subclass keeps it."""

    def __init__(self, store: S, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str or None, got {name!r}")
        self._name = name
        self._store = store
        self._mailbox = Mailbox()
        self._client: Client = AsyncClient(self._mailbox)

    def __repr__(self) -> str:
        return f"<{self._kind}>" if self._name is None else f"<{self._kind} {self._name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._store.frozen:
            raise TypeError(
                f"{self!r} cannot be pickled or copied, since writes to the copy would vanish. "
                "To share it between processes, use pipeline.distributed.host."
            )
        return self._restored, (run_blocking(self._blocking_view()._export_state()),)

    def stats(self) -> ActorStats:
        """Counters as they stand now. This never waits, and is no message itself."""
        return ActorStats(self._mailbox.messages, self._mailbox.backlog)

    async def save(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Write the contents, as they are at one moment, and the settings to a local file.

        The actor serves other callers while the file is written. It replaces any earlier one
        whole or not at all, even if the process is killed or the disk is full. Objects other
        than plain values raise `CheckpointError`, unless `allow_pickle` is set.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     asyncio.run(Variable([1, 2]).save(f"{folder}/counts"))
        ...     Variable.load(f"{folder}/counts").sync.read()
        array([1, 2])
        """
        path = _expanded(path)
        await self._client.run(_write_file, await self._export_state(), path, allow_pickle)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> Self:
        """A new actor like the one that was saved to `path`. This call blocks.

        It runs no code from the file unless `allow_pickle` is set. A file that is damaged, or
        holds another kind of actor, raises `CheckpointError`.
        """
        from ops.storage import codec

        with open(_expanded(path), "rb") as file:
            try:
                state = codec.load_only(file, kind=cls._kind, allow_pickle=allow_pickle)
            except CheckpointError as error:
                raise CheckpointError(f"{os.fspath(path)}: {error}") from error.__cause__
        return cls._restored(state)

    async def _export_state(self) -> State:
        """A private copy of the contents and settings, taken in one message."""
        state = await self._client.read(self._store.whole_cost, self._store.export_state)
        return {"kind": self._kind, "name": self._name, **self._store.layout, **state}

    def _check_state(self, state: Any) -> None:
        """Raise `CheckpointError` unless `_import_state` can take `state`."""
        kind = state.get("kind") if isinstance(state, dict) else None
        if kind != self._kind:
            raise CheckpointError(f"{self!r} cannot take the state of {kind or 'another object'}")
        self._store.check_state(state)

    async def _import_state(self, state: Any) -> None:
        """Replace the contents in one message. `state` is only read, and not kept."""
        self._check_state(state)
        await self._client.write(heavy, self._store.import_state, state)

    @classmethod
    def _empty_like(cls, state: State) -> Self:
        """An actor with the settings in `state`, and none of its contents."""
        raise NotImplementedError

    @classmethod
    def _restored(cls, state: State) -> Self:
        """An actor with the settings and the contents in `state`.

        Pickles call this method by name, so it must keep its name and its argument.
        """
        actor = cls._empty_like(state)
        actor._store.import_state(state)
        return actor

    def _blocking_view(self) -> Self:
        """The same actor, store and mailbox, but with coroutines that block and never suspend."""
        view = object.__new__(type(self))
        client = BlockingClient(self._mailbox, self._store.reads_mutate)
        vars(view).update(vars(self), _client=client)
        return view


def _expanded(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(path)


def _write_file(state: State, path: str, allow_pickle: bool) -> None:
    """Save `state`, and then empty its arrays of objects."""
    from ops.storage import atomic, codec  # Not at the top, so that importing stays quick.

    with atomic.atomic_write(path) as file:
        codec.dump(state, file, kind=state["kind"], allow_pickle=allow_pickle)
    # Freeing a large array of objects is one long C call that holds the GIL, and would stall the
    # event loop. So its objects are released in pieces.
    for part in state.values():
        if isinstance(part, np.ndarray) and part.dtype.hasobject and part.ndim:
            for piece in row_pieces(part, len(part)):
                part[piece] = None


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Turn an actor's coroutine method into one of its `sync`, with its signature and docstring."""

    @functools.wraps(method)
    def call(self: "BlockingActor[Any]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._actor, *args, **kwargs))

    return call


class BlockingActor(Generic[Stats]):
    """The base class of `actor.sync`: an actor's methods as blocking calls, for any thread.

    Subclasses list the methods one by one, so that type checkers and editors see them.
    """

    def __init__(self, actor: Actor[Any]) -> None:
        self._actor = actor._blocking_view()

    def __repr__(self) -> str:
        return f"{self._actor!r}.sync"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._actor, "sync")

    def stats(self) -> Stats:
        """The actor's `stats`."""
        return cast(Stats, self._actor.stats())

    save = blocking(Actor.save)
