"""`shuffle` and `split`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, TypeVar

from ops.elements.draws import SPAN, digest
from ops.operators.filters import SplitStep
from ops.operators.shuffle import Shuffle
from ops.operators.slicing import SplitByPosition
from ops.runtime.run import Scope
from ops.runtime.seed import Seed
from ops.runtime.stage import Source, Stage
from pipeline.dsl import checks
from pipeline.dsl.base import Base
from pipeline.plan import INFINITE, UNKNOWN, Order, declare, over

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)

_ALL = 2**62


class Randomness(Base[T]):
    def shuffle(
        self,
        buffer_size: int,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> Dataset[T]:
        """Draw each element uniformly from the next `buffer_size` that have not come out yet.

        A buffer of `cardinality()`, even if that is `UNKNOWN`, shuffles the whole input. The
        order depends on the seed, the epoch and the pass of `repeat`, and never on timing.

        >>> sorted(Dataset.range(4).shuffle(4, seed=7))
        [0, 1, 2, 3]
        """
        size = checks.integer("buffer_size", buffer_size)
        if size == INFINITE or (size == UNKNOWN and self._node.cardinality == INFINITE):
            raise ValueError("cannot shuffle the whole of an endless dataset: give a buffer_size")
        if size != UNKNOWN:
            checks.integer("buffer_size", size, least=1)
        drawn, shards = Seed(checks.optional_integer("seed", seed)), self._node.shards
        renew = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            key = drawn.key(scope, "shuffle", shards, renew=renew)
            return Shuffle(scope, source(scope), _ALL if size == UNKNOWN else min(size, _ALL), key)

        return self._then(
            declare("shuffle", name),
            build,
            arguments={"buffer_size": size, "seed": drawn.given, "reshuffle": renew},
            order=self._node.order | Order.random(drawn, renew=renew),
            kept=drawn,
            positional=True,
        )

    def split(
        self,
        fractions: Sequence[float],
        *,
        key: Callable[..., Any] | None = None,
        seed: int = 0,
        name: str | None = None,
    ) -> tuple[Dataset[T], ...]:
        """Disjoint datasets that together hold every element, in about these proportions.

        An element's part follows from a fixed hash of `seed` and its `key(element)`, or else
        its position. Without `key` it refuses an input whose order changes between epochs, as
        elements would move between the parts. Each part reads the whole input by itself.

        >>> train, test = Dataset.range(100).split([0.8, 0.2])
        >>> sorted([*train, *test]) == list(range(100))
        True
        """
        shares = [checks.real("fractions", fraction) for fraction in fractions]
        if not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise ValueError(f"fractions must add up to 1, but {shares} add up to {sum(shares):g}")
        if key is None and self._node.order & Order.BY_EPOCH:
            raise ValueError(
                "split by position would leak between the parts, as its input's order changes "
                "between epochs. Split before you shuffle, or pass key=."
            )
        seed, label = checks.integer("seed", seed), declare("split", name)
        function = None if key is None else checks.function("key", key)
        # A part that is split again must not meet the hashes that chose its elements.
        salt = digest((seed, sum(node.label.operator == "split" for node in self._node.walk())))
        totals = list(accumulate(shares))
        bounds = [0, *[int(total / totals[-1] * SPAN) for total in totals]]

        def part(index: int, share: range) -> Dataset[T]:
            arguments = {"fractions": shares, "part": index, "seed": seed}
            if function is not None:
                step = SplitStep(function, "auto", label, seed=salt, share=share)
                return self._step(step, arguments=arguments, cardinality=UNKNOWN)
            build = over(SplitByPosition, salt, share)
            return self._then(
                label, build, arguments=arguments, cardinality=UNKNOWN, positional=True
            )

        return tuple([part(i, range(low, high)) for i, (low, high) in enumerate(pairwise(bounds))])
