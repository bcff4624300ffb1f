"""Runs each example of the README as a user would: pasted into a file, twice in a row."""

import os
import subprocess
import sys
import time

import pytest

from tests.test_docs import BLOCK, ROOT

FIRST, TRAINING, WORKER, API_JOB = BLOCK.findall((ROOT / "README.md").read_text())


@pytest.fixture
def paste(tmp_path):
    """A function that saves an example in an empty folder, and starts it there."""

    def paste(example):
        (tmp_path / "example.py").write_text(example)
        command = [sys.executable, "-W", "error", "example.py"]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    return paste


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def test_the_first_example_ignores_its_folder_and_leaves_nothing_there(paste, tmp_path):
    first = output_of(paste(FIRST))
    (tmp_path / "notes.txt").write_text("other words")
    second = output_of(paste(FIRST))

    assert "The rest: [(2048, " in first
    assert "padded_batch" in first
    assert first.splitlines()[:9] == second.splitlines()[:9]  # Times follow.
    assert sorted(os.listdir(tmp_path)) == ["example.py", "notes.txt"]


def test_the_training_loop_learns_and_resumes(paste):
    pytest.importorskip("torch")

    assert [output_of(paste(TRAINING)) for _ in range(2)] == ["y = 3.00 x + 1.00\n"] * 2


def test_the_worker_stores_each_message_and_stops_gracefully(paste, serve):
    psycopg, redis = pytest.importorskip("psycopg"), pytest.importorskip("redis")
    serve(WORKER)

    with (
        psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as database,
        redis.Redis.from_url(os.environ["REDIS_URL"]) as client,
    ):
        database.execute("CREATE TABLE orders (id text, item text)")
        for count, item in enumerate(["tea", "jam"], 1):
            client.xadd("orders", {"item": item})
            worker = paste(WORKER)
            while worker.poll() is None and len(stored := _items(database)) < count:
                time.sleep(0.05)
            worker.terminate()
            output_of(worker)

        assert stored == ["Tea", "Jam"]
        assert client.xpending("orders", "billing")["pending"] == 0


def _items(database):
    return [item for (item,) in database.execute("SELECT item FROM orders ORDER BY id")]


def test_the_api_job_makes_no_call_when_it_is_run_again(paste, tmp_path):
    first, second = [output_of(paste(API_JOB)) for _ in range(2)]

    assert first == f"Refused '': a text is empty\n{second}"
    [shard] = (tmp_path / "vectors").glob("*.jsonl")
    assert len(shard.read_text().splitlines()) == 2
