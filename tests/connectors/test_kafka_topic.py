"""These run on librdkafka's mock cluster, whose topics have four partitions."""

import asyncio
import itertools

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.consumer.group_coordinator import GroupCoordinator

from pipeline.connectors import KafkaTopic

PARTITIONS = [TopicPartition("events", number) for number in range(4)]


@pytest.fixture
def brokers(kafka_server):
    return kafka_server.empty_store()


async def send(brokers, values, partitions=range(4)):
    async with AIOKafkaProducer(bootstrap_servers=brokers) as producer:
        for value, partition in zip(values, itertools.cycle(partitions)):
            await producer.send("events", str(value).encode(), partition=partition)


def consumer_of(brokers, *topics, **options):
    defaults = {
        "group_id": "group",
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "value_deserializer": int,
        "fetch_max_wait_ms": 20,
        "heartbeat_interval_ms": 100,
        "session_timeout_ms": 4000,  # The mock waits nearly this long for members to rejoin.
    }
    return AIOKafkaConsumer(*topics, bootstrap_servers=brokers, **defaults | options)


def assigned(brokers, **options):
    """A consumer of all partitions, which is spared the seconds that joining a group takes."""
    consumer = consumer_of(brokers, **options)
    consumer.assign(PARTITIONS)
    return consumer


async def read(source, count):
    records = []
    while len(records) < count:
        records += await source.read()
    return records


def values(records):
    return sorted(record.value for record in records)


async def committed(consumer):
    return [await consumer.committed(partition) for partition in PARTITIONS]


async def test_only_offsets_that_are_done_are_committed(brokers):
    await send(brokers, range(12))

    async with assigned(brokers) as consumer, KafkaTopic(consumer, page_size=2) as source:
        records = await read(source, 12)
        assert values(records) == list(range(12))
        assert await source.read() == []
        assert await committed(consumer) == [None] * 4
        await source.ack([record for record in records if record.value < 6])
        assert await committed(consumer) == [2, 2, 1, 1]

    async with KafkaTopic(assigned(brokers)) as source:  # It starts and stops this one.
        assert values(await read(source, 6)) == list(range(6, 12))


async def test_a_consumer_that_stays_open_goes_back_to_what_was_not_done(brokers):
    await send(brokers, range(5), partitions=[0])

    async with assigned(brokers) as consumer:
        async with KafkaTopic(consumer) as source:
            await source.ack((await read(source, 5))[:2])
        async with KafkaTopic(consumer) as source:
            assert values(await read(source, 3)) == [2, 3, 4]


async def test_a_new_group_that_starts_at_the_end_keeps_what_it_has_read(brokers):
    await send(brokers, [0], partitions=[0])
    async with assigned(brokers, auto_offset_reset="latest") as consumer:
        await consumer.position(PARTITIONS[0])
        await send(brokers, [1, 2], partitions=[0])
        async with KafkaTopic(consumer) as source:
            assert values(await read(source, 2)) == [1, 2]

    async with KafkaTopic(assigned(brokers, auto_offset_reset="latest")) as source:
        assert values(await read(source, 2)) == [1, 2]


async def test_a_record_that_cannot_be_deserialized_costs_no_other(brokers):
    await send(brokers, [0, 1, 2, 3, 4, 5, "bad", 7, 8, 9, 10, 11])
    records, failures = [], 0

    async with KafkaTopic(assigned(brokers)) as source:
        while len(records) < 10 or not failures:
            try:
                records += await source.read()
            except ValueError:
                failures += 1
                assert failures < 100

    assert values(records) == [0, 1, 2, 3, 4, 5, 7, 8, 9, 11]  # 10 waits behind the bad one.


@pytest.fixture
def _slow_leader(monkeypatch):
    """The mock refuses a member that asks for its share after the group's leader has dealt."""
    deal = GroupCoordinator._perform_assignment

    async def deal_late(*arguments):
        await asyncio.sleep(0.5)
        return await deal(*arguments)

    monkeypatch.setattr(GroupCoordinator, "_perform_assignment", deal_late)


@pytest.mark.usefixtures("_slow_leader")
async def test_rebalances_lose_nothing_and_never_set_a_partition_back(brokers):
    await send(brokers, range(8))

    async with consumer_of(brokers, "events") as first, KafkaTopic(first) as source:
        early = await read(source, 8)
        await send(brokers, range(8, 16))
        async with consumer_of(brokers, "events") as second, KafkaTopic(second) as newcomer:
            taken = {partition.partition for partition in second.assignment()}
            assert len(taken) == 2
            again = await read(newcomer, 8)
            assert values(again) == [value for value in range(16) if value % 4 in taken]
            await newcomer.ack(again)
            await source.ack(early[:4])
        while len(first.assignment()) < 4:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await source.ack(early[4:])
        assert await committed(first) == [4 if n in taken else None for n in range(4)]

        rest = await read(source, 8)
        assert values(rest) == [value for value in range(16) if value % 4 not in taken]
        await source.ack(rest)
        assert await committed(first) == [4] * 4


@pytest.mark.parametrize("options", [{"enable_auto_commit": True}, {"group_id": None}], ids=str)
async def test_a_consumer_that_would_commit_too_early_or_never_is_refused(options):
    consumer = consumer_of("127.0.0.1", "events", **options)  # It never connects.
    with pytest.raises(ValueError, match="group_id=NAME, enable_auto_commit=False"):
        KafkaTopic(consumer)
    await consumer.stop()


async def test_a_stopped_consumer_and_anything_else_are_refused():
    consumer = consumer_of("127.0.0.1", "events")
    await consumer.stop()
    with pytest.raises(RuntimeError, match=r"KafkaTopic\('events'\) has been stopped"):
        await KafkaTopic(consumer).__aenter__()
    with pytest.raises(TypeError, match="AIOKafkaConsumer, not a str"):
        KafkaTopic("events")
