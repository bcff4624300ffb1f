"""Runs an example again and again, as a supervisor does, for tests that kill it."""

import contextlib
import os
import signal
import time

from tests.processes import started

# It imports all once and forks each run, which would otherwise take a second to start.
SUPERVISOR = """
    import asyncio, importlib, os, pkgutil, sys, traceback

    example = importlib.import_module(sys.argv.pop(1))
    for name in ["ops.acks", "ops.checkpoint", "ops.operators", "ops.state", "ops.storage"]:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
            importlib.import_module(module.name)
    import psycopg

    while sys.stdin.readline():
        if not (child := os.fork()):
            print(os.getpid())
            try:
                asyncio.run(example.main())
            except BaseException:
                traceback.print_exc(file=sys.stdout)
                os._exit(1)
            os._exit(0)
        sys.stdin.readline()  # Until it is waited for, no other process can get its id.
        print("\\nended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


class Program:
    def __init__(self, supervisor):
        self._supervisor = supervisor
        self._pid = None

    def start(self):
        print(file=self._supervisor.stdin, flush=True)
        line = self._supervisor.stdout.readline()
        assert line, self._supervisor.stderr.read()
        self._pid = int(line)

    def send(self, number):
        if self._pid is not None:
            os.kill(self._pid, number)

    def wait(self):
        """Its exit status, and what it printed."""
        print(file=self._supervisor.stdin, flush=True)
        lines = []
        while not (line := next(self._supervisor.stdout)).startswith("ended "):
            lines.append(line)
        self._pid = None
        return int(line.split()[1]), "".join(lines).strip()

    def kill(self):
        self.send(signal.SIGKILL)
        return self.wait()


@contextlib.contextmanager
def supervised(example, *arguments):
    with started(SUPERVISOR, f"examples.{example}", *arguments) as supervisor:
        program = Program(supervisor)
        try:
            yield program
        finally:
            program.send(signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it makes no progress"
        time.sleep(0.01)
