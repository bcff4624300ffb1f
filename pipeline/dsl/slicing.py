"""The operators that choose, number or repeat elements by their position."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ops.elements.spec import Spec
from ops.operators.sequence import Repeat
from ops.operators.slicing import Enumerate, Shard, Skip, Take
from ops.runtime.run import Scope
from ops.runtime.stage import Source, Stage
from pipeline.dsl import checks
from pipeline.dsl.base import Base, finite
from pipeline.plan import INFINITE, UNKNOWN, Order, declare, over

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)

_ALL = 2**63


class Slicing(Base[T]):
    def take(self, count: int, name: str | None = None) -> Dataset[T]:
        """Keep the first `count` elements, or all of them if there are fewer or it is -1.

        Work upstream is stopped once the last one is out, so the input may be endless. Unless
        a stage upstream is concurrent, no function is called for an element beyond it.

        >>> list(Dataset.counter().take(3))
        [0, 1, 2]
        """
        count = checks.integer("count", count, least=-1)
        cardinality = self._node.cardinality
        if count >= 0 and cardinality != UNKNOWN:
            cardinality = count if cardinality == INFINITE else min(count, cardinality)

        def build(scope: Scope, source: Source) -> Stage[Any]:
            if count < 0:
                return Take(scope, source(scope), _ALL)
            return Take(scope, source(scope._replace(frugal=True)), count)

        return self._then(
            declare("take", name),
            build,
            arguments={"count": count},
            cardinality=cardinality,
            positional=True,
        )

    def skip(self, count: int, name: str | None = None) -> Dataset[T]:
        """Drop the first `count` elements, or all of them if it is -1.

        >>> list(Dataset.range(5).skip(3))
        [3, 4]
        """
        count = checks.integer("count", count, least=-1)
        cardinality = finite(self._node.cardinality, lambda n: max(0, n - count))
        return self._then(
            declare("skip", name),
            over(Take, 0) if count < 0 else over(Skip, count),
            arguments={"count": count},
            cardinality=0 if count < 0 else cardinality,
            positional=True,
        )

    def repeat(self, count: int | None = None, name: str | None = None) -> Dataset[T]:
        """Run the input `count` times, or endlessly if it is `None` or -1.

        Each pass starts afresh and is shuffled anew. An endless repeat ends at an empty pass.

        >>> list(Dataset.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        count = None if count == -1 else checks.optional_integer("count", count, least=-1)
        cardinality = self._node.cardinality
        if count == 0 or cardinality == 0:
            cardinality = 0
        else:
            cardinality = INFINITE if count is None else finite(cardinality, count.__mul__)
        return self._then(
            declare("repeat", name),
            lambda scope, source: Repeat(scope, source, count),
            arguments={"count": count},
            cardinality=cardinality,
            positional=True,
        )

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Dataset[T]:
        """Keep every `num_shards`-th element, from `index`: one worker's share.

        It refuses an input whose order is unseeded or sloppy, as workers would overlap. A
        failed element uses a position, and its error is raised in every shard.

        >>> list(Dataset.range(8).shard(3, 1))
        [1, 4, 7]
        """
        num_shards = checks.integer("num_shards", num_shards, least=1)
        index = checks.integer("index", index, least=0)
        if index >= num_shards:
            raise ValueError(f"index must be below num_shards={num_shards}, not {index}")
        if self._node.order & Order.BY_PROCESS:
            raise ValueError(
                "shard needs the same order in every worker, but its input's order is unseeded "
                "or sloppy. Shard earlier, or give the shuffle a seed and keep the order "
                "deterministic."
            )
        return self._then(
            declare("shard", name),
            over(Shard, num_shards, index),
            arguments={"num_shards": num_shards, "index": index},
            cardinality=finite(self._node.cardinality, lambda n: -((index - n) // num_shards)),
            shards=(*self._node.shards, index),
            positional=True,
        )

    def enumerate(self, start: int = 0, name: str | None = None) -> Dataset[tuple[int, T]]:
        """Give `(number, element)`. As in tf.data, a failed element uses up its number.

        >>> list(Dataset.from_iterable("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        start = checks.integer("start", start)
        return self._then(
            declare("enumerate", name),
            over(Enumerate, start),
            arguments={"start": start},
            spec=(Spec((), np.int64), self._node.spec),
        )
