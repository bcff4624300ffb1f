"""Hugging Face's datasets as iterables. A streaming one keeps a position of its own."""

import pytest

from pipeline import Dataset

datasets = pytest.importorskip("datasets")


def rows():
    table = datasets.Dataset.from_dict({"id": range(6)})
    return Dataset.from_iterable(table.to_iterable_dataset(2)).map(lambda row: row["id"])


def test_only_the_pass_that_was_resumed_begins_in_the_middle():
    with rows().repeat(2).open_sync() as stream:
        snapshots = [stream.snapshot(), *(stream.snapshot() for _ in stream)]

    for count, snapshot in enumerate(snapshots):
        twice = rows().repeat(2)
        with twice.open_sync(restore=snapshot) as stream:
            assert list(stream) == [*range(6), *range(6)][count:]
        assert list(twice) == [*range(6), *range(6)]


def test_a_snapshot_from_the_start_of_a_later_run_has_all_of_it():
    dataset = rows()
    with dataset.open_sync() as stream:
        list(stream)
    with dataset.open_sync() as stream:
        snapshot = stream.snapshot()

    with rows().open_sync(restore=snapshot) as stream:
        assert list(stream) == list(range(6))


def test_a_dataset_that_a_function_returns_resumes_at_every_row():
    table = datasets.Dataset.from_dict({"id": range(6)})
    ids = Dataset.range(2).flat_map(lambda n: table.shard(2, n)).map(lambda row: row["id"])
    with ids.open_sync() as stream:
        snapshots = [stream.snapshot(), *(stream.snapshot() for _ in stream)]

    for count, snapshot in enumerate(snapshots):
        with ids.open_sync(restore=snapshot) as stream:
            assert list(stream) == list(range(count, 6))
