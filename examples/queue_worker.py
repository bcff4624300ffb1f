"""Take orders from a Redis stream, add a price and a risk, and store them in PostgreSQL.

Kill it or restart a server whenever you like: no order is lost. One that makes no sense goes to
the stream `orders:dead`. SIGTERM or Ctrl-C stops it gracefully. To try it, start
`risk_service.py 8080`, and pass `--demo 10000` to have the tables and that many orders made.
"""

import argparse
import asyncio
import signal
from typing import Any

import aiohttp
import psycopg
from redis.asyncio import Redis

from pipeline import Dataset, LookupTable
from pipeline.connectors import PostgresQuery, PostgresTable, RedisStream

Row = dict[str, Any]

TABLES = """
CREATE TABLE IF NOT EXISTS products AS
    SELECT 'product ' || n AS name, 100 + n AS cents FROM generate_series(0, 999) AS n;
CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, customer text, cents bigint, risk int);
"""


async def load_prices(dsn: str) -> LookupTable:
    rows = await Dataset.from_source(PostgresQuery(dsn, "TABLE products", "name")).collect()
    prices = LookupTable(str, "int64", -1)
    await prices.insert([row["name"] for row in rows], [row["cents"] for row in rows])
    return prices


def patiently(error: Exception, attempt: int) -> float:
    return min(0.05 * 2**attempt, 2.0)


async def work(options: argparse.Namespace, stop: asyncio.Event) -> int:
    prices = await load_prices(options.database)

    async def price(id: str, fields: dict[str, str]) -> Row:
        customer, quantity = fields["customer"], int(fields["quantity"])
        # What the table would refuse has to fail here, where it fails alone.
        if not (0 < quantity < 10_000 and customer.isprintable() and len(customer) < 200):
            raise ValueError("the quantity or the customer is out of bounds")
        if (cents := await prices.find(fields["product"])) < 0:
            raise ValueError("there is no such product")
        return {"id": id, "customer": customer, "cents": quantity * int(cents)}

    async def set_aside(error: Exception, entry: tuple[str, dict[str, str]]) -> None:
        id, fields = entry
        await redis.xadd("orders:dead", {**fields, "id": id, "error": repr(error)})

    async def assess(order: Row) -> Row:
        async with http.get("/risk", params={"customer": order["customer"]}) as response:
            return order | {"risk": await response.json()}

    async with (
        Redis.from_url(options.redis, decode_responses=True) as redis,
        aiohttp.ClientSession(options.service, raise_for_status=True) as http,
    ):
        entries = RedisStream(redis, "orders", "billing", options.name)
        orders = (
            Dataset.from_source(entries, retries=30, backoff=patiently)
            .map(price, on_error=set_aside)
            .map(assess, 64, timeout=10, retries=30, backoff=patiently)
            .prefetch(options.batch_size)  # The calls go on while a batch is being stored.
        )
        if options.exactly_once:
            table = PostgresTable(options.database, "orders", job=options.name)
        else:  # After a crash some orders come again, and the primary key keeps them out.
            table = PostgresTable(options.database, "orders", on_conflict="ignore")
        return await orders.write(table, batch_size=options.batch_size, wait=0.2, stop=stop)


async def make_demo(redis_url: str, dsn: str, count: int) -> None:
    async with await psycopg.AsyncConnection.connect(dsn) as connection:
        await connection.execute(TABLES)
    async with Redis.from_url(redis_url) as redis, redis.pipeline(transaction=False) as batch:
        for n in range(count):
            order = {"customer": f"c{n % 5003}", "product": f"product {n % 1000}"}
            batch.xadd("orders", {**order, "quantity": 1 + n % 7})
            if len(batch) == 10_000 or n == count - 1:
                await batch.execute()


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("redis", help="a URL, such as redis://127.0.0.1:6379")
    parser.add_argument("database", help="a URL, such as postgresql://127.0.0.1/shop")
    parser.add_argument("service", help="of risk_service.py, such as http://127.0.0.1:8080")
    parser.add_argument("--name", default="worker-1", help="its own, and the same after a restart")
    parser.add_argument("--batch-size", type=int, default=1000, help="the most rows in a commit")
    parser.add_argument(
        "--exactly-once", action="store_true", help="commit a checkpoint with each batch"
    )
    parser.add_argument("--demo", type=int, metavar="ORDERS")
    return parser.parse_args(arguments)


async def main() -> None:
    options, stop = parse_options(), asyncio.Event()
    if options.demo is not None:
        await make_demo(options.redis, options.database, options.demo)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    print(f"wrote {await work(options, stop)} orders")


if __name__ == "__main__":
    asyncio.run(main())
