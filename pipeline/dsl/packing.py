"""The operators that fill rows and batches with elements of uneven size."""

from __future__ import annotations

import numbers
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from ops.operators.batch_by_cost import BatchByCost
from ops.operators.pack import Pack
from pipeline.dsl import checks
from pipeline.dsl.base import Base, OfElement, Result, T, U, declare

if TYPE_CHECKING:
    from pipeline.dataset import Dataset


class Packing(Base[T]):
    def pack(
        self,
        length: int,
        *,
        mode: Literal["concat", "first_fit"] = "concat",
        open_rows: int = 64,
        padding_value: float | Mapping[str, float] = 0,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Dataset[dict[str, NDArray[Any]]]:
        """Fill rows of `length` tokens with several sequences each.

        An element is a list, array or tensor of numbers, or a mapping of several that have one
        length. A row is a dict of numpy arrays, in which a bare sequence is `"tokens"`. Its
        `"segment_ids"` number the sequences from 1, with 0 for padding, and its `"positions"`
        count from 0 in each.

        `"concat"` puts the sequences end to end, and cuts them where a row is full. `"first_fit"`
        cuts none: it chooses among as many as `open_rows` could hold, and one that is longer
        than a row is an error. `padding_value` is one number, or a dict for the fields that
        need another than 0. `drop_remainder` drops the last row unless it is full.

        >>> [row] = Dataset.from_iterable([[7, 8, 9], [5, 6]]).pack(6)
        >>> row["tokens"], row["segment_ids"], row["positions"]
        (array([7, 8, 9, 5, 6, 0]), array([1, 1, 1, 2, 2, 0]), array([0, 1, 2, 0, 1, 0]))
        """
        length = checks.integer("length", length, least=1)
        checks.one_of("mode", mode, ("concat", "first_fit"))
        open_rows = checks.integer("open_rows", open_rows, least=1)
        padding: Any
        if isinstance(padding_value, Mapping):
            padding = {key: _padding(value) for key, value in padding_value.items()}
        else:
            padding = _padding(padding_value)
        rows = open_rows if mode == "first_fit" else None
        label = declare("pack", name)
        return self._then(label, Pack, length, mode, rows, padding, bool(drop_remainder))

    @overload
    def batch_by_cost(
        self,
        budget: float,
        cost: OfElement[T, object] = ...,
        *,
        collate: None = None,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    @overload
    def batch_by_cost(
        self,
        budget: float,
        cost: OfElement[T, object] = ...,
        *,
        collate: Callable[[list[T]], Awaitable[U]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch_by_cost(
        self,
        budget: float,
        cost: OfElement[T, object] = ...,
        *,
        collate: Callable[[list[T]], Result[U]],
        name: str | None = None,
    ) -> Dataset[U]: ...
    def batch_by_cost(
        self,
        budget: float,
        cost: Callable[..., Any] = len,
        *,
        collate: Callable[[list[T]], Any] | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Batch as many consecutive elements as have a total `cost` of at most `budget`.

        A batch comes out once it has used up the budget, or the next element does not fit. An
        element that costs more than the budget is a batch by itself. Batches are padded and
        stacked as by `padded_batch`, unless `collate` takes the list of elements instead.

        >>> list(Dataset.from_iterable(["to", "be", "or", "not"]).batch_by_cost(5, collate=list))
        [['to', 'be'], ['or', 'not']]
        """
        if not checks.real("budget", budget):
            raise ValueError("budget must be more than 0")
        # So that 8 and 8.0 agree in a checkpoint.
        budget = int(budget) if budget % 1 == 0 else float(budget)
        price = checks.function("cost", cost)
        function = checks.optional_function("collate", collate, unpack=False)
        return self._then(declare("batch_by_cost", name), BatchByCost, budget, price, function)


def _padding(value: Any) -> float:
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    advice = " A tokenizer with no padding token can use its eos_token_id." * (value is None)
    raise TypeError(f"padding_value must be a number or a dict of numbers, not {value!r}.{advice}")
