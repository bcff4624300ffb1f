import collections
import dataclasses
import random
import threading
from pathlib import Path

import numpy as np
import pytest

from ops.storage.codec import dumps, loads
from pipeline import CheckpointError
from tests.storage.test_codec import record
from tests.storage.values import everything, exact, shared

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Fresh:
    """Its pickled state is a temporary, whose address the next one could get."""

    def __init__(self, number):
        self.number = number

    def __getstate__(self):
        return [self.number]

    def __setstate__(self, state):
        [self.number] = state


def round_trip(value, allow_pickle=False):
    data = dumps(value, kind="test", allow_pickle=allow_pickle, share=True)
    return loads(data, kind="test", allow_pickle=allow_pickle)


def objects(*items):
    return np.fromiter(items, object, len(items))


ROWS = {
    "array": lambda n: np.full(25, n),
    "line": lambda n: f"{n:0200}",
    "bytes": lambda n: b"%0200d" % n,
    "bytearray": lambda n: bytearray(200),
    "int": lambda n: 2**1600 + n,
    "list": lambda n: [n + 0.5] * 25,
    "tuple": lambda n: (n + 0.5,) * 25,
    "set": lambda n: {n + k / 25 for k in range(25)},
    "dict": lambda n: {"id": n, "scores": [0.5] * 25},
    "exception": lambda n: ValueError(n, [0.5] * 25),
    "named tuple": lambda n: Pair(n, f"{n:0200}"),
    "dataclass": lambda n: Box(np.full(25, n)),
}


@pytest.mark.parametrize("kind", ROWS)
def test_overlapping_windows_hold_each_row_once(kind):
    allow_pickle = kind in ("named tuple", "dataclass")
    rows = list(map(ROWS[kind], range(300)))
    windows = [rows[start : start + 100] for start in range(200)]

    data = dumps(windows, kind="test", allow_pickle=allow_pickle, share=True)
    loaded = loads(data, kind="test", allow_pickle=allow_pickle)

    references = 3 * 200 * 100
    assert len(data) < 1.1 * len(dumps(rows, kind="test", allow_pickle=True)) + references
    assert exact([loaded[0], loaded[100], loaded[-1]]) == exact(windows[:200:100] + windows[-1:])
    assert len({id(row) for window in loaded for row in window}) == 299


def test_every_value_comes_back_exactly():
    assert exact(round_trip(everything())) == exact(everything())


def test_a_file_of_version_2_still_opens():
    data = (Path(__file__).parent / "kept" / "values.v2").read_bytes()

    loaded = loads(data, kind="test", allow_pickle=True)

    assert exact(loaded) == exact(shared())
    values, again, lines, backwards, row, holder, in_pickle, same_holder = loaded
    assert values[-1] is again[-1]
    assert lines[0] is backwards[-1]
    assert holder is same_holder
    assert holder.row is row
    assert holder.first_seen is in_pickle


def test_the_bytes_are_as_documented():
    inner = [None]

    assert dumps([inner, inner], kind="test", share=True) == record(
        b"&l\x02*&l\x01*N\x00@\x00\x01", version=2
    )


@pytest.mark.parametrize("payload", [b"@\x00", b"&N\x01", b"&l\x01*@\x00\x00"])
def test_a_reference_to_nothing_is_damage(payload):
    with pytest.raises(CheckpointError, match="damaged"):
        loads(record(payload, version=2), kind="test")


def test_a_pickle_still_needs_permission():
    with pytest.raises(CheckpointError, match="allow_pickle=True"):
        dumps([Box(1)], kind="test", share=True)
    with pytest.raises(CheckpointError, match="allow_pickle=True"):
        loads(dumps([Box(1)], kind="test", allow_pickle=True, share=True), kind="test")


@pytest.mark.parametrize("pickled", [False, True])
def test_a_reference_does_not_count_as_nesting(pickled):
    chain = [None]
    for _ in range(5000):
        chain.append(Box(chain[-1]) if pickled else {"content": chain[-1]})

    loaded = round_trip(chain, pickled)

    assert [id(link.content if pickled else link["content"]) for link in loaded[1:]] == [
        id(link) for link in loaded[:-1]
    ]


def test_a_temporary_is_not_taken_for_an_earlier_one():
    texts = [np.array([f"{n:0100}"] * 9, np.dtypes.StringDType()) for n in range(100)]
    ranges = [range(n) for n in range(100)]

    loaded = round_trip([texts, ranges, list(map(Fresh, range(100)))], allow_pickle=True)

    assert exact(loaded[:2]) == exact([texts, ranges])
    assert [fresh.number for fresh in loaded[2]] == list(range(100))


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_nothing_refers_into_an_attribute_that_was_replaced(allow_pickle):
    row, other = [1], [2]
    error = ValueError(other, [row, threading.Lock()])
    error.lost = [row, Box([row, threading.Lock()])]
    setattr(error, "long_name" * 10, row)

    loaded, loaded_row, loaded_other = round_trip([error, row, other], allow_pickle)

    assert (loaded_row, loaded_other) == (row, other)
    assert loaded.args[0] is loaded_other
    assert list(vars(loaded)) == ["lost", "long_name" * 10]
    assert loaded.lost[0] == loaded.lost[1].content[0] == row
    assert getattr(loaded, "long_name" * 10) is loaded_row


def test_a_value_that_contains_itself_needs_pickle_and_keeps_its_cycle():
    loop, family = [[1]], []
    loop.append(loop)
    family += Box(family), Box(family)
    with pytest.raises(CheckpointError, match="contains itself"):
        round_trip(loop)

    loop, family, first = round_trip([loop, family, loop[0]], allow_pickle=True)

    assert loop[0] is first
    assert loop[1] is loop
    assert family[0].content is family[1].content is family


@pytest.mark.parametrize("short_by", range(12, 24))
def test_a_number_may_fall_on_the_edge_of_a_frame(short_by):
    data = bytes(2**20 - short_by)

    assert round_trip([data, data]) == [data, data]


def random_graph(draw):
    made = [ROWS[kind](n) for n in range(4) for kind in ("array", "line", "bytes", "bytearray")]
    containers = [
        list,
        tuple,
        lambda parts: dict(enumerate(parts)),
        lambda parts: objects(*parts),
        lambda parts: ValueError(*parts),
        lambda parts: Pair(parts[0], parts[1:]),
        Box,
    ]
    for number in range(30):
        if draw.random() < 0.2:  # Strings that can be packed, unless one has been seen.
            made.append([f"{number}:{n}" * draw.choice([1, 40]) for n in range(9)])
            made.append(draw.choice(made[-1]))
        else:
            made.append(draw.choice(containers)(draw.choices(made, k=draw.randint(1, 4))))
    return draw.sample(made, len(made))


def identities(value, seen):
    """The value as a tree, in which an object that was met before is only its rank."""
    if isinstance(value, str) and len(value) < 64:
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    if isinstance(value, dict | Box):
        parts = value.values() if isinstance(value, dict) else [value.content]
    elif isinstance(value, Exception):
        parts = value.args
    elif isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        parts = value
    else:
        return exact(value)
    return type(value), [identities(part, seen) for part in parts]


@pytest.mark.parametrize("seed", range(100))
def test_any_graph_keeps_its_values_and_identities(seed):
    graph = random_graph(random.Random(seed))

    assert identities(round_trip(graph, allow_pickle=True), {}) == identities(graph, {})
