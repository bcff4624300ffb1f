"""Sources and sinks for Redis, Kafka and PostgreSQL, each with an extra of that name.

They use only the protocols of `pipeline.extend`, so yours can do all that they do.
"""

from pipeline.connectors.kafka_topic import KafkaTopic
from pipeline.connectors.postgres_query import PostgresQuery
from pipeline.connectors.postgres_table import PostgresTable
from pipeline.connectors.redis_stream import RedisStream

__all__ = ["KafkaTopic", "PostgresQuery", "PostgresTable", "RedisStream"]
