"""`shard` and `split`: each keeps one part of its input, and trusts other runs to keep the rest.

That is only right if all those runs see the same order. So both refuse an input that may not have.
"""

from itertools import accumulate, compress
from typing import Any

from ops.calls import DROP, Function, Step
from ops.elements.draws import SPAN, digest, draws
from ops.operators.filters import Selection
from ops.operators.indexed.operators import Picking
from ops.operators.slicing import CountingStage
from ops.plan import Op, Picker, Properties, Stride
from ops.runtime import Determinism, Label, Scope, Stage, Varies

_CAUSES = {
    Varies.BY_TIMING: "it is sloppy, or depends on a clock",
    Varies.BY_PROCESS: "it is unseeded, or that of a set",
    Varies.BY_EPOCH: "it is drawn anew for each epoch",
}


def _check_order(label: Label, given: Determinism, harmful: Varies, harm: str, cure: str) -> None:
    """Refuse an order that varies in a `harmful` way, or by timing. Warn of one that might."""
    order = given.order | Varies.BY_TIMING if given.timed_levels else given.order
    for reason, cause in _CAUSES.items():
        if order & reason & (harmful | Varies.BY_TIMING):
            raise ValueError(f"{harm}, as its input's order varies: {cause}. {cure}")
    if given.selection & harmful:
        label.warn(f"{harm}, if a function before it chooses by what random_map drew. {cure}")


class EveryNth(Picking):
    """Keeps one worker's elements, by their position."""

    checks_order = True

    def pass_on(self, given: Determinism) -> Determinism:
        name = self.label.operator
        harm = f"{name} would overlap and lose elements between workers"
        cure = f"{name.title()} earlier, or give it a seed and keep the order deterministic."
        _check_order(self.label, given, Varies.BY_PROCESS, harm, cure)
        return given

    def input_scope(self, scope: Scope) -> Scope:
        above = super().input_scope(scope)
        if scope.path_varies:
            # An inner shuffle is seeded with its outer element's number, which workers disagree on.
            above = above._replace(downstream=(_by_process_too, *above.downstream))
            above.report(self.inputs[0].properties.determinism)
        return above


class Shard(EveryNth):
    """Keeps every `num_shards`-th element, from `index`."""

    num_shards: int
    index: int

    def derive(self, given: Properties) -> Properties:
        part = given.recounted(lambda n: -((self.index - n) // self.num_shards))
        return part._replace(shards=(*given.shards, self.index), share=None)

    def picker(self, scope: Scope, length: int) -> Picker:
        return Stride(range(length)[self.index :: self.num_shards])

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _ShardStage(scope, upstream, self)


def _by_process_too(given: Determinism) -> Determinism:
    return given.adding(Varies.BY_PROCESS) if given.order & Varies.BY_EPOCH else given


class _ShardStage(CountingStage[Shard]):
    def needs(self, n: int) -> int:
        count = self.op.num_shards
        return (self.op.index - self.position) % count + (n - 1) * count + 1

    def absorb(self, chunk: list[Any]) -> list[Any]:
        count = self.op.num_shards
        return chunk[(self.op.index - self.advance(chunk)) % count :: count]


class Split(Op):
    """Keeps the elements whose position hashes into this part's share of all hashes."""

    fractions: list[float]
    part: int
    seed: int

    positional = checks_order = True

    def derive(self, given: Properties) -> Properties:
        return super().derive(given)._replace(splits=given.splits + 1)

    def pass_on(self, given: Determinism) -> Determinism:
        harm = "split by position would leak between the parts"
        cure = "Split before you shuffle, or pass key=."
        _check_order(self.label, given, Varies.BY_EPOCH, harm, cure)
        return given

    def hashing(self) -> tuple[int, range]:
        """The key of the hash, and the hashes that are this part's."""
        totals = [0, *accumulate(self.fractions)]
        low, high = (int(total / totals[-1] * SPAN) for total in totals[self.part : self.part + 2])
        return digest((self.seed, self.properties.splits - 1)), range(low, high)

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        return _SplitStage(scope, upstream, self)


class _SplitStage(CountingStage[Split]):
    def setup(self) -> None:
        self._key, self._share = self.op.hashing()

    def absorb(self, chunk: list[Any]) -> list[Any]:
        hashes = draws(self._key, self.advance(chunk), len(chunk))
        kept = (hashes >= self._share.start) & (hashes < self._share.stop)
        return list(compress(chunk, kept.tolist()))


class SplitByKey(Selection, Split):
    """Hashes each element's key instead, and so is right in any order."""

    key: Function

    positional = checks_order = False
    pass_on = Op.pass_on

    def step(self) -> Step:
        return _SplitStep(self)


class _SplitStep(Step):
    kind = "general"

    def __init__(self, op: SplitByKey) -> None:
        super().__init__(op.key, "auto", op.label)
        self._key, self._share = op.hashing()

    def finish(self, element: Any, result: Any) -> Any:
        return element if digest((self._key, result)) in self._share else DROP
