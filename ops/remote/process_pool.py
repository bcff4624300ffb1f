"""Pools of local processes: that of `executor="process"`, and that of a `ProcessExecutor`."""

import asyncio
import hashlib
import os
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from types import MethodType
from typing import Any

from ops.calls import Step
from ops.remote import wire
from ops.remote.pool import Answer, Assignment, Pool
from ops.remote.process_worker import ProcessWorker
from ops.remote.server import KEPT_JOBS
from ops.runtime import Label, annotate
from ops.runtime.threads import post, run_to_completion

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",  # PyTorch, pyarrow, scikit-learn and XGBoost go by this one.
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",  # Hugging Face's tokenizers
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def cores() -> int:
    """How many cores this process may use, within its container's quota."""
    import loky

    return int(loky.cpu_count())


def _environment(workers: int) -> dict[str, str]:
    """Shares the cores out among the workers' thread pools, unless the user has sized those."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    # Several libraries prefer their own variable to that one, and must not override it.
    threads = given if given.isdecimal() else str(max(1, cores() // workers))
    return {name: threads for name in _THREAD_COUNTS if name not in os.environ}


class ProcessPool(Pool[ProcessWorker]):
    """Belongs to one run."""

    name = "process"
    is_local = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._environment = _environment(size)
        self._init: bytes | None = None

    def _new_worker(self) -> ProcessWorker:
        return ProcessWorker(self._environment, self._init)

    async def close(self) -> None:
        for worker in self._stop():
            await worker.wait()

    def _stop(self) -> list[ProcessWorker]:
        with self._lock:
            self.closed = True
        for worker in self.workers:
            worker.stop()
        return self.workers


class LastingProcessPool(ProcessPool):
    """Starts all its workers at once, and serves any number of runs, on any loops."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._pid = os.getpid()
        self._functions: dict[Label, tuple[object, bytes]] = {}
        """For the latest stages: the user's function, and a name for that very object."""

    async def open(self, init: Callable[[], object] | None) -> None:
        """Start every worker, and wait until each has called `init`."""
        loop = asyncio.get_running_loop()
        answers = asyncio.Queue[Answer]()
        await run_to_completion(partial(self._start, init, partial(post, loop, answers.put_nowait)))
        for _ in range(self.size):
            _check_started(await answers.get())

    def open_sync(self, init: Callable[[], object] | None) -> None:
        """`open`, for blocking use."""
        answers = SimpleQueue[Answer]()
        self._start(init, answers.put)
        for _ in range(self.size):
            _check_started(answers.get())

    def close_sync(self) -> None:
        """`close`, for blocking use."""
        if self._pid == os.getpid():  # A forked child may leave the block too.
            for worker in self._stop():
                worker.join()

    def assign(self, assignment: Assignment) -> ProcessWorker:
        if self._pid != os.getpid():
            raise RuntimeError(
                "a ProcessExecutor serves only the process that opened it. Open another here."
            )
        return super().assign(assignment)

    def version_of(self, step: Step, data: bytes) -> bytes:
        # Equal pickles are not enough: a new closure over an empty set must not find it filled.
        function = step.function.original
        with self._lock:
            known, name = self._functions.pop(step.label, (None, b""))
            name = name if _is_same(known, function) else os.urandom(16)
            self._functions[step.label] = function, name
            if len(self._functions) > KEPT_JOBS:
                del self._functions[next(iter(self._functions))]
        return name + hashlib.sha256(data).digest()

    def _start(self, init: Callable[[], object] | None, on_start: Callable[[Answer], None]) -> None:
        try:
            self._init = None if init is None else wire.dumps(init)
        except Exception as error:
            annotate(error, "init is sent to the workers, so all that it refers to must pickle")
            raise
        for _ in range(self.size):  # One by one, so that closing finds them if a later one fails.
            self.workers.append(ProcessWorker(self._environment, self._init, on_start))


def _check_started(answer: Answer) -> None:
    kind, content = answer
    if kind == "lost":
        raise RuntimeError(f"a worker died as it started: {content}")
    if kind == "error":
        raise wire.unpack_error(content)


def _is_same(one: Any, other: Any) -> bool:
    """Whether they are one object, or are bound to the same ones."""
    if type(one) is type(other) is partial:
        ones, others = ([each.func, *each.args, *each.keywords.values()] for each in (one, other))
        return len(ones) == len(others) and all(map(_is_same, ones, others))
    return one is other or (type(one) is type(other) is MethodType and one == other)
