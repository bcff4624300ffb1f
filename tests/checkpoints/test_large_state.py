import asyncio
import threading

import numpy as np
import pytest

from pipeline import CheckpointError, Dataset

ROWS = 10_000


class Holder:
    def __init__(self, state=None):
        self.state, self.threads = state, set()

    def state_dict(self):
        self.threads.add(threading.current_thread())
        return self.state

    def load_state_dict(self, state):
        self.threads.add(threading.current_thread())
        self.state = state


class Probe:
    """Calls `visit` whenever it is copied or pickled."""

    visit = None

    def __reduce__(self):
        Probe.visit()
        return Probe, ()


async def snapshot(holder):
    async with Dataset.range(3).open(state={"it": holder}, allow_pickle=True) as stream:
        return await stream.snapshot()


async def restored(saved, holder=None):
    holder = holder or Holder()
    async with Dataset.range(3).open(restore=saved, state={"it": holder}, allow_pickle=True):
        return holder.state


def rows():
    return {n: [n] for n in range(ROWS)}


@pytest.mark.parametrize("make", [rows, lambda: np.zeros(2**20)], ids=["rows", "array"])
async def test_a_large_state_is_never_gone_through_on_the_loop(make, monkeypatch):
    threads, holder = set(), Holder([make(), Probe()])
    monkeypatch.setattr(Probe, "visit", lambda: threads.add(threading.current_thread()))

    state = await restored(await snapshot(holder), holder)

    np.testing.assert_equal(state[0], make())
    assert threading.current_thread() not in threads
    assert holder.threads == {threading.current_thread()}


@pytest.mark.parametrize("length", [10, ROWS])
async def test_a_change_to_the_outer_containers_comes_after_the_cut(length):
    holder = Holder({"step": 0, "results": list(range(length)), "weights": np.zeros(3)})

    async with Dataset.range(3).open(state={"it": holder}) as stream:
        saving = asyncio.create_task(stream.snapshot())
        while not saving.done():
            await asyncio.sleep(0)
            if holder.threads:
                holder.state["step"] += 1
                holder.state["results"].append(None)
                holder.state["weights"] += 1

    state = await restored(saving.result())
    assert (state["step"], state["results"]) == (0, list(range(length)))
    assert not state["weights"].any()


CHANGES = {
    "an item": lambda state: state["rows"][ROWS - 1].append(None),
    "a length": lambda state: state["long"].setdefault(len(state["long"])),
    "an array": lambda state: state["array"].__iadd__(1),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_deeper_change_is_an_error_and_the_next_checkpoint_works(change, monkeypatch):
    state = {"rows": rows(), "long": dict.fromkeys(range(2**18)), "array": np.zeros(2**20)}
    holder, loop = Holder([state, Probe()]), asyncio.get_running_loop()

    async def meddle():
        CHANGES[change](state)

    def visit():
        asyncio.run_coroutine_threadsafe(meddle(), loop).result()

    monkeypatch.setattr(Probe, "visit", visit)
    async with Dataset.range(3).open(state={"it": holder}, allow_pickle=True) as stream:
        with pytest.raises(CheckpointError, match=r"state\['it'\] changed"):
            await stream.snapshot()
        monkeypatch.setattr(Probe, "visit", lambda: None)
        await stream.snapshot()


async def test_a_large_state_shares_nothing_with_the_buffers_after_a_resume():
    holder = Holder(list(rows().values()))
    dataset = Dataset.range(9).map(lambda n: holder.state[n]).shuffle(9, seed=0)
    async with dataset.open(state={"it": holder}) as stream:
        await anext(stream)
        saved = await stream.snapshot()

    async with dataset.open(restore=saved, state={"it": holder}) as stream:
        row = await anext(stream)

    assert row == holder.state[row[0]]
    assert row is not holder.state[row[0]]


async def test_a_resume_that_fails_puts_a_large_state_back():
    class InPlace(Holder):
        def load_state_dict(self, state):
            self.state.clear()
            self.state.update(state)

    def inner(_):
        if broken:
            raise ValueError
        return Dataset.range(9)

    broken, holder, dataset = False, InPlace({}), Dataset.range(1).flat_map(inner)
    async with dataset.open(state={"it": holder}) as stream:
        await anext(stream)
        saved = await stream.snapshot()
    broken, holder.state = True, rows()

    with pytest.raises(CheckpointError):
        async with dataset.open(restore=saved, state={"it": holder}):
            pass

    assert holder.state == rows()
