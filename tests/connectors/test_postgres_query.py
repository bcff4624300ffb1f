import psycopg
import pytest

from pipeline import CheckpointError
from pipeline.connectors import PostgresQuery

NOWHERE = "host=127.0.0.1"  # For sources that are never opened.


async def read_with_a_resume_after_each_page(*arguments, **options):
    rows, state = [], None
    while True:
        async with PostgresQuery(*arguments, **options) as source:
            if state is not None:
                source.load_state_dict(state)
            if (page := await source.read()) is None:
                return rows
            rows += page
            state = source.state_dict()


KEYS = {
    "int": "n - 3",
    "real": "(n / 10.0)::real",
    "double": "1 + n * 2.3e-16::float8",
    "numeric": "1 + n * 1e-30",
    "uuid": "md5(n::text)::uuid",
    "text": """(ARRAY['', ' ', '''', '\\', '%s', 'é', 'NULL', '$1'])[n]""",
    "char": "n::text::char(3)",
    "bytea": "int4send(n * 92)",
    "timestamptz": "'2020-01-01'::timestamptz + n * interval '1 microsecond'",
    "interval": "n * interval '1 month'",
    "array": "ARRAY[n / 3, n]",
    "repeated": "n / 3",
    "constant": "true",
}


async def test_a_key_of_any_type_resumes_exactly(dsn, sql):
    for kind, key in KEYS.items():
        query = f"SELECT {key} AS key, n FROM generate_series(1, 8) AS n"

        rows = await read_with_a_resume_after_each_page(dsn, query, "key", page_size=3)

        assert [row["key"] for row in rows] == [k for k, _ in sql(f"{query} ORDER BY 1")], kind
        assert sorted(row["n"] for row in rows) == list(range(1, 9)), kind


async def test_awkward_names_parameters_and_a_key_of_two_columns(dsn):
    query = """
        SELECT n % 2 AS "a ""b"" %s", n AS "Select", $1 AS text FROM generate_series(1, $2::int) n
        WHERE 'x' LIKE '%' -- A comment;
    """
    text = "'); DROP TABLE x; --"

    rows = await read_with_a_resume_after_each_page(
        dsn, query, ['a "b" %s', "Select"], parameters=[text, 5], page_size=2
    )

    assert rows == [{'a "b" %s': n % 2, "Select": n, "text": text} for n in (2, 4, 1, 3, 5)]


async def test_rows_that_change_meanwhile_move_no_other(dsn, sql):
    sql("CREATE TABLE t AS SELECT generate_series(1, 4) AS n")
    async with PostgresQuery(dsn, "SELECT * FROM t;", "n", page_size=2) as source:
        await source.read()
        sql("DELETE FROM t WHERE n = 1; INSERT INTO t VALUES (0), (5)")

        pages = [await source.read() for _ in range(3)]

    assert pages == [[{"n": 3}, {"n": 4}], [{"n": 5}], None]


async def test_a_column_may_be_added_meanwhile(dsn, sql):
    sql("CREATE TABLE t AS SELECT generate_series(1, 11) AS n")
    async with PostgresQuery(dsn, "TABLE t", "n", page_size=1) as source:
        for _ in range(10):
            await source.read()
        sql("ALTER TABLE t ADD added int")

        assert await source.read() == [{"n": 11, "added": None}]


async def test_a_read_that_failed_goes_on_after_the_server_is_back(postgres_server, dsn):
    async with PostgresQuery(dsn, "SELECT generate_series(1, 2) AS n", "n", page_size=1) as source:
        assert await source.read() == [{"n": 1}]
        postgres_server.restart()
        with pytest.raises(psycopg.OperationalError):
            await source.read()
        assert await source.read() == [{"n": 2}]


async def test_what_would_lose_rows_or_values_is_refused(dsn):
    for query, key, message in [
        ("SELECT nullif(n, 3) AS n FROM generate_series(1, 5) n", "n", "NULL in 'n'"),
        (
            "SELECT 1 AS a, nullif(n, 3) AS n FROM generate_series(1, 5) n",
            ["a", "n"],
            "NULL in 'n'",
        ),
        ("SELECT 1 AS n, 2 AS a, 3 AS a", "n", "more than one column named 'a'"),
    ]:
        async with PostgresQuery(dsn, query, key, page_size=1) as source:
            with pytest.raises(ValueError, match=message):
                await source.read()


def test_the_state_of_another_key_is_refused():
    state = PostgresQuery(NOWHERE, "TABLE t", "id").state_dict()

    with pytest.raises(CheckpointError, match='went by "id"'):
        PostgresQuery(NOWHERE, "TABLE t", "time").load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dsn": None}, TypeError, "connection string"),
        ({"dsn": "postgres:/me:hunter2@host"}, ValueError, "dsn must be like"),
        ({"query": None}, TypeError, "str of SQL"),
        ({"key": []}, ValueError, "at least one column"),
        ({"key": "id\0"}, ValueError, "NUL"),
        ({"key": 0}, TypeError, "key must be a name"),
        ({"parameters": "text"}, TypeError, "list of values"),
        ({"page_size": 0}, ValueError, "page_size"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        PostgresQuery(**{"dsn": NOWHERE, "query": "TABLE t", "key": "id"} | arguments)

    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None
