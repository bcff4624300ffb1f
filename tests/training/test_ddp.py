"""Real ranks, with gloo on loopback: the example, killed and resumed, and `stop_together`."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.processes import ROOT, output_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")

DIGITS = 1797
LINE = re.compile(r"epoch (\d+) step (\d+) rank (\d+) loss (\S+) ids (.*)")


class Step(NamedTuple):
    epoch: int
    number: int
    rank: int
    loss: float
    ids: list


def parse(line):
    return Step(*map(json.loads, LINE.fullmatch(line.strip()).groups()))


def train(checkpoint, *, ranks, epochs, batch_size=16, kill_at=None):
    """The steps of a run, in order. All its processes get SIGKILL once it has got to `kill_at`."""
    options = f"--ranks={ranks} --epochs={epochs} --batch-size={batch_size} --show-ids".split()
    command = [sys.executable, ROOT / "examples" / "train_ddp.py", checkpoint, *options]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(checkpoint.parent)}
    steps = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as process:
        try:
            for line in process.stdout:
                steps.append(parse(line))
                if steps[-1].number == kill_at:
                    break
            else:
                process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == (-signal.SIGKILL if kill_at else 0)
    return sorted(steps)


@pytest.mark.timeout(400)
def test_a_killed_run_goes_on_bit_for_bit_and_then_on_three_ranks(tmp_path):
    path, copy = tmp_path / "digits.pt", tmp_path / "copy.pt"
    killed = train(path, ranks=2, epochs=10**6, kill_at=18)
    shutil.copy(path, copy)
    checkpoint = torch.load(path, weights_only=True)
    saved_at, epoch = checkpoint["step"], checkpoint["loader"]["epoch"]

    unbroken = train(tmp_path / "unbroken.pt", ranks=2, epochs=epoch + 2)
    resumed = train(path, ranks=2, epochs=epoch + 2)
    on_three = train(copy, ranks=3, epochs=epoch + 2, batch_size=10)

    before = [step for step in unbroken if step.number <= saved_at]
    assert saved_at >= 15
    assert all(step in unbroken for step in killed)
    assert before + resumed == unbroken
    assert unbroken[-1].loss < unbroken[0].loss / 2
    for number in epoch, epoch + 1:
        earlier = [i for step in before if step.epoch == number for i in step.ids]
        shares = [
            [i for step in on_three if (step.epoch, step.rank) == (number, rank) for i in step.ids]
            for rank in range(3)
        ]
        seen = [*earlier, *shares[0], *shares[1], *shares[2]]
        assert list(map(len, shares)) == [(DIGITS - len(earlier)) // 3] * 3
        assert len(set(seen)) == len(seen) > DIGITS - 3


def test_all_ranks_stop_when_the_first_runs_dry(tmp_path):
    script = """
    import os, sys
    import torch, torch.distributed as dist
    from pipeline import Dataset
    from pipeline.torch import Loader

    def run(rank):
        dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
        uneven = Dataset.range(20).distribute(2, rank).filter(lambda x: x % 2 or x < 6)
        loader, sums = Loader(uneven, stop_together=True), []
        for _ in range(2):
            for x in loader:
                dist.all_reduce(total := torch.tensor(x))
                sums.append(int(total))
        os.write(1, f"{sums} {loader.epoch}\\n".encode())
        dist.barrier()
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """

    assert output_of(script, (tmp_path / "rendezvous").as_uri()) == ["[1, 5, 9, 1, 5, 9] 2"] * 2
