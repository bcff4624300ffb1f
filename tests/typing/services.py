"""A user's workers and services. mypy and pyright check this; it is never run."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray
from redis.asyncio import Redis

from pipeline import Batcher, Dataset, LookupTable, RateLimit, Variable, Vocabulary
from pipeline.connectors import KafkaTopic, PostgresQuery, PostgresTable, RedisStream
from pipeline.distributed import ProcessExecutor, host
from pipeline.extend import Sink, Source, Transform
from pipeline.torch import Loader


class Inbox:
    async def read(self) -> list[bytes] | None:
        return [b"hello"]


class Spool:
    def read(self) -> tuple[str, ...]:
        return ("hello",)


class Words:
    async def process(self, text: str) -> AsyncIterator[int]:
        yield len(text)


class Archive:
    async def write(self, numbers: list[int]) -> None:
        print(numbers)


class Log:
    def write(self, anything: Sequence[object]) -> None:
        print(anything)


async def make_words() -> Words:
    return Words()


async def worker(stop: asyncio.Event) -> None:
    texts = Dataset.from_source(Inbox(), retries=3).map(bytes.decode)
    lengths = texts.transform(Words)

    assert_type(Dataset.from_source(Spool()), Dataset[str])
    assert_type(lengths, Dataset[int])
    assert_type(texts.transform(make_words), Dataset[int])
    assert_type(await lengths.write(Archive(), stop=stop), int)
    assert_type(await lengths.write(Log()), int)


async def any_worker(source: Source[str], words: Transform[str, int], sink: Sink[int]) -> None:
    await Dataset.from_source(source).transform(lambda: words).write(sink)


async def connectors(client: Redis, topic: KafkaTopic, dsn: str) -> None:
    entries = Dataset.from_source(RedisStream(client, "events", "workers", "first"))
    rows = Dataset.from_source(PostgresQuery(dsn, "SELECT * FROM events", "id"))

    assert_type(entries, Dataset[tuple[Any, dict[Any, Any]]])
    assert_type(rows, Dataset[dict[str, Any]])
    await rows.write(PostgresTable(dsn, "copies", job="copy"))
    await entries.map(lambda _, fields: {"size": len(fields)}).write(PostgresTable(dsn, "sizes"))
    await Dataset.from_source(topic).map(lambda record: record.offset).write(Log())


def training(samples: Dataset[tuple[str, int]]) -> None:
    loader = Loader(samples.shuffle().distribute(2, 0).batch(8), device="cpu")
    loader.set_epoch(len(loader))

    assert_type(loader.state_dict(), dict[str, Any])
    assert_type([batch for batch in loader], list[Any])  # noqa: C416


def lengths(texts: list[str]) -> list[int]:
    return list(map(len, texts))


async def lengths_or_errors(texts: list[str]) -> list[int | Exception]:
    return [len(text) or KeyError(text) for text in texts]


def lengths_or_key_errors(texts: list[str]) -> list[int | KeyError]:
    return [len(text) or KeyError(text) for text in texts]


async def scores(batch: NDArray[np.float32]) -> list[float]:
    return list(batch)


async def batchers(bare: Batcher, texts: Dataset[str]) -> None:
    async with Batcher(lengths, 8, collate=list, cost=lambda text: text.count(" ")) as measure:
        assert_type(measure, Batcher[str, int])
        assert_type(texts.map(measure, 64), Dataset[int])
    assert_type(Batcher(lengths_or_errors, 8, collate=list), Batcher[str, int])
    assert_type(await Batcher[str, int](lengths_or_key_errors, 8, collate=list)("a"), int)
    assert_type(await Batcher(scores, 8)([1, 2]), float)
    assert_type(await Batcher[int, float](lambda batch: batch / 2, 8)(1), float)
    assert_type(await bare(1), Any)


async def executors_and_limits(texts: Dataset[str], limit: RateLimit) -> None:
    await limit.acquire(2)
    async with ProcessExecutor(2) as workers:
        assert_type(texts.interleave(Dataset.from_text, executor=workers), Dataset[str])
        assert_type(texts.filter(str.isalpha, executor=workers, limit=limit), Dataset[str])


async def actors(texts: Dataset[str]) -> None:
    table, weights = LookupTable(str, np.float32, 0.0, ttl=60), Variable(np.zeros(3))
    await table.insert(["a", "b"], [1, 2])
    await weights.scatter_div([0, 1], 2.0)

    assert_type(await table.find_or_load("c", lambda keys: dict.fromkeys(keys, 1.0)), Any)
    assert_type(table.sync.size() + table.stats().hits, int)
    assert_type(LookupTable.load("table"), LookupTable)
    assert_type(await weights.read(), NDArray[Any])
    assert_type(weights.sync.read(), NDArray[Any])
    assert_type(texts.map(Vocabulary(["a"]).find), Dataset[Any])
    async with host(table, shards=2) as hosted:
        assert_type(hosted, LookupTable)
    async with texts.open(checkpoint="saved", state={"table": table}) as stream:
        assert_type(stream.stats().bottleneck.name, str)
