"""Send rows to a paid API in batches, within its limits of requests and tokens.

Each row ends once in FOLDER/part-*.jsonl or in FOLDER/dead-letters.jsonl. Stop the job with Ctrl-C
or SIGTERM, or kill it, and the same command goes on from where it was. The exit status is 1 while
rows are left. It needs aiohttp.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import sys
from pathlib import Path
from typing import Any

import aiohttp

from pipeline import CheckpointError, Dataset, LookupTable, RateLimit

Row = dict[str, Any]


def demo_row(number: int) -> Row:
    """Most are short and a few long, and one in 997 is not to the API's taste."""
    words = ["word"] * min(200, int(random.Random(number).lognormvariate(2.5, 0.8)))
    bad = ["<script>"] * (number % 997 == 500)
    return {"id": number, "text": " ".join([str(number), *words, *bad])}


def count_tokens(row: Row) -> int:
    return len(row["text"].split())


def is_refusal(error: Exception) -> bool:
    return isinstance(error, aiohttp.ClientResponseError) and error.status in (400, 413, 422)


def is_transient(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, aiohttp.ClientError | TimeoutError)


async def embed_all(
    rows: Dataset[Row],
    url: str,
    folder: Path,
    limits: list[RateLimit],
    batch_size: int,
    stop: asyncio.Event,
) -> tuple[int, int]:
    """Return how many rows have been embedded so far, and how many are dead letters."""
    dead_letters = LookupTable(int, object, None)  # Part of the checkpoint, so none comes twice.

    async def embed(batch: list[Row]) -> list[Row]:
        async with session.post("/embed", json=[row["text"] for row in batch]) as response:
            vectors = await response.json()
        return [{"id": row["id"], "vector": v} for row, v in zip(batch, vectors, strict=True)]

    async def set_aside(error: Exception, row: Row) -> None:
        await dead_letters.insert(row["id"], row | {"error": f"{type(error).__name__}: {error}"})
        if not is_refusal(error):  # The API is in trouble, and the other rows would follow.
            stop.set()

    embedded = rows.map_batch(
        embed,
        batch_size,
        split_on=is_refusal,
        num_parallel_calls=64,
        deterministic=False,
        limit=limits,
        timeout=30,
        retries=8,
        retry_on=is_transient,
        on_error=set_aside,
    )
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        count = await embedded.to_jsonl(
            folder / "part-{shard}.jsonl",
            rows_per_file=2000,
            stop=stop,
            checkpoint=folder / "checkpoint",
            state={"dead_letters": dead_letters},
        )
    _, letters = await dead_letters.export()
    return count, await Dataset.from_iterable(letters).to_jsonl(folder / "dead-letters.jsonl")


async def run(options: argparse.Namespace) -> int:
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # Windows has no such handlers.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    requests = RateLimit(options.requests, options.per)
    tokens = RateLimit(options.tokens, options.per)
    rows = Dataset.range(options.rows).map(demo_row)
    async with contextlib.AsyncExitStack() as stack:
        if (url := options.url) is None:
            from limited_api import serving

            api = serving(options.requests, options.tokens, options.per)
            url = await stack.enter_async_context(api)
        limits = [requests, tokens.by(count_tokens)]
        done, dead = await embed_all(rows, url, options.folder, limits, options.batch_size, stop)
    left = options.rows - done - dead
    print(f"{done} embedded, {dead} dead letters, {left} left")
    return 1 if left else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results and the checkpoint")
    parser.add_argument("url", nargs="?", help="of limited_api.py, which is otherwise started")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--batch-size", type=int, default=25)
    parser.add_argument("--requests", type=int, default=200, help="the most in any period")
    parser.add_argument("--tokens", type=int, default=100_000, help="the most in any period")
    parser.add_argument("--per", type=float, default=1.0, help="the period, in seconds")
    try:
        sys.exit(asyncio.run(run(parser.parse_args())))
    except (CheckpointError, OSError, ValueError) as error:
        sys.exit(f"bulk_api: {error}")


if __name__ == "__main__":
    main()
