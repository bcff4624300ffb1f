"""Sends rows to an API that enforces its limits, and compares the time with the least they allow.

The job is examples/bulk_api.py, with its files and checkpoints, and is given exactly the limits of
examples/limited_api.py, which runs in another process.
"""

import asyncio
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import aiohttp

from benchmarks.harness import report
from examples.bulk_api import count_tokens, demo_row, embed_all
from pipeline import Dataset, RateLimit

ROWS = 20_000
SERVER = Path(__file__).parents[1] / "examples" / "limited_api.py"

JOBS = {
    "bound by tokens, 25 rows a request": (25, 200, 20_000),
    "bound by requests, 25 rows a request": (25, 50, 100_000),
    "bound by requests, one row a request": (1, 800, 100_000),
}
"""The size of a batch, and the requests and tokens that the API allows in any second."""


async def measure(job: str, url: str, batch_size: int, requests: int, tokens: int) -> None:
    rows = Dataset.range(ROWS).map(demo_row)
    limits = [RateLimit(requests), RateLimit(tokens).by(count_tokens)]
    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        counts = await embed_all(rows, url, Path(folder), limits, batch_size, asyncio.Event())
        seconds = perf_counter() - start
    assert sum(counts) == ROWS
    async with aiohttp.ClientSession() as session, session.get(f"{url}/log") as response:
        log = await response.json()

    # The API counts every request that it does not refuse for rate, failed ones too.
    counted = [entry["texts"] for entry in log if entry["status"] != 429]
    words = sum(len(text.split()) for texts in counted for text in texts)
    # No client can be quicker than one that spends each second's allowance as it begins.
    least = math.ceil(max(len(counted) / requests, words / tokens)) - 1
    report(f"Bulk API, {job}: speed over what the limits allow", least / seconds, least=0.95)
    refused = 100 * (1 - len(counted) / len(log))
    report(f"Bulk API, {job}: requests refused for rate", refused, most=1, unit="%")


def main() -> None:
    for job, (batch_size, requests, tokens) in JOBS.items():
        if all(word in job for word in sys.argv[1:]):
            command = [sys.executable, SERVER, f"--requests={requests}", f"--tokens={tokens}"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                try:
                    url = server.stdout.readline().strip()
                    asyncio.run(measure(job, url, batch_size, requests, tokens))
                finally:
                    server.terminate()


if __name__ == "__main__":
    main()
