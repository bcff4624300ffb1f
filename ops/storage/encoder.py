"""Turns a value into the bytes of a record. See docs/formats.md."""

import pickle
import struct
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

import numpy as np

from ops.errors import CheckpointError
from ops.pieces import Pacer
from ops.storage import composites, dtypes, exceptions, tags
from ops.storage.frames import FRAME

Packed = tuple[Any, ...]
"""A packed block: its tag, and then its blobs."""

PICKLE_PROTOCOL = 5

_DEEPEST = 100
_WORTH_PACKING = 8
_FLOAT = struct.Struct("<d")


class Encoder:
    """Gathers bytes in `pending`, and passes them to `write` whenever there is a frame's worth."""

    def __init__(self, write: Callable[[Any], object], *, allow_pickle: bool) -> None:
        self.pending = bytearray()
        self._write = write
        self._allow_pickle = allow_pickle
        self._enclosing: set[int] = set()
        self._pacer = Pacer()

    def value(self, value: Any) -> None:
        """Append any value."""
        if (leaf := _LEAVES.get(type(value))) is not None:
            leaf(self, value)
        elif id(value) in self._enclosing:
            self._pickle(value, " that contains itself")
        elif len(self._enclosing) >= _DEEPEST:
            self._pickle(value, f" that is nested more than {_DEEPEST} deep")
        else:
            self._enclosing.add(id(value))
            _BRANCHES.get(type(value), Encoder._other)(self, value)
            self._enclosing.remove(id(value))
            self._pacer.pause()
        if len(self.pending) >= FRAME:
            self._flush()

    def _flush(self) -> None:
        full, self.pending = self.pending, bytearray()
        self._write(full)

    def _size(self, size: int) -> None:
        while size > 127:
            self.pending.append(size & 127 | 128)
            size >>= 7
        self.pending.append(size)

    def _raw(self, data: bytes | bytearray | memoryview) -> None:
        if len(self.pending) + len(data) < FRAME:
            self.pending += data
        else:
            self._flush()
            view = memoryview(data)
            for start in range(0, len(view), FRAME):
                self._write(view[start : start + FRAME])
                self._pacer.pause()

    def _blob(self, data: bytes | bytearray) -> None:
        self._size(len(data))
        self._raw(data)

    def _constant(self, value: bool | None) -> None:
        self.pending.append(tags.NONE if value is None else tags.TRUE if value else tags.FALSE)

    def _int(self, value: int) -> None:
        self.pending.append(tags.INT)
        self._blob(value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))

    def _float(self, value: float) -> None:
        self.pending.append(tags.FLOAT)
        self.pending += _FLOAT.pack(value)

    def _str(self, value: str) -> None:
        if 0 < len(value) < 128 and value.isascii():  # The same bytes, sooner.
            self.pending += b"%c\1%c%b" % (tags.STR, len(value), value.encode())
            return
        self.pending.append(tags.STR)
        starts = range(0, len(value), FRAME // 4)
        self._size(len(starts))
        for start in starts:
            self._blob(value[start : start + starts.step].encode("utf-8", "surrogatepass"))

    def _bytes(self, value: bytes | bytearray) -> None:
        self.pending.append(tags.BYTES if type(value) is bytes else tags.BYTEARRAY)
        self._blob(value)

    def _collection(self, value: Collection[Any]) -> None:
        self.pending.append(_COLLECTIONS[type(value)])
        self._size(left := len(value))
        columns = (iter(value), iter(value.values())) if type(value) is dict else (iter(value),)
        while left:
            size = left if left < tags.BLOCK else tags.BLOCK
            for column in columns:
                if len(items := list(islice(column, size))) < size:
                    raise CheckpointError("a container changed while it was being saved")
                self._block(items)
            left -= size

    def _block(self, items: list[Any]) -> None:
        if len(items) >= _WORTH_PACKING and (packed := self._pack(items)):
            self.pending.append(packed[0])
            for blob in packed[1:]:
                self._blob(blob)
            self._pacer.pause()
            return
        self.pending.append(tags.MIXED)
        for position, item in enumerate(items, 1):
            self.value(item)
            if not position & 255:
                self._pacer.pause()

    def _pack(self, items: list[Any]) -> Packed | None:
        """The items as a packed block, if all are of one simple type and not too large."""
        if len(types := set(map(type, items))) > 1:
            return None
        cls = types.pop()
        if cls is float:
            return tags.FLOATS, struct.pack(f"<{len(items)}d", *items)
        if cls is int and (blob := _packed_ints(items)):
            return tags.INTS, blob
        return self._pack_strings(items, list(map(len, items))) if cls in (str, bytes) else None

    def _pack_strings(self, items: list[Any], lengths: list[int]) -> Packed | None:
        if sum(lengths) > FRAME:  # Joining them would copy too much in one go.
            return None
        if type(items[0]) is bytes:
            return tags.BYTE_STRINGS, _packed_ints(lengths), b"".join(items)
        if (joined := "\0".join(items)).count("\0") >= len(items):  # One has the separator.
            return None
        return tags.STRS, joined.encode("utf-8", "surrogatepass")

    def _array(self, value: Any) -> None:
        if (description := dtypes.describe(value.dtype)) is None:
            return self._pickle(value, f" of dtype {value.dtype}")
        self.pending.append(tags.NUMPY_SCALAR if isinstance(value, np.generic) else tags.ARRAY)
        self.value(description)
        self._size(value.ndim)
        for size in value.shape:
            self._size(size)
        return self._elements(np.asarray(value))

    def _elements(self, array: np.ndarray[Any, Any]) -> None:
        if array.dtype.kind in "OT":
            flat = array.reshape(-1)
            for start in range(0, len(flat), tags.BLOCK):
                self._block(flat[start : start + tags.BLOCK].tolist())
        elif array.dtype.hasobject:
            for name in array.dtype.names or ():
                self._elements(array[name])
        elif array.nbytes:
            self._raw(array.ravel().view(np.uint8).data)

    def _other(self, value: Any) -> None:
        composite = composites.BY_TYPE.get(type(value))
        if composite and (parts := composite.split(value)):
            self.pending.append(tags.COMPOSITE)
            self.value(composite.name)
            self.value(parts)
        elif composite:
            self._pickle(value, f" in the time zone {value.tzinfo!r}")
        elif isinstance(value, np.generic) and type(value).__module__ == "numpy":
            self._array(value)
        elif not isinstance(value, BaseException):
            self._pickle(value)
        elif exceptions.can_rebuild(value):
            self._exception(value)
        else:
            self._pickle(value, ", whose class is not found by its name or needs arguments")

    def _exception(self, error: BaseException) -> None:
        self.pending.append(tags.EXCEPTION)
        self.value(type(error).__module__)
        self.value(type(error).__qualname__)
        self.value(exceptions.essentials(error))
        self._size(len(error.args))
        for arg in error.args:
            self._raw(self._try_encode(arg) or self._try_encode(repr(arg)))
        for named in (exceptions.fields(error), vars(error)):
            pairs = [data for pair in named.items() if (data := self._try_encode(*pair))]
            self._size(len(pairs))
            for data in pairs:
                self._raw(data)

    def _try_encode(self, *values: Any) -> bytes:
        """The bytes of these values, or `b""` if the format cannot hold one of them.

        They go to a buffer of their own, so that a failure half way leaves the record intact.
        """
        parts: list[Any] = []
        outer = self.pending, self._write, self._enclosing
        self.pending, self._write, self._enclosing = bytearray(), parts.append, {*self._enclosing}
        try:
            for value in values:
                self.value(value)
            return b"".join([*parts, self.pending])
        except CheckpointError:
            return b""
        finally:
            self.pending, self._write, self._enclosing = outer

    def _pickle(self, value: Any, why: str = "") -> None:
        cls = type(value)
        what = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
        if not self._allow_pickle:
            raise CheckpointError(
                f"cannot save a value of type {what}{why}. Use plain values, or pass "
                "allow_pickle=True both to save and to load."
            )
        self.pending.append(tags.PICKLE)
        self.value(what)
        try:
            data = self._pickled(value)
        except Exception as error:
            raise CheckpointError(f"cannot pickle a value of type {what}: {error}") from error
        self._blob(data)

    def _pickled(self, value: Any) -> bytes:
        return pickle.dumps(value, PICKLE_PROTOCOL)


def _packed_ints(items: list[int]) -> bytes | None:
    for code in "bhiq":
        try:
            return struct.pack(f"<{len(items)}{code}", *items)
        except struct.error:
            continue
    return None


_Method = Callable[[Encoder, Any], None]
_COLLECTIONS: dict[type, int] = {
    list: tags.LIST,
    tuple: tags.TUPLE,
    set: tags.SET,
    frozenset: tags.FROZENSET,
    dict: tags.DICT,
}
_LEAVES: dict[type, _Method] = {
    type(None): Encoder._constant,
    bool: Encoder._constant,
    int: Encoder._int,
    float: Encoder._float,
    str: Encoder._str,
    bytes: Encoder._bytes,
    bytearray: Encoder._bytes,
}
_BRANCHES: dict[type, _Method] = {
    **dict.fromkeys(_COLLECTIONS, Encoder._collection),
    np.ndarray: Encoder._array,
    np.memmap: Encoder._array,
}
