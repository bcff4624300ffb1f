"""Sequences of tokens: how `pack` reads them, and joins them into a row.

Whatever form a user's element has, a *sequence* here is a dict of arrays of numbers, whose first
axes have one length. The arrays are its *fields*.
"""

import struct
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ops.elements.arrays import Array, Shape
from ops.elements.collate import leaf_array
from ops.elements.foreign import as_numpy, is_table
from ops.elements.padding_values import for_array
from ops.pieces import PIECE, pieces

Fields = dict[Hashable, Array]
Layout = dict[Hashable, tuple[np.dtype[Any], Shape]]
"""The dtype of each field, and its shape after the first axis."""

TOKENS = "tokens"
"""The name of a bare sequence's one field."""
ADDED = ("segment_ids", "positions")
"""The fields that each row gets."""

_ONLY_SEQUENCES = "Keep only the fields that have a value for each token, with map()."


def length_of(sequence: Fields) -> int:
    """The number of tokens."""
    for field in sequence.values():
        return len(field)
    return 0


def cut(sequence: Fields, start: int, stop: int) -> Fields:
    """A view of some of the tokens."""
    return {key: field[start:stop] for key, field in sequence.items()}


def layout_of(sequence: Fields) -> Layout:
    """What the fields are like, apart from their length."""
    return {key: (field.dtype, field.shape[1:]) for key, field in sequence.items()}


def as_sequence(element: Any) -> Fields:
    """The fields of a user's element. They share memory with its arrays and tensors."""
    if type(element) in (list, np.ndarray) or not isinstance(element, Mapping):
        return {TOKENS: _as_field(element, None)}
    fields = {key: _as_field(value, key) for key, value in element.items()}
    if len(set(map(len, fields.values()))) != 1:
        lengths = {key: len(field) for key, field in fields.items()}
        raise ValueError(f"the fields must have one length, but have {lengths}. {_ONLY_SEQUENCES}")
    if type(element) is not dict and "input_ids" in fields and fields["input_ids"].ndim > 1:
        raise ValueError(
            f"this tokenizer's output is a batch, of shape {fields['input_ids'].shape}. Give the "
            "tokenizer one text and no return_tensors=, or put unbatch() before pack()."
        )
    return fields


def _as_field(value: Any, key: Hashable) -> Array:
    if type(value) in (np.ndarray, np.memmap):  # A memmap stays one: reading it may have to wait.
        field: Array = value
    elif isinstance(value, list | tuple | range):
        field = _from_items(value, key)
    elif isinstance(value, bytes | bytearray):
        field = np.frombuffer(bytes(value), np.uint8)
    elif isinstance(value, str):
        cure = "Tokenize it first." if key is None else _ONLY_SEQUENCES
        raise TypeError(f"{_path(key)} is text, but pack takes sequences of numbers. {cure}")
    elif is_table(value):
        raise TypeError(
            f"{_path(key)} is a table, whose columns would lose their names. Make a dict of the "
            "columns to pack, or take its rows with flat_map(Dataset.from_arrow)."
        )
    elif hasattr(type(value), "getbands"):
        cure = "Make an array of its patches first." if key is None else _ONLY_SEQUENCES
        raise TypeError(f"{_path(key)} is an image, not a sequence. {cure}")
    else:
        field = as_numpy(value)
    if not field.ndim:
        cure = "Give a list or an array, or a dict of those." if key is None else _ONLY_SEQUENCES
        raise TypeError(f"{_path(key)} is of type {type(value).__name__}, not a sequence. {cure}")
    if field.dtype.kind not in "biufc" and len(field):
        raise TypeError(
            f"{_path(key)} must hold nothing but numbers. Turn words into ids with a Vocabulary, "
            "and take a batch of sequences apart with unbatch()."
        )
    return field


def _from_items(items: Any, key: Hashable) -> Array:
    if not items:
        return np.empty(0, np.int64)
    if type(items[0]) is int:
        try:
            return _from_integers(items)
        except struct.error:  # Not all are integers, or one is beyond 64 bits.
            pass
    if isinstance(items, tuple) and np.ndim(items[0]):
        raise TypeError(
            f"{_path(key)} is a tuple of sequences. Give them names, as in "
            "{'tokens': tokens, 'labels': labels}."
        )
    try:
        if isinstance(items[0], tuple):  # Several numbers for each token, as a tokenizer's offsets.
            items = [list(item) for item in items]
        parts = [leaf_array(list(items[piece]), _path(key)) for piece in pieces(len(items))]
        return np.concatenate(parts)
    except (TypeError, ValueError):
        return np.empty(1, object)  # The caller says what is wrong with it.


def _from_integers(items: Any) -> Array:
    # struct converts Python's ints faster than numpy does, and refuses a float among them.
    if len(items) <= PIECE:
        return np.frombuffer(struct.pack(f"{len(items)}q", *items), np.int64)
    field = np.empty(len(items), np.int64)
    for piece in pieces(len(items)):
        struct.pack_into(f"{piece.stop - piece.start}q", field[piece].data, 0, *items[piece])
    return field


def _path(key: Hashable) -> str:
    return "the element" if key is None else f"element[{key!r}]"


def check_layout(layout: Layout, first: Layout, padding: Any) -> None:
    """Raise unless such a sequence can share a row with the `first`, and be padded."""
    if layout.keys() != first.keys():
        raise ValueError(
            f"this sequence has the fields {list(layout)}, but the first had {list(first)}. "
            "Give all sequences the same fields."
        )
    if taken := [key for key in ADDED if key in layout]:
        raise ValueError(f"pack adds the field {taken[0]!r} itself. Rename or drop the element's.")
    if isinstance(padding, dict) and (unknown := [key for key in padding if key not in layout]):
        raise ValueError(f"padding_value names {unknown}, but the fields are {list(layout)}")
    for key, (dtype, shape) in layout.items():
        first_dtype, first_shape = first[key]
        if shape != first_shape:
            raise ValueError(
                f"each token of {key!r} has the shape {shape}, but in the first sequence it had "
                f"{first_shape}. Tokens go along the first axis: take a batch apart with unbatch()."
            )
        integers = dtype.kind in "iu" and first_dtype.kind in "iu"
        if integers and np.promote_types(dtype, first_dtype).kind == "f":
            raise TypeError(
                f"{key!r} is {dtype}, but in the first sequence it was {first_dtype}, and no "
                "integer type holds both. Convert them to one type."
            )
        try:
            for_array(value := _padding_for(key, padding), dtype, None, repr(key))
        except (OverflowError, TypeError) as error:
            raise type(error)(
                f"cannot pad {key!r}, which is {dtype}, with {value!r}. Convert it to a wider "
                "type, or give padding_value a dict with a value for each field."
            ) from None


def _padding_for(key: Hashable, padding: Any) -> Any:
    return padding.get(key, 0) if isinstance(padding, dict) else padding


def join(segments: list[Fields], length: int, padding: Any) -> Fields:
    """A row of `length`: the segments end to end, then padding. It shares no memory with them."""
    row: Fields = {}
    sizes = list(map(length_of, segments))
    missing = length - sum(sizes)
    for key in segments[0]:
        parts = [segment[key] for segment in segments]
        if missing:
            # `check_layout` has seen that the value fits each part, so it widens no dtype.
            shape = missing, *parts[0].shape[1:]
            parts.append(np.full(shape, _padding_for(key, padding), parts[0].dtype))
        row[key] = np.concatenate(parts)
    row["segment_ids"] = segment_ids = np.zeros(length, np.int64)
    row["positions"] = positions = np.zeros(length, np.int64)
    counting, start = np.arange(max(sizes)), 0
    for number, size in enumerate(sizes, 1):
        segment_ids[start : start + size] = number
        positions[start : start + size] = counting[:size]
        start += size
    return row
