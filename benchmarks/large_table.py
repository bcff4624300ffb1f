"""Memory and loop stalls while a table grows to ten million keys, and while it is saved.

Run it as `python -m benchmarks.large_table`, on Linux.
"""

import asyncio
import tempfile
from collections.abc import Awaitable
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import report
from pipeline import LookupTable, Vocabulary

KEYS = 10_000_000
BATCH = 4000


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


async def watched(job: str, work: Awaitable[None]) -> None:
    """Report how long `work` takes, and the longest that a 1 ms timer is late meanwhile."""
    task, longest, start = asyncio.ensure_future(work), 0.0, perf_counter()
    while not task.done():
        before = perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, perf_counter() - before - 0.001)
    await task
    report(job, perf_counter() - start, unit=" s")
    report("  the loop is held for at most", longest * 1000, most=10, unit=" ms")


async def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    table = LookupTable(np.int64, np.float32, [0, 0, 0])
    values = rng.random((BATCH, 3), np.float32)

    async def grow() -> None:
        for _ in range(KEYS // BATCH):
            await table.insert(rng.integers(2**63, size=BATCH), values)

    before = memory("VmRSS")
    await watched("insert ten million int64 keys with float32[3] values, 4,000 a call", grow())
    assert await table.size() == KEYS
    report("  memory for each key", (memory("VmRSS") - before) / KEYS, most=64, unit=" B")
    report("  at the peak", (memory("VmHWM") - before) / KEYS, most=64, unit=" B")
    await watched("save it", table.save(folder / "table"))

    vocab = Vocabulary(f"word{n}" for n in range(1_000_000))
    await watched("save a vocabulary of a million words", vocab.save(folder / "vocabulary"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name)))
