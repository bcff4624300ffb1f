"""Records the files in `stored/` with the code at hand: `python -m tests.checkpoints.record N`.

`N` is the version of the checkpoint format. A file that exists is never made again.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

from tests.catalogue import OPERATORS, faulty
from tests.checkpoints import stored_cases as cases
from tests.conftest import VirtualClock

STORED = Path(__file__).with_name("stored")

LOCAL_CASES = cases.CASES | {
    f"operator {each.name}": cases.Case(
        lambda apply=each.apply: apply(cases.numbers().map(faulty)), (0, 2, 5, 11)
    )
    for each in OPERATORS
    if each.ordered
}


def cached(path):
    return cases.rows().batch(3).cache(path)


async def checkpoint(case, position, seconds):
    """A checkpoint after read-ahead has had so many seconds, and all that came after it."""
    async with case.build().open(**case.options) as stream:
        await cases.read(stream, position)
        await asyncio.sleep(seconds)
        return await stream.snapshot(), await cases.read(stream)


async def add_case(archive, folder, name, case, seconds):
    for position in case.positions:
        snapshot, rest = await checkpoint(case, position, seconds)
        archive.writestr(f"{folder}/{name}/{position}.checkpoint", snapshot)
        archive.writestr(f"{folder}/{name}/{position}.json", json.dumps(rest))


async def record_rewrites(archive):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cases.write_tables()
        for name, case in cases.REWRITE_CASES.items():
            await add_case(archive, "rewrites", name, case, 0.5)


async def record_checkpoints(archive):
    add = partial(add_case, archive)
    for name, case in cases.REMOTE_CASES.items():
        await add("remote", name, case, 0.05)
    VirtualClock(asyncio.get_running_loop())
    for name, case in LOCAL_CASES.items():
        await add("local", name, case, 3)

    path = Path(archive.filename).with_suffix(".cache")
    await cached(path).drain()
    await add("cache", "reading", cases.Case(lambda: cached(path), (0, 1, 6)), 0)
    archive.write(path, "cache/file")
    path.unlink()
    await add("cache", "writing", cases.Case(lambda: cached(path), (6,)), 0)
    path.unlink()


async def seeded_results(build):
    results = []
    for seed, epoch in cases.SEEDS_AND_EPOCHS:
        async with build(seed).open(epoch=epoch) as stream:
            results.append(await cases.read(stream))
    return results


if __name__ == "__main__":
    if not (target := STORED / f"resumptions-v{int(sys.argv[1])}.zip").exists():
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as file:
            asyncio.run(record_checkpoints(file))
    if not (target := STORED / "resumptions-of-rewrites.zip").exists():
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as file:
            asyncio.run(record_rewrites(file))
    if not (target := STORED / "seeded.zip").exists():
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as file:
            for title, builder in cases.SEEDED.items():
                file.writestr(f"{title}.json", json.dumps(asyncio.run(seeded_results(builder))))
