"""The fan-in scheduler behind `interleave`, `parallel_interleave` and `merge`."""

import asyncio
from collections import deque
from itertools import islice
from typing import Any, NamedTuple

from ops.operators.fan_in_input import Common, Input
from ops.operators.inner_datasets import InnerStage, OpenStep
from ops.operators.shared_opener import Sharing
from ops.runtime import AUTOTUNE, Failure, Holding, Scope, Signal, Stage, take_first
from ops.runtime.snapshots import Snapshot, State


class Schedule(NamedTuple):
    """How inputs take turns, and how far they are read ahead."""

    cycle: int
    block: int
    readers: int
    """How many inputs may be read at once, by tasks of their own. With 0, the pull reads them."""
    sloppy: bool = False
    capacity: int = AUTOTUNE
    """That of each input's buffer. If it is tuned, it starts from `min_capacity`."""
    min_capacity: int = 256
    opened_ahead: int = 0
    """How many inputs may be open beyond the cycle."""


class FanInStage(Stage):
    """`cycle` slots take turns, and a turn gives up to `block` elements.

    A slot that finds its input finished gives up the turn, and takes the next input on its
    following turn. In the deterministic order a slot that has nothing ready is waited for;
    in the sloppy order it loses its turn.

    Reading is apart from that: an input that has been read to its end is closed at once, so
    that the next can start, and wait for a slot.
    """

    def __init__(self, scope: Scope, upstream: Stage, step: OpenStep, schedule: Schedule) -> None:
        super().__init__(scope, upstream)
        self._step = step
        self._schedule = schedule
        self.meter.parallelism = max(1, schedule.readers)
        limited = 0 < schedule.readers < schedule.cycle
        permits = asyncio.Semaphore(schedule.readers) if limited else None
        self._changed, self._room = Signal(self.run), Signal(self.run)
        changed = self._changed if schedule.sloppy else None
        min_tuned = max(schedule.min_capacity, 2 * schedule.block)
        self._common = Common(schedule.capacity, min_tuned, changed, self._room, permits)
        share = scope.max_bytes // (schedule.cycle + schedule.opened_ahead)
        self._inputs_scope = scope._replace(max_bytes=share)

        self._slots: list[Input | None] = [None] * schedule.cycle
        self._waiting: deque[Input] = deque()
        """The open inputs that have no slot yet."""
        self._turn = 0
        """The index of the slot whose turn it is."""
        self._given_in_turn = 0
        self._count = 0
        """How many inputs have been opened. Each is seeded with its number."""
        self._pulled = 0
        """That number, and the elements that have yet to be opened."""
        self._fits = 1
        """What the last input found out about its elements' size, for the next to start with."""
        self._started = self._input_ended = False
        self._sharing = Sharing(step, allowed=not limited)
        self._unopened: deque[Any] = deque()
        """Elements that wait for the shared opener's next job. They come after `_waiting`."""

    def _open_inputs(self) -> list[Input]:
        return [*filter(None, self._slots), *self._waiting]

    def suppliers(self) -> list[Stage]:
        return [self.upstream, *[each.inner for each in self._open_inputs()]]

    def holding(self, supplier: Stage) -> Holding:
        inputs = self._open_inputs()
        if supplier is not self.upstream:
            own = (each.holding(supplier).inputs for each in inputs if each.inner is supplier)
            return Holding(next(own, 0))
        unfinished = (each.scope.path[-1] for each in inputs if not each.is_used_up())
        return Holding(self._pulled - min(unfinished, default=self._count))

    async def _pull(self, n: int) -> list[Any]:
        if self._schedule.readers and not self._started:
            self._started = True
            self.spawn(self._open_ahead())
        while True:
            if chunk := self._take_turns(n):
                return chunk
            if self._is_over():
                if not self.may_flush():
                    return []
                return await self._pull_from_waiting(n)
            if self._schedule.readers:
                slot = self._slots[self._turn]
                await (slot.changed if slot else self._changed).until(self._can_go_on)
            elif (slot := self._slots[self._turn]) is None:
                await self._take_elements(1)
                self._open_each()
            else:
                await slot.fetch(self._needs(slot, n))

    def _is_over(self) -> bool:
        if self._keeps_turn(self._slots[self._turn]):
            return True
        nothing_new = self._input_ended and not self._waiting
        return all(slot.is_paused_and_empty() if slot else nothing_new for slot in self._slots)

    def _keeps_turn(self, slot: Input | None) -> bool:
        """Whether a slot that a pause has left empty is waited for, until the run is resumed."""
        if self.run.flushes or self._schedule.sloppy:
            return False
        if slot is not None:
            return slot.is_paused_and_empty()
        return self._input_ended and not self._waiting and self.upstream.is_paused()

    def _needs(self, slot: Input, n: int) -> int:
        """How much to ask of an input that may only be read during its turn."""
        reader = slot.inner.reader
        if reader is not None and all(stage.passive for stage in reader.walk()):
            return min(n, slot.fits)
        return min(n, self._schedule.block - self._given_in_turn)

    def _can_go_on(self) -> bool:
        if self._schedule.sloppy:
            ready = (slot.can_take_turn() if slot else self._waiting for slot in self._slots)
            return self._is_over() or any(ready)
        slot = self._slots[self._turn]
        return slot.ready() if slot else self._input_ended or bool(self._waiting)

    def _take_turns(self, n: int) -> list[Any]:
        """Up to `n` elements, for as long as no input has to be waited for."""
        cycle, sloppy = self._schedule.cycle, self._schedule.sloppy
        chunk: list[Any] = []
        # How many items each input had at first. It is told only once of all that it has given.
        held: dict[Input, int] = {}
        passed = 0
        while len(chunk) < n and passed < cycle:
            if not (self._turn or self._given_in_turn) and self._take_rounds(chunk, n, held):
                passed = 0
                continue
            slot = self._slots[self._turn]
            if slot is None and self._waiting:
                slot = self._slots[self._turn] = self._waiting.popleft()
                if not self._waiting:
                    self._room.notify()
            if slot is None or not (slot.items or slot.can_take_turn()):
                if not (sloppy or (slot.ended if slot else self._input_ended)):
                    break
                if self._keeps_turn(slot):
                    break
                passed += 1
                self._next_turn()
                continue
            passed = 0
            if slot.items:
                self._take_items(chunk, n, held)
            elif slot.failure is None:
                self._vacate(slot)
                self._next_turn()
            elif chunk:
                break
            else:
                # As in TensorFlow, a failure uses up a place in the block only if read ahead.
                if self._schedule.readers:
                    self._count_given(1)
                elif slot.inner.reader is None:
                    slot.inner.stop()
                    self._vacate(slot)
                slot.take(1)
        for slot, count in held.items():
            if len(slot.items) < count and not slot.ended:
                slot.refill(count, count - len(slot.items))
        return chunk

    def _take_items(self, chunk: list[Any], n: int, held: dict[Input, int]) -> None:
        """Add to `chunk` until it has `n` elements, the round ends, or a slot has no items."""
        slots, block = self._slots, self._schedule.block
        turn, given, room = self._turn, self._given_in_turn, n - len(chunk)
        while room and turn < len(slots) and (slot := slots[turn]) and (items := slot.items):
            if slot not in held:
                held[slot] = len(items)
            if block == 1:
                chunk.append(items.pop(0))
                room -= 1
                turn += 1
            else:
                count = min(block - given, room, len(items))
                chunk += take_first(items, count)
                room -= count
                given = (given + count) % block
                turn += not given
        self._turn, self._given_in_turn = turn % len(slots), given

    def _take_rounds(self, chunk: list[Any], n: int, held: dict[Input, int]) -> bool:
        """At the start of a round: add whole rounds in bulk, if every input has two blocks."""
        block, sloppy = self._schedule.block, self._schedule.sloppy
        buffers = []
        for slot in self._slots:
            if slot is None:
                if self._waiting or not (sloppy or self._input_ended) or self._keeps_turn(None):
                    return False
            elif len(items := slot.items) >= 2 * block:
                buffers.append(items)
                if slot not in held:
                    held[slot] = len(items)
            elif slot.ready() or not sloppy:
                return False
        if not buffers:
            return False
        rounds = min((n - len(chunk)) // len(buffers), min(map(len, buffers))) // block
        # In each round, zip advances an input's iterator once for every place that it stands in.
        places = (
            buffers if block == 1 else [x for each in map(iter, buffers) for x in [each] * block]
        )
        for round_ in islice(zip(*places), rounds):  # noqa: B905
            chunk += round_
        for items in buffers:
            del items[: rounds * block]
        return rounds > 0

    def _count_given(self, count: int) -> None:
        self._given_in_turn += count
        if self._given_in_turn == self._schedule.block:
            self._next_turn()

    def _next_turn(self) -> None:
        self._given_in_turn = 0
        self._turn = (self._turn + 1) % self._schedule.cycle

    def _vacate(self, slot: Input) -> None:
        self._slots[self._turn] = None
        self.inputs.remove(slot)
        self._fits = slot.fits
        if slot.inner.is_small_file:
            self._sharing.saw_small_file()
        self._room.notify()

    def _openings(self) -> int:
        """How many more inputs may be opened now."""
        held = self._open_inputs()
        most = self._schedule.cycle + self._schedule.opened_ahead
        # One that has only paused has not been closed.
        unread = most - len([each for each in held if not (each.ended and each.inner.stopped)])
        # Inputs that are read to their end wait too, but only `cycle` of them.
        return min(unread, most + self._schedule.cycle - len(held))

    def _should_open(self) -> bool:
        if self._waiting and self._sharing.is_on() and all(each.ended for each in self._waiting):
            return False  # The consumer has work, and a later job will have more files to share it.
        return self._openings() > 0

    async def _open_ahead(self) -> None:
        for each in self._open_inputs():
            each.start()
        while not self._input_ended:
            await self._room.until(self._should_open)
            if failed := await self._take_elements(self._openings()):
                failed.start()
            while self._unopened and self._sharing.is_on() and not self.run.calls.on_hold:
                await self._open_together()
            for each in self._open_each():
                each.start()
            self._changed.notify()

    async def _take_elements(self, count: int) -> Input | None:
        """Pull elements into `_unopened`, or else make an input of a failure and return that."""
        try:
            self._unopened += (elements := await self.upstream.pull(count))
            self._pulled += len(elements)
        except Failure as failure:
            self._pulled += 1
            failed = self._line_up(self._inner(self._scope_of(self._count), None))
            failed.fail_instead(failure)
            return failed
        self._input_ended = not elements
        return None

    def _open_each(self) -> list[Input]:
        """Make an input of each unopened element. It will call the function itself."""
        elements, self._unopened = self._unopened, deque()
        return [self._line_up(self._inner(self._scope_of(self._count), x)) for x in elements]

    async def _open_together(self) -> None:
        """Open as many of the unopened elements as one job can, and take in their files."""
        slicer = self.run.slicer
        if not slicer.can_lend():
            return await slicer.next_slice()
        opened = self._sharing.open(self, self._unopened, self._scope_of, self._count)
        for each in list(map(self._line_up, opened)):
            if slicer.spent():
                await slicer.next_slice()
            each.fill_or_start()
        return self._changed.notify()

    def _inner(self, scope: Scope, element: Any) -> InnerStage:
        return InnerStage(scope, self._step, element)

    def _scope_of(self, index: int) -> Scope:
        return self._inputs_scope.inside(index)

    def _add(self, inner: InnerStage) -> Input:
        self.inputs.append(added := Input(inner, self._common, self._fits))
        return added

    def _line_up(self, inner: InnerStage) -> Input:
        self._waiting.append(added := self._add(inner))
        self._count += 1
        return added

    def on_stop(self) -> None:
        self._unopened.clear()

    async def _pull_from_waiting(self, n: int) -> list[Any]:
        """What the inputs without a slot still hold, once all those with one have paused."""
        for each in self._open_each():
            each.start()
        for each in list(self._waiting):
            if chunk := await each.pull(n):
                return chunk
        return []

    def save(self, snapshot: Snapshot) -> State:
        def save(each: Input | None) -> Any:
            return each and (each.scope.path[-1], snapshot.of(each))

        # An unopened element is saved as an input that has yet to call the function.
        line = list(self._waiting)
        for index, element in enumerate(self._unopened, self._count):
            line.append(Input(self._inner(self._scope_of(index), element), self._common, 1))
        opened = {"slots": list(map(save, self._slots)), "line": list(map(save, line))}
        count = self._count + len(self._unopened)
        position = {"turn": self._turn, "given": self._given_in_turn, "count": count}
        return opened | position | {"inputs": [snapshot.of(self.upstream)]}

    async def _restore(self, state: State) -> None:
        async def load(index: int, saved: State) -> Input:
            each = self._add(self._inner(self._scope_of(index), None))
            await each.restore(saved)
            return each

        self._slots = [saved and await load(*saved) for saved in state["slots"]]
        self._waiting += [await load(*saved) for saved in state["line"]]
        self._turn, self._given_in_turn, self._count = state["turn"], state["given"], state["count"]
        self._pulled = self._count
        await self.upstream.restore(*state["inputs"])
