"""`choose_from_datasets` and `sample_from_datasets`."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ops.calls import MapStage, Step
from ops.elements.draws import SPAN, draws
from ops.plan import INFINITE, UNKNOWN, Op, Properties, Seed, opaque, union
from ops.runtime import Determinism, Failure, Holding, Scope, Snapshot, Stage, State


class ChooseFromDatasets(Op):
    """Takes each element from the input whose index the last input gives."""

    stop_on_empty_dataset: bool

    selects_by_value = True

    def derive(self, given: Properties) -> Properties:
        options = union([op.properties for op in self.inputs[:-1]])
        return given.with_spec(options.spec).with_count(UNKNOWN)

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        choices = MapStage(scope, inputs[-1], [Step.ours(self._checked, self.label)])
        return ChooseStage(scope, inputs[:-1], self.stop_on_empty_dataset, choices)

    def _checked(self, choice: Any) -> int:
        index, count = operator.index(choice), len(self.inputs) - 1
        if not 0 <= index < count:
            raise IndexError(f"choice_dataset gave {index}, but there are {count} datasets")
        return index


class Sampling(Op):
    """Takes each element from an input that is drawn at random. A subclass has the weights."""

    seed: Seed = opaque()
    stop_on_empty_dataset: bool

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given).adding(self.seed.varies)

    def arguments(self) -> dict[str, Any]:
        seeding = {"seed": self.seed.given, "rerandomize_each_iteration": self.seed.renews}
        return super().arguments() | seeding

    def key(self, scope: Scope) -> int:
        """That of the draws."""
        return self.seed.key(scope, "sample", self.properties.shards)


class SampleFromDatasets(Sampling):
    """Draws by weights that never change."""

    weights: list[float]

    def derive(self, given: Properties) -> Properties:
        endless = all(op.properties.cardinality == INFINITE for op in self.inputs)
        known = endless or not self.stop_on_empty_dataset
        return given._replace(cardinality=given.cardinality if known else UNKNOWN, rows=None)

    def lower(self, scope: Scope, *inputs: Stage) -> Stage:
        return _SampleStage(scope, inputs, self)


class ChooseStage(Stage):
    """Takes each element from the input that a choice names. Its last input gives those."""

    saved: ClassVar[tuple[str, ...]] = ("_choices", "_held", "_spent")

    def __init__(self, scope: Scope, options: Sequence[Stage], stop_on_empty: bool, *others: Stage):
        super().__init__(scope, *options, *others)
        self._stop_on_empty = stop_on_empty
        self._choices: list[int] = []
        self._held: list[list[Any]] = [[] for _ in options]
        """What each input has given ahead of its turn, last first."""
        self._spent: set[int] = set()
        """The inputs that have ended."""

    @property
    def buffered(self) -> int:
        return sum(map(len, self._held))

    def holding(self, supplier: Stage) -> Holding:
        index = self.inputs.index(supplier)
        return Holding(len(self._held[index] if index < len(self._held) else self._choices))

    async def _choose(self, n: int) -> list[int]:
        """The next choices, or `[]` at their end."""
        return await self.inputs[-1].pull(n)

    def _pass_over_spent(self) -> None:
        """Go on without the inputs that have ended."""
        self._choices = [choice for choice in self._choices if choice not in self._spent]

    async def _pull(self, n: int) -> list[Any]:
        held = self._held
        while len(self._spent) < (1 if self._stop_on_empty else len(held)):
            if not self._choices:
                self._choices = await self._choose(n)
                if not self._choices:
                    break
                continue
            chunk: list[Any] = []
            upcoming = self._choices[:n]
            with contextlib.suppress(IndexError):  # At the first input that has nothing at hand.
                chunk.extend(map(list.pop, map(held.__getitem__, upcoming)))
            if chunk:
                del self._choices[: len(chunk)]
                return chunk
            choice = upcoming[0]
            if choice not in self._spent:
                try:
                    held[choice] = (await self.inputs[choice].pull(upcoming.count(choice)))[::-1]
                except Failure:
                    del self._choices[0]
                    raise
                if held[choice]:
                    continue
                if self.run.finishing:
                    break
                self._spent.add(choice)
                self.inputs[choice].stop()
            self._pass_over_spent()
        if self.run.finishing:
            return await self._leftovers(n) if self.run.flushes else []
        await self.close()
        return []

    async def _leftovers(self, n: int) -> list[Any]:
        """What the inputs had taken from their sources when those paused."""
        for index, held in enumerate(self._held):
            if chunk := [held.pop() for _ in held[:n]] or await self.inputs[index].pull(n):
                return chunk
        return []

    def save(self, snapshot: Snapshot) -> State:
        return super().save(snapshot) | {"held": [held[:] for held in self._held]}


class _SampleStage(ChooseStage):
    """Draws the choices instead."""

    saved = (*ChooseStage.saved, "_key", "_position")

    def __init__(self, scope: Scope, options: Sequence[Stage], op: SampleFromDatasets) -> None:
        super().__init__(scope, options, op.stop_on_empty_dataset)
        self._weights = op.weights
        self._key = op.key(scope)
        self._position = 0

    async def _choose(self, n: int) -> list[int]:
        live = [i for i in range(len(self._weights)) if i not in self._spent]
        bounds = np.cumsum([self._weights[i] for i in live])
        count = max(n, 64)
        points = draws(self._key, self._position, count) * (bounds[-1] / SPAN)
        self._position += count
        choices: list[int] = np.take(live, np.searchsorted(bounds[:-1], points, "right")).tolist()
        return choices

    def _pass_over_spent(self) -> None:
        # Draw the unused positions again, so that how many were drawn ahead does not matter.
        self._position -= len(self._choices) - 1
        self._choices = []
