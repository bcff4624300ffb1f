"""All that we ask of Ray: to start an actor, to send it requests, and to kill it."""

import functools
import pickle
import threading
from concurrent.futures import Future
from typing import Any, Self

from ops.extras import require
from ops.remote.pool import Answer

START_SECONDS = 120.0
"""How long Ray may take to find room for an actor and start it. It would wait for ever."""

_CONCURRENT_REQUESTS = 10_000


def _ray() -> Any:
    return require("ray", extra="ray", feature="pipeline.distributed")


def _check_connected() -> None:
    # Without this check, nearly any call would start a Ray of its own.
    if not _ray().is_initialized():
        raise RuntimeError(
            "this process is not connected to Ray. Call ray.init() first: aiodataset never "
            'starts Ray itself, and workers of executor="process" cannot reach it.'
        )


@functools.cache
def _actor_class(cls: type) -> Any:
    # Ray must neither restart nor retry: only we know what can be done again.
    options = {"max_concurrency": _CONCURRENT_REQUESTS, "enable_task_events": False}
    return _ray().remote(max_restarts=0, max_task_retries=0, **options)(cls)


class RayActor:
    """An object with a `handle` coroutine, somewhere on the cluster. Any thread may use it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.timed_out = False
        """Whether it was killed because it did not start in time."""

    @classmethod
    def start(cls, served: type, *, cpus: int) -> Self:
        """Ask Ray for an instance of `served`. It takes requests at once, even before it is up."""
        _check_connected()
        actor = cls(_actor_class(served).options(num_cpus=cpus).remote())
        timer = threading.Timer(START_SECONDS, actor._time_out)
        timer.daemon = True
        timer.start()
        actor.send("ping").add_done_callback(lambda _: timer.cancel())
        return actor

    def __reduce__(self) -> tuple[Any, ...]:
        # The handle is pickled apart, so that `_unpickle` can check the connection before Ray's
        # own code unpickles it.
        return _unpickle, (pickle.dumps(self._handle),)

    def send(self, *request: Any) -> Future[Answer]:
        """Send a request of plain values. The future always gets an answer."""
        answer: Future[Answer] = Future()
        answer.set_running_or_notify_cancel()  # It can then not be cancelled.

        def deliver(sent: Future[Answer]) -> None:
            error = sent.exception()
            answer.set_result(sent.result() if error is None else ("lost", str(error)))

        if _ray().is_initialized():
            self._handle.handle.remote(*request).future().add_done_callback(deliver)
        else:
            answer.set_result(("lost", "the connection to Ray was shut down"))
        return answer

    def kill(self) -> None:
        """End the actor. This call blocks."""
        if (ray := _ray()).is_initialized():
            ray.kill(self._handle)

    def _time_out(self) -> None:
        self.timed_out = True
        self.kill()


def _unpickle(handle: bytes) -> RayActor:
    _check_connected()
    return RayActor(pickle.loads(handle))
