"""`batch` and `padded_batch`, and the rewrite that batches rows of arrays by number."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ops.calls import Function, MapStage, SizedMapStage, Step
from ops.elements import Spec, rows, stack, structure
from ops.elements.arrays import LIGHT_BYTES
from ops.elements.block import Block
from ops.elements.padding import Lengths, Side, as_shapes, pad_and_stack
from ops.operators.columns.grouping import GroupStage
from ops.operators.columns.rewrite import on_columns
from ops.operators.shuffle import Shuffle
from ops.operators.sources.in_memory import FromTensorSlices, RowNumbers
from ops.plan import GATHER_ROWS, KEEP_COLUMNS, UNKNOWN, Op, Properties, opaque, reshape, tuning
from ops.runtime import ChunkStage, Determinism, Label, Scope, Stage, estimate_bytes, pull_until

STACK = Function(stack, unpack=False)
PAD_AND_STACK = Function(pad_and_stack, unpack=False)

_BYTES_PER_ELEMENT = 200
"""What handling an element costs beside copying it, as the bytes copied in that time."""


def is_heavy(group: Sequence[Any]) -> bool:
    """Whether collating `group` would hold the loop for too long."""
    if structure.may_be_lazy(type(group[0])):
        return True
    size = max(estimate_bytes(group[0]), estimate_bytes(group[-1]))
    return len(group) * (size + _BYTES_PER_ELEMENT) > LIGHT_BYTES


class Batch(Op):
    """Gathers consecutive elements into lists, and collates each."""

    batch_size: int
    drop_remainder: bool
    collate: Function = opaque()
    timeout: float | None = tuning()

    def derive(self, given: Properties) -> Properties:
        size, length = self.batch_size, self.batch_size if self.drop_remainder else None
        if self.timeout is not None and given.cardinality > 1:
            given = given.with_count(UNKNOWN)
        given = given.recounted(lambda n: n // size if self.drop_remainder else -(-n // size))
        rows = length if self.collate.code in (STACK.code, PAD_AND_STACK.code) else None
        return given._replace(spec=self._batched_spec(given.spec, length), rows=rows)

    def _batched_spec(self, spec: Any, length: int | None) -> Any:
        stacks = self.collate.original is stack
        return reshape(spec, lambda shape: (length, *shape)) if stacks else None

    def pass_on(self, given: Determinism) -> Determinism:
        timed = self.timeout is not None and self.batch_size > 1
        if timed or (given.timed_levels and not self.drop_remainder):
            return given._replace(timed_levels=given.timed_levels + 1)
        return super().pass_on(given)

    def inputs_per_output(self) -> int | None:
        return self.batch_size if self.timeout is None else None

    def arguments(self) -> dict[str, Any]:
        collate = None if self.collate.original is stack else self.collate
        return super().arguments() | {"collate": collate}

    def rewrite(self, enabled: frozenset[str]) -> Op:
        if self.collate.original is not stack:
            return self
        if KEEP_COLUMNS in enabled and self.inputs[0].properties.columns:
            return self._from_columns(enabled)
        return self._from_row_numbers(KEEP_COLUMNS in enabled) if GATHER_ROWS in enabled else self

    def why_rows(self) -> str:
        if self.collate.original is stack:
            return "they come by position from several sources, or through too many operators"
        return f"{self.label.operator} collates them in its own way"

    def _from_columns(self, enabled: frozenset[str]) -> Op:
        """Rather than make a dict of each row and stack those, cut batches from the columns."""
        if (blocks := on_columns(self.inputs[0], enabled)) is None:
            return self
        return BatchColumns(self.label, (blocks,), *self._fields())

    def _fields(self) -> tuple[int, bool, Function, float | None]:
        return self.batch_size, self.drop_remainder, self.collate, self.timeout

    def _from_row_numbers(self, in_blocks: bool) -> Op:
        """Rather than cut arrays into rows and stack those again, batch the rows' numbers."""
        between, source = [], self.inputs[0]
        while source.positional:
            between.append(source)
            source = source.inputs[0]
        if not (isinstance(source, FromTensorSlices) and source.numeric):
            return self
        numbers: Op = RowNumbers(source.label, (), source.value)
        for op in reversed(between):
            numbers = op.with_inputs(numbers)
        # Only a buffer shuffle is slow enough on a list of numbers for blocks to pay.
        in_blocks &= any(type(op) is Shuffle for op in between)
        blocks = on_columns(numbers) if in_blocks else None
        gather = GatherRows(self.label, self.inputs, *self._fields(), source.value, bool(blocks))
        return gather.with_inputs(blocks or numbers)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        grouping = _BatchStage if self.timeout is None else _TimedBatchStage
        return self._collating(scope, grouping(scope, upstream, self))

    def _groups_of_blocks(self, scope: Scope, upstream: Stage) -> Stage:
        return GroupStage(scope, upstream, self.batch_size, self.drop_remainder, self.timeout)

    def _collating(self, scope: Scope, groups: Stage) -> Stage:
        return collating(scope, groups, self.collate, self.label)


def collating(scope: Scope, groups: Stage, collate: Function, label: Label) -> Stage:
    """The stage that makes a batch of each list. Our own functions run on the loop if quick."""
    if collate.original is list:
        return groups
    if collate.original in (stack, pad_and_stack):
        return SizedMapStage(scope, groups, Step(collate, "inline", label), is_heavy)
    return MapStage(scope, groups, [Step(collate, "auto", label)])


class PaddedBatch(Batch):
    """Pads each leaf before it is stacked."""

    padded_shapes: Any
    padding_values: Any
    side: Side

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"side": None if self.side == "right" else self.side}

    def _batched_spec(self, spec: Any, length: int | None) -> Any:
        return padded_spec(spec, self.padded_shapes, length)

    def _collating(self, scope: Scope, groups: Stage) -> Stage:
        options = {"padded_shapes": self.padded_shapes, "padding_values": self.padding_values}
        step = Step.ours(partial(pad_and_stack, **options, side=self.side), self.label)
        return SizedMapStage(scope, groups, step, is_heavy)


def padded_spec(spec: Any, shapes: Any, length: int | None) -> Any:
    """The spec of a batch of `length` elements of `spec`, padded to `shapes`."""
    if structure.is_structure(type(spec)):
        if isinstance(spec, tuple) and isinstance(shapes, Lengths) and len(shapes) == len(spec):
            shapes = tuple(map(as_shapes, shapes))
        elif isinstance(spec, dict) and isinstance(shapes, dict):
            shapes = {key: shapes.get(key) for key in spec}
        nested = structure.alike(spec, shapes)
        getters = [structure.getter(spec, key) for key in structure.keys(spec)]
        parts = [
            padded_spec(get(spec), get(shapes) if nested else shapes, length) for get in getters
        ]
        return structure.rebuild(spec, parts)
    if spec is None or not isinstance(shapes, list):
        return reshape(spec, lambda shape: (length, *shape))
    return Spec((length, *shapes), spec.dtype)


class BatchColumns(Batch):
    """Takes blocks of columns."""

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        step = _BlockStep.ours(lambda group: _joined(group).batch(), self.label)
        return SizedMapStage(scope, self._groups_of_blocks(scope, upstream), step, _is_heavy_block)


class _BlockStep(Step):
    def blamed(self, element: Any) -> list[Any]:
        return _joined(element).rows()


def _joined(group: list[Any]) -> Block:
    return Block.join([Block(*plain) for plain in group])


def _is_heavy_block(group: list[Any]) -> bool:
    blocks = [Block(*plain) for plain in group]
    first, rows = blocks[0], sum(map(len, blocks))
    if first.layout and all(kind != "any" for _, kind in first.layout):
        return 8 * rows * len(first.layout) > LIGHT_BYTES
    return is_heavy(first[:1].rows() * rows)  # Some are stacked value by value.


class GatherRows(Batch):
    """Takes row numbers, and makes each batch by indexing each array once."""

    arrays: Any = opaque()
    takes_blocks: bool = opaque()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"rows": "by index"}

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        if self.takes_blocks:
            return self._collating(scope, self._groups_of_blocks(scope, upstream))
        return super().lower(scope, upstream)

    def _collating(self, scope: Scope, groups: Stage) -> Stage:
        leaves = [leaf for _, leaf in structure.leaves(self.arrays)]
        size = self.batch_size * sum(leaf[:1].nbytes + 100 for leaf in leaves)
        heavy = size > LIGHT_BYTES or any(isinstance(leaf, np.memmap) for leaf in leaves)
        of_list = _gather_restored if scope.restored else rows.gather
        gather = partial(_gather_blocks if self.takes_blocks else of_list, self.arrays)
        return SizedMapStage(scope, groups, Step.ours(gather, self.label), lambda _: heavy)


def _gather_blocks(arrays: Any, group: list[Any]) -> Any:
    return rows.take(arrays, np.concatenate([numbers for _, [numbers] in group]))


def _gather_restored(arrays: Any, group: list[Any]) -> Any:
    """Version 1 did not rewrite a batch with a timeout, so its checkpoints may hold real rows."""
    if set(map(type, group)) == {int}:
        return rows.gather(arrays, group)
    return stack([rows.cut(arrays, slice(n, n + 1))[0] if type(n) is int else n for n in group])


class _BatchStage(ChunkStage[Batch]):
    """Gives lists of `batch_size` elements."""

    saved = ("out", "_held")
    buffers = ("_held",)

    def setup(self) -> None:
        self._size = self.op.batch_size
        self._held: list[Any] = []

    def held(self) -> int:
        return len(self._held)

    def needs(self, n: int) -> int:
        if self.op.timeout is None:
            self.upstream.needed_together(self._size - len(self._held))
        return n * self._size - len(self._held)

    def absorb(self, chunk: list[Any]) -> list[Any]:
        held, size = self._held, self._size
        held += chunk
        whole = len(held) - len(held) % size
        groups = [held[start : start + size] for start in range(0, whole, size)]
        del held[:whole]
        return groups

    def flush(self, n: int) -> list[Any]:
        return [] if self.op.drop_remainder else self._short_batch()

    def _short_batch(self) -> list[Any]:
        held, self._held = self._held, []
        return [held] if held else []


class _TimedBatchStage(_BatchStage):
    """Also closes a batch `timeout` seconds after its first element."""

    def setup(self) -> None:
        super().setup()
        self._timeout = self.op.timeout or 0.0
        self._deadline = self.run.loop.time() + self._timeout  # For a batch from a checkpoint.

    async def _pull(self, n: int) -> list[Any]:
        while not self.out:
            if self._held:
                chunk = await pull_until(self.upstream, self.needs(1), self._deadline)
            else:
                chunk = await self.upstream.pull(self._size)
                self._deadline = self.run.loop.time() + self._timeout
            if not chunk:
                return self._short_batch() if chunk is None or self.may_flush() else []
            self.out = self.absorb(chunk)
        return [self.out.pop()]
