import random
import signal
import time

import psycopg

from tests.examples.restarts import supervised, wait_until
from tests.processes import posix
from tests.servers import PostgreSQL

pytestmark = posix

COLUMNS = "id int, token uuid, at timestamptz, price numeric, note text, tags text[], doc jsonb"
MORE_ROWS = """
INSERT INTO source
SELECT n, gen_random_uuid(), clock_timestamp(), n / 7.0, nullif(repeat(E'''\\t', n %% 9), ''),
    ARRAY[n::text, NULL], CASE WHEN n %% 3 = 0 THEN jsonb_build_object('n', n) END
FROM generate_series(%s::int + 1, %s::int) AS n
"""
DIGEST = "SELECT count(*), md5(string_agg(t::text, '' ORDER BY id)) FROM {} AS t"


def sql(dsn, statement, *values):
    with psycopg.connect(dsn) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchone() if cursor.description else None


def test_each_row_is_copied_once_through_kills_and_restarts(postgres_server):
    with PostgreSQL() as other_server:
        source, target = postgres_server.empty_store(), other_server.empty_store()
        arguments = source, "TABLE source", "id", target, "copy", "--batch-size=20"
        sql(source, f"CREATE TABLE source ({COLUMNS}, PRIMARY KEY (id))")
        sql(target, f"CREATE TABLE copy ({COLUMNS})")  # No key, which would catch a repeat.
        total, interrupted, moments = 0, 0, random.Random(2)

        def copied():
            return sql(target, "SELECT count(*) FROM copy")[0]

        def start_with_work_for(rows):
            nonlocal total
            before = copied()
            sql(source, MORE_ROWS, total, total := max(total, before + rows))
            copier.start()
            wait_until(lambda: copied() > before)

        with supervised("copy_table", *arguments) as copier:
            for _ in range(30):
                start_with_work_for(450)
                time.sleep(moments.uniform(0, 0.04))
                assert copier.kill()[0] in (-signal.SIGKILL, 0)
                interrupted += copied() < total
            for server in (postgres_server, other_server):
                start_with_work_for(1050)
                server.restart()
                assert copier.wait() == (0, f"copied {total} rows in all")

        assert interrupted >= 10
        assert sql(target, DIGEST.format("copy")) == sql(source, DIGEST.format("source"))
