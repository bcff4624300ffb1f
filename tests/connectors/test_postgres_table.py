import asyncio
import datetime as dt
import math
import types
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import psycopg
import pytest

from pipeline import CheckpointError, Dataset
from pipeline.connectors import PostgresTable
from tests.connectors.proxy import Proxy

both_ways = pytest.mark.parametrize("on_conflict", [None, "ignore"], ids=["COPY", "INSERT"])

AWKWARD = "'); DROP TABLE t; --\t\r\n\\.\n\\N %s $1 \"é😀"
NOON = dt.datetime(2020, 1, 1, 12, 0, 0, 1)

# A column's type, what is written, and what must be read back.
VALUES = [
    ("text", AWKWARD, AWKWARD),
    ("text", "", ""),
    ("text", "é".encode(), "é"),
    ("text", np.str_("a"), "a"),
    ("int", b"12", 12),
    ("bigint", np.int64(2**63 - 1), 2**63 - 1),
    ("int", np.array(3), 3),
    ("bool", np.True_, True),
    ("float8", 0.1 + 0.2, 0.1 + 0.2),
    ("float8", -math.inf, -math.inf),
    ("numeric", Decimal("1.000000000000000000001"), Decimal("1.000000000000000000001")),
    ("bytea", bytes(range(256)), bytes(range(256))),
    ("bytea", "\\x41", b"\\x41"),
    ("uuid", uuid.UUID(int=7), uuid.UUID(int=7)),
    ("timestamp", NOON, NOON),
    ("timestamp", dt.datetime.fromisoformat("2020-01-01T14:00:00.000001+02:00"), NOON),
    ("timestamp", np.datetime64(NOON, "ns"), NOON),
    ("timestamp", np.datetime64("NaT", "us"), None),
    ("timestamptz", NOON.replace(tzinfo=dt.UTC), NOON.replace(tzinfo=dt.UTC)),
    ("date", np.datetime64("2020-01-02"), dt.date(2020, 1, 2)),
    ("interval", np.timedelta64(1500, "ms"), dt.timedelta(seconds=1.5)),
    ("jsonb", {"a": [1, None, AWKWARD]}, {"a": [1, None, AWKWARD]}),
    ("jsonb", [1, 2], [1, 2]),
    ("jsonb", "12", "12"),
    ("jsonb", psycopg.types.json.Jsonb({"a": 1}), {"a": 1}),
    ("json", {"a": np.arange(2), "b": np.float32(0.5)}, {"a": [0, 1], "b": 0.5}),
    ("document", {"a": 1}, {"a": 1}),
    ("jsonb[]", [{"a": 1}, [2], None], [{"a": 1}, [2], None]),
    ("text[]", [AWKWARD, "NULL", None, b"{,}"], [AWKWARD, "NULL", None, "{,}"]),
    ("text[]", [], []),
    ("text", math.nan, None),
    ("text", pd.NA, None),
    ("timestamp", pd.NaT, None),
    ("jsonb", [NOON, uuid.UUID(int=0), pd.NA], [NOON.isoformat(), str(uuid.UUID(int=0)), None]),
    ("jsonb", psycopg.types.json.Jsonb('{"a": 1}', dumps=str), {"a": 1}),
    ("float8[]", [1, 2.5], [1.0, 2.5]),
    ("real[]", np.eye(2, dtype="float32"), [[1.0, 0.0], [0.0, 1.0]]),
    ("bytea[]", [b"\0\xff"], [b"\0\xff"]),
]


async def write(dsn, rows, table="t", **options):
    async with PostgresTable(dsn, table, **options) as sink:
        await sink.write(rows)


@both_ways
async def test_values_arrive_as_they_are(dsn, sql, on_conflict):
    kinds, written, expected = zip(*VALUES, strict=True)
    sql("CREATE DOMAIN document AS jsonb")
    sql(f"CREATE TABLE t ({', '.join(f'c{i} {kind}' for i, kind in enumerate(kinds))})")
    row = {f"c{i}": value for i, value in enumerate(written)}

    await write(dsn, [row, dict.fromkeys(row)], on_conflict=on_conflict)

    assert sql("TABLE t") == [expected, (None,) * len(row)]
    assert sql("SELECT count(*) FROM t WHERE t IS NULL") == [(1,)]


@both_ways
async def test_a_value_that_does_not_fit_fails_its_whole_batch(dsn, sql, on_conflict):
    sql("CREATE TABLE t (n int DEFAULT 0, s varchar(2), j jsonb)")
    async with PostgresTable(dsn, "t", on_conflict=on_conflict) as sink:
        for row, error, message in [
            ({"n": 1.5}, psycopg.DataError, "1.5"),
            ({"s": "long"}, psycopg.DataError, "too long"),
            ({"s": "\0"}, psycopg.DataError, "NUL"),
            ({"s": b"\xff"}, UnicodeDecodeError, "for the column 's'"),
            ({"j": [math.nan]}, ValueError, "for the column 'j'"),
            ({"N": 1}, ValueError, "the key 'N', but the columns are 'n', 's', 'j'"),
            ({}, ValueError, "empty dict"),
            ((1, 2), TypeError, "not a tuple"),
        ]:
            with pytest.raises(error, match=message):
                await sink.write([{"n": 1}, row])
        await sink.write([types.MappingProxyType({"n": 2})])

    assert sql("SELECT n FROM t") == [(2,)]


@pytest.mark.parametrize("on_conflict", [None, "update"])
async def test_names_are_only_names(dsn, sql, on_conflict):
    schema, table, columns = "My schema", 'a.b"; DROP TABLE t; --', ["%s $1", "select", "É\n'"]
    table_name = psycopg.sql.Identifier(schema, table).as_string()
    first, second, third = (psycopg.sql.Identifier(name).as_string() for name in columns)
    sql(f'CREATE SCHEMA "{schema}"')
    sql(f"CREATE TABLE {table_name} ({first} int PRIMARY KEY, {second} int, {third} int)")

    options = {"job": AWKWARD, "on_conflict": on_conflict}
    async with PostgresTable(dsn, (schema, table), **options) as sink:
        await sink.restore()
        await sink.write([dict(zip(columns, (1, 2, 3), strict=True))])
        await sink.commit(b"")

    assert sql(f"TABLE {table_name}") == [(1, 2, 3)]
    assert sql(f'SELECT table_name, job FROM "{schema}".aiodataset_jobs') == [(table, AWKWARD)]


@both_ways
async def test_rows_keep_their_order_and_get_defaults_for_what_they_lack(dsn, sql, on_conflict):
    sql("CREATE DOMAIN seven AS int DEFAULT 7")
    sql("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, a int, b int DEFAULT 9, c seven)")
    rows = [{"a": 1}, {"b": None, "a": 2}, {"b": 3}, {"c": 4}, {"a": 5}, {"id": 50}] * 100

    await write(dsn, rows, on_conflict=on_conflict)

    ids = iter(range(1, 501))
    assert sql("TABLE t") == [
        (row.get("id") or next(ids), row.get("a"), row.get("b", 9), row.get("c", 7)) for row in rows
    ]


async def test_rows_that_are_there_already(dsn, sql):
    sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 0, 0)")
    rows = [{"id": 1, "a": 1}, {"id": 2, "a": 2, "b": 2}, {"id": 2, "a": 3}, {"id": 1}]

    with pytest.raises(psycopg.errors.UniqueViolation):
        await write(dsn, rows)
    await write(dsn, rows, on_conflict="ignore")
    assert sql("TABLE t ORDER BY id") == [(1, 0, 0), (2, 2, 2)]
    await write(dsn, rows, on_conflict="update")
    assert sql("TABLE t ORDER BY id") == [(1, 1, 0), (2, 3, 2)]


async def test_a_view_and_a_column_that_is_added_meanwhile(dsn, sql):
    sql("CREATE TABLE t (a int); CREATE VIEW v AS TABLE t")
    await write(dsn, [{"a": 1}], "v")
    async with PostgresTable(dsn, "t") as sink:
        sql("ALTER TABLE t ADD b int")
        await sink.write([{"a": 2, "b": 3}])

    assert sql("TABLE t") == [(1, None), (2, 3)]


async def test_a_table_that_will_not_do_is_refused_before_any_row(dsn, sql):
    sql("CREATE TABLE t (a int)")
    with pytest.raises(ValueError, match=r'no table "public.t".*\(schema, table\)'):
        await write(dsn, [], "public.t")
    with pytest.raises(ValueError, match="needs a table with a primary key"):
        await write(dsn, [], on_conflict="update")


async def test_a_job_stores_rows_and_snapshot_together_or_neither(dsn, sql):
    sql("CREATE TABLE t (n int PRIMARY KEY); CREATE TABLE other (n int)")
    async with PostgresTable(dsn, "t", job="job") as sink:
        assert await sink.restore() is None
        await sink.write([{"n": 1}])
        await sink.write([{"n": 2}])
        assert sql("TABLE t") == []
        await sink.commit(b"\0\xff first")
        await sink.write([{"n": 3}, {"n": 1}])
        with pytest.raises(psycopg.errors.UniqueViolation):
            await sink.commit(b"second")

    assert sql("TABLE t") == [(1,), (2,)]
    for table, job, snapshot in [
        ("t", "job", b"\0\xff first"),
        ("t", "x", None),
        ("other", "job", None),
    ]:
        async with PostgresTable(dsn, table, job=job) as sink:
            assert await sink.restore() == snapshot
    assert not hasattr(PostgresTable(dsn, "t"), "commit")


async def test_a_job_that_is_refused_a_row_names_the_way_out(dsn, sql):
    sql("CREATE TABLE t (n int)")
    with pytest.raises(psycopg.DataError, match="delete the job's row"):
        await Dataset.from_tensors({"n": "bad"}).write(PostgresTable(dsn, "t", job="j"))


async def test_of_runs_that_start_at_once_under_one_name_only_one_commits(dsn, sql):
    sql("CREATE TABLE t (n int)")
    all_started = asyncio.Barrier(4)

    async def run(n):
        async with PostgresTable(dsn, "t", job="job") as sink:
            await sink.restore()
            await all_started.wait()
            await sink.write([{"n": n}])
            await sink.commit(b"")

    ends = await asyncio.gather(*map(run, range(4)), return_exceptions=True)

    assert sql("TABLE t") == [(ends.index(None),)]
    assert [type(end) for end in ends if "taken over" in str(end)] == [CheckpointError] * 3


async def test_a_job_notices_commits_that_the_database_has_lost(dsn, sql):
    sql("CREATE TABLE t (n int)")
    async with PostgresTable(dsn, "t", job="job") as sink:
        await sink.restore()
        await sink.commit(b"first")
        sql("UPDATE aiodataset_jobs SET commits = 0, snapshot = NULL")

        with pytest.raises(CheckpointError, match="has lost commits"):
            await sink.commit(b"second")


async def test_a_role_that_may_create_nothing_and_is_subject_to_row_security(dsn, sql):
    sql("CREATE TABLE t (n int); ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    async with PostgresTable(dsn, "t", job="first") as sink:
        await sink.restore()
    sql("CREATE ROLE writer LOGIN; CREATE POLICY p ON t USING (true)")
    sql("GRANT INSERT ON t TO writer; GRANT SELECT, INSERT, UPDATE ON aiodataset_jobs TO writer")

    async with PostgresTable(f"{dsn}?user=writer", "t", job="second") as sink:
        await sink.restore()
        await sink.write([{"n": 1}])
        await sink.commit(b"")

    assert sql("TABLE t") == [(1,)]


@pytest.mark.parametrize("job", [None, "job"])
async def test_a_commit_that_gets_no_answer(postgres_server, dsn, sql, caplog, job):
    sql("CREATE TABLE t (n int)")
    async with (
        Proxy(postgres_server.port) as proxy,
        PostgresTable(proxy.instead_of(dsn), "t", job=job) as sink,
    ):
        if job:
            await sink.restore()
        proxy.lose_reply_to(b"COMMIT")
        for n in (1, 2):
            await sink.write([{"n": n}])
            if job:
                await sink.commit(b"")

    assert proxy.lost == 1
    assert sql("TABLE t") == ([(1,), (2,)] if job else [(1,), (1,), (2,)])
    assert ("may be stored twice" in caplog.text) == (not job)


async def test_a_write_waits_for_the_server_but_not_for_ever(postgres_server, dsn, sql):
    sql("CREATE TABLE t (n int)")
    async with PostgresTable(dsn, "t") as patient, PostgresTable(dsn, "t", retry_for=0.1) as hasty:
        postgres_server.kill()
        waiting = asyncio.create_task(patient.write([{"n": 1}]))
        try:
            with pytest.raises(psycopg.OperationalError):
                await hasty.write([{"n": 2}])
            with pytest.raises(psycopg.OperationalError):
                await write(dsn, [])
        finally:
            postgres_server.start()
        await waiting

    assert sql("TABLE t") == [(1,)]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"table": ""}, ValueError),
        ({"table": "t\0"}, ValueError),
        ({"table": ("a", "b", "c")}, TypeError),
        ({"job": 1}, TypeError),
        ({"on_conflict": "replace"}, ValueError),
        ({"retry_for": -1}, ValueError),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        PostgresTable(**{"dsn": "host=127.0.0.1", "table": "t"} | arguments)
