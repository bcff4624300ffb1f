"""Both remote executors."""

import pytest

from tests.scale.witness import Log


@pytest.fixture(params=["process"])
def executor(request):
    return request.param


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")
