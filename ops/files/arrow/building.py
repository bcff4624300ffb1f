"""Makes an Arrow array of Python's values, and changes none of them.

`pa.array` coerces a stray value to its neighbours' type, so it is only given values of one kind.
Values of several kinds become a union. Whether they can share a column is decided later, by
`inference.py` and `fitting.py`, in the same way as for values that were built apart. So
the outcome does not depend on which values were built together.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence, ValuesView
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from typing import Any
from uuid import UUID

import numpy as np

from ops.elements.foreign import as_numpy
from ops.files.arrow import times
from ops.files.arrow.inference import PAIR, Refusal, entry_type, within
from ops.files.arrow.types import arrow, is_extension, is_list
from ops.files.records import fields_of, is_missing_in_pandas

_NONE = type(None)
_ZONE = attrgetter("tzinfo")
_SIMPLE = {bool: "bool_", float: "float64", str: "string", bytes: "binary", date: "date32"}
_MAX_KINDS = 127
"""The most members that a union can have."""


def build(values: list[Any], hint: Any = None) -> Any:
    """The values as an array. `hint` is the type that a schema asks for, if there is one.

    It settles only what the values leave open, such as whether a dict is a struct or a map.
    """
    pa = arrow()
    while hint is not None and (is_extension(hint) or pa.types.is_dictionary(hint)):
        hint = hint.storage_type if is_extension(hint) else hint.value_type
    classes = set(map(type, values))
    classes.discard(_NONE)
    try:
        if len(classes) == 1:
            return _of_class(classes.pop(), values, hint)
        if not classes:
            return pa.nulls(len(values))
        if classes == {int, float}:  # As in JSON. pyarrow refuses an int that it would round.
            with contextlib.suppress(pa.ArrowInvalid, OverflowError):
                return pa.array(values, pa.float64())
        return _union(values, type, lambda cls, group: _of_class(cls, group, hint))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise Refusal(str(error)) from None


def _union(
    values: list[Any], key: Callable[[Any], Hashable], make: Callable[[Any, list[Any]], Any]
) -> Any:
    """Group the values by `key`, and `make` an array of each group. `None` joins the first."""
    pa = arrow()
    first = key(next(value for value in values if value is not None))
    keys = [first if value is None else key(value) for value in values]
    numbers = {each: number for number, each in enumerate(dict.fromkeys(keys))}
    if len(numbers) == 1:
        return make(first, values)
    if len(numbers) > _MAX_KINDS:
        raise Refusal(f"it has values of {len(numbers)} types")
    codes = np.fromiter(map(numbers.__getitem__, keys), np.int8, len(keys))
    members, offsets = [], np.empty(len(values), np.int32)
    for each, number in numbers.items():
        rows = np.flatnonzero(codes == number)
        offsets[rows] = np.arange(len(rows))
        members.append(make(each, list(map(values.__getitem__, rows.tolist()))))
    return pa.UnionArray.from_dense(pa.array(codes), pa.array(offsets), members)


def _of_class(cls: type, values: list[Any], hint: Any) -> Any:
    """An array of values that are all of this class, or `None`."""
    pa = arrow()
    if hint is not None and issubclass(cls, float) and pa.types.is_decimal(hint):
        return build([None if x is None else Decimal(repr(float(x))) for x in values])
    if hint is not None and cls is Decimal and pa.types.is_floating(hint):
        return build([None if x is None else _as_float(x) for x in values])
    if cls in _SIMPLE:
        return _one_array(values, getattr(pa, _SIMPLE[cls])())
    if cls is int:
        return _integers(values, hint)
    if cls is dict:
        return _dicts(values, hint)
    if cls is list:
        return _lists(values, hint)
    if cls is np.ndarray:
        return _union(values, _array_kind, lambda _, group: _arrays(group, hint))
    if issubclass(cls, np.datetime64 | np.timedelta64):
        return _union(values, _dtype, lambda dtype, group: _times(dtype, group, hint))
    if issubclass(cls, np.number | np.bool_):
        return pa.array(values, pa.from_numpy_dtype(cls))
    if is_missing_in_pandas(cls):
        return pa.nulls(len(values))
    if cls is datetime and not any(map(_ZONE, filter(None, values))):
        return pa.array(values, pa.timestamp("us"))
    if issubclass(cls, datetime):
        return _union(values, times.moment_kind(cls), times.moments)
    if issubclass(cls, timedelta):
        return _union(values, times.has_nanoseconds, times.durations)
    if issubclass(cls, time):
        if any(value is not None and value.tzinfo is not None for value in values):
            raise Refusal("Parquet has no time of day with a zone")
        return pa.array(values, pa.time64("us"))
    if issubclass(cls, Decimal):
        if not all(value is None or value.is_finite() for value in values):
            raise Refusal("Parquet has no decimal that is NaN or infinite")
        return pa.array(values)
    if issubclass(cls, tuple):
        return _tuples(values, hint)
    if issubclass(cls, UUID):
        data = pa.array([value and value.bytes for value in values], pa.binary(16))
        return pa.ExtensionArray.from_storage(pa.uuid(), data)
    convert = _conversion(cls)
    return build([None if value is None else convert(value) for value in values], hint)


def _conversion(cls: type) -> Callable[[Any], Any]:
    """What makes an equal value of a plainer class."""
    pa = arrow()
    conversions: dict[Any, Callable[[Any], Any]] = {
        str: str.__str__,
        int: int.__int__,
        float: float.__float__,
        bytes | bytearray | memoryview: bytes,
        date: lambda day: date(day.year, day.month, day.day),
        Mapping: dict,
        Sequence | ValuesView: list,
        np.ma.MaskedArray: _unmasked,
        pa.Scalar: lambda scalar: scalar.as_py(),
        pa.Array | pa.ChunkedArray: lambda array: array.to_pylist(),
    }
    for base, convert in conversions.items():
        if issubclass(cls, base):
            return convert
    if dataclasses.is_dataclass(cls):
        return fields_of
    if hasattr(cls, "__array__") and not issubclass(cls, np.generic):
        return as_numpy
    if issubclass(cls, set | frozenset):
        raise Refusal("Parquet has no sets, and a list needs an order, as from sorted()")
    raise Refusal(f"Parquet has no type for a {cls.__name__}")


def _as_float(number: Decimal) -> float:
    if number.is_finite() and Decimal(repr(float(number))) != number:
        raise Refusal(f"a float would round {number!s:.60}")
    return float(number)


def _unmasked(array: Any) -> Any:
    if array.ndim:
        return list(array)
    return None if array.mask else array.data[()]


def _one_array(values: list[Any], kind: Any) -> Any:
    pa = arrow()
    if isinstance(array := pa.array(values, kind), pa.ChunkedArray):
        raise Refusal("a few of its values take more than 2 GiB together")
    return array


def _integers(values: list[Any], hint: Any) -> Any:
    pa = arrow()

    def make(kind: str, group: list[Any]) -> Any:
        if kind:
            return pa.array(group, kind)
        if hint is None or not pa.types.is_decimal(hint):
            raise Refusal("an integer needs more than 64 bits")
        return pa.array([None if value is None else Decimal(value) for value in group])

    try:
        return pa.array(values, pa.int64())
    except (OverflowError, pa.ArrowInvalid):
        return _union(values, _integer_type, make)


def _integer_type(value: int) -> str:
    return "int64" if -(2**63) <= value < 2**63 else "uint64" if 0 <= value < 2**64 else ""


def _dtype(value: Any) -> Any:
    return value.dtype


def _array_kind(array: Any) -> Hashable:
    return array.dtype.kind if array.dtype.kind in "US" else array.dtype, array.ndim


def _times(dtype: Any, values: list[Any], hint: Any) -> Any:
    return times.from_numpy(np.array(values, dtype), hint)


def _without_nulls(values: list[Any], filler: Any) -> tuple[list[Any], Any]:
    """The values with `filler` for each `None`, and the mask of those if there are any."""
    if _NONE not in map(type, values):
        return values, None
    mask = arrow().array([value is None for value in values], "bool")
    return [filler if value is None else value for value in values], mask


def _list_array(lists: list[Any], items: Any, mask: Any) -> Any:
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, lists), np.int64, len(lists)), out=offsets[1:])
    pa = arrow()
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=mask)


def _item_hint(hint: Any) -> Any:
    if hint is None or not is_list(hint):
        return None
    return entry_type(hint) if arrow().types.is_map(hint) else hint.field(0).type


def _as_entry(item: Any) -> Any:
    """An entry of a map as a tuple. JSON has it as a list, and Polars as a dict."""
    if type(item) is dict and item.keys() == {"key", "value"}:
        return item["key"], item["value"]
    return tuple(item) if isinstance(item, list | tuple) else item


def _lists(values: list[Any], hint: Any) -> Any:
    lists, mask = _without_nulls(values, ())
    items = list(chain.from_iterable(lists))
    if hint is not None and arrow().types.is_map(hint):
        items = list(map(_as_entry, items))
    return _list_array(lists, build(items, _item_hint(hint)), mask)


def _arrays(values: list[Any], hint: Any) -> Any:
    """Arrays of one dtype and one number of axes, as lists that keep the dtype."""
    first = next(value for value in values if value is not None)
    if not first.ndim:
        return build([None if value is None else value[()] for value in values], hint)
    arrays, mask = _without_nulls(values, first[:0])
    if len({array.shape[1:] for array in arrays}) > 1:
        return _lists(values, hint)
    return _list_array(arrays, _from_numpy(np.concatenate(arrays), _item_hint(hint)), mask)


def _from_numpy(array: Any, hint: Any) -> Any:
    pa = arrow()
    if array.ndim > 1:
        rows, width, *rest = array.shape
        items = _from_numpy(array.reshape(rows * width, *rest), _item_hint(hint))
        return pa.ListArray.from_arrays(pa.array(np.arange(rows + 1) * width, pa.int32()), items)
    if array.dtype.kind in "OUST":  # pyarrow would end a text at its first NUL.
        return build(array.tolist(), hint)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return times.from_numpy(array, hint) if array.dtype.kind in "Mm" else pa.array(array)


def _dicts(values: list[Any], hint: Any) -> Any:
    pa = arrow()
    if hint is not None and pa.types.is_map(hint):
        return _lists([None if value is None else list(value.items()) for value in values], hint)
    dicts, mask = _without_nulls(values, {})
    names = list(dict.fromkeys(chain.from_iterable(dicts)))
    if not names:
        return pa.array(values, pa.struct([]))
    if odd := [name for name in names if not isinstance(name, str)]:
        raise Refusal(f"a dict has the key {odd[0]!r:.60}, which only a map type can hold")
    hints = hint if hint is not None and pa.types.is_struct(hint) else ()
    fields = build_fields(dicts, names, {field.name: field.type for field in hints})
    return pa.StructArray.from_arrays(fields, names, mask=mask)


def build_fields(dicts: list[Any], names: list[str], hints: Mapping[str, Any]) -> list[Any]:
    """An array for each of these keys of the dicts. One that a dict lacks is null."""
    arrays = []
    for name in names:
        try:
            arrays.append(build([each.get(name) for each in dicts], hints.get(name)))
        except Refusal as error:
            raise within(name, error) from None
    return arrays


def _tuples(values: list[Any], hint: Any) -> Any:
    """Tuples are lists, unless a schema says structs. Pairs may yet turn out to be a map's."""
    pa = arrow()
    if hint is not None and pa.types.is_struct(hint):
        names = [field.name for field in hint]
        if any(value is not None and len(value) != len(names) for value in values):
            raise Refusal(f"a tuple does not have the {len(names)} items of {hint}")
        dicts = [
            value and dict(zip(getattr(value, "_fields", names), value, strict=True))
            for value in values
        ]
        return _dicts(dicts, hint)

    def make(is_pair: bool, group: list[Any]) -> Any:
        if not is_pair:
            return _lists(group, hint)
        pairs, mask = _without_nulls(group, (None, None))
        halves = [build(list(half)) for half in zip(*pairs, strict=True)]
        return pa.StructArray.from_arrays(halves, PAIR, mask=mask)

    return _union(values, _is_pair, make) if hint is None else _lists(values, hint)


def _is_pair(value: tuple[Any, ...]) -> bool:
    return type(value) is tuple and len(value) == 2 and value[0] is not None
