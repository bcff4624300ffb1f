"""Checked by mypy, never run. An `ignore` that turns out needless fails the check too."""

from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from pipeline import Batcher, Dataset


async def fetch(number: int) -> bytes:
    return bytes(number)


async def chunks(data: bytes) -> AsyncIterator[float]:
    yield len(data)


def label(index: int, text: str) -> list[str]:
    return [text] * index


async def count(total: int, text: str) -> tuple[int, float]:
    return total, len(text)


async def chain() -> None:
    numbers = Dataset.range(9).shuffle(3).filter(lambda x: x > 1).prefetch()
    texts = numbers.map(fetch, 4).map(lambda data: data.decode()).take(3)

    assert_type(numbers, Dataset[int])
    assert_type(texts, Dataset[str])
    assert_type(numbers.map(lambda x: fetch(x)), Dataset[bytes])
    assert_type(numbers.map(fetch).parallel_interleave(chunks, 2), Dataset[float])
    assert_type(texts.flat_map(str.split), Dataset[str])
    assert_type(texts.enumerate().map(label), Dataset[list[str]])
    assert_type(texts.scan(0, count), Dataset[float])
    assert_type(texts.window(2), Dataset[list[str]])
    assert_type(texts.batch(2, collate=", ".join), Dataset[str])
    assert_type(Dataset.zip(numbers, texts), Dataset[tuple[int, str]])
    assert_type(await texts.collect(), list[str])
    async with texts.open() as stream:
        assert_type(await anext(stream), str)
    for text in texts:
        assert_type(text, str)

    texts.map(fetch)  # type: ignore[arg-type]


def tally(seen: dict[str, int], text: str) -> tuple[dict[str, int], int]:
    return seen, len(seen)


async def through_inner_datasets_and_state(texts: Dataset[str]) -> None:
    assert_type(texts.flat_map(lambda text: text.split()), Dataset[str])
    assert_type(texts.interleave(lambda text: [text.encode()], 2), Dataset[bytes])
    assert_type(texts.enumerate().flat_map(label), Dataset[str])
    assert_type(texts.batch(2, timeout=timedelta(1), collate=list).unbatch(), Dataset[str])
    assert_type(texts.scan({}, tally), Dataset[int])


def lengths(texts: list[str]) -> list[int | KeyError]:
    return [len(text) or KeyError(text) for text in texts]


async def scores(batch: NDArray[np.float32]) -> list[float]:
    return list(batch)


async def batchers(bare: Batcher) -> None:
    measure = Batcher(lengths, 8, collate=list, cost=lambda text: text.count(" "))

    assert_type(measure, Batcher[str, int])
    assert_type(await Batcher(scores, 8)([1, 2]), float)
    assert_type(await Batcher[int, float](lambda batch: batch / 2, 8)(1), float)
    assert_type(await bare(1), Any)

    await measure(1)  # type: ignore[arg-type]
