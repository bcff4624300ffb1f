"""Decides how many rows of a Parquet row group to decode at a time, so that memory is bounded.

A chunk's size on disk says little of its size once decoded, if its values are in a dictionary.
Such a chunk is left encoded, for `cutting.py` to expand in parts. But a writer whose dictionary
has grown large stores the remaining values plainly, and asked for a dictionary, pyarrow would
gather all of those in it. That kind is decoded, in steps that allow for its longest entry.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ops.files.arrow.cutting import MAX_BLOCK_ROWS, value_bytes
from ops.files.arrow.types import arrow
from ops.files.blocks import BLOCK_BYTES

_DECODED_BYTES = 16 * 2**20
"""The most that one step should give."""
_SMALL_CHUNK_BYTES = 2 * 2**20
_USUAL_WIDTH = 8
_SHORT_WIDTH = 64


class Steps:
    """The steps through one row group. `chunks` and `schemas` are pyarrow's, for each leaf.

    `dictionary_of` reads the dictionary of a leaf, and gives `None` if it has none.
    """

    def __init__(
        self,
        count: int,
        chunks: dict[int, Any],
        schemas: dict[int, Any],
        dictionary_of: Callable[[int], Any],
    ) -> None:
        self.encoded: list[int] = []
        """The leaves to read as dictionaries."""
        self._count = count
        self._chunks = chunks
        self._schemas = schemas
        self._widths = dict.fromkeys(chunks, _USUAL_WIDTH)
        """How many bytes to allow for each value."""
        self._long_dictionaries: dict[int, Any] = {}
        """Those that keep the steps small, until the plain values have been reached."""
        self._cautious = False
        """Whether the size of some values shows only once they are decoded."""
        for leaf, chunk in chunks.items():
            schema = schemas[leaf]
            if schema.physical_type == "FIXED_LEN_BYTE_ARRAY":
                self._widths[leaf] = schema.length
            elif schema.physical_type == "BYTE_ARRAY":
                encodings = chunk.encodings
                if "DELTA_BYTE_ARRAY" in encodings or schema.logical_type.type == "JSON":
                    self._cautious = True  # These expand too, and pyarrow only gives them decoded.
                elif "RLE_DICTIONARY" in encodings or "PLAIN_DICTIONARY" in encodings:
                    self._allow_for_dictionary(leaf, dictionary_of)
        self._most = self._rows_that_fit()
        self.rows = 1 if self._cautious else self._most
        """How many to decode next."""

    def _allow_for_dictionary(self, leaf: int, dictionary_of: Callable[[int], Any]) -> None:
        chunk, schema = self._chunks[leaf], self._schemas[leaf]
        size = chunk.total_uncompressed_size
        if size * chunk.num_values <= 2 * BLOCK_BYTES:  # It cannot expand to much.
            return
        if size <= _SMALL_CHUNK_BYTES:
            self.encoded.append(leaf)
        elif (dictionary := dictionary_of(leaf)) is not None:
            longest = int(np.max(value_bytes(dictionary)))
            indices = chunk.num_values * (len(dictionary).bit_length() + 2) // 8
            has_plain_values = size - dictionary.nbytes - indices > _SMALL_CHUNK_BYTES
            is_short = longest <= _SHORT_WIDTH and not schema.max_repetition_level
            if not (is_short or has_plain_values):
                self.encoded.append(leaf)
                return
            self._widths[leaf] = longest
            if longest * MAX_BLOCK_ROWS > _DECODED_BYTES and schema.path == schema.name:
                self._long_dictionaries[leaf] = dictionary

    def _rows_that_fit(self) -> int:
        stored = sum(chunk.total_uncompressed_size for chunk in self._chunks.values())
        decoded = sum(self._widths[leaf] * chunk.num_values for leaf, chunk in self._chunks.items())
        by_stored = 2 * BLOCK_BYTES * self._count // max(1, stored)
        by_decoded = _DECODED_BYTES * self._count // max(1, decoded)
        return max(1, min(by_stored, by_decoded, MAX_BLOCK_ROWS))

    def learn_from(self, batch: Any) -> None:
        """Adjust `rows` to what the last step gave."""
        for leaf, dictionary in list(self._long_dictionaries.items()):
            if _ends_outside(batch[self._schemas[leaf].name], dictionary):
                # The plain values have begun, and no later one refers to the dictionary.
                del self._long_dictionaries[leaf]
                self._widths[leaf] = _USUAL_WIDTH
                self._most = self._rows_that_fit()
        if self._cautious:
            fitting = BLOCK_BYTES * len(batch) // max(1, batch.nbytes)
            self.rows = max(1, min(self._most, 2 * self.rows, fitting))
        else:
            self.rows = self._most


def _ends_outside(column: Any, dictionary: Any) -> bool:
    """Whether the column's last value is known not to be in the dictionary."""
    pa = arrow()
    try:
        last = column[-1:].cast(dictionary.type)[0]
    except pa.ArrowException:
        return False
    return bool(last.is_valid and pa.compute.index(dictionary, last).as_py() < 0)
