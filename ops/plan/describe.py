"""Spells an operator's arguments as text that is the same in every process."""

import enum
import numbers
import os
import zlib
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np

from ops.calls import Function
from ops.elements import Spec, structure
from ops.urls import shown

FUNCTION = "function "
"""What the text of a function starts with. Its name follows."""

_SCALARS = str | bytes | numbers.Number | range | enum.Enum | date | timedelta | Spec | None
_LONGEST = 200


def describe_all(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The text of each argument that is set.

    `None` and false are left out, so that a later release can add an option, and still agree
    with the checkpoints of runs that do not use it.
    """
    return {k: describe(v) for k, v in arguments.items() if v is not None and v is not False}


def describe(value: Any) -> str:
    """Much like `repr`, but short, and with no addresses in it."""
    text = _spell(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({checksum(text)})"


def checksum(text: str) -> str:
    """A few characters that differ for another text."""
    return f"{zlib.crc32(text.encode('utf-8', 'surrogatepass')):08x}"


def immutable_part(value: Any) -> Any:
    """A user's value with `None` for all that can change in place, which is never compared."""
    if isinstance(value, tuple):
        return tuple(map(immutable_part, value))
    return value if isinstance(value, _SCALARS | os.PathLike | np.generic) else None


def _spell(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, _SCALARS):
        return repr(shown(value) if type(value) is str else value)
    if isinstance(value, Function):
        return FUNCTION + value.name
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    if structure.is_structure(type(value)):
        parts = zip(structure.keys(value), structure.parts(value), strict=True)
        return f"{{{', '.join(sorted(f'{_spell(k)}: {_spell(v)}' for k, v in parts))}}}"
    return (value if isinstance(value, type) else type(value)).__name__
