"""Reads the cases in `cases/`: generated inputs, with what TensorFlow 2.22 made of them."""

import json
from pathlib import Path

CASES = Path(__file__).parent / "cases"


def load(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_bytes().splitlines()]
