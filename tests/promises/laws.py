"""What holds for the operators that have no reference in the catalogue.

`catalogue.expected` runs such an operator to learn what it gives, so it shows only that two runs
agree. These laws are plain code, and so also notice a fault that every run has.

The input is the ints from `FIRST`, which tells them from those that an operator adds.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.catalogue import every_operator
from tests.reference import failed

FIRST = 100

every_operator_without_a_reference = every_operator(lambda operator: not operator.reference)


class Law(NamedTuple):
    check: Callable
    """Asserts that the output events are possible, given the input events."""
    needs: Callable
    """How many inputs it takes to give these first outputs, if none fails and more follow."""


def shifted(x):
    return FIRST + x


def _elements(events):
    return [event for event in events if not failed(event)]


def _failures(events):
    """Each failure, with the number of elements before it."""
    return [(event, len(_elements(events[:i]))) for i, event in enumerate(events) if failed(event)]


def _check_random_map(inputs, outputs):
    added = {y - x for x, y in zip(_elements(inputs), _elements(outputs), strict=True)}
    assert len(added) > 1
    assert added <= set(range(9))
    assert _failures(outputs) == _failures(inputs)


def _check_shuffle(inputs, outputs):
    given, shuffled = _elements(inputs), _elements(outputs)
    assert shuffled != given
    assert sorted(shuffled) == given
    assert all(x in given[: i + 4] for i, x in enumerate(shuffled))
    assert _failures(outputs) == [(event, max(0, n - 3)) for event, n in _failures(inputs)]


def _check_split(inputs, outputs):
    assert outputs == [event for event in inputs if failed(event) or event in outputs]
    assert 0.5 < len(_elements(outputs)) / len(_elements(inputs)) < 0.9


def _check_sample(inputs, outputs):
    assert [event for event in outputs if event not in range(5)] == inputs
    assert [event for event in outputs if event in range(5)] == [0, 1, 2, 3, 4]


def _check_window_by_time(inputs, outputs, seconds=4, shift=4, partitions=1):
    events, sums, latest = [], {}, [0] * partitions
    for event in inputs:
        if failed(event):
            events.append(event)
            continue
        for start in range(event - event % shift, event - seconds, -shift):
            sums[start] = sums.get(start, 0) + event
        latest[event % partitions] = event
        events += [sums.pop(start) for start in sorted(sums) if start + seconds <= min(latest)]
    assert outputs == [*events, *(sums[start] for start in sorted(sums))]


LAWS = {
    "random_map": Law(_check_random_map, len),
    "shuffle": Law(_check_shuffle, lambda outputs: len(outputs) + 3),
    "split": Law(_check_split, lambda outputs: outputs[-1] - FIRST + 1),
    "sample_from_datasets": Law(_check_sample, lambda outputs: sum(x >= FIRST for x in outputs)),
    "window_by_time": Law(_check_window_by_time, lambda outputs: 4 * len(outputs) + 1),
    "window_by_time sliding": Law(
        partial(_check_window_by_time, shift=2), lambda outputs: 2 * len(outputs) + 1
    ),
    "window_by_time partitioned": Law(
        partial(_check_window_by_time, seconds=2, shift=2, partitions=2),
        lambda outputs: 2 * len(outputs) + 2,
    ),
}
