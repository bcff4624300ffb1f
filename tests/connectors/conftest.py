import pytest


@pytest.fixture
def dsn(postgres_server):
    return postgres_server.empty_store()


@pytest.fixture
def sql(dsn):
    """Runs a statement on a connection of its own, and gives its rows."""
    import psycopg

    def sql(statement, *values):
        with psycopg.connect(dsn, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    return sql
