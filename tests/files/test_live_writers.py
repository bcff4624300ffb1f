"""Writing a source that never ends: `seconds_per_file` and `stop`."""

import asyncio
import os
from datetime import timedelta

import pytest

from pipeline import CheckpointError, Dataset
from tests.files.reading import FORMATS, Format
from tests.live.feeds import arriving

CSV = Format(lambda i: {"i": i}, Dataset.to_csv, lambda p: Dataset.from_csv(p, columns={"i": int}))


@pytest.fixture(params=[*FORMATS, "csv"])
def form(request):
    return FORMATS.get(request.param, CSV)


async def contents(folder, form=FORMATS["jsonl"]):
    names = sorted(name for name in os.listdir(folder) if name.isdigit())
    return [await form.read(folder / name).collect() for name in names]


def set_after(seconds):
    stop = asyncio.Event()
    asyncio.get_running_loop().call_later(seconds, stop.set)
    return stop


async def test_a_file_appears_when_it_is_old_or_full(tmp_path, form, virtual_clock):
    dataset = arriving(1, 2, 10, 50, 51, 52, 53, 62, 64, end=99).map(form.element)
    options = {"rows_per_file": 4, "seconds_per_file": timedelta(seconds=10)}
    writing = asyncio.create_task(form.write(dataset, tmp_path / "{shard}", **options))
    counts = {}
    for time in (10.5, 11.5, 52.5, 53.5, 71.5, 72.5):
        await asyncio.sleep(time - virtual_clock.now)
        counts[time] = len(await contents(tmp_path, form))

    assert await writing == 9
    assert counts == {10.5: 0, 11.5: 1, 52.5: 1, 53.5: 2, 71.5: 2, 72.5: 3}
    expected = [[1, 2, 10], [50, 51, 52, 53], [62, 64]]
    assert await contents(tmp_path, form) == [list(map(form.element, each)) for each in expected]


async def test_a_source_that_never_waits_still_gets_its_files_completed(tmp_path):
    stop = asyncio.Event()
    numbers = Dataset.counter().map(
        lambda x: stop.set() or x if (tmp_path / "00001").exists() else x, executor="inline"
    )

    count = await numbers.to_jsonl(tmp_path / "{shard}", seconds_per_file=0.002, stop=stop)

    assert [x for file in await contents(tmp_path) for x in file] == list(range(count))


async def test_stop_completes_the_last_file(tmp_path, form, virtual_clock):
    dataset = arriving(1, 2, 500).map(form.element)

    assert await form.write(dataset, tmp_path / "0", stop=set_after(5)) == 2

    assert virtual_clock.now == 5
    assert await contents(tmp_path, form) == [[form.element(1), form.element(2)]]


async def test_a_run_that_is_stopped_before_any_element_replaces_nothing(tmp_path, virtual_clock):
    (tmp_path / "0").write_text("7\n")
    assert await arriving(9).to_jsonl(tmp_path / "0", stop=set_after(5)) == 0
    assert await contents(tmp_path) == [[7]]


@pytest.mark.parametrize("rotation", [{}, {"seconds_per_file": 2.5}, {"rows_per_file": 2}])
async def test_runs_that_are_stopped_add_up_to_an_unbroken_one(tmp_path, virtual_clock, rotation):
    windows = Dataset.range(60).throttle(1).window_by_time(4, timestamp=float).map(lambda w: w[2])
    options = {"checkpoint": tmp_path / "saved", **rotation}
    for _ in range(3):
        await windows.to_jsonl(tmp_path / "{shard}", stop=set_after(6.5), **options)
    assert 0 < len(await contents(tmp_path)) < 10

    assert await windows.to_jsonl(tmp_path / "{shard}", **options) == 15

    assert [row for file in await contents(tmp_path) for row in file] == await windows.collect()


@pytest.mark.parametrize("rows_per_file", [None, 3])
async def test_a_failed_run_leaves_no_file_that_the_next_does_not_replace(
    tmp_path, virtual_clock, rows_per_file
):
    is_broken = True

    async def call(x):
        if is_broken:
            await asyncio.sleep(0 if x == 7 else 3 * x)
        return 1 / 0 if is_broken and x == 7 else x

    dataset = Dataset.range(9).map(call, 9)
    options = {"checkpoint": tmp_path / "saved", "rows_per_file": rows_per_file}
    with pytest.raises(ZeroDivisionError):
        await dataset.to_jsonl(tmp_path / "{shard}", seconds_per_file=1, **options)
    is_broken = False

    assert await dataset.to_jsonl(tmp_path / "{shard}", seconds_per_file=1, **options) == 9
    assert [row for file in await contents(tmp_path) for row in file] == list(range(9))


async def test_bad_options_write_nothing(tmp_path, form):
    for error, text, options in [
        (ValueError, "shard", {"seconds_per_file": 1}),
        (ValueError, "seconds_per_file", {"seconds_per_file": 0}),
        (ValueError, "shard", {"stop": asyncio.Event(), "checkpoint": tmp_path / "saved"}),
        (TypeError, "asyncio.Event", {"stop": True}),
    ]:
        with pytest.raises(error, match=text):
            await form.write(Dataset.range(3).map(form.element), tmp_path / "x", **options)
    assert not os.listdir(tmp_path)


async def test_a_checkpoints_folder_is_made_only_if_the_files_go_there(tmp_path, form):
    dataset, path = Dataset.range(3).map(form.element), tmp_path / "new" / "rows" / "{shard}"

    with pytest.raises(CheckpointError, match="folder does not exist"):
        await form.write(dataset, path, checkpoint=tmp_path / "unmounted" / "saved")
    assert not os.listdir(tmp_path)

    assert await form.write(dataset, path, checkpoint=tmp_path / "new" / "saved") == 3
    assert (tmp_path / "new" / "saved").exists()
