"""`PrometheusCollector`: the statistics of streams, batchers and actors, for prometheus-client."""

from collections.abc import Iterator, Mapping
from typing import Any

from ops.extras import require
from ops.serving.dispatch import BatcherStats
from pipeline.blocking import BlockingStream
from pipeline.stats import Stats
from pipeline.stream import Stream

_LABELS = {"stage": ["stream", "position", "stage"], "batcher": ["batcher"], "actor": ["actor"]}

# Each is named after the field of the statistics that it shows.
_COUNTERS = {
    ("stage", "elements"): "Elements that the stage has given.",
    ("stage", "errors"): "Elements that failed in the stage.",
    ("stage", "busy_seconds"): "Time in the stage's own work, summed over parallel calls.",
    ("batcher", "answered"): "Callers who got a result.",
    ("batcher", "failed"): "Callers who were let in, and got an exception.",
    ("batcher", "refused"): "Callers who got Overloaded.",
    ("batcher", "cancelled"): "Callers who left before their answer.",
    ("batcher", "busy_seconds"): "Time in the batch function, summed over parallel calls.",
    ("actor", "messages"): "Messages that the actor has taken up.",
    ("actor", "hits"): "Keys that were looked up and found.",
    ("actor", "misses"): "Keys that were looked up and not found.",
}
_GAUGES = {
    ("stage", "buffered"): "Elements that the stage holds.",
    ("stage", "parallelism"): "Calls or inputs that the stage may have going at once.",
    ("batcher", "backlog"): "Requests that are waiting for a batch.",
    ("batcher", "parallelism"): "Calls that the batcher may have going at once.",
    ("actor", "backlog"): "Messages that are waiting.",
}
_BUCKETS = [2.0**power for power in range(13)]


class PrometheusCollector:
    """Reports the `stats()` of streams, batchers and actors to a prometheus-client registry.

    `sources` maps a name, which becomes a label, to each of them. It is read at every scrape,
    from whichever thread makes that, so entries can come and go. It needs the extra `metrics`.

    >>> from prometheus_client import CollectorRegistry
    >>> registry = CollectorRegistry()
    >>> with Dataset.range(3).open_sync() as stream:
    ...     registry.register(PrometheusCollector({"numbers": stream}))
    ...     elements = list(stream)
    >>> labels = {"stream": "numbers", "position": "0", "stage": "range"}
    >>> registry.get_sample_value("aiodataset_stage_elements_total", labels)
    3
    """

    def __init__(self, sources: Mapping[str, Any]) -> None:
        self._core = require("prometheus_client.core", "metrics", "PrometheusCollector")
        if not isinstance(sources, Mapping):
            raise TypeError(
                f"sources must map names to streams, batchers or actors, such as "
                f'{{"model": batcher}}, but is a {type(sources).__name__}'
            )
        self._sources = sources
        self._read()

    def describe(self) -> list[Any]:
        """Every metric, with no samples. A registry therefore refuses a second collector."""
        return list(self._families().values())

    def collect(self) -> list[Any]:
        """The metrics as they stand now."""
        families = self._families()
        for name, stats in self._read():
            for kind, labels, record in _records(name, stats):
                for (of, field), family in families.items():
                    if of == kind and hasattr(record, field):
                        family.add_metric(labels, getattr(record, field))
            if isinstance(stats, BatcherStats):
                families["batcher", "batch_size"].add_metric([name], *_histogram(stats.batch_sizes))
        return [family for family in families.values() if family.samples]

    def _read(self) -> list[tuple[str, Any]]:
        read = []
        for name, source in list(self._sources.items()):
            if not isinstance(name, str):
                raise TypeError(f"the name of a source must be a str, not {name!r}")
            if not hasattr(source, "stats"):
                raise TypeError(
                    f"{name!r} is a {type(source).__name__}, which has no statistics. Give a "
                    "Batcher, an actor, or the stream from dataset.open()."
                )
            stream = source._stream if isinstance(source, BlockingStream) else source
            if not isinstance(stream, Stream) or stream._opened:
                read.append((name, source.stats()))
        return read

    def _families(self) -> dict[tuple[str, str], Any]:
        kinds = [
            (self._core.CounterMetricFamily, _COUNTERS),
            (self._core.GaugeMetricFamily, _GAUGES),
            (self._core.HistogramMetricFamily, {("batcher", "batch_size"): "Requests in a batch."}),
        ]
        return {
            (kind, field): family(f"aiodataset_{kind}_{field}", text, labels=_LABELS[kind])
            for family, texts in kinds
            for (kind, field), text in texts.items()
        }


def _records(name: str, stats: object) -> Iterator[tuple[str, list[str], object]]:
    if isinstance(stats, Stats):
        # Two stages may have one name, and a series must not appear twice.
        for position, stage in enumerate(stats.stages):
            yield "stage", [name, str(position), stage.name], stage
    else:
        yield "batcher" if isinstance(stats, BatcherStats) else "actor", [name], stats


def _histogram(sizes: Mapping[int, int]) -> tuple[list[tuple[str, int]], int]:
    counts = [sum(count for size, count in sizes.items() if size <= bound) for bound in _BUCKETS]
    buckets = [*zip(map(str, _BUCKETS), counts, strict=True), ("+Inf", sum(sizes.values()))]
    return buckets, sum(size * count for size, count in sizes.items())
