"""A pool of Ray actors."""

import asyncio
from concurrent.futures import Future
from typing import Any

from ops.remote import ray_actor
from ops.remote.pool import Answer, Pool, RemoteWorker
from ops.remote.ray_actor import RayActor
from ops.remote.server import Server
from ops.runtime.threads import post, resolve, run_to_completion


class RayWorker(RemoteWorker):
    """An actor that reserves one CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.actor = RayActor.start(Server, cpus=1)

    def send(self, *request: Any) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Answer] = loop.create_future()

        def deliver(sent: Future[Answer]) -> None:
            self.lost |= sent.result()[0] == "lost"
            post(loop, resolve, answer, sent.result())

        self.actor.send(*request).add_done_callback(deliver)
        return answer

    def _kill(self) -> None:
        if not self.lost:
            self.lost = True
            self.actor.kill()


class RayPool(Pool[RayWorker]):
    """Starts all its workers at once. It shrinks if Ray has no room for a replacement."""

    name = "ray"
    is_local = False

    async def open(self) -> None:
        """Start every worker, and wait until all are up."""
        await run_to_completion(self._start_all)
        answers = await asyncio.gather(*[asyncio.shield(w.send("ping")) for w in self.workers])
        causes = [cause for kind, cause in answers if kind == "lost"]
        if timed_out := sum(worker.actor.timed_out for worker in self.workers):
            raise RuntimeError(
                f"Ray did not start {timed_out} of num_workers={self.size} within "
                f"{ray_actor.START_SECONDS:g} seconds. Each worker needs a free CPU."
            )
        if causes:
            raise RuntimeError(f"a worker died as it started: {causes[0]}")

    async def close(self) -> None:
        with self._lock:
            self.closed = True
        await run_to_completion(self._kill_all)

    def _new_worker(self) -> RayWorker:
        return RayWorker()

    def _start_all(self) -> None:
        for _ in range(self.size):  # One by one, so that `close` finds them if a later one fails.
            self.workers.append(RayWorker())

    def _discard(self, worker: RayWorker) -> None:
        self.size -= worker.actor.timed_out
        worker.actor.kill()  # It may only have been out of reach, and still hold its CPU.

    def _kill_all(self) -> None:
        for worker in self.workers:
            self._discard(worker)
