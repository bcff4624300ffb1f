from collections import Counter

import numpy as np
import pytest

from pipeline import DataError, Vocabulary


@pytest.mark.parametrize("count", [0, 1, 2, 50, 40_000])
@pytest.mark.parametrize("form", [list, tuple, np.array, lambda words: list(np.array(words))])
async def test_ids_are_given_in_order_of_appearance(count, form):
    words = [f"w{n}" for n in np.random.default_rng(0).zipf(1.2, count)]
    reference = {"<pad>": 0}
    expected = [reference.setdefault(word, len(reference)) for word in words]
    vocab = Vocabulary(["<pad>"])

    ids = await vocab.add(form(words))

    assert (ids.dtype, ids.tolist()) == (np.int64, expected)
    assert (await vocab.find(form(words))).tolist() == expected
    assert (await vocab.tokens(ids)).tolist() == words
    assert {type(token) for token in await vocab.tokens(range(len(reference)))} == {str}
    assert await vocab.size() == len(reference)


async def test_shapes_and_scalars():
    vocab = Vocabulary(default_value=7)

    assert (await vocab.add([["a", "b"], ["b", "c"]])).tolist() == [[0, 1], [1, 2]]
    assert (await vocab.add([("a",), ("d",)])).tolist() == [[0], [3]]
    assert repr(await vocab.add("word")) == "np.int64(4)"
    assert repr(await vocab.find("word")) == "np.int64(4)"
    assert repr(await vocab.find("unknown")) == "np.int64(7)"
    assert await vocab.tokens(4) == "word"
    assert (await vocab.tokens([[1], [0]])).tolist() == [["b"], ["a"]]


@pytest.mark.parametrize("good", [1, 20_000])
@pytest.mark.parametrize("bad", [None, 1, b"b", ["b"]])
async def test_a_bad_token_adds_none(good, bad):
    vocab = Vocabulary(["a"])

    with pytest.raises((TypeError, ValueError), match="tokens must be"):
        await vocab.add([*map(str, range(good)), bad])

    assert await vocab.size() == 1
    assert (await vocab.add(["z", "0", "a"])).tolist() == [1, 2, 0]


@pytest.mark.parametrize("bad", [-1, 1, 3, 2**70])
async def test_an_id_without_a_token_is_an_error(bad):
    with pytest.raises(IndexError):
        await Vocabulary(["a"], num_oov_buckets=2).tokens([0, bad])


async def test_a_vocabulary_with_buckets_cannot_grow():
    with pytest.raises(ValueError, match="buckets"):
        await Vocabulary(["a"], num_oov_buckets=2).add(["a"])


async def test_bytes_and_integers_fall_into_the_buckets_of_their_text():
    text = await Vocabulary(["1"], num_oov_buckets=1000).find(["1", "-25", "300"])

    for tokens in ([1, -25, 300], [b"1", b"-25", b"300"]):
        vocab = Vocabulary(tokens[:1], num_oov_buckets=1000)
        assert (await vocab.find(tokens)).tolist() == text.tolist()
        assert await vocab.tokens(0) == tokens[0]


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        (["a", "b", "a"], ValueError, "'a' stands at 0 and again at 2"),
        ("vocab.txt", TypeError, "from_file"),
        ({"a", "b"}, TypeError, "sorted"),
        (["a", 1], TypeError, "must be str"),
        ([["a"]], ValueError, "flat"),
    ],
)
def test_bad_first_tokens_are_refused(tokens, error, message):
    with pytest.raises(error, match=message):
        Vocabulary(tokens)


async def test_stats_count_new_and_unknown_tokens_as_misses():
    vocab = Vocabulary(["a"])
    await vocab.add(["a", "b", "b"])
    await vocab.find(["a", "c"])

    stats = vocab.stats()
    assert (stats.messages, stats.hits, stats.misses) == (2, 3, 2)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("é\n b \nc\rd\u2028\n".encode(), {}),
        ("é\r\n b \r\nc\rd\u2028".encode("utf-8-sig"), {}),
        ("é\r\n b \r\nc\rd\u2028\r\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_a_file_gives_a_token_a_line(tmp_path, data, options):
    (tmp_path / "vocab.txt").write_bytes(data)

    vocab = Vocabulary.from_file(tmp_path / "vocab.txt", num_oov_buckets=1, **options)

    assert vocab.sync.find(["é", " b ", "c\rd\u2028", "b"]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "line", "message"),
    [
        (b"a\nb\nc\nb\n", 4, "line 4 repeats 'b' from line 2"),
        (b"a\r\n\r\nb", 2, "line 2 is blank"),
        (b"a\nb\n\xe9\n", 3, "line 3 .* encoding="),
        ("a".encode("utf-16"), 1, "encoding="),
        (b"", None, "no tokens"),
        (b"the\t90\ncat\t7\n", None, "ends in a number"),
        (b'{"a": 0, "b": 2}', None, "'b' has the id 2"),
        (b'["a", "a"]', None, "'a' has the id 1"),
        (b'{"a": "0"}', None, "does not map tokens to ids"),
        (b'{"model": {}}', None, "does not map tokens to ids"),
    ],
)
def test_a_bad_file_names_its_lines(tmp_path, data, line, message):
    (tmp_path / "vocab.txt").write_bytes(data)

    with pytest.raises(DataError, match=message) as caught:
        Vocabulary.from_file(tmp_path / "vocab.txt")

    assert (caught.value.path, caught.value.line) == (str(tmp_path / "vocab.txt"), line)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("[PAD]\na b\n\n\n", ["[PAD]", "a b"]),
        ("a\rb\r", ["a", "b"]),
        ("class 0\nclass 1\n", ["class 0", "class 1"]),
        ("\n[UNK]\nthe", ["", "[UNK]", "the"]),
        ("<unk>\t0\n▁a\t-3.25\n,\t-4\n", ["<unk>", "▁a", ","]),
        ("a\t0\nb\t1\n", ["a", "b"]),
        ('{"b": 1, "\\n": 0}', ["\n", "b"]),
        ('[\n"a",\n"b"\n]', ["a", "b"]),
        ('{"model": {"vocab": [["a", 0.0], ["b", -1.5]]}}', ["a", "b"]),
        (
            '{"added_tokens": [{"id": 0, "content": "a"}, {"id": 2, "content": "<s>"}],\n'
            '"model": {"vocab": {"b": 1, "a": 0}}}',
            ["a", "b", "<s>"],
        ),
    ],
)
def test_files_as_their_tools_write_them(tmp_path, monkeypatch, text, tokens):
    (tmp_path / "vocab").write_bytes(text.encode())
    monkeypatch.setenv("HOME", str(tmp_path))

    vocab = Vocabulary.from_file("~/vocab")

    assert vocab.sync.tokens(range(vocab.sync.size())).tolist() == tokens


def test_tokens_that_seem_to_have_counts_get_a_warning(tmp_path):
    (tmp_path / "dict.txt").write_text("the 90\ncat 7\n")

    with pytest.warns(UserWarning, match="ends in a number") as caught:
        assert Vocabulary.from_file(tmp_path / "dict.txt").sync.find("cat 7") == 1

    assert caught[0].filename == __file__


def test_broken_json_is_not_taken_for_tokens(tmp_path):
    (tmp_path / "vocab.json").write_text('{\n"a": 0,\n"b"')

    with pytest.raises(DataError, match="not JSON"):
        Vocabulary.from_file(tmp_path / "vocab.json")


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, "abrcd"),
        ({"min_count": 2}, "abr"),
        ({"min_count": 9}, ""),
        ({"max_size": 2}, "ab"),
        ({"reserved": ["_", "r"]}, "_rabcd"),
        ({"reserved": ["_", "r"], "max_size": 3}, "_ra"),
    ],
)
def test_counts_give_the_commonest_first_in_whatever_order_they_come(options, tokens):
    for text in ("abracadabra", "drrcbbaaaaa"):
        vocab = Vocabulary.from_counts(Counter(text), **options)

        assert "".join(vocab.sync.tokens(range(vocab.sync.size()))) == tokens


def test_counts_with_an_id_for_the_unknown():
    counts = {7: np.int64(1), 9: 2.5}

    assert Vocabulary.from_counts(counts, default_value=0).sync.find([7, 8]).tolist() == [1, 0]
    assert Vocabulary.from_counts(counts, max_size=1, num_oov_buckets=1).sync.find(7) == 1


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        (["a", "b"], {}, "Counter"),
        ({"a": "1"}, {}, "count of 'a'"),
        ({"a": np.nan}, {}, "count of 'a'"),
        ({"a": 1, 2: 1}, {}, "all str"),
        ({"a": 1}, {"min_count": None}, "min_count"),
        ({"a": 1}, {"reserved": "<pad>"}, "list of tokens"),
        ({"a": 1}, {"reserved": ["x", "x"]}, "again"),
        ({"a": 1}, {"reserved": ["x", "y"], "max_size": 1}, "no room"),
        ({"a": 1}, {"max_size": -1}, "no room"),
    ],
)
def test_bad_counts_are_refused(counts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Vocabulary.from_counts(counts, **options)


@pytest.mark.parametrize("scale", [1, 10_000])
@pytest.mark.parametrize("token", [str, int])
@pytest.mark.parametrize(
    "form",
    [list, tuple, lambda rows: list(map(np.array, rows)), lambda rows: np.array(rows, object)],
)
async def test_a_ragged_batch_is_one_message(form, token, scale):
    rows = [list(map(token, row)) * scale for row in ([], [5, 7, 5], [9], [7, 9])]
    expected = [row * scale for row in ([], [0, 1, 0], [2], [1, 2])]
    vocab = Vocabulary([token(5)])

    added, found = await vocab.add(form(rows)), await vocab.find(form(rows))

    assert [ids.tolist() for ids in added] == [ids.tolist() for ids in found] == expected
    assert {ids.dtype.name for ids in [*added, *found]} == {"int64"}
    assert [tokens.tolist() for tokens in await vocab.tokens(found)] == rows
    assert vocab.stats().messages == 3


@pytest.mark.parametrize("bad", [["c", None], "cd", None])
async def test_a_bad_sequence_adds_none_of_its_batch(bad):
    vocab = Vocabulary()

    with pytest.raises((TypeError, ValueError), match="tokens must be"):
        await vocab.add([["a"], ["b", "a", "b"], bad])

    assert await vocab.size() == 0


def test_a_dict_of_ids_is_refused_if_its_order_would_give_others():
    assert Vocabulary({"a": 0, "b": 1}).sync.find(["a", "b"]).tolist() == [0, 1]
    with pytest.raises(TypeError, match=r"sorted\(tokens, key=tokens.get\)"):
        Vocabulary({"b": 1, "a": 0})
