import random

import numpy as np
import pytest

from pipeline import Dataset


async def batches(elements, *args, **options):
    return await Dataset.from_iterable(elements).batch_by_cost(*args, **options).collect()


@pytest.mark.parametrize("seed", range(10))
async def test_each_batch_is_as_large_as_the_budget_allows(seed):
    rng = random.Random(seed)
    texts = ["x" * rng.choice([0, 1, 2, 5, 10, 11, 30]) for _ in range(300)]

    groups = await batches(texts, 10, collate=list)

    assert [text for group in groups for text in group] == texts
    for group, following in zip(groups, [*groups[1:], ["x" * 11]], strict=True):
        cost = len("".join(group))
        assert cost <= 10 or len(group) == 1
        assert cost == 10 or cost + len(following[0]) > 10


async def test_batches_are_padded_by_default():
    elements = [{"ids": [1], "label": 0}, {"ids": [2, 3], "label": 1}, {"ids": [4], "label": 2}]

    first, second = await batches(elements, 3, lambda element: len(element["ids"]))

    assert (first["ids"].tolist(), first["label"].tolist()) == ([[1, 0], [2, 3]], [0, 1])
    assert second["ids"].tolist() == [[4]]


async def test_functions_may_be_async_and_a_tuple_is_unpacked_for_cost():
    async def cost(name, seconds):
        return seconds

    async def names(clips):
        return "".join(name for name, _ in clips)

    clips = [("a", 0.5), ("b", 0.75), ("c", 0.5), ("d", 1)]

    assert await batches(clips, 1.5, cost, collate=names) == ["ab", "cd"]


async def test_small_integers_do_not_wrap_around():
    assert await batches([200] * 3, 450, np.uint8, collate=len) == [2, 1]


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, "3", None, [1]])
async def test_a_bad_cost_fails_its_element_alone(bad):
    dataset = Dataset.from_iterable([1, bad, 2]).batch_by_cost(5, lambda x: x, collate=list)

    async with dataset.open() as stream:
        with pytest.raises((TypeError, ValueError), match="cost must"):
            await anext(stream)
        assert [batch async for batch in stream] == [[1, 2]]


@pytest.mark.parametrize(("record", "key"), [({"ids": [1, 2]}, "'ids'"), (([1, 2], 0), "0")])
async def test_the_fields_of_a_record_are_not_taken_for_its_length(record, key):
    with pytest.raises(TypeError, match=rf"cost=lambda element: len\(element\[{key}\]\)"):
        await batches([record], 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "budget"), ((-1,), "budget"), (("8",), "budget"), ((8, 1), "cost")],
)
def test_bad_arguments_fail_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset.range(3).batch_by_cost(*arguments)
