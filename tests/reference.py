"""What each operator means, in plain sequential code.

A stream is an iterator of events. An event is an element, or a `Failed` in its place.
"""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Failed:
    message: str


class BadElement(Exception):
    pass


def failed(event):
    return isinstance(event, Failed)


def map_(events, function):
    return flat_map(events, lambda x: [function(x)])


def filter_(events, predicate):
    return flat_map(events, lambda x: [x] if predicate(x) else [])


def flat_map(events, function):
    for event in events:
        yield from _inner(event, function)


def _inner(event, function):
    try:
        return [event] if failed(event) else function(event)
    except BadElement as error:
        return [Failed(str(error))]


def take(events, count):
    while count and (event := next(events, None)) is not None:
        count -= not failed(event)
        yield event


def take_while(events, predicate):
    return itertools.takewhile(lambda event: failed(event) or predicate(event), events)


def skip(events, count):
    for event in events:
        if failed(event) or not count:
            yield event
        else:
            count -= 1


def shard(events, count, index):
    return (event for i, event in enumerate(events) if failed(event) or i % count == index)


def distribute(events, count, rank, remainder):
    first, held, length = [], [], 0
    for length, event in enumerate(events, 1):
        if failed(event):
            yield event
        elif (length - 1) % count == rank:
            held.append(event)
        elif length <= rank:
            first.append(event)
        if held and (remainder != "drop" or length % count == 0):
            yield held.pop()
    if remainder == "pad" and first and 0 < length % count <= rank:
        yield first[(rank - length % count) % len(first)]


def numbered(events):
    return (event if failed(event) else (i, event) for i, event in enumerate(events))


def running_total(events):
    total = 0
    for event in events:
        total += 0 if failed(event) else event
        yield event if failed(event) else total


def unique(events, key):
    seen = set()
    for event in events:
        if failed(event):
            yield event
        elif key(event) not in seen:
            seen.add(key(event))
            yield event


def groups(events, size, key=lambda _: 0, drop_remainder=False):
    held = {}
    for event in events:
        if failed(event):
            yield event
            continue
        held.setdefault(key(event), []).append(event)
        if len(held[key(event)]) == size:
            yield held.pop(key(event))
    if not drop_remainder:
        yield from (group for _, group in sorted(held.items()))


def first_fit(events, length, open_rows):
    """Rows of whole sequences: the oldest, and then the longest that fits, again and again."""
    pool = []

    def take_row():
        row = pool.pop(0)
        while fitting := [each for each in pool if len(row + each) <= length]:
            row = row + pool.pop(pool.index(max(fitting, key=len)))
        return row

    for event in events:
        if failed(event):
            yield event
        elif event:
            while sum(map(len, [*pool, event])) > length * open_rows:
                yield take_row()
            pool.append(event)
            if sum(map(len, pool)) == length * open_rows:
                yield take_row()
    while pool:
        yield take_row()


def groups_by_cost(events, budget, cost):
    held = []
    for event in events:
        if failed(event):
            yield event
            continue
        if held and sum(map(cost, [*held, event])) > budget:
            yield held
            held = []
        held.append(event)
        if sum(map(cost, held)) >= budget:
            yield held
            held = []
    if held:
        yield held


def pair_sums(events):
    return map_(groups(events, 2), sum)


def windows(events, size, shift):
    held = []
    for event in events:
        if failed(event):
            yield event
            continue
        held.append(event)
        if len(held) == size:
            yield held
            held = held[shift:]
    while held:
        yield held
        held = held[shift:]


def interleave(events, function, cycle, block, *, parallel):
    slots, ended = [None] * cycle, False
    while not ended or any(slots):
        for index in range(cycle):
            given = 0
            while given < block:
                if slots[index] is None:
                    if (event := next(events, None)) is None:
                        ended = True
                        break
                    inner = _inner(event, function)
                    if not parallel and inner and failed(inner[0]):
                        yield inner[0]
                        continue
                    slots[index] = iter(inner)
                if (event := next(slots[index], None)) is None:
                    slots[index] = None
                    break
                given += parallel or not failed(event)
                yield event


def take_turns(events, others):
    while (event := next(events, None)) is not None:
        yield event
        events, others = others, events
    yield from others


def alternate(events, others):
    for other, event in zip(others, events, strict=False):
        yield event
        yield other
