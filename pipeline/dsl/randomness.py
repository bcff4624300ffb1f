"""`shuffle` and `split`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ops.operators.partition import Split, SplitByKey
from ops.operators.shuffle import Shuffle
from ops.plan import INFINITE, UNKNOWN, Seed
from pipeline.dsl import checks
from pipeline.dsl.base import Base, T, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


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
        if size == INFINITE or (size == UNKNOWN and self._op.properties.cardinality == INFINITE):
            raise ValueError("cannot shuffle the whole of an endless dataset: give a buffer_size")
        if size != UNKNOWN:
            checks.integer("buffer_size", size, least=1)
        renews = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        drawn = Seed(checks.optional_integer("seed", seed), renews)
        return self._then(declare("shuffle", name), Shuffle, size, drawn)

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
        its position. Without `key` it refuses an input whose order changes between epochs, or
        that of an inner dataset as it opens, as elements would move between the parts. Each part
        reads the whole input by itself.

        >>> train, test = Dataset.range(100).split([0.8, 0.2])
        >>> sorted([*train, *test]) == list(range(100))
        True
        """
        shares = [checks.real("fractions", fraction) for fraction in fractions]
        if not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise ValueError(f"fractions must add up to 1, but {shares} add up to {sum(shares):g}")
        seed, label = checks.integer("seed", seed), declare("split", name)
        function = checks.optional_function("key", key)
        parts = [(shares, part, seed) for part in range(len(shares))]
        if function is None:
            return tuple([self._then(label, Split, *part) for part in parts])
        return tuple([self._then(label, SplitByKey, *part, function) for part in parts])
