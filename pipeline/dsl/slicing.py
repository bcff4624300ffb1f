"""The operators that choose, number, repeat or shuffle elements by their position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ops.operators.distribute import Distribute
from ops.operators.partition import Shard, Split, SplitByKey
from ops.operators.sequence import Repeat
from ops.operators.shuffle import Permute, Shuffle
from ops.operators.slicing import Enumerate, Skip, Take
from ops.plan import INFINITE, UNKNOWN, Op, Rank, Remainder, Seed
from ops.runtime import Label, Varies
from pipeline.dsl import checks
from pipeline.dsl.base import Base, OfElement, T, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class Slicing(Base[T]):
    _cut_by: type[Op] | None = None
    """Which of `Take` and `Skip` was last made from this dataset, if that is reshuffled."""

    def take(self, count: int, name: str | None = None) -> Dataset[T]:
        """Keep the first `count` elements, or all of them if there are fewer or it is -1.

        Work upstream is stopped once the last one is out, so the input may be endless. Unless
        a stage upstream is concurrent, no function is called for an element beyond it.

        >>> list(Dataset.counter().take(3))
        [0, 1, 2]
        """
        return self._cut(declare("take", name), Take, count)

    def skip(self, count: int, name: str | None = None) -> Dataset[T]:
        """Drop the first `count` elements, or all of them if it is -1.

        >>> list(Dataset.range(5).skip(3))
        [3, 4]
        """
        return self._cut(declare("skip", name), Skip, count)

    def _cut(self, label: Label, kind: type[Take | Skip], count: int) -> Dataset[T]:
        count = checks.integer("count", count, least=-1)
        if count > 0 and self._op.properties.determinism.order & Varies.BY_EPOCH:
            if self._cut_by not in (None, kind):
                label.warn(
                    "take and skip are both made from one dataset that is reshuffled in each "
                    "epoch, so what one holds out, the other gives in another epoch. Use split "
                    "before the shuffle, or pass reshuffle_each_iteration=False."
                )
            self._cut_by = kind
        return self._then(label, kind, count)

    def repeat(self, count: int | None = None, name: str | None = None) -> Dataset[T]:
        """Run the input `count` times, or endlessly if it is `None` or -1.

        Each pass starts afresh and is shuffled anew. An endless repeat ends at an empty pass.

        >>> list(Dataset.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        count = None if count == -1 else checks.optional_integer("count", count, least=-1)
        return self._then(declare("repeat", name), Repeat, count)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Dataset[T]:
        """Keep every `num_shards`-th element, from `index`: one worker's share.

        It refuses an input whose order is unseeded, sloppy or cut by a clock, or that of an inner
        dataset as it opens, as workers would overlap. A failed element uses a position, and its
        error is raised in every shard.

        >>> list(Dataset.range(8).shard(3, 1))
        [1, 4, 7]
        """
        num_shards = checks.integer("num_shards", num_shards, least=1)
        index = checks.integer("index", index, least=0)
        if index >= num_shards:
            raise ValueError(f"index must be below num_shards={num_shards}, not {index}")
        shard = self._then(label := declare("shard", name), Shard, num_shards, index)
        if shard.cardinality() == 0:
            label.warn(
                f"Shard {index} of {num_shards} is empty, as its input has only "
                f"{self._op.properties.cardinality} elements. Use fewer shards, or shard later, "
                "such as the records rather than their files."
            )
        return shard

    def distribute(
        self, num_ranks: int, rank: int, *, remainder: Remainder = "drop", name: str | None = None
    ) -> Dataset[T]:
        """Deal the elements out as `shard` does, but so that every rank gets the same number.

        `remainder` is for the elements that do not go round: "drop" leaves them out, "pad" starts
        again from the first element, and "keep" gives them to the first ranks only. From here on,
        `random_map` goes by an element's position in the whole, whatever the number of ranks, until
        an operator drops or reorders elements.

        If the input is indexed, and only `map`, `random_map`, `batch`, `padded_batch` and
        `prefetch` follow, a snapshot of any one rank resumes on any number of ranks and with any
        batch size. They share out the rest, given that all had read equally many elements. That
        excludes `deterministic=False`, `on_error` and a batch's `timeout`.

        >>> [list(Dataset.range(7).distribute(3, rank)) for rank in range(3)]
        [[0, 3], [1, 4], [2, 5]]
        >>> [list(Dataset.range(7).distribute(3, rank, remainder="pad")) for rank in range(3)]
        [[0, 3, 6], [1, 4, 0], [2, 5, 1]]
        """
        num_ranks = checks.integer("num_ranks", num_ranks, least=1)
        rank = checks.integer("rank", rank, least=0)
        if rank >= num_ranks:
            raise ValueError(f"rank must be below num_ranks={num_ranks}, not {rank}")
        checks.one_of("remainder", remainder, ("drop", "pad", "keep"))
        label = declare("distribute", name)
        share = self._then(label, Distribute, Rank(num_ranks, rank, remainder))
        if share.cardinality() == 0 and (whole := self._op.properties.cardinality):
            label.warn(
                f"Rank {rank} of {num_ranks} gets nothing, as the input has only {whole} elements. "
                'Pass remainder="pad", or distribute later, such as the records rather than their '
                "files."
            )
        return share

    def enumerate(self, start: int = 0, name: str | None = None) -> Dataset[tuple[int, T]]:
        """Give `(number, element)`. As in tf.data, a failed element uses up its number.

        >>> list(Dataset.from_iterable("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        return self._then(declare("enumerate", name), Enumerate, checks.integer("start", start))

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
        *,
        block_size: int | None = None,
    ) -> Dataset[T]:
        """Give the elements in a random order: all of them, or those within a buffer.

        Without `buffer_size`, a finite, indexed dataset is permuted in full, in no time or memory.
        `block_size` permutes blocks of that many neighbours, and then the elements of 16 blocks
        at a time, which suits row groups and object stores.

        With it, each element is drawn uniformly from the next `buffer_size` that have not come
        out yet. A buffer of `cardinality()`, even if that is `UNKNOWN`, holds the whole input.

        The order depends on the seed, the epoch and the pass of `repeat`, and never on timing.

        >>> list(Dataset.range(10**12).shuffle(seed=7).take(2))
        [957191469893, 430763586156]
        >>> sorted(Dataset.from_iterable("abc").shuffle(100, seed=7))
        ['a', 'b', 'c']
        """
        renews = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        drawn = Seed(checks.optional_integer("seed", seed), renews)
        block_size = checks.optional_integer("block_size", block_size, least=1)
        if buffer_size is None:
            _check_can_be_permuted(self._op)
            return self._then(declare("shuffle", name), Permute, block_size, drawn)
        if block_size is not None:
            raise ValueError("block_size is for a shuffle with no buffer: leave out buffer_size")
        size = checks.integer("buffer_size", buffer_size)
        if size == INFINITE or (size == UNKNOWN and self._op.properties.cardinality == INFINITE):
            raise ValueError("cannot shuffle the whole of an endless dataset: give a buffer_size")
        if size != UNKNOWN:
            checks.integer("buffer_size", size, least=1)
        return self._then(declare("shuffle", name), Shuffle, size, drawn)

    def split(
        self,
        fractions: Sequence[float],
        *,
        key: OfElement[T, object] | None = None,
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


_HOW_TO_INDEX = {
    "from_arrow": "Give it a table or a local file that is no stream, and no batch_size",
    "from_parquet": "Pass index=True, and no batch_size",
    **dict.fromkeys(
        ["from_csv", "from_json"],
        "Give a data frame of it to from_arrow, or convert it to_parquet and read with index=True",
    ),
}


def _check_can_be_permuted(last: Op) -> None:
    if not last.properties.indexed:
        first = next(op for op in last.walk() if not op.properties.indexed)
        if isinstance(first, Split):
            cure = (
                "To hold a part out, shuffle(seed=, reshuffle_each_iteration=False) once, cut that "
                "with take and skip, and shuffle() each part"
            )
        elif isinstance(first, Shuffle):
            cure = "Leave out that earlier shuffle, which in list_files is shuffle=True"
        elif first.inputs:
            cure = "Move shuffle() in front of that"
        else:
            general = "Use from_tensor_slices or from_indexable, or give a file's reader an index="
            cure = _HOW_TO_INDEX.get(first.label.operator, general)
        raise ValueError(
            f"shuffle() with no buffer needs a dataset that can be read at any position, and "
            f"{first.label.name} does not give one. {cure}; or pass a buffer_size."
        )
    if last.properties.cardinality == INFINITE:
        raise ValueError(
            "cannot shuffle the whole of an endless dataset. Move shuffle() in front of repeat(), "
            "or pass a buffer_size."
        )
