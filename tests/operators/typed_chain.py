"""Checked by mypy, never run. An `ignore` that turns out needless fails the check too."""

from collections.abc import AsyncIterator
from typing import assert_type

from pipeline import Dataset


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
