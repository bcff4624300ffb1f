"""Notes when each stage of a traced run works and waits. `trace_file` writes that out."""

from __future__ import annotations

import os
import time
from collections import deque
from threading import current_thread
from time import perf_counter
from typing import Literal, NamedTuple

from ops.runtime.threads import Worker

MAX_SPANS = 250_000
"""How many spans a trace keeps: the first ones."""

SHORTEST_WAIT = 0.0001
"""Fewer seconds are the cost of asking for what was ready, and would only fill the trace."""

Kind = Literal["call", "work", "wait", "checkpoint"]
"""A call is of a user's function, and work is an operator's own."""

Details = dict[str, str | int] | None


class Span(NamedTuple):
    """A stretch of time, by `perf_counter`. It holds nothing of the user's but names."""

    tracer: Tracer
    kind: Kind
    name: str
    thread: int
    """The system's number of the thread, or 0 for that of the event loop and in a worker."""
    start: float
    end: float
    details: Details


class Process(NamedTuple):
    """Which process a recorder is in."""

    host: str
    pid: int


class WorkerSpans(NamedTuple):
    """What a worker process has recorded since its last answer."""

    process: Process
    clock_origin: float
    spans: list[tuple[str, Kind, str, float, float, Details]]
    """Each has the name of its stage in place of the tracer. It has no thread: a worker starts new
    ones for each inner dataset, which must not each get a track."""


class Recorder:
    """The spans that have yet to be written, or to be sent by a worker. Any thread may add one."""

    def __init__(self) -> None:
        import socket  # Not at the top, so that importing stays quick.

        self.process = Process(socket.gethostname(), os.getpid())
        self.clock_origin = time.time() - perf_counter()
        """The wall clock's time when `perf_counter` was 0. It lines up those of two machines."""
        self.spans: deque[Span] = deque()
        self.tracers: list[Tracer] = []
        """Each comes before those of its inputs."""
        self.is_on = True

    def take(self, most: int = MAX_SPANS) -> list[Span]:
        """Remove the oldest spans."""
        return [self.spans.popleft() for _ in range(min(most, len(self.spans)))]

    def export(self) -> WorkerSpans:
        """Remove all spans, for another process."""
        spans = [(s.tracer.name, s.kind, s.name, s.start, s.end, s.details) for s in self.take()]
        return WorkerSpans(self.process, self.clock_origin, spans)


class Tracer:
    """Records the spans of one place in a plan. As for a meter, that includes all its passes."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        consumer: Tracer | None = None,
        process: Process | None = None,
    ) -> None:
        self.recorder = recorder
        self.name = name
        self.process = process or recorder.process
        self._consumer = consumer
        self._worked_until = 0.0
        self._in_workers: dict[tuple[Process, str], Tracer] = {}
        recorder.tracers.append(self)

    def for_input(self, name: str) -> Tracer:
        """A new tracer, for a stage that feeds this one."""
        return Tracer(self.recorder, name, self)

    def record(self, kind: Kind, start: float, name: str = "", details: Details = None) -> float:
        """Record a span of this thread that ends now, and return that time."""
        end = perf_counter()
        if kind != "wait":
            self._worked_until = end
        elif end - start < SHORTEST_WAIT:
            return end
        thread = current_thread()
        number = (thread.native_id or 0) if isinstance(thread, Worker) else 0
        self._add(Span(self, kind, name or self.name, number, start, end, details))
        return end

    def pulled(self, since: float) -> None:
        """Record that this stage's consumer has been waiting for it."""
        if self._consumer is not None:
            self._consumer.record("wait", since, "wait for input", {"from": self.name})

    def got_room(self, since: float) -> None:
        """Record a wait for room. While its own calls were what filled it, that was not one."""
        self.record("wait", max(since, self._worked_until), "wait for room")

    def adopt(self, sent: WorkerSpans) -> None:
        """Record what a worker process has done for this stage."""
        shift = sent.clock_origin - self.recorder.clock_origin
        for stage, kind, name, start, end, details in sent.spans:
            if (tracer := self._in_workers.get((sent.process, stage))) is None:
                tracer = Tracer(self.recorder, stage, process=sent.process)
                self._in_workers[sent.process, stage] = tracer
            self._add(Span(tracer, kind, name, 0, start + shift, end + shift, details))
        self._worked_until = perf_counter()

    def _add(self, span: Span) -> None:
        # Even if the disk hangs, no more pile up than could ever be written, and one to show that.
        if self.recorder.is_on and len(spans := self.recorder.spans) <= MAX_SPANS:
            spans.append(span)


class Timing:
    """Records the body of a `with` as a span, with the class of the error that ends it, if any."""

    __slots__ = ("_kind", "_name", "_start", "_tracer")

    def __init__(self, tracer: Tracer, kind: Kind, name: str = "") -> None:
        self._tracer, self._kind, self._name = tracer, kind, name

    def __enter__(self) -> None:
        self._start = perf_counter()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        details = None if error is None else ended_by(error)
        self._tracer.record(self._kind, self._start, self._name, details)


def ended_by(error: type[BaseException]) -> Details:
    """The details of a span that an error has ended. Its message could quote an element."""
    return {"error": error.__name__}
