"""What is known, and what is refused, before anything runs."""

import numpy as np
import pytest

from pipeline import INFINITE, UNKNOWN, Dataset, Spec
from tests.catalogue import every_operator

TEN = Dataset.range(10)
ROWS = Dataset.from_tensor_slices({"x": np.zeros((10, 3), "float32"), "y": ["a"] * 10})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset([1, 2]), "from_iterable"),
        (lambda: Dataset.from_iterable(5), "cannot iterate"),
        (lambda: Dataset.from_iterable(list), "from_generator"),
        (lambda: Dataset.from_generator(x for x in []), "the function, not its result"),
        (lambda: Dataset.from_generator(list, args="ab"), r"args=\('ab',\)"),
        (lambda: Dataset.from_generator(list, output_signature=int), "must be a Spec"),
        (lambda: Dataset.from_generator(list, resume="again"), "resume"),
        (lambda: Dataset.from_queue([]), "asyncio.Queue"),
        (lambda: Dataset.zip(), "at least one"),
        (lambda: Dataset.merge([TEN, TEN]), "separate arguments"),
        (lambda: Dataset.sample_from_datasets([TEN], [1, 2]), "2 weights"),
        (lambda: Dataset.sample_from_datasets([TEN], [0]), "above 0"),
        (lambda: TEN.map(None), "map_func"),
        (lambda: TEN.map(abs, 0), "num_parallel_calls"),
        (lambda: TEN.map(abs, executor="fibre"), "executor"),
        (lambda: TEN.map(abs, timeout=0), "timeout"),
        (lambda: TEN.map(abs, retries=-1), "retries"),
        (lambda: TEN.map(abs, retry_on=int), "retry_on"),
        (lambda: TEN.map(abs, name=1), "name"),
        (lambda: TEN.parallel_interleave(list, 0), "cycle_length"),
        (lambda: TEN.parallel_interleave(list, 1, 0), "block_length"),
        (lambda: TEN.parallel_interleave(list, 1, buffer_output_elements=0), "buffer_output"),
        (lambda: TEN.parallel_interleave(list, 1, prefetch_input_elements=-2), "prefetch_input"),
        (lambda: TEN.batch(2.0), "batch_size"),
        (lambda: TEN.batch(True), "batch_size"),
        (lambda: TEN.batch(2, timeout=float("nan")), "timeout"),
        (lambda: TEN.padded_batch(2, ["a"]), "padded_shapes"),
        (lambda: TEN.bucket_by_sequence_length(len, [2, 1], [1] * 3), "increase"),
        (lambda: TEN.bucket_by_sequence_length(len, [1], [1]), "2 buckets"),
        (lambda: TEN.group_by_window(int, zip), "window_size"),
        (lambda: TEN.window(2, 0), "shift"),
        (lambda: TEN.take(-2), "count"),
        (lambda: TEN.shard(2, 2), "index"),
        (lambda: TEN.shuffle(0), "buffer_size"),
        (lambda: TEN.repeat().shuffle(INFINITE), "endless"),
        (lambda: TEN.split([80, 20]), "add up to 1"),
        (lambda: TEN.prefetch(max_bytes=0), "max_bytes"),
        (lambda: TEN.ignore_errors(True), "exception types"),
        (lambda: TEN.cache("s3://bucket/cache"), "local file"),
        (lambda: TEN.open(epoch=-1), "epoch"),
        (lambda: TEN.open(restore="run.ckpt"), "checkpoint="),
        (lambda: TEN.open(restore=b"", checkpoint="run.ckpt"), "either"),
        (lambda: TEN.open(state={"model": object()}), "state_dict"),
        (lambda: TEN.explain("dot"), "mermaid"),
    ],
)
def test_a_bad_argument_fails_at_once(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@every_operator()
@pytest.mark.filterwarnings("ignore:Shard . of . is empty")
async def test_a_known_cardinality_is_true(operator, virtual_clock):
    for count in (0, 1, 10):
        dataset = operator.apply(Dataset.range(count))
        assert dataset.cardinality() in (UNKNOWN, await dataset.drain())


@pytest.mark.parametrize(
    ("dataset", "cardinality"),
    [
        (Dataset.zip(TEN, Dataset.counter()), 10),
        (Dataset.zip(TEN, TEN.unique()), UNKNOWN),
        (Dataset.merge(TEN, TEN), 20),
        (TEN.unique().concatenate(Dataset.counter()), INFINITE),
        (TEN.batch(3, drop_remainder=True).unbatch(), 9),
    ],
)
def test_cardinality_of_combinations(dataset, cardinality):
    assert dataset.cardinality() == cardinality


@pytest.mark.parametrize(
    ("dataset", "spec"),
    [
        (ROWS.shuffle(3).prefetch(), {"x": Spec([3], "float32"), "y": Spec([], str)}),
        (ROWS.batch(4), {"x": Spec([None, 3], "float32"), "y": Spec([None], str)}),
        (ROWS.batch(4).rebatch(2, True), {"x": Spec([2, 3], "float32"), "y": Spec([2], str)}),
        (ROWS.batch(4).unbatch(), ROWS.element_spec),
        (
            ROWS.padded_batch(2, {"x": [5], "y": []}, drop_remainder=True),
            {"x": Spec([2, 5], "float32"), "y": Spec([2], str)},
        ),
        (TEN.map(str).enumerate(), (Spec([], "int64"), None)),
        (Dataset.zip(TEN, TEN.batch(2, True)), (Spec([], "int64"), Spec([2], "int64"))),
        (TEN.batch(2, True).concatenate(TEN.batch(3, True)), Spec([None], "int64")),
        (TEN.map(str).ensure_spec(Spec([], str)), Spec([], str)),
    ],
)
async def test_the_element_spec_follows_the_chain_and_is_true(dataset, spec):
    assert dataset.element_spec == spec
    assert await dataset.ensure_spec(spec).drain()
