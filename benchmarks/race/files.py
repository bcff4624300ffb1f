"""Jobs for the readers, and the main job."""

import glob
import heapq
import re
import tempfile
from collections import Counter
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import grain
import numpy as np
import tensorflow as tf
from aiostream import stream as aio
from spdl.pipeline import PipelineBuilder
from streamable import stream

from benchmarks.race.job import Job, Peer
from benchmarks.race.peers import from_aiostream, from_spdl, plainly, synchronously, tf_settings
from examples import word_stats
from pipeline import Dataset

FOLDER = tempfile.TemporaryDirectory()


def prepared(make_files, start):
    """The setting that makes its files first, and then reads them with `start(files)`."""
    return lambda size: partial(start, make_files(size))


@cache
def text_files(size):
    paths = [f"{FOLDER.name}/{size}-{i}.txt" for i in range(32)]
    for i, path in enumerate(paths):
        Path(path).write_text("".join(f"{i} {n} {'word ' * (n % 20)}\n" for n in range(size // 32)))
    return paths


def lines_of(path):
    with open(path, encoding="utf-8") as file:
        for line in file:
            yield line.rstrip("\n")


def plain_lines(paths):
    for path in paths:
        with open(path, encoding="utf-8") as file:
            yield [line.rstrip("\n") for line in file]


def tf_lines(size):
    paths = tf.data.Dataset.from_tensor_slices(text_files(size))
    return paths.interleave(tf.data.TextLineDataset, 8, 16).batch(1024)


def aiostream_lines(paths):
    lines = aio.flatmap(aio.iterate(paths), lambda path: aio.iterate(lines_of(path)), task_limit=8)
    return from_aiostream(aio.chunks(lines, 1024))


def spdl_lines(paths):
    return from_spdl(
        PipelineBuilder().add_source(paths).pipe(lines_of, concurrency=8).aggregate(1024), 8
    )


class GrainLines(grain.experimental.FlatMapTransform):
    """Grain has no reader of text, so this one takes a whole file."""

    def flat_map(self, path):
        return next(plain_lines([path]))


def grain_lines(paths):
    files = grain.MapDataset.source(paths).to_iter_dataset(grain.ReadOptions(0, 0))
    return grain.experimental.FlatMapIterDataset(files, GrainLines()).batch(1024, batch_fn=list)


def other(start, size=None, goal=None):
    return Peer([prepared(text_files, start)], goal, size, ordered=False)


LINES = Job(
    "Lines of 32 files, interleaved and batched",
    960_000,
    prepared(
        text_files,
        lambda paths: (
            Dataset.from_iterable(paths).parallel_interleave(Dataset.from_text, 8, 16).batch(1024)
        ),
    ),
    {
        "a plain loop": other(plain_lines, goal=0.4),
        "tf.data": Peer(tf_settings(tf_lines), goal=3, size=192_000),
        "streamable": other(
            lambda paths: synchronously(stream(paths).map(lines_of).flatten().group(1024))
        ),
        "Grain": other(grain_lines, 32_000),
        "aiostream": other(aiostream_lines, 6400),
        "SPDL": other(spdl_lines, 6400),
    },
    values=lambda lines: [line.decode() if isinstance(line, bytes) else line for line in lines],
)

MODULES = sorted(glob.glob(word_stats.STANDARD_LIBRARY))


@cache
def small_files(size):
    """The pattern of so many files, each with the next 1 to 80 lines of the standard library."""
    lines = cycle([line for path in MODULES for line in lines_of(path)])
    (folder := Path(FOLDER.name, f"small-{size}")).mkdir()
    for i, count in enumerate(np.random.default_rng(0).integers(1, 81, size)):
        (folder / f"{i:05}.txt").write_text("\n".join(islice(lines, count)) + "\n", "utf-8")
    return f"{glob.escape(str(folder))}/*.txt"


def our_small_files(size):
    paths = Dataset.list_files(small_files(size))
    return lambda: paths.parallel_interleave(Dataset.from_text, 8).batch(1024)


def tf_small_files(calls, size):
    paths = tf.data.Dataset.from_tensor_slices(sorted(glob.glob(small_files(size))))
    return paths.interleave(tf.data.TextLineDataset, 8, num_parallel_calls=calls).batch(1024)


SMALL_FILES = Job(
    "2,000 small files of 1 to 80 lines, interleaved and batched",
    2000,
    our_small_files,
    {
        "tf.data": Peer(
            [
                each
                for calls in (None, 2, 8)
                for each in tf_settings(partial(tf_small_files, calls))
            ],
            goal=2,
        ),
        "a plain loop": Peer(
            [prepared(lambda size: sorted(glob.glob(small_files(size))), plain_lines)],
            ordered=False,
        ),
    },
    values=LINES.values,
)


def rows_of(table):
    for line in table.splitlines()[2:]:
        word, count, files, _ = line.split()
        yield word, int(count), int(files)


async def our_words(size):
    for row in rows_of(await word_stats.word_stats(list(map(glob.escape, MODULES[:size])))):
        yield row


async def words_without_a_pipeline(size):
    """The example's own functions and actors in a blocking loop: the most an engine could reach."""
    stats, seen = word_stats.WordStats(), set()
    files = (Path(path).read_text("utf-8").split("\n") for path in MODULES[:size])  # noqa: ASYNC240
    chunks = ((i, lines[i : i + 2000]) for lines in files for i in range(0, len(lines), 2000))
    while batch := list(islice(chunks, 16)):
        seen, tally = word_stats.tally_all(seen, batch)
        await stats.add(*tally)
    for row in rows_of(await stats.report(size)):
        yield row


def words_by_regex(text):
    """The same words, found in the way that most scripts would."""
    return re.findall(r"\w+", text.lower()) if text.isascii() else word_stats.words_in(text)


def plain_words(words_in, size):
    counts, files = Counter(), Counter()
    for path in MODULES[:size]:
        found = words_in(Path(path).read_text("utf-8"))
        counts.update(found)
        files.update(set(found))
    for word in heapq.nsmallest(20, counts, key=lambda word: (-counts[word], word)):
        yield word, counts[word], files[word]


WORDS = Job(
    "Word statistics of the standard library",
    len(MODULES),
    plainly(our_words),
    {
        "a plain script with Counter": Peer(
            [plainly(partial(plain_words, word_stats.words_in))], goal=0.8
        ),
        "the same with re.findall": Peer([plainly(partial(plain_words, words_by_regex))]),
        "its own steps in a blocking loop": Peer([plainly(words_without_a_pipeline)]),
    },
    values=list,
)

JOBS = [LINES, SMALL_FILES, WORDS]
