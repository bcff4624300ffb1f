"""How functions, elements and errors travel between processes."""

import io
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from ops.remote import arrays, functions
from ops.runtime import annotate
from ops.storage import exceptions

CHUNK_BYTES = 2 * 2**20
"""The estimated bytes in one message, which a loop has to pickle or unpickle in one go."""

SHARED_CHUNK_BYTES = 16 * 2**20
"""The same for large arrays that travel beside the pickle, which costs a loop nothing."""

Errors = dict[int, BaseException]
"""The errors in a chunk, by the position of the value that each stands in for."""


class PackedError(NamedTuple):
    """An exception on its way to another process."""

    data: bytes
    """Its pickle, which is empty if it has none."""
    traceback: str


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with better ways to send arrays, wrapped functions and exceptions.

    pickle rebuilds an exception as `cls(*args)`, which fails for most classes that have their own
    `__init__`. We bypass that, and pickle each argument and attribute on its own, so that one that
    cannot travel is replaced by a description and does not lose the whole error.
    """

    enclosing: tuple[BaseException, ...] = ()
    """The exceptions of which the value is a part. A reference back to one becomes its `repr`."""

    out_of_band = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return self._reduce_error(value)
        if reduced := arrays.reduce(value, self.out_of_band) or functions.reduce_wrapper(value):
            return reduced
        try:
            reduced = super().reducer_override(value)
        except NameError:
            if type(value) is not FunctionType:
                raise
            reduced = super().reducer_override(functions.without_annotations(value))
        if reduced is NotImplemented or len(reduced) < 6:  # It has no state to set.
            return reduced
        if isinstance(value, type):
            return functions.sparing_original(value, reduced)
        return functions.with_own_globals(reduced)

    def _reduce_error(self, value: BaseException) -> Any:
        if any(value is outer for outer in self.enclosing):
            return str, (repr(value),)
        essentials = exceptions.essentials(value)
        try:
            exceptions.assemble(type(value), essentials, [], {}, {})
        except TypeError:  # An extension's class, which only its own `__reduce__` can make.
            return NotImplemented
        part = partial(_ErrorPart, enclosing=(*self.enclosing, value))
        fields = exceptions.fields(value)
        if isinstance(value, AttributeError):
            fields.pop("obj", None)  # It may be a whole model.
        args = [part(arg) for arg in value.args]
        fields = {name: part(field) for name, field in fields.items()}
        attributes = {name: part(attribute) for name, attribute in vars(value).items()}
        parts = type(value), essentials, args, fields, attributes
        return _rebuild_error, (parts, part(value.__cause__))


class _ErrorPart:
    """An argument or attribute of an exception. It unpickles as that, or else as a description."""

    def __init__(self, content: object, enclosing: tuple[BaseException, ...]) -> None:
        try:
            self._data = dumps(content, enclosing)
        except Exception:  # A lock or a connection, say. The error matters more.
            self._data = dumps(object.__repr__(content))

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_part, (self._data,)


def _load_part(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        return f"<cannot be unpickled: {error!r}>"


def _rebuild_error(parts: tuple[Any, ...], cause: object) -> BaseException:
    error = exceptions.assemble(*parts)
    if isinstance(cause, BaseException):
        BaseException.__dict__["__cause__"].__set__(error, cause)  # Its class may be frozen.
    return error


def dumps(
    value: object,
    enclosing: tuple[BaseException, ...] = (),
    keep_in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> bytes:
    """Pickle `value`, lambdas and closures included."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL, keep_in_band)
    pickler.enclosing, pickler.out_of_band = enclosing, keep_in_band is not None
    pickler.dump(value)
    return file.getvalue()


class Pickled(NamedTuple):
    """A pickle, and the large buffers that were left out of it. Only a `Channel` sends those."""

    data: bytes
    buffers: Sequence[Any] = ()

    @classmethod
    def of(cls, value: object, out_of_band: bool) -> "Pickled":
        buffers: list[pickle.PickleBuffer] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if large := arrays.is_large(buffer):
                buffers.append(buffer)
            return not large

        return cls(dumps(value, keep_in_band=keep_in_band if out_of_band else None), buffers)

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


def pack_error(error: BaseException) -> PackedError:
    """`error`, and its traceback as text. This never fails."""
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None  # The error itself carries them.
    text = f"In process {os.getpid()} on {socket.gethostname()}:\n{''.join(report.format())}"
    try:
        return PackedError(dumps(error), text.rstrip())
    except Exception:
        return PackedError(b"", text.rstrip())


def unpack_error(packed: PackedError) -> BaseException:
    """The error, with the traceback as a note. This never fails."""
    error: BaseException
    try:
        error = pickle.loads(packed.data)
    except Exception:
        error = RuntimeError("a worker raised an error that cannot be rebuilt in this process")
    annotate(error, packed.traceback)
    return error


class Parcel(NamedTuple):
    """A chunk of values, pickled together or one by one, and the errors that replace some."""

    data: Pickled | list[Pickled]
    errors: dict[int, PackedError]

    def fitting(self, count: int) -> int:
        """How many values fit a chunk, going by the `count` in this parcel."""
        parts = self.data if isinstance(self.data, list) else [self.data]
        inside = sum(len(part.data) for part in parts)
        beside = sum(arrays.size_of(buffer) for part in parts for buffer in part.buffers)
        return int(count / max(inside / CHUNK_BYTES, beside / SHARED_CHUNK_BYTES))


def pack(values: list[Any], errors: Errors, out_of_band: bool, *, apart: bool = False) -> Parcel:
    """Pickle a chunk. A value that cannot be pickled becomes an error in its place.

    One pickle of all values is the quickest. They are pickled one by one if that fails, or if
    `apart` is set.
    """
    packed = {index: pack_error(error) for index, error in errors.items()}
    if not apart:
        try:
            return Parcel(Pickled.of(values, out_of_band), packed)
        except Exception:
            pass  # Each is tried below.
    parts = []
    for index, value in enumerate(values):
        try:
            parts.append(Pickled.of(value, out_of_band))
        except Exception as error:
            parts.append(Pickled(dumps(None)))
            annotate(error, "An element must be picklable to travel between processes")
            packed.setdefault(index, pack_error(error))
    return Parcel(parts, packed)


def unpack(parcel: Parcel) -> tuple[list[Any], Errors] | None:
    """The values and errors of a parcel.

    If values that were pickled together cannot be unpickled, nothing tells which one is at fault.
    Then this returns `None`, and the sender must pack them again, `apart`.
    """
    if isinstance(parcel.data, list):
        return unpack_apart(parcel)
    try:
        values = parcel.data.load()
    except Exception:
        return None
    return values, _unpack_errors(parcel)


def unpack_apart(parcel: Parcel) -> tuple[list[Any], Errors]:
    """`unpack`, for a parcel that was packed `apart`. A bad value becomes an error in its place."""
    assert isinstance(parcel.data, list)
    values, errors = [], _unpack_errors(parcel)
    for index, part in enumerate(parcel.data):
        try:
            values.append(part.load())
        except Exception as error:
            values.append(None)
            annotate(error, "An element could not be unpickled after it came from another process")
            errors.setdefault(index, error)
    return values, errors


def _unpack_errors(parcel: Parcel) -> Errors:
    return {index: unpack_error(packed) for index, packed in parcel.errors.items()}
