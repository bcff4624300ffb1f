"""The vocabulary actor.

Pickles from earlier releases name this module and `Vocabulary._restored`, and plain
`pickle.loads` must go on opening them. So neither may be moved or renamed.
"""

import operator
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ops.elements.convert import ElementType, as_numbers, element_type, infer_type
from ops.state.actor import Actor, BlockingActor, LookupStats, blocking
from ops.state.costs import free
from ops.state.store import State
from ops.state.vocabulary_counts import commonest
from ops.state.vocabulary_file import read_tokens
from ops.state.vocabulary_store import VocabularyStore


class Vocabulary(Actor[VocabularyStore]):
    """Gives tokens the ids 0, 1, 2 and so on, for any number of tasks, threads and event loops.

    Tokens are `str`, or `bytes` or integers if the first `tokens` are. An unknown token has the
    id `default_value` or, with `num_oov_buckets`, one of that many ids after the last token's:
    the one that TensorFlow gives it.

    >>> vocab = Vocabulary(["<pad>"])
    >>> asyncio.run(vocab.add(["to", "be", "or", "not", "to", "be"]))
    array([1, 2, 3, 4, 1, 2])
    >>> vocab.sync.find(["be", "question"])
    array([ 2, -1])
    """

    __module__ = "pipeline"  # So that pickles name no internal module.
    _kind = "Vocabulary"

    def __init__(
        self,
        tokens: Iterable[str] | Iterable[bytes] | Iterable[int] = (),
        *,
        num_oov_buckets: int = 0,
        default_value: int = -1,
        name: str | None = None,
    ) -> None:
        if isinstance(tokens, str | bytes):
            raise TypeError("tokens must be a list. To read a file, use Vocabulary.from_file().")
        if isinstance(tokens, set | frozenset):
            raise TypeError("a set would give other ids in each process. Pass sorted(tokens).")
        if _gives_other_ids(tokens):
            raise TypeError("ids go by order, not by value. Pass sorted(tokens, key=tokens.get).")
        if (buckets := operator.index(num_oov_buckets)) < 0:
            raise ValueError(f"num_oov_buckets must not be negative, got {buckets}")
        default = as_numbers(operator.index(default_value), np.dtype(np.int64), "default_value")
        listed = tokens if isinstance(tokens, np.ndarray) else list(tokens)
        store = VocabularyStore(_token_type(listed), buckets, int(default))
        store.fill(listed)
        super().__init__(store, name)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        encoding: str = "utf-8-sig",
        num_oov_buckets: int = 0,
        default_value: int = -1,
    ) -> Self:
        """The tokens of a local file, one a line, with ids from 0. This call blocks.

        Spaces belong to the token. An empty line or a repeated token would shift every later
        id, so it raises a `DataError` that names the lines. It also reads a `vocab.json`, a
        `tokenizer.json` and SentencePiece's `.vocab`.
        """
        tokens = read_tokens(os.path.expanduser(path), encoding)
        return cls(tokens, num_oov_buckets=num_oov_buckets, default_value=default_value)

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, float] | Mapping[bytes, float] | Mapping[int, float],
        *,
        min_count: float = 1,
        max_size: int | None = None,
        reserved: Iterable[str] | Iterable[bytes] | Iterable[int] = (),
        num_oov_buckets: int = 0,
        default_value: int = -1,
    ) -> Self:
        """The `reserved` tokens, then those counted at least `min_count` times, commonest first.

        Tokens with equal counts are sorted, so the ids do not depend on the order in which they
        were counted. `max_size` limits the tokens, the reserved ones included. This call blocks.

        >>> vocab = Vocabulary.from_counts({"be": 2, "or": 1, "to": 3}, reserved=["<pad>"])
        >>> vocab.sync.find(["<pad>", "to", "be", "or"])
        array([0, 1, 2, 3])
        """
        tokens = commonest(counts, min_count, max_size, reserved)
        return cls(tokens, num_oov_buckets=num_oov_buckets, default_value=default_value)

    @cached_property
    def sync(self) -> "BlockingVocabulary":
        """The same methods as blocking calls, for any thread."""
        return BlockingVocabulary(self)

    async def find(self, tokens: ArrayLike) -> Any:
        """The int64 id of each token, in the shape of `tokens`. Nothing is added.

        A batch of sequences that differ in length is one message too, and gives a list of arrays.
        So it does in `add` and `tokens`.

        >>> Vocabulary(["a", "b"]).sync.find([["b"], ["a", "b"]])
        [array([1]), array([0, 1])]
        """
        return await self._client.read(self._store.find_cost, self._store.find, tokens)

    async def add(self, tokens: ArrayLike) -> Any:
        """The int64 id of each token. New ones get the next ids, in order of appearance.

        Callers that race agree on every id, and an id never changes.
        """
        if self._store.buckets:
            raise ValueError(
                f"{self!r} cannot grow, since the next ids belong to its buckets. "
                "Use find(), or build it without num_oov_buckets."
            )
        return await self._client.write(self._store.add_cost, self._store.add, tokens)

    async def tokens(self, ids: ArrayLike) -> Any:
        """The token of each id. An id that has none, a bucket's too, is an `IndexError`.

        >>> Vocabulary(["a", "b"]).sync.tokens([1, 0])
        array(['b', 'a'], dtype=object)
        """
        return await self._client.read(self._store.find_cost, self._store.tokens, ids)

    async def size(self) -> int:
        """The number of ids: the tokens and the buckets."""
        return await self._client.read(free, self._store.size)

    def stats(self) -> LookupStats:
        """Counters as they stand now. A token that `add` has to add is a miss."""
        mailbox, store = self._mailbox, self._store
        return LookupStats(mailbox.messages, mailbox.backlog, store.hits, store.misses)

    @classmethod
    def _empty_like(cls, state: State) -> Self:
        token_type = element_type(state["token_dtype"])
        store = VocabularyStore(token_type, state["num_oov_buckets"], state["default_value"])
        vocabulary = cls.__new__(cls)
        Actor.__init__(vocabulary, store, state["name"])
        return vocabulary


class BlockingVocabulary(BlockingActor[LookupStats]):
    """What `Vocabulary.sync` is."""

    find = blocking(Vocabulary.find)
    add = blocking(Vocabulary.add)
    tokens = blocking(Vocabulary.tokens)
    size = blocking(Vocabulary.size)


def _token_type(tokens: Any) -> ElementType:
    """The type of a vocabulary's tokens, judged by the first. With none, it is `str`."""
    inferred = infer_type(tokens[:1], "tokens")
    if isinstance(inferred, np.dtype) and inferred.kind in "iu":
        return np.dtype(np.int64)
    return bytes if inferred is bytes else str


# doctest skips a class whose `__module__` is another, unless it is listed here.
__test__ = {"Vocabulary": Vocabulary}


def _gives_other_ids(tokens: Any) -> bool:
    """Whether it maps tokens to the ids from 0 in another order, as a tokenizer may."""
    if not (
        isinstance(tokens, Mapping) and all(isinstance(id, Integral) for id in tokens.values())
    ):
        return False
    ids = list(tokens.values())
    return ids != sorted(ids) == list(range(len(ids)))
