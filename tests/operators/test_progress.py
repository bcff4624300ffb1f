import re

import pytest

from pipeline import Dataset


def tolerant():
    """45 of its 50 elements come out."""
    return Dataset.range(50).map(lambda x: x // (x % 10)).ignore_errors()


def totals_shown(capsys):
    return [int(total) for total in re.findall(r"\| \d+/(\d+) ", capsys.readouterr().err)]


@pytest.mark.parametrize(
    ("dataset", "expected", "found"),
    [
        (tolerant(), 50, 45),
        (tolerant().map(str, 2).ignore_errors().shuffle(5).prefetch(), 50, 45),
        (tolerant().batch(8), 7, 6),
        (tolerant().take(20), 20, 20),
        (tolerant().repeat(2).concatenate(Dataset.range(3)), 103, 93),
    ],
)
async def test_a_bar_expects_that_nothing_fails_and_ends_full(capsys, dataset, expected, found):
    assert await dataset.progress().drain() == found
    totals = totals_shown(capsys)
    assert (totals[0], totals[-1]) == (expected, found)


@pytest.mark.parametrize("dataset", [tolerant().filter(bool), tolerant().repeat().filter(bool)])
async def test_a_bar_makes_no_total_up(capsys, dataset):
    await dataset.progress().take(9).drain()
    assert not totals_shown(capsys)


async def test_a_total_that_is_given_stands(capsys):
    await tolerant().filter(bool).progress(total=60).drain()
    assert set(totals_shown(capsys)) == {60}


async def test_a_bar_that_is_left_early_is_not_full(capsys):
    async with tolerant().progress().open(read_ahead=False) as stream:
        async for _ in stream:
            stream.finish()
    assert set(totals_shown(capsys)) == {50}


@pytest.mark.parametrize("total", [-1, 2.5, "many"])
def test_a_bad_total_fails_at_once(total):
    with pytest.raises((TypeError, ValueError), match="total"):
        tolerant().progress(total=total)
