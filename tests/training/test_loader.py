"""`Loader` in one process: its tensors, its epochs and its state."""

import collections
import dataclasses
import io
import pickle
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from pipeline import CheckpointError, Dataset

torch = pytest.importorskip("torch")

from pipeline.torch import Loader  # noqa: E402

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


def shuffled(seed=1):
    return Dataset.range(10).shuffle(4, seed=seed).map(int, 2).batch(3).prefetch(2)


def epoch(number):
    with shuffled().open_sync(epoch=number) as stream:
        return [batch.tolist() for batch in stream]


def listed(batches):
    return [batch.tolist() for batch in batches]


def stored(state):
    """The state after a trip through a file, which runs no code as it is loaded."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(loader, dataset=None, **options):
    other = Loader(shuffled() if dataset is None else dataset, **options)
    other.load_state_dict(stored(loader.state_dict()))
    return other


def only(element, **options):
    [batch] = Loader(Dataset.from_iterable([element]), **options)
    return batch


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("aiodataset")}


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object


def test_numeric_arrays_become_tensors_of_the_same_memory_wherever_they_stand():
    array, words = np.arange(6.0).reshape(2, 3).T, np.array(["a"], object)

    batch = only({"pair": Pair(array, [array, 1]), "sample": Sample(array), "words": words})

    for tensor in batch["pair"].x, batch["pair"].y[0], batch["sample"].image:
        assert (tensor.data_ptr(), tensor.tolist()) == (array.ctypes.data, array.tolist())
    assert batch["words"] is words
    assert type(batch["pair"].y[1]) is int


@pytest.mark.parametrize(
    "array",
    [
        np.frombuffer(b"abcd", np.uint8),
        np.arange(4)[::-1],
        np.arange(4, dtype=">i4"),
        np.broadcast_to(np.arange(2), (2, 2)),
        np.ones(3, "i1,f4")["f1"],
        np.array([2**63], np.ulonglong),
        np.float32(1.5),
        np.bool_(True),
        np.zeros((0, 2), np.complex64),
    ],
    ids=repr,
)
def test_an_array_that_pytorch_cannot_share_is_copied(array):
    before = array.tolist()

    tensor = only(array)

    assert (tensor.tolist(), tensor.numpy().dtype.name) == (before, array.dtype.name)
    if not array.flags.writeable:
        tensor.zero_()
        assert array.tolist() == before


def test_what_a_tensor_cannot_hold_is_left_as_it_is():
    for array in np.ma.array([1, 2], mask=[0, 1]), np.array([1], "M8[s]"), np.array(["a"]):
        assert only(array) is array


@pytest.mark.parametrize("device", ["cpu", "meta", GPU])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_all_that_can_move_is_on_the_device(device, pin_memory):
    class Graph:
        def to(self, device):
            return torch.ones(1).to(device)

    class Table(Graph, collections.ChainMap):
        pass

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    element = collections.UserDict(a=np.ones(2), b=[torch.ones(2)], c=Graph(), d=packed, e="text")
    element["f"] = Table()

    batch = only(element, device=device, pin_memory=pin_memory)

    moved = batch["a"], batch["b"][0], batch["c"], batch["d"].data, batch["f"]
    assert [each.device.type for each in moved] == [device] * 5
    assert (batch["d"].batch_sizes.device.type, batch["e"]) == ("cpu", "text")
    assert type(element["a"]) is np.ndarray


def test_a_ragged_batch_is_on_the_device_too():
    [boxes] = Loader(Dataset.range(1, 3).map(lambda n: torch.ones(n, 4)).batch(2), device="meta")

    assert [(each.device.type, len(each)) for each in boxes] == [("meta", 1), ("meta", 2)]


def test_the_next_batches_are_prepared_in_a_thread_while_this_one_is_in_use():
    prepared = [threading.Event() for _ in range(9)]

    @dataclasses.dataclass
    class Watched:
        number: int

        def __getattribute__(self, name):
            if threading.current_thread().name not in ("MainThread", "aiodataset-loop"):
                prepared[object.__getattribute__(self, "number")].set()
            return object.__getattribute__(self, name)

    batches = iter(Loader(Dataset.range(9).map(Watched), device="meta"))

    assert next(batches).number == 0
    assert prepared[2].wait(60)
    assert not prepared[3].is_set()


@pytest.mark.parametrize("saved_on", [None, "meta"])
@pytest.mark.parametrize("resumed_on", [None, "meta"])
def test_errors_and_batches_that_were_fetched_ahead_keep_their_place(saved_on, resumed_on):
    dataset = Dataset.range(5).map(lambda i: np.zeros(i + 0 // (i - 2)))
    loader = Loader(dataset, device=saved_on)
    batches = iter(loader)
    assert [len(next(batches)), len(next(batches))] == [0, 1]

    for rest in iter(resumed(loader, dataset, device=resumed_on)), batches:
        with pytest.raises(ZeroDivisionError):
            next(rest)
        assert [len(batch) for batch in rest] == [3, 4]


def test_each_pass_is_the_next_epoch_until_one_is_set():
    loader = Loader(shuffled())
    iter(loader)

    assert isinstance(loader, torch.utils.data.IterableDataset)
    assert (len(loader), loader.epoch) == (4, 0)
    assert [listed(loader), listed(loader)] == [epoch(0), epoch(1)]
    next(iter(loader))
    assert listed(loader) == epoch(3) != epoch(0)
    loader.set_epoch(7)
    loader.sampler.set_epoch(2)
    assert listed(loader) == listed(loader) == listed(resumed(loader)) == epoch(7)


def test_a_loader_that_is_made_again_does_not_repeat_its_order():
    dataset = shuffled()

    assert [listed(Loader(dataset)) for _ in range(3)] == [epoch(0), epoch(1), epoch(2)]


@pytest.mark.parametrize("distributed", [False, True])
def test_a_state_from_before_during_or_after_a_pass_goes_on_exactly(distributed):
    def dataset():
        return (
            Dataset.range(10).shuffle(seed=1).distribute(1, 0).batch(3)
            if distributed
            else shuffled()
        )

    def rest(loader):
        return [batch for _ in range(loader.epoch, 2) for batch in listed(loader)]

    loader, unbroken, count = Loader(dataset()), rest(Loader(dataset())), 0
    for _ in range(2):
        assert rest(resumed(loader, dataset())) == unbroken[count:]
        for _ in loader:
            count += 1
            assert rest(resumed(resumed(loader, dataset()), dataset())) == unbroken[count:]
    assert (count, rest(resumed(loader, dataset()))) == (8, [])


def test_setting_the_epoch_of_a_loaded_pass_keeps_it_and_another_gives_it_up():
    loader = Loader(shuffled())
    loader.set_epoch(3)
    for _ in loader:
        break

    for number, expected in (3, epoch(3)[1:]), (4, epoch(4)):
        other = resumed(loader)
        other.set_epoch(number)
        assert [listed(other), listed(other)] == [expected, epoch(number)]


def test_a_state_that_is_loaded_during_a_pass_takes_it_back():
    loader = Loader(shuffled())
    before, batches = loader.state_dict(), iter(loader)
    next(batches)
    during = loader.state_dict()
    next(batches)

    loader.load_state_dict(during)
    assert next(batches).tolist() == epoch(0)[1]
    loader.load_state_dict(before)
    assert listed(batches) == epoch(0)
    assert listed(loader) == epoch(1)


def test_a_second_iterator_does_not_disturb_the_first():
    loader, seen = Loader(shuffled()), []

    for batch in loader:
        seen.append(batch.tolist())
        next(iter(loader))

    assert seen == epoch(0)


def test_a_seed_that_was_drawn_holds_for_the_later_epochs_too():
    loader = Loader(shuffled(seed=None))
    next(batches := iter(loader))

    other = resumed(loader, shuffled(seed=None))

    assert [listed(other), listed(other)] == [listed(batches), listed(loader)]


@pytest.mark.parametrize("steps", [0, 2, 4, 5])
def test_named_state_is_saved_as_it_is_now_and_loaded_at_once(steps):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    loader = Loader(shuffled(), state={"model": model})
    batches = iter(loader)
    for _ in range(steps):
        next(batches, None)
    torch.nn.init.constant_(model.weight, 7)

    again = resumed(loader, state={"model": other})

    assert other.weight.tolist() == [[7, 7], [7, 7]]
    torch.nn.init.constant_(other.weight, 8)
    assert listed(again) == (epoch(1) if steps == 5 else epoch(0)[steps:])
    assert other.weight.tolist() == [[8, 8], [8, 8]]


def test_at_the_end_of_a_pass_the_state_of_any_pipeline_fits_another_rank():
    def dataset(rank):
        return Dataset.range(8).distribute(2, rank).shuffle(9, seed=1).batch(2)

    loader = Loader(dataset(0))
    next(batches := iter(loader))
    with pytest.raises(CheckpointError, match="shuffle comes after distribute"):
        resumed(loader, dataset(1))
    next(batches)

    other = resumed(loader, dataset(1))

    assert listed(other) == []
    assert (other.epoch, sorted(np.ravel(listed(other)))) == (1, [1, 3, 5, 7])


def test_a_stored_state_of_version_1_goes_on():
    model = torch.nn.Linear(1, 1)
    loader = Loader(shuffled(), state={"model": model})

    loader.load_state_dict(torch.load(Path(__file__).with_name("loader-v1.pt"), weights_only=True))

    assert model.weight.item() == 7
    assert [listed(loader), listed(loader)] == [epoch(1)[1:], epoch(2)]


def test_a_state_that_does_not_fit_changes_nothing():
    loader, other = Loader(shuffled()), Loader(shuffled(seed=2))
    next(batches := iter(loader))
    next(iter(other))
    good = loader.state_dict()

    for state in other.state_dict(), {}, b"", good | {"version": 2}, good | {"snapshot": b"x"}:
        with pytest.raises(CheckpointError):
            loader.load_state_dict(state)

    assert listed(batches) == epoch(0)[1:]


def test_a_consumer_that_stops_at_the_length_still_completes_a_cache():
    calls = []
    loader = Loader(Dataset.range(4).map(lambda x: calls.append(x) or x).cache().batch(2))

    for _ in range(3):
        batches = iter(loader)
        assert [next(batches).tolist() for _ in range(len(loader))] == [[0, 1], [2, 3]]

    assert calls == [0, 1, 2, 3]


def test_a_resumed_loader_fills_a_cache_as_the_first_epoch_did():
    def make():
        noisy = Dataset.range(6).shuffle().random_map(lambda x, rng: x + rng.random())
        return Loader(noisy.cache().shuffle(2).batch(3))

    def run(loader, first_epoch):
        batches, states = [], []
        for number in range(first_epoch, 3):
            states.append((number, len(batches), stored(loader.state_dict())))
            for batch in loader:
                batches.append(batch.tolist())
                states.append((number, len(batches), stored(loader.state_dict())))
        return batches, states

    def resume(state, number):
        (loader := make()).load_state_dict(state)
        return run(loader, number)

    batches, states = run(make(), 0)
    for number, count, state in states:
        rest, later_states = resume(state, number)
        assert rest == batches[count:]
        for then, more, later in later_states[1:2]:  # It may be filling the cache again.
            assert resume(later, then)[0] == rest[more:]


def test_a_copy_made_during_a_pass_gives_the_next_epoch():
    loader, loaded = Loader(shuffled()), Loader(shuffled())
    next(iter(loader))
    loaded.load_state_dict(loader.state_dict())

    assert listed(pickle.loads(pickle.dumps(loader))) == listed(loader) == epoch(1)
    with pytest.raises(TypeError, match="load_state_dict on the copy"):
        pickle.dumps(loaded)
    loaded.close()


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("end", ["read", "closed", "dropped"])
def test_no_thread_outlives_a_pass(end, device):
    before, loader = our_threads(), Loader(shuffled(), device=device)
    next(iter(loader))
    assert our_threads() - before

    if end == "read":
        list(loader)
    elif end == "closed":
        loader.close()
    else:
        del loader

    assert not our_threads() - before


def test_between_passes_a_loader_can_be_sent_to_another_process():
    loader = Loader(shuffled())
    list(loader)

    assert listed(pickle.loads(pickle.dumps(loader))) == epoch(1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_in_a_worker_of_a_data_loader_it_names_the_cure():
    loader = Loader(shuffled())

    assert listed(torch.utils.data.DataLoader(loader, batch_size=None)) == epoch(0)
    with pytest.raises(RuntimeError, match="Iterate over the Loader itself"):
        list(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=1))


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="from_indexable"):
        Loader(torch.utils.data.TensorDataset(torch.ones(3)))
    with pytest.raises(TypeError, match="state_dict and load_state_dict"):
        Loader(shuffled(), state={"step": 3})
    with pytest.raises(ValueError, match="finds no such device"):
        Loader(shuffled(), device="xpu" if torch.cuda.is_available() else "cuda")
    with pytest.raises(ValueError, match="epoch"):
        Loader(shuffled()).set_epoch(-1)
    with pytest.raises(TypeError, match="unknown or infinite"):
        len(Loader(shuffled().repeat()))
    with pytest.raises(TypeError, match="other ranks decide"):
        len(Loader(shuffled(), stop_together=True))


class Seen(list):
    def state_dict(self):
        return list(self)

    def load_state_dict(self, state):
        self[:] = state


def test_a_state_after_the_last_batch_has_all_that_a_branch_does():
    seen, restored = Seen(), Seen()
    dataset = Dataset.range(8).tap(lambda branch: branch.map(seen.append)).batch(2)
    loader = Loader(dataset, state={"seen": seen})
    assert len(listed(islice(loader, 4))) == 4
    assert listed(resumed(loader, dataset, state={"seen": restored})) == []
    assert restored == list(range(8))
    loader.close()


def test_a_list_that_has_grown_is_resumed_past_its_first_length():
    samples = [0, 1, 2, 3]
    loader = Loader(dataset := Dataset.from_tensor_slices(samples).batch(2))
    samples += [4, 5]
    assert listed(islice(batches := iter(loader), 2)) == [[0, 1], [2, 3]]
    assert listed(resumed(loader, dataset)) == listed(batches) == [[4, 5]]


def test_a_new_loader_goes_on_from_the_epoch_of_a_resumed_pass():
    loader, dataset = Loader(shuffled()), shuffled()
    loader.sampler.set_epoch(3)
    next(iter(loader))
    assert listed(resumed(loader, dataset)) == epoch(3)[1:]
    assert listed(Loader(dataset)) == epoch(4)
    loader.close()
