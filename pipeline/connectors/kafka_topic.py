"""A source that reads Kafka through an aiokafka consumer."""

import contextlib
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any, NamedTuple

from ops.extras import require
from pipeline.connectors.base import IDLE_WAIT, Connector
from pipeline.dsl import checks

if TYPE_CHECKING:
    from aiokafka import AIOKafkaConsumer, ConsumerRecord

Partition = tuple[str, int]
"""A topic and a number. It equals aiokafka's `TopicPartition`, which is a named tuple."""


class _Settings(NamedTuple):
    """What we have to know of a consumer, and aiokafka has no public way to ask."""

    has_group: bool
    commits_by_itself: bool
    starts_at_earliest: bool
    """Where it starts in a partition that has no committed offset."""
    is_started: bool

    @classmethod
    def of(cls, consumer: "AIOKafkaConsumer") -> "_Settings":
        """The only place that reads private attributes of aiokafka's."""
        return cls(
            has_group=consumer._group_id is not None,
            commits_by_itself=consumer._enable_auto_commit,
            starts_at_earliest=consumer._auto_offset_reset == "earliest",
            is_started=consumer._fetcher is not None,
        )


class KafkaTopic(Connector):
    """A source of the `ConsumerRecord`s of an `AIOKafkaConsumer`. It never ends.

    A partition's offset is committed only as far as all its records are done, so each is
    processed at least once. Those that are in the pipeline during a crash or a rebalance are
    delivered again, to whichever consumer then has their partition.

    `consumer` needs a `group_id` and `enable_auto_commit=False`. If you have started it, it stays
    open after the run, at the first record that was not done. Otherwise the run starts and stops
    it. A read takes at most `page_size` records.

    >>> import os
    >>> from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
    >>> async def main(brokers):
    ...     async with AIOKafkaProducer(bootstrap_servers=brokers) as producer:
    ...         await producer.send("orders", b"tea")
    ...     consumer = AIOKafkaConsumer(
    ...         "orders",
    ...         bootstrap_servers=brokers,
    ...         group_id="billing",
    ...         enable_auto_commit=False,
    ...         auto_offset_reset="earliest",
    ...     )
    ...     orders = Dataset.from_source(KafkaTopic(consumer))
    ...     return await orders.map(lambda record: record.value).take(1).collect()
    >>> asyncio.run(main(os.environ["KAFKA_BROKERS"]))
    [b'tea']
    """

    def __init__(self, consumer: "AIOKafkaConsumer", *, page_size: int = 500) -> None:
        self._kafka = require("aiokafka", extra="kafka", feature="KafkaTopic")
        if not isinstance(consumer, self._kafka.AIOKafkaConsumer):
            kind = type(consumer).__name__
            raise TypeError(f"consumer must be an aiokafka.AIOKafkaConsumer, not a {kind}")
        settings = _Settings.of(consumer)
        if settings.commits_by_itself or not settings.has_group:
            raise ValueError(
                "KafkaTopic commits offsets when their records are done, so its consumer must be "
                "made as AIOKafkaConsumer(..., group_id=NAME, enable_auto_commit=False)"
            )
        self._consumer = consumer
        self._page_size = checks.integer("page_size", page_size, least=1)
        self._started_here = False
        self._forget(assignment=None)

    def __repr__(self) -> str:
        return f"KafkaTopic({', '.join(map(repr, sorted(self._consumer.subscription())))})"

    async def read(self) -> list["ConsumerRecord"]:
        """The next records of one partition, or none. A failed read may be tried again."""
        # When one partition fails, as on a record that cannot be deserialized, `getmany` drops
        # what it has taken from the others, and a later commit would pass over that. So we take
        # one record from any partition, and then more from that partition alone.
        first = await self._consumer.getmany(timeout_ms=1000 * IDLE_WAIT, max_records=1)
        if not first:
            return []
        ((partition, records),) = first.items()
        self._notice_rebalance()
        is_new, unacked = partition not in self._unacked, self._unacked[partition]
        if self._page_size > 1:
            # A failure leaves the position where it is. It is raised when its turn comes.
            with contextlib.suppress(Exception):
                more = await self._consumer.getmany(partition, max_records=self._page_size - 1)
                records += more.get(partition, [])
        if is_new:
            await self._commit_start(partition, records[0].offset)
        unacked += records
        return list(records)

    async def ack(self, messages: list["ConsumerRecord"]) -> None:
        """Commit the offsets after these records, which come in the order they were read."""
        self._notice_rebalance()
        for record in messages:
            partition = record.topic, record.partition
            unacked = self._unacked.get(partition)
            if unacked and unacked[0] is record:  # If not, it was read before a rebalance.
                unacked.popleft()
                self._uncommitted[partition] = record.offset + 1
        if offsets := dict(self._uncommitted):
            await self._commit(offsets)
            self._uncommitted.clear()

    async def _open(self) -> None:
        self._forget(assignment=None)
        self._started_here = not _Settings.of(self._consumer).is_started
        try:
            aiter(self._consumer)  # This reads nothing, and `start` would not notice.
        except self._kafka.errors.ConsumerStoppedError:
            raise RuntimeError(
                f"the consumer of {self!r} has been stopped. To use one for several runs, "
                "start it yourself: async with AIOKafkaConsumer(...) as consumer"
            ) from None
        if self._started_here:
            await self._consumer.start()

    async def _close(self) -> None:
        self._notice_rebalance()
        for partition, unacked in self._unacked.items():
            if unacked:  # Or else the next run would commit past them.
                self._consumer.seek(self._kafka.TopicPartition(*partition), unacked[0].offset)
        self._forget(assignment=None)
        if self._started_here:
            await self._consumer.stop()

    def _forget(self, assignment: object) -> None:
        self._assignment = assignment
        self._unacked: defaultdict[Partition, deque[ConsumerRecord]] = defaultdict(deque)
        self._uncommitted: dict[Partition, int] = {}

    def _notice_rebalance(self) -> None:
        """After a rebalance, all partitions start again from their committed offsets.

        What we read before it must not be committed: another consumer may have gone further
        meanwhile. Each rebalance makes a new set of partitions, even if it is an equal one. A
        listener would tell us too, but a consumer has only one, and that is the user's.
        """
        if (assignment := self._consumer.assignment()) is not self._assignment:
            self._forget(assignment)

    async def _commit_start(self, partition: Any, offset: int) -> None:
        """With no committed offset, a restart would go to the end, past what is not yet done."""
        if _Settings.of(self._consumer).starts_at_earliest:
            return
        assignment = self._assignment
        try:
            is_unset = await self._consumer.committed(partition) is None
            if is_unset and self._consumer.assignment() is assignment:
                await self._commit({partition: offset})
        except BaseException:
            if self._consumer.assignment() is assignment:  # The page is not given: put it back.
                self._consumer.seek(partition, offset)
                del self._unacked[partition]
            raise

    async def _commit(self, offsets: dict[Partition, int]) -> None:
        named = {self._kafka.TopicPartition(*key): offset for key, offset in offsets.items()}
        # The group is rebalancing, and these records will be delivered again.
        with contextlib.suppress(self._kafka.errors.CommitFailedError):
            await self._consumer.commit(named)
