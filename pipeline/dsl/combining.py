"""The operators that make one dataset of several."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from ops.calls.functions import Function
from ops.calls.map import Map
from ops.elements import structure
from ops.elements.spec import Spec
from ops.operators.choose import Choose, Sample
from ops.operators.containers import Items
from ops.operators.inner import Built, OpenStep
from ops.operators.interleave import Interleave, Schedule
from ops.operators.sequence import Concatenate
from ops.operators.zip import Zip
from ops.runtime.meter import Label
from ops.runtime.run import Scope
from ops.runtime.seed import Seed
from ops.runtime.stage import Source, Stage
from pipeline.dsl import checks
from pipeline.dsl.base import Base, own
from pipeline.plan import INFINITE, UNKNOWN, Build, Node, Order, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

T = TypeVar("T", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


class Combining(Base[T]):
    @overload
    @classmethod
    def zip(
        cls, a: Dataset[U], b: Dataset[V], /, *, name: str | None = None
    ) -> Dataset[tuple[U, V]]: ...
    @overload
    @classmethod
    def zip(
        cls, a: Dataset[U], b: Dataset[V], c: Dataset[W], /, *, name: str | None = None
    ) -> Dataset[tuple[U, V, W]]: ...
    @overload
    @classmethod
    def zip(cls, *datasets: object, name: str | None = None) -> Dataset[Any]: ...
    @classmethod
    def zip(cls, *datasets: object, name: str | None = None) -> Dataset[Any]:
        """Give tuples of the datasets' elements, fetched concurrently, until one of them ends.

        One tuple or dict of datasets gives elements of that structure. When an element fails,
        its partners are dropped, so the rest stay aligned.

        >>> list(Dataset.zip(Dataset.counter(), Dataset.from_iterable("ab")))
        [(0, 'a'), (1, 'b')]
        """
        nested = len(datasets) == 1 and structure.is_structure(type(datasets[0]))
        shape: Any = datasets[0] if nested else datasets
        inputs = _nodes([leaf for _, leaf in structure.leaves(shape)])
        label = declare("zip", name)
        flat = type(shape) is tuple and all(isinstance(part, Base) for part in shape)

        def arrange(row: tuple[Any, ...]) -> Any:
            values = iter(row)
            return structure.map_leaves(lambda _: next(values), shape)

        def build(scope: Scope, *sources: Source) -> Stage[Any]:
            rows = Zip(scope, [source(scope) for source in sources])
            return rows if flat else Map(scope, rows, [own(arrange, label)])

        counts = [node.cardinality for node in inputs]
        shortest = min((count for count in counts if count != INFINITE), default=INFINITE)
        spec = arrange(tuple([node.spec for node in inputs]))
        return cls._of(_joined(label, build, inputs, cardinality=shortest, spec=spec))

    def concatenate(self, dataset: Dataset[U], name: str | None = None) -> Dataset[T | U]:
        """Give this dataset's elements and then those of `dataset`, which starts only then.

        >>> list(Dataset.range(2).concatenate(Dataset.range(5, 7)))
        [0, 1, 5, 6]
        """
        first, second = _nodes([self, dataset])
        # One node for a whole chain, however long, so that it is no deeper than one.
        chained = first.label.operator == first.label.name == "concatenate"
        inputs = (*first.inputs, second) if chained else (first, second)
        label = declare("concatenate", name)
        return self._of(
            _joined(
                label,
                lambda scope, *sources: Concatenate(scope, sources),
                inputs,
                cardinality=_total((first, second)),
                spec=_either(first.spec, second.spec),
            )
        )

    @classmethod
    def merge(cls, *datasets: Dataset[U], name: str | None = None) -> Dataset[U]:
        """Give the elements of all the datasets, whichever is ready. Those that are take turns.

        >>> sorted(Dataset.merge(Dataset.range(2), Dataset.range(5, 7)))
        [0, 1, 5, 6]
        """
        inputs, label = _nodes(datasets), declare("merge", name)
        count = len(inputs)
        schedule = Schedule(count, block=1, readers=count, sloppy=True, least_capacity=2)

        def build(scope: Scope, *sources: Source) -> Stage[Any]:
            function = Function(lambda index: Built(sources[index]))
            step = OpenStep(function, "inline", label, resume=None)
            return Interleave(scope, Items(scope, list(range(count)), given=True), step, schedule)

        return cls._of(
            _joined(label, build, inputs, cardinality=_total(inputs), order=Order.SLOPPY)
        )

    @classmethod
    def sample_from_datasets(
        cls,
        datasets: Sequence[Dataset[U]],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Take each element from a dataset drawn at random, in proportion to `weights`.

        A dataset of weight 0 is never read. One that has ended is drawn no more, or ends the
        whole if `stop_on_empty_dataset`. The draws are the same in every epoch, unless
        `rerandomize_each_iteration`.

        >>> sorted(Dataset.sample_from_datasets([Dataset.range(2), Dataset.range(5, 7)], seed=0))
        [0, 1, 5, 6]
        """
        inputs = _nodes(datasets)
        if isinstance(weights, Base):
            raise TypeError(
                "weights must be numbers; for weights that change, use choose_from_datasets"
            )
        shares = (
            [1.0] * len(inputs) if weights is None else [checks.real("weights", w) for w in weights]
        )
        if len(shares) != len(inputs):
            raise ValueError(f"there are {len(inputs)} datasets, but {len(shares)} weights")
        if not any(shares):
            raise ValueError("at least one of the weights must be above 0")
        inputs = tuple([node for node, share in builtins.zip(inputs, shares, strict=True) if share])
        shares = [share for share in shares if share]
        drawn, renew = Seed(checks.optional_integer("seed", seed)), bool(rerandomize_each_iteration)
        shards = tuple([index for node in inputs for index in node.shards])

        def build(scope: Scope, *sources: Source) -> Stage[Any]:
            key = drawn.key(scope, "sample", shards, renew=renew)
            options = [source(scope) for source in sources]
            return Sample(scope, options, stop_on_empty_dataset, shares, key)

        endless = all(node.cardinality == INFINITE for node in inputs)
        return cls._of(
            _joined(
                declare("sample_from_datasets", name),
                build,
                inputs,
                arguments={
                    "weights": shares,
                    "seed": drawn.given,
                    "stop_on_empty_dataset": stop_on_empty_dataset,
                    "rerandomize_each_iteration": renew,
                },
                cardinality=UNKNOWN if stop_on_empty_dataset and not endless else _total(inputs),
                order=Order.random(drawn, renew=renew),
                kept=drawn,
            )
        )

    @classmethod
    def choose_from_datasets(
        cls,
        datasets: Sequence[Dataset[U]],
        choice_dataset: Dataset[int] | Dataset[np.integer[Any]],
        stop_on_empty_dataset: bool = True,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Take each element from the dataset whose index `choice_dataset` gives.

        The choice of a dataset that has ended ends the whole, or is passed over unless
        `stop_on_empty_dataset`.

        >>> letters = [Dataset.from_iterable("ab"), Dataset.from_iterable("XY")]
        >>> list(Dataset.choose_from_datasets(letters, Dataset.from_iterable([1, 0, 0, 1])))
        ['X', 'a', 'b', 'Y']
        """
        options, label = _nodes(datasets), declare("choose_from_datasets", name)

        def check(choice: Any) -> int:
            if not 0 <= (index := operator.index(choice)) < len(options):
                raise IndexError(
                    f"choice_dataset gave {index}, but there are {len(options)} datasets"
                )
            return index

        def build(scope: Scope, *sources: Source) -> Stage[Any]:
            *stages, choices = [source(scope) for source in sources]
            return Choose(
                scope, stages, stop_on_empty_dataset, Map(scope, choices, [own(check, label)])
            )

        return cls._of(
            _joined(
                label,
                build,
                options + _nodes([choice_dataset]),
                arguments={"stop_on_empty_dataset": stop_on_empty_dataset},
                spec=reduce(_either, [node.spec for node in options]),
            )
        )


def _nodes(datasets: Sequence[object]) -> tuple[Node, ...]:
    if isinstance(datasets, Base):
        raise TypeError("datasets must be a list of Datasets, not one Dataset")
    nodes = []
    for dataset in datasets:
        if not isinstance(dataset, Base):
            raise TypeError(
                f"expected a Dataset, not a {type(dataset).__name__}. Pass several datasets as "
                "separate arguments, and wrap an iterable in Dataset.from_iterable()."
            )
        nodes.append(dataset._node)
    if not nodes:
        raise ValueError("at least one dataset is needed")
    return tuple(nodes)


def _joined(
    label: Label, build: Build, inputs: tuple[Node, ...], order: Order = Order.FIXED, **fields: Any
) -> Node:
    if "spec" not in fields:
        fields["spec"] = reduce(_either, [node.spec for node in inputs])
    order = reduce(operator.or_, [node.order for node in inputs], order)
    shards = tuple([index for node in inputs for index in node.shards])
    return Node(label, build, inputs, order=order, shards=shards, **fields)


def _total(inputs: Sequence[Node]) -> int:
    counts = [node.cardinality for node in inputs]
    if INFINITE in counts:
        return INFINITE
    return UNKNOWN if UNKNOWN in counts else sum(counts)


def _either(first: Any, second: Any) -> Any:
    """The narrowest spec that the elements of both fit."""
    if isinstance(first, Spec) and isinstance(second, Spec):
        shape, one, other = None, first.shape, second.shape
        if one is not None and other is not None and len(one) == len(other):
            shape = [a if a == b else None for a, b in builtins.zip(one, other, strict=True)]
        return Spec(shape, first.dtype if repr(first.dtype) == repr(second.dtype) else None)
    if not (structure.is_structure(type(first)) and structure.alike(first, second)):
        return None
    getters = [structure.getter(first, key) for key in structure.keys(first)]
    return structure.rebuild(first, [_either(get(first), get(second)) for get in getters])
