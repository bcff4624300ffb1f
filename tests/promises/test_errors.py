"""The consumer gets every earlier element, then the original exception, and can read on."""

import asyncio
import inspect

import numpy as np
import pytest

from pipeline import Dataset
from tests import catalogue
from tests import reference as ref
from tests.catalogue import events_of, every_caller, every_operator, expected, faulty, same
from tests.promises.laws import LAWS, every_operator_without_a_reference, shifted
from tests.reference import BadElement, Failed


def raising(error, asynchronous):
    def function(x):
        if x == 20:
            raise error
        return x

    async def awaited(x):
        await asyncio.sleep(0)
        return function(x)

    return awaited if asynchronous else function


@every_operator()
@pytest.mark.parametrize("read_ahead", [True, False])
async def test_errors_keep_their_places(operator, read_ahead, virtual_clock):
    dataset = operator.apply(Dataset.range(40).map(faulty))

    events = await events_of(dataset, read_ahead=read_ahead)

    assert same(operator, events, await expected(operator, 40, faulty))


@every_operator_without_a_reference
async def test_errors_keep_their_places_without_a_reference(operator, virtual_clock):
    inputs = list(ref.map_(map(shifted, range(80)), faulty))

    outputs = await events_of(operator.apply(Dataset.range(80).map(shifted).map(faulty)))

    LAWS[operator.name].check(inputs, outputs)


async def test_rows_that_fail_are_not_batched_by_index():
    rows = Dataset.from_tensor_slices(np.arange(40)).map(faulty).skip(1)

    events = await events_of(rows.batch(3).map(np.ndarray.tolist))

    assert events == list(ref.groups(ref.map_(range(1, 40), faulty), 3))


async def test_each_input_of_a_zip_reports_its_own_error():
    pairs = Dataset.zip(Dataset.range(2, 6).map(faulty), Dataset.range(12, 16).map(faulty))

    assert await events_of(pairs) == [(2, 12), *map(Failed, ["3", "13", "4", "14"]), (5, 15)]


@pytest.mark.parametrize("count", [4, 20], ids=["last", "midway"])
async def test_an_error_in_a_branch_reaches_the_consumer(count, virtual_clock):
    events = await events_of(Dataset.range(count).tap(lambda branch: branch.map(faulty)))

    failures = [Failed(str(x)) for x in (3, 4, 13, 14) if x < count]
    assert [event for event in events if ref.failed(event)] == failures
    assert [event for event in events if not ref.failed(event)] == list(range(count))


@every_caller
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_the_original_exception_names_its_stage_and_line(caller, asynchronous):
    error, seen = KeyError("mine"), []

    async with caller(Dataset.range(30), raising(error, asynchronous)).open() as stream:
        with pytest.raises(KeyError) as caught:  # noqa: PT012
            async for x in stream:
                seen.append(x)
        rest = [x async for x in stream]

    assert caught.value is error
    assert error.__context__ is None
    assert len(seen) >= 19  # A window by time is still open.
    assert seen + rest == [x for x in range(30) if x != 20]
    lines, first = inspect.getsourcelines(caller)
    [note] = error.__notes__
    assert any(note.endswith(f"{catalogue.__file__}:{first + i}") for i in range(len(lines)))


@every_caller
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
async def test_a_function_cannot_end_the_stream_or_cancel_the_consumer(caller, asynchronous, kind):
    with pytest.raises(RuntimeError) as caught:
        await caller(Dataset.range(30), raising(kind(), asynchronous)).collect()

    assert isinstance(caught.value.__cause__, kind)


@pytest.mark.parametrize("executor", ["auto", "inline", "thread"])
async def test_system_exit_reaches_the_consumer(executor):
    dataset = Dataset.range(30).map(raising(SystemExit(3), False), executor=executor)

    with pytest.raises(SystemExit):
        await dataset.prefetch().ignore_errors().collect()


@pytest.mark.parametrize("kind", ["async", "auto", "inline"])
async def test_a_failed_generator_raises_once_and_ends(kind):
    def numbers():
        yield from (1, 2)
        raise BadElement("gone")

    async def awaited():
        for x in numbers():
            yield x

    source = Dataset.from_generator(awaited)
    if kind != "async":
        source = Dataset.from_generator(numbers, executor=kind)

    assert await events_of(source.batch(3, collate=list)) == [Failed("gone"), [1, 2]]


async def test_none_and_exceptions_are_elements():
    elements = [None, ValueError(), 0, None]
    dataset = Dataset.from_iterable(iter(elements)).map(lambda x: x, 2).prefetch()

    assert await dataset.flat_map(lambda x: [x]).map(lambda x: x).collect() == elements


async def test_a_stage_can_be_named():
    with pytest.raises(ZeroDivisionError) as caught:
        await Dataset.range(1).map(lambda x: 1 / x, name="invert").collect()

    assert "invert (map)" in caught.value.__notes__[0]


async def test_a_function_that_needs_the_loop_is_told_how_to_get_it():
    def needs_the_loop(_):
        return asyncio.get_running_loop()

    with pytest.raises(RuntimeError) as caught:
        await Dataset.range(1).map(needs_the_loop).collect()

    assert 'executor="inline"' in caught.value.__notes__[1]
    assert await Dataset.range(1).map(needs_the_loop, executor="inline").drain() == 1


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_an_error_in_clean_up_is_not_swallowed(asynchronous):
    def numbers():
        try:
            yield from range(10**6)
        finally:
            raise BadElement("in finally")

    async def awaited():
        try:
            while True:
                yield 0
        finally:
            raise BadElement("in finally")

    dataset = Dataset.from_generator(awaited if asynchronous else numbers)

    with pytest.raises(BadElement):
        await dataset.take(2).collect()
    with pytest.raises(ZeroDivisionError) as caught:
        await dataset.map(lambda x: 1 / x).collect()
    assert "in finally" in caught.value.__notes__[-1]


async def test_a_task_cancelled_from_outside_is_an_error_not_a_hang():
    async def cancel_own_task(x):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    with pytest.raises(RuntimeError, match="cancelled from outside"):
        await Dataset.range(3).map(cancel_own_task).collect()


async def test_a_source_passed_as_the_function_is_declared_where_it_was_passed(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        await Dataset.from_tensors(tmp_path / "missing").flat_map(Dataset.from_text).collect()

    assert f"from_text, declared at {__file__}:" in caught.value.__notes__[-1]
