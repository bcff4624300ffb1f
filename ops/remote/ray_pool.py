"""A pool of Ray actors."""

import asyncio
from concurrent.futures import Future
from typing import Any

from ops.remote import ray_actor
from ops.remote.pool import Answer, Pool, Worker
from ops.remote.ray_actor import RayActor
from ops.remote.server import Server
from ops.runtime.threads import post, resolve, run_to_completion


class RayWorker(Worker):
    """An actor that reserves one CPU. Streams on any loop may use it."""

    def __init__(self) -> None:
        super().__init__()
        self.actor = RayActor.start(Server, cpus=1)

    def send(self, *request: Any) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Answer] = loop.create_future()

        def hand_over(sent: Future[Answer]) -> None:
            self.lost |= sent.result()[0] == "lost"
            post(loop, resolve, answer, sent.result())

        self.actor.send(*request).add_done_callback(hand_over)
        return answer


class RayPool(Pool[RayWorker]):
    """A worker for which the cluster no longer has room is not asked for again."""

    name = "ray"

    async def open(self) -> None:
        """Start every worker, and wait until all are up."""
        await run_to_completion(self._fill)
        answers = await asyncio.gather(*[asyncio.shield(w.send("ping")) for w in self.workers])
        causes = [cause for kind, cause in answers if kind == "lost"]
        if unplaced := sum(worker.actor.unplaced for worker in self.workers):
            raise RuntimeError(
                f"Ray did not start {unplaced} of num_workers={self.size} within "
                f"{ray_actor.START_SECONDS:g} seconds. Each worker needs a free CPU."
            )
        if causes:
            raise RuntimeError(f"a worker died as it started: {causes[0]}")

    async def close(self) -> None:
        with self._lock:
            self.closed = True
        await run_to_completion(self._kill)

    def _fill(self) -> None:
        for _ in range(self.size):
            self.workers.append(self._start())

    def _start(self) -> RayWorker:
        return RayWorker()

    def _bury(self, worker: RayWorker) -> None:
        self.size -= worker.actor.unplaced
        worker.actor.kill()  # It may only have been out of reach, and still hold its CPU.

    def _kill(self) -> None:
        for worker in self.workers:
            self._bury(worker)
