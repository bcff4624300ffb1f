"""What cannot travel, or goes wrong on a worker, is an error in its place."""

import asyncio
import json
import threading

import pytest

from pipeline import Dataset, LookupTable, Variable
from tests.scale.operators import Refused, check
from tests.scale.witness import outcomes_of


class Unloadable:
    """It can be pickled, but not unpickled."""

    def __reduce__(self):
        return int, ("no number",)


async def test_an_error_keeps_its_type_its_fields_and_its_traceback(executor):
    class Local(Exception):
        pass

    def fail(x):
        if x == 0:
            check(3)
        elif x == 1:
            json.loads("{")
        elif x == 2:
            open("/no/such/file")  # noqa: SIM115
        elif x == 3:
            next(iter(()))
        elif x == 4:
            raise asyncio.CancelledError
        error = Local("mine", threading.Lock())
        error.itself = error
        raise error from KeyError("cause")

    errors = await outcomes_of(Dataset.range(6).map(fail, executor=executor, name="risky"))
    refused, decoding, missing, stopped, cancelled, local = errors

    assert (type(refused), str(refused), refused.element) == (Refused, "3 is bad", 3)
    assert (type(decoding), decoding.pos) == (json.JSONDecodeError, 1)
    assert (type(missing), missing.filename) == (FileNotFoundError, "/no/such/file")
    assert (type(stopped), type(stopped.__cause__)) == (RuntimeError, StopIteration)
    assert type(cancelled) is RuntimeError
    assert (type(local), local.args[0], type(local.__cause__)) == (Local, "mine", KeyError)
    stage, traceback = refused.__notes__
    assert f"risky (map), declared at {__file__}" in stage
    assert 'raise Refused(x, "bad")' in traceback


@pytest.mark.parametrize("operator", ["map", "parallel_interleave"])
async def test_an_element_that_cannot_travel_fails_alone(operator, executor):
    def spoil(x, at):
        return {at: threading.Lock(), at + 20: Unloadable()}.get(x, x)

    inputs = Dataset.range(300).map(lambda x: spoil(x, 200))
    dataset = inputs.map(lambda x: spoil(x, 250), executor=executor)
    if operator == "parallel_interleave":
        dataset = (
            inputs.skip(199)
            .filter(lambda x: x == 199 or type(x) is not int)
            .parallel_interleave(
                lambda _: [spoil(x, 250) for x in range(300)], 1, executor=executor
            )
        )

    events = await outcomes_of(dataset)

    failed = {i: type(event) for i, event in enumerate(events) if event != i}
    there = (200, 220) if operator == "map" else (300, 301)
    assert failed == {there[0]: TypeError, there[1]: ValueError, 250: TypeError, 270: ValueError}


async def test_ignore_errors_is_told_the_element(executor):
    failed = []
    dataset = Dataset.range(3, 6).random_map(lambda x, _: check(x), executor=executor)
    dataset = dataset.flat_map(lambda x: Dataset.range(12, 14).map(check), executor=executor)

    assert await dataset.ignore_errors(on_error=lambda _, x: failed.append(x)).collect() == [12]
    assert failed == [3, 4, 13]


async def test_retries_and_timeouts_apply_on_the_worker(executor, log):
    async def flaky(x):
        log.add(x)
        if x or len(log.lines()) == 1:
            await asyncio.sleep(1000)
        return x

    dataset = Dataset.range(2).map(flaky, executor=executor, timeout=0.05, retries=1)
    value, error = await outcomes_of(dataset)

    assert (value, type(error), log.lines()) == (0, TimeoutError, ["0", "0", "1", "1"])


async def test_a_sync_call_that_timed_out_fails_at_once_and_keeps_its_lane(executor, log):
    def call(x):
        if x == 0:
            log.block_until_written()
        return x

    async with Dataset.range(2).map(call, executor=executor, timeout=0.2).open() as stream:
        with pytest.raises(TimeoutError):
            await anext(stream)
        log.add()
        assert await anext(stream) == 1


async def test_a_call_that_cancels_its_own_task_is_an_error_not_a_hang(executor):
    async def call(_):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    with pytest.raises(RuntimeError, match="cancelled from outside"):
        await Dataset.range(3).map(call, executor=executor).drain()


async def test_a_writable_local_actor_is_refused_and_a_frozen_one_is_copied(executor):
    counts = Variable(0)
    codes = LookupTable.from_arrays([1], [7], -1, frozen=True)

    with pytest.raises(TypeError, match=r"pipeline\.distributed\.host"):
        await Dataset.range(3).map(counts.assign_add, executor=executor).ignore_errors().drain()
    assert await Dataset.range(3).map(codes.find, executor=executor).collect() == [-1, 7, -1]


async def test_a_function_that_cannot_be_loaded_ends_the_run(executor):
    unloadable = Unloadable()

    for key in (None, abs):
        dataset = Dataset.counter().map(lambda _: unloadable, executor=executor, key=key)
        with pytest.raises(ValueError, match="no number"):
            await dataset.ignore_errors().drain()


def test_only_some_operators_take_a_remote_executor():
    with pytest.raises(ValueError, match="executor must be"):
        Dataset.from_iterable([1], executor="process")
    with pytest.raises(ValueError, match="RayExecutor"):
        Dataset.range(1).map(abs, executor="ray")
