"""Copy a query's rows into a PostgreSQL table, each exactly once, however often it is killed.

Run it again with the same arguments, and it goes on after the last key that it stored. So a later
run also copies the rows that have been added after that key.
"""

import argparse
import asyncio

from pipeline import Dataset
from pipeline.connectors import PostgresQuery, PostgresTable


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a URL, such as postgresql://127.0.0.1/shop")
    parser.add_argument("query", help="such as 'SELECT * FROM orders'")
    parser.add_argument("key", help="the column to go by, which should have an index")
    parser.add_argument("target", help="the URL of the database to write to")
    parser.add_argument("table", help="it must exist, and have the query's columns")
    parser.add_argument("--job", default="copy", help="the name under which progress is stored")
    parser.add_argument("--batch-size", type=int, default=1000, help="rows in a read and a commit")
    options = parser.parse_args()

    source = PostgresQuery(options.source, options.query, options.key, page_size=options.batch_size)
    rows = Dataset.from_source(source, retries=30, backoff=lambda error, attempt: 0.1 * attempt)
    table = PostgresTable(options.target, options.table, job=options.job)
    count = await rows.write(table, batch_size=options.batch_size)
    print(f"copied {count} rows in all")


if __name__ == "__main__":
    asyncio.run(main())
