import collections
import dataclasses

import numpy as np
import pytest
import scipy.sparse

from pipeline import Dataset, Spec

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object
    label: object


@pytest.mark.parametrize("args", [(0,), (5,), (2, 5), (5, 2), (9, -9, -4), (0, 10**30, 10**29)])
async def test_range_is_pythons(args):
    dataset = Dataset.range(*args)

    assert await dataset.collect() == list(range(*args))
    assert dataset.cardinality() == len(range(*args))


@pytest.mark.parametrize("step", [3, 0, -2])
async def test_counter_steps(step):
    assert await Dataset.counter(7, step).take(5000).collect() == [
        7 + i * step for i in range(5000)
    ]


async def test_slices_keep_the_structure():
    value = {
        "point": Point(np.array([1, 2]), [[3], [4, 5]]),
        "sample": Sample(["a", "b"], range(2)),
    }

    assert await Dataset.from_tensor_slices(value).collect() == [
        {"point": Point(1, [3]), "sample": Sample("a", 0)},
        {"point": Point(2, [4, 5]), "sample": Sample("b", 1)},
    ]


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (
            ([1, 2], {"y": [1]}),
            ValueError,
            r"element\[0\] has 2 rows, but element\[1\]\['y'\] has 1",
        ),
        ((1, 2), TypeError, "tuple is structure"),
        ("text", TypeError, "single str"),
        (np.float32(1), TypeError, "no first axis"),
        ({}, ValueError, "no leaves"),
    ],
)
def test_what_cannot_be_sliced_is_refused_at_once(value, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_tensor_slices(value)


async def test_sparse_rows_batch_into_one_sparse_array():
    matrix = scipy.sparse.random_array((7, 5), density=0.4, rng=0)

    for source in (matrix, scipy.sparse.csr_matrix(matrix)):
        batches = await Dataset.from_tensor_slices(source).batch(4).rebatch(5).collect()
        assert [type(batch) for batch in batches] == [scipy.sparse.csr_array] * 2
        assert np.array_equal(scipy.sparse.vstack(batches).toarray(), matrix.toarray())


@pytest.mark.parametrize(
    "container",
    [
        [1, 2],
        (1, 2),
        {1, 2},
        {1: 0, 2: 0},
        {0: 1, 1: 2}.values(),
        collections.deque([1, 2]),
        b"\1\2",
    ],
)
async def test_a_container_can_be_run_again(container):
    dataset = Dataset.from_iterable(container)

    assert await dataset.repeat(2).collect() == [1, 2, 1, 2]
    assert dataset.cardinality() == 2


async def test_a_second_run_over_an_iterator_is_an_error():
    async def numbers():
        yield 1

    for iterator in (iter([1]), (x for x in [1]), numbers()):
        dataset = Dataset.from_iterable(iterator)
        assert await dataset.collect() == [1]
        with pytest.raises(RuntimeError, match="from_generator"):
            await dataset.collect()


async def test_an_iterable_whose_iter_starts_afresh_is_started_once():
    class Restarting:
        def __iter__(self):
            self.numbers = iter(range(5000))
            return self

        def __next__(self):
            return next(self.numbers)

    assert [x async for x in Dataset.from_iterable(Restarting())] == list(range(5000))


async def test_a_generator_function_is_called_for_each_run():
    async def awaited(n):
        return range(n)

    for function in (range, awaited, lambda n: Dataset.range(n)):
        assert await Dataset.from_generator(function, args=(2,)).repeat(2).collect() == [0, 1, 0, 1]


async def test_an_output_signature_converts_and_checks():
    signature = (Spec([None], "float32"), Spec((), "int8"), Spec((), str))

    def run(*items):
        return Dataset.from_generator(lambda: items, output_signature=signature).collect()

    [(vector, number, text)] = await run(([1, 2.5], 3, "a"))
    assert (vector.dtype, vector.tolist(), number.dtype, text) == ("float32", [1, 2.5], "int8", "a")
    with pytest.raises(TypeError, match=r"element\[1\] has dtype float64"):
        await run(([], 0.5, "a"))
    with pytest.raises(OverflowError, match="int8"):
        await run(([], 300, "a"))
    with pytest.raises(ValueError, match=r"shape \(1, 1\)"):
        await run(([[1]], 0, "a"))


@pytest.mark.parametrize(
    ("element", "spec"),
    [
        (np.zeros(2, "float64"), Spec([2], "float32")),
        ([1, 2, 3], Spec([2], "int64")),
        (b"a", Spec((), str)),
        ("a", Spec((), "int64")),
        ((1, 2), Spec([2], "int64")),
        ({"a": 1}, {"b": Spec((), "int64")}),
    ],
)
async def test_ensure_spec_fails_a_mismatch(element, spec):
    with pytest.raises((TypeError, ValueError), match="but the spec"):
        await Dataset.from_tensors(element).ensure_spec(spec).collect()


async def test_a_live_generator_that_a_run_has_closed_is_not_taken_for_empty():
    dataset = Dataset.from_iterable((x for x in range(9)), resume="live")
    await dataset.take(1).drain()

    with pytest.raises(RuntimeError, match="used up"):
        await dataset.drain()


async def test_the_keywords_of_tf_data_work_beside_ours(tmp_path):
    (path := tmp_path / "a.txt").touch()

    for keyword in ("value", "tensors"):
        assert await Dataset.from_tensors(**{keyword: None}).collect() == [None]
        assert await Dataset.from_tensor_slices(**{keyword: [1, 2]}).collect() == [1, 2]
    for keyword in ("pattern", "file_pattern"):
        assert await Dataset.list_files(**{keyword: tmp_path / "*.txt"}).collect() == [str(path)]


async def test_zip_takes_a_structure_as_datasets():
    a, b = Dataset.range(2), Dataset.counter(5)

    assert await Dataset.zip(datasets=(a, b)).collect() == [(0, 5), (1, 6)]
    assert await Dataset.zip(datasets={"a": a, "b": (b,)}).take(1).collect() == [
        {"a": 0, "b": (5,)}
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset.from_tensors(1, tensors=1), "tensors"),
        (lambda: Dataset.from_tensor_slices([1], tensors=[1]), "tensors"),
        (lambda: Dataset.list_files("*", file_pattern="*"), "file_pattern"),
        (lambda: Dataset.zip(Dataset.range(1), datasets=(Dataset.range(1),)), "not both"),
        (Dataset.from_tensors, "value"),
        (Dataset.from_tensor_slices, "value"),
        (Dataset.list_files, "pattern"),
    ],
)
def test_exactly_one_spelling_of_an_argument_is_needed(build, message):
    with pytest.raises(TypeError, match=message):
        build()
