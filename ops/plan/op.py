"""`Op`: one operator of a plan, as immutable data."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

from ops.plan.describe import describe_all
from ops.plan.kept import Kept
from ops.plan.picking import ENDLESS, Picker, Stride
from ops.plan.properties import UNKNOWN, Properties, union
from ops.runtime import DETERMINISTIC, Determinism, Label, Scope, Stage, Varies

_NOTHING_KNOWN = Properties()
_frozen = dataclasses.dataclass(frozen=True, eq=False, repr=False)
_dataclasses: set[type] = set()
_making_dataclasses = threading.RLock()


def tuning() -> Any:
    """Mark a field that decides only how the work is done, and so may change on resuming."""
    return dataclasses.field(metadata={"role": "tuning"})


def opaque() -> Any:
    """Mark a field that is neither shown nor compared, such as the user's data."""
    return dataclasses.field(metadata={"role": "opaque"})


@dataclass_transform(
    eq_default=False, frozen_default=True, field_specifiers=(tuning, opaque, dataclasses.field)
)
class _FrozenDataclass:
    """Makes each subclass a frozen dataclass, which is equal only to itself.

    That takes a millisecond, and a program uses few of the operators. So it is put off from
    `import pipeline` until the class has its first instance.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls not in _dataclasses:
            with _making_dataclasses:
                for each in reversed(cls.__mro__):
                    if issubclass(each, Op) and each not in _dataclasses:
                        _dataclasses.add(_frozen(each))
        return object.__new__(cls)


class Op(_FrozenDataclass):
    """An operator with its arguments. It states its properties, and builds its own stage.

    A subclass is a frozen dataclass. Its fields are what a checkpoint must agree with, except
    those marked as `tuning` or `opaque`. A *composite* operator does its work in several parts:
    it `expand`s into a chain of *primitives*, of which it is itself the last.
    """

    label: Label = opaque()
    inputs: tuple[Op, ...] = opaque()
    properties: Properties = dataclasses.field(init=False, metadata={"role": "opaque"})

    one_to_one: ClassVar[bool] = False
    """Whether it gives an element for each that it takes, in the same order, in each pass."""
    keeps_elements: ClassVar[bool] = False
    """Whether the elements that it gives are among those that it takes, unchanged."""
    positional: ClassVar[bool] = False
    """Whether it only picks, repeats or reorders elements, without looking at them."""
    picks_positions: ClassVar[bool] = False
    """Whether it has a `picker`, or is a source that can be read at any position."""
    keeps_columns: ClassVar[bool] = False
    """Whether it can work on blocks of columns, or is a source that can give them."""
    makes_columns: ClassVar[bool] = False
    """Whether the blocks that it can give begin here, though it has an input."""
    selects_by_value: ClassVar[bool] = False
    """Whether what an element holds decides if, and where, it comes out."""
    checks_order: ClassVar[bool] = False
    """Whether `pass_on` may refuse, and so must hear of each inner dataset that opens upstream."""
    has_inner_datasets: ClassVar[bool] = False
    holds_data: ClassVar[bool] = False
    """Whether it is a source of a user's object, for which its `arguments` cannot stand."""
    opens_inputs: ClassVar[bool] = False
    """Whether its stage builds its inputs when it needs them, rather than `lower` getting them."""

    def __post_init__(self) -> None:
        feeds = [each.properties for each in self.feeds]
        given = union(feeds) if feeds else _NOTHING_KNOWN
        derived = self.derive(given)
        if (determinism := self.pass_on(given.determinism)) is not derived.determinism:
            derived = derived._replace(determinism=determinism)
        countable = derived.cardinality != UNKNOWN and derived.cardinality < ENDLESS
        indexed = self.picks_positions and countable and (given.indexed or not feeds)
        columns = self.keeps_columns and (given.columns or self.makes_columns or not feeds)
        if (indexed, columns) != (derived.indexed, derived.columns):
            derived = derived._replace(indexed=indexed, columns=columns)
        if (share := derived.share) and (size := self.inputs_per_output()):
            derived = derived._replace(share=share._replace(step=share.step * size))
        object.__setattr__(self, "properties", derived)

    def derive(self, given: Properties) -> Properties:
        """The output's properties, but for determinism. Several inputs are `given` as a union.

        By default, nothing is known of the elements and their number but what the flags imply.
        """
        given = given if self.one_to_one else given.with_count(UNKNOWN)
        return given if self.keeps_elements or self.positional else given.with_spec(None)

    def pass_on(self, given: Determinism) -> Determinism:
        """The output's determinism. See `PassOn`."""
        if given is DETERMINISTIC or self.one_to_one:
            return given
        if given.timed_levels:  # Which rows come out, or in which order, now depends on the cuts.
            given = given.adding(Varies.BY_TIMING)
        return given.selected() if self.selects_by_value else given

    def picker(self, scope: Scope, length: int) -> Picker:
        """Which positions it gives of indexed inputs that are so long together. By default, all."""
        return Stride(range(length))

    def inputs_per_output(self) -> int | None:
        """How many consecutive inputs make each output, if that is fixed and nothing else is kept.

        Its stage could then be started afresh between any two outputs, with the same results.
        """
        return None

    def expand(self) -> Op:
        """This operator, with the primitives that prepare its input put in front of it."""
        return self

    def rewrite(self, enabled: frozenset[str]) -> Op:
        """A faster operator with the same results, if one of the `enabled` rewrites finds one."""
        return self

    def input_scope(self, scope: Scope) -> Scope:
        """The scope of the inputs, given this operator's."""
        if scope.downstream or self.checks_order:
            return scope._replace(downstream=(self.pass_on, *scope.downstream))
        return scope

    def lower(self, scope: Scope, *inputs: Any, **_: Any) -> Stage:
        """A new stage for this operator. An override takes one argument for each of `feeds`."""
        raise NotImplementedError

    @property
    def feeds(self) -> tuple[Op, ...]:
        """The inputs whose elements it takes. Any others are branches, to which it gives them."""
        return self.inputs

    def origin(self) -> Op:
        """The nearest operator, from this one up, that does more than work on one input's output.

        That is a source, one with several inputs, or one that `makes_columns`.
        """
        op = self
        while len(op.feeds) == 1 and not op.makes_columns:
            [op] = op.feeds
        return op

    @property
    def kept(self) -> Kept | None:
        """Its field that outlives a run, if it has one."""
        return next((value for value in vars(self).values() if isinstance(value, Kept)), None)

    def listed(self) -> Sequence[Any]:
        """Its elements, if it is a source that holds them in a list or the like."""
        return ()

    def listed_columns(self) -> list[Sequence[Any]]:
        """As `listed`, but if its elements are tuples or dicts cut from lists, each of those."""
        return [self.listed()]

    def wrapped(self) -> Iterable[Op]:
        """The operators of a `Dataset` that it reads as it would any iterable."""
        return ()

    def cannot_be_saved(self) -> bool:
        """Whether it is known to read an iterator whose position no checkpoint can hold."""
        return False

    def arguments(self) -> dict[str, Any]:
        """What decides the results, by name. A subclass may add what stands for an opaque field."""
        return self.values(None)

    def settings(self) -> dict[str, Any]:
        """What decides only how the work is done, by name."""
        return self.values("tuning")

    def why_rows(self) -> str | None:
        """For `explain`: why it takes rows, if it does, from an input that could give blocks."""
        return f"{self.label.operator} takes them one by one"

    def explained(self) -> tuple[list[Label], list[str]]:
        """For `explain`: the operators that run here, and the details to show after them."""
        shown = describe_all(self.arguments() | self.settings())
        return [self.label], [f"{key}={_unquoted(text)}" for key, text in shown.items()]

    def values(self, role: str | None) -> dict[str, Any]:
        """The fields that are marked as `role`."""
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if f.metadata.get("role") == role}

    def with_inputs(self, *inputs: Op) -> Self:
        """This operator over other inputs, which leave its properties as they are."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), inputs=inputs)
        return other

    def walk(self, skip: Callable[[Op], bool] | None = None) -> Iterator[Op]:
        """Every operator of the plan that ends here, inputs first, but those at or above a `skip`.

        Like all that goes through a plan it does not recurse, as plans can be very long.
        """
        stack: list[tuple[Op, bool]] = [(self, False)]
        while stack:
            op, inputs_done = stack.pop()
            if inputs_done:
                yield op
            elif skip is None or not skip(op):
                stack += [(op, True), *[(each, False) for each in reversed(op.inputs)]]


class ColumnSource(Op):
    """A source that may be able to give blocks of columns, as its `keeps_columns` says."""

    def lower_to_blocks(self, scope: Scope) -> Stage:
        """As `lower`, for a stage whose elements are blocks, none of them empty."""
        raise NotImplementedError


class StandIn(Op):
    """What a rewrite puts in place of one operator, to give the same results in another way."""

    parts: tuple[Op] = opaque()

    runs: ClassVar[str]
    """For `explain`: that way, in a few words."""

    def derive(self, given: Properties) -> Properties:
        return self.parts[0].properties

    def pass_on(self, given: Determinism) -> Determinism:
        return self.parts[0].pass_on(given)

    def input_scope(self, scope: Scope) -> Scope:
        return self.parts[0].input_scope(scope)

    def explained(self) -> tuple[list[Label], list[str]]:
        labels, details = self.parts[0].explained()
        return labels, [*details, self.runs]


def _unquoted(text: str) -> str:
    return text[1:-1] if text[0] == "'" and text[1:-1].isidentifier() else text
