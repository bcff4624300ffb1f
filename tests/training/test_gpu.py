"""`Loader`'s copies to a GPU: they overlap the step, and the step never sees one half done."""

import numpy as np
import pytest

from pipeline import Dataset

torch = pytest.importorskip("torch")

from pipeline.torch import Loader  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pinned_or_not = pytest.mark.parametrize("pin_memory", [False, True])

COUNT, SIZE = 20, 2**22
BATCHES = Dataset.range(COUNT).map(lambda i: np.full(SIZE, i, np.int32))
CYCLES = 10**8
"""For `torch.cuda._sleep`: far longer than a copy takes."""


@pinned_or_not
@pytest.mark.parametrize("step_cycles", [0, CYCLES], ids=["copies lag", "steps lag"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_each_step_sees_its_batch_whole(pin_memory, step_cycles, own_stream):
    ends = []

    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in Loader(BATCHES, device="cuda", pin_memory=pin_memory):
            torch.cuda._sleep(step_cycles)
            ends.append(torch.stack([batch[-1], batch[0]]))
        found = torch.stack(ends).tolist()

    assert found == [[i, i] for i in range(COUNT)]


@pinned_or_not
def test_batches_arrive_while_a_step_is_still_running(pin_memory):
    loader = Loader(BATCHES.take(6), device="cuda", pin_memory=pin_memory)
    list(loader)  # To allocate memory, on the host or the GPU, may wait for the whole GPU.
    torch.cuda.synchronize()
    step = torch.cuda.current_stream()

    torch.cuda._sleep(100 * CYCLES)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [batch[-1].item() for batch in loader]

    assert not step.query()
    assert found == list(range(6))


def test_pin_memory_alone_leaves_pinned_batches_on_the_host():
    assert all(batch.is_cpu and batch.is_pinned() for batch in Loader(BATCHES, pin_memory=True))
