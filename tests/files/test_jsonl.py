import json
import math
import random
import struct
import sys
from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ops.files import blocks, jsonl
from pipeline import DataError, Dataset
from tests.files.reading import SAMPLES, needs_samples, outcomes, places


async def test_any_value_with_any_space_around_it(write, any_blocks):
    path = write('\ufeff{"a": "x\u2028y"}\r\n\r\n  \n null \n\ufeff[1]\n"é"')
    assert await Dataset.from_jsonl(path).collect() == [{"a": "x\u2028y"}, None, [1], "é"]


async def test_bad_lines_fail_alone(write):
    lines = [b"1", b'{"a":', b"", b"2 3", b"[" * 100_000, b'"\xff"', b"9" * 5000, b"4"]
    found = await outcomes(Dataset.from_jsonl(write(b"\n".join(lines))))
    assert places(found) == [1, *[("line", line) for line in (2, 4, 5, 6, 7)], 4]
    assert "not JSON at column 3" in str(found[2])


@needs_samples
async def test_files_that_others_wrote():
    for name, count in ("basic_nulls.json", 12), ("mixed_arrays.json.gz", 4):
        lines = (SAMPLES / "jsonl" / name.removesuffix(".gz")).read_text().splitlines()
        rows = await Dataset.from_jsonl(SAMPLES / "jsonl" / name).collect()
        assert (len(rows), rows) == (count, [json.loads(line) for line in lines if line.strip()])


async def test_missing_values_can_be_written_as_strict_json(tmp_path):
    row = {"NaN": [float("nan"), np.float32("nan"), pd.NaT, pd.NA], "text": 'NaN "Infinity\\'}
    await Dataset.from_tensors(row).to_jsonl(tmp_path / "x", nan="null")
    assert await Dataset.from_jsonl(tmp_path / "x").collect() == [row | {"NaN": [None] * 4}]
    await Dataset.from_tensors(row["NaN"]).to_jsonl(tmp_path / "x")
    assert (tmp_path / "x").read_text() == "[NaN,NaN,null,null]\n"

    with pytest.raises(ValueError, match="infinity"):
        await Dataset.from_tensors([float("-inf")]).to_jsonl(tmp_path / "x", nan="null")
    with pytest.raises(ValueError, match="nan must be"):
        await Dataset.range(1).to_jsonl(tmp_path / "x", nan=None)


ODD_VALUES = [
    *b"NaN Infinity -Infinity -NaN nan 1e400 -1e400 1e-400 -1e-400 0e99999999999999999999".split(),
    *b"-0 -0.0 -0e0 01 -01 1. .5 +1 1e 1e+ 1E+2 0x1 1_0 - true True null nul truefalse".split(),
    *rb'"\ud800" "\udc00" "\ud800\u0041" "\udc00\ud800" "\ud83d\uDE00" "\ud800\ud800"'.split(),
    *rb'"\u0000" "\uffff" "\u12" "\u+123" "\x41" "\/\b\f" "\" {"a":1,"b":2,"\u0061":3}'.split(),
    *b'"\xed\xa0\x80" "\xc0\x80" "\xf4\x90\x80\x80" "\xe2\x82" {"\xff":1} "\x7f" "\x1f"'.split(),
    *b'[1,] [,1] {"a":1,} {1:2} {"a"} {}{} [ ] {"a":"\xff","a":1} /**/1'.split(),
    *[b"", b'"\t"', b"1 2", "\u0661".encode(), b"9" * 4300, b"9" * 4301, b"1." + b"3" * 5000],
    *[b"1%be-%d" % (b"0" * zeros, zeros) for zeros in (30, 900, 3000)],
    *[b"0.%b1e%d" % (b"0" * zeros, zeros) for zeros in (30, 900, 3000)],
    *[b"[" * depth + b"]" * depth for depth in (200, 200_000)],
]
ODD_SPACES = ["\t", " ", "\r", "\r\r", "\n", "\f", "\v", "\x1c", "\xa0", "\u2028", "\ufeff"]


def random_number(draw):
    """Often one that is hard to convert: near a limit of 64 bits, or halfway between two floats."""
    sign, (number,) = draw.choice(["", "-"]), struct.unpack("<d", draw.randbytes(8))
    digits = draw.randrange(10 ** draw.choice([2, 15, 19, 20, 21, 40]))
    with localcontext(prec=1200):
        below = abs(draw.choice([number, draw.random(), 1e-320])) if math.isfinite(number) else 1.0
        halfway = (Decimal(below) + Decimal(math.nextafter(below, 0))) / 2
    mantissa, exponent = f"{halfway:e}".split("e")
    return sign + draw.choice(
        [
            f"{digits}",
            f"{draw.randint(1, 9) * 2 ** draw.choice([53, 63, 64]) + draw.randint(-2, 2)}",
            f"{digits}e{draw.randint(-345, 300)}",
            f"{digits}.{'0' * draw.randrange(25)}{digits}",
            f"{mantissa[: draw.choice([17, 20, 21, 30, 1200])]}{draw.choice(['', '1'])}e{exponent}",
            repr(below),
        ]
    )


def random_value(draw, oddness, depth=0):
    if draw.random() < oddness:
        return draw.choice(ODD_VALUES)
    match draw.randrange(4 if depth < 2 else 2):
        case 0:
            return random_number(draw).encode()
        case 1:
            text = "".join(draw.choices('ab "\\\n\0é\u2028語😀', k=draw.randrange(20)))
            return json.dumps(text, ensure_ascii=draw.random() < 0.5).encode()
        case 2:
            items = [random_value(draw, oddness, depth + 1) for _ in range(draw.randrange(4))]
            return b"[%b]" % b", ".join(items)
    keys = draw.choices([b"a", b"b", b"", "é".encode(), b"long" * 9], k=draw.randrange(4))
    items = [b'"%b":%b' % (key, random_value(draw, oddness, depth + 1)) for key in keys]
    return b"{%b}" % b",".join(items)


def random_content(draw):
    oddness, end = draw.choice([0, 0.02, 0.1]), draw.choice([b"\n", b"\n", b"\r\n"])
    lines = []
    for _ in range(40):
        line = bytearray(random_value(draw, oddness))
        if draw.random() < oddness:
            at = draw.choice([0, len(line), draw.randint(0, len(line))])
            line[at : at + draw.randrange(2)] = draw.choice(ODD_SPACES).encode()
        lines.append(line)
    return draw.choice([b"", "\ufeff".encode()]) + end.join(lines) + draw.choice([b"", end])


@pytest.fixture
def both_ways(write, monkeypatch):
    """Checks that content reads alike with msgspec and without. Gives how many lines it took."""
    pytest.importorskip("msgspec", minversion="0.19")
    decode = jsonl._fast_loads

    async def compare(content, **options):
        taken, found = [], []
        dataset = Dataset.from_jsonl(write(content), **options)

        def counted(line):
            taken.append(decode(line))
            return taken[-1]

        for loads in counted, None:
            monkeypatch.setattr(jsonl, "_fast_loads", loads)
            # `repr` tells 1 from 1.0 and 0.0 from -0.0, and shows NaNs and the order of keys.
            each = await outcomes(dataset)
            found.append([(x.line, str(x)) if type(x) is DataError else repr(x) for x in each])
        assert found[0] == found[1]
        return len(taken)

    return compare


async def test_msgspec_changes_no_value_and_no_error(both_ways, monkeypatch):
    draw, taken = random.Random(0), 0
    for _ in range(100):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", draw.choice([700, 2**19]))
        limit = draw.choice([60, 2**20, 2**20, 2**20])
        taken += await both_ways(random_content(draw), max_record_bytes=limit)
    assert taken > 1500


async def test_msgspec_leaves_each_odd_line_as_it_is(both_ways):
    spaced = [f"{space}1{other}".encode() for space in ["", *ODD_SPACES] for other in ("", space)]
    for line in [*ODD_VALUES, *spaced, b"1\0", b"\xff\0", b'{"a":\n1}', b"1,2\n[3\n4]"]:
        assert await both_ways(b"0\n1\n%b\n2\n3\n" % line) > 0


async def test_msgspec_does_not_get_the_floats_that_it_would_misread(both_ways, monkeypatch):
    monkeypatch.setattr(jsonl.JsonLines, "pieces", (2**16, 2**16))
    for number in b"0.%b1e100001" % (b"0" * 9700), b"%be-100001" % (b"7" * 9700):
        await both_ways(b"1\n%b\n2\n" % number)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ('1\n"Ã©"\n2\n', "latin-1"),
        ("1\n2\n3\n4\n", "utf-16"),
        ("1234567\r" * 9000 + "[1,\r2]\n" * 9, "utf-8"),
    ],
    ids=["latin-1", "utf-16", "lone-cr"],
)
async def test_msgspec_reads_only_utf_8_whose_lines_end_in_lf(both_ways, content, encoding):
    assert await both_ways(content.encode(encoding), encoding=encoding) == 0


@pytest.mark.parametrize("module", [None, SimpleNamespace(__version__="0.18.6")])
def test_msgspec_is_not_used_if_it_is_absent_or_old(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec", module)
    assert jsonl._msgspec_loads() is None
