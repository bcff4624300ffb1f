"""Seeded Arrow data of every type, nested and with nulls."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa

LEAVES = {
    pa.bool_(): [True, False],
    pa.int8(): [-128, 0, 127],
    pa.int64(): [-(2**63), 1, 2**62 + 1],
    pa.uint64(): [0, 2**64 - 1],
    pa.float16(): [np.float16(0.5), np.float16(-2)],
    pa.float32(): [0.25, float("inf")],
    pa.float64(): [0.1, -1e300],
    pa.string(): ["", "é\0", "007"],
    pa.large_string(): ["a", "b"],
    pa.string_view(): ["short", "longer than twelve bytes"],
    pa.binary(): [b"", b"\xff\0"],
    pa.binary(2): [b"ab", b"\0\0"],
    pa.dictionary(pa.int32(), pa.string()): ["cat", "dog"],
    pa.decimal128(12, 3): [Decimal("1.500"), Decimal("-123456789.001")],
    pa.date32(): [date(1, 1, 1), date(2024, 3, 5), date(9999, 12, 31)],
    pa.time64("ns"): [time(0), time(23, 59, 59, 1)],
    pa.timestamp("ms"): [datetime(1, 1, 1), datetime(2024, 3, 5, 6)],
    pa.timestamp("ns"): [-1, 1000, 10**18 + 1],
    pa.timestamp("us", "Europe/Paris"): [datetime(2024, m, 1, tzinfo=UTC) for m in (1, 7)],
    pa.timestamp("ns", "UTC"): [1, 2000],
    pa.duration("s"): [timedelta(days=-1), timedelta(0)],
    pa.duration("ns"): [-1, 5000],
    pa.null(): [None],
}
UUIDS = pa.array([UUID(int=1).bytes, None], pa.binary(16)).cast(pa.uuid())


def random_type(draw, depth=2):
    if not depth or draw.random() < 0.4:
        return draw.choice(list(LEAVES))
    one, other = random_type(draw, depth - 1), random_type(draw, depth - 1)
    lists = [pa.list_(one), pa.large_list(one), pa.list_(one, 2)]
    return draw.choice([*lists, pa.map_(pa.string(), one), pa.struct({"a": one, "b": other})])


def random_value(draw, kind, nulls):
    if draw.random() < nulls:
        return None
    if kind in LEAVES:
        return draw.choice(LEAVES[kind])
    if pa.types.is_struct(kind):
        return {field.name: random_value(draw, field.type, nulls) for field in kind}
    if pa.types.is_map(kind):
        return [
            (key, random_value(draw, kind.item_type, nulls)) for key in "xy"[draw.randrange(3) :]
        ]
    length = getattr(kind, "list_size", draw.randrange(3))
    return [random_value(draw, kind.value_type, nulls) for _ in range(length)]


def random_table(draw, rows=12, columns=3):
    arrays = {}
    for number in range(columns):
        kind, nulls = random_type(draw), draw.choice([0, 0.2, 0.7])
        arrays[f"c{number}"] = pa.array(
            [random_value(draw, kind, nulls) for _ in range(rows)], kind
        )
    return pa.table(arrays)


def comparable(value):
    """A value of pyarrow's, pandas', numpy's or Python's in one form, with NaN as null."""
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(comparable, value))
    if value is None or value != value:
        return None
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    if isinstance(value, date | timedelta):
        kind = np.datetime64 if isinstance(value, date) else np.timedelta64
        value = value.asm8 if hasattr(value, "asm8") else kind(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        scale = {
            "D": 86400 * 10**9,
            "h": 3600 * 10**9,
            "s": 10**9,
            "ms": 10**6,
            "us": 1000,
            "ns": 1,
        }
        return value.dtype.kind, int(value.view("i8")) * scale[np.datetime_data(value.dtype)[0]]
    return value.item() if isinstance(value, np.generic) else value
