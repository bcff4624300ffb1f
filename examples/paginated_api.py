"""Read many paginated, slow and flaky sources at once, with retries and within a rate limit.

Records go to standard output as JSON lines. What could not be read is listed on standard
error, and makes the exit status 1. It needs httpx.
"""

import argparse
import asyncio
import json
import sys
import threading
from collections.abc import AsyncIterator
from typing import Any

import httpx

from pipeline import Dataset, RateLimit


def is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == 429
    return isinstance(error, httpx.TransportError)


class Api:
    def __init__(self, client: httpx.AsyncClient, limit: RateLimit) -> None:
        self._client = client
        self._limit = limit  # One for all sources, and for retries too.

    async def get(self, path: str) -> Any:
        request = Dataset.from_tensors(path).map(
            self._attempt, limit=self._limit, retries=3, retry_on=is_transient
        )
        (body,) = await request.collect()
        return body

    async def records(self, path: str | None) -> AsyncIterator[dict[str, Any]]:
        while path is not None:
            page = await self.get(path)
            for record in page["records"]:
                yield record
            path = page["next"]

    async def _attempt(self, path: str) -> Any:
        return (await self._client.get(path)).raise_for_status().json()


def clean(record: dict[str, Any]) -> dict[str, int]:
    return {"id": record["id"], "amount": int(record["amount"])}


async def read_all(url: str, rate: int) -> list[str]:
    """Print every record, and return the dead letters."""
    dead_letters = []

    def set_aside(error: Exception, record: object) -> None:
        if isinstance(error, httpx.HTTPStatusError):
            dead_letters.append(f"{error.request.url.path}: status {error.response.status_code}")
        elif isinstance(error, httpx.HTTPError):
            dead_letters.append(f"{error.request.url.path}: {error!r}")
        else:
            dead_letters.append(f"{json.dumps(record)}: {error}")

    async with httpx.AsyncClient(base_url=url, timeout=1.0, trust_env=False) as client:
        api = Api(client, RateLimit(rate))
        records = (
            Dataset.from_iterable(await api.get("/sources"))
            # A source that fails ends, and the others go on. A slow one holds up no other.
            .parallel_interleave(api.records, cycle_length=16, sloppy=True)
            .map(clean)
            .ignore_errors(httpx.HTTPError, ValueError, on_error=set_aside)
        )
        async with records.open() as stream:
            async for record in stream:
                print(json.dumps(record))
    return dead_letters


def start_demo_server() -> str:
    from flaky_server import Server

    server = Server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="of flaky_server.py, which is otherwise started")
    parser.add_argument("--rate", type=int, default=100, help="the most requests in any second")
    options = parser.parse_args()
    if options.rate < 1:
        parser.error("--rate must be at least 1")
    try:
        dead_letters = asyncio.run(read_all(options.url or start_demo_server(), options.rate))
    except httpx.HTTPError as error:
        sys.exit(f"paginated_api: cannot list the sources: {error}")
    if dead_letters:
        sys.exit("\n".join(f"dead letter: {letter}" for letter in sorted(dead_letters)))


if __name__ == "__main__":
    main()
