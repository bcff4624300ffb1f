"""Promise 11: no message is acknowledged before all that was made from it is done.

Each message is an int with a digit of its own, far above the remainders that the operators go by.
Those only add, so an element or an error shows which is the oldest message that went into it.
"""

import asyncio
import math
import random

import pytest

from pipeline import Dataset
from tests.brokers import Broker
from tests.catalogue import (
    OPERATORS,
    copies,
    every_operator,
    faulty,
    next_event,
    odd,
    slowly,
    total,
)
from tests.promises.stress import ENDING_EARLY
from tests.random_pipelines import SHARDING
from tests.reference import Failed

UNIT = 2520
MESSAGES = [number + UNIT * 4**number for number in range(20)]


def oldest_in(event):
    digits = int(event.message if isinstance(event, Failed) else event) // UNIT
    return ((digits & -digits).bit_length() - 1) // 2 if digits else math.inf


def number(message):
    return message % UNIT


class Watched:
    """A run whose consumer dawdles, and which notes how far that had got at each ack."""

    def __init__(self, seed, **options):
        self._rng = rng = random.Random(seed)
        pages, delays = rng.choices([1, 2, 5, 20], k=5), rng.choices([0, 0, 1, 9], k=5)
        self.broker = Broker(MESSAGES, pages, delays, on_ack=self._note, **options)
        self.source = Dataset.from_source(self.broker)
        self.events = []
        self._done = 0
        self._moments = []

    def _note(self):
        self._moments.append((len(self.broker.acked), self._done))

    async def read(self, stream):
        while True:
            self._done = len(self.events)
            if (event := await next_event(stream)) is None:
                return
            self.events.append(event)
            await asyncio.sleep(self._rng.choice([0, 0, 0.5, 7]))

    async def run(self, dataset):
        async with dataset.open() as stream:
            await self.read(stream)
        self.check()

    def check(self):
        for acked, done in self._moments:
            assert acked <= min(map(oldest_in, self.events[done:]), default=math.inf)
        assert self.broker.acked == MESSAGES[: len(self.broker.acked)]
        assert not self.broker.entered


def adds_up(operator):
    """A running total has a trace of every message, but holds none."""
    return operator.name != "scan"


@pytest.mark.parametrize("function", [int, faulty])
@every_operator(adds_up)
async def test_each_message_is_acknowledged_and_none_too_soon(virtual_clock, operator, function):
    watched = Watched(operator.name + function.__name__)

    await watched.run(operator.apply(watched.source.map(function)))

    assert watched.broker.acked == MESSAGES or operator.name.startswith(ENDING_EARLY)
    assert watched.broker.acked


@pytest.mark.parametrize("seed", range(60))
async def test_none_is_acknowledged_too_soon_in_random_pipelines(virtual_clock, seed):
    rng, watched = random.Random(seed), Watched(seed)
    dataset, applied = watched.source, []
    for operator in rng.choices(list(filter(adds_up, OPERATORS)), k=3):
        dataset = dataset.map(rng.choice([faulty, int, slowly(int)]))
        varies = any(not each.ordered or each.timed for each in applied)
        if not (varies and operator.name in (*SHARDING, "split")):
            dataset = operator.apply(dataset)
            applied.append(operator)

    await watched.run(dataset)

    ends_early = any(each.name.startswith(ENDING_EARLY) for each in applied)
    assert watched.broker.acked == MESSAGES or ends_early


def _inner(source):
    return Dataset.range(3).parallel_interleave(lambda i: source if i == 1 else [0, 0], 2)


SHAPES = {
    "event time": lambda d: d.window_by_time(3, timestamp=number).map(lambda w: sum(w[2])),
    "arrival time": lambda d: d.window_by_time(4).map(lambda w: sum(w[2])),
    "timed batch": lambda d: d.batch(3, timeout=2).map(total),
    "remainder": lambda d: d.batch(3, drop_remainder=True).map(total),
    "inner source": _inner,
    "inner source, batched": lambda d: _inner(d.prefetch(3)).batch(4).map(total),
    "flat_map of a source": lambda d: Dataset.range(1).flat_map(lambda _: d).shuffle(3),
    "second of two": lambda d: Dataset.range(5).concatenate(d).batch(3).map(total),
    "generator into a map": lambda d: d.flat_map(lambda x: iter([x] * (x % 3))).map(slowly(int)),
    "generator into a thread": lambda d: d.flat_map(lambda x: iter([x] * (x % 3))).map(int),
    "branch that fails": lambda d: d.tap(lambda b: b.map(slowly(faulty), 2)).batch(2).map(total),
    "branch that ends": lambda d: d.tap(lambda b: b.map(slowly(int), 2).take(3)),
    "overlap": lambda d: d.filter(slowly(odd), num_parallel_calls=4).window(2, 1).map(sum),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
async def test_other_shapes_keep_it_too(virtual_clock, shape, seed):
    watched = Watched(seed)

    await watched.run(SHAPES[shape](watched.source))

    assert watched.broker.acked == MESSAGES


@every_operator(lambda each: adds_up(each) and not each.name.startswith(ENDING_EARLY))
async def test_an_idle_stream_acknowledges_all_that_nothing_holds(virtual_clock, operator):
    watched = Watched(operator.name, ends=False)

    async with operator.apply(watched.source).open() as stream:
        reading = asyncio.create_task(watched.read(stream))
        await asyncio.sleep(2000)
        acked, given = len(watched.broker.acked), len(watched.events)
        watched.broker.ends = True
        await reading

    watched.check()
    free = min([len(MESSAGES), *map(oldest_in, watched.events[given:])])
    free -= operator.name == "distribute drop"  # Only the end shows that the last is left over.
    # A sequential interleave finds that an input has ended only at that input's next turn.
    slack = 2 * operator.name.startswith("interleave")
    if operator.name.startswith("pack"):
        # It is not known where in a chunk an empty sequence was dropped, and chunks go by timing.
        slack = sum(not copies(message) for message in MESSAGES[:free])
    assert free - slack <= acked <= free


@pytest.mark.parametrize("seed", range(5))
async def test_a_message_waits_for_the_branch_of_a_tap(virtual_clock, seed):
    seen = []

    def check():
        assert set(broker.acked) <= set(seen)

    broker = Broker(range(30), on_ack=check)
    branch = lambda copy: copy.shuffle(3, seed).map(slowly(seen.append), 2)  # noqa: E731

    assert await Dataset.from_source(broker).tap(branch).take(20).drain() == 20
    assert broker.acked == list(range(20))


async def test_a_failure_waits_for_its_handler(virtual_clock):
    handled = []

    async def handle(error, element):
        await asyncio.sleep(5)
        handled.append(element)

    def check():
        assert {x for x in broker.acked if x % 10 in (3, 4)} <= set(handled)

    broker = Broker(range(30), on_ack=check)
    await Dataset.from_source(broker).map(faulty).ignore_errors(on_error=handle).drain()

    assert broker.acked == list(range(30))
