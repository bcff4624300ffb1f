"""The example service under load from a second process, and what statistics cost.

Run it with `python -m benchmarks.service`, and name `load`, `flat` or `stats` for just one part.
"""

import asyncio
import contextlib
import json
import logging
import os
import resource
import socket
import statistics
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

import pipeline
from benchmarks.harness import report, timer
from benchmarks.unmetered import unmetered_pipeline

CLIENTS = 64
SECONDS = 2.0
ROUNDS = 3
STREAMS = 10_000

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class OneByOne(pipeline.Batcher):
    """Stands in for the batcher, and calls the model once for each request."""

    def __init__(self, model: Callable[[Any], Any], *, in_thread: bool) -> None:
        super().__init__(model, 1)
        self._model = model
        self._in_thread = in_thread

    async def __call__(self, request: Any) -> Any:
        if self._in_thread:
            return (await asyncio.to_thread(self._model, request[None]))[0]
        return self._model(request[None])[0]


def serve(mode: str, descriptor: str) -> None:
    import uvicorn

    from examples.feature_service import Model, create_app

    if mode == "batcher":
        app = create_app(pipeline.Batcher(Model(), 64, 0.002))
    elif mode == "trivial model":
        app = create_app(pipeline.Batcher(lambda batch: batch[:, 0].tolist(), 64, 0.002))
    else:
        app = create_app(OneByOne(Model(), in_thread=mode == "to_thread"))

    @app.get("/held")
    async def held() -> dict[str, float]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "tasks": len(asyncio.all_tasks()),
            "threads": threading.active_count(),
            "open files": len(os.listdir("/dev/fd")),
            "peak MiB": peak / (2**20 if sys.platform == "darwin" else 2**10),
        }

    logging.getLogger("asyncio").setLevel("ERROR")  # It warns of each client that cuts off.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run([socket.socket(fileno=int(descriptor))])


@contextlib.contextmanager
def serving(mode: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        descriptor = listener.fileno()
        command = [sys.executable, "-m", "benchmarks.service", "serve", mode, str(descriptor)]
        # The clients need a core too, and idle BLAS threads spin.
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(command, pass_fds=[descriptor], env=env) as server:
            try:
                yield listener.getsockname()[1]
            finally:
                server.terminate()


@contextlib.asynccontextmanager
async def connected(port: int) -> AsyncIterator[Connection]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        yield reader, writer


async def request(connection: Connection, path: str) -> bytes:
    """The head of the response. An HTTP library would cost the client more than the server."""
    reader, writer = connection
    writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head
    return head


async def get(connection: Connection, path: str) -> bytes:
    length = (await request(connection, path)).partition(b"content-length:")[2].split()[0]
    return await connection[0].readexactly(int(length))


async def hammer(port: int, clients: int, seconds: float) -> tuple[float, float]:
    """Requests a second, and the 99th percentile of their milliseconds."""
    times: list[float] = []

    async def client(user: int) -> None:
        async with connected(port) as connection:
            while (sent := perf_counter()) < start + seconds:
                await get(connection, f"/score/{user}")
                times.append(perf_counter() - sent)

    start = perf_counter()
    await asyncio.gather(*map(client, range(clients)))
    return len(times) / (perf_counter() - start), 1000 * float(np.percentile(times, 99))


async def load() -> None:
    with contextlib.ExitStack() as stack:
        ports = {m: stack.enter_context(serving(m)) for m in ("batcher", "to_thread", "inline")}
        for port in ports.values():
            await hammer(port, 1, 0.2)
        for clients, seconds in [(CLIENTS, SECONDS), (1, SECONDS / 4)]:
            rounds = [
                [await hammer(port, clients, seconds) for port in ports.values()]
                for _ in range(ROUNDS)
            ]
            figures = np.median(rounds, axis=0)
            for mode, (rate, p99) in zip(ports, figures, strict=True):
                report(f"{clients} clients, {mode}: throughput", rate, unit="/s")
                report(f"{clients} clients, {mode}: p99", p99, unit="ms")
            gain = figures[0, 0] / figures[1:, 0].max()
            report(f"{clients} clients: throughput with Batcher, over the best without", gain)


async def flat() -> None:
    async def stream(number: int) -> None:
        async with connected(port) as connection:
            if number % 2:
                await request(connection, "/scores?count=10")
                assert (await connection[0].readuntil(b"\r\n0\r\n\r\n")).count(b"score") == 10
            else:
                await request(connection, "/scores?count=1000000000")
                await connection[0].readuntil(b"}\n")

    async def held_after(count: int) -> Any:
        await pipeline.Dataset.range(count).map(stream, 8, deterministic=False).drain()
        await asyncio.sleep(0.5)
        async with connected(port) as connection:
            return json.loads(await get(connection, "/held"))

    with serving("trivial model") as port:
        before, after = await held_after(1000), await held_after(STREAMS)
    for what, start in before.items():
        job = f"Growth in {what}, from {start:.0f}, over {STREAMS:,} streams, half of them cut off"
        report(job, after[what] - start, most=0.05 * start if "MiB" in what else 0, unit="")


def stats() -> None:
    async def same(x: int) -> int:
        return x

    def in_thread(x: int) -> int:
        return x

    jobs: dict[str, Callable[[Any], Any]] = {
        "fused map, filter, batch": lambda source: (
            source.range(100_000).map(abs, executor="inline").filter(bool, executor="inline")
        ).batch(64),
        "async map": lambda source: source.range(20_000).map(same),
        "parallel async map": lambda source: source.range(10_000).map(same, 16),
        "map in a thread": lambda source: source.range(10_000).map(in_thread, executor="thread"),
    }
    bare = unmetered_pipeline()
    for name, job in jobs.items():
        ours, theirs = job(pipeline.Dataset), job(bare.Dataset)
        # The difference is small, so many short rounds, in both orders.
        runs = ours.drain, theirs.drain, theirs.drain, ours.drain
        with timer() as seconds_of:
            _, *rounds = [list(map(seconds_of, runs)) for _ in range(21)]
        cost = statistics.median((a + d) / (b + c) for a, b, c, d in rounds) - 1
        report(f"Time that statistics add: {name}", 100 * cost, most=5, unit="%")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    else:
        parts = {"load": load, "flat": flat, "stats": stats}
        for part in sys.argv[1:] or parts:
            if (work := parts[part]()) is not None:
                asyncio.run(work)
