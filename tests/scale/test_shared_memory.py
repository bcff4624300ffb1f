"""Large arrays travel in shared memory, which is reused only once nothing refers to it."""

import asyncio
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline import Dataset
from tests.processes import output_of, started
from tests.scale.witness import eventually, is_running, segment_at

linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere arrays go through a socket")

SIZE = 2**15
"""As many 8-byte numbers make an array that counts as large."""


def filled(workers, count):
    return Dataset.range(count).map(lambda x: np.full(SIZE + x % 7, x), 2, executor=workers)


def layouts():
    table = np.arange(4 * SIZE).reshape(8, 16, -1)
    frozen = table.copy()
    frozen.flags.writeable = False
    return [
        *(table, table.T, table.transpose(1, 2, 0), table[::-1, ::2], table[0, 0], frozen),
        *(table.astype(kind) for kind in (">f4", "M8[s]", "U6", "i4,f8", bool, object)),
        np.broadcast_to(table[0], table.shape),
        np.ma.masked_less(table, 5),
    ]


def test_an_array_of_any_layout_comes_back_as_it_went(workers):
    echoes = list(Dataset.from_iterable(layouts()).map(lambda x: x, executor=workers))

    for array, echo in zip(layouts(), echoes, strict=True):
        assert (type(echo), echo.dtype, echo.shape) == (type(array), array.dtype, array.shape)
        assert echo.tolist() == array.tolist()
        assert echo.flags.writeable == array.flags.writeable


@linux
def test_segments_are_reused_in_both_directions(workers):
    def call(array):
        return segment_at(array.ctypes.data), array + 1

    inputs = Dataset.range(30).map(lambda x: np.full(SIZE, x))
    there, back = set(), set()
    with inputs.map(call, executor=workers).open_sync(read_ahead=False) as stream:
        for x, (segment, array) in enumerate(stream):
            assert (array == x + 1).all()
            there.add(segment)
            back.add(segment_at(array.ctypes.data))

    assert None not in there | back
    assert max(len(there), len(back)) < 15


def test_nothing_that_the_consumer_holds_is_overwritten(workers):
    holds = [
        lambda array: array,
        lambda array: array[::-2][5:],
        lambda array: memoryview(array)[10:],
        lambda array: np.frombuffer(array.data, array.dtype),
    ]
    rng, held = random.Random(0), []
    for _ in range(3):
        for x, array in enumerate(filled(workers, 200)):
            held.append((x, rng.choice(holds)(array)))
            if rng.random() < 0.9:
                del held[rng.randrange(len(held))]

    assert len(held) > 30
    assert all((np.asarray(part) == x).all() for x, part in held)


def test_nothing_that_a_worker_holds_is_overwritten(workers):
    held = []

    def call(array):
        held.extend([array] * int(array[0] % 10 == 0))
        return [int(each.mean()) for each in held]

    *_, last = Dataset.range(200).map(lambda x: np.full(SIZE, x)).map(call, executor=workers)

    assert last == list(range(0, 200, 10))


def test_a_call_that_changes_its_input_changes_only_its_own_copy(workers):
    table = np.zeros((50, SIZE))
    bumped = Dataset.from_iterable(list(table)).map(
        lambda row: np.add(row, 1, out=row).mean(), executor=workers
    )

    assert list(bumped) == list(bumped) == [1] * 50
    assert not table.any()


def test_arrays_outlive_their_workers_and_hold_no_open_files():
    script = """
        import resource
        import numpy as np
        from pipeline import Dataset

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        arrays = list(Dataset.range(300).map(lambda x: np.full(2**14, x), executor="process"))
        print([set(array.tolist()) for array in arrays] == [{x} for x in range(300)])
    """

    assert output_of(script) == ["True"]


@linux
def test_an_array_that_a_forked_child_holds_is_not_overwritten():
    script = """
        import os
        import numpy as np
        from pipeline import Dataset
        from pipeline.distributed import ProcessExecutor

        with ProcessExecutor(1) as workers:
            arrays = Dataset.range(100).map(lambda x: np.full(2**14, x), executor=workers)
            [held] = arrays.take(1)
            reading, writing = os.pipe()
            if not os.fork():
                os.read(reading, 1)
                print(held.max())
                os._exit(0)
            del held
            later = list(arrays.skip(1))
            os.write(writing, b"x")
            os.wait()
    """

    assert output_of(script) == ["0"]


@linux
def test_sigkill_leaves_no_process_and_no_file(tmp_path):
    script = """
        import os, sys
        import numpy as np
        from pipeline import Dataset
        from pipeline.distributed import ProcessExecutor

        with ProcessExecutor(2) as workers:
            for array in Dataset.counter().map(lambda x: np.full(2**17, x), 2, executor=workers):
                if array[0] == 50:
                    print("running")
    """
    with started(script, TMPDIR=str(tmp_path)) as parent:
        assert parent.stdout.readline() == "running\n"
        family = processes_with(f"TMPDIR={tmp_path}")
        maps = [Path(f"/proc/{pid}/maps").read_text().splitlines() for pid in family]
        shared = {line.split()[5] for lines in maps for line in lines if " rw-s " in line}
        parent.kill()
        asyncio.run(eventually(lambda: not any(map(is_running, family))))

    assert len(family) >= 3
    assert shared == {"/memfd:aiodataset"}  # The kernel frees that with its last process.
    assert not list(tmp_path.iterdir())


def processes_with(variable):
    def has(pid):
        try:
            return variable.encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False

    return list(filter(has, filter(str.isdecimal, os.listdir("/proc"))))


def test_a_slice_of_a_table_sends_only_its_own_rows(workers):
    pa = pytest.importorskip("pyarrow")

    def rows(start):
        numbers = pa.array(range(SIZE))
        return pa.table({"n": numbers, "text": numbers.cast("string")}).slice(start, 2)

    [table] = Dataset.range(7, 8).map(rows, executor=workers)

    assert table.to_pydict() == {"n": [7, 8], "text": ["7", "8"]}
    assert table.get_total_buffer_size() < 1000


@linux
def test_tensors_keep_their_kind_and_bring_only_their_own_elements(workers):
    torch = pytest.importorskip("torch")
    table = torch.arange(32.0 * SIZE).reshape(32, SIZE)
    halves, noted = table.bfloat16(), table[3, :4]
    noted.origin = "camera"
    views = [
        *(table[1], halves[2], table[:2].T, table[:, 0], table[4, 4], table[:0], noted),
        *(table.cdouble()[1].conj(), (table > 9)[0], torch.nn.Parameter(table[5])),
    ]

    def call(view):
        return view, view.untyped_storage().nbytes(), torch.get_num_threads()

    echoes = list(Dataset.from_iterable(views).map(call, executor=workers))

    for view, (echo, stored_there, threads) in zip(views, echoes, strict=True):
        assert (type(echo), echo.dtype, vars(echo)) == (type(view), view.dtype, vars(view))
        assert echo.requires_grad == view.requires_grad
        assert torch.equal(echo, view)
        assert stored_there == echo.untyped_storage().nbytes() == view.nbytes
        assert threads <= max(1, os.cpu_count() // 2)
    assert None not in [segment_at(echo.data_ptr()) for echo, _, _ in echoes[:3]]
    assert len(list(filled(workers, 50))) == 50
    assert torch.equal(pickle.loads(pickle.dumps(echoes[0][0])), table[1])
