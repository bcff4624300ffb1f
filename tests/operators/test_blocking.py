import os
import signal
import threading

import pytest

from pipeline import Dataset
from tests.catalogue import faulty
from tests.reference import BadElement


def test_a_blocking_stream_can_be_read_on_after_an_error():
    with Dataset.range(3, 6).map(faulty).open_sync() as stream:
        for _ in range(2):
            with pytest.raises(BadElement):
                next(stream)
        assert list(stream) == [5]
        assert stream.stats().stages[-1].errors == 2


async def test_the_blocking_form_works_where_a_loop_is_running():
    assert list(Dataset.range(3).map(abs, 2)) == [0, 1, 2]


def test_a_blocking_stream_finishes_and_resumes(tmp_path):
    dataset, elements = Dataset.counter().prefetch(), []
    for _ in range(2):
        with dataset.open_sync(checkpoint=tmp_path / "run") as stream:
            elements += [next(stream) for _ in range(50)]
            stream.finish()
            elements += stream
            stream.save()

    assert elements == list(range(len(elements)))


def test_ctrl_c_in_a_read_loses_nothing():
    release = threading.Event()

    def interrupted(x):
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(30)
        return x

    with Dataset.range(1).map(interrupted).open_sync() as stream:
        with pytest.raises(KeyboardInterrupt):
            next(stream)
        release.set()
        assert list(stream) == [0]


async def test_a_stream_must_be_entered():
    with pytest.raises(RuntimeError, match="async with"):
        await anext(Dataset.range(1).open())
    with pytest.raises(RuntimeError, match="open_sync"):
        next(Dataset.range(1).open_sync())
