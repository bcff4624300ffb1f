"""Saves values as versioned, checksummed records, and loads them without running code.

`kind` says what a record is for, so that one cannot be mistaken for another. Everything here
blocks, and shares the GIL well enough to run in a thread beside an event loop.

>>> loads(dumps({"seen": {1, 2}}, kind="example"), kind="example")
{'seen': {1, 2}}
"""

import io
from collections.abc import Mapping, Sequence
from typing import IO, Any

from ops.errors import CheckpointError
from ops.storage.decoder import Decoder
from ops.storage.encoder import Encoder
from ops.storage.frames import PLAIN_VERSION, SHARING_VERSION, FrameReader, FrameWriter, damaged

_MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
"""What decoding can raise when the checksums are right, but the content makes no sense."""


def dump(
    value: object,
    file: IO[bytes],
    *,
    kind: str,
    allow_pickle: bool = False,
    share: bool = False,
    frozen: Mapping[int, Any] | None = None,
    secrets: Mapping[str, int] | None = None,
) -> None:
    """Append one record to a buffered binary file.

    With `share`, an object that stands in several places of the value is stored once, and loads
    as one object. Only its first place counts towards the limit on nesting. Exceptions then
    keep their causes too, and get substitutes for the parts that the format cannot hold.

    `frozen` has, by the `id` of a container or an array, an earlier copy to read in its place.
    Of a string in `secrets` only its number is stored, by which `load` finds it in its own.

    Raises `CheckpointError` for a value that the format cannot hold. The file may then end in
    a part of the record, which `load` refuses.
    """
    frames = FrameWriter(file.write, SHARING_VERSION if share else PLAIN_VERSION)
    encoder = Encoder(
        frames.write, allow_pickle=allow_pickle, share=share, frozen=frozen or {}, secrets=secrets
    )
    encoder.value(kind)
    encoder.value(value)
    frames.end(encoder.pending)


def dumps(
    value: object,
    *,
    kind: str,
    allow_pickle: bool = False,
    share: bool = False,
    frozen: Mapping[int, Any] | None = None,
    secrets: Mapping[str, int] | None = None,
) -> bytes:
    """One record, as bytes."""
    dump(
        value,
        file := io.BytesIO(),
        kind=kind,
        allow_pickle=allow_pickle,
        share=share,
        frozen=frozen,
        secrets=secrets,
    )
    return file.getvalue()


def load(
    file: IO[bytes], *, kind: str, allow_pickle: bool = False, secrets: Sequence[str] = ()
) -> Any:
    """The value of the next record. The file is left just after that record.

    Raises `EOFError` at a clean end of the file, and `CheckpointError` for a record that is
    damaged, of another kind or of a newer version, or that holds a pickle that is not allowed.
    """
    frames = FrameReader(file)
    decoder = Decoder(frames, allow_pickle=allow_pickle, secrets=secrets)
    try:
        if (saved := decoder.value()) != kind:
            raise CheckpointError(f"expected a saved {kind}, but this is a saved {saved}")
        value = decoder.value()
    except _MALFORMED as error:
        raise CheckpointError(f"the saved data cannot be read: {error!r}") from error
    frames.end()
    return value


def loads(
    data: bytes, *, kind: str, allow_pickle: bool = False, secrets: Sequence[str] = ()
) -> Any:
    """The value of `data`, which must be exactly one record."""
    return load_only(io.BytesIO(data), kind=kind, allow_pickle=allow_pickle, secrets=secrets)


def load_only(
    file: IO[bytes], *, kind: str, allow_pickle: bool = False, secrets: Sequence[str] = ()
) -> Any:
    """The value of a file that must be exactly one record."""
    try:
        value = load(file, kind=kind, allow_pickle=allow_pickle, secrets=secrets)
    except EOFError:
        raise damaged("it is empty") from None
    if file.read(1):
        raise damaged("it goes on after its end")
    return value
