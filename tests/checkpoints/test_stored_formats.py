"""What earlier releases stored must still open. The files in `stored/` are never made again."""

import json
import zipfile

import numpy as np
import pytest

from ops.storage import codec
from pipeline import Dataset, Variable
from pipeline.distributed import ProcessExecutor
from tests.catalogue import OPERATORS, expected, faulty, read_events, same
from tests.checkpoints import stored_cases as cases
from tests.checkpoints.record import LOCAL_CASES, STORED, cached, seeded_results

VERSION_1 = codec.loads((STORED / "checkpoints-v1").read_bytes(), kind="test")


def build(operator):
    return operator.apply(Dataset.range(40).map(faulty)).prefetch(2)


@pytest.mark.parametrize("name", VERSION_1)
async def test_a_version_1_checkpoint_of_each_operator_resumes(name, virtual_clock):
    [operator] = [each for each in OPERATORS if each.name == name]
    read, snapshot = VERSION_1[name]
    counter = Variable(0)

    async with build(operator).open(restore=snapshot, state={"counter": counter}) as stream:
        rest = await read_events(stream)

    whole = await expected(operator, 40, faulty)
    assert same(operator, read + list(map(repr, rest)), list(map(repr, whole)))
    assert await counter.read() == 7


async def test_a_version_1_cache_is_read():
    [(number, text, array)] = await Dataset.range(0).cache(STORED / "cache-v1").collect()

    assert (number, text, array.dtype, array.tolist()) == (1, "two", np.float32, [3, 3])


def unzipped(name):
    with zipfile.ZipFile(STORED / name) as archive:
        return {member: archive.read(member) for member in archive.namelist()}


ARCHIVES = {path.stem: unzipped(path.name) for path in sorted(STORED.glob("resumptions-*.zip"))}
SEEDED = unzipped("seeded.zip")


def every_stored_case(folder):
    stored = {
        (archive, member.split("/")[1])
        for archive, members in ARCHIVES.items()
        for member in members
        if member.startswith(f"{folder}/") and member.endswith(".json")
    }
    return pytest.mark.parametrize(("archive", "name"), sorted(stored))


def resumptions(archive, folder, name):
    """Each checkpoint of a case, with what the run that took it gave afterwards."""
    members = ARCHIVES[archive]
    found = [
        (data, json.loads(members[member.replace(".checkpoint", ".json")]))
        for member, data in members.items()
        if member.startswith(f"{folder}/{name}/") and member.endswith(".checkpoint")
    ]
    assert found
    return found


async def check_resumes(case, snapshot, rest):
    """It resumes, and so does a checkpoint of today's that the resumed run takes."""
    async with case.build().open(restore=snapshot, **case.options) as stream:
        first = await cases.read(stream, 1)
        again = await stream.snapshot()
        assert first + await cases.read(stream) == rest
    async with case.build().open(restore=again, **case.options) as stream:
        assert first + await cases.read(stream) == rest


@every_stored_case("local")
async def test_a_stored_checkpoint_resumes(archive, name, virtual_clock):
    if name == "frozen actors":
        pytest.importorskip("farmhash")
    for snapshot, rest in resumptions(archive, "local", name):
        await check_resumes(LOCAL_CASES[name], snapshot, rest)


@pytest.fixture(scope="module")
def workers():
    with ProcessExecutor(2) as executor:  # `executor="process"` would start some for each run.
        yield executor


@every_stored_case("remote")
async def test_a_stored_checkpoint_of_work_on_processes_resumes(archive, name, workers):
    for snapshot, rest in resumptions(archive, "remote", name):
        await check_resumes(cases.remote_case(name, workers), snapshot, rest)


@every_stored_case("rewrites")
async def test_a_stored_checkpoint_of_a_rewritten_plan_resumes(
    archive, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cases.write_tables()

    for snapshot, rest in resumptions(archive, "rewrites", name):
        await check_resumes(cases.REWRITE_CASES[name], snapshot, rest)


@every_stored_case("cache")
async def test_a_stored_checkpoint_of_a_cache_file_resumes(archive, name, tmp_path):
    path = tmp_path / "cache"
    if name == "reading":
        path.write_bytes(ARCHIVES[archive]["cache/file"])

    for snapshot, rest in resumptions(archive, "cache", name):
        await check_resumes(cases.Case(lambda: cached(path)), snapshot, rest)


@pytest.mark.parametrize("name", cases.SEEDED)
async def test_seeded_results_are_those_of_the_first_release(name):
    assert await seeded_results(cases.SEEDED[name]) == json.loads(SEEDED[f"{name}.json"])
