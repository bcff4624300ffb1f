"""Element types follow through every operator. mypy and pyright check this; it is never run."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard, assert_type

import numpy as np

from pipeline import AUTOTUNE, Dataset, RateLimit, Spec, encode_example, parse_example
from pipeline.distributed import ProcessExecutor, RayExecutor


@dataclass
class Page:
    url: str
    size: int


class Pair(NamedTuple):
    name: str
    number: int


async def fetch(url: str, retries: int = 0) -> Page:
    return Page(url, retries)


def fetch_later(url: str) -> asyncio.Task[Page]:
    return asyncio.create_task(fetch(url))


async def fetch_all(urls: list[str]) -> list[Page | Exception]:
    return [await fetch(url) for url in urls]


def find(url: str) -> Page | None:
    return Page(url, 0) if url else None


def is_page(page: Page | None) -> TypeGuard[Page]:
    return page is not None


def links(page: Page) -> Iterator[str]:
    yield page.url


async def lines(page: Page) -> AsyncIterator[bytes]:
    yield page.url.encode()


async def all_links(page: Page) -> list[str]:
    return [page.url]


async def total_size(pages: list[Page]) -> int:
    return len(pages)


class Splitter:
    def process(self, element: str) -> list[bytes]:
        return element.encode().split()


class Archive:
    def __len__(self) -> int:
        return 1

    async def __getitem__(self, index: int) -> Page:
        return await fetch(str(index))


async def count(total: int, page: Page) -> tuple[int, str]:
    return total + page.size, page.url


def tally(seen: dict[str, int], page: Page) -> tuple[dict[str, int], int]:
    return seen, len(seen)


def label(index: int, url: str) -> list[str]:
    return [url] * index


def report(error: Exception, url: str) -> None:
    print(url, error)


def sources(queue: asyncio.Queue[Page], ending: asyncio.Queue[Page | None], page: Page) -> None:
    assert_type(Dataset.counter(), Dataset[int])
    assert_type(Dataset.range(3), Dataset[int])
    assert_type(Dataset.from_iterable([page]), Dataset[Page])
    assert_type(Dataset.from_iterable(lines(page)), Dataset[bytes])
    assert_type(Dataset.from_generator(links, args=(page,)), Dataset[str])
    assert_type(Dataset.from_generator(lambda: lines(page)), Dataset[bytes])
    assert_type(Dataset.from_tensors(page), Dataset[Page])
    assert_type(Dataset.from_tensor_slices([page]), Dataset[Page])
    assert_type(Dataset.from_tensor_slices(np.ones(3)), Dataset[Any])
    assert_type(Dataset.from_indexable([page]), Dataset[Page])
    assert_type(Dataset.from_indexable(Archive(), num_parallel_calls=8), Dataset[Page])
    assert_type(Dataset.from_queue(queue, ack=True), Dataset[Page])
    assert_type(Dataset.from_queue(ending), Dataset[Page | None])
    assert_type(Dataset.from_queue(ending, sentinel=None), Dataset[Page])
    assert_type(Dataset.list_files("*").interleave(Dataset.from_text), Dataset[str])
    assert_type(Dataset.list_files("*").flat_map(Dataset.from_csv), Dataset[dict[str, Any]])


async def files(folder: Path) -> None:
    rows = Dataset.from_parquet(folder, index=True).concatenate(Dataset.from_arrow([folder]))
    records = Dataset.from_tfrecord(folder).concatenate(Dataset.from_fixed_length("a", 8))
    examples = records.map(parse_example)

    assert_type(rows, Dataset[dict[str, Any]])
    assert_type(records, Dataset[bytes])
    assert_type(examples.map(encode_example), Dataset[bytes])
    assert_type(Dataset.from_csv(folder, columns={"a": int, "b": str}), Dataset[dict[str, Any]])
    assert_type(Dataset.from_webdataset([folder, "b.tar"]), Dataset[dict[str, Any]])
    assert_type(Dataset.from_jsonl(folder).concatenate(Dataset.from_json("a")), Dataset[Any])
    assert_type(await rows.to_jsonl(folder) + await rows.to_csv("a.csv"), int)
    assert_type(await rows.to_parquet(folder) + await records.to_tfrecord(folder), int)


def decorated(urls: Dataset[str], retrying: Callable[[str], Awaitable[Page]]) -> None:
    assert_type(urls.map(retrying), Dataset[Page])
    assert_type(urls.enumerate().map(lambda _, url: retrying(url)), Dataset[Page])
    assert_type(urls.random_map(lambda url, _: retrying(url)), Dataset[Page])
    assert_type(urls.batch(8, collate=lambda group: retrying(group[0])), Dataset[Page])


def calls(urls: Dataset[str]) -> None:
    pages = urls.map(fetch, AUTOTUNE, timeout=timedelta(seconds=1), retries=2)

    assert_type(pages, Dataset[Page])
    assert_type(urls.map(partial(fetch, retries=3)), Dataset[Page])
    assert_type(urls.map(fetch_later), Dataset[Page])
    assert_type(urls.map(lambda url: fetch(url, 1)), Dataset[Page])
    assert_type(urls.map(json.loads), Dataset[Any])
    assert_type(urls.map(lambda url: json.loads(url)), Dataset[Any])
    assert_type(urls.map(len), Dataset[int])
    assert_type(urls.map(int), Dataset[int])
    assert_type(urls.map(str.upper), Dataset[str])
    assert_type(urls.map(lambda url: Page(url, 0), key=lambda url: url[:9]), Dataset[Page])
    assert_type(urls.map(fetch, limit=RateLimit(5).by(len), on_error=report), Dataset[Page])
    assert_type(urls.map(len, executor=ProcessExecutor(2)), Dataset[int])
    assert_type(urls.map(len, executor=RayExecutor(2)), Dataset[int])
    assert_type(urls.map_batch(fetch_all, 100, limit=[RateLimit(5)]), Dataset[Page])
    assert_type(urls.map_batch(lambda group: [len(url) for url in group], 9), Dataset[int])
    assert_type(urls.map_batch(lambda group: np.ones(len(group)), 9), Dataset[Any])
    assert_type(urls.map_batch(lambda group: (group, [1] * len(group)), 9), Dataset[Any])
    assert_type(urls.map(len).map_batch(np.sqrt, 9, collate=None), Dataset[Any])
    assert_type(pages.scan(0, count), Dataset[str])
    assert_type(pages.scan({}, tally), Dataset[int])
    assert_type(urls.flat_map(str.split), Dataset[str])
    assert_type(pages.filter(lambda page: page.size > 0), Dataset[Page])
    assert_type(pages.filter(lambda page: json.loads(page.url)), Dataset[Page])
    assert_type(urls.map(find).filter(is_page), Dataset[Page])
    assert_type(pages.random_map(lambda page, rng: page.size * rng.random()), Dataset[float])
    assert_type(pages.scan(0, lambda n, page: (n + page.size, page.url)), Dataset[str])
    assert_type(urls.transform(Splitter), Dataset[bytes])


def tuples(urls: Dataset[str], pairs: Dataset[Pair]) -> None:
    numbered = urls.enumerate()

    assert_type(numbered.map(lambda pair: pair[1]), Dataset[str])
    assert_type(numbered.map(lambda index, url: Page(url, index)), Dataset[Page])
    assert_type(numbered.filter(lambda index, _: index > 0), Dataset[tuple[int, str]])
    assert_type(numbered.take_while(lambda index, _: index < 9), Dataset[tuple[int, str]])
    assert_type(numbered.flat_map(lambda index, url: [url] * index), Dataset[str])
    assert_type(numbered.batch_by_cost(99, lambda _, url: len(url)), Dataset[Any])
    assert_type(numbered.map(label), Dataset[list[str]])
    assert_type(numbered.interleave(label, 2), Dataset[str])
    assert_type(numbered.unique(key=lambda _, url: url), Dataset[tuple[int, str]])
    assert_type(numbered.map(label, 4, key=lambda _, url: url), Dataset[list[str]])
    assert_type(pairs.map(Page), Dataset[Page])
    assert_type(pairs.filter(lambda pair: pair.number), Dataset[Pair])


def untyped(rows: Dataset[Any]) -> None:
    assert_type(rows.map(fetch), Dataset[Page])
    assert_type(rows.map(all_links), Dataset[list[str]])
    assert_type(rows.map(lambda row: fetch(row["url"])), Dataset[Page])
    assert_type(rows.map_batch(fetch_all, 9), Dataset[Page])
    assert_type(rows.batch(9, collate=total_size), Dataset[int])
    assert_type(rows.map(find), Dataset[Page | None])
    assert_type(rows.map(lambda row: len(row["text"])), Dataset[int])
    assert_type(rows.filter(lambda row: row["kept"]), Dataset[Any])
    assert_type(rows.flat_map(links), Dataset[str])


def inner_datasets(pages: Dataset[Page]) -> None:
    assert_type(pages.flat_map(links), Dataset[str])
    assert_type(pages.flat_map(lines), Dataset[bytes])
    assert_type(pages.flat_map(all_links), Dataset[str])
    assert_type(pages.flat_map(lambda page: Dataset.range(page.size)), Dataset[int])
    assert_type(pages.interleave(lambda page: Dataset.from_text(page.url), 4), Dataset[str])
    assert_type(pages.parallel_interleave(lambda page: lines(page), 4), Dataset[bytes])


def groups(pages: Dataset[Page]) -> None:
    assert_type(pages.batch(8), Dataset[Any])
    assert_type(pages.batch(8, collate=list), Dataset[list[Page]])
    assert_type(pages.batch(8, collate=tuple), Dataset[tuple[Page, ...]])
    assert_type(pages.batch(8, collate=total_size), Dataset[int])
    assert_type(pages.batch(8, collate=lambda group: group[0].url), Dataset[str])
    assert_type(pages.batch(8, collate=list).unbatch(), Dataset[Page])
    assert_type(pages.padded_batch(8, side="left").rebatch(2), Dataset[Any])
    assert_type(pages.bucket_by_sequence_length(lambda p: p.size, [9], [4, 2]), Dataset[Any])
    assert_type(pages.window(3).unbatch(), Dataset[Page])
    assert_type(pages.batch_by_cost(99, lambda p: p.size, collate=list), Dataset[list[Page]])
    assert_type(pages.batch_by_cost(99, lambda p: p.size, collate=total_size), Dataset[int])
    assert_type(pages.group_by_window(lambda p: p.url, lambda _, ps: ps[:1], 2), Dataset[Page])
    assert_type(pages.window_by_time(60).map(lambda _, start, ps: ps[0]), Dataset[Page])
    assert_type(
        pages.window_by_time(60, key=lambda p: p.url, timestamp=lambda p: p.size, on_late=print),
        Dataset[tuple[Any, float, list[Page]]],
    )


def same_elements(pages: Dataset[Page]) -> None:
    picked = pages.shuffle(9).shard(2, 0).distribute(2, 0).skip(1).take(5).repeat(2)
    passed = picked.prefetch().cache().throttle(5, timedelta(seconds=1)).ignore_errors(OSError)
    training, _ = passed.unique(key=lambda page: page.url).split([0.9, 0.1])

    assert_type(training.progress().tap(lambda branch: branch.map(links)), Dataset[Page])
    assert_type(pages.apply(lambda dataset: dataset.enumerate()), Dataset[tuple[int, Page]])


def several(urls: Dataset[str], pages: Dataset[Page]) -> None:
    assert_type(Dataset.zip(urls, pages), Dataset[tuple[str, Page]])
    assert_type(Dataset.zip((urls, pages)), Dataset[tuple[str, Page]])
    assert_type(Dataset.zip(urls, pages, urls, pages), Dataset[tuple[str, Page, str, Page]])
    assert_type(urls.concatenate(pages), Dataset[str | Page])
    assert_type(Dataset.merge(pages, pages), Dataset[Page])
    assert_type(Dataset.sample_from_datasets([pages, pages], [1, 0.5]), Dataset[Page])
    assert_type(Dataset.choose_from_datasets([pages, pages], Dataset.range(2)), Dataset[Page])


async def results(pages: Dataset[Page]) -> None:
    assert_type(await pages.collect(), list[Page])
    assert_type(await pages.reduce(0, lambda total, page: total + page.size), int)
    assert_type([page async for page in pages], list[Page])
    assert_type(list(pages), list[Page])
    assert_type(len(pages) + await pages.ensure_spec(Spec([], object)).drain(), int)
    async with pages.open() as stream:
        assert_type(await anext(stream), Page)
        assert_type(await stream.snapshot(), bytes)
    with pages.open_sync() as blocking:
        assert_type(next(blocking), Page)
