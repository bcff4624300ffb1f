import asyncio
import random
from datetime import UTC, datetime

import numpy as np
import pytest

from pipeline import Dataset
from tests.live.feeds import arriving, outcomes, timed


def by_event_time(times, seconds, **options):
    return Dataset.from_iterable(times).window_by_time(seconds, timestamp=lambda x: x, **options)


async def test_a_window_closes_when_its_time_is_up_though_nothing_more_comes(virtual_clock):
    dataset = arriving(1, 2, 3, 14, 47, end=48).window_by_time(10, key=lambda x: x % 2)
    assert await timed(dataset) == [
        (10, (1, 0, [1, 3])),
        (10, (0, 0, [2])),
        (20, (0, 10, [14])),
        (48, (1, 40, [47])),
    ]


async def test_an_element_that_arrives_on_a_boundary_starts_the_next_window(virtual_clock):
    windows = await arriving(5, 10, 10, end=99).window_by_time(10).collect()
    assert windows == [(None, 0, [5]), (None, 10, [10, 10])]


async def test_a_fraction_of_a_second_gives_one_window_for_each_start(virtual_clock):
    dataset = arriving(0.5, 0.5, 0.55, end=9).throttle(9).window_by_time(0.1)
    assert await timed(dataset) == [(pytest.approx(0.6), (None, 0.5, [0.5, 0.5, 0.55]))]


async def test_a_source_that_never_waits_still_gets_its_windows_closed():
    windows = await Dataset.counter().window_by_time(0.002).take(3).collect()
    elements = [element for _, _, window in windows for element in window]
    assert elements == list(range(len(elements)))
    assert len({start for _, start, _ in windows}) == 3


async def test_a_cancelled_read_leaves_the_window_open(virtual_clock):
    async with arriving(1, 6, end=99).window_by_time(10).open() as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 3)
        assert (await anext(stream), virtual_clock.now) == ((None, 0, [1, 6]), 10)


async def test_in_event_time_a_quiet_key_is_closed_by_the_others(virtual_clock):
    dataset = arriving(1, 2, 12, 14, end=99).window_by_time(
        10, key=lambda x: x % 2, timestamp=float, lateness=3
    )
    assert await timed(dataset) == [(14, (1, 0, [1])), (14, (0, 0, [2])), (99, (0, 10, [12, 14]))]


async def test_a_late_element_is_an_error_after_the_windows_before_it():
    async with by_event_time([1, 12, 3, 13], 10).open() as stream:
        assert await anext(stream) == (None, 0, [1])
        with pytest.raises(ValueError, match="on_late="):
            await anext(stream)
        assert await outcomes(stream) == [(None, 10, [12, 13])]


async def test_on_late_may_be_async_and_its_error_reaches_the_consumer():
    late = []

    async def on_late(element):
        late.append(1 / element)

    async with by_event_time([12, 2, 0, 4], 10, on_late=on_late).open() as stream:
        assert await outcomes(stream) == [ZeroDivisionError, (None, 10, [12])]
    assert late == [0.5, 0.25]


async def test_on_late_takes_only_what_is_late_for_its_own_windows():
    late = []
    windows = by_event_time([12, 3], 10)
    with pytest.raises(ValueError, match="closed its window"):
        await windows.window_by_time(60, timestamp=lambda w: w[1], on_late=late.append).collect()
    assert late == []


@pytest.mark.parametrize("base", [0, -5, 1_700_000_000])
async def test_decimal_timestamps_fall_in_the_window_that_they_spell(base):
    times = [round(base + tenth / 10, 1) for tenth in range(100)]
    windows = await by_event_time(sorted(times * 2), 0.1).collect()
    assert windows == [(None, time, [time, time]) for time in times]


@pytest.mark.parametrize(
    "moment",
    [
        datetime(2024, 1, 1, 0, 1, 30, tzinfo=UTC),
        np.datetime64("2024-01-01T00:01:30"),
        np.datetime64("2024-01-01T00:01:30", "ns"),
        np.int64(1_704_067_290),
    ],
)
async def test_a_timestamp_may_be_a_date_or_a_number(moment):
    assert await by_event_time([moment], 60).collect() == [(None, 1_704_067_260, [moment])]


@pytest.mark.parametrize(
    "bad", [float("nan"), float("inf"), None, "noon", np.datetime64("NaT", "s")]
)
async def test_a_bad_timestamp_fails_alone(bad):
    async with by_event_time([1, bad, 2], 10).open() as stream:
        with pytest.raises((TypeError, ValueError), match="timestamp must"):
            await anext(stream)
        assert await outcomes(stream) == [(None, 0, [1, 2])]


@pytest.mark.parametrize("read_ahead", [True, False])
@pytest.mark.parametrize("seed", range(10))
async def test_event_time_matches_a_plain_reference(seed, read_ahead):
    rng = random.Random(seed)
    seconds, lateness = rng.randint(1, 9), rng.randint(0, 12)
    times = [number + rng.randint(-15, 0) for number in range(300)]
    windows, expected_late, latest = {}, [], -99
    for time in times:
        start = time - time % seconds
        if start + seconds + lateness <= latest:
            expected_late.append(time)
        else:
            windows.setdefault((time % 3, start), []).append(time)
        latest = max(latest, time)
    expected = sorted([(*at, window) for at, window in windows.items()], key=lambda w: w[1])

    late = []
    options = {"key": lambda x: x % 3, "lateness": lateness, "on_late": late.append}
    async with by_event_time(times, seconds, **options).open(read_ahead=read_ahead) as stream:
        assert await outcomes(stream) == expected
    assert late == expected_late
