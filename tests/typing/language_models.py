"""A user's input pipeline for a language model. mypy and pyright check this; it is never run."""

from collections import Counter
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from pipeline import Dataset, Vocabulary

Row = dict[str, NDArray[Any]]


def tokenize(text: str) -> list[int]:
    return list(text.encode())


async def schedule(position: int) -> tuple[float, float]:
    return 1, position / 1000


def rows(web: Dataset[str], books: Dataset[str]) -> None:
    corpora = [corpus.map(tokenize).pack(2048) for corpus in (web, books)]
    weights = Dataset.counter().map(lambda position: [1, position])

    assert_type(web.map(tokenize).pack(9, mode="first_fit", padding_value={"a": 1}), Dataset[Row])
    assert_type(web.batch_by_cost(4096, collate=list), Dataset[list[str]])
    assert_type(Dataset.sample_from_datasets(corpora, np.ones(2)), Dataset[Row])
    assert_type(Dataset.sample_from_datasets(corpora, weights), Dataset[Row])
    assert_type(Dataset.sample_from_datasets(corpora, schedule), Dataset[Row])
    assert_type(Dataset.sample_from_datasets(corpora, lambda at: [1, at / 9]), Dataset[Row])


async def words(sentences: Dataset[list[str]]) -> None:
    counts = Counter(await sentences.unbatch().collect())
    vocab = Vocabulary.from_counts(counts, min_count=2, reserved=["<pad>"])

    assert_type(vocab, Vocabulary)
    assert_type(sentences.batch(64, collate=list).map(vocab.find), Dataset[Any])
