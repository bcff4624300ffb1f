"""Batches of sequences that differ in length, which one message can take end to end."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from ops.elements.convert import SCALARS
from ops.pieces import Pacer
from ops.state.costs import OBJECT_COST, measure

_ROW_COST = 400
"""To take one sequence in, and cut its results out again."""


def ragged_lengths(batch: Any) -> list[int] | None:
    """The length of each sequence, if `batch` holds nothing but sequences, of several lengths."""
    if type(batch) is list:
        if not batch or type(batch[0]) is str:  # The usual message, which must stay quick.
            return None
    elif not (isinstance(batch, list | tuple) or _is_column_of_objects(batch)):
        return None
    if not all(map(_is_sequence, batch)):
        return None
    lengths = list(map(len, batch))
    return lengths if len(set(lengths)) > 1 else None


def _is_column_of_objects(value: Any) -> bool:
    """That is how numpy and pandas hold sequences of several lengths."""
    return getattr(getattr(value, "dtype", None), "kind", None) == "O" and value.ndim == 1


def _is_sequence(value: Any) -> bool:
    if type(value) is list:
        return True
    if isinstance(value, SCALARS) or type(value) is bytearray:
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def measure_batch(batch: Any) -> tuple[int, float]:
    """As `measure`, which would take the first sequence's length for that of all."""
    if (lengths := ragged_lengths(batch)) is None:
        return measure(batch)
    count = sum(lengths)
    return count, OBJECT_COST * count + _ROW_COST * len(lengths)


def apply_to_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """`function(batch)`. A ragged one takes a single call too, and gives a list of arrays."""
    if (lengths := ragged_lengths(batch)) is None:
        return function(batch)
    flat: list[Any] = []
    pacer = Pacer()
    for sequence in batch:
        flat += sequence.tolist() if hasattr(sequence, "tolist") else sequence
        pacer.pause()
    results, rows = function(flat), []
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        rows.append(results[start:stop])
        pacer.pause()
    return rows
