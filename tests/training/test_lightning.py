"""`Loader` under Lightning's `Trainer`, which saves and loads its state with each checkpoint."""

import pytest

from pipeline import Dataset

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from pipeline.torch import Loader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")

EPOCHS = 3


def sized():
    return Dataset.range(12).shuffle(seed=1).distribute(1, 0).map(float).batch(3).prefetch(2)


def buffered():
    return Dataset.range(12).shuffle(5, seed=1).map(float, 2).batch(3).prefetch(2)


def unsized():
    return Dataset.range(12).shuffle(seed=1).filter(lambda _: True).map(float).batch(3)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = []

    def training_step(self, batch, index):
        loss = (self.weight * batch - 1).square().mean()
        self.steps.append((batch.tolist(), loss.item()))
        return loss

    def validation_step(self, batch, index):
        self.log("sum", batch.sum().float())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(dataset, folder, resume=None, *, save=None, validate=False, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, **save or {}
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[saver] if save is not None else [],
        enable_checkpointing=save is not None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    validation = Loader(Dataset.range(4).batch(2)) if validate else None
    trainer.fit(model := Model(), Loader(dataset()), validation, ckpt_path=resume)
    return model.steps


def batches_of(dataset, most=None):
    dataset = dataset()
    return [batch.tolist() for _ in range(EPOCHS) for batch in list(dataset)[:most]]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("dataset", [sized, buffered, unsized])
def test_a_checkpoint_of_any_step_resumes_exactly(dataset, validate, tmp_path):
    unbroken = fit(dataset, tmp_path, save={"every_n_train_steps": 1}, validate=validate)

    assert [batch for batch, _ in unbroken] == batches_of(dataset)
    for step in 1, 3, 4, 5, 10:
        resumed = fit(dataset, tmp_path, tmp_path / f"step={step}.ckpt", validate=validate)
        assert resumed == unbroken[step:], step


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(("dataset", "limit"), [(sized, 4), (buffered, 4), (sized, 2)])
def test_a_checkpoint_at_the_end_of_an_epoch_resumes_exactly(dataset, limit, validate, tmp_path):
    options = {"limit_train_batches": limit, "validate": validate}
    unbroken = fit(dataset, tmp_path, save={}, **options)

    assert [batch for batch, _ in unbroken] == batches_of(dataset, limit)
    for step in limit, 2 * limit:
        resumed = fit(dataset, tmp_path, tmp_path / f"step={step}.ckpt", **options)
        assert resumed == unbroken[step:], step


def test_an_epoch_that_goes_on_with_another_length_gets_a_warning(tmp_path, recwarn):
    def batches(size):
        return lambda: Dataset.range(12).distribute(1, 0).batch(size)

    def warnings_on_resuming(step, size):
        recwarn.clear()
        fit(batches(size), tmp_path, tmp_path / f"step={step}.ckpt")
        return sum("had 4 batches" in str(each.message) for each in recwarn)

    fit(batches(3), tmp_path, save={"every_n_train_steps": 1})

    assert warnings_on_resuming(2, size=3) == warnings_on_resuming(4, size=4) == 0
    assert warnings_on_resuming(2, size=4) == 1


def test_an_epoch_that_is_announced_too_late_gets_a_warning(tmp_path, recwarn):
    fit(unsized, tmp_path, save={})

    resumed = fit(unsized, tmp_path, tmp_path / "step=4.ckpt")

    batches = batches_of(unsized)
    assert any("announced epoch 1 only after" in str(each.message) for each in recwarn)
    assert [batch for batch, _ in resumed] == batches[:4] + batches[8:]
