"""Random pipelines with delays and errors, each beside its sequential reference."""

import asyncio
import random

import numpy as np

from pipeline import AUTOTUNE, Dataset
from tests import reference as ref
from tests.catalogue import OPERATORS, events_of
from tests.promises.trouble import Tally, Trouble
from tests.random_pipelines import SHARDING, may_follow
from tests.reference import BadElement

ENDING_EARLY = "take", "take_while", "choose_from_datasets"
ELEMENTWISE = {"map", "filter", "flat_map", "unbatch", "prefetch", "ignore_errors", "throttle"}
"""The operators whose results do not depend on the order of their input."""
UNMOVED_BY_FINISH = ELEMENTWISE | {
    *("scan", "unique", "take", "take_while", "skip", "shard", "enumerate", "random_map", "zip"),
    *("concatenate", "cache", "tap", "repeat", "split", "progress", "apply", "ensure_spec"),
    "distribute",
}
"""The others let go of what they hold, which changes their batches or their order."""

SOURCES = ("range", "list", "array", "iterator", "sync", "sync", "inline", "async", "async")
MAPS = [
    *[{}] * 4,
    {"executor": "inline"},
    {"executor": "thread"},
    {"retries": 1},
    {"num_parallel_calls": 3},
    {"num_parallel_calls": 2, "executor": "thread"},
    {"num_parallel_calls": 3, "key": lambda x: x % 2},
    {"num_parallel_calls": AUTOTUNE},
]


class _Opened(list):
    """Tells `ref.interleave` that an error in front is the inner dataset's, not the function's."""

    def __bool__(self):
        return False


def _raised(event):
    if ref.failed(event):
        raise BadElement(event.message)
    return event


class Pipeline:
    """The same `dataset` for the same seed, with functions that record what is done to them."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.log = []
        """For each `try` of a user's: "try", "finally" as that begins, and "done" at its end."""
        self._generators = []
        """Keeps them alive, since dropping one would close it too."""
        self.parts, self.methods, self.ordered = [], set(), True
        self.count = rng.randrange(200, 700) if rng.random() < 0.2 else rng.randrange(30)
        self._sweeping = rng.random() < 0.25
        """Whether to favour long runs of quick sync calls, with a late one now and then."""
        if self._sweeping:
            self.count = rng.randrange(400, 900)
        self.tally = Tally() if rng.random() < 0.35 else None
        self._references = []

        make, reference = self._source()
        self.dataset, self.inputs = make(0, self.count), reference(0, self.count)
        if self.tally:
            self.dataset = self.dataset.map(self.tally, rng.choice([None, None, 3]))
        earlier = []
        if self._sweeping:
            self._then(*self._troubled_map())
        for _ in range(rng.randint(0, 1) if self._sweeping else rng.randint(1, 4)):
            while rng.random() < 0.4:
                self._then(*self._troubled_map())
            if self.ordered and rng.random() < 0.15:
                self._then(*self._nesting())
            elif self._may_follow(operator := rng.choice(OPERATORS), earlier):
                earlier.append(operator)
                self._then(self._note(operator).apply, operator.reference)
                self.ordered &= operator.ordered
        if rng.random() < 0.3:
            self._then(*self._troubled_map())

    async def expected(self):
        """The events of an unbroken run."""
        events = self.inputs
        for apply, reference in self._references:
            if reference is None:
                plainly = Dataset.from_iterable(events).map(_raised, executor="inline")
                events = await events_of(apply(plainly), read_ahead=False)
            else:
                events = list(reference(iter(events)))
        return events

    def _may_follow(self, operator, earlier):
        fits = self.ordered or operator.name.split()[0] in ELEMENTWISE
        # These change the seeds of a random operator, which `expected` runs by itself.
        if operator.name == "repeat":
            fits &= all(each.reference for each in earlier)
        if operator.reference is None:
            fits &= not any(each.name in (*SHARDING, "split") for each in earlier)
        return fits and may_follow(operator, self.dataset, earlier)

    def _then(self, apply, reference):
        self.dataset = apply(self.dataset)
        self._references.append((apply, reference))

    def _note(self, operator):
        self.parts.append(operator.name)
        self.methods.add(operator.name.split()[0] if operator.name != "transform async" else "map")
        return operator

    def _source(self, bare=False):
        """Functions of `(start, stop)` that give a source and its events."""
        kind, trouble = self._rng.choice(SOURCES), Trouble(self._rng, self.count, self._sweeping)
        self.parts.append(f"{kind} source")

        def make(start, stop):
            def generate():
                function = self._async_generator if kind == "async" else self._generator
                self._generators.append(generator := function(range(start, stop), trouble))
                return generator

            match kind:
                case "range":
                    return Dataset.range(start, stop)
                case "list":
                    return Dataset.from_iterable(list(range(start, stop)))
                case "array":
                    return Dataset.from_tensor_slices(np.arange(start, stop))
                case "iterator":
                    return Dataset.from_generator(lambda: iter(range(start, stop)), resume="replay")
            if bare:
                return generate()
            executor = "inline" if kind == "inline" else "auto"
            return Dataset.from_generator(generate, executor=executor, resume="replay")

        def reference(start, stop):
            generates = kind in ("sync", "inline", "async")
            return (trouble.generated if generates else list)(range(start, stop))

        return make, reference

    def _generator(self, numbers, trouble):
        self.log.append("try")
        try:
            for x in numbers:
                trouble.block(x)
                yield trouble.give(x)
        finally:
            self.log.append("finally")
            trouble.block(numbers.stop)
            self.log.append("done")

    async def _async_generator(self, numbers, trouble):
        self.log.append("try")
        try:
            for x in numbers:
                await trouble.wait(x)
                yield trouble.give(x)
        finally:
            self.log.append("finally")
            await asyncio.sleep(numbers.stop % 3)
            self.log.append("done")

    def _troubled_map(self):
        trouble, options = Trouble(self._rng, self.count, self._sweeping), self._rng.choice(MAPS)

        def blocking(x):
            trouble.block(x)
            return trouble.give(x)

        async def waiting(x):
            self.log.append("try")
            try:
                await trouble.wait(x)
                return trouble.give(x)
            finally:
                self.log.append("finally")
                await trouble.wait(x + 1)
                self.log.append("done")

        def either(x):
            return blocking(x) if x % 200 < 190 and (self._sweeping or x != 9) else waiting(x)

        function = self._rng.choice([*[blocking] * (12 if self._sweeping else 3), waiting, either])
        self.parts.append(f"map({function.__name__}, {options})")
        return lambda d: d.map(function, **options), trouble.mapped

    def _nesting(self):
        """An operator whose inner datasets are random pipelines, or bare generators."""
        rng, steps = self._rng, []
        method = rng.choice(["flat_map", "interleave", "parallel_interleave"])
        self.methods.add(method)
        self.parts.append(f"{method} of [")
        bare = rng.random() < 0.3
        make, source_events = self._source(bare)
        usable = [o for o in OPERATORS if o.reference and o.ordered and o.name not in SHARDING]
        for _ in range(0 if bare else rng.randrange(3)):
            if rng.random() < 0.5:
                steps.append(self._troubled_map())
            else:
                operator = self._note(rng.choice(usable))
                steps.append((operator.apply, operator.reference))
        self.parts.append("]")
        rare = 1 if self.count < 100 else 20

        def bounds(x):
            return int(x), int(x + (x // rare % 5 if x % rare == 0 else 0))

        def inner(x):
            if x % rare:
                return [x]
            dataset = make(*bounds(x))
            for apply, _ in steps:
                dataset = apply(dataset)
            return dataset

        def inner_events(x):
            if x % rare:
                return [x]
            events = source_events(*bounds(x))
            for _, reference in steps:
                events = reference(iter(events))
            return _Opened(events)

        def reference(events):
            if method == "flat_map":
                return ref.flat_map(events, inner_events)
            return ref.interleave(events, inner_events, 3, 2, parallel=method != "interleave")

        sizes = () if method == "flat_map" else (3, 2)
        return lambda d: getattr(d, method)(inner, *sizes, resume="replay"), reference
