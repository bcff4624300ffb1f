"""The operators that make one dataset of several."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ops.elements import structure
from ops.operators.changing_weights import SampleByDataset, SampleByFunction
from ops.operators.choose import ChooseFromDatasets, SampleFromDatasets
from ops.operators.interleave import Merge
from ops.operators.sequence import Concatenate
from ops.operators.zip import Zip
from ops.plan import Op, Seed
from pipeline.dsl import checks
from pipeline.dsl.base import Base, T, U, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset

V = TypeVar("V")
W = TypeVar("W")
X = TypeVar("X")

Weights: TypeAlias = Sequence[float] | NDArray[Any]
Schedule: TypeAlias = Callable[[int], Weights | Awaitable[Weights]]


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
    def zip(
        cls,
        a: Dataset[U],
        b: Dataset[V],
        c: Dataset[W],
        d: Dataset[X],
        /,
        *,
        name: str | None = None,
    ) -> Dataset[tuple[U, V, W, X]]: ...
    @overload
    @classmethod
    def zip(
        cls, datasets: tuple[Dataset[U], Dataset[V]], *, name: str | None = None
    ) -> Dataset[tuple[U, V]]: ...
    @overload
    @classmethod
    def zip(
        cls, datasets: tuple[Dataset[U], Dataset[V], Dataset[W]], *, name: str | None = None
    ) -> Dataset[tuple[U, V, W]]: ...
    @overload
    @classmethod
    def zip(
        cls, *args: object, datasets: object = None, name: str | None = None
    ) -> Dataset[Any]: ...
    @classmethod
    def zip(cls, *args: object, datasets: object = None, name: str | None = None) -> Dataset[Any]:
        """Give tuples of the datasets' elements, fetched concurrently, until one of them ends.

        One tuple or dict of datasets gives elements of that structure, and so does
        `datasets=`. When an element fails, its partners are dropped, so the rest stay aligned.

        >>> list(Dataset.zip(Dataset.counter(), Dataset.from_iterable("ab")))
        [(0, 'a'), (1, 'b')]
        """
        if datasets is not None and args:
            raise TypeError("pass the datasets either one by one or as datasets=, not both")
        args = args if datasets is None else (datasets,)
        shape: Any = args[0] if len(args) == 1 and structure.is_structure(type(args[0])) else args
        inputs, numbers = _ops([leaf for _, leaf in structure.leaves(shape)]), itertools.count()
        flat = type(shape) is tuple and all(isinstance(part, Base) for part in shape)
        shape = None if flat else structure.map_leaves(lambda _: next(numbers), shape)
        return cls._of(Zip(declare("zip", name), inputs, shape))

    def concatenate(self, dataset: Dataset[U], name: str | None = None) -> Dataset[T | U]:
        """Give this dataset's elements and then those of `dataset`, which starts only then.

        >>> list(Dataset.range(2).concatenate(Dataset.range(5, 7)))
        [0, 1, 5, 6]
        """
        return self._of(Concatenate.of(declare("concatenate", name), *_ops([self, dataset])))

    @classmethod
    def merge(cls, *datasets: Dataset[U], name: str | None = None) -> Dataset[U]:
        """Give the elements of all the datasets, whichever is ready. Those that are take turns.

        >>> sorted(Dataset.merge(Dataset.range(2), Dataset.range(5, 7)))
        [0, 1, 5, 6]
        """
        return cls._of(Merge(declare("merge", name), _ops(datasets)))

    @classmethod
    def sample_from_datasets(
        cls,
        datasets: Sequence[Dataset[U]],
        weights: Weights | Dataset[Weights] | Schedule | None = None,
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

        Weights that change are a Dataset with a list of them for each element, whose end ends
        the whole; or a function that takes the element's position, from 0, and returns that list.
        A resumed run may have another function. The whole also ends at a position whose weight
        is all on datasets that have ended.

        >>> sorted(Dataset.sample_from_datasets([Dataset.range(2), Dataset.range(5, 7)], seed=0))
        [0, 1, 5, 6]
        >>> letters = [Dataset.from_iterable("abc"), Dataset.from_iterable("XY")]
        >>> list(Dataset.sample_from_datasets(letters, lambda at: [1, 0] if at < 2 else [0, 1]))
        ['a', 'b', 'X', 'Y']
        """
        inputs, label = _ops(datasets), declare("sample_from_datasets", name)
        drawn = Seed(checks.optional_integer("seed", seed), bool(rerandomize_each_iteration))
        if isinstance(weights, Base):
            inputs += _ops([weights])
            return cls._of(SampleByDataset(label, inputs, drawn, stop_on_empty_dataset))
        if callable(weights):
            schedule = checks.function("weights", weights, unpack=False)
            return cls._of(SampleByFunction(label, inputs, drawn, stop_on_empty_dataset, schedule))
        weights = [1] * len(inputs) if weights is None else weights
        listed = weights.tolist() if hasattr(weights, "tolist") else weights
        shares = [checks.real("weights", weight) for weight in listed]
        if len(shares) != len(inputs):
            raise ValueError(f"there are {len(inputs)} datasets, but {len(shares)} weights")
        if not any(shares):
            raise ValueError("at least one of the weights must be above 0")
        inputs, shares = tuple(itertools.compress(inputs, shares)), list(filter(None, shares))
        return cls._of(SampleFromDatasets(label, inputs, drawn, stop_on_empty_dataset, shares))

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
        label = declare("choose_from_datasets", name)
        inputs = _ops(datasets) + _ops([choice_dataset])
        return cls._of(ChooseFromDatasets(label, inputs, stop_on_empty_dataset))


def _ops(datasets: Sequence[object]) -> tuple[Op, ...]:
    if isinstance(datasets, Base):
        raise TypeError("datasets must be a list of Datasets, not one Dataset")
    ops = []
    for dataset in datasets:
        if not isinstance(dataset, Base):
            raise TypeError(
                f"expected a Dataset, not a {type(dataset).__name__}. Pass several datasets as "
                "separate arguments, and wrap an iterable in Dataset.from_iterable()."
            )
        ops.append(dataset._op)
    if not ops:
        raise ValueError("at least one dataset is needed")
    return tuple(ops)
