import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def start(*arguments):
    command = [sys.executable, "-m", "tests.checkpoints.job", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def outcome(*arguments):
    output, errors = start(*arguments).communicate()
    assert not errors
    return output.splitlines()[-1]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("unbroken") / "run")


def test_a_job_that_is_killed_again_and_again_equals_an_unbroken_one(unbroken, tmp_path):
    rng, kills = random.Random(0), 0
    while True:
        with start(tmp_path / "run") as job:
            # A line is printed just before each save, so these kills fall in and around saves.
            lines = [job.stdout.readline() for _ in range(rng.randint(3, 10))]
            time.sleep(rng.random() * 0.004)
            job.kill()
        kills += 1
        if not lines[-1][:1].isdigit():
            break

    assert kills > 5
    assert outcome(tmp_path / "run") == unbroken


def test_a_save_that_runs_out_of_room_leaves_the_last_checkpoint(unbroken, tmp_path):
    with start(tmp_path / "run") as job:
        for _ in range(5):
            job.stdout.readline()
        job.kill()
    saved = (tmp_path / "run").read_bytes()

    _, errors = start(tmp_path / "run", len(saved) // 2).communicate()

    assert "CheckpointError: cannot write the checkpoint" in errors
    assert (tmp_path / "run").read_bytes() == saved
    assert outcome(tmp_path / "run") == unbroken
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
