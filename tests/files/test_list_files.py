import os

import pytest

from pipeline import Dataset, Variable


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


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("a{08..10}", ["a08", "a09", "a10"]),
        ("a{10..9}", ["a10", "a9"]),
        ("{0..1}/b{00..1}.*", ["0/b00.x", "0/b01.y", "1/b00.x", "1/b01.x"]),
        ("really{1..2}", ["really{1..2}"]),
        ("huge{0..99999999999}/*", ["huge{0..99999999999}/a"]),
    ],
)
async def test_brace_ranges(write, tmp_path, pattern, names):
    for decoy in "a07", "a8", "a11", "0/b02.x", "really1", "really2":
        write("", decoy)
    expected = [write("", name) for name in names]
    assert await Dataset.list_files(tmp_path / pattern).collect() == expected


def test_a_range_with_a_gap_or_without_a_sensible_end_is_refused(write, tmp_path):
    write("", "0.txt"), write("", "2.txt")
    for pattern in "{0..2}.txt", "{0..2}.*":
        with pytest.raises(FileNotFoundError, match=r"1\.(txt|\*)'"):
            Dataset.list_files(tmp_path / pattern)
    for pattern in "{0..99999999999999999999999}", "{0..9999}-{0..9999}":
        with pytest.raises(ValueError, match="more than 1,000,000 files"):
            Dataset.list_files(tmp_path / pattern)


async def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(home))
    monkeypatch.chdir(tmp_path)
    await Dataset.range(3).to_jsonl("~/rows", checkpoint="~/run")
    assert await Dataset.from_jsonl("~/rows").cache("~/cache").collect() == [0, 1, 2]
    await Variable(7).save("~/actor")
    assert await Variable.load("~/actor").read() == 7
    found = await Dataset.list_files("~/*").collect()
    assert found == [str(home / name) for name in ("actor", "cache", "rows", "run")]
    assert os.listdir(tmp_path) == ["home"]
