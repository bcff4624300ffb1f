"""Puts spans on tracks, and spells them as events of the Chrome trace format.

The format knows only processes and threads, so each track poses as a thread. Perfetto shows
complete events wrongly if two on one track overlap without nesting. Ours never overlap at all.
"""

import json
from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from time import perf_counter

from ops.errors import printable_name
from ops.runtime.tracer import Details, Process, Recorder, Span, Tracer

_NUMBERS_PER_STAGE = 100
_WORK_TRACKS, _WAIT_TRACKS = range(64), range(64, 96)
"""Which of a stage's numbers are for what. Spans that find no free track are stacked instead."""

_FIRST_TID = 5_000_000
"""Above every real pid. Perfetto takes a thread with a process's number for its main thread."""

_LONGEST_NAME = 200
_WAITS = -1


@dataclass
class _StageTracks:
    """The tracks of one stage in one process."""

    pid: int
    first_tid: int
    """Perfetto lists tracks by their numbers, so a stage has a range of its own."""
    unused_for_work: Iterator[int] = field(default_factory=_WORK_TRACKS.__iter__)
    unused_for_waits: Iterator[int] = field(default_factory=_WAIT_TRACKS.__iter__)
    rows: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """For each thread, and for `_WAITS`: when each track is free, and its number. Sorted."""


class Layout:
    """Each method returns events, as JSON."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._origin = perf_counter()
        self._stages: dict[Tracer, _StageTracks] = {}
        self._pids = {recorder.process: recorder.process.pid}
        self._overflowed = 0

    def heading(self) -> list[str]:
        """What a trace starts with."""
        return _naming("process", self._recorder.process.pid, 0, "pipeline")

    def cut(self, reason: str) -> list[str]:
        """A mark across all tracks, which says why nothing follows."""
        mark = {"ph": "i", "s": "g", "pid": self._recorder.process.pid, "tid": 0}
        now = self._microseconds(perf_counter())
        return [_as_json(mark | {"ts": now, "name": f"trace cut: {reason}"})]

    def events(self, span: Span) -> list[str]:
        """Those of `span`, after the names of any process and track that are new."""
        events = [] if span.tracer in self._stages else self._add_stages()
        stage = self._stages[span.tracer]
        start, end = self._microseconds(span.start), self._microseconds(span.end)
        group = _WAITS if span.kind == "wait" else span.thread
        unused = stage.unused_for_waits if group == _WAITS else stage.unused_for_work
        row = stage.rows.setdefault(group, [])
        # Spans come as they end. Taking the track that became free last then needs no more
        # tracks than there were spans at once.
        if free := bisect_right(row, (start, stage.first_tid + _NUMBERS_PER_STAGE)):
            _, tid = row.pop(free - 1)
        elif (number := next(unused, None)) is not None:
            tid = stage.first_tid + number
            events += _naming("thread", stage.pid, tid, _track_name(span.tracer, group, len(row)))
        else:
            return events + self._overflow(span, stage, start, end)
        insort(row, (end, tid))
        place = f'"pid":{stage.pid},"tid":{tid},"ts":{start},"dur":{end - start}'
        what = f'"cat":"{span.kind}","name":{_quoted(span.name)}{_arguments(span.details)}'
        events.append(f'{{"ph":"X",{place},{what}}}')
        return events

    def _overflow(self, span: Span, stage: _StageTracks, start: int, end: int) -> list[str]:
        """A pair of async events. Those may overlap, and Perfetto stacks all of one name."""
        self._overflowed += 1
        name = span.name if span.kind != "wait" else f"{span.tracer.name}: {span.name}"
        place = f'"pid":{stage.pid},"tid":{stage.first_tid},"id":{self._overflowed}'
        what = f'"cat":"{span.kind}","name":{_quoted(name)}'
        return [
            f'{{"ph":"b",{place},"ts":{start},{what}{_arguments(span.details)}}}',
            f'{{"ph":"e",{place},"ts":{end},{what}}}',
        ]

    def _add_stages(self) -> list[str]:
        """Give each stage that has appeared since the last time its range, sources first."""
        events = []
        for tracer in reversed(self._recorder.tracers[len(self._stages) :]):
            if tracer.process not in self._pids:
                events += self._add_worker(tracer.process)
            first_tid = _FIRST_TID + _NUMBERS_PER_STAGE * len(self._stages)
            self._stages[tracer] = _StageTracks(self._pids[tracer.process], first_tid)
        return events

    def _add_worker(self, process: Process) -> list[str]:
        pid = process.pid
        while pid in self._pids.values():  # That of a process on another machine.
            pid += 1
        self._pids[process] = pid
        is_here = process.host == self._recorder.process.host
        name = "worker" if is_here else f"worker {process.pid} on {_shortened(process.host)}"
        return _naming("process", pid, 0, name)

    def _microseconds(self, time: float) -> int:
        # Whole numbers, so that no rounding of a reader's can make neighbours overlap.
        return max(0, round((time - self._origin) * 1e6))


def _track_name(tracer: Tracer, group: int, earlier: int) -> str:
    suffix = ": waits" if group == _WAITS else f": thread {group}" if group else ""
    return _shortened(tracer.name) + suffix + (f" #{earlier + 1}" if earlier else "")


def _naming(what: str, pid: int, tid: int, name: str) -> list[str]:
    event = {"ph": "M", "pid": pid, "tid": tid or pid, "name": f"{what}_name"}
    return [_as_json(event | {"args": {"name": name}})]


def _arguments(details: Details) -> str:
    if not details:
        return ""
    pairs = [f'"{key}":{_quoted(v) if isinstance(v, str) else v}' for key, v in details.items()]
    return f',"args":{{{",".join(pairs)}}}'


@lru_cache(1024)
def _quoted(name: str) -> str:
    return _as_json(_shortened(name))


def _as_json(value: object) -> str:
    # Perfetto refuses a whole file for one escaped surrogate pair, which is ASCII for an emoji.
    return json.dumps(value, ensure_ascii=False)


def _shortened(name: str) -> str:
    """As `stats` shows it: a NUL or half a surrogate pair could trip a reader."""
    return printable_name(name)[:_LONGEST_NAME]
