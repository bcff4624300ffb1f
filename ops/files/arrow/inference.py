"""Finds the one Arrow type for a column whose values were built as several.

The result does not depend on how the types are grouped. That the values fit it is for
`fitting.py` to check.
"""

from collections.abc import Iterable
from typing import Any

from ops.files.arrow.types import arrow, is_list

ANY_ZONE = "any zone"
"""The zone of times that take on that of their neighbours. Without any, they have none."""
PAIR = ["first of a pair", "second of a pair"]
"""The fields of the struct that stands for a tuple of two, until it is known to be in a map."""

_UNITS = ["s", "ms", "us", "ns"]


class Refusal(Exception):
    """A value cannot be stored unchanged. The message says why, and `path` says where."""

    path: tuple[str, ...] = ()


def within(name: str, error: Refusal) -> Refusal:
    """The error, as one in the column or field of this name."""
    error.path = (name, *error.path)
    return error


def is_pair(kind: Any) -> bool:
    """Whether it is the struct that stands for a tuple of two."""
    return bool(arrow().types.is_struct(kind) and [field.name for field in kind] == PAIR)


def entry_type(kind: Any) -> Any:
    """The pair that stands for an entry of this map."""
    return arrow().struct([kind.key_field.with_name(PAIR[0]), kind.item_field.with_name(PAIR[1])])


def spelled(kind: Any) -> str:
    """A type for a message."""
    if is_pair(kind):
        return "a pair"
    if arrow().types.is_timestamp(kind):
        return f"timestamp[{kind.unit}] with{'out' * (kind.tz in (None, ANY_ZONE))} a zone"
    return f"{kind!s:.100}"


def common_type(kinds: Iterable[Any]) -> Any:
    """The narrowest type for values of all these types, without unions."""
    common = last = arrow().null()
    for kind in kinds:
        if kind != last:
            common, last = _widened(common, kind), kind
    return common


def _widened(known: Any, new: Any) -> Any:
    """The common type of two, of which only `new` may have unions in it."""
    pa = arrow()
    types = pa.types
    if types.is_union(new):
        return common_type([known, *[member.type for member in new]])
    if types.is_null(new):
        return known
    unknown = types.is_null(known)
    if is_pair(known) != is_pair(new) and not unknown:
        known, new = _pair_as_list(known), _pair_as_list(new)
    if is_list(new) and (unknown or is_list(known)):
        return pa.list_(_widened(known if unknown else known.field(0).type, new.field(0).type))
    if types.is_struct(new) and (unknown or types.is_struct(known)):
        fields = {} if unknown else {field.name: field.type for field in known}
        for field in new:
            try:
                fields[field.name] = _widened(fields.get(field.name, pa.null()), field.type)
            except Refusal as error:
                raise (error if is_pair(new) else within(field.name, error)) from None
        return pa.struct(fields)
    if unknown or known == new:
        return new
    if (common := _common_number(known, new) or _common_time(known, new)) is None:
        raise Refusal(f"it mixes {spelled(known)} and {spelled(new)}")
    return common


def _pair_as_list(kind: Any) -> Any:
    return arrow().list_(common_type(half.type for half in kind)) if is_pair(kind) else kind


def _common_number(one: Any, other: Any) -> Any:
    pa = arrow()
    integers = list(filter(pa.types.is_integer, (one, other)))
    floats = list(filter(pa.types.is_floating, (one, other)))
    decimals = list(filter(pa.types.is_decimal, (one, other)))
    if len(floats) == 2:
        return max(floats, key=lambda kind: kind.bit_width)
    if floats and integers:
        return pa.float64()
    if len(integers) == 2:
        unsigned = list(filter(pa.types.is_unsigned_integer, integers))
        if len(unsigned) == 2 or pa.uint64() in unsigned:
            return max(unsigned, key=lambda kind: kind.bit_width)
        bits = max(kind.bit_width * (2 if kind in unsigned else 1) for kind in integers)
        return pa.type_for_alias(f"int{bits}")
    if decimals and len(decimals + integers) == 2:
        scale = max(kind.scale for kind in decimals)
        whole = max([20] * len(integers) + [kind.precision - kind.scale for kind in decimals])
        if (digits := whole + scale) > 76:
            raise Refusal(f"its decimals need {digits} digits, and Parquet has 76")
        return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    return None


def _common_time(one: Any, other: Any) -> Any:
    pa = arrow()
    if one.id != other.id or not (pa.types.is_timestamp(one) or pa.types.is_duration(one)):
        return None
    unit = max(one.unit, other.unit, key=_UNITS.index)
    if pa.types.is_duration(one):
        return pa.duration(unit)
    zones = {one.tz, other.tz} - {ANY_ZONE} or {ANY_ZONE}
    if len(zones) == 1:
        return pa.timestamp(unit, zones.pop())
    return None if None in zones else pa.timestamp(unit, "UTC")


def settled(kind: Any, earlier: Any = None, *, nanoseconds: bool = True) -> Any:
    """The type to store for a `common_type`, given the one that an `earlier` file has.

    Without `nanoseconds`, times are in microseconds, which reach from the year 1 to 9999.
    """
    pa = arrow()
    types = pa.types

    def child(kind: Any, index: int) -> Any:
        known = earlier is not None and index < earlier.num_fields
        return settled(kind, earlier.field(index).type if known else None, nanoseconds=nanoseconds)

    if is_pair(kind):
        return settled(_pair_as_list(kind), earlier, nanoseconds=nanoseconds)
    if types.is_struct(kind):  # Widening only ever adds fields at the end.
        return pa.struct([(field.name, child(field.type, i)) for i, field in enumerate(kind)])
    if is_list(kind):
        item = kind.field(0).type
        if is_pair(item) and not _is_point(item):
            entry = pa.struct({"key": item[0].type, "value": item[1].type})
            return pa.map_(*[field.type for field in child(entry, 0)])
        return pa.list_(child(item, 0))
    if types.is_decimal(kind):  # With room for the larger values that may follow.
        return (
            pa.decimal128(38, kind.scale) if kind.precision <= 38 else pa.decimal256(76, kind.scale)
        )
    if types.is_timestamp(kind):
        zone = (
            None if kind.tz == ANY_ZONE else kind.tz and (getattr(earlier, "tz", None) or kind.tz)
        )
        return pa.timestamp("us" if kind.unit == "ns" and not nanoseconds else kind.unit, zone)
    return kind


def _is_point(pair: Any) -> bool:
    """Whether it has two numbers of one type, which are more likely a span or a point."""
    types, (first, second) = arrow().types, pair
    return first.type == second.type and bool(
        types.is_integer(first.type) or types.is_floating(first.type)
    )
