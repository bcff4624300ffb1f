"""An inner dataset that runs whole on a worker, so that only its output travels."""

import pickle
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ops.errors import CheckpointError, fault
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.remote import wire
from ops.remote.inner_service import InnerReply
from ops.remote.lease import Job
from ops.remote.session import Session
from ops.runtime import Failure, Scope, Signal, Snapshot, State, blame, from_entry, to_entry


class RemoteInnerStage(InnerStage):
    """One task makes all the requests. It counts as a running call until the worker is on hold too.

    If the worker dies, another opens the dataset again and skips what has come already.
    """

    def __init__(self, scope: Scope, step: OpenStep, element: Any, job: Job) -> None:
        super().__init__(scope, step, element)
        self._element = element
        self._resume = step.resume
        self._session = Session(self, job)
        self._arrived: deque[list[Any] | Failure] = deque()
        self._wanted = 0
        self._asked = Signal(self.run)
        self._changed = Signal(self.run)
        self._requesting = self._begun = self._ended = False
        self._over = False
        """Whether it has ended for good, rather than paused as the run is finishing."""

        self._origin: State | None = None
        """The state from which the worker started, if not from the beginning."""
        self._position = 0
        """How many elements and failures have come since."""
        self._replayable = True
        """True while every source opened so far is deterministic, so that a replacement worker
        can read again and skip what was delivered."""
        self._requests = 0
        self._worker_state: Any = None
        """The worker's answer to the last checkpoint: pickled states, or a packed error."""

    @property
    def buffered(self) -> int:
        return sum(len(piece) for piece in self._arrived if isinstance(piece, list))

    def failures(self) -> list[Failure]:
        return [piece for piece in self._arrived if isinstance(piece, Failure)]

    @property
    def pauses(self) -> bool:
        return not self._over

    async def _pull(self, n: int) -> list[Any]:
        arrived = self._arrived
        if not (arrived or self._ended):
            self._start_requests()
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

    def _start_requests(self) -> None:
        if not self._requesting:
            self._requesting = True
            self.spawn(self._make_requests(), calls=True)

    async def _make_requests(self) -> None:
        run = self.run
        while not self._over:
            await self._asked.until(lambda: self._wanted or run.calls.on_hold)
            if not run.calls.on_hold:
                await self._request_until_answered(self._request_elements)
                continue
            if self._begun:
                await self._request_until_answered(self._request_snapshot)
            run.calls.leave()
            await self._asked.until(lambda: not run.calls.on_hold)
            run.calls.enter(self)

    async def _request_until_answered(self, request: Callable[[], Awaitable[None]]) -> None:
        async def attempt(cause: str) -> None:
            if self._position and not (self._session.is_open or self._replayable or self._resume):
                problem = (
                    f"a worker died ({cause}), and its inner dataset is not known to repeat "
                    'itself. Pass resume="replay" if it gives the same elements each time, or '
                    'resume="live" if it can simply start again.'
                )
                return self._give_up(fault(RuntimeError(problem)))
            if not self._session.is_open:
                await self._open()
            return await request()

        if failure := await self._session.persist(attempt, "this inner dataset"):
            self._give_up(RuntimeError(failure))

    async def _open(self) -> None:
        self._begun = True
        states = self._origin and _inputs_first(self._origin)
        origin = self._session.pack([self._element, states], apart=True)
        await self._session.open(origin, 0 if self._resume == "live" else self._position)

    async def _request_elements(self) -> None:
        run, session, finishing = self.run, self._session, self.run.finishing
        self._requests += 1
        answer = session.send("read", self._requests, self._wanted, finishing)
        answer.add_done_callback(lambda _: self._asked.notify())
        await self._asked.until(
            lambda: answer.done() or run.calls.on_hold or run.finishing != finishing
        )
        if not answer.done():  # Its source may be silent for ever.
            session.send("interrupt", self._requests)
        await self._accept(await session.receive(answer))

    async def _request_snapshot(self) -> None:
        reply: InnerReply = await self._session.call("take_snapshot")
        await self._accept(reply)
        self._worker_state = reply.snapshot

    async def _accept(self, reply: InnerReply) -> None:
        values, errors = await self._session.unpack(reply.parcel)
        self._position += len(values)
        self.meter.errors += len(errors)
        self.meter.busy += reply.seconds
        self.scope.report(reply.determinism)
        self._replayable = reply.determinism.replayable
        start = 0
        for index in sorted(errors):
            failure = Failure(errors[index], values[index])
            self._arrived += filter(None, [values[start:index], failure])
            start = index + 1
        self._arrived += filter(None, [values[start:]])
        if reply.unresumable is not None:
            self.run.forbid_checkpoints(reply.unresumable)
        if reply.opened:
            self.reader = self
        self._ended, self._over = self._ended or reply.ended, reply.over
        if self._arrived or self._ended:
            self._wanted = 0
            self._changed.notify()

    def _give_up(self, error: Exception) -> None:
        self._arrived.append(blame(self.meter, error, self._element))
        self._ended = self._over = True
        self._changed.notify()

    def on_stop(self) -> None:
        self._session.close()
        self._arrived.clear()
        self.reader = self._element = self._origin = self._worker_state = None

    def save(self, snapshot: Snapshot) -> State:
        """What has arrived, and then the state that an `InnerStage` would have after it."""
        pieces = [[each] if isinstance(each, Failure) else each for each in self._arrived]
        arrived = [to_entry(each) for piece in pieces for each in piece]
        if self._over:
            return {"arrived": arrived, "after": None}
        if not self._begun:
            return {"arrived": arrived, "after": super().save(snapshot)}
        try:
            if not isinstance(self._worker_state, bytes):
                raise wire.unpack_error(self._worker_state)
            states, state, reopens = pickle.loads(self._worker_state)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"cannot fetch the state of an inner dataset of {self.meter.label}: {error!r}"
            ) from error
        for each in reversed(states):
            snapshot.add(each)
        if reopens:
            snapshot.will_reopen()
        return {"arrived": arrived, "after": state}

    async def _restore(self, state: State) -> None:
        for each in map(from_entry, state.get("arrived", ())):
            self._arrived.append(each if isinstance(each, Failure) else [each])
        self._origin = state.get("after", state)
        if self._origin is None or "reader" in self._origin:
            self.reader = self
        if self._origin is None:
            self._ended = self._over = True
        else:
            # Now, since the function must be called again before the named state is restored.
            await self._open()
            self._start_requests()


def _inputs_first(state: State) -> list[State]:
    """`state` after those above it, so that pickling a long chain does not recurse."""
    states = [state]
    for each in states:
        states += filter(None, [each.get("reader"), *each.get("inputs", ())])
    return states[::-1]
