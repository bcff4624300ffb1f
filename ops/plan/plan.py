"""A whole plan, and what is worked out from it once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from ops.plan.compiler import REWRITES, compile_plan
from ops.plan.lowering import build
from ops.plan.op import Op
from ops.plan.seed import Seed
from ops.runtime import Scope, Stage, Varies


class Plan:
    """The operator `root` and all that feed it."""

    def __init__(self, root: Op) -> None:
        self.root = root
        self._compiled: dict[frozenset[str], Op] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Inputs first: pickle has then met each operator's inputs already, and need not recurse.
        return _plan_of_last, (list(self.root.walk()),)

    def compiled(self, rewrites: frozenset[str] = REWRITES) -> Op:
        """The root of the plan that runs."""
        if rewrites not in self._compiled:
            self._compiled[rewrites] = compile_plan(self.root, rewrites)
        return self._compiled[rewrites]

    def seeds(self) -> list[Seed]:
        """Those of its random operators."""
        return [op.kept for op in self.root.walk() if isinstance(op.kept, Seed)]

    def build_inner(self, scope: Scope) -> Stage:
        """The graph of this plan, as an inner dataset of the stage at `scope`."""
        if scope.downstream:
            determinism = self.root.properties.determinism
            # A seed that was drawn during this run will be drawn again in the next.
            seeds = drawn_seeds(self.root.walk()) if determinism.order & Varies.BY_PROCESS else []
            if any(seed.made_at > scope.run.started_at for seed in seeds):
                determinism = determinism.adding(Varies.BY_EPOCH)
            scope.report(determinism)
        return build(self.compiled(scope.rewrites), "inner", scope._replace(nested=True))


def drawn_seeds(ops: Iterable[Op]) -> list[Seed]:
    """Those of the operators that were given none, then those of the datasets that they wrap."""
    every = list(ops)
    for op in every:  # It grows meanwhile.
        every += op.wrapped()
    return [op.kept for op in every if isinstance(op.kept, Seed) and op.kept.given is None]


def _plan_of_last(ops: list[Op]) -> Plan:
    return Plan(ops[-1])


class InnerDataset(ABC):
    """What a stage can build a graph from: a `Dataset`, whose users must not see these methods."""

    @abstractmethod
    def _build_inner(self, scope: Scope) -> Stage:
        """A new graph, as an inner dataset of the stage at `scope`."""

    def _operators(self) -> Iterable[Op]:
        """Those that a checkpoint must agree with, inputs first."""
        return ()
