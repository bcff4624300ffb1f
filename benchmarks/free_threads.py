"""A pure-Python `map` on two threads against one. It needs a free-threaded Python."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import race, report
from benchmarks.workloads import consume
from pipeline import Dataset

LETTERS = 600_000
"""How much text each job has, whatever the length of its documents."""


def documents(mean_length):
    rng, made, letters = random.Random(0), [], 0
    while letters < LETTERS:
        length = 1 + int(rng.expovariate(1 / mean_length))
        made.append("".join(rng.choices("etaoin shrdlu", k=length)))
        letters += length
    return made


def fingerprint(text, bits=32):
    """The least hash of the text's words, as near-duplicate detection computes it."""
    # Not a constant: threads that share a large int take turns at its reference count.
    least = mask = (1 << bits) - 1
    value = 0
    for byte in text.encode():
        if byte == 32:
            least, value = value if 0 < value < least else least, 0
        else:
            value = (value * 31 + byte) & mask
    return least


def in_pool(texts):
    with ThreadPoolExecutor(2) as pool:
        for _ in pool.map(fingerprint, texts):
            pass


def in_parts(texts, threads):
    """The least that threads can take: each has its share from the start, and keeps no order."""
    with ThreadPoolExecutor(threads) as pool:
        for part in range(threads):
            pool.submit(list, map(fingerprint, texts[part::threads]))


def main():
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        print("map on two threads: not measured with a GIL. Run `make bench-free-threaded`.")
        return
    for mean_length in 3000, 300, 50:
        texts = documents(mean_length)
        source = Dataset.from_iterable(texts)
        one, two, pool, whole, halves = race(
            partial(consume, source.map(fingerprint)),
            partial(consume, source.map(fingerprint, 2)),
            partial(in_pool, texts),
            partial(in_parts, texts, 1),
            partial(in_parts, texts, 2),
            rounds=5,
        )
        job = f"pure-Python map, {one / len(texts) * 1e6:.0f} µs a call"
        report(f"{job}: two threads against one", one / two, least=1.6)
        report(f"{job}: the same for bare threads, on this machine", whole / halves)
        report(f"{job}: against a ThreadPoolExecutor of two", pool / two, least=1)


if __name__ == "__main__":
    main()
