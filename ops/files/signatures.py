"""Tells a file's format by its first bytes, so that a reader can say what it was given instead.

This only ever decides an error. How a file is read never depends on it.
"""

import re
from collections.abc import Container
from enum import Enum
from functools import cache

from ops.files.parser import Damage

HEAD_BYTES = 2**16
"""How much of the start of a file `identify` looks at."""


class Format(Enum):
    """What a file is, and what to do with it."""

    TEXT = "text", "Read it with from_text, from_csv or from_jsonl."
    JSON_LINES = "JSON Lines", "Read it with from_jsonl."
    JSON_ARRAY = "a JSON array", "Read its items with from_json."
    JSON_LINE_ARRAY = "a JSON array, on one line", "Read its items with from_json."
    JSON_OBJECT = "a JSON object, over many lines", "Load it with json.load."
    HTML = "a web page", "If it was downloaded, check the address and the login."
    LFS_POINTER = "a Git LFS pointer", "Fetch the real file with `git lfs pull`."
    TFRECORD = "TFRecord", "Read it with from_tfrecord."
    TAR = "a tar archive", "Read it with from_webdataset, or one member as tar://member::path."
    PARQUET = "Parquet", "Read it with from_parquet."
    ARROW = "Arrow IPC (Feather)", "Read it with from_arrow."
    EXCEL = "a spreadsheet", "Save it as CSV, or give a data frame of it to from_arrow."
    ZIP = "a zip archive", 'Pass compression="zip", or unpack it.'
    GZIP = "compressed with gzip", 'Pass compression="gzip", or unpack it.'
    BZ2 = "compressed with bz2", 'Pass compression="bz2", or unpack it.'
    XZ = "compressed with xz", 'Pass compression="xz", or unpack it.'
    ZSTD = "compressed with zstd", 'Pass compression="zstd", or unpack it.'
    NUMPY = "a numpy array", "Load it with numpy.load, and use from_tensor_slices."
    SQLITE = "an SQLite database", "Query it in a generator, and use from_generator."
    HDF5 = "HDF5", "Read it with h5py in a generator, and use from_generator."
    AVRO = "Avro", "Convert it to Parquet, or read it in a generator."
    ORC = "ORC", "Read it with pyarrow.orc, and use from_arrow."
    PDF = "PDF", "Extract its text first."

    def problem(self) -> str:
        """The message for a file of this format that was given to another's reader."""
        return "the file is {}. {}".format(*self.value)


_JSON_ARRAYS = Format.JSON_ARRAY, Format.JSON_LINE_ARRAY
_ACCEPTED: dict[str, Container[Format]] = {
    "from_text": (
        *_JSON_ARRAYS,
        Format.TEXT,
        Format.JSON_LINES,
        Format.JSON_OBJECT,
        Format.HTML,
        Format.LFS_POINTER,
    ),
    "from_csv": (Format.TEXT,),
    "from_jsonl": (Format.TEXT, Format.JSON_LINES, Format.JSON_LINE_ARRAY),
    "from_json": (Format.TEXT, *_JSON_ARRAYS),
    "from_tfrecord": (Format.TFRECORD,),
    "from_webdataset": (Format.TAR,),
    "from_fixed_length": tuple(Format),
}

# Each binary format's pattern has a byte that text lacks, or else is too long to occur by chance.
_PATTERNS = {
    Format.PARQUET: rb"PAR1\x15",
    Format.ARROW: rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff...\0\x10\0\0\0",
    Format.EXCEL: rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_Types\]|_rels/|xl/|docProps/"
    rb"|mimetypeapplication/vnd.oasis.opendocument.spreadsheet)",
    Format.ZIP: rb"PK\x03\x04|PK\x05\x06",
    Format.GZIP: rb"\x1f\x8b\x08",
    Format.BZ2: rb"BZh[1-9]1AY&SY",
    Format.XZ: rb"\xfd7zXZ\0",
    Format.ZSTD: rb"\x28\xb5\x2f\xfd",
    Format.NUMPY: rb"\x93NUMPY",
    Format.SQLITE: rb"SQLite format 3\0",
    Format.HDF5: rb"\x89HDF\r\n",
    Format.AVRO: rb"Obj\x01",
    Format.ORC: rb"ORC.{0,8}[\0-\x08]",
    Format.PDF: rb"%PDF-\d\.\d\s+%[\x80-\xff]",
    Format.LFS_POINTER: rb"version https://git-lfs\.",
    Format.HTML: rb"(?i:\s*<!doctype html|\s*<html[ >])",
}
_NOT_CONTROL = bytes([*range(0x09, 0x0E), *range(0x1B, 0x100)])
_NO_JSON = rb"\s*[!-Z\\-z|-~]"
"""The start of a text that is surely neither an array nor an object."""


def accepted_by(reader: str) -> Container[Format]:
    """The formats that the reader of this name may be given."""
    return _ACCEPTED[reader]


def refuse_other_formats(head: bytes, accepted: Container[Format]) -> None:
    """Raise `Damage` if the file that starts with `head` is known to be of another format."""
    if (found := identify(head)) is not None and found not in accepted:
        raise Damage(found.problem())


def identify(head: bytes) -> Format | None:
    """The format of the file that starts with `head`, if it is certain."""
    head = head[:HEAD_BYTES]
    # These two first: they start with a length and a name, which may look like anything.
    if _is_tfrecord(head):
        return Format.TFRECORD
    if _is_tar(head):
        return Format.TAR
    signatures, no_json = _compiled()
    if signatures.match(head):
        return next(kind for kind, each in _PATTERNS.items() if re.match(each, head, re.DOTALL))
    if not head or head[:512].translate(None, _NOT_CONTROL):
        return None
    text = "" if no_json.match(head) else head.decode("utf-8-sig", "replace").lstrip()
    found_json = _json_format(text, is_whole=len(head) < HEAD_BYTES)
    # A stream may begin with a few bytes only, such as those of a name in a tar header.
    return found_json or (Format.TEXT if b"\n" in head or len(head) >= 512 else None)


@cache
def _compiled() -> list[re.Pattern[bytes]]:
    """Any signature, and `_NO_JSON`: compiled at their first use, so that importing stays quick."""
    return [re.compile(each, re.DOTALL) for each in (b"|".join(_PATTERNS.values()), _NO_JSON)]


def _json_format(text: str, *, is_whole: bool) -> Format | None:
    """Which kind of JSON the text is. A table under a title that is JSON is none."""
    if not text.startswith(("[", "{")):
        return None
    import json  # Not at the top, so that importing stays quick.

    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        at_the_end = error.msg.startswith("Unterminated") or error.pos > len(text) - 20
        # A bracket on a line of its own, and then a good line: not just a bad line of JSON Lines.
        is_indented = re.match(r".\s*\n", text) and error.lineno > 2
        if not (is_indented or (at_the_end and not is_whole)):
            return None
        end = len(text)
    except (ValueError, RecursionError):
        return None
    is_array, more = text[0] == "[", text[end:].rstrip()
    if more and not re.match(r"\s*\n\s*[{[]", more):
        return None
    if "\n" in text[:end]:
        return Format.JSON_ARRAY if is_array else Format.JSON_OBJECT
    return Format.JSON_LINE_ARRAY if is_array and not more else Format.JSON_LINES


def _is_tfrecord(head: bytes) -> bool:
    """Whether a length is followed by its masked CRC-32C. It needs no extra, for 8 bytes."""
    if head[5:8] != bytes(3):
        return False
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return head[8:12] == (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def _is_tar(head: bytes) -> bool:
    """Whether the first block has its checksum, the sum of its bytes, in octal at 148."""
    if len(head) < 512 or 0 not in head[:512]:
        return False
    if not (stored := re.match(rb" *([0-7]+)[ \0]", head[148:156])):
        return False
    return int(stored[1], 8) == sum(head[:148]) + 8 * ord(" ") + sum(head[156:512])
