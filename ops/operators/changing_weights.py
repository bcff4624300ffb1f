"""`sample_from_datasets` with weights that change from one position to the next."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ops.calls import Executor, Function, MapStage, Step
from ops.elements.draws import SPAN, draws
from ops.operators.choose import ChooseStage, Sampling
from ops.plan import INFINITE, UNKNOWN, Properties, tuning, union
from ops.runtime import Failure, Label, Scope, Snapshot, Stage, State

Weights = tuple[float, ...]
"""One for each dataset, at one position."""


class SampleByDataset(Sampling):
    """Takes the weights of each draw from its last input."""

    selects_by_value = True

    def derive(self, given: Properties) -> Properties:
        *options, weights = [op.properties for op in self.inputs]
        endless = all(option.cardinality == INFINITE for option in options)
        return given.with_spec(union(options).spec).with_count(
            weights.cardinality if endless else UNKNOWN
        )

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        as_given = Function(_unchanged, unpack=False)
        step = _WeightsStep(as_given, "inline", self.label, len(inputs) - 1)
        return _WeightedStage(scope, inputs[:-1], self, MapStage(scope, inputs[-1], [step]))


class SampleByFunction(Sampling):
    """Gets the weights of each draw from a function of its position."""

    weights: Function = tuning()

    def derive(self, given: Properties) -> Properties:
        endless = all(op.properties.cardinality == INFINITE for op in self.inputs)
        return given._replace(cardinality=INFINITE if endless else UNKNOWN, rows=None)

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        step = _WeightsStep(self.weights, "auto", self.label, len(inputs))
        return _ScheduledStage(scope, inputs, self, step)


def _unchanged(weights: Any) -> Any:
    return weights


class _WeightsStep(Step):
    """Checks the function's result, and gives it as `Weights`."""

    kind = "general"

    def __init__(self, function: Function, executor: Executor, label: Label, count: int) -> None:
        super().__init__(function, executor, label)
        self._count = count

    def finish(self, element: Any, result: Any) -> Weights:
        weights = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(weights, list | tuple):
            raise TypeError(f"weights must be a list of a number for each dataset, not {result!r}")
        if len(weights) != self._count:
            raise ValueError(f"there are {self._count} datasets, but the weights are {result!r}")
        try:
            total = math.fsum(weights)
        except TypeError:
            raise TypeError(f"weights must be numbers, not {result!r}") from None
        if not 0 < total < math.inf or min(weights) < 0:
            raise ValueError(
                f"weights must be finite and not negative, with one above 0, but are {result!r}"
            )
        return tuple(map(float, weights))


class _WeightedStage(ChooseStage):
    """Draws a choice for each of the `Weights` that its last input gives.

    A position that draws a dataset which turns out to have ended is drawn again, with the same
    weights and the next random number. So weights that never change draw just as a list does.
    """

    saved: ClassVar[tuple[str, ...]] = (*ChooseStage.saved, "_key", "_position", "_weights")

    def __init__(self, scope: Scope, options: Sequence[Stage], op: Sampling, weights: Stage):
        super().__init__(scope, options, op.stop_on_empty_dataset, weights)
        self._key = op.key(scope)
        self._position = 0
        """That of the next weights to be pulled."""
        self._weights: list[Weights] = []
        """Those last pulled. The last of them belong to `_choices`."""

    async def _choose(self, n: int) -> list[int]:
        try:
            self._weights = await self.inputs[-1].pull(n)
        except Failure:
            self._position += 1
            raise
        self._position += len(self._weights)
        return self._draw() if self._weights else []

    def _draw(self) -> list[int]:
        """A choice for each of `_weights`. Where no live input has weight, it is a spent one."""
        weights = np.array(self._weights)
        weights[:, list(self._spent)] = 0
        bounds = weights.cumsum(axis=1)
        totals = bounds[:, -1:]
        first = self._position - len(weights) + len(self._spent)
        points = draws(self._key, first, len(weights))[:, None] * (totals / SPAN)
        # A point that was rounded up to the total must not pass the last input that has weight.
        choices = ((bounds <= points) & (bounds < totals)).sum(axis=1)
        choices[totals[:, 0] == 0] = min(self._spent, default=0)
        result: list[int] = choices.tolist()
        return result

    def _pass_over_spent(self) -> None:
        del self._weights[: -len(self._choices)]
        if any(weight for index, weight in enumerate(self._weights[0]) if index not in self._spent):
            self._choices = self._draw()
        else:  # Later weights might name a live input, but looking for those could take for ever.
            self._spent.update(range(len(self._held)))

    def save(self, snapshot: Snapshot) -> State:
        unused = self._weights[len(self._weights) - len(self._choices) :]
        return super().save(snapshot) | {"weights": unused}


class _ScheduledStage(_WeightedStage):
    """Calls a function for the weights.

    A checkpoint holds neither weights nor choices. A resumed run may have another function, which
    is to decide from the first element that had not left this stage.
    """

    def __init__(self, scope: Scope, options: Sequence[Stage], op: Sampling, step: Step) -> None:
        self._positions = _PositionStage(scope)
        super().__init__(scope, options, op, MapStage(scope, self._positions, [step]))
        self._drawn: list[int] = []
        """All of the last draw. Those that are not yet used are `_choices`."""
        self._last_chunk: list[Any] = []

    def _draw(self) -> list[int]:
        self._drawn = super()._draw()
        return self._drawn[:]

    async def _pull(self, n: int) -> list[Any]:
        self._last_chunk = []
        chunk = await super()._pull(n)
        if not self.run.finishing:  # Or it may be leftovers, which nothing has drawn.
            self._last_chunk = chunk[:]
        return chunk

    def rewindable(self) -> Stage | None:
        return self if self._last_chunk else None

    def on_stop(self) -> None:
        self._last_chunk = []

    def save(self, snapshot: Snapshot) -> State:
        held, unread = [held[:] for held in self._held], snapshot.rewound(self)
        used = len(self._drawn) - len(self._choices)
        for back in range(1, unread + 1):
            held[self._drawn[used - back]].append(self._last_chunk[-back])
        return {
            "held": held,
            "spent": set(self._spent),
            "key": self._key,
            "position": self._position - len(self._choices) - unread,
            "inputs": list(map(snapshot.of, self.inputs[:-1])),
        }

    async def _restore(self, state: State) -> None:
        self._held, self._spent, self._key = state["held"], state["spent"], state["key"]
        self._positions.next = self._position = state["position"]
        for option, saved in zip(self.inputs[:-1], state["inputs"], strict=True):
            await option.restore(saved)


class _PositionStage(Stage):
    """Counts without end. Unlike a source, it goes on while the run is finishing."""

    passive = drains = True

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.next = 0

    async def _pull(self, n: int) -> list[Any]:
        self.next += n
        return list(range(self.next - n, self.next))
