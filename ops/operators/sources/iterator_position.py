"""What reading a user's iterator takes in any home: its position, its failure and its end."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ops.checkpoint.named_state import has_state
from ops.errors import CheckpointError, fault
from ops.runtime import MAX_CHUNK, Buffered, Determinism, Scope, Snapshot, State, Varies, blame

Resume = Literal["replay", "live"] | None

_DID_NOT_REPEAT = (
    'the source ended before the position in the checkpoint. With resume="replay" it must give '
    "the same elements each time."
)


class IteratorStage(Buffered):
    """Advances an iterator only as far as the consumer has asked.

    An iterator that raises has ended. However it ends, it is closed in its home.
    """

    def __init__(self, scope: Scope, iterable: Any, resume: Resume) -> None:
        super().__init__(scope)
        self._iterable = iterable
        self._resume = resume
        if scope.downstream and resume != "replay":
            scope.report(Determinism(values=Varies.UNDECLARED))
        self._finish_by: float | None = None
        self._exhausted = False
        self._interrupted = False
        """Whether finishing has cancelled the iterator, whose end is then not its own."""
        self.taken = 0
        self._to_skip = 0
        """How many elements a replay has yet to pass over."""
        self._stateful: Any = None
        """The object whose `state_dict` tells the position. Each item then comes with one."""
        self._source_state: Any = None
        """Its state after the last item that was taken."""

    def has_room(self) -> bool:
        return super().has_room() and not (self.run.calls.on_hold or self.run.finishing)

    async def _pull(self, n: int) -> list[Any]:
        while self._to_skip:
            if not (skipped := await self._next(min(self._to_skip, MAX_CHUNK))):
                if self.run.finishing:
                    return []
                self._to_skip = 0
                raise blame(self.meter, fault(CheckpointError(_DID_NOT_REPEAT)))
            self._to_skip -= len(skipped)
            if self.run.slicer.spent():
                await self.run.slicer.next_slice()
        return await self._next(n)

    async def _next(self, n: int) -> list[Any]:
        self.wanted = n
        while not self.ready():
            if self.run.finishing:
                # An element that is on its way has left the source, and must not be lost.
                await self.wait_for_work(self._finish_by or 0.0)
                break
            await self._advance()
        chunk = self.take(n)
        self.taken += len(chunk)
        if chunk and type(chunk[-1]) is _WithState:
            self._source_state = chunk[-1].state
            return [item.element if type(item) is _WithState else item for item in chunk]
        return chunk

    @abstractmethod
    async def _advance(self) -> None:
        """Get the iterator going, and return when something may have changed."""

    def on_finish(self) -> None:
        self.wanted = 0
        self._finish_by = self.run.loop.time() + self.run.cleanup.timeout

    def _begin(self, start: Callable[[Any], Any]) -> tuple[Any, "Continuing"]:
        """In the iterator's home: the iterator that `start` makes, and what to loop over."""
        state, tracks_state = self._source_state, self._resume is None and self.run.checkpoints

        def adopt(holder: Any) -> Any:
            if tracks_state and self._stateful is None and has_state(holder):
                self._stateful = holder
                if state is not None:
                    holder.load_state_dict(state)
            return holder

        # Either the iterable or its iterator may keep the position.
        iterator = self._iterable = start(adopt(self._iterable))
        adopt(iterator)
        if self._stateful is None:
            if tracks_state:
                self.run.forbid_checkpoints(self.meter.label)
            return iterator, Continuing(iterator)
        if state is None:
            self._source_state = copy.deepcopy(self._stateful.state_dict())
        return iterator, _AddingState(iterator, self._stateful)

    def save(self, snapshot: Snapshot) -> State:
        # In this order, since a thread may be adding to the buffer.
        exhausted = self._exhausted
        state = self._buffer_state()
        exhausted = (exhausted or bool(state["rest"])) and not self._interrupted
        if self._resume == "replay":
            over = exhausted and not (state["ready"] or state["rest"])
            return {"position": self.taken + self._to_skip, "exhausted": over}
        kept = self._source_state
        if state["ready"] and type(state["ready"][-1]) is _WithState:
            kept = state["ready"][-1].state
            state["ready"] = [i.element if type(i) is _WithState else i for i in state["ready"]]
        elif kept is None and self._resume is None and has_state(self._iterable):
            kept = self._iterable.state_dict()
        return state | {"kept": kept, "exhausted": exhausted}

    async def _restore(self, state: State) -> None:
        if ("position" in state) != (self._resume == "replay"):
            raise CheckpointError(
                f'cannot resume {self.meter.label}: resume="replay" must be given to both the run '
                "that takes a checkpoint and the one that resumes from it, or to neither"
            )
        self.ended = self._exhausted = state["exhausted"]
        if self._resume != "replay":
            self._restore_buffer(state)
            self._source_state = state["kept"]
        elif not self.ended:
            self._to_skip = state["position"]

    def _fail(self, error: BaseException) -> None:
        self.failure = blame(self.meter, error)
        self._exhausted = True

    def _fail_to_close(self, error: BaseException) -> None:
        self.run.cleanup.errors.append(blame(self.meter, error).error)


class Continuing:
    """Lets a loop go on with an iterator that `iter` or `aiter` might start afresh."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator

    __aiter__ = __iter__


class _WithState(NamedTuple):
    element: Any
    state: Any


class _AddingState(Continuing):
    """Gives each item with the state after it. A checkpoint cannot wait to ask for that."""

    def __init__(self, iterator: Any, stateful: Any) -> None:
        super().__init__(iterator)
        self._stateful = stateful

    def __iter__(self) -> Any:
        return self

    __aiter__ = __iter__

    def __next__(self) -> _WithState:
        return _WithState(next(self._iterator), copy.deepcopy(self._stateful.state_dict()))

    async def __anext__(self) -> _WithState:
        return _WithState(await anext(self._iterator), copy.deepcopy(self._stateful.state_dict()))
