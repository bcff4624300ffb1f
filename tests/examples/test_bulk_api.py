import contextlib
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.processes import posix

pytest.importorskip("aiohttp")

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = 20_000
BAD = list(range(500, ROWS, 997))
LIMITS = ["--requests=200", "--tokens=60000", "--per=0.25"]


@contextlib.contextmanager
def started(script, *arguments):
    command = [sys.executable, "-W", "error", EXAMPLES / script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def lines(*files):
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def billed(log):
    """How often each row was in a request that got its answer."""
    texts = [text for entry in log if entry["status"] == 200 for text in entry["texts"]]
    return Counter(int(text.split()[0]) for text in texts)


@posix
def test_each_row_ends_once_and_is_paid_for_again_only_if_a_kill_lost_its_answer(tmp_path):
    def parts():
        return sorted(tmp_path.glob("part-*.jsonl"))

    def await_parts(job, count):
        while len(parts()) < count:
            assert job.poll() is None
            time.sleep(0.005)

    def requests_so_far():
        return httpx.get(f"{url}/log", trust_env=False, verify=False, timeout=60).json()

    with started("limited_api.py", *LIMITS, "--busy=3") as server:
        url = server.stdout.readline().strip()
        arguments = "bulk_api.py", tmp_path, url, *LIMITS

        with started(*arguments, "--batch-size=40") as job:
            await_parts(job, 1)
            job.send_signal(signal.SIGTERM)
            assert job.wait() == 1
        written = Counter(row["id"] for row in lines(*parts()))
        assert billed(requests_so_far()) == written

        with started(*arguments) as job:
            await_parts(job, len(parts()) + 2)
        saved_at = parts()[-2].stat().st_mtime  # The checkpoint after this file is sure to exist.

        with started(*arguments) as job:
            assert (
                job.stdout.read()
                == f"{ROWS - len(BAD)} embedded, {len(BAD)} dead letters, 0 left\n"
            )
            assert job.wait() == 0
        log = requests_so_far()

    rows, dead = lines(*parts()), lines(tmp_path / "dead-letters.jsonl")
    assert sorted(row["id"] for row in dead) == BAD
    assert sorted(row["id"] for row in rows + dead) == list(range(ROWS))
    texts = {int(text.split()[0]): text for entry in log for text in entry["texts"]}
    assert all(row["vector"][0] == len(texts[row["id"]]) for row in rows)

    bill, before = billed(log), billed([entry for entry in log if entry["time"] < saved_at])
    assert len(before) > len(written)
    assert {bill[row] for row in before} == {1}
    assert max(bill.values()) <= 2
    assert {entry["status"] for entry in log} == {200, 400, 429, 500}


def test_it_starts_an_api_of_its_own_if_given_none(tmp_path):
    with started("bulk_api.py", tmp_path / "new", "--rows=600") as job:
        assert job.stdout.read() == "599 embedded, 1 dead letters, 0 left\n"
