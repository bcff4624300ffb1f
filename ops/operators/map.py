"""`map`, `filter` and `random_map`: the steps that take all the options for calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ops.calls import (
    CallOptions,
    FilterStep,
    Function,
    KeyStep,
    MapStage,
    ParallelMapStage,
    Step,
    is_costly,
)
from ops.operators.on_error import OnErrorStage
from ops.operators.slicing import EnumerateStage
from ops.operators.stepwise import Apply, StepOp
from ops.plan import Op, Seed, opaque
from ops.runtime import AUTOTUNE, Determinism, Failure, Feed, Label, Scope, Stage, Varies


class Map(StepOp):
    """Replaces each element by the function's result."""

    function: Function = opaque()
    options: CallOptions = opaque()

    @property
    def one_to_one(self) -> bool:  # type: ignore[override]
        return self.options.on_error is None

    @property
    def selects_by_value(self) -> bool:  # type: ignore[override]
        return not self.one_to_one

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given if self.options.ordered else given.adding(Varies.BY_TIMING))

    def inputs_per_output(self) -> int | None:
        return 1 if self.one_to_one and self.options.ordered else None

    def arguments(self) -> dict[str, Any]:
        return {"key": self.options.key}

    def settings(self) -> dict[str, Any]:
        executor, workers, parallelism, ordered, policy, _, on_error = self.options
        where = "task" if self.function.is_async else executor
        return {
            "num_parallel_calls": "AUTOTUNE" if parallelism == AUTOTUNE else parallelism,
            "executor": str(workers.executor) if workers else where,
            "sloppy": not ordered,
            "timeout": policy and policy.timeout,
            "retries": (policy and policy.retries) or None,
            "limit": policy and policy.limits and repr(policy.limits),
            "on_error": on_error,
        }

    def step(self) -> Step:
        return Step(self.function, self.options.executor, self.label)

    @property
    def fusable(self) -> bool:
        return self._is_plain() and super().fusable

    def _is_plain(self) -> bool:
        options = self.options
        return not (options.workers or options.parallelism or options.policy or options.on_error)

    def explained(self) -> tuple[list[Label], list[str]]:
        return super().explained() if self._is_plain() else Op.explained(self)

    def expand(self) -> Op:
        if self.options.key is None:
            return self
        keys = KeyStep(self.options.key, "auto", self.label.for_part("key"))
        return self.with_inputs(Apply.after(self.inputs[0], keys))

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        stage, on_error = self._calling(scope, upstream), self.options.on_error
        return stage if on_error is None else OnErrorStage(scope, stage, on_error, self.label)

    def _calling(self, scope: Scope, upstream: Stage) -> Stage:
        options, [step], remote = self.options, self.steps, None
        if options.workers is not None:
            if not is_costly(options.policy):
                return options.workers.map_stage(scope, upstream, step, options)
            remote = options.workers.attempts(scope, step, options)
            options = options._replace(parallelism=options.parallelism and remote.width)
        if options.parallelism is None:
            return MapStage(scope, upstream, [step], options.policy, remote)
        return self._parallel(options)(scope, upstream, step, options, remote)

    def _parallel(self, options: CallOptions) -> type[ParallelMapStage]:
        return ParallelMapStage


class Filter(Map):
    """Keeps the elements for which the function is true."""

    one_to_one = False
    keeps_elements = True

    def step(self) -> Step:
        return FilterStep(self.function, self.options.executor, self.label)


class Seeded(NamedTuple):
    """An element with the seed of its generator."""

    seed: int
    element: Any


class RandomMap(Map):
    """Gives the function a generator of its own for each element."""

    seed: Seed = opaque()

    def pass_on(self, given: Determinism) -> Determinism:
        return super().pass_on(given).adding(values=self.seed.varies)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"seed": self.seed.given}

    def step(self) -> Step:
        function = self.function.adapted(_with_generator)
        return Step(function, self.options.executor, self.label, takes=Seeded)

    def expand(self) -> Op:
        source: Op = _AddSeeds(self.label.for_part("seed"), self.inputs, self.seed)
        if self.options.key is not None:
            key, label = self.options.key.on_field("element"), self.label.for_part("key")
            source = Apply.after(source, KeyStep(key, "auto", label, takes=Seeded))
        return self.with_inputs(source)


def _with_generator(call: Callable[..., Any]) -> Callable[[Seeded], Any]:
    return lambda each: call(each.element, np.random.Generator(np.random.PCG64(each.seed)))


class _AddSeeds(Op):
    seed: Seed = opaque()

    one_to_one = True

    def lower(self, scope: Scope, upstream: Stage) -> Stage:
        # An element's seed is its position, with this pass's key in the upper half.
        shards, first, step = self.properties.numbering(scope)
        key = self.seed.key(scope, "map", shards)
        return _AddSeedsStage(scope, upstream, self, (key << 64) + first, step)


class _AddSeedsStage(EnumerateStage):
    def absorb(self, chunk: list[Any]) -> list[Seeded]:
        return list(map(Seeded._make, super().absorb(chunk)))

    async def open_feed(self) -> Feed | None:
        try:
            feed = None if self.out else await self.upstream.open_feed()
        except Failure:
            self.failed()
            raise
        if feed is not None:
            feed.elements = map(self._with_seed, feed.elements)
        return feed

    def _with_seed(self, element: Any) -> Seeded:
        return Seeded(self.advance([element]), element)
