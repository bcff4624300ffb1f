"""Programs of their own, for tests that send signals, fork or kill."""

import contextlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@contextlib.contextmanager
def started(script, *arguments, **environment):
    """A running program, which is killed with SIGKILL when the block ends."""
    command = [sys.executable, "-Werror", "-Wignore:This process:DeprecationWarning", "-uc"]
    with subprocess.Popen(
        [*command, inspect.cleandoc(script), *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(script, *arguments):
    """The lines that a program prints. It must end well, and complain of nothing."""
    with started(script, *arguments) as process:
        output, errors = process.communicate(timeout=100)
    assert (process.returncode, errors) == (0, "")
    return output.splitlines()
