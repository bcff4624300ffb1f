"""Every operator, in a form that the tests of the promises can run.

`OPERATORS` turn a dataset of ints into another, so they can be chained at random.
`CALLERS` hand an operator a function, which takes an int and returns it.
"""

import asyncio
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from pipeline import AUTOTUNE, Dataset, RateLimit, Spec
from tests import reference as ref
from tests.reference import BadElement, Failed
from tests.transforms import PairSums, stateless


@dataclass(frozen=True)
class Operator:
    name: str
    """The method, and after a space which variant of it."""
    apply: Callable
    reference: Callable | None = lambda events: events
    """`None` if the results are random, though reproducible."""
    concurrent: bool = False
    ordered: bool = True
    timed: bool = False
    """Whether the results, or when they come, depend on the clock."""


def inc(x):
    return x + 1


def odd(x):
    return x % 2


def residue(x):
    return x % 3


def total(batch):
    return int(np.sum(batch))


def _event_sums(dataset, seconds, **options):
    windows = dataset.window_by_time(seconds, timestamp=float, on_late=inc, **options)
    return windows.map(lambda window: sum(window[2]))


def copies(x):
    return [x + i for i in range(x % 4)]


def slowly(function):
    async def call(x):
        await asyncio.sleep(x * 7 % 5)
        return function(x)

    return call


def generate(x):
    yield from copies(x)


async def generate_slowly(x):
    for item in copies(x):
        await asyncio.sleep(item * 7 % 5)
        yield item


def as_dataset(x):
    return Dataset.range(x % 4).map(lambda i: x + i)


def inc_each(batch):
    if len(batch) > 1 and any(x % 7 == 5 for x in batch):
        raise OverflowError("it has to be halved")
    return [x + 1 for x in batch]


async def inc_each_slowly(batch):
    await asyncio.sleep(batch[0] * 7 % 5)
    return inc_each(batch)


def odd_or_fail(x):
    return x // odd(x)


def ignore(error, element):
    pass


def _mapped(events):
    return ref.map_(events, inc)


def _filtered(events):
    return ref.filter_(events, odd)


def _flattened(events):
    return ref.flat_map(events, copies)


def _batched(events):
    return ref.map_(ref.groups(events, 3), sum)


def _grouped(events):
    return ref.map_(ref.groups(events, 2, odd), sum)


def _interleaved(events):
    return ref.interleave(events, copies, 3, 2, parallel=False)


def _fanned_in(events):
    return ref.interleave(events, copies, 3, 2, parallel=True)


def _fan_in(variant, function, reference=_fanned_in, ordered=True, **options):
    return Operator(
        f"parallel_interleave {variant}",
        lambda d: d.parallel_interleave(function, 3, 2, not ordered, resume="replay", **options),
        reference,
        concurrent=True,
        ordered=ordered,
    )


def _parallel_map(variant, function, *args, **options):
    return Operator(
        f"map {variant}", lambda d: d.map(function, *args, **options), _mapped, concurrent=True
    )


def _turn(position):
    """Weights by which two datasets take turns, until one ends and leaves the rest to the other."""
    return [1e-99, 2.5] if position % 2 else [1, 1e-99]


def _scheduled(variant, weights):
    return Operator(
        f"sample_from_datasets {variant}",
        lambda d: Dataset.sample_from_datasets([d, Dataset.range(5)], weights, seed=1),
        lambda e: ref.take_turns(e, iter(range(5))),
    )


def _distributed(remainder, count, rank):
    def apply(dataset):
        # The filter keeps it from being indexed, where an error is raised on one rank only.
        return dataset.filter(lambda _: True).distribute(count, rank, remainder=remainder)

    return Operator(
        f"distribute {remainder}", apply, lambda e: ref.distribute(e, count, rank, remainder)
    )


def _chained(events, others):
    yield from events
    yield from others


OPERATORS = [
    Operator("map auto", lambda d: d.map(inc), _mapped),
    Operator("map inline", lambda d: d.map(inc, executor="inline"), _mapped),
    Operator("map thread", lambda d: d.map(inc, executor="thread"), _mapped),
    Operator("map async", lambda d: d.map(slowly(inc)), _mapped),
    Operator(
        "map coroutine", lambda d: d.map(lambda x: slowly(inc)(x) if x % 3 else x + 1), _mapped
    ),
    Operator("map retried", lambda d: d.map(slowly(inc), retries=1, timeout=60), _mapped),
    Operator("map keyed alone", lambda d: d.map(slowly(inc), key=residue), _mapped),
    _parallel_map("parallel", inc, 3),
    _parallel_map("parallel inline", inc, 3, executor="inline"),
    _parallel_map("parallel thread", inc, 3, executor="thread"),
    _parallel_map("parallel async", slowly(inc), 3),
    _parallel_map("parallel coroutine", lambda x: slowly(inc)(x), 3, executor="inline"),
    _parallel_map("tuned", slowly(inc), AUTOTUNE),
    _parallel_map("keyed", slowly(inc), 3, key=residue),
    Operator(
        "map sloppy",
        lambda d: d.map(slowly(inc), 3, False),
        _mapped,
        concurrent=True,
        ordered=False,
    ),
    Operator("map limited", lambda d: d.map(inc, limit=RateLimit(3)), _mapped, timed=True),
    Operator(
        "map limited parallel",
        lambda d: d.map(slowly(inc), 3, limit=[RateLimit(2), RateLimit(3, 2).by(residue)]),
        _mapped,
        concurrent=True,
        timed=True,
    ),
    Operator("map on_error", lambda d: d.map(odd_or_fail, on_error=ignore), _filtered),
    Operator(
        "map on_error parallel",
        lambda d: d.map(slowly(odd_or_fail), 3, on_error=ignore),
        _filtered,
        concurrent=True,
    ),
    # These read a batch ahead, as a concurrent stage does.
    Operator(
        "map_batch",
        lambda d: d.map_batch(inc_each, 3, wait=2, split_on=OverflowError),
        _mapped,
        concurrent=True,
        timed=True,
    ),
    Operator(
        "map_batch parallel",
        lambda d: d.map_batch(
            inc_each_slowly, 3, wait=2, split_on=OverflowError, num_parallel_calls=2, key=residue
        ),
        _mapped,
        concurrent=True,
        timed=True,
    ),
    Operator("filter", lambda d: d.filter(odd), _filtered),
    Operator("filter async", lambda d: d.filter(slowly(odd)), _filtered),
    Operator(
        "filter parallel",
        lambda d: d.filter(slowly(odd), num_parallel_calls=3),
        _filtered,
        concurrent=True,
    ),
    Operator("random_map", lambda d: d.random_map(lambda x, g: x + int(g.integers(9)), 1), None),
    Operator("scan", lambda d: d.scan(0, lambda s, x: (s + x, s + x)), ref.running_total),
    Operator("transform", lambda d: d.transform(PairSums), ref.pair_sums),
    Operator("transform async", lambda d: d.transform(stateless(generate_slowly)), _flattened),
    Operator(
        "take_while",
        lambda d: d.take_while(lambda x: x != 27),
        lambda e: ref.take_while(e, lambda x: x != 27),
    ),
    Operator("unique", lambda d: d.unique(), lambda e: ref.unique(e, int)),
    Operator(
        "unique keyed",
        lambda d: d.unique(key=lambda x: x // 2),
        lambda e: ref.unique(e, lambda x: x // 2),
    ),
    Operator("ensure_spec", lambda d: d.ensure_spec(Spec((), "int64"))),
    Operator("flat_map lists", lambda d: d.flat_map(copies), _flattened),
    Operator("flat_map awaited", lambda d: d.flat_map(slowly(copies)), _flattened),
    Operator("flat_map generators", lambda d: d.flat_map(generate, resume="replay"), _flattened),
    Operator("flat_map async", lambda d: d.flat_map(generate_slowly, resume="replay"), _flattened),
    Operator("flat_map datasets", lambda d: d.flat_map(as_dataset), _flattened),
    Operator("interleave lists", lambda d: d.interleave(copies, 3, 2), _interleaved),
    Operator("interleave datasets", lambda d: d.interleave(as_dataset, 3, 2), _interleaved),
    Operator(
        "interleave async",
        lambda d: d.interleave(generate_slowly, 3, 2, resume="replay"),
        _interleaved,
    ),
    Operator(
        "interleave parallel",
        lambda d: d.interleave(generate_slowly, 3, 2, 2, resume="replay"),
        _fanned_in,
        concurrent=True,
    ),
    _fan_in("lists", copies),
    _fan_in("generators", generate, buffer_output_elements=1),
    _fan_in("async", generate_slowly, prefetch_input_elements=2),
    _fan_in("datasets", as_dataset),
    _fan_in("sloppy", generate_slowly, _flattened, ordered=False),
    Operator("take", lambda d: d.take(25), lambda e: ref.take(e, 25)),
    Operator("skip", lambda d: d.skip(4), lambda e: ref.skip(e, 4)),
    Operator("repeat", lambda d: d.repeat(1)),
    Operator("shard", lambda d: d.shard(3, 1), lambda e: ref.shard(e, 3, 1)),
    _distributed("drop", 3, 1),
    _distributed("pad", 3, 2),
    Operator(
        "enumerate", lambda d: d.enumerate().map(sum), lambda e: ref.map_(ref.numbered(e), sum)
    ),
    Operator("batch", lambda d: d.batch(3).map(total), _batched),
    Operator("batch collated", lambda d: d.batch(3, collate=sum), _batched),
    Operator("batch timed", lambda d: d.batch(3, timeout=1e6).map(total), _batched, timed=True),
    Operator("padded_batch", lambda d: d.map(lambda x: [x]).padded_batch(3).map(total), _batched),
    Operator(
        "bucket_by_sequence_length",
        lambda d: d.bucket_by_sequence_length(odd, [1], [2, 2]).map(total),
        _grouped,
    ),
    Operator(
        "batch_by_cost",
        lambda d: d.batch_by_cost(7, lambda x: x % 9).map(total),
        lambda e: ref.map_(ref.groups_by_cost(e, 7, lambda x: x % 9), sum),
    ),
    Operator(
        "pack concat",
        lambda d: d.map(copies).pack(3).map(lambda row: total(row["tokens"])),
        lambda e: _batched(_flattened(e)),
    ),
    Operator(
        "pack first_fit",
        lambda d: (
            d.map(copies).pack(4, mode="first_fit", open_rows=2).map(lambda r: total(r["tokens"]))
        ),
        lambda e: ref.map_(ref.first_fit(ref.map_(e, copies), 4, 2), sum),
    ),
    Operator("unbatch", lambda d: d.map(copies).unbatch(), _flattened),
    Operator(
        "rebatch",
        lambda d: d.map(copies).rebatch(3).map(total),
        lambda e: _batched(_flattened(e)),
    ),
    Operator(
        "window", lambda d: d.window(3, 2).map(sum), lambda e: ref.map_(ref.windows(e, 3, 2), sum)
    ),
    Operator(
        "group_by_window", lambda d: d.group_by_window(odd, lambda _, w: [sum(w)], 2), _grouped
    ),
    Operator(
        "window_by_time",
        lambda d: d.window_by_time(4, timestamp=float, on_late=inc).map(lambda w: sum(w[2])),
        None,
    ),
    Operator("window_by_time sliding", lambda d: _event_sums(d, 4, shift=2), None),
    Operator(
        "window_by_time partitioned",
        lambda d: _event_sums(d, 2, partition=odd, num_partitions=2, max_ahead=9),
        None,
    ),
    Operator(
        "zip",
        lambda d: Dataset.zip(d, Dataset.counter()).map(sum),
        lambda e: ref.map_(ref.numbered(e), sum),
        concurrent=True,
    ),
    Operator(
        "concatenate", lambda d: d.concatenate(Dataset.range(2)), lambda e: _chained(e, [0, 1])
    ),
    Operator(
        "merge",
        lambda d: Dataset.merge(d, Dataset.range(2)),
        lambda e: _chained([0, 1], e),
        concurrent=True,
        ordered=False,
    ),
    Operator(
        "sample_from_datasets",
        lambda d: Dataset.sample_from_datasets([d, Dataset.range(5)], seed=1),
        None,
    ),
    _scheduled("function", _turn),
    _scheduled("async", slowly(_turn)),
    _scheduled("dataset", Dataset.counter().map(_turn)),
    Operator(
        "choose_from_datasets",
        lambda d: Dataset.choose_from_datasets([d, Dataset.counter()], Dataset.range(2).repeat()),
        lambda e: ref.alternate(e, itertools.count()),
    ),
    Operator("shuffle", lambda d: d.shuffle(4, seed=1), None),
    Operator("split", lambda d: d.split([0.7, 0.3], key=int)[0], None),
    Operator("prefetch", lambda d: d.prefetch(2), concurrent=True),
    Operator("prefetch tuned", lambda d: d.prefetch(), concurrent=True),
    Operator("cache", lambda d: d.cache()),
    Operator(
        "ignore_errors",
        lambda d: d.ignore_errors(on_error=lambda error, element: None),
        lambda e: itertools.filterfalse(ref.failed, e),
    ),
    Operator("throttle", lambda d: d.throttle(3), timed=True),
    Operator("tap", lambda d: d.tap(lambda b: b.map(slowly(inc)).batch(2)), concurrent=True),
    Operator("progress", lambda d: d.progress()),
    Operator("apply", lambda d: d.apply(lambda same: same)),
]


def then(function, finish):
    """A function, sync or async as `function` is, that returns `finish(function(x))`."""
    if not inspect.iscoroutinefunction(function):
        return lambda x: finish(function(x))

    async def call(x):
        return finish(await function(x))

    return call


def _given(function, choose):
    """As `function`, for an operator that calls it with other arguments than the int."""
    if not inspect.iscoroutinefunction(function):
        return lambda a, b=None: function(choose(a, b))

    async def call(a, b=None):
        return await function(choose(a, b))

    return call


def _listed(function):
    return then(function, lambda x: [x])


CALLERS = {
    "map": lambda d, f: d.map(f),
    "map fused": lambda d, f: d.map(int).map(f).map(int),
    "map thread": lambda d, f: d.map(f, executor="thread"),
    "map parallel": lambda d, f: d.map(f, 3),
    "map tuned": lambda d, f: d.map(f, AUTOTUNE),
    "map timed": lambda d, f: d.map(f, timeout=1e6),
    "map key": lambda d, f: d.map(int, 3, key=f),
    "map limited": lambda d, f: d.map(f, 3, limit=RateLimit(10**9)),
    "map cost": lambda d, f: d.map(int, limit=RateLimit(10**9).by(f)),
    "map_batch": lambda d, f: d.map_batch(_given(_listed(f), lambda batch, _: batch[0]), 1),
    "map_batch cost": lambda d, f: d.map_batch(list, 1, limit=RateLimit(10**9).by(f)),
    "filter": lambda d, f: d.filter(then(f, lambda _: True)),
    "random_map": lambda d, f: d.random_map(_given(f, lambda x, _: x)),
    "scan": lambda d, f: d.scan(0, _given(then(f, lambda x: (0, x)), lambda _, x: x)),
    "transform": lambda d, f: d.transform(stateless(_listed(f))),
    "take_while": lambda d, f: d.take_while(then(f, lambda _: True)),
    "unique": lambda d, f: d.unique(key=f),
    "split": lambda d, f: d.split([1], key=f)[0],
    "flat_map": lambda d, f: d.flat_map(_listed(f)),
    "interleave": lambda d, f: d.interleave(_listed(f), 1),
    "parallel_interleave": lambda d, f: d.parallel_interleave(_listed(f), 1),
    "batch": lambda d, f: d.batch(1, collate=_given(f, lambda group, _: group[0])),
    "bucket_by_sequence_length": lambda d, f: d.bucket_by_sequence_length(f, [], [1]).unbatch(),
    "batch_by_cost": lambda d, f: d.batch_by_cost(1, then(f, lambda _: 1)).unbatch(),
    "group_by_window key": lambda d, f: d.group_by_window(f, lambda _, window: window, 1),
    "group_by_window reduce": lambda d, f: d.group_by_window(
        int, _given(_listed(f), lambda key, _: key), 1
    ),
    "group_by_window size": lambda d, f: d.group_by_window(
        int, lambda _, window: window, window_size_func=then(f, lambda _: 1)
    ),
    "window_by_time": lambda d, f: d.window_by_time(1, timestamp=f).map(lambda w: w[2][0]),
    "inner dataset": lambda d, f: d.flat_map(lambda x: Dataset.from_tensors(x).map(f)),
}


def every_operator(where=lambda operator: True):
    chosen = [operator for operator in OPERATORS if where(operator)]
    return pytest.mark.parametrize("operator", chosen, ids=[each.name for each in chosen])


every_caller = pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)


def faulty(x):
    if x % 10 in (3, 4):
        raise BadElement(x)
    return x


async def next_event(stream):
    """The next element, a `Failed`, or `None` at the end."""
    try:
        return await anext(stream, None)
    except BadElement as error:
        return Failed(str(error))


async def read_events(stream):
    events = []
    while (event := await next_event(stream)) is not None:
        events.append(event)
    return events


async def events_of(dataset, **options):
    async with dataset.open(epoch=0, **options) as stream:
        return await read_events(stream)


async def expected(operator, count, function=int):
    """The events of `operator` over `range(count).map(function)`."""
    if operator.reference is not None:
        return list(operator.reference(ref.map_(range(count), function)))
    plainly = Dataset.range(count).map(function, executor="inline")
    return await events_of(operator.apply(plainly), read_ahead=False)


def same(operator, events, others):
    if operator.ordered:
        return events == others
    return sorted(events, key=repr) == sorted(others, key=repr)
