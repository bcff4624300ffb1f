"""Actors count on no GIL: threads and event loops that share one lose no message."""

import asyncio
import contextvars
import weakref
from collections import Counter

import numpy as np

from pipeline import LookupTable, Variable, Vocabulary
from tests.threads.together import THREADS, together

ROUNDS = 500


def in_turn(actor, number, work):
    """Run `work(call)`: in half of the threads on a loop, and in the others through `sync`."""

    async def call(method, *args):
        if number % 2:
            return await getattr(actor, method)(*args)
        return getattr(actor.sync, method)(*args)

    return asyncio.run(work(call))


def test_a_table_adds_up_every_message():
    table = LookupTable("int64", "int64", 0)

    async def work(call):
        for round_ in range(ROUNDS):
            await call("accumulate", [0, round_ + 1], 1)
            await call("find", 0)
            table.stats()

    together(lambda number: in_turn(table, number, work))

    stats = table.stats()
    assert (stats.messages, stats.hits) == (2 * THREADS * ROUNDS, THREADS * ROUNDS)
    assert table.sync.find(range(ROUNDS + 1)).tolist() == [THREADS * ROUNDS] + [THREADS] * ROUNDS


def test_a_vocabulary_gives_all_threads_the_same_ids():
    vocabulary = Vocabulary()

    async def work(call):
        return [int((await call("add", [f"token {n}"]))[0]) for n in range(ROUNDS)]

    ids = together(lambda number: in_turn(vocabulary, number, work))

    assert ids == [list(range(ROUNDS))] * THREADS


def test_no_reader_sees_half_of_a_scatter():
    variable, rows = Variable(np.zeros(2000, "int64")), np.arange(2000)

    async def work(call):
        for _ in range(ROUNDS // 5):
            await call("scatter_add", rows, np.ones_like(rows))
            assert np.ptp(await call("read")) == 0

    together(lambda number: in_turn(variable, number, work))

    assert variable.sync.read()[0] == THREADS * ROUNDS // 5


def test_threads_that_miss_a_key_together_load_it_once():
    table, loaded = LookupTable("int64", "int64", -1), []

    def load(keys):
        loaded.extend(keys)
        return {key: 2 * key for key in keys}

    async def work(call):
        return [int(await call("find_or_load", key, load)) for key in range(100)]

    found = together(lambda number: in_turn(table, number, work))

    assert found == [list(range(0, 200, 2))] * THREADS
    assert Counter(loaded) == Counter(range(100))


def test_a_table_serves_loops_while_a_thread_expires_its_keys(pause_in):
    table = LookupTable("int64", "int64", -1, ttl=0.002)

    def work(number):
        async def look():
            while not done:
                assert await table.find(7) in (7, -1)

        if number:
            return asyncio.run(look())
        try:
            for _ in range(8):  # Each large message leaves a log that the next ones shrink.
                table.sync.insert(np.arange(1000), np.arange(1000))
                for _ in range(2):
                    table.sync.insert(np.zeros(500, int), np.zeros(500, int))
        finally:
            done.append(True)

    done = []
    pause_in("reserve", seconds=0.003)
    together(work)


def test_the_thread_of_an_actor_does_not_keep_the_context_of_its_first_caller():
    variable, request = Variable(0), contextvars.ContextVar("request")

    def serve():
        request.set(body := np.zeros(1))
        variable.sync.assign(1)
        return weakref.ref(body)

    body = contextvars.copy_context().run(serve)
    assert body() is None
