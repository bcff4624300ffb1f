import asyncio
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from pipeline import Batcher, Dataset, LookupTable, PrometheusCollector, Variable


def registry_of(sources):
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(sources))
    return registry


def scrape(registry):
    """What Prometheus would read: `{(metric, *label values in the labels' order): value}`."""
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    read = {(s.name.removeprefix("aiodataset_"), *s.labels.values()): s.value for s in samples}
    assert len(read) == len(samples), "a series appears twice"
    return read


async def test_each_stage_is_a_series_even_if_names_repeat():
    async with (
        Dataset.range(9).filter(bool, name="f").filter(lambda x: x % 2, name="f").open() as s
    ):
        registry = registry_of({"odd": s})
        assert len([x async for x in s]) == 4
    metrics = scrape(registry)
    assert metrics["stage_elements_total", "0", "range", "odd"] == 9
    assert metrics["stage_elements_total", "1", "f", "odd"] == 8
    assert metrics["stage_elements_total", "2", "f", "odd"] == 4
    assert metrics["stage_busy_seconds_total", "2", "f", "odd"] > 0
    assert metrics["stage_parallelism", "2", "f", "odd"] == 1


async def test_a_batcher_reports_its_callers_and_a_histogram_of_sizes():
    batcher = Batcher(list, 3, max_pending=7)
    registry = registry_of({"model": batcher})
    assert scrape(registry)["batcher_answered_total", "model"] == 0
    async with batcher:
        await asyncio.gather(*map(batcher, range(9)), return_exceptions=True)
    metrics = scrape(registry)
    assert metrics["batcher_answered_total", "model"] == 7
    assert metrics["batcher_refused_total", "model"] == 2
    buckets = [metrics["batcher_batch_size_bucket", "model", le] for le in ("1.0", "2.0", "4.0")]
    assert buckets == [1, 1, 3]
    assert metrics["batcher_batch_size_count", "model"] == 3
    assert metrics["batcher_batch_size_sum", "model"] == 7


async def test_actors_report_messages_backlog_and_hits():
    table, variable = LookupTable("int64", "int64", 0), Variable([0])
    await table.insert([1], [1])
    await table.find([1, 2, 3])
    await variable.assign([1])
    metrics = scrape(registry_of({"users": table, "counts": variable}))
    assert metrics == {
        ("actor_messages_total", "users"): 2,
        ("actor_hits_total", "users"): 1,
        ("actor_misses_total", "users"): 2,
        ("actor_backlog", "users"): 0,
        ("actor_messages_total", "counts"): 1,
        ("actor_backlog", "counts"): 0,
    }


async def test_names_stay_text():
    name = 'a"} 1\nforged_total{x="\\ é'
    async with Dataset.range(2).map(abs, name=name).open() as stream:
        metrics = scrape(registry_of({name: stream}))
    assert metrics["stage_elements_total", "1", name, name] == 0
    assert all(key[0].startswith("stage_") for key in metrics)


async def test_sources_can_come_and_go_and_need_not_be_open_yet():
    sources = {}
    registry = registry_of(sources)
    sources["late"] = Dataset.range(1).open()
    assert scrape(registry) == {}
    async with sources["late"]:
        assert ("stage_buffered", "0", "range", "late") in scrape(registry)
    del sources["late"]
    assert scrape(registry) == {}


async def test_another_thread_can_scrape_a_running_stream():
    dataset = (
        Dataset.counter()
        .interleave(lambda n: range(50 * n, 50 * n + 50), 2, num_parallel_calls=2)
        .window_by_time(500, key=lambda x: x % 97, timestamp=float, lateness=5000)
        .group_by_window(lambda window: window[1] % 7000, lambda _, windows: windows, 97)
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        async with dataset.open() as stream:
            collector = PrometheusCollector({"busy": stream})
            await anext(stream)
            scrapes = asyncio.get_running_loop().run_in_executor(
                None, lambda: [len(collector.collect()) for _ in range(500)]
            )
            while not scrapes.done():
                await anext(stream)
    finally:
        sys.setswitchinterval(interval)
    assert set(await scrapes) == {5}


def test_a_second_collector_is_refused_as_its_metrics_would_appear_twice():
    with pytest.raises(ValueError, match="Duplicate"):
        registry_of({}).register(PrometheusCollector({}))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (Batcher(list, 1), "must map names"),
        ({"data": Dataset.range(1)}, r"dataset\.open\(\)"),
        ({1: Batcher(list, 1)}, "must be a str"),
    ],
)
def test_bad_sources_fail_at_once(sources, message):
    with pytest.raises(TypeError, match=message):
        PrometheusCollector(sources)


def test_without_the_extra_only_the_collector_fails_and_names_the_cure():
    script = (
        "import sys; sys.modules['prometheus_client'] = None\n"
        "import pipeline; print('imported'); pipeline.PrometheusCollector({})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert 'pip install ".[metrics]"' in done.stderr
