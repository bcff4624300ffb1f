"""What tables, vocabularies and variables share: a mailbox, `sync`, statistics and saving."""

import functools
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast

import numpy as np

from ops.elements.arrays import row_pieces
from ops.errors import CheckpointError
from ops.runtime.placement import about_to_block
from ops.state.clients import AsyncClient, BlockingClient, Client, run_blocking
from ops.state.costs import heavy
from ops.state.mailbox import Mailbox

P = ParamSpec("P")
T = TypeVar("T")
State = dict[str, Any]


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


class Store(Protocol):
    """The contents of an actor. Its methods are the messages: plain and synchronous."""

    def whole_cost(self, *args: Any) -> float:
        """The cost of a message that goes through all of the contents."""

    def export_state(self) -> State:
        """A copy of the contents and settings."""

    def check_state(self, state: State) -> None:
        """Raise `CheckpointError` unless `state` fits. This reads only what never changes."""

    def import_state(self, state: State) -> None:
        """Replace the contents by those of a state that fits."""


S = TypeVar("S", bound=Store)
Stats = TypeVar("Stats", bound=ActorStats)


def check_same(state: State, **ours: object) -> None:
    """Raise `CheckpointError` if a saved setting differs from ours."""
    for setting, value in ours.items():
        if state[setting] != value:
            raise CheckpointError(
                f"the saved {state['kind']} has {setting} {state[setting]!r}, "
                f"but this one has {value!r}"
            )


class Actor(Generic[S]):
    """State that any number of tasks, threads and event loops can use at once."""

    _kind: ClassVar[str]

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
        if not self._read_only():
            raise TypeError(
                f"{self!r} cannot be pickled or copied, since writes to the copy would vanish. "
                "To share it between processes, use pipeline.distributed.host."
            )
        return self._restored, (run_blocking(self._blocking()._export_state()),)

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
        path = os.fspath(path)
        await self._client.run(_write, await self._export_state(), path, self._kind, allow_pickle)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> Self:
        """A new actor like the one that was saved to `path`. This call blocks.

        It runs no code from the file unless `allow_pickle` is set. A file that is damaged, or
        holds another kind of actor, raises `CheckpointError`.
        """
        from ops.storage import codec

        about_to_block()
        with open(os.fspath(path), "rb") as file:
            try:
                state = codec.load_only(file, kind=cls._kind, allow_pickle=allow_pickle)
            except CheckpointError as error:
                raise CheckpointError(f"{os.fspath(path)}: {error}") from error.__cause__
        return cls._restored(state)

    async def _export_state(self) -> object:
        """A private copy of the contents and settings, taken in one message."""
        state = await self._client.read(self._store.whole_cost, self._store.export_state)
        return {"kind": self._kind, "name": self._name, **state}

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
    def _like(cls, state: State) -> Self:
        """An actor with the settings in `state`."""
        raise NotImplementedError

    @classmethod
    def _restored(cls, state: State) -> Self:
        actor = cls._like(state)
        actor._store.import_state(state)
        return actor

    def _read_only(self) -> bool:
        return False

    def _reads_write(self) -> bool:
        """Whether even a read changes the store."""
        return False

    def _blocking(self) -> Self:
        """A twin, on the same store and mailbox, whose coroutines block instead of suspending."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _client=BlockingClient(self._mailbox, self._reads_write()))
        return twin


def _write(state: State, path: str, kind: str, allow_pickle: bool) -> None:
    from ops.storage import atomic, codec  # Not at the top, so that importing stays quick.

    with atomic.atomic_write(path) as file:
        codec.dump(state, file, kind=kind, allow_pickle=allow_pickle)
    for part in state.values():
        if isinstance(part, np.ndarray) and part.dtype.hasobject and part.ndim:
            for piece in row_pieces(part, len(part)):  # Dropped at once, it would hold the GIL.
                part[piece] = None


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The method of `Blocking` that stands for an actor's, with its signature and docstring."""

    @functools.wraps(method)
    def call(self: "Blocking[Any]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        about_to_block()
        return run_blocking(method(self._actor, *args, **kwargs))

    return call


class Blocking(Generic[Stats]):
    """An actor's methods as blocking calls, for any thread."""

    def __init__(self, actor: Actor[Any]) -> None:
        self._actor = actor._blocking()

    def __repr__(self) -> str:
        return f"{self._actor!r}.sync"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._actor, "sync")

    def stats(self) -> Stats:
        """The actor's `stats`."""
        return cast(Stats, self._actor.stats())

    save = blocking(Actor.save)
