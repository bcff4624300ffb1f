"""Saves what `state_dict` returned, which may be large and which other tasks can still change.

A small state is copied at once. A large one is encoded where it is, in a thread. Only its outer
containers are copied, and the rest is read before and after, to see that it has not changed.
"""

import contextlib
import copy
import pickle
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ops import tensors
from ops.errors import CheckpointError
from ops.pieces import Pacer

# Each of these is about a millisecond's work.
_QUICK_OBJECTS = 2000
_QUICK_BYTES = 4 * 2**20
_BYTES_PER_ITEM = 32
"""Copying a container's reference to an item takes as long as copying so many bytes."""

_ATOMS = {type(None), bool, int, float, str, bytes}


def quick_copy(state: Any, copies: dict[int, Any]) -> tuple[bool, Any]:
    """Whether `state` is small, and if so a private copy of it. `copies` is `deepcopy`'s memo."""
    objects = list(islice(_objects(state), _QUICK_OBJECTS + 1))
    if len(objects) > _QUICK_OBJECTS or sum(map(_bytes_in, objects)) > _QUICK_BYTES:
        return False, state
    copies.update(_errors(objects))
    for tensor in filter(tensors.is_tensor, objects):  # `deepcopy` would copy a view's storage.
        if (own := tensors.compact(tensor)) is not tensor:
            copies.setdefault(id(tensor), own)
    return True, copy.deepcopy(state, copies)


def paced_copy(state: Any) -> Any:
    """A private copy, for a thread to make beside an event loop."""
    return copy.deepcopy(state, _PacedMemo(_errors(_objects(state))))


class LiveState:
    """A large state, from the turn of the loop in which it was returned until it is encoded."""

    def __init__(self, name: str, state: Any) -> None:
        self._name, self._state = name, state
        self.frozen: dict[int, tuple[Any, Any]] = {}
        """By its `id`, each of the outer containers and arrays, and a shallow copy of it."""
        self._lengths: list[tuple[Any, int]] = []
        """The outer containers that are too long to copy."""
        room, queue = _QUICK_BYTES, deque[Iterable[Any]]([[state]])
        for value in islice(_drained(queue), _QUICK_OBJECTS):
            if type(value) is tuple:
                queue.append(value)
            elif type(value) in (dict, list, set, np.ndarray) and id(value) not in self.frozen:
                is_array = type(value) is np.ndarray
                if (cost := value.nbytes if is_array else len(value) * _BYTES_PER_ITEM) <= room:
                    room -= cost
                    self.frozen[id(value)] = value, value.copy()
                else:
                    self._lengths.append((value, len(value)))
                if type(value) in (dict, list):
                    queue.append(value.values() if type(value) is dict else value)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise `CheckpointError` if what is not `frozen` changes during the block. This blocks."""
        before = self._checksum()
        try:
            yield
        except (CheckpointError, RuntimeError):  # As from a dict that grows while it is read.
            self._compare(before)
            raise
        self._compare(before)

    def _compare(self, before: int | None) -> None:
        if any(len(value) != n for value, n in self._lengths) or self._checksum() != before:
            raise self._changed()

    def _checksum(self) -> int | None:
        """`None` for a state that cannot be pickled, of which the encoder will say more."""
        pickler = _ChecksumPickler(sink := _Checksum(), protocol=5)
        pickler.frozen = self.frozen
        try:
            pickler.dump([self._state, [shallow for _, shallow in self.frozen.values()]])
        except Exception as error:
            if type(error) is RuntimeError and "during iteration" in str(error):
                raise self._changed() from None
            return None
        return sink.value

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"state[{self._name!r}] changed while the checkpoint was being taken. Save from the "
            "task that changes it, or have its state_dict return a copy."
        )


class _Checksum:
    """A file that keeps only a checksum of what is written to it."""

    def __init__(self) -> None:
        self.value = 0
        self._pacer = Pacer()

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)
        self._pacer.pause()


class _ChecksumPickler(pickle.Pickler):
    frozen: dict[int, Any]

    def persistent_id(self, value: Any) -> str | None:
        # An error may hold what pickle cannot, and is saved all the same.
        skipped = id(value) in self.frozen or isinstance(value, BaseException)
        return str(id(value)) if skipped else None

    def reducer_override(self, value: Any) -> Any:
        # A tensor's own pickle is a copy of its whole storage, made with the GIL held.
        if tensors.is_tensor(value) and tensors.is_dense(value):
            return tuple, ([tensors.bytes_of(value)],)
        return NotImplemented


class _PacedMemo(dict[int, Any]):
    """Shares the GIL, since `deepcopy` looks each object up in its memo."""

    def __init__(self, copies: dict[int, Any]) -> None:
        super().__init__(copies)
        self._pause = Pacer().pause

    def get(self, key: int, default: Any = None) -> Any:
        self._pause()
        return dict.get(self, key, default)


def _errors(objects: Iterable[Any]) -> dict[int, Any]:
    """A memo by which errors are not copied. That would call their class, and lose their cause."""
    return {id(value): value for value in objects if isinstance(value, BaseException)}


def _objects(state: Any) -> Iterator[Any]:
    """`state` and all that it holds, as far as that can be seen from outside."""
    seen, queue, pacer = set(), deque[Iterable[Any]]([[state]]), Pacer()
    for count, value in enumerate(_drained(queue)):
        yield value
        if type(value) not in _ATOMS and id(value) not in seen:
            seen.add(id(value))
            queue.append(_parts(value))
        if count > _QUICK_OBJECTS:  # Only a thread goes this far.
            pacer.pause()


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return chain(value, value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    if isinstance(value, type | ModuleType | FunctionType | BaseException):
        return ()
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*slots, getattr(value, "__dict__", None)]


def _drained(queue: deque[Iterable[Any]]) -> Iterator[Any]:
    while queue:
        yield from queue.popleft()


def _bytes_in(value: Any) -> int:
    """The size of an array, of numpy or of another library."""
    if isinstance(value, bytearray):
        return len(value)
    with contextlib.suppress(Exception):  # A sparse tensor has the property, but it raises.
        if hasattr(type(value), "nbytes"):
            return int(value.nbytes)
    return 0
