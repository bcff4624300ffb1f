"""`window_by_time` with `shift`, `partition`, `idle` and `max_ahead`."""

import asyncio
import math
import random
from datetime import timedelta
from fractions import Fraction

import pytest

from pipeline import CheckpointError, Dataset
from tests.live.feeds import arriving, outcomes, timed


def windows_of(events, seconds=10, **options):
    """Over `(partition, time)` pairs."""
    source = events if isinstance(events, Dataset) else Dataset.from_iterable(events)
    return source.window_by_time(
        seconds, timestamp=lambda _, time: time, partition=lambda name, _: name, **options
    )


def live(*schedule, end=1000):
    """Gives the `(partition, time)` of each `(arrival, partition, time)` at its arrival."""
    events = iter([entry[1:] for entry in schedule])
    return arriving(*[entry[0] for entry in schedule], end=end).map(lambda _: next(events))


async def closings(dataset):
    """When each window came out, its start, and its times."""
    return [(at, start, [t for _, t in each]) for at, (_, start, each) in await timed(dataset)]


def reference(events, seconds, shift, lateness, expected):
    """The windows, with `ValueError` in the place of each late element."""
    results, windows, latest, watermark = [], {}, {}, -math.inf

    def close(time):
        for start in sorted(start for start in windows if start + seconds <= time):
            results.extend((key, start, each) for key, each in windows.pop(start).items())

    for name, time in events:
        starts = [s for s in range(time - seconds + 1, time + 1) if s % shift == 0]
        still_open = [start for start in starts if start + seconds > watermark]
        if starts and not still_open:
            results.append(ValueError)
        for start in still_open:
            windows.setdefault(start, {}).setdefault(time % 2, []).append((name, time))
        latest[name] = max(latest.get(name, time), time)
        if len(latest) >= expected:
            watermark = max(watermark, min(latest.values()) - lateness)
        close(watermark)
    close(math.inf)
    return results


def random_events(rng, count, strays=0.0):
    clocks, events = {name: rng.randint(-20, 20) for name in "abc"}, []
    for name in rng.choices("abc", [5, 3, 1], k=count):
        clocks[name] += rng.choice([0, 1, 2, 3, 15])
        leap = 10_000 if rng.random() < strays else rng.choice([0, 0, 0, -3, -25])
        events.append((name, clocks[name] + leap))
    return events


@pytest.mark.parametrize("seed", range(30))
async def test_overlapping_and_partitioned_windows_match_a_plain_reference(seed):
    rng = random.Random(seed)
    seconds, shift, lateness = rng.randint(1, 12), rng.randint(1, 8), rng.randint(0, 6)
    events, count = random_events(rng, 150), rng.choice([None, 2, 3, 4])
    options = {"shift": shift, "lateness": lateness, "num_partitions": count}
    dataset = windows_of(events, seconds, key=lambda _, time: time % 2, **options)

    async with dataset.open(read_ahead=bool(seed % 3)) as stream:
        assert await outcomes(stream) == reference(events, seconds, shift, lateness, count or 1)


@pytest.mark.parametrize("seed", range(3))
async def test_one_partition_gives_what_none_does(seed):
    events = [("a", time) for _, time in random_events(random.Random(seed), 200)]
    plain = Dataset.from_iterable(events).window_by_time(7, timestamp=lambda e: e[1], lateness=9)

    async with plain.open() as one, windows_of(events, 7, lateness=9).open() as other:
        assert await outcomes(one) == await outcomes(other)


@pytest.mark.parametrize("base", [0, -5, 1_700_000_000])
@pytest.mark.parametrize(("seconds", "shift"), [("0.3", "0.1"), ("0.5", "0.2"), ("0.7", "0.5")])
async def test_decimal_timestamps_fall_in_the_windows_that_they_spell(base, seconds, shift):
    times = [base + Fraction(tenth, 10) for tenth in range(40)]
    starts = [base + n * Fraction(shift) for n in range(-9, 50)]
    inside = {s: [float(t) for t in times if s <= t < s + Fraction(seconds)] for s in starts}
    dataset = Dataset.from_iterable(list(map(float, times)))

    windows = dataset.window_by_time(float(seconds), shift=float(shift), timestamp=float)

    assert await windows.collect() == [(None, float(s), each) for s, each in inside.items() if each]


async def test_windows_overlap_by_the_clock_too(virtual_clock):
    assert await timed(arriving(1, 6, 10, 32, end=37).window_by_time(10, shift=5)) == [
        (5, (None, -5, [1])),
        (10, (None, 0, [1, 6])),
        (15, (None, 5, [6, 10])),
        (20, (None, 10, [10])),
        (35, (None, 25, [32])),
        (37, (None, 30, [32])),
    ]


async def test_no_window_closes_until_every_partition_has_passed_it(virtual_clock):
    events = live((1, "a", 1), (2, "a", 25), (3, "b", 2), (4, "b", 12), (5, "b", 31))
    assert await closings(windows_of(events, num_partitions=2)) == [
        (4, 0, [1, 2]),
        (5, 10, [12]),
        (1000, 20, [25]),
        (1000, 30, [31]),
    ]


async def test_an_idle_partition_holds_nothing_back_until_it_returns(virtual_clock):
    busy = [(at, "a", 4 * at) for at in range(1, 12)]
    events = live(*sorted([(0, "b", 0), (7.5, "b", 3), (7.5, "b", 22), *busy]), end=12)
    late = []

    windows = await closings(windows_of(events, idle=5.5, on_late=late.append))

    assert [(at, start) for at, start, _ in windows] == [
        (5.5, 0),
        (5.5, 10),
        (12, 20),
        (12, 30),
        (12, 40),
    ]
    assert windows[2][2] == [20, 24, 28, 22]
    assert late == [("b", 3)]


async def test_a_partition_that_never_shows_up_becomes_idle(virtual_clock):
    events = live((100, "a", 1), (102, "a", 11), (104, "a", 12), end=106)
    windows = windows_of(events, num_partitions=2, idle=timedelta(seconds=5))
    assert await closings(windows) == [(105, 0, [1]), (106, 10, [11, 12])]


async def test_when_all_are_silent_event_time_goes_on_by_the_clock(virtual_clock):
    windows = windows_of(live((1, "a", 501), (2, "b", 504)), shift=5, lateness=3, idle=2)
    assert await closings(windows) == [(6, 495, [501, 504]), (11, 500, [501, 504])]


async def test_what_piled_up_during_an_outage_is_late_only_for_windows_already_given(virtual_clock):
    events, late = live((1, "a", 1), (500, "a", 9), (500, "a", 14), (500, "a", 499)), []
    windows = await closings(windows_of(events, idle=2, on_late=late.append))
    assert windows == [(10, 0, [1]), (500, 10, [14]), (502, 490, [499])]
    assert late == [("a", 9)]


async def test_a_slow_consumer_makes_no_partition_idle(virtual_clock):
    events = [(name, time) for time in range(0, 100, 10) for name in "ab"]
    sizes = []
    async with windows_of(events, idle=1, num_partitions=2).open(read_ahead=False) as stream:
        async for _, _, window in stream:
            sizes.append(len(window))
            await asyncio.sleep(60)
    assert sizes == [2] * 10


async def test_cancelled_reads_add_up_to_silence(virtual_clock):
    async with windows_of(live((0, "a", 9)), idle=5).open() as stream:
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 2)
        assert (await anext(stream), virtual_clock.now) == ((None, 0, [("a", 9)]), 5)


@pytest.mark.parametrize(
    ("times", "strays"),
    [
        ([1, 2, 900, 3, 4], [900]),
        ([1, 2, 900, 3], [900]),
        ([1, 2, 900], [900]),
        ([1, 2, 900, 901, 3, 4], [900, 901]),
        ([1, 2, 900, 5000, 3, 4], [900, 5000]),
        ([1, 900, 2, 901, 3, 902, 4], [900, 901, 902]),
        ([900, 1, 2, 3], [900]),
        ([900, 1], [900]),
        ([1], []),
        ([1, 51], []),
        ([1, 2, 55, 6], []),
        ([1, 2, 900, 901], []),
        ([1, 2, 900, 3, 901, 902, 903], []),
        ([1, 100, 200, 300, 301], []),
    ],
)
async def test_a_leap_is_a_stray_unless_those_after_it_bear_it_out(times, strays):
    late, options = [], {"timestamp": float, "max_ahead": 50}
    dataset = Dataset.from_iterable(times)
    sound = Dataset.from_iterable([time for time in times if time not in strays])

    windows = await dataset.window_by_time(10, on_late=late.append, **options).collect()

    assert late == strays
    assert windows == await sound.window_by_time(10, timestamp=float, lateness=999).collect()


async def test_without_on_late_a_stray_is_an_error():
    async with windows_of([("a", t) for t in (1, 900, 2, 3)], max_ahead=50).open() as stream:
        with pytest.raises(ValueError, match="is more than max_ahead=50"):
            await anext(stream)
        assert await outcomes(stream) == [(None, 0, [("a", 1), ("a", 2), ("a", 3)])]


async def test_a_partition_that_is_far_ahead_of_the_others_is_no_stray():
    events = [("a", 900), ("b", 1), ("b", 2), ("b", 3), ("c", 5000), ("a", 901)]
    windows = await windows_of(events, max_ahead=50).collect()
    assert [(start, len(each)) for _, start, each in windows] == [(0, 3), (900, 2), (5000, 1)]


async def test_a_stray_before_a_silence_closes_nothing(virtual_clock):
    events, late = live((1, "a", 1), (2, "a", 2), (3, "a", 900), (4, "b", 900), (8, "a", 8)), []
    windows = await closings(windows_of(events, idle=2, max_ahead=50, on_late=late.append))
    assert windows == [(10, 0, [1, 2, 8])]
    assert late == [("a", 900), ("b", 900)]


async def test_with_idle_the_clock_bears_out_a_leap(virtual_clock):
    windows = windows_of(live((1, "a", 1), (301, "a", 301), (601, "a", 601)), idle=2, max_ahead=50)
    assert await closings(windows) == [(10, 0, [1]), (310, 300, [301]), (610, 600, [601])]


async def test_a_partition_that_cannot_be_hashed_fails_alone():
    async with windows_of([("a", 1), ([], 2), ("a", 3)]).open() as stream:
        assert await outcomes(stream) == [TypeError, (None, 0, [("a", 1), ("a", 3)])]


@pytest.mark.parametrize("seed", range(4))
async def test_a_run_resumes_exactly_at_every_point(seed):
    events = random_events(random.Random(seed), 40, strays=0.15)
    dataset = windows_of(events, 20, shift=8, max_ahead=12, num_partitions=3, idle=1e6)
    whole, snapshots = [], []
    async with dataset.open(read_ahead=bool(seed % 2)) as stream:
        while whole[-1:] != [None]:
            snapshots.append(await stream.snapshot())
            try:
                whole.append(await anext(stream, None))
            except ValueError:
                whole.append(ValueError)

    assert ValueError in whole
    for done, snapshot in enumerate(snapshots):
        async with dataset.open(restore=snapshot) as stream:
            assert await outcomes(stream) == whole[done:-1]


async def test_only_idle_and_num_partitions_may_change_on_resuming():
    events, options = [("a", 1), ("a", 12)], {"idle": 5, "num_partitions": 2, "shift": 5}
    async with windows_of(events, **options).open() as stream:
        snapshot = await stream.snapshot()

    retuned = windows_of(events, **options | {"idle": 9, "num_partitions": 3})
    async with retuned.open(restore=snapshot) as stream:
        assert len(await outcomes(stream)) == 4
    for change in ({"shift": 2}, {"max_ahead": 60}, {"idle": None}):
        with pytest.raises(CheckpointError, match=next(iter(change))):
            async with windows_of(events, **options | change).open(restore=snapshot):
                pass


@pytest.mark.parametrize(
    "options",
    [
        {"shift": 0},
        {"shift": 1e-6},
        {"idle": 5},
        {"max_ahead": 5},
        {"partition": str},
        {"timestamp": float, "idle": 0},
        {"timestamp": float, "max_ahead": -1},
        {"timestamp": float, "num_partitions": 2},
    ],
)
def test_a_bad_option_fails_as_the_pipeline_is_built(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        Dataset.range(3).window_by_time(10, **options)
