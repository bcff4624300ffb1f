"""Both remote executors. All the tests that need Ray are in this package, and share one."""

import asyncio
import warnings

import pytest

from examples.local_ray import local_ray
from pipeline.distributed import ProcessExecutor, RayExecutor
from tests.scale.witness import Log


@pytest.fixture(scope="package")
def ray():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Ray leaves files open as it starts and stops.
        running = local_ray()
        running.__enter__()
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        running.__exit__(None, None, None)


@pytest.fixture(scope="package")
def opened(ray):
    """The executor that has both CPUs, if any. Tests share it, since workers start slowly."""
    executors = []
    yield executors
    close(executors)


def close(executors):
    while executors:
        asyncio.run(executors.pop().__aexit__())


@pytest.fixture
def cluster(opened):
    if not opened:
        opened.append(asyncio.run(RayExecutor(num_workers=2).__aenter__()))
    return opened[0]


@pytest.fixture
def free_cpus(opened):
    close(opened)


@pytest.fixture(scope="module")
def workers():
    with ProcessExecutor(2) as executor:
        yield executor


@pytest.fixture(params=["process", "ray"])
def executor(request):
    return "process" if request.param == "process" else request.getfixturevalue("cluster")


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")
