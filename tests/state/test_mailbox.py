import asyncio
import copy
import inspect
import pickle
import pickletools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pipeline import LookupTable, Variable, Vocabulary

LARGE = 400_000


def run_script(script):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", inspect.cleandoc(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_tasks_threads_and_loops_lose_no_update():
    counts, totals, vocab = Variable(np.zeros(3, int)), LookupTable(int, int, 0), Vocabulary()
    many = np.zeros(60_000, int)

    async def task():
        for step in range(50):
            await counts.scatter_add([1, 2, 2], 1)
            await totals.accumulate([step % 5, 9], [1, 1])
        await counts.scatter_add(many, 1)
        return (await vocab.add([str(n) for n in range(100)])).tolist()

    async def loop():
        return await asyncio.gather(*(task() for _ in range(10)))

    def thread():
        for step in range(500):
            counts.sync.scatter_add([1, 2, 2], 1)
            totals.sync.accumulate([step % 5, 9], [1, 1])
            _, once, twice = counts.sync.read()
            assert twice == 2 * once

    with ThreadPoolExecutor(4) as pool:
        loops = [pool.submit(asyncio.run, loop()) for _ in range(2)]
        threads = [pool.submit(thread) for _ in range(2)]
        thread()
        assert [each.result() for each in threads] == [None, None]
        assert [each.result() for each in loops] == [[list(range(100))] * 10] * 2

    assert counts.sync.read().tolist() == [20 * len(many), 2500, 5000]
    assert totals.sync.find([0, 4, 9]).tolist() == [500, 500, 2500]


async def test_messages_apply_in_order_of_arrival_whatever_their_size():
    variable = Variable([0])
    sizes = np.random.default_rng(0).choice([1, 1, 1, 1, 5000, 100_000], 300)
    reads = []
    async with asyncio.TaskGroup() as group:
        for step, size in enumerate(sizes):
            group.create_task(variable.scatter_update(np.zeros(size, int), step))
            if step % 3 == 0:
                await asyncio.sleep(0)
            reads.append(group.create_task(variable.gather(0)))

    assert [read.result() for read in reads] == list(range(300))


async def test_finding_one_key_overtakes_no_message():
    table = LookupTable(int, int, 0)
    keys = np.zeros(LARGE, int)
    calls = [call for _ in range(3) for call in (table.accumulate(keys, 1), table.find(0))]

    assert (await asyncio.gather(*calls))[1::2] == [LARGE, 2 * LARGE, 3 * LARGE]


async def test_one_key_is_found_alike_whether_or_not_it_has_to_wait():
    keys = [-(2**63), -1, 0, 2**63 - 1, 5]
    table = LookupTable.from_arrays(keys[:4], [[1], [2], [3], [4]], [0])
    with pytest.raises(OverflowError):
        await table.find(2**64 - 1)

    for _ in range(2):
        at_once = [await table.find(key) for key in keys]
        blocking = await asyncio.to_thread(list, map(table.sync.find, keys))
        _, *queued = await asyncio.gather(table.remove(np.full(LARGE, 9)), *map(table.find, keys))
        for found in at_once, blocking, queued:
            assert np.ravel(found).tolist() == [1, 2, 3, 4, 0]
            for value in found:
                value += 10  # Each is a copy.

    stats = table.stats()
    assert (stats.messages, stats.hits, stats.misses) == (33, 24, 6)


async def test_a_queued_message_has_its_own_arguments():
    table = LookupTable(int, int, [0])
    keys, values, nested = np.arange(LARGE), np.ones((LARGE, 1), int), [[2]]
    calls = asyncio.gather(table.insert(keys, values), table.insert([-1], nested))
    await asyncio.sleep(0)

    keys[:], values[:], nested[0][0] = 0, 0, 0
    await calls

    assert (await table.find(range(-1, LARGE))).sum() == LARGE + 2


async def test_a_cancelled_message_is_applied_whole_or_not_at_all():
    variable = Variable(np.zeros(LARGE, int))
    for delay in (0, 0.0005, 0.002):
        tasks = [asyncio.create_task(variable.scatter_add(np.arange(LARGE), 1)) for _ in range(4)]
        await asyncio.sleep(delay)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

        assert len(np.unique(await variable.read())) == 1
    assert variable.stats().backlog == 0


async def test_a_message_that_is_cancelled_while_it_waits_is_withdrawn():
    table = LookupTable(int, int, 0)
    ahead = asyncio.create_task(table.accumulate(range(3 * LARGE), 1))
    behind = asyncio.create_task(table.insert(-1, 1))
    await asyncio.sleep(0)
    assert table.stats().backlog in (1, 2)  # The first may have been taken up.

    behind.cancel()
    await ahead

    assert not await table.contains(-1)


async def test_an_error_in_the_worker_reaches_its_sender_alone():
    variable = Variable([0])
    bad, good = np.ones(LARGE, int), np.zeros(LARGE, int)

    calls = variable.scatter_add(bad, 1), variable.scatter_add(good, 1)
    error, _ = await asyncio.gather(*calls, return_exceptions=True)

    assert type(error) is IndexError
    assert await variable.gather(0) == LARGE


@pytest.mark.parametrize(("messages", "size"), [(20_000, 1), (1, 2 * LARGE)])
async def test_the_loop_keeps_turning(messages, size):
    table, keys = LookupTable(int, int, 0), np.arange(size)

    async def work():
        for _ in range(messages):
            await table.accumulate(keys, 1) if size > 1 else await table.find(0)

    task, turns = asyncio.create_task(work()), 0
    while not task.done():
        await asyncio.sleep(0)
        turns += 1

    assert turns > 20


async def test_workers_are_daemons_that_go_away():
    before = set(threading.enumerate())
    await Variable([0]).scatter_add(np.zeros(LARGE, int), 1)

    workers = set(threading.enumerate()) - before
    for worker in workers:
        assert worker.daemon
        worker.join(5)
    assert not any(worker.is_alive() for worker in workers)


def test_an_actor_outlives_a_loop_that_closed_with_a_message_in_flight():
    variable = Variable([0])

    async def send_and_leave():
        task = asyncio.create_task(variable.scatter_add(np.zeros(5 * LARGE, int), 1))
        await asyncio.sleep(0.001)
        return task

    asyncio.run(send_and_leave())

    assert asyncio.run(variable.gather(0)) in (0, 5 * LARGE)


@pytest.mark.parametrize("actor", [LookupTable(int, int, 0), Variable([0]), Vocabulary()])
def test_sync_has_every_method_with_its_signature(actor):
    methods = {
        name: method
        for name, method in inspect.getmembers(actor, inspect.iscoroutinefunction)
        if not name.startswith("_")
    }

    assert {"stats", *methods} == {name for name in dir(actor.sync) if not name.startswith("_")}
    for name, method in methods.items():
        assert inspect.signature(getattr(actor.sync, name)) == inspect.signature(method)
        assert not inspect.iscoroutinefunction(getattr(actor.sync, name))


@pytest.mark.parametrize("actor", [LookupTable(int, int, 0), Variable([0]), Vocabulary()])
def test_a_writable_actor_is_never_copied(actor):
    for attempt in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match=r"pipeline\.distributed\.host"):
            attempt(actor)
    with pytest.raises(TypeError, match=r"pipeline\.distributed\.host"):
        pickle.dumps(actor.sync)


def test_a_read_only_actor_is_pickled():
    table = LookupTable.from_arrays(["a"], [[1.5, 2]], [0, 0], frozen=True)
    vocab = Vocabulary(["a"], num_oov_buckets=9)

    twin, find = pickle.loads(pickle.dumps((table, vocab.sync.find)))

    assert twin.sync.find(["a", "b"]).tolist() == [[1.5, 2], [0, 0]]
    assert find(["a", "b"]).tolist() == vocab.sync.find(["a", "b"]).tolist()
    with pytest.raises(TypeError, match="frozen"):
        twin.sync.clear()


def test_pickles_name_only_the_public_module():
    table = LookupTable.from_arrays(["a"], [1], 0, frozen=True)
    vocab = Vocabulary(["a"], num_oov_buckets=9)

    for value in (table, table.sync, vocab, vocab.sync.find, LookupTable, Variable, Vocabulary):
        words = [arg for _, arg, _ in pickletools.genops(pickle.dumps(value)) if type(arg) is str]

        assert "pipeline" in words
        assert not [word for word in words if word.startswith("ops.")]
    assert pickle.loads(pickle.dumps(Variable)) is Variable


def test_pickles_that_name_the_internal_modules_still_load():
    table, vocab = pickle.loads((Path(__file__).parent / "kept" / "actors.pickle").read_bytes())

    assert table.sync.find(["a", "b"]).tolist() == [7, -1]
    assert vocab.find(["b", "unknown"]).tolist() == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_keyboard_interrupt_tears_no_message_and_locks_no_actor():
    output = run_script("""
        import random, signal, warnings, numpy as np
        from pipeline import LookupTable

        table = LookupTable(int, int, 0)
        warnings.filterwarnings('ignore', 'coroutine .* was never awaited')
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        start = 0
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                while True:
                    start += 50
                    table.sync.accumulate(np.arange(start, start + 50), 1)
                    table.sync.find(np.arange(500))
            except KeyboardInterrupt:
                pass
        keys, values = table.sync.export()
        print(len(keys) > 0, len(keys) % 50, set(table.sync.find(keys).tolist()))
    """)

    assert output == "True 0 {1}"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_gets_whole_and_working_actors():
    output = run_script("""
        import asyncio, os, threading, numpy as np
        from pipeline import Variable

        variable = Variable(np.zeros(300_000, int))
        everywhere = np.arange(300_000)

        async def write():
            while True:
                await variable.scatter_add(everywhere, 1)

        threading.Thread(target=asyncio.run, args=[write()], daemon=True).start()
        codes = set()
        for _ in range(5):
            variable.sync.gather(0)
            if not (child := os.fork()):
                variable.sync.scatter_add(everywhere, 1)
                os._exit(len(np.unique(variable.sync.read())) - 1)
            codes.add(os.waitpid(child, 0)[1])
        print(codes)
    """)

    assert output == "{0}"


def test_an_actor_works_while_the_interpreter_exits():
    output = run_script("""
        import atexit
        from pipeline import Vocabulary

        vocab = Vocabulary()
        atexit.register(lambda: print(vocab.sync.add(["a", "b"])))
    """)

    assert output == "[0 1]"


async def test_small_writes_to_a_large_full_table_need_no_thread():
    keys = np.arange(100_000)
    table = LookupTable.from_arrays(keys, keys, 0)
    before = set(threading.enumerate())
    await table.insert(keys[:100], keys[:100])
    for worker in set(threading.enumerate()) - before:
        worker.join()

    await table.insert(keys[:100], -keys[:100])
    await table.insert(5, 6)
    await table.remove(7)

    assert set(threading.enumerate()) <= before
    assert (await table.find([4, 5, 7])).tolist() == [-4, 6, 0]
