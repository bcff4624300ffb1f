"""The functions of `scale.py`, in a module that a worker can import quickly."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any


def spin(seed: int) -> int:
    for _ in range(2000):
        seed = (seed * 1103515245 + 12345) % 2147483648
    return seed


async def nap(element: int) -> int:
    await asyncio.sleep(0.05)
    return element


def decode(lines: Iterable[str]) -> dict[str, Any]:
    import numpy as np

    rows = [json.loads(line) for line in lines]
    return {
        "id": np.array([row["id"] for row in rows]),
        "features": np.array([row["features"] for row in rows], np.float32),
    }
