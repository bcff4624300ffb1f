"""Lets a test see what happens in other processes, through files."""

import asyncio
import os
import signal
import time
from pathlib import Path

from tests.sources import read_on


class Log:
    """Lines that any process can append."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def add(self, line=""):
        with self._path.open("a") as file:
            file.write(f"{line}\n")

    def lines(self):
        return self._path.read_text().splitlines()

    def block_until_written(self):
        deadline = time.monotonic() + 60
        while not self.lines():
            assert time.monotonic() < deadline
            time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_running(pid):
    try:
        os.kill(int(pid), 0)
        stat = Path(f"/proc/{pid}/stat")
        return not (stat.exists() and stat.read_text().rpartition(")")[2].split()[0] == "Z")
    except (ProcessLookupError, FileNotFoundError):
        return False


def segment_at(address):
    """The inode of the shared memory that is mapped at `address`, if any is."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < stop and "memfd:aiodataset" in line:
            return line.split()[4]
    return None


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def outcomes_of(dataset):
    async with dataset.open() as stream:
        return await read_on(stream)
