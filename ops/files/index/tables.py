"""Reads the rows of Parquet files, Arrow files and data frames at any position."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from ops.elements.block import Block
from ops.elements.permutation import Numbers
from ops.files.arrow.columns import layout_of, to_block
from ops.files.arrow.convert import Rows, Unconvertible
from ops.files.arrow.cutting import plain_blocks
from ops.files.arrow.types import arrow, take
from ops.files.index.open_files import OpenFiles
from ops.files.index.row_groups import Group, RowGroupFiles
from ops.files.index.stage import FETCH_BYTES, Fetcher, FetchingStage
from ops.files.parser import Damage, data_error
from ops.files.reader import FileSource
from ops.operators.indexed.operators import IndexedSource
from ops.operators.indexed.stage import RowQueue
from ops.plan import Properties, checksum, opaque
from ops.runtime import Scope, Stage
from ops.urls import shown

CACHE_BYTES = 256 * 2**20
"""How much of the decoded groups is kept for later rows. The latest is kept at any size."""

_ROWS_AT_A_TIME = 256


class ReadTable(IndexedSource):
    """Gives the rows that its sequential reader gives."""

    parts: tuple[FileSource] = opaque()
    groups: RowGroupFiles = opaque()

    keeps_columns = True

    @property
    def holds_data(self) -> bool:  # type: ignore[override]
        return self.parts[0].holds_data

    def derive(self, given: Properties) -> Properties:
        return Properties(sum(map(sum, self.groups.sizes)))

    def arguments(self) -> dict[str, Any]:
        versions = not self.holds_data and checksum(repr(self.groups.stamps))
        return self.parts[0].arguments() | {"rows": self.length(), "file_versions": versions}

    def reader(self, scope: Scope, rows: RowQueue) -> Stage:
        return FetchingStage(scope, rows, _TableFetcher(self.groups, _TakenRows))

    def block_reader(self, scope: Scope, rows: RowQueue) -> Stage:
        return FetchingStage(scope, rows, _TableFetcher(self.groups, _TakenBlocks))


class _Part(NamedTuple):
    """Some rows of a window, and their places in it."""

    places: Numbers
    rows: Any
    """A record batch, or the error that they all fail with."""


class _TableFetcher(Fetcher):
    def __init__(self, groups: RowGroupFiles, result: "type[_TakenRows]") -> None:
        self.files = OpenFiles(groups.files, groups.stamps)
        self._groups = groups
        self._result = result
        self._starts = np.cumsum([0, *chain.from_iterable(groups.sizes)])
        """The first row of each group. Here, groups are numbered through all the files."""
        self._first_groups = np.cumsum([0, *map(len, groups.sizes)])
        self._cache: OrderedDict[int, tuple[Group, int]] = OrderedDict()
        self._cached_bytes = 0
        self._row_bytes = 1
        """What a row took in the last window."""

    def fetch(self, rows: Numbers) -> "_TakenRows":
        rows = rows[: max(1, FETCH_BYTES // self._row_bytes)]
        groups = np.searchsorted(self._starts, rows, "right") - 1
        files = np.searchsorted(self._first_groups, groups, "right") - 1
        places, parts = dict(_places_by(groups)), []
        for number, group in self._load(list(places)):
            own = places[number]
            if isinstance(group, Exception):
                parts.append(_Part(own, group))
            else:
                parts += _take(group, rows[own] - self._starts[number], own)
        parts = _merged(parts)
        size = sum(getattr(part.rows, "nbytes", 0) for part in parts)
        self._row_bytes = 1 + size // len(rows)
        return self._result(parts, [shown(file.path) for file in self._groups.files], files)

    def _load(self, numbers: list[int]) -> Iterator[tuple[int, Group | Exception]]:
        """These groups: first those in the cache, before the others push them out."""
        lacking = np.array([number for number in numbers if number not in self._cache], int)
        for number in numbers:
            if number in self._cache:
                self._cache.move_to_end(number)
                yield number, self._cache[number][0]
        for file, which in _places_by(np.searchsorted(self._first_groups, lacking, "right") - 1):
            yield from self._load_from(file, lacking[which].tolist())

    def _load_from(self, file: int, numbers: list[int]) -> Iterator[tuple[int, Group | Exception]]:
        while numbers:
            within = [number - int(self._first_groups[file]) for number in numbers]
            try:
                with self.files.borrow(file) as opened:
                    for group in self._groups.load(file, opened.file, within):
                        opened.check()
                        self._keep(numbers[0], group)
                        yield numbers.pop(0), group
            except Damage as damage:  # The other groups may be sound.
                path = shown(self._groups.files[file].path)
                yield numbers.pop(0), data_error(path, str(damage), line=None)
            except Exception as error:
                while numbers:
                    yield numbers.pop(), error.with_traceback(None)

    def _keep(self, number: int, group: Group) -> None:
        self._cache[number] = group, (cost := self._groups.cost(group))
        self._cached_bytes += cost
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]

    def close(self) -> None:
        self._cache.clear()
        super().close()


def _places_by(keys: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each distinct key, in order, with the places that have it."""
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1)).tolist()
    for start, stop in pairwise([*firsts, len(keys)]):
        yield int(keys[order[start]]), order[start:stop]


def _take(group: Group, rows: Numbers, places: Numbers) -> Iterator[_Part]:
    """These rows of a group, with their dictionaries decoded."""
    starts = np.cumsum([0, *map(len, group)])
    for number, which in _places_by(np.searchsorted(starts, rows, "right") - 1):
        own = places[which]
        for batch in plain_blocks([_picked(group[number], rows[which] - starts[number])]):
            yield _Part(own[: len(batch)], batch)
            own = own[len(batch) :]


def _picked(batch: Any, rows: Numbers) -> Any:
    if (np.diff(rows) == 1).all():
        return batch.slice(rows[0], len(rows))
    pa = arrow()
    if not batch.num_columns:
        return pa.record_batch({"": pa.nulls(len(rows))}).select([])
    indices = pa.array(rows)
    return pa.record_batch([take(column, indices) for column in batch.columns], batch.schema.names)


def _merged(parts: list[_Part]) -> list[_Part]:
    """One part for each schema, which is mostly one in all, with its rows in order of place."""
    pa, alike, merged = arrow(), dict[Any, list[_Part]](), []
    for part in parts:
        if isinstance(part.rows, Exception) or not part.rows.num_columns:
            merged.append(part)
        else:
            schema = part.rows.schema
            alike.setdefault((*schema.names, *schema.types), []).append(part)
    for same in alike.values():
        places = np.concatenate([part.places for part in same])
        columns = map(pa.concat_arrays, zip(*[part.rows.columns for part in same], strict=True))
        batch, order = pa.record_batch(list(columns), same[0].rows.schema.names), places.argsort()
        merged.append(_Part(places[order], _picked(batch, order)))
    return merged


class _TakenRows:
    """A window of rows, as Arrow holds them."""

    def __init__(self, parts: list[_Part], paths: list[str], files: Numbers) -> None:
        self._parts = [part.rows for part in parts]
        self._paths, self._files = paths, files
        self._owners, self._offsets = np.empty((2, len(files)), int)
        """For each place, its part and its row in that."""
        for number, part in enumerate(parts):
            self._owners[part.places] = number
            self._offsets[part.places] = np.arange(len(part.places))

    def __len__(self) -> int:
        return len(self._files)

    def decode(self, start: int, most: int) -> tuple[list[Any], int]:
        rows, count = self._run(start, most)
        if isinstance(rows, Exception):
            return [copy.copy(rows) for _ in range(count)], count
        outcomes = self._parsed(rows, start).out
        for i, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):  # It has to name its own file.
                outcomes[i] = self._parsed(rows[i : i + 1], start + i).out[0]
        return outcomes, count

    def _run(self, start: int, most: int) -> tuple[Any, int]:
        """The rows from `start` on that are in one part, and their number."""
        owners = self._owners[start : start + most]
        count = int(np.append(owners != owners[0], True).argmax())
        rows, first = self._parts[owners[0]], int(self._offsets[start])
        return rows if isinstance(rows, Exception) else rows[first : first + count], count

    def _parsed(self, batch: Any, place: int) -> Rows:
        (parser := Rows(self._paths[self._files[place]])).feed(batch)
        return parser


class _TakenBlocks(_TakenRows):
    """The same, as blocks of columns."""

    def __init__(self, parts: list[_Part], paths: list[str], files: Numbers) -> None:
        super().__init__(list(map(_in_columns, parts)), paths, files)

    def decode(self, start: int, most: int) -> tuple[list[Any], int]:
        if type(part := self._parts[self._owners[start]]) is Block:
            block, count = self._run(start, part.rows_at_a_time(len(self)))
            return [block], count
        outcomes, count = super().decode(start, _ROWS_AT_A_TIME)
        return [
            each if isinstance(each, Exception) else Block.of_rows([each], layout_of(part))
            for each in outcomes
        ], count


def _in_columns(part: _Part) -> _Part:
    try:
        return part if isinstance(part.rows, Exception) else _Part(part.places, to_block(part.rows))
    except Unconvertible:
        return part
