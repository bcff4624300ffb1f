"""Reads a trace, and checks it against what the Chrome trace format asks."""

import json
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    name: str
    kind: str
    pid: int
    track: str | None
    """`None` for a pair of async events."""
    start: int
    end: int
    details: dict


class Trace:
    def __init__(self, path):
        text, events = path.read_text("utf-8"), defaultdict(list)
        assert "\\ud8" not in text.replace("\\\\", ""), "Perfetto refuses escaped surrogates"
        for event in json.loads(text):
            events[event["ph"]].append(event)
        assert set(events) <= {"M", "X", "b", "e", "i"}

        def names(what, key):
            given = [(e[key], e["args"]["name"]) for e in events["M"] if e["name"] == what]
            assert len(dict(given)) == len(given), "a number stands for two things"
            return dict(given)

        self.processes, self.tracks = names("process_name", "pid"), names("thread_name", "tid")
        self.marks = [event["name"] for event in events["i"]]

        times = defaultdict(list)
        for event in events["X"]:
            times[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        for track in times.values():
            assert all(a[1] <= b[0] for a, b in pairwise(sorted(track))), "two spans overlap"

        ends = {event["id"]: event["ts"] for event in events["e"]}
        assert len(ends) == len(events["b"])
        self.spans = [_span(e, self.tracks[e["tid"]], e["ts"] + e["dur"]) for e in events["X"]]
        self.spans += [_span(e, None, ends[e["id"]]) for e in events["b"]]
        assert all(0 <= s.start <= s.end and s.pid in self.processes for s in self.spans)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def tracks_of(self, name):
        return {span.track for span in self.named(name)}

    def calls(self, name):
        """How many calls of a stage's function it shows."""
        return sum(span.details.get("elements", 1) for span in self.named(name))


def _span(event, track, end):
    details = event.get("args", {})
    return Span(event["name"], event["cat"], event["pid"], track, event["ts"], end, details)


def most_at_once(spans):
    return max(sum(other.start <= span.start < other.end for other in spans) for span in spans)
