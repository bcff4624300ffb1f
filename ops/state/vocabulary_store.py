"""The contents of a vocabulary, and its messages."""

from typing import Any

import numpy as np

from ops.elements.arrays import Array
from ops.elements.convert import ElementType, as_numbers, type_name
from ops.extras import require
from ops.pieces import pieces
from ops.state.index import new_index
from ops.state.ragged import apply_to_batch, measure_batch
from ops.state.store import State, Store
from ops.state.text_index import TextIndex

_ID = np.dtype(np.int64)
_ONE = np.array(1, _ID)  # numpy would convert a Python 1 anew in every subtraction.
_FINGERPRINT_COST = 500


class VocabularyStore(Store):
    """An index, in which the token with id `n` has row `n + 1`."""

    def __init__(self, token_type: ElementType, buckets: int, default: int) -> None:
        self._token_type = token_type
        self._index = new_index(token_type)
        self._default = default
        self.buckets = buckets
        self.frozen = buckets > 0
        self.layout = {"token_dtype": type_name(token_type), "num_oov_buckets": buckets}
        self.hits = self.misses = 0
        if buckets:
            farmhash = require("farmhash", extra="farmhash", feature="num_oov_buckets")
            self._fingerprint = farmhash.fingerprint64

    def find_cost(self, tokens: Any) -> float:
        count, cost = measure_batch(tokens)
        return cost + count * (_FINGERPRINT_COST if self.buckets else self._index.key_cost)

    def add_cost(self, tokens: Any) -> float:
        count, cost = measure_batch(tokens)
        cost += count * self._index.key_cost
        return cost if self._index.has_room(count) else cost + self.whole_cost()

    def whole_cost(self, *args: Any) -> float:
        return 100 * len(self._index)

    def size(self) -> int:
        return len(self._index) + self.buckets

    def fill(self, tokens: Any) -> None:
        """Replace the contents by `tokens`, which must be distinct."""
        index = new_index(self._token_type)
        flat, shape = index.parse(tokens, "tokens")
        if len(shape) != 1:
            raise ValueError(f"tokens must be a flat sequence, got shape {shape}")
        ids = index.add(flat) - 1
        if len(index) < len(flat):
            again = int((ids != np.arange(len(ids))).argmax())
            raise ValueError(
                f"the token {index.to_scalar(flat[again])!r} stands at {ids[again]} and again at "
                f"{again}. Use add() for tokens that may repeat."
            )
        self._index = index

    def find(self, tokens: Any) -> Any:
        index = self._index
        if type(tokens) is index.scalar and (row := index.find_one(tokens)):
            self.hits += 1
            return np.int64(row - 1)
        return apply_to_batch(self._find, tokens)

    def add(self, tokens: Any) -> Any:
        return apply_to_batch(self._add, tokens)

    def tokens(self, ids: Any) -> Any:
        return apply_to_batch(self._tokens, ids)

    def _find(self, tokens: Any) -> Any:
        index = self._index
        flat, shape = index.parse(tokens, "tokens")
        ids = index.find(flat).astype(_ID, copy=False)
        absent = (ids == 0).nonzero()[0]
        ids -= 1
        if self.buckets:
            for piece in pieces(len(absent), 1024):
                places = absent[piece]
                ids[places] = [self._bucket(index.to_scalar(flat[at])) for at in places.tolist()]
        else:
            ids[absent] = self._default
        self.hits += len(ids) - len(absent)
        self.misses += len(absent)
        return ids.reshape(shape) if shape else ids[0]

    def _add(self, tokens: Any) -> Any:
        index = self._index
        before = len(index)
        ids = self._add_text_list(tokens)
        if ids is None:
            flat, shape = index.parse(tokens, "tokens")
            ids = index.add(flat).reshape(shape)
        added = len(index) - before
        self.hits += ids.size - added
        self.misses += added
        return ids - _ONE

    def _tokens(self, ids: Any) -> Any:
        count = len(self._index)
        try:
            array = as_numbers(ids, _ID, "ids", bools=False)
        except OverflowError:
            raise IndexError("an id is beyond the size of any vocabulary") from None
        if len(bad := array[(array < 0) | (array >= count)]):
            is_bucket = count <= bad[0] < self.size()
            why = "is a bucket, which has no token" if is_bucket else "is unused"
            raise IndexError(f"id {bad[0]} {why}: the tokens have the ids in [0, {count})")
        return self._index.keys(array.ravel() + 1).reshape(array.shape)[()]

    def export_state(self) -> State:
        tokens = self._index.keys(np.arange(1, len(self._index) + 1))
        return {"default_value": self._default, "tokens": tokens}

    def import_state(self, state: State) -> None:
        self.fill(state["tokens"])

    def _add_text_list(self, tokens: Any) -> Array | None:
        """The fast path of `add`: the rows for a flat list of text, or `None` for anything else.

        It skips `parse`, a pass over all tokens, since `TextIndex.add` checks the new ones.
        """
        if type(tokens) is not list or not isinstance(self._index, TextIndex):
            return None
        try:
            return self._index.add(tokens)
        except TypeError:
            return None

    def _bucket(self, token: str | bytes | int) -> int:
        """The id of an unknown token, by the hash that TensorFlow uses."""
        text = token if isinstance(token, bytes) else str(token).encode(errors="surrogatepass")
        return len(self._index) + int(self._fingerprint(text)) % self.buckets
