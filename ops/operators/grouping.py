"""`group_by_window` and `bucket_by_sequence_length`: composites that gather elements by key."""

import bisect
import contextlib
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from ops.calls import Function, Keyed, KeyStep, SizedMapStage, Step
from ops.calls.steps import new_record
from ops.elements import pad, stack
from ops.elements.padding import Side
from ops.operators.batch import is_heavy, padded_spec
from ops.operators.flat_map import FlatMapStage
from ops.operators.inner_datasets import OpenStep, inner_scope
from ops.operators.stepwise import Apply
from ops.operators.unbatch import Measured, MeasureStep
from ops.plan import INFINITE, UNKNOWN, Op, Properties
from ops.runtime import Arrivals, ChunkStage, Scope, Snapshot, Stage, State

Group = tuple[Any, list[Any]]
"""A key and its elements, as `reduce_func` gets them."""


class Member(NamedTuple):
    """An element with its key, and the size at which its group is full."""

    size: int
    keyed: Keyed


class _MemberStep(Step):
    gives = Member


class _SizeStep(_MemberStep):
    """A step whose function gives the size for a `Keyed` element."""

    kind = "general"

    def finish(self, element: Keyed, result: Any) -> Member:
        if operator.index(result) < 1:
            raise ValueError(f"window_size_func must return at least 1, not {result}")
        return Member(result, element)


class GroupByWindow(Op):
    """Gives the elements of `reduce_func(key, window)` for each full window."""

    key_func: Function
    reduce_func: Function
    window_size: int | None
    window_size_func: Function | None

    selects_by_value = has_inner_datasets = True

    def expand(self) -> Op:
        part = self.label.for_part
        if self.window_size_func is None:
            sizes = _MemberStep.ours(self._member, part("size"), takes=Keyed)
        else:
            function = self.window_size_func.on_field("key")
            sizes = _SizeStep(function, "auto", part("size"), takes=Keyed)
        keyed = Apply.after(self.inputs[0], KeyStep(self.key_func, "auto", part("key")))
        return self.with_inputs(GroupByKey(part("group"), (Apply.after(keyed, sizes),), False))

    def _member(self, keyed: Keyed) -> Member:
        return new_record(Member, (self.window_size, keyed))

    def lower(self, scope: Scope, groups: Stage) -> Stage:
        step = OpenStep(self.reduce_func.on_all_fields(), "auto", self.label, None)
        return FlatMapStage(inner_scope(scope, self), groups, step)


class BucketBySequenceLength(Op):
    """Makes a padded batch of each full bucket."""

    element_length_func: Function
    boundaries: list[int]
    sizes: list[int]
    padded_shapes: Any
    padding_values: Any
    pad_to_bucket_boundary: bool
    no_padding: bool
    drop_remainder: bool
    side: Side = "right"

    selects_by_value = True

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"side": None if self.side == "right" else self.side}

    def derive(self, given: Properties) -> Properties:
        given = given.with_count(INFINITE if given.cardinality == INFINITE else UNKNOWN)
        return given.with_spec(padded_spec(given.spec, self.padded_shapes, None))

    def expand(self) -> Op:
        part = self.label.for_part
        lengths = MeasureStep(self.element_length_func, "auto", part("length"))
        buckets = _MemberStep.ours(self._assign, part("bucket"), takes=Measured)
        members = Apply.after(Apply.after(self.inputs[0], lengths), buckets)
        return self.with_inputs(GroupByKey(part("group"), (members,), self.drop_remainder))

    def lower(self, scope: Scope, groups: Stage) -> Stage:
        step = Step.ours(self._collate, self.label)
        return SizedMapStage(scope, groups, step, lambda group: is_heavy(group[1]))

    def _assign(self, measured: Measured) -> Member:
        bucket = bisect.bisect_right(self.boundaries, measured.length)
        if self.pad_to_bucket_boundary and bucket == len(self.boundaries):
            raise ValueError(
                f"with pad_to_bucket_boundary, the length {measured.length} must be below the last "
                f"of bucket_boundaries={self.boundaries}"
            )
        keyed = new_record(Keyed, (bucket, measured.element))
        return new_record(Member, (self.sizes[bucket], keyed))

    def _collate(self, group: Group) -> Any:
        bucket, elements = group
        if self.no_padding:
            return stack(elements)
        least = self.boundaries[bucket] - 1 if self.pad_to_bucket_boundary else None
        return pad(elements, self.padded_shapes, self.padding_values, least, side=self.side)


class GroupByKey(Op):
    """Takes `Member`s, and gives each `Group` as it becomes full."""

    drop_remainder: bool

    selects_by_value = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _GroupByKeyStage(scope, upstream, self)


class _GroupByKeyStage(ChunkStage[GroupByKey]):
    saved = ("out", "_groups")
    how_to_hold_less = "group with window_by_time, which does not wait for ever on a rare key"

    def setup(self) -> None:
        self._groups: dict[Hashable, list[Any]] = {}
        self._since_full = 0
        """How many elements have come since a group was last full. As many more are asked for."""
        self._arrivals: Arrivals | None = None

    def held(self) -> int:
        return self._arrivals.span if self._arrivals and self._groups else len(self._groups)

    @property
    def buffered(self) -> int:
        return sum(map(len, self._groups.values()))

    def needs(self, n: int) -> int:
        return n if self.scope.on_demand else n + self._since_full

    def absorb(self, chunk: list[Member]) -> list[Group]:
        groups, full = self._groups, []
        if self._arrivals is None and self.run.tracker is not None:
            self._arrivals = Arrivals(groups)
        arrivals = self._arrivals
        for size, (key, element) in chunk:
            group = groups.setdefault(key, [])
            group.append(element)
            if arrivals is not None:
                arrivals.add(key)
            if len(group) >= size:
                full.append((key, groups.pop(key)))
                if arrivals is not None:
                    arrivals.empty(key)
        self._since_full = 0 if full else self._since_full + len(chunk)
        return full

    def flush(self, n: int) -> list[Group]:
        if self.op.drop_remainder:
            return []
        groups, self._groups = self._groups, {}
        with contextlib.suppress(TypeError):  # Keys that have no order go in order of arrival.
            return sorted(groups.items())
        return list(groups.items())

    def save(self, snapshot: Snapshot) -> State:
        groups = {key: group[:] for key, group in self._groups.items()}
        return super().save(snapshot) | {"groups": groups}
