"""A scoring service: features from a table, a micro-batched model, and a stream of events.

GET  /score/7              one user's score; 503 when the model is overloaded
GET  /scores?count=1000    many scores, streamed as JSON lines
POST /clicks               {"user": 7}, which is counted in the background
GET  /clicks/7             that count
GET  /metrics              for Prometheus

It needs fastapi, uvicorn and the extra `metrics`. On SIGTERM it answers what it has let in,
counts every click that it has acknowledged, and saves the counts.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import prometheus_client
import uvicorn
from fastapi import Body, FastAPI, Query, Request, params
from fastapi.responses import JSONResponse, Response, StreamingResponse

from pipeline import Batcher, Dataset, LookupTable, Overloaded, PrometheusCollector, Variable

USERS = 10_000
FEATURES = np.random.default_rng(0).standard_normal((USERS, 64), np.float32)


class Model:
    """A small network. Reading its weights costs about as much for one row as for a dozen."""

    def __init__(self) -> None:
        rng = np.random.default_rng(1)
        shapes = [(64, 2048), (2048, 2048), (2048, 1)]
        self.layers = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]

    def __call__(self, batch: np.ndarray) -> list[float]:
        for weights in self.layers:
            batch = np.tanh(batch @ weights)
        return batch[:, 0].tolist()


def create_app(predict: Batcher, saved: Path | None = None) -> FastAPI:
    # A user who is not in the table gets the default: features that are all zero.
    features = LookupTable.from_arrays(np.arange(USERS), FEATURES, np.zeros(64, np.float32))
    clicks = Variable.load(saved) if saved and saved.exists() else Variable(np.zeros(USERS, int))
    events: asyncio.Queue[int | None] = asyncio.Queue(10_000)
    counting = (
        Dataset.from_queue(events, sentinel=None)
        .batch(1000, timeout=0.25)
        .map(lambda users: clicks.scatter_add(users, 1), name="count")
        .open()
    )
    registry = prometheus_client.CollectorRegistry()
    sources = {"model": predict, "features": features, "clicks": clicks, "counting": counting}
    registry.register(PrometheusCollector(sources))

    async def count_clicks() -> None:
        async with counting:
            async for _ in counting:
                pass

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with predict, asyncio.TaskGroup() as background:
            background.create_task(count_clicks())
            yield
            await events.put(None)  # It queues behind every click that was acknowledged.
        if saved:
            await clicks.save(saved)

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(Overloaded)
    @app.exception_handler(asyncio.QueueFull)
    async def shed_load(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": "overloaded"}, 503, {"Retry-After": "1"})

    @app.get("/score/{user}")
    async def score(user: Annotated[int, params.Path(ge=0, lt=2**63)]) -> dict[str, int | float]:
        return {"user": user, "score": await predict(await features.find(user))}

    @app.get("/scores")
    async def scores(count: Annotated[int, Query(ge=0, le=10**9)] = USERS) -> Response:
        lines = (
            Dataset.range(count)
            # Once the response has begun it is too late for a 503.
            .map(score, num_parallel_calls=32, retries=5, retry_on=Overloaded)
            .map(lambda answer: json.dumps(answer) + "\n", executor="inline")
        )
        # If the client goes away, the response drops its iterator, which stops the pipeline.
        return StreamingResponse(lines, media_type="application/jsonl")

    @app.post("/clicks", status_code=202)
    async def click(user: Annotated[int, Body(embed=True, ge=0, lt=USERS)]) -> None:
        events.put_nowait(user)

    @app.get("/clicks/{user}")
    async def clicks_of(user: Annotated[int, params.Path(ge=0, lt=USERS)]) -> int:
        return int(await clicks.gather(user))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; 0 takes a free one")
    parser.add_argument("--timeout", type=float, default=0.002, help="seconds to fill a batch")
    parser.add_argument("--max-pending", type=int, default=1024, help="requests before a 503")
    parser.add_argument("--state", type=Path, help="a file that keeps the clicks between runs")
    options = parser.parse_args()
    predict = Batcher(Model(), 64, options.timeout, max_pending=options.max_pending)
    app = create_app(predict, options.state)
    uvicorn.run(app, port=options.port, access_log=False, timeout_graceful_shutdown=10)


if __name__ == "__main__":
    main()
