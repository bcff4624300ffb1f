"""What every family of operators builds on."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from ops.calls.functions import Function
from ops.calls.steps import Step
from ops.elements import structure
from ops.elements.spec import Spec
from ops.remote.pool import Remote
from ops.runtime.meter import Label
from ops.runtime.run import Scope
from ops.runtime.seed import Seed
from ops.runtime.stage import Recipe, Stage
from pipeline import compiler
from pipeline.plan import Build, Node, Order
from pipeline.stream import Epochs

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)

Executor = Literal["auto", "inline", "thread"]
AnyExecutor = Executor | Remote
Resume = Literal["replay", "live"] | None


class Base(Recipe, Generic[T]):
    """Holds a dataset's plan."""

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("make a Dataset with a source, such as Dataset.from_iterable(items)")
        self._node = node
        self._epochs = Epochs()

    @classmethod
    def _of(cls, node: Node) -> Dataset[Any]:
        return cast("Dataset[Any]", cls(node))

    @cached_property
    def _compiled(self) -> Node:
        return compiler.optimize(self._node)

    def _build(self, scope: Scope) -> Stage[Any]:
        if scope.run.repeats:
            scope.run.repeats = all(map(_repeats, self._node.walk()))
        return compiler.build(self._compiled, "inner", scope._replace(nested=True))

    def _outline(self) -> list[str]:
        return self._node.outline()

    def _then(self, label: Label, build: Build | None, **fields: Any) -> Dataset[Any]:
        """Add an operator. What `fields` does not say of its output is as for its input."""
        node = self._node
        inherited = {
            "inputs": (node,),
            "cardinality": node.cardinality,
            "spec": node.spec,
            "rows": None if "spec" in fields else node.rows,
            "order": node.order,
            "shards": node.shards,
        }
        return self._of(Node(label, build, **inherited | fields))

    def _step(self, step: Step, **fields: Any) -> Dataset[Any]:
        """Add an operator that is one step, and so can be fused with its neighbours."""
        return self._then(step.label, None, steps=(step,), **fields)


def _repeats(node: Node) -> bool:
    """Whether the operator, declared again in another process, would give the same elements."""
    unseeded = isinstance(node.kept, Seed) and node.kept.given is None
    timed = node.label.operator == "batch" and node.tuning["timeout"] is not None
    return not (unseeded or timed or node.order & Order.BY_PROCESS)


def own(
    function: Callable[[Any], Any], label: Label, kind: type[Step] = Step, *, paired: bool = False
) -> Step:
    """The step for a cheap function of ours."""
    return kind(Function(function, unpack=False), "inline", label, paired=paired)


def finite(cardinality: int, count: Callable[[int], int]) -> int:
    """`count(cardinality)`, unless that is infinite or unknown, which it then stays."""
    return count(cardinality) if cardinality >= 0 else cardinality


def reshaped(spec: Any, change: Callable[[tuple[int | None, ...]], Any]) -> Any:
    """The spec with `change` applied to every shape that is known."""

    def reshape(leaf: Spec | None) -> Spec | None:
        if leaf is None or leaf.shape is None:
            return leaf
        return Spec(change(leaf.shape), leaf.dtype)

    return structure.map_leaves(reshape, spec)
