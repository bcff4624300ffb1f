"""How functions, elements and errors travel between processes."""

import io
import os
import pickle
import socket
import traceback
from typing import Any, NamedTuple

import cloudpickle

from ops.runtime.failure import annotate
from ops.storage import exceptions

CHUNK_BYTES = 2 * 2**20
"""The estimated bytes in one message, which a loop has to pickle or unpickle in one go."""

PackedError = tuple[bytes, str]
Errors = dict[int, BaseException]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends an exception in parts, as pickle's way fails for most that have an `__init__`."""

    within: tuple[BaseException, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        if any(value is outer for outer in self.within):
            return str, (repr(value),)
        needed = exceptions.essentials(value)
        try:
            exceptions.assemble(type(value), needed, [], {}, {})
        except TypeError:  # An extension's class, which only its own `__reduce__` can make.
            return NotImplemented

        def part(content: object) -> bytes:
            try:
                return dumps(content, (*self.within, value))
            except Exception:  # A lock or a connection, say. The error matters more.
                return dumps(object.__repr__(content))

        fields = exceptions.fields(value)
        if isinstance(value, AttributeError):
            fields.pop("obj", None)  # It may be a whole model.
        return _assemble, (
            type(value),
            needed,
            [part(arg) for arg in value.args],
            {name: part(field) for name, field in fields.items()},
            {name: part(attribute) for name, attribute in vars(value).items()},
            part(value.__cause__),
        )


def _assemble(
    cls: type[BaseException],
    needed: tuple[Any, ...],
    args: list[bytes],
    fields: dict[str, bytes],
    attributes: dict[str, bytes],
    cause: bytes,
) -> BaseException:
    def load(part: bytes) -> Any:
        try:
            return pickle.loads(part)
        except Exception as error:
            return f"<cannot be unpickled: {error!r}>"

    error = exceptions.assemble(
        cls,
        needed,
        [load(arg) for arg in args],
        {name: load(field) for name, field in fields.items()},
        {name: load(attribute) for name, attribute in attributes.items()},
    )
    if isinstance(loaded := load(cause), BaseException):
        BaseException.__dict__["__cause__"].__set__(error, loaded)  # Its class may be frozen.
    return error


def dumps(value: object, within: tuple[BaseException, ...] = ()) -> bytes:
    """Pickle `value`, lambdas and closures included."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.within = within
    pickler.dump(value)
    return file.getvalue()


def pack_error(error: BaseException) -> PackedError:
    """`error`, and its traceback as text. This never fails."""
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None  # The error itself carries them.
    text = f"In process {os.getpid()} on {socket.gethostname()}:\n{''.join(report.format())}"
    try:
        return dumps(error), text.rstrip()
    except Exception:
        return b"", text.rstrip()


def unpack_error(packed: PackedError) -> BaseException:
    """The error, with the traceback as a note. This never fails."""
    data, text = packed
    error: BaseException
    try:
        error = pickle.loads(data)
    except Exception:
        error = RuntimeError("a worker raised an error that cannot be rebuilt in this process")
    annotate(error, text)
    return error


class Parcel(NamedTuple):
    """A chunk of values, pickled together or one by one, and the errors that replace some."""

    data: bytes | list[bytes]
    errors: dict[int, PackedError]


def pack(values: list[Any], errors: Errors, *, apart: bool = False) -> Parcel:
    """A value that cannot be pickled becomes an error in its place."""
    packed = {index: pack_error(error) for index, error in errors.items()}
    if not apart:
        try:
            return Parcel(dumps(values), packed)
        except Exception:
            pass  # Each is tried below.
    parts = []
    for index, value in enumerate(values):
        try:
            parts.append(dumps(value))
        except Exception as error:
            parts.append(dumps(None))
            annotate(error, "An element must be picklable to travel between processes")
            packed.setdefault(index, pack_error(error))
    return Parcel(parts, packed)


def unpack(parcel: Parcel) -> tuple[list[Any], Errors] | None:
    """The values and errors; or `None` if it must be packed `apart` to tell which value is bad."""
    if not isinstance(parcel.data, bytes):
        return unpack_apart(parcel)
    try:
        values = pickle.loads(parcel.data)
    except Exception:
        return None
    return values, _errors(parcel)


def unpack_apart(parcel: Parcel) -> tuple[list[Any], Errors]:
    """`unpack`, for a parcel that was packed `apart`. A bad value becomes an error in its place."""
    assert isinstance(parcel.data, list)
    values, errors = [], _errors(parcel)
    for index, part in enumerate(parcel.data):
        try:
            values.append(pickle.loads(part))
        except Exception as error:
            values.append(None)
            annotate(error, "An element could not be unpickled after it came from another process")
            errors.setdefault(index, error)
    return values, errors


def _errors(parcel: Parcel) -> Errors:
    return {index: unpack_error(packed) for index, packed in parcel.errors.items()}
