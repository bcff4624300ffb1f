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

STANDARD_LIBRARY = glob.escape(sysconfig.get_path("stdlib")) + "/*.py"
ASCII_SEPARATORS = {code: " " for code in range(128) if not re.match(r"\w", chr(code))}
JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"

Chunk = tuple[int, list[str]]
"""Some lines of a file, and the number of this chunk within the file."""

Tally = tuple[list[str], np.ndarray, np.ndarray]
"""Of some lines: their words, how often each occurs, and whether it is new to its file."""


def words_in(text: str) -> list[str]:
    """The runs of letters, digits and `_`, in lower case and with their marks."""
    text = text.lower()
    if text.isascii():
        return text.translate(ASCII_SEPARATORS).split()
    # `\w` lacks the combining marks, such as Hindi's vowel signs, and the joiners that Persian and
    # Sinhala have inside words. To find the marks of this text is quicker than to list them all.
    marks = "".join(sorted(c for c in set(text) if unicodedata.category(c).startswith("M")))
    return re.findall(rf"\w[\w{marks}{JOINERS}]*", text)


def tally(seen: set[str], lines: list[str]) -> tuple[set[str], Tally]:
    """Count some lines of a file, whose earlier words are in `seen`."""
    counts = Counter(words_in("\n".join(lines)))
    size = len(counts)
    known = np.fromiter(map(seen.__contains__, counts), bool) if seen else np.zeros(size, bool)
    seen.update(counts)
    return seen, (list(counts), np.fromiter(counts.values(), int, size), ~known)


def tally_all(seen: set[str], chunks: list[Chunk]) -> tuple[set[str], Tally]:
    """Count many chunks in one call, so that small files share a call's and a message's cost."""
    words, counts, new = [], [], []
    for number, lines in chunks:
        seen, each = tally(seen if number else set(), lines)
        words += each[0]
        counts.append(each[1])
        new.append(each[2])
    return seen, (words, np.concatenate(counts), np.concatenate(new))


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
        means = Variable(counts, "float64")
        await means.scatter_div(np.arange(len(counts)), files)

        # Only the words that are as common as the twentieth can be in the table.
        ids = np.flatnonzero(counts >= min(np.sort(counts)[-20:], default=0))
        ranked = zip((-counts[ids]).tolist(), await self.words.tokens(ids), ids, strict=True)

        lines = [f"{file_count} files, {counts.sum()} words, {len(counts)} distinct"]
        lines.append(f"{'word':<20} {'count':>10} {'files':>7} {'mean':>10}")
        for _, word, i in heapq.nsmallest(20, ranked):
            lines.append(f"{word:<20} {counts[i]:>10} {files[i]:>7} {await means.gather(i):>10.2f}")
        return "\n".join(lines)


def tallies(paths: Dataset[str], encoding: str) -> Dataset[Tally]:
    def read(path: str) -> Dataset[Chunk]:
        return Dataset.from_text(path, encoding=encoding).batch(2000, collate=list).enumerate()

    # Eight files are read at once. A turn lasts for a whole file, so its chunks stay together.
    chunks = paths.parallel_interleave(read, 8, block_length=sys.maxsize, buffer_output_elements=4)
    return chunks.batch(16, collate=list).scan(set(), tally_all)


def tallies_by_file(paths: Dataset[str], encoding: str) -> Dataset[Tally]:
    """A slower way. This program's first version took it, and its checkpoints need it to resume."""

    def read(path: str) -> Dataset[Tally]:
        lines = Dataset.from_text(path, encoding=encoding)
        return lines.batch(2000, collate=list).scan(set(), tally)

    return paths.parallel_interleave(read, cycle_length=4)


async def count(found: Dataset[Tally], checkpoint: str | None, save_every: int) -> WordStats:
    stats = WordStats()
    counted = found.map(stats.add).enumerate(1)
    # A checkpoint holds the three actors and the place in each file, as of one moment.
    async with counted.open(checkpoint=checkpoint, state=vars(stats)) as stream:
        async for number, _ in stream:
            if checkpoint and number % save_every == 0:
                await stream.save()
        if checkpoint:
            await stream.save()
    return stats


async def word_stats(
    patterns: list[str],
    encoding: str = "utf-8-sig",
    checkpoint: str | None = None,
    bar: bool = False,
) -> str:
    paths = Dataset.list_files(patterns)
    if bar:
        paths = paths.progress("files")
    try:
        stats = await count(tallies(paths, encoding), checkpoint, save_every=3)
    except CheckpointError as error:
        if "another pipeline" not in str(error):
            raise
        stats = await count(tallies_by_file(paths, encoding), checkpoint, save_every=50)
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
