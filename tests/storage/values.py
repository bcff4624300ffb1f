"""One of everything that the format holds, and a strict comparison."""

import datetime as dt
import json
import struct
import subprocess
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np

ODD_NAN = struct.unpack("<d", bytes.fromhex("010000000000f0ff"))[0]
NESTED = np.dtype(
    [("id", ">u2"), (("title", "at"), "<f4", (2,)), ("inner", [("b", "?")])], align=True
)


def noted(error):
    error.add_note("in map()")
    error.attempts = [1, 2]
    return error


def everything():
    """The kept file of version 1 holds exactly this. Put new values in another list."""
    return [
        *(None, True, False, 0, -1, 127, 128, -129, 2**63, -(10**50)),
        *(0.1, -0.0, float("inf"), ODD_NAN, complex(-0.0, ODD_NAN)),
        *(Decimal("-1.500E+7"), Decimal("sNaN12"), Fraction(-1, 3), range(5, -(2**70), -3)),
        *("", "é\0😀", "\ud83d\ude00\udc80", b"", b"a\0", bytearray(b"\xff")),
        *(Path("a/b c"), PurePosixPath("/x"), PureWindowsPath("C:/x")),
        *(dt.date(1, 2, 3), dt.time(1, 2, 3, 4, dt.UTC), dt.timedelta(-1, 2, 3), dt.datetime.max),
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3), "here")),
        *([], (), set(), frozenset(), {}, [(1, [2.0, {"3"}])], frozenset({(1, 2)})),
        {"z": 1, 2: None, (3, b"4"): [], None: {}, 1.5: 0},
        *(list(range(9)), [2**15] * 9, [-(2**63)] * 9, [2**63] * 9, [1, True] * 9, [ODD_NAN] * 9),
        *(["", "é", "\ud800"] * 3, ["a\0b", ""] * 9, [""] * 9, [b"", b"\0x"] * 9),
        *(np.float32(1.5), np.float64(2), np.int8(-3), np.True_, np.complex64(1j)),
        *(np.str_("a\0"), np.bytes_(b"a\0"), np.datetime64("2024-01", "M"), np.void(b"ab")),
        np.array([-1, 1], np.int32).view(np.float32),
        np.arange(12, dtype=">i2").reshape(3, 4).T[::2],
        *(np.array(7), np.zeros((0, 3)), np.array(["a", "bc"]), np.array([b"a"]), np.zeros(2, [])),
        np.array([1, "NaT"], "m8[10ms]"),
        np.array([(1, [2, 3], (True,))], NESTED),
        np.array([(1, [2, 3], (True,))], NESTED)[0],
        np.array([(1, "x"), (2, None)], [("n", "i4"), ("any", "O")]),
        np.array([["a\0", "é" * 50]], np.dtypes.StringDType()),
        np.array(["a", None], np.dtypes.StringDType(na_object=None, coerce=False)),
        np.fromiter([[1, 2], np.ones(2), None, "a"], object).reshape(2, 2),
        noted(KeyError("key")),
        FileNotFoundError(2, "No such file", "a.txt"),
        OSError(18, "Cross-device link", "a", None, "b"),
        BlockingIOError(11, "Try again", 5),
        UnicodeDecodeError("utf-8", b"a\xff", 1, 2, "invalid start byte"),
        SyntaxError("bad", ("f.py", 1, 2, "x y")),
        *(StopIteration(3), SystemExit(4), ModuleNotFoundError("gone", name="m")),
        json.JSONDecodeError("Expecting value", "[1,", 3),
        subprocess.CalledProcessError(1, ["ls"], output=b"out"),
        ExceptionGroup("several", [ValueError(1), noted(TypeError())]),
    ]


def shared():
    """The kept file of version 2 holds exactly this. Put new values in another list."""
    lines = [f"{number:064}" for number in range(9)]
    row, in_pickle = np.arange(3), [1]
    holder = SimpleNamespace(row=row, first_seen=in_pickle)
    values = everything()
    return [values, list(values), lines, lines[::-1], row, holder, in_pickle, holder]


FIELDS = ("errno", "filename", "filename2", "characters_written", "start", "object", "lineno")
FIELDS += ("value", "code", "name", "exceptions")


def exact(value):
    """Something that is equal only for values of the same types and bits."""
    if isinstance(value, np.ndarray | np.void):
        if value.dtype.names:
            parts = [exact(value[name]) for name in value.dtype.names]
        else:
            parts = exact(value.tolist()) if value.dtype.kind in "OT" else value.tobytes()
        return type(value), repr(value.dtype), value.shape, parts
    if isinstance(value, BaseException):
        fields = [getattr(value, name, None) for name in FIELDS]
        return type(value), str(value), exact([value.args, vars(value), fields])
    if isinstance(value, dict):
        return type(value), exact(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exact(item)) for item in value)
    if isinstance(value, float | complex):
        return type(value), struct.pack("<dd", value.real, value.imag)
    return type(value), value if isinstance(value, str | bytes | int) else repr(value)
