import pytest

from pipeline import Dataset


async def test_files_are_sorted_and_given_once(write, tmp_path):
    b, a, deep = write("", "b.txt"), write("", "a.txt"), write("", "sub.txt/deep/c.txt")
    files = Dataset.list_files([tmp_path / "*.txt", tmp_path / "a.*"])
    assert await files.collect() == [a, b]
    assert files.cardinality() == 2
    assert await Dataset.list_files(tmp_path / "**/*.txt").collect() == [a, b, deep]


async def test_a_name_that_looks_like_a_pattern_is_found(write):
    path = write("", "report [1].txt")
    assert await Dataset.list_files(path).collect() == [path]


def test_every_pattern_must_match(write, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"No file matches.*\*\.csv"):
        Dataset.list_files([write(""), tmp_path / "*.csv"])
    with pytest.raises(FileNotFoundError, match=r"add /\*"):
        Dataset.list_files(tmp_path)


async def test_shuffling_follows_the_seed_and_the_epoch(write, tmp_path):
    paths = [write("", f"{i:02}") for i in range(20)]
    files, twin = [Dataset.list_files(tmp_path / "*", shuffle=True, seed=1) for _ in range(2)]
    first, second = await files.collect(), await files.collect()
    assert sorted(first) == sorted(second) == paths
    assert paths != first != second
    assert await twin.collect() == first
