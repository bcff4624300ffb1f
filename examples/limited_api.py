"""An API for embeddings on loopback, as strict as a paid one, for bulk_api.py to call.

POST /embed takes a JSON list of texts, and gives a vector for each. A token is a word. It answers
429 to a request that would exceed a limit in any period, 500 now and then, and 400 to the whole
request if a text has a forbidden word. GET /log lists the requests so far. It needs aiohttp.
"""

import argparse
import asyncio
import contextlib
import math
import random
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

FORBIDDEN = "<script>"


def embedding(text: str) -> list[int]:
    return [len(text), len(text.split())]


class Allowance:
    """So much in any `per` seconds."""

    def __init__(self, count: int, per: float) -> None:
        self._left, self._per = count, per
        self._spent: deque[tuple[float, int]] = deque()

    def seconds_until(self, cost: int, now: float) -> float:
        while self._spent and self._spent[0][0] <= now - self._per:
            self._left += self._spent.popleft()[1]
        if (missing := cost - self._left) <= 0:
            return 0
        for moment, spent in self._spent:
            if (missing := missing - spent) <= 0:
                return moment + self._per - now
        return self._per

    def spend(self, cost: int, now: float) -> None:
        self._left -= cost
        self._spent.append((now, cost))


class Api:
    def __init__(self, requests: int, tokens: int, per: float, busy: int) -> None:
        self._limits = Allowance(requests, per), Allowance(tokens, per)
        self._busy = busy
        self._luck = random.Random(0)
        self._log: list[dict[str, Any]] = []

    async def embed(self, request: web.Request) -> web.Response:
        texts, now = await request.json(), time.monotonic()
        costs = 1, sum(len(text.split()) for text in texts)
        charges = list(zip(self._limits, costs, strict=True))
        wait = max(limit.seconds_until(cost, now) for limit, cost in charges)
        if len(self._log) < self._busy:
            wait = 1
        if wait:
            response = web.Response(status=429, headers={"Retry-After": str(math.ceil(wait))})
        else:
            for limit, cost in charges:
                limit.spend(cost, now)
            response = self._answer(texts)
        self._log.append({"time": time.time(), "status": response.status, "texts": texts})
        if not wait:
            await asyncio.sleep(0.005 + self._luck.expovariate(1 / 0.015))
        return response

    def _answer(self, texts: list[str]) -> web.Response:
        if self._luck.random() < 0.01:
            return web.Response(status=500)
        if any(FORBIDDEN in text for text in texts):
            return web.Response(status=400, reason="A text has a forbidden word")
        return web.json_response(list(map(embedding, texts)))

    async def log(self, request: web.Request) -> web.Response:
        return web.json_response(self._log)


@contextlib.asynccontextmanager
async def serving(requests: int, tokens: int, per: float, busy: int = 0) -> AsyncIterator[str]:
    """The URL of a running API."""
    api, app = Api(requests, tokens, per, busy), web.Application()
    app.add_routes([web.post("/embed", api.embed), web.get("/log", api.log)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200, help="the most in any period")
    parser.add_argument("--tokens", type=int, default=100_000, help="the most in any period")
    parser.add_argument("--per", type=float, default=1.0, help="the period, in seconds")
    parser.add_argument("--busy", type=int, default=0, help="answer 429 to the first so many")
    options = parser.parse_args()
    async with serving(options.requests, options.tokens, options.per, options.busy) as url:
        print(url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
