"""Count the words of many files: how often each occurs, in how many files, and the mean."""

import argparse
import asyncio
import glob
import heapq
import re
import sys
import sysconfig
import unicodedata
from collections import Counter
from importlib.util import find_spec

import numpy as np

from pipeline import CheckpointError, DataError, Dataset, Variable, Vocabulary

JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
STANDARD_LIBRARY = glob.escape(sysconfig.get_path("stdlib")) + "/*.py"
BATCHES_PER_SAVE = 50

Tally = tuple[list[str], np.ndarray, np.ndarray]
"""Of some lines: their words, how often each occurs, and whether it is new to its file."""


def words_in(text: str) -> list[str]:
    """The words in lower case. Each is a run of letters, digits and `_`, with their marks.

    `\\w` lacks the combining marks, such as Hindi's vowel signs, and the joiners that Persian and
    Sinhala have inside words. Looking up the marks that a text has is quicker than listing all.
    """
    text = text.lower()
    if text.isascii():
        return re.findall(r"\w+", text)
    marks = "".join(sorted(c for c in set(text) if unicodedata.category(c).startswith("M")))
    return re.findall(rf"\w[\w{marks}{JOINERS}]*", text)


def tally(seen: set[str], lines: list[str]) -> tuple[set[str], Tally]:
    counts = Counter(words_in("\n".join(lines)))
    known = np.fromiter(map(seen.__contains__, counts), bool)
    seen.update(counts)
    return seen, (list(counts), np.fromiter(counts.values(), int), ~known)


class WordStats:
    """A vocabulary gives each word an id, which is its row in two variables."""

    def __init__(self) -> None:
        self.words = Vocabulary()
        self.counts = Variable([], "int64")
        self.files = Variable([], "int64")

    async def add(self, words: list[str], counts: np.ndarray, new: np.ndarray) -> None:
        ids = await self.words.add(words)
        size = await self.words.size()
        await self.counts.grow(size)
        await self.files.grow(size)
        await self.counts.scatter_add(ids, counts)
        await self.files.scatter_add(ids[new], 1)

    async def report(self, file_count: int) -> str:
        counts, files = await self.counts.read(), await self.files.read()
        ids = np.arange(len(counts))
        words = await self.words.tokens(ids)
        means = Variable(counts, "float64")
        await means.scatter_div(ids, files)

        lines = [f"{file_count} files, {counts.sum()} words, {len(words)} distinct"]
        lines.append(f"{'word':<20} {'count':>10} {'files':>7} {'mean':>10}")
        for _, word, i in heapq.nsmallest(20, zip((-counts).tolist(), words, ids, strict=True)):
            lines.append(f"{word:<20} {counts[i]:>10} {files[i]:>7} {await means.gather(i):>10.2f}")
        return "\n".join(lines)


async def word_stats(
    patterns: list[str],
    encoding: str = "utf-8-sig",
    checkpoint: str | None = None,
    bar: bool = False,
) -> str:
    def read(path: str) -> Dataset[Tally]:
        lines = Dataset.from_text(path, encoding=encoding)
        return lines.batch(2000, collate=list).scan(set(), tally)

    stats = WordStats()
    paths = Dataset.list_files(patterns)
    if bar:
        paths = paths.progress("files")
    counted = paths.parallel_interleave(read, cycle_length=4).map(stats.add)

    # A checkpoint holds the three actors and the place in each file, as of one moment.
    async with counted.enumerate(1).open(checkpoint=checkpoint, state=vars(stats)) as stream:
        async for batches, _ in stream:
            if checkpoint and batches % BATCHES_PER_SAVE == 0:
                await stream.save()
        if checkpoint:
            await stream.save()
    return await stats.report(paths.cardinality())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        default=[STANDARD_LIBRARY],
        metavar="FILE_OR_GLOB",
        help="by default, the modules at the top of Python's standard library",
    )
    parser.add_argument("--encoding", default="utf-8-sig", help="by default, UTF-8")
    parser.add_argument("--checkpoint", metavar="FILE", help="save progress here, and resume it")
    options = parser.parse_args()
    job = word_stats(**vars(options), bar=find_spec("tqdm") is not None)
    try:
        print(asyncio.run(job))
    except (CheckpointError, DataError, OSError, LookupError) as error:
        sys.exit(f"word_stats: {error}")


if __name__ == "__main__":
    main()
