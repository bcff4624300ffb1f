"""What the stages of a stream have done so far."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from ops.errors import printable_name
from ops.runtime import Meter, Stage


@dataclass(frozen=True, slots=True)
class StageStats:
    """One operator's counters, summed over all its passes and inner datasets."""

    name: str
    elements: int
    """How many it has given."""
    errors: int
    """How many elements failed here."""
    busy_seconds: float
    """Time in its own work, summed over parallel calls. Waiting for its input is not work."""
    buffered: int
    """How many elements it holds now."""
    parallelism: int
    """How many calls or inputs it may have going at once."""
    executor: str
    """Where it last ran: "inline" (on the loop) or "thread", unless told otherwise."""


@dataclass(frozen=True, slots=True)
class Stats:
    """The stages of a stream, sources first. It prints as a table."""

    stages: tuple[StageStats, ...]

    @property
    def bottleneck(self) -> StageStats:
        """The stage that limits throughput: the busiest, for its parallelism."""
        return max(self.stages, key=lambda stage: stage.busy_seconds / stage.parallelism)

    def __str__(self) -> str:
        bottleneck = self.bottleneck
        rows = [["stage", "elements", "errors", "busy s", "buffered", "parallel", "executor", ""]]
        for stage in self.stages:
            name = printable_name(stage.name)
            numbers = map(format, astuple(stage)[1:-1], (",", ",", ".3f", ",", ","))
            rows.append([name, *numbers, stage.executor, "<- bottleneck" * (stage is bottleneck)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{align}{width}" for align, width in zip("<>>>>><<", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def collect_stats(top: Meter, stages: Iterable[Stage]) -> Stats:
    """Read the meters below `top`, and the buffers of the stages that are alive."""
    buffered: Counter[Meter] = Counter()
    for stage in stages:
        buffered[stage.meter] += 0 if stage.stopped else stage.buffered

    rows = []
    unvisited = [(meter, 1) for meter in list(top.children.values())]
    while unvisited:  # Each comes before its inputs, the last of them first.
        meter, copies = unvisited.pop()
        counters = int(meter.elements), int(meter.errors), float(meter.busy), buffered[meter]
        parallelism = meter.parallelism * copies
        rows.append(StageStats(meter.label.name, *counters, parallelism, meter.executor))
        # An interleave runs as many copies of its inner datasets as it reads at once.
        for (place, *_), child in list(meter.children.items()):
            unvisited.append((child, parallelism if place == "inner" else copies))
    return Stats(tuple(reversed(rows)))
