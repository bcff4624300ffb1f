"""Turns the bytes of a record back into a value. docs/formats.md has the layout."""

import io
import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from ops.errors import CheckpointError
from ops.pieces import Pacer
from ops.storage import composites, dtypes, exceptions, library_values, tags
from ops.storage.frames import SHARING_VERSION, FrameReader, damaged
from ops.storage.old_names import current_name
from ops.storage.stand_ins import CaselessDict, StandIn

_FLOAT = struct.Struct("<d")


class Decoder:
    """Reads what `Encoder` wrote. Only a pickle can make it run code that the data names."""

    def __init__(
        self, frames: FrameReader, *, allow_pickle: bool, secrets: Sequence[str] = ()
    ) -> None:
        self._secrets = secrets
        self._frames = frames
        self._byte, self._size, self._blob = frames.byte, frames.size, frames.blob
        self._allow_pickle = allow_pickle
        self._pacer = Pacer()
        self._objects: list[Any] = []
        """The objects that a reference can refer to, by number. See `encoder.py`."""
        self._incidental = False
        """Whether this is within a cause or a stand-in, which is not worth failing for."""

    def value(self) -> Any:
        """The next value."""
        return _READERS[self._byte()](self)

    def _numbered(self) -> Any:
        """A value that may be referred to later. Its own number follows, or that of its copy."""
        self._objects.append(self.value())
        return self._reference()

    def _reference(self) -> Any:
        if (number := self._size()) >= len(self._objects):
            raise damaged("it refers to an object that it does not hold")
        return self._objects[number]

    def _secret(self) -> str:
        if (number := self._size()) >= len(self._secrets):
            raise CheckpointError("the checkpoint is of another pipeline: it listed more files")
        return self._secrets[number]

    def _text(self) -> str:
        return self._blob().decode("utf-8", "surrogatepass")

    def _str(self) -> str:
        if (count := self._size()) == 1:  # Only a long text is stored in several parts.
            return self._text()
        return "".join([self._text() for _ in range(count)])

    def _bytearray(self) -> bytearray:
        result = bytearray()
        for chunk in self._frames.chunks(self._size()):
            result += chunk
        return result

    def _items(self) -> Iterable[Any]:
        return chain.from_iterable(map(self._block, _block_sizes(self._size())))

    def _dict(self) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for size in _block_sizes(self._size()):
            result.update(zip(self._block(size), self._block(size), strict=True))
        return result

    def _block(self, size: int) -> list[Any]:
        """The `size` items of the next block."""
        self._pacer.pause()
        items: list[Any] = []
        match self._byte():
            case tags.MIXED:
                for position in range(1, size + 1):
                    items.append(_READERS[self._byte()](self))
                    if not position & 255:
                        self._pacer.pause()
            case tags.INTS:
                items = self._ints(size)
            case tags.FLOATS:
                items = np.frombuffer(self._blob(), "<f8").tolist()
            case tags.STRS:
                items = self._text().split("\0")
            case tags.BYTE_STRINGS:
                edges, data = accumulate(self._ints(size), initial=0), self._blob()
                items = [data[start:end] for start, end in pairwise(edges)]
            case tags.NUMBERED:
                items = self._block(size)
                self._objects += items
            case _:
                raise damaged("a block has an unknown tag")
        if len(items) != size:
            raise damaged("a block has the wrong length")
        return items

    def _ints(self, size: int) -> list[int]:
        data = self._blob()
        items: list[int] = np.frombuffer(data, f"<i{len(data) // size}").tolist()
        return items

    def _array(self) -> Any:
        dtype = dtypes.build(self.value())
        array: Any = np.ndarray([self._size() for _ in range(self._size())], dtype)
        self._fill(array)
        return array

    def _fill(self, array: np.ndarray[Any, Any]) -> None:
        """Read the elements into `array`.

        Raw bytes are copied only into a dtype without objects: bytes from a file must never
        land where numpy keeps pointers.
        """
        start = 0
        if array.dtype.kind in "OT":
            flat = array.reshape(-1)
            for size in _block_sizes(array.size):
                flat[start : start + size] = np.fromiter(self._block(size), object, size)
                start += size
        elif array.dtype.hasobject:
            for name in array.dtype.names or ():
                self._fill(field := np.empty(array[name].shape, array[name].dtype))
                array[name] = field
        elif array.nbytes:
            view = array.reshape(-1).view(np.uint8).data
            for chunk in self._frames.chunks(array.nbytes):
                view[start : start + len(chunk)] = chunk
                start += len(chunk)
                self._pacer.pause()

    def _composite(self) -> Any:
        name, parts = self.value(), self.value()
        composite = composites.BY_NAME.get(name)
        return composite.join(*parts) if composite else library_values.join(name, parts)

    def _exception(self) -> BaseException:
        cls = _exception_class([(self.value(), self.value())])
        essentials, args = self.value(), [self.value() for _ in range(self._size())]
        return exceptions.assemble(cls, essentials, args, self._pairs(), self._pairs())

    def _linked_exception(self) -> BaseException:
        names = self.value()
        # A cause is often of a module that its library imports only when it is first used.
        cls = _exception_class(names if self._incidental else names[:1])
        essentials, args = self.value(), [self.value() for _ in range(self._size())]
        fields, attributes = ({n: self.value() for n in iter(self.value, None)} for _ in range(2))
        if (text := self.value()) is not None:
            cls = exceptions.keep_str(cls, text, attributes)
        error = exceptions.assemble(cls, essentials, args, fields, attributes)
        exceptions.link(error, self._incidental_value(), self._incidental_value(), self.value())
        return error

    def _incidental_value(self) -> Any:
        outer, self._incidental = self._incidental, True
        value = self.value()
        self._incidental = outer
        return value

    def _pairs(self) -> dict[str, Any]:
        return {self.value(): self.value() for _ in range(self._size())}

    def _pickle(self) -> Any:
        type_name = self.value()
        if not self._allow_pickle:
            raise CheckpointError(
                f"the saved data holds a pickled {type_name}, and loading that can run any code. "
                "Pass allow_pickle=True if you trust where it came from."
            )
        unpickler = _Unpickler(io.BytesIO(self._blob()))
        unpickler.objects = self._objects
        try:
            value = unpickler.load()
        except Exception as error:
            raise CheckpointError(f"cannot unpickle a saved {type_name}: {error}") from error
        # The encoder numbered the objects in the pickler's memo, which has the same order.
        if self._frames.version >= SHARING_VERSION:
            self._objects += unpickler.memo.copy().values()
        return value


class _Unpickler(pickle.Unpickler):
    """Resolves references to numbered objects, and names that have moved."""

    objects: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.objects[number]

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*current_name(module, name))


def _exception_class(names: list[tuple[str, str]]) -> type[BaseException]:
    """The first of these classes that is loaded."""
    for saved in names:
        if (cls := exceptions.find_class(*current_name(*saved))) is not None:
            return cls
    module, name = current_name(*names[0])
    raise CheckpointError(
        f"the saved data holds a {module}.{name}, but no exception class of that name is "
        f"loaded. Import {module} first."
    )


def _block_sizes(count: int) -> Iterable[int]:
    if 0 < count <= tags.BLOCK_ITEMS:  # The usual case, without the cost of a generator.
        return (count,)
    return (min(tags.BLOCK_ITEMS, count - start) for start in range(0, count, tags.BLOCK_ITEMS))


_READERS: dict[int, Callable[[Decoder], Any]] = {
    tags.NONE: lambda _: None,
    tags.FALSE: lambda _: False,
    tags.TRUE: lambda _: True,
    tags.INT: lambda self: int.from_bytes(self._blob(), "little", signed=True),
    tags.FLOAT: lambda self: _FLOAT.unpack(self._frames.take(_FLOAT.size))[0],
    tags.STR: Decoder._str,
    tags.BYTES: lambda self: self._blob(),
    tags.BYTEARRAY: Decoder._bytearray,
    tags.LIST: lambda self: list(self._items()),
    tags.TUPLE: lambda self: tuple(self._items()),
    tags.SET: lambda self: set(self._items()),
    tags.FROZENSET: lambda self: frozenset(self._items()),
    tags.DICT: Decoder._dict,
    tags.ARRAY: Decoder._array,
    tags.NUMPY_SCALAR: lambda self: self._array()[()],
    tags.SECRET: Decoder._secret,
    tags.COMPOSITE: Decoder._composite,
    tags.EXCEPTION: Decoder._exception,
    tags.LINKED_EXCEPTION: Decoder._linked_exception,
    tags.STAND_IN: lambda self: StandIn(self.value(), self.value(), self._incidental_value()),
    tags.CASELESS_DICT: lambda self: CaselessDict(self.value()),
    tags.PICKLE: Decoder._pickle,
    tags.NUMBERED: Decoder._numbered,
    tags.REFERENCE: Decoder._reference,
}
