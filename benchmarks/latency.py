"""What a saturated pipeline costs its host: an echo server's latency, seen from another process."""

import asyncio
import contextlib
import random
import socket
import subprocess
import sys
import time

import numpy as np

from benchmarks.harness import report
from benchmarks.workloads import even, inc
from pipeline import Dataset

REQUESTS, ROUNDS = 1500, 3


def client(port):
    """Print the 99th percentile of the round trips, in milliseconds."""
    trips = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(REQUESTS):
            time.sleep(random.uniform(0.0005, 0.0015))  # Or it could fall in step with the slices.
            start = time.perf_counter()
            connection.sendall(b"x")
            connection.recv(1)
            trips.append(time.perf_counter() - start)
    print(1000 * np.percentile(trips, 99))


async def echo(reader, writer):
    while data := await reader.read(100):
        writer.write(data)
    writer.close()


@contextlib.asynccontextmanager
async def running(datasets):
    async def consume(dataset):
        async for _ in dataset:
            pass

    tasks = [asyncio.create_task(consume(dataset)) for dataset in datasets]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def echo_p99():
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        port = str(server.sockets[0].getsockname()[1])
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "benchmarks.latency", port, stdout=subprocess.PIPE
        )
        return float((await process.communicate())[0])


async def added_latencies(loads):
    """What each list of datasets adds to the p99, by name, in alternating rounds."""
    rounds = []
    for _ in range(ROUNDS):
        idle, added = await echo_p99(), []
        for datasets in loads.values():
            async with running(datasets):
                added.append(await echo_p99() - idle)
        rounds.append(added)
    return dict(zip(loads, np.median(rounds, axis=0), strict=True))


async def slowest_thread_call():
    calls = []
    for _ in range(200):
        start = time.perf_counter()
        await asyncio.to_thread(time.sleep, 0.001)
        calls.append(time.perf_counter() - start)
    return 1000 * max(calls)


async def main():
    cheap = Dataset.counter().map(inc).filter(even).batch(256)
    loads = {
        "cheap functions": [cheap],
        "eight such pipelines": [cheap] * 8,
        "a function that blocks for 200 ms": [Dataset.counter().map(lambda _: time.sleep(0.2))],
    }
    for name, added in (await added_latencies(loads)).items():
        async with running(loads[name]):
            calls = [await slowest_thread_call() for _ in range(ROUNDS)]
        report(f"echo latency added at p99, beside {name}", added, most=2, unit=" ms")
        report("  the host's slowest 1 ms to_thread call", np.median(calls), most=20, unit=" ms")


if __name__ == "__main__":
    if sys.argv[1:]:
        client(int(sys.argv[1]))
    else:
        asyncio.run(main())
