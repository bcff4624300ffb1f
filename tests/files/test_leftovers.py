"""What a run makes of an earlier one's files: those that are gone, and those left unfinished."""

import asyncio
import os
import tempfile
import uuid

import fsspec
import pytest

from pipeline import Dataset, Variable
from tests.processes import posix, started


@pytest.mark.parametrize("store", ["local", "file", "memory"])
@pytest.mark.parametrize("name", ["{shard}.jsonl", "{shard}/rows.jsonl"])
def test_a_writer_warns_once_of_files_that_are_gone_and_goes_on(tmp_path, store, name):
    root = {"local": f"{tmp_path}", "file": f"file://{tmp_path}"}.get(store)
    target = f"{root or f'memory://{uuid.uuid4()}'}/{name}"
    system, inner = fsspec.url_to_fs(target)
    options = {"rows_per_file": 2, "checkpoint": tmp_path / "run"}
    rows = Dataset.range(9).map(lambda x: x // (x < limit))
    for limit in (4, 6):  # noqa: B007
        with pytest.raises(ZeroDivisionError):
            asyncio.run(rows.to_jsonl(target, **options))
    system.rm([inner.format(shard=shard) for shard in ("00000", "00002")])
    limit = 9

    with pytest.warns(UserWarning, match="2 of the 3 files.*00000") as warned:
        assert asyncio.run(rows.to_jsonl(target, **options)) == 9

    assert [warning.filename for warning in warned] == [__file__]
    assert system.exists(inner.format(shard="00004"))
    assert not system.exists(inner.format(shard="00000"))


STUCK_WRITER = """
    import asyncio, sys
    from pipeline import Dataset

    async def rows():
        for row in range(35):
            yield row
        await asyncio.Event().wait()

    asyncio.run(Dataset.from_generator(rows).to_jsonl(sys.argv[1], rows_per_file=10))
"""


async def appearance(folder, pattern, process):
    while not (found := list(folder.glob(pattern))):
        assert process.poll() is None, process.stderr.read()
        await asyncio.sleep(0.01)
    return found[0]


@posix
@pytest.mark.parametrize(
    "name", ["{shard}.jsonl", "[{shard:3d}]/rows", "x" * 47 + "{shard}" + "y" * 99], ids=range(3)
)
async def test_the_draft_of_any_shard_is_removed_once_its_run_is_dead(tmp_path, name):
    (bystander := tmp_path / ".notes.0.draft").touch()
    target = tmp_path / name
    third = tmp_path / name.replace("{shard}", "{shard:05d}").format(shard=2)

    with started(STUCK_WRITER, target) as other:
        while not third.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        draft = await appearance(tmp_path, "**/.[!n]*.draft", other)
        await Dataset.range(1).to_jsonl(target, rows_per_file=10)
        assert draft.exists()
    await Dataset.range(1).to_jsonl(target, rows_per_file=10)

    assert list(tmp_path.glob("**/.*")) == [bystander]


@posix
async def test_the_draft_of_an_upload_is_removed_once_its_run_is_dead(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = STUCK_WRITER.replace("35", "5")
    url = f"memory://{uuid.uuid4()}/{{shard}}"

    with started(script, url, TMPDIR=str(tmp_path)) as other:
        draft = await appearance(tmp_path, "aiodataset-*", other)
        await Dataset.range(1).to_jsonl(url)
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]
    await Dataset.range(1).to_jsonl(url)

    assert not draft.exists()
    assert not os.listdir(tmp_path)


async def save(path):
    async with Dataset.range(3).open(checkpoint=path) as stream:
        await stream.save()


@posix
@pytest.mark.parametrize(
    ("killed", "next_run"),
    [
        ("Dataset.range(3).open_sync(checkpoint=path).__enter__().save()", save),
        ("list(Dataset.range(3).cache(path))", lambda path: Dataset.range(3).cache(path).drain()),
        ("Variable(1).sync.save(path)", lambda path: Variable(1).save(path)),
    ],
    ids=["checkpoint", "cache", "actor"],
)
async def test_what_a_kill_in_the_middle_of_a_write_leaves_is_removed(tmp_path, killed, next_run):
    script = f"""
        import os, signal, sys
        from pipeline import Dataset, Variable

        path, os.fsync = sys.argv[1], lambda _: os.kill(os.getpid(), signal.SIGKILL)
        {killed}
    """
    with started(script, tmp_path / "file") as other:
        assert other.wait() == -9
    assert list(tmp_path.glob(".*.draft"))

    await next_run(tmp_path / "file")

    assert os.listdir(tmp_path) == ["file"]
