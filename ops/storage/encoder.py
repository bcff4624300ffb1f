"""Turns a value into the bytes of a record. docs/formats.md has the layout.

With sharing, an object gets a number when its encoding is complete, and any later place that has
the same object holds a reference to that number. Invariant: objects are numbered in the order in
which the decoder will complete them, since it finds their numbers by counting.
"""

import io
import pickle
import struct
from collections.abc import Callable, Collection, Mapping
from itertools import count, islice
from typing import Any

import numpy as np

from ops import tensors
from ops.errors import CheckpointError
from ops.pieces import Pacer
from ops.storage import composites, dtypes, exceptions, library_values, tags
from ops.storage.frames import MAX_FRAME_BYTES
from ops.storage.stand_ins import (
    CaselessDict,
    StandIn,
    Substitutes,
    is_internal,
    is_secret,
    text_of,
)

_MAX_DEPTH = 100
"""Encoding and decoding recurse, and must stay well within Python's limit."""
_MAX_LINK_DEPTH = 50
"""A longer chain of causes is cut, which leaves room for the parts of the last."""
_MIN_PACKED_ITEMS = 8
"""A shorter block is quicker to write item by item."""
_MIN_SHARED_LENGTH = 64
"""The length from which a string, or an integer in bytes, is shared. A shorter one is written
again each time, which is several times quicker than keeping track of it."""

_FLOAT = struct.Struct("<d")


class Encoder:
    """Gathers bytes in `pending`, and passes them to `write` whenever there is a frame's worth."""

    def __init__(
        self,
        write: Callable[[Any], object],
        *,
        allow_pickle: bool,
        share: bool,
        frozen: Mapping[int, Any],
        secrets: Mapping[str, int] | None = None,
    ) -> None:
        self._secrets = secrets or {}
        self._frozen = frozen
        self.pending = bytearray()
        self._write = write
        self._allow_pickle = allow_pickle
        self._share = share
        self._enclosing: set[int] = set()
        """The `id` of each container that is being written, to detect cycles and count depth."""
        self._numbers: dict[int, int] = {}
        """The number of each object that has one, by its `id`."""
        self._objects: list[Any] = []
        """The objects by number. This keeps temporaries alive, so that no `id` is used twice."""
        self._class_names: dict[Any, Any] = {}
        """One object for the names of each class of exception, so that they are stored once."""
        self._contents: dict[Any, Any] | None = {} if share else None
        """The bytes of the tensors in `_objects`, by the memory that they are in."""
        self._in_error = False
        """Whether this is a part of an exception. There, a mapping that is no dict must get a
        substitute, which leaves out credentials."""
        self._pacer = Pacer()

    def value(self, value: Any) -> None:
        """Append any value."""
        if shared := self._share and _is_worth_sharing(value):
            number = self._numbers.get(id(value))
            self.pending.append(tags.NUMBERED if number is None else tags.REFERENCE)
            if number is not None:
                self._size(number)
                return
        if (write_leaf := _LEAF_WRITERS.get(type(value))) is not None:
            write_leaf(self, value)
        elif id(value) in self._enclosing:
            self._pickle(value, " that contains itself")
        elif len(self._enclosing) >= _MAX_DEPTH:
            self._pickle(value, f" that is nested more than {_MAX_DEPTH} deep")
        else:
            self._enclosing.add(id(value))
            content = self._frozen.get(id(value), value) if self._frozen else value
            _CONTAINER_WRITERS.get(type(value), Encoder._other)(self, content)
            self._enclosing.remove(id(value))
            self._pacer.pause()
        if shared:
            # A value that contains itself has meanwhile got a number inside a pickle. That copy
            # is the one that its parts refer to, so the decoder is told to use it here too.
            self._size(self._numbers.setdefault(id(value), len(self._objects)))
            self._objects.append(value)
        if len(self.pending) >= MAX_FRAME_BYTES:
            self._flush()

    def _number_all(self, items: list[Any]) -> None:
        self._numbers.update(zip(map(id, items), count(len(self._objects))))
        self._objects += items

    def _flush(self) -> None:
        full, self.pending = self.pending, bytearray()
        self._write(full)

    def _size(self, size: int) -> None:
        """Append an unsigned LEB128 number: seven bits a byte, the lowest first."""
        while size > 127:
            self.pending.append(size & 127 | 128)
            size >>= 7
        self.pending.append(size)

    def _raw(self, data: bytes | bytearray | memoryview) -> None:
        if len(self.pending) + len(data) < MAX_FRAME_BYTES:
            self.pending += data
        else:
            self._flush()
            self._write(data)  # Large data goes straight to the frames, without a copy.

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
        if self._secrets and value in self._secrets:
            self.pending.append(tags.SECRET)
            self._size(self._secrets[value])
            return
        if 0 < len(value) < 128 and value.isascii():  # A fast path for the same bytes.
            self.pending += b"%c\1%c%b" % (tags.STR, len(value), value.encode())
            return
        self.pending.append(tags.STR)
        # A long text is encoded a frame at a time, at up to four bytes for a character.
        starts = range(0, len(value), MAX_FRAME_BYTES // 4)
        self._size(len(starts))
        for start in starts:
            self._blob(value[start : start + starts.step].encode("utf-8", "surrogatepass"))

    def _bytes(self, value: bytes | bytearray) -> None:
        self.pending.append(tags.BYTES if type(value) is bytes else tags.BYTEARRAY)
        self._blob(value)

    def _collection(self, value: Collection[Any]) -> None:
        """Append a container in blocks. Those of a dict hold keys and values in turn."""
        self.pending.append(_COLLECTION_TAGS[type(value)])
        self._size(left := len(value))
        columns = (iter(value), iter(value.values())) if type(value) is dict else (iter(value),)
        while left:
            size = left if left < tags.BLOCK_ITEMS else tags.BLOCK_ITEMS
            for column in columns:
                if len(items := list(islice(column, size))) < size:
                    raise CheckpointError("a container changed while it was being saved")
                self._block(items)
            left -= size

    def _block(self, items: list[Any]) -> None:
        if len(items) >= _MIN_PACKED_ITEMS and (packed := self._pack(items)):
            self.pending.append(packed[0])
            for blob in packed[1:]:
                self._blob(blob)
            self._pacer.pause()
            return
        self.pending.append(tags.MIXED)
        for position, item in enumerate(items, 1):
            self.value(item)
            if not position & 255:  # Reading the clock for every item would cost too much.
                self._pacer.pause()

    def _pack(self, items: list[Any]) -> tuple[Any, ...] | None:
        """The tag and the blobs of a packed block, if the items are all of one simple type."""
        if len(types := set(map(type, items))) > 1:
            return None
        cls = types.pop()
        if cls is float:
            return tags.FLOATS, struct.pack(f"<{len(items)}d", *items)
        if cls is int and (blob := _packed_ints(items)):
            return tags.INTS, blob
        # Joining more than a frame of strings would hold the GIL for too long.
        if cls not in (str, bytes) or sum(lengths := list(map(len, items))) > MAX_FRAME_BYTES:
            return None
        if cls is str and self._secrets and not self._secrets.keys().isdisjoint(items):
            return None
        if cls is str and (joined := "\0".join(items)).count("\0") >= len(items):
            return None  # One of them contains the separator.
        if self._share and max(lengths) >= _MIN_SHARED_LENGTH:
            # A packed block cannot hold references, so all its long strings must be new.
            ids = [id(item) for item in items if len(item) >= _MIN_SHARED_LENGTH]
            if len(set(ids)) < len(ids) or not self._numbers.keys().isdisjoint(ids):
                return None
            self.pending.append(tags.NUMBERED)
            self._number_all(items)
        if cls is bytes:
            return tags.BYTE_STRINGS, _packed_ints(lengths), b"".join(items)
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
        if array.dtype.kind in "OT":  # Objects and `StringDType`, whose bytes are pointers.
            flat = array.reshape(-1)
            for start in range(0, len(flat), tags.BLOCK_ITEMS):
                self._block(flat[start : start + tags.BLOCK_ITEMS].tolist())
        elif array.dtype.hasobject:  # A structure with such a field.
            for name in array.dtype.names or ():
                self._elements(array[name])
        elif array.nbytes:
            self._raw(array.ravel().view(np.uint8).data)

    def _other(self, value: Any) -> None:
        """Append a composite, a numpy scalar or an exception, or else fall back on pickle."""
        composite = composites.BY_TYPE.get(type(value))
        if composite and (parts := composite.split(value)):
            self._composite(composite.name, parts)
        elif composite:  # Only an unknown class of time zone stops one from being split.
            self._pickle(value, f" in the time zone {value.tzinfo!r}")
        elif isinstance(value, np.generic) and type(value).__module__ == "numpy":
            self._array(value)
        elif isinstance(value, tuple) and type(value).__module__.startswith("ops."):
            self.value(tuple(value))  # A record of ours. No file may name its class.
        elif self._share and type(value) is StandIn:
            self.pending.append(tags.STAND_IN)
            for part in (str(value), repr(value), dict(vars(value))):
                self.value(part)
        elif self._share and type(value) is CaselessDict:
            self.pending.append(tags.CASELESS_DICT)
            self.value(dict(value))
        elif not isinstance(value, BaseException):
            self._library_value(value)
        elif self._share:
            self._any_exception(value)
        elif exceptions.can_rebuild(value):
            self._exception(value)
        else:
            self._pickle(value, ", whose class is not found by its name or needs arguments")

    def _composite(self, name: str, parts: tuple[Any, ...]) -> None:
        self.pending.append(tags.COMPOSITE)
        self.value(name)
        self.value(parts)

    def _library_value(self, value: Any) -> None:
        """Append a tensor, an image or the like, or else fall back on pickle."""
        if not self._in_error and (named := library_values.split(value, self._contents)):
            self._composite(*named)
        else:
            self._pickle(value)

    def _exception(self, error: BaseException) -> None:
        """Append an exception, less the parts that the format cannot hold."""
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

    def _any_exception(self, error: BaseException) -> None:
        """Append an exception as well as can be, whatever its class."""
        if exceptions.can_rebuild(error):
            self._linked_exception(error, error)
        elif not is_internal(type(error)) and (data := self._try_encode(error, pickled=True)):
            self._raw(data)
        else:
            self._linked_exception(exceptions.as_base(error), error)

    def _linked_exception(self, error: BaseException, original: BaseException) -> None:
        """Append an exception and its causes, with substitutes for what the format cannot hold."""
        self.pending.append(tags.LINKED_EXCEPTION)
        classes = exceptions.rebuildable_classes(error)
        names = tuple((cls.__module__, cls.__qualname__) for cls in classes)
        self.value(self._class_names.setdefault(names, names))
        self.value(essentials := exceptions.essentials(error))
        substitutes = Substitutes(frozenset(self._enclosing))
        self._size(len(error.args))
        args = [self._part(arg, substitutes) for arg in error.args]
        fields = self._named_parts(exceptions.fields(error), substitutes)
        attributes = self._named_parts(exceptions.own_attributes(error), substitutes)

        # Its `__str__` may need more than the substitutes have, such as a method.
        text = text_of(original)
        rebuilt = text_of(exceptions.assemble(classes[0], essentials, args, fields, attributes))
        if text is not None and text != rebuilt:
            text = substitutes.censored(text)
        self.value(None if text == rebuilt else text)

        context = error.__context__
        self._link(error.__cause__)
        self._link(None if is_internal(type(context)) else context)
        self.value(error.__suppress_context__)

    def _part(self, value: Any, substitutes: Substitutes) -> Any:
        """Append a part of an exception or else its substitute, and return which it was."""
        if not (data := self._try_encode(value)):
            original, value = value, substitutes.of(value)
            if not (data := self._try_encode(value)):  # It would be nested too deep.
                data = self._try_encode(value := repr(substitutes.text_only(original)))
        self._raw(data)
        return value

    def _named_parts(self, named: dict[str, Any], substitutes: Substitutes) -> dict[str, Any]:
        """Append pairs of name and part, and then `None`."""
        written = {}
        for name, value in named.items():
            if type(name) is not str:
                continue
            if not is_secret(name):
                self.value(name)
                written[name] = self._part(value, substitutes)
            elif data := self._try_encode(name, value):  # As a parser's error has its `token`.
                self._raw(data)
                written[name] = value
        self.value(None)
        return written

    def _link(self, error: BaseException | None) -> None:
        """Append a cause. It holds no pickle, whose failure to load would cost the whole record."""
        allowed, self._allow_pickle = self._allow_pickle, False
        try:
            data = self._try_encode(error) if len(self._enclosing) < _MAX_LINK_DEPTH else b""
        finally:
            self._allow_pickle = allowed
        self._raw(data or bytes([tags.NONE]))

    def _try_encode(self, *values: Any, pickled: bool = False) -> bytes:
        """The bytes of these values, or `b""` if the format cannot hold one of them.

        They go to a buffer of their own, so that a failure half way leaves the record intact.
        """
        parts: list[Any] = []
        numbered = len(self._objects)
        outer = self.pending, self._write, self._enclosing
        self.pending, self._write, self._enclosing = bytearray(), parts.append, {*self._enclosing}
        in_error, self._in_error = self._in_error, True
        try:
            for value in values:
                (self._pickle if pickled else self.value)(value)
            return b"".join([*parts, self.pending])
        except CheckpointError:
            while len(self._objects) > numbered:  # Nothing may refer to what is dropped.
                self._numbers.pop(id(self._objects.pop()), None)
            return b""
        finally:
            self.pending, self._write, self._enclosing = outer
            self._in_error = in_error

    def _pickle(self, value: Any, why: str = "") -> None:
        """Append a pickle. `why` follows the type in the error, where that is not the reason."""
        cls = type(value)
        type_name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
        if not self._allow_pickle:
            raise CheckpointError(
                f"cannot save a value of type {type_name}{why}. Use plain values, or pass "
                "allow_pickle=True both to save and to load."
            )
        self.pending.append(tags.PICKLE)
        self.value(type_name)
        try:
            data = self._pickle_sharing(value) if self._share else _pickled(value)
        except Exception as error:
            raise CheckpointError(f"cannot pickle a value of type {type_name}: {error}") from error
        self._blob(data)

    def _pickle_sharing(self, value: Any) -> bytes:
        """A pickle that shares objects with the rest of the record, in both directions.

        It refers to numbered objects by persistent ids. The objects in its memo, which the
        unpickler rebuilds in the same order, get numbers afterwards.
        """
        pickler = _ReferringPickler(file := io.BytesIO(), protocol=5)
        pickler.numbers = self._numbers
        pickler.dump(value)
        self._number_all([item for _, item in sorted(pickler.memo.copy().values())])
        return file.getvalue()


class _Pickler(pickle.Pickler):
    reducer_override = staticmethod(tensors.reduce_view)


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


class _ReferringPickler(_Pickler):
    numbers: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.get(id(value))


def _is_worth_sharing(value: Any) -> bool:
    """True of all values but those that are both immutable and short."""
    if (cls := type(value)) is str or cls is bytes:
        return len(value) >= _MIN_SHARED_LENGTH
    if cls is int:
        return int.bit_length(value) >= 8 * _MIN_SHARED_LENGTH
    return not (cls is float or cls is bool or value is None)


def _packed_ints(items: list[int]) -> bytes | None:
    """The integers in the least width that holds them all, or `None` if 8 bytes do not."""
    for code in "bhiq":
        try:
            return struct.pack(f"<{len(items)}{code}", *items)
        except struct.error:
            continue
    return None


_Method = Callable[[Encoder, Any], None]
_COLLECTION_TAGS: dict[type, int] = {
    list: tags.LIST,
    tuple: tags.TUPLE,
    set: tags.SET,
    frozenset: tags.FROZENSET,
    dict: tags.DICT,
}
_LEAF_WRITERS: dict[type, _Method] = {
    type(None): Encoder._constant,
    bool: Encoder._constant,
    int: Encoder._int,
    float: Encoder._float,
    str: Encoder._str,
    bytes: Encoder._bytes,
    bytearray: Encoder._bytes,
}
_CONTAINER_WRITERS: dict[type, _Method] = {
    **dict.fromkeys(_COLLECTION_TAGS, Encoder._collection),
    np.ndarray: Encoder._array,
    np.memmap: Encoder._array,
}
