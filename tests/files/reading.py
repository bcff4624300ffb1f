"""What the tests of the readers share."""

import io
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from pipeline import DataError, Dataset

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are absent")


async def outcomes(dataset):
    """The elements, with each error in its place."""
    found = []
    async with dataset.open() as stream:
        while True:
            try:
                found.append(await anext(stream))
            except StopAsyncIteration:
                return found
            except (DataError, OSError) as error:
                found.append(error)


def places(found):
    """`found`, with `("line", n)` or `("offset", n)` for each `DataError`."""
    return [_place(each) if isinstance(each, DataError) else each for each in found]


def _place(error):
    return ("offset", error.offset) if error.line is None else ("line", error.line)


def tar(members, form=tarfile.GNU_FORMAT):
    """An archive of `(name, bytes)`."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=form) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


class Format(NamedTuple):
    """A format that can be written: the element for a number, the writer and the reader."""

    element: Callable
    write: Callable
    read: Callable


FORMATS = {
    "jsonl": Format(lambda i: {"i": i}, Dataset.to_jsonl, Dataset.from_jsonl),
    "tfrecord": Format(lambda i: b"%d" % i, Dataset.to_tfrecord, Dataset.from_tfrecord),
    "parquet": Format(lambda i: {"i": i}, Dataset.to_parquet, Dataset.from_parquet),
}
