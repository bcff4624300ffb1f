"""An inner dataset that runs whole on a worker, so that only its output travels."""

import asyncio
import contextlib
import pickle
from collections import deque
from typing import Any

from ops.errors import CheckpointError
from ops.operators.inner import Inner, OpenStep
from ops.remote import wire
from ops.remote.lease import Job
from ops.remote.reader import Read
from ops.remote.session import ATTEMPTS, Lost, Piece, Session, entries, pieces
from ops.runtime.failure import Failure, blame
from ops.runtime.run import Scope, Signal
from ops.runtime.stage import State


class RemoteInner(Inner):
    """One task makes all the requests. It counts as calling until the worker has paused too.

    If the worker dies, another opens the dataset again and skips what has come already.
    """

    def __init__(self, scope: Scope, step: OpenStep, element: Any, job: Job) -> None:
        super().__init__(scope, step, element)
        self._element = element
        self._live = step.reading[1] == "live"
        self._declared = step.reading[1] is not None
        self._lease = job.lease
        self._session = Session(self, job)
        self._arrived: deque[Piece] = deque()
        self._wanted = 0
        self._asked = Signal(self.run)
        self._changed = Signal(self.run)
        self._driving = self._begun = self._ended = self._over = False

        self._origin: State | None = None
        """The snapshot from which the worker started, if not from the beginning."""
        self._position = 0
        """How many elements and failures have come since."""
        self._repeats = True
        self._requests = 0
        self._frozen: Any = None

    @property
    def buffered(self) -> int:
        return sum(len(piece) for piece in self._arrived if isinstance(piece, list))

    @property
    def pauses(self) -> bool:
        return not self._over

    async def _pull(self, n: int) -> list[Any]:
        arrived = self._arrived
        if not (arrived or self._ended):
            self._drive()
            self._wanted = n
            self._asked.notify()
            await self._changed.until(lambda: arrived or self._ended)
        if not arrived:
            return []
        if isinstance(head := arrived.popleft(), Failure):
            raise head
        if len(head) > n:
            arrived.appendleft(head[n:])
            del head[n:]
        return head

    def _drive(self) -> None:
        if not self._driving:
            self._driving = True
            self.spawn(self._make_requests(), calls=True)

    async def _make_requests(self) -> None:
        run, task = self.run, asyncio.current_task()
        assert task is not None
        while not self._over:
            await self._asked.until(lambda: self._wanted or run.paused)
            if not run.paused:
                await self._persist(freeze=False)
                continue
            if self._begun:
                await self._persist(freeze=True)
            run.stopped_calling(task)
            await self._asked.until(lambda: not run.paused)
            run.calling.add(task)

    async def _persist(self, *, freeze: bool) -> None:
        cause = "it was found dead"
        for left in range(ATTEMPTS, 0, -1):
            if self._position and not (self._session.is_open or self._repeats or self._declared):
                self._give_up(
                    f"a worker died ({cause}), and its inner dataset is not known to repeat "
                    'itself. Pass resume="replay" if it gives the same elements each time, or '
                    'resume="live" if it can simply start again.'
                )
                return
            try:
                async with self._lease.last_attempt if left == 1 else contextlib.nullcontext():
                    if not self._session.is_open:
                        await self._open()
                    await (self._freeze() if freeze else self._request())
                return
            except Lost as lost:
                cause = str(lost)
        self._give_up(f"{ATTEMPTS} workers in a row died over this inner dataset: {cause}")

    async def _open(self) -> None:
        self._begun = True
        origin = wire.pack([self._element, self._origin], {}, apart=True)
        await self._session.open(origin, 0 if self._live else self._position)

    async def _request(self) -> None:
        run, session, finishing = self.run, self._session, self.run.finishing
        self._requests += 1
        answer = session.send("read", self._requests, self._wanted, finishing)
        answer.add_done_callback(lambda _: self._asked.notify())
        await self._asked.until(lambda: answer.done() or run.paused or run.finishing != finishing)
        if not answer.done():  # Its source may be silent for ever.
            session.send("interrupt", self._requests)
        await self._accept(await session.receive(answer))

    async def _freeze(self) -> None:
        reply: Read = await self._session.call("freeze")
        await self._accept(reply)
        self._frozen = reply.snapshot

    async def _accept(self, reply: Read) -> None:
        values, errors = await self._session.unpack(reply.parcel)
        self._position += len(values)
        self.meter.errors += len(errors)
        self.meter.busy += reply.seconds
        self._arrived += pieces(values, errors, lambda index, error: Failure(error, values[index]))
        self._repeats = reply.repeats
        self.run.unresumable = self.run.unresumable or reply.unresumable
        if reply.opened:
            self.reader = self
        self._ended, self._over = self._ended or reply.ended, reply.over
        if self._arrived or self._ended:
            self._wanted = 0
            self._changed.notify()

    def _give_up(self, message: str) -> None:
        self._arrived.append(blame(self.meter, RuntimeError(message), self._element))
        self._ended = self._over = True
        self._changed.notify()

    def on_stop(self) -> None:
        self._session.close()
        self._arrived.clear()
        self.reader = self._element = self._origin = self._frozen = None

    def _snapshot(self) -> State:
        """What has arrived, and then the state that `Inner` would have after it."""
        arrived = [entry for piece in self._arrived for entry in entries(piece)]
        if self._over:
            return {"arrived": arrived, "after": None}
        if not self._begun:
            return {"arrived": arrived, "after": super()._snapshot()}
        try:
            if not isinstance(self._frozen, bytes):
                raise wire.unpack_error(self._frozen)
            state, recalls = pickle.loads(self._frozen)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"cannot fetch the state of an inner dataset of {self.meter.label}: {error!r}"
            ) from error
        self.run.recalls |= recalls
        return {"arrived": arrived, "after": state}

    async def _restore(self, state: State) -> None:
        for kind, *content in state.get("arrived", ()):
            self._arrived.append(Failure(*content) if kind == "error" else content)
        self._origin = state.get("after", state)
        if self._origin is None or "reader" in self._origin:
            self.reader = self
        if self._origin is None:
            self._ended = self._over = True
        else:
            # Now, since the function must be called again before the named state is restored.
            await self._open()
            self._drive()
