"""PyTorch's tensors in batches, specs, keys, writers and actors."""

import asyncio

import numpy as np
import pytest

from pipeline import (
    Batcher,
    Dataset,
    LookupTable,
    Spec,
    Variable,
    encode_example,
    pad_and_stack,
    parse_example,
)

torch = pytest.importorskip("torch")


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, allow_subclasses=False)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.int16, torch.bool], ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
async def test_tensors_are_batched_as_pytorch_collates_them(dtype, shape):
    elements = [{"x": torch.full(shape, i).to(dtype)} for i in range(5)]
    batches = Dataset.from_iterable(elements).batch(2)
    collate = torch.utils.data.default_collate

    same(await batches.collect(), [collate(elements[i : i + 2]) for i in (0, 2, 4)])
    same(await batches.rebatch(3).collect(), [collate(elements[:3]), collate(elements[3:])])
    same(await batches.unbatch().collect(), elements)
    same(await batches.rebatch(3).unbatch().collect(), elements)
    same(await batches.flat_map(Dataset.from_tensor_slices).collect(), elements)


async def test_a_batch_still_gives_tensors_after_a_cache_file_and_a_checkpoint(tmp_path):
    elements = list(torch.arange(6))
    rows = Dataset.from_iterable(elements).batch(4).cache(tmp_path / "cache").unbatch()
    await rows.collect()

    async with rows.open() as stream:
        await anext(stream)
        saved = await stream.snapshot()
    async with rows.open(restore=saved) as stream:
        same([row async for row in stream], elements[1:])


def cuts(tensor):
    whole = Dataset.from_tensors(tensor)
    slices = Dataset.from_tensor_slices(tensor)
    return [slices, slices.shuffle(), slices.batch(2), whole.unbatch(), whole.rebatch(2)]


async def test_any_other_tensor_is_cut_into_numpy_arrays():
    for dataset in cuts(torch.ones(4, 2)):
        assert {type(x) for x in await dataset.collect()} == {np.ndarray}


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"requires_grad": True}])
async def test_a_tensor_that_numpy_cannot_hold_is_cut_into_tensors(options):
    tensor = torch.ones(4, 2, **options)

    for dataset in cuts(tensor):
        same(torch.vstack(await dataset.collect()), tensor)


@pytest.mark.parametrize(
    "elements",
    [
        [torch.ones(1), torch.ones(2)],
        [torch.ones(1), None],
        [torch.ones(1), torch.ones(1, device="meta")],
        [torch.eye(2).to_sparse()] * 2,
    ],
)
async def test_tensors_that_cannot_be_stacked_stay_objects(elements):
    [batch] = await Dataset.from_iterable(elements).batch(2).collect()

    assert batch.dtype == object
    assert list(map(id, batch)) == list(map(id, elements))


async def test_floats_beside_integers_do_not_round_them():
    elements = [torch.tensor(2**24 + 1), torch.tensor(0.5)]

    [batch] = await Dataset.from_iterable(elements).batch(2).collect()

    assert batch.tolist() == [2**24 + 1, 0.5]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("wrap", [lambda x: x, list], ids=["tensors", "lists of tensors"])
def test_tensors_are_padded_as_pytorch_pads_them(dtype, side, wrap):
    sequences = [torch.zeros(length, 2, dtype=dtype) for length in (1, 3, 0)]

    batch = pad_and_stack(list(map(wrap, sequences)), padding_values=1, side=side)

    same(batch, torch.nn.utils.rnn.pad_sequence(sequences, True, 1, side))


def test_an_empty_tensor_does_not_decide_the_dtype():
    same(pad_and_stack([torch.tensor([]), torch.tensor([7])]), torch.tensor([[0], [7]]))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.uint8, -100),
        (torch.int64, 0.5),
        (torch.float16, -1e9),
        (torch.bfloat16, 1e39),
        (torch.float8_e4m3fn, -np.inf),
        (torch.bool, torch.tensor(2)),
    ],
)
def test_padding_that_a_tensor_cannot_hold_is_refused(dtype, value):
    with pytest.raises((TypeError, OverflowError), match=f"cannot pad element, which is {dtype}"):
        pad_and_stack([torch.ones(n).to(dtype) for n in (1, 2)], padding_values=value)


async def test_a_tensor_has_a_spec(dtype):
    dataset = Dataset.from_tensors(tensor := torch.ones(2, dtype=dtype))

    assert dataset.batch(3).element_spec == Spec([None, 2], dtype)
    for spec in (Spec([None], dtype), Spec((), object)):
        assert (await dataset.ensure_spec(spec).collect())[0] is tensor
    with pytest.raises(TypeError, match="has dtype"):
        await dataset.ensure_spec(Spec([2], "float64")).collect()
    with pytest.raises(ValueError, match="has shape"):
        await dataset.ensure_spec(Spec([3], dtype)).collect()
    assert Spec([2], torch.float32) == Spec([2], "float32")


async def test_a_scalar_tensor_is_a_key_by_its_value():
    labels = Dataset.from_iterable(list(torch.tensor([0, 1, 0, 1, 2])))
    counts = labels.group_by_window(lambda x: x, lambda key, group: [(key, len(group))], 5)

    assert await labels.unique().map(int).collect() == [0, 1, 2]
    assert await labels.unique(key=lambda x: ("a", x), max_size=2).map(int).collect() == [0, 1, 2]
    assert await counts.collect() == [(0, 2), (1, 2), (2, 1)]
    by_tensor, by_number = (labels.split([0.5, 0.5], key=key)[0] for key in (torch.clone, int))
    assert await by_tensor.collect() == await by_number.collect()
    with pytest.raises(TypeError, match="tolist"):
        await labels.batch(2).unique().collect()


async def test_the_writers_take_tensors(tmp_path):
    loss = torch.tensor(0.5, requires_grad=True)
    row = {"id": torch.tensor(3), "loss": loss, "x": torch.tensor([1.5]).bfloat16()}
    rows, plain = Dataset.from_tensors(row), {"id": 3, "loss": 0.5, "x": [1.5]}

    await rows.to_jsonl(tmp_path / "jsonl")
    await rows.to_parquet(tmp_path / "parquet")
    await rows.to_csv(tmp_path / "csv", columns=["id", "loss"])

    assert await Dataset.from_jsonl(tmp_path / "jsonl").collect() == [plain]
    assert await Dataset.from_parquet(tmp_path / "parquet").collect() == [plain]
    assert (tmp_path / "csv").read_text() == "id,loss\n3,0.5\n"
    assert parse_example(encode_example(row))["x"].tolist() == [1.5]


async def test_a_batcher_stacks_tensors_and_copies_the_results():
    reused = torch.zeros(2, dtype=torch.bfloat16)

    async with Batcher(lambda batch: reused.copy_(batch.sum(dim=1)), 2, timeout=60) as total:
        first = await asyncio.gather(total(torch.ones(3)), total(torch.zeros(3)))
        await asyncio.gather(total(torch.zeros(3)), total(torch.ones(3)))

    same(torch.stack(first), torch.tensor([3, 0], dtype=torch.bfloat16))


async def test_actors_take_tensors():
    weights, table = Variable(torch.ones(3, dtype=torch.bfloat16)), LookupTable(int, float, 0.0)

    await weights.scatter_add([torch.tensor(0)], torch.ones(1, requires_grad=True))
    await table.insert(list(torch.tensor([1, 2])), torch.tensor([0.5, 1.5]).bfloat16())

    assert (await weights.read()).tolist() == [2, 1, 1]
    assert (await table.find(torch.tensor([2, 3]))).tolist() == [1.5, 0]


async def test_a_table_of_objects_keeps_a_tensor_and_saves_it(tmp_path):
    table, tensor = LookupTable(str, object, None), torch.ones(2, dtype=torch.bfloat16)

    await table.insert("a", tensor)
    await table.save(tmp_path / "table")

    same(await LookupTable.load(tmp_path / "table").find("a"), tensor)


async def test_a_function_that_changes_its_tensor_gets_the_original_again_on_resuming():
    def twice(tensor):
        return Dataset.from_tensors(int(tensor.add_(1))).repeat(2)

    dataset = Dataset.range(2).map(torch.tensor).flat_map(twice)
    async with dataset.open() as stream:
        await anext(stream)
        saved = await stream.snapshot()

    async with dataset.open(restore=saved) as stream:
        assert [x async for x in stream] == [1, 2, 2]


@pytest.mark.parametrize(
    "nest",
    [
        lambda make: Dataset.from_iterable(make(0)),
        lambda make: Dataset.range(3).flat_map(make),
        lambda make: Dataset.range(3).interleave(make, 2),
        lambda make: Dataset.range(3).parallel_interleave(make, 2),
    ],
    ids=["from_iterable", "flat_map", "interleave", "parallel_interleave"],
)
async def test_a_tensor_that_is_iterated_over_resumes_at_every_row(nest, dtype):
    dataset = nest(lambda number: (torch.arange(6).reshape(3, 2) + 6 * number).to(dtype))
    rows = await dataset.collect()
    async with dataset.open() as stream:
        snapshots = [await stream.snapshot(), *[await stream.snapshot() async for _ in stream]]

    for count, snapshot in enumerate(snapshots):
        async with dataset.open(restore=snapshot) as stream:
            same([row async for row in stream], rows[count:])


def test_mixing_weights_may_be_a_tensor():
    def mixed(weights):
        return list(
            Dataset.sample_from_datasets([Dataset.range(9), Dataset.range(-9, 0)], weights, 0)
        )

    assert mixed(torch.tensor([0.25, 0.75])) == mixed([0.25, 0.75])
