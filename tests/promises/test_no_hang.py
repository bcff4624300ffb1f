"""What could stop a pipeline for ever ends in the right result, or in a clear error."""

import asyncio
import subprocess
import sys
import textwrap

import anyio
import pytest

from pipeline import CheckpointError, Dataset, Variable
from tests.catalogue import every_operator

pytestmark = pytest.mark.usefixtures("virtual_clock")


async def with_deadline():
    async with asyncio.timeout(5):
        for page in range(10_000):
            yield page


async def with_anyio_deadline():
    with anyio.fail_after(5):
        for page in range(10_000):
            yield page


READERS = {
    "from_generator": Dataset.from_generator,
    "interleave": lambda pages: Dataset.range(1).parallel_interleave(lambda _: pages(), 1),
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


async def read_slowly(dataset, seen):
    async with dataset.open() as stream:
        seen.append(await anext(stream))
        await asyncio.sleep(10)
        async for x in stream:
            seen.append(x)


@every_reader
@pytest.mark.parametrize("pages", [with_deadline, with_anyio_deadline])
async def test_a_deadline_that_passes_at_a_yield_is_the_generators_error(read, pages):
    seen = []

    with pytest.raises(TimeoutError):
        await read_slowly(read(pages), seen)

    assert seen == list(range(len(seen)))


@every_reader
async def test_a_generator_may_go_on_after_its_deadline(read):
    async def pages():
        try:
            async with asyncio.timeout(5):
                for page in range(10_000):
                    yield page
        except TimeoutError:
            yield "late"
        yield "last"

    await read_slowly(read(pages), seen := [])

    assert seen == [*range(len(seen) - 2), "late", "last"]


@every_reader
async def test_a_task_group_that_fails_at_a_yield_is_the_generators_error(read):
    async def fail():
        await asyncio.sleep(5)
        raise OSError("lost")

    async def pages():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            for page in range(10_000):
                yield page

    with pytest.raises(ExceptionGroup) as caught:
        await read_slowly(read(pages), [])

    assert caught.group_contains(OSError, match="lost")


async def test_a_function_that_waits_for_a_checkpoint_in_another_task_is_refused():
    async def call(_):
        return await asyncio.create_task(stream.snapshot())

    async with Dataset.range(1).map(call).open(state={"total": Variable(0)}) as stream:
        with pytest.raises(CheckpointError, match="in the loop that reads"):
            await anext(stream)


async def test_a_function_may_start_a_checkpoint_that_it_does_not_wait_for():
    tasks = []

    async def call(x):
        tasks.append(asyncio.create_task(stream.snapshot()))
        return await asyncio.sleep(1, x)

    async with Dataset.range(1).map(call).open(state={"total": Variable(0)}) as stream:
        assert await anext(stream) == 0
        assert await tasks[0]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
@every_operator(lambda operator: operator.ordered)
async def test_an_eager_task_factory_changes_nothing(operator):
    expected = await operator.apply(Dataset.range(20)).collect()
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)

    async with operator.apply(Dataset.range(20)).open() as stream:
        assert [x async for x in stream if await stream.snapshot()] == expected


def run(program):
    program = "import asyncio, threading\nfrom pipeline import *\n" + textwrap.dedent(program)
    return subprocess.run([sys.executable, "-c", program], timeout=60, capture_output=True)


def test_a_sync_function_that_waits_for_a_checkpoint_is_refused():
    child = run("""
        numbers = Dataset.range(1).map(lambda _: stream.snapshot())
        with numbers.open_sync(state={"total": Variable(0)}, close_timeout=0.1) as stream:
            next(stream)
    """)

    assert b"CheckpointError: a function of the pipeline has asked" in child.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on the address space")
@pytest.mark.parametrize("inner", ["rows", "lambda x: Dataset.range(9).map(nap)"])
def test_a_process_that_is_out_of_threads_gets_an_error_and_keeps_none(inner):
    child = run(f"""
        import resource, time
        def nap(x):
            time.sleep(0.02)
        def rows(x):
            yield from map(nap, range(9))
        threading.stack_size(2**28)
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + 5 * 2**28
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        try:
            asyncio.run(Dataset.range(99).parallel_interleave({inner}, 30).ignore_errors().drain())
        except RuntimeError as error:
            print(error.__notes__[0], threading.active_count())
    """)

    assert b"Lower cycle_length" in child.stdout
    assert child.stdout.endswith(b" 1\n")
