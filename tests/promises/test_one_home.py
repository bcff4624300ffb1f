"""An iterator is started, advanced and closed in one task or thread, in one context."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest

from pipeline import Dataset
from tests.catalogue import every_operator
from tests.sources import Cursor, Probe, every_kind, every_nesting, leave_after_a_cancelled_read


@every_operator()
@every_kind
async def test_an_iterator_has_one_home(operator, kind, virtual_clock):
    probe = Probe(kind)

    async with operator.apply(probe.dataset).open() as stream:
        for _ in range(10):
            await asyncio.create_task(anext(stream, None))

    assert len(probe.homes) == probe.closed == 1


@every_nesting
@every_kind
@pytest.mark.parametrize("length", [2, None], ids=["ended", "endless"])
async def test_an_inner_generator_has_one_home(nest, kind, length, virtual_clock):
    probes = []

    def inner(_):
        probes.append(probe := Probe(kind, length))
        return probe.generate()

    dataset = nest(Dataset.counter(), inner, executor="inline" if kind == "inline" else "auto")
    async with dataset.open() as stream:
        for _ in range(10):
            await asyncio.create_task(anext(stream))

    assert {(len(probe.homes), probe.closed) for probe in probes if probe.opened} == {(1, 1)}


async def leave_midway(dataset):
    assert await dataset.take(10).drain() == 10


@every_nesting
@pytest.mark.parametrize("leave", [leave_midway, leave_after_a_cancelled_read])
async def test_an_iterator_is_closed_on_the_thread_that_made_it(nest, leave, virtual_clock):
    cursors = []

    def connect(_):
        cursors.append(Cursor())
        return cursors[-1]

    await leave(nest(Dataset.counter(), connect, executor="thread"))

    assert {(len(cursor.homes), cursor.closed) for cursor in cursors} == {(1, True)}


async def test_a_sequential_stage_stays_on_one_thread():
    def where(_):
        return threading.get_ident()

    mapped = Dataset.range(50).map(int, executor="thread").prefetch().map(where, executor="thread")
    nested = Dataset.range(20).flat_map(lambda x: map(where, [where(x), 0]), executor="thread")

    assert len(set(await mapped.repeat(5).collect())) == 1
    assert len(set(await nested.collect())) == 1


async def test_an_iterator_is_read_on_the_thread_that_made_it():
    def query(x=0):
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            yield from connection.execute("select ?", (x,))

    def cursor(x):
        maker = threading.get_ident()
        return iter(lambda: threading.get_ident() == maker, None)

    assert await Dataset.from_generator(query).collect() == [(0,)]
    assert await Dataset.counter().interleave(cursor, 30).take(300).collect() == [True] * 300
