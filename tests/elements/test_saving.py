"""Checkpoints and cache files hold tensors, images and mappings without pickle."""

import dataclasses
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
from PIL import Image

from pipeline import CheckpointError, Dataset
from tests.elements.values import KEPT, exact, tokenizer

KEPT_FILES = Path(__file__).parent / "kept"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=KEPT)
def library(request):
    if request.param != "plain":
        pytest.importorskip(request.param)
    return request.param


async def saved_and_restored(values, **options):
    """A checkpoint that holds these values, and the values that come out of it."""
    made = Dataset.range(len(values) + 1).map(lambda i: values[i - 1])
    dataset = made.batch(len(values) + 1, collate=lambda batch: [None, *batch[1:]]).unbatch()
    async with dataset.open(**options) as stream:
        await anext(stream)
        saved = await stream.snapshot()
    async with dataset.open(restore=saved, **options) as stream:
        restored = [value async for value in stream]
    return saved, restored


async def test_values_come_back_from_a_checkpoint_and_a_cache_file(library, tmp_path):
    values = KEPT[library]()
    cached = Dataset.from_iterable(values).cache(tmp_path / "cache")
    await cached.collect()

    for restored in (await cached.collect(), (await saved_and_restored(values))[1]):
        assert restored[-1] is not values[-1]
        assert list(map(exact, restored)) == list(map(exact, values))


async def test_the_kept_files_still_open(library):
    loaded = await Dataset.range(0).cache(KEPT_FILES / library).collect()

    assert list(map(exact, loaded)) == list(map(exact, KEPT[library]()))


async def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    with pytest.raises(CheckpointError, match="needs torch"):
        await Dataset.range(0).cache(KEPT_FILES / "torch").collect()


@pytest.mark.parametrize("suffix", ["png", "jpeg", "gif", "tiff"])
async def test_an_image_that_is_not_yet_decoded_is_saved(suffix, tmp_path):
    path = tmp_path / f"image.{suffix}"
    Image.linear_gradient("L").convert("RGB").save(path, dpi=(72, 72))

    with Image.open(path) as image:
        _, [restored] = await saved_and_restored([image])

        assert exact(restored) == exact(image)
        assert (restored.format, restored.filename) == (image.format, image.filename)


async def test_credentials_in_the_mapping_of_an_error_are_still_left_out():
    error = ValueError("refused")
    error.headers = OrderedDict(Authorization="hunter2-hunter2", Accept="*/*")

    saved, [restored] = await saved_and_restored([error])

    assert restored.headers == {"Accept": "*/*"}
    assert b"hunter2" not in saved


@dataclasses.dataclass
class Sample:
    x: object


@pytest.mark.parametrize("pickled", [False, True])
async def test_a_view_is_saved_without_its_storage(torch, pickled, tmp_path):
    whole = torch.arange(10**6)
    views = [whole[5:7], whole[5 :: 10**6 - 6], whole.numpy()[5:7]]
    values = list(map(Sample, views)) if pickled else views

    saved, restored = await saved_and_restored(values, allow_pickle=pickled)
    await Dataset.from_iterable(values).cache(tmp_path / "cache", allow_pickle=pickled).collect()

    assert max(len(saved), (tmp_path / "cache").stat().st_size) < 10_000
    assert [getattr(x, "x", x).tolist() for x in restored] == [view.tolist() for view in views]


async def test_tied_weights_are_saved_once(torch):
    weight = torch.rand(100, 100)
    tensors = [weight, weight.detach(), weight.T]

    saved, restored = await saved_and_restored(tensors)

    assert 2 * weight.nbytes < len(saved) < 2.5 * weight.nbytes
    assert all(map(torch.equal, restored, tensors))


class Training:
    """All that a run must save to go on with the same losses."""

    def __init__(self, torch, width, dtype):
        nn, schedules = torch.nn, torch.optim.lr_scheduler
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1)
        self.torch, self.dtype, self.model = torch, dtype, nn.Sequential(*layers).to(dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.schedule = schedules.SequentialLR(
            self.optimizer,
            [schedules.LinearLR(self.optimizer), schedules.MultiStepLR(self.optimizer, [1, 2])],
            [1],
        )
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=dtype.itemsize == 4)
        names = "model", "optimizer", "schedule", "scaler"
        self.state = {name: getattr(self, name) for name in names} | {"random": self}

    def state_dict(self):
        return {"cpu": self.torch.get_rng_state()}

    def load_state_dict(self, state):
        self.torch.set_rng_state(state["cpu"])

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.model(batch.to(self.dtype)).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        return loss.item(), self.schedule.get_last_lr(), self.scaler.get_scale()


@pytest.mark.parametrize(("width", "dtype"), [(4, "float32"), (4, "bfloat16"), (10**5, "float32")])
def test_training_resumes_with_the_same_losses(torch, width, dtype):
    rows = Dataset.range(20).map(lambda i: torch.arange(4.0) * i).shuffle(8, seed=1)
    first, second = (Training(torch, width, getattr(torch, dtype)) for _ in range(2))

    with rows.batch(4).open_sync(state=first.state) as stream:
        first.step(next(stream))
        saved = stream.snapshot()
        expected = list(map(first.step, stream))
    with rows.batch(4).open_sync(state=second.state, restore=saved) as stream:
        assert list(map(second.step, stream)) == expected
    assert len(expected) == 4


def test_saving_a_model_leaves_its_buffers_resizable(torch):
    model = torch.nn.Module()
    model.register_buffer("large", torch.ones(2 * 10**6))

    with Dataset.range(1).open_sync(state={"model": model}) as stream:
        stream.snapshot()

    assert len(model.large.resize_(3 * 10**6)) == 3 * 10**6


@pytest.mark.parametrize("side", ["left", "right"])
async def test_a_tokenizers_output_is_padded_as_the_tokenizer_would(torch, side):
    pytest.importorskip("transformers")
    tokenize, texts = tokenizer(), ["a", "b c a", "c c"]
    encoded = Dataset.from_iterable(texts).map(tokenize)

    [batch] = await encoded.padded_batch(3, side=side).collect()

    expected = tokenize(texts, padding=True, padding_side=side)
    assert type(batch) is type(expected)
    assert {key: leaf.tolist() for key, leaf in batch.items()} == dict(expected)
    assert batch.encodings is None  # Those of the first text would be wrong for the others.
