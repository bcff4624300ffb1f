"""A queue worker from Redis to PostgreSQL, beside one written by hand in asyncio.

Run it with `python -m benchmarks.worker`, and name `flat`, `speed` or `batched` for just one
part. It starts its own servers, which `.ci/servers.sh` installs.
"""

import argparse
import asyncio
import contextlib
import resource
import statistics
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from time import perf_counter
from typing import Any

import aiohttp
import psycopg
from redis.asyncio import Redis

from benchmarks.harness import report
from examples import queue_worker
from pipeline import Dataset
from pipeline.connectors import PostgresTable, RedisStream
from tests import servers

ROUNDS = 7
PAGE = 250
BATCH = 1000

Options = argparse.Namespace
Row = dict[str, Any]
Worker = Callable[[Options, asyncio.Event], Coroutine[Any, Any, object]]

# Customers' names are of uneven lengths. In the server, this is much quicker than from here.
FILL = """
for n = ARGV[1], ARGV[2] - 1 do
    redis.call('XADD', 'orders', '*', 'customer', string.rep('c', n * 7 % 60) .. n % 5003,
        'product', 'product ' .. n % 1000, 'quantity', 1 + n % 7)
end
"""


@contextlib.asynccontextmanager
async def clients(options: Options) -> AsyncIterator[tuple[Redis, aiohttp.ClientSession]]:
    async with (
        Redis.from_url(options.redis, decode_responses=True) as redis,
        aiohttp.ClientSession(options.service, raise_for_status=True) as http,
    ):
        yield redis, http


def priced(id: str, fields: dict[str, str], prices: dict[str, int]) -> Row:
    customer, quantity = fields["customer"], int(fields["quantity"])
    if not (0 < quantity < 10_000 and customer.isprintable() and len(customer) < 200):
        raise ValueError("the quantity or the customer is out of bounds")
    return {"id": id, "customer": customer, "cents": quantity * prices[fields["product"]]}


async def assess_many(http: aiohttp.ClientSession, orders: list[Row]) -> list[Row]:
    async with http.post("/risks", json=[order["customer"] for order in orders]) as response:
        risks = await response.json()
    return [order | {"risk": risk} for order, risk in zip(orders, risks, strict=True)]


async def by_hand(options: Options, stop: asyncio.Event, *, batched: bool = False) -> None:
    """A reader, a pool of callers and a writer, with bounded queues in between.

    It looks prices up in a dict, and does without retries, order and its pending entries.
    """
    todo: asyncio.Queue[Any] = asyncio.Queue(4 if batched else BATCH)
    done: asyncio.Queue[list[Row]] = asyncio.Queue(10 if batched else BATCH)

    async def read() -> None:
        while True:
            reply = await redis.xreadgroup("billing", "by hand", {"orders": ">"}, PAGE, 250)
            orders = [priced(*entry, prices) for entry in reply[0][1]] if reply else []
            for work in [orders[:125], orders[125:]] if batched and orders else orders:
                await todo.put(work)

    async def call_for_one() -> None:
        while True:
            order = await todo.get()
            async with (
                asyncio.timeout(10),
                http.get("/risk", params={"customer": order["customer"]}) as response,
            ):
                row = order | {"risk": await response.json()}
            await done.put([row])

    async def call_for_many() -> None:
        while True:
            await done.put(await assess_many(http, await todo.get()))

    async def write() -> None:
        while True:
            rows = await done.get()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    while len(rows) < BATCH:
                        rows += await done.get()
            values = [tuple(row.values()) for row in rows]
            if batched:
                async with database.cursor().copy("COPY orders FROM STDIN") as copy:
                    for each in values:
                        await copy.write_row(each)
            else:
                insert = "INSERT INTO orders VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING"
                await database.cursor().executemany(insert, values)
            await database.commit()
            await redis.xack("orders", "billing", *[row["id"] for row in rows])

    async with (
        clients(options) as (redis, http),
        await psycopg.AsyncConnection.connect(options.database) as database,
        asyncio.TaskGroup() as group,
    ):
        prices = dict(await (await database.execute("TABLE products")).fetchall())
        callers = [call_for_many] * 4 if batched else [call_for_one] * 64
        tasks = [group.create_task(job()) for job in [read, *callers, write]]
        await stop.wait()
        for task in tasks:
            task.cancel()


async def batched_by_hand(options: Options, stop: asyncio.Event) -> None:
    await by_hand(options, stop, batched=True)


async def batched_pipeline(options: Options, stop: asyncio.Event) -> None:
    """With 125 orders in a request, the clients cost so little that the pipeline's share shows."""
    with psycopg.connect(options.database) as database:
        prices = dict(database.execute("TABLE products").fetchall())

    async def assess(orders: list[Row]) -> list[Row]:
        return await assess_many(http, orders)

    async with clients(options) as (redis, http):
        orders = (
            Dataset.from_source(RedisStream(redis, "orders", "billing", options.name))
            .map(lambda id, fields: priced(id, fields, prices))
            .map_batch(assess, 125, wait=0.05, num_parallel_calls=4)
            .prefetch(BATCH)
        )
        job = options.name if options.exactly_once else None
        await orders.write(PostgresTable(options.database, "orders", job=job), wait=0.2, stop=stop)


def exactly_once(worker: Worker) -> Worker:
    return lambda options, stop: worker(Options(**vars(options) | {"exactly_once": True}), stop)


async def fill(options: Options, count: int) -> None:
    async with Redis.from_url(options.redis) as redis:
        await redis.delete("orders")
        for start in range(0, count, 50_000):
            await redis.eval(FILL, 0, start, min(count, start + 50_000))


async def drain(worker: Worker, options: Options, watch: Callable[[int], None] = int) -> float:
    """Orders a second, until the last is acknowledged. `watch` hears how many have been read."""
    with psycopg.connect(options.database) as database:
        database.execute("TRUNCATE orders; DROP TABLE IF EXISTS aiodataset_jobs")
    async with Redis.from_url(options.redis) as redis, asyncio.TaskGroup() as group:
        await redis.xgroup_destroy("orders", "billing")
        await redis.xgroup_create("orders", "billing", "0")
        count, stop, start = await redis.xlen("orders"), asyncio.Event(), perf_counter()
        group.create_task(worker(options, stop))
        while not stop.is_set():
            await asyncio.sleep(0.01)
            (progress,) = await redis.xinfo_groups("orders")
            watch(read := progress["entries-read"] or 0)
            if read == count and not progress["pending"]:
                seconds = perf_counter() - start
                stop.set()
    with psycopg.connect(options.database) as database:
        assert database.execute("SELECT count(risk) FROM orders").fetchone() == (count,)
    return count / seconds


async def compare(job: str, options: Options, count: int, theirs: Worker, ours: Worker) -> None:
    await fill(options, count)
    workers = [theirs, ours, exactly_once(ours)]
    rounds = [[await drain(worker, options) for worker in workers] for _ in range(ROUNDS)]
    # A run takes seconds, over which the machine drifts. So each is compared with its neighbour.
    ratios = [(base, plain / base, once / base) for base, plain, once in rounds]
    base, plain, once = map(statistics.median, zip(*ratios, strict=True))
    report(f"{job}: by hand", base, unit="/s")
    report(f"{job}: ours, over that", plain, least=0.8)
    report(f"{job}: ours exactly once, over that", once)


async def speed(options: Options) -> None:
    await compare("A request for each order", options, 5_000, by_hand, queue_worker.work)


async def batched(options: Options) -> None:
    await compare("A request for 125 orders", options, 20_000, batched_by_hand, batched_pipeline)


async def flat(options: Options) -> None:
    """This goes first, since it measures the process's peak."""

    def peak() -> float:
        size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return size / (2**20 if sys.platform == "darwin" else 2**10)

    def watch(read: int) -> None:
        nonlocal early
        if read <= 100_000:
            early = peak()

    early = 0.0
    await fill(options, 1_000_000)
    await drain(batched_pipeline, options, watch)
    job = f"Growth in peak MiB, from {early:.0f} at 100,000 messages to a million"
    report(job, peak() - early, most=0.05 * early, unit="")


def main() -> None:
    if not (servers.Redis.is_installed() and servers.PostgreSQL.is_installed()):
        print("The queue worker is left out: it needs Redis and PostgreSQL. See .ci/servers.sh.")
        return
    parts = {"flat": flat, "speed": speed, "batched": batched}
    with servers.Redis() as redis, servers.PostgreSQL() as postgres, servers.RiskService() as http:
        urls = [redis.empty_store(), postgres.empty_store(), http.url]
        options = queue_worker.parse_options(urls)
        asyncio.run(queue_worker.make_demo(options.redis, options.database, 0))
        for part in sys.argv[1:] or parts:
            asyncio.run(parts[part](options))


if __name__ == "__main__":
    main()
