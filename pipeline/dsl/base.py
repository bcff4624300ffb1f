"""What every family of operators builds on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, TypeAlias, TypeVar, TypeVarTuple, cast

from ops.calls import Function
from ops.plan import Epochs, InnerDataset, Op, Plan
from ops.runtime import Label, Scope, Stage, compat

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)
U = TypeVar("U")
Fields = TypeVarTuple("Fields")

Result: TypeAlias = Awaitable[U] | U
"""What a function returns, in the overload after the one for `Awaitable[U]`.

With a bare `U` there, mypy finds that a coroutine fits the two in different ways, and infers `Any`.
"""

OfElement: TypeAlias = Callable[[T], U] | Callable[Concatenate[Any, Any, ...], U]
"""A function of an element, or of a tuple's fields. Only overloads could check the fields."""


class Base(InnerDataset, Generic[T]):
    """Holds a dataset's plan."""

    def __init__(self, op: Op) -> None:
        if not isinstance(op, Op):
            raise TypeError("make a Dataset with a source, such as Dataset.from_iterable(items)")
        self._plan = Plan(op)
        self._op = op
        self._epochs = Epochs(self._plan)

    @classmethod
    def _of(cls, op: Op) -> Dataset[Any]:
        return cast("Dataset[Any]", cls(op))

    def _then(
        self, label: Label, kind: Callable[[Label, tuple[Op, ...], *Fields], Op], *fields: *Fields
    ) -> Dataset[Any]:
        """Add an operator of this `kind`, with these fields."""
        return self._of(kind(label, (self._op,), *fields))

    def _build_inner(self, scope: Scope) -> Stage:
        return self._plan.build_inner(scope)

    def _operators(self) -> Iterable[Op]:
        return self._op.walk()


def declare(operator: str, name: str | None, function: Function | None = None) -> Label:
    """The label of an operator that the user's code is adding right now."""
    named = name is not None
    if name is None:
        name = operator if function is None else f"{operator}({function.name})"
    elif not isinstance(name, str):
        raise TypeError(f"name must be a str, not a {type(name).__name__}")
    frame = compat.calling_frame(1)
    while frame.f_back and frame.f_globals.get("__package__") in ("pipeline", "pipeline.dsl"):
        frame = frame.f_back
    if str(frame.f_globals.get("__package__")).startswith("ops."):
        return Label(operator, name, "", 0, named)  # A stage called us: flat_map(Dataset.range).
    return Label(operator, name, frame.f_code.co_filename, frame.f_lineno, named)
