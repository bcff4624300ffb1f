"""The connectors at the ends of pipelines. The examples' tests add kills and restarts."""

import asyncio
import random

import pytest
from redis.asyncio import Redis

from pipeline import CheckpointError, Dataset
from pipeline.connectors import KafkaTopic, PostgresQuery, PostgresTable, RedisStream
from tests.connectors import test_kafka_topic as kafka
from tests.connectors import test_redis_stream as redis


class Crash(Exception):
    pass


class Crashing(PostgresTable):
    """Fails just before or just after one of its commits."""

    def __init__(self, *arguments, steps, **options):
        super().__init__(*arguments, **options)
        commit, self._steps = self.commit, steps

        async def commit_or_crash(snapshot):
            self._step()
            await commit(snapshot)
            self._step()

        self.commit = commit_or_crash

    def _step(self):
        self._steps -= 1
        if self._steps < 0:
            raise Crash


async def test_entries_that_are_held_at_a_crash_count_once(redis_server, dsn, sql):
    sql("CREATE TABLE t (numbers int[])")
    count, stop, draw = 900, asyncio.Event(), random.Random(0).randrange

    async def number(id, fields):
        if int(fields[b"n"]) == count - 1:
            stop.set()
        return int(fields[b"n"])

    async with Redis.from_url(redis_server.empty_store()) as client:
        await redis.add(client, range(count))
        rows = (
            Dataset.from_source(RedisStream(client, "events", "group", "me", page_size=17))
            .map(number, 4)
            .group_by_window(lambda n: n % 3, lambda _, window: [{"numbers": window}], 10)
        )
        for _ in range(10):
            with pytest.raises(Crash):
                await rows.write(Crashing(dsn, "t", job="job", steps=draw(1, 5)), batch_size=2)
        await rows.write(PostgresTable(dsn, "t", job="job"), stop=stop)

        assert await redis.pending(client) == 0
    assert sql("SELECT unnest(numbers) FROM t ORDER BY 1") == [(n,) for n in range(count)]


async def test_a_run_that_is_taken_over_leaves_each_row_to_the_other(dsn, sql):
    sql("CREATE TABLE t (n int)")

    overtaken_at = {25}

    async def copy():
        query = PostgresQuery(dsn, "SELECT generate_series(1, 50) AS n", "n", page_size=7)
        rows = Dataset.from_source(query).map(be_overtaken)
        return await rows.write(PostgresTable(dsn, "t", job="job"), batch_size=10)

    async def be_overtaken(row):
        if row["n"] in overtaken_at:
            overtaken_at.clear()
            assert await copy() == 50
        return row

    with pytest.raises(CheckpointError, match="taken over by another run"):
        await copy()

    assert sql("TABLE t") == [(n,) for n in range(1, 51)]


@pytest.mark.parametrize("job", [None, "job"])
async def test_kafka_is_committed_as_far_as_rows_are_stored(kafka_server, dsn, sql, job):
    sql("CREATE TABLE t (n int PRIMARY KEY)")
    await kafka.send(brokers := kafka_server.empty_store(), range(40), partitions=[0])
    stop, failing = asyncio.Event(), True

    async def row(record):
        if record.value == 25 and failing:
            raise Crash
        if record.value == 39 and not failing:
            stop.set()
        return {"n": record.value}

    async with kafka.assigned(brokers) as consumer:
        rows = Dataset.from_source(KafkaTopic(consumer)).map(row, 4)
        table = PostgresTable(dsn, "t", job=job, on_conflict="ignore")
        with pytest.raises(Crash):
            await rows.write(table, batch_size=10, allow_pickle=True)
        assert 0 < (await kafka.committed(consumer))[0] <= len(sql("TABLE t")) <= 25

        failing = False
        await rows.write(table, stop=stop, allow_pickle=True)
        assert (await kafka.committed(consumer))[0] == 40

    assert sql("TABLE t") == [(n,) for n in range(40)]
