"""Casts an array from `building.py` to the type of its column, if that changes no value.

Arrow's own casts, even the safe ones, drop fields, parse text, round floats, make bools of
numbers and take a time without a zone for UTC.
"""

from typing import Any

import numpy as np

from ops.files.arrow.inference import ANY_ZONE, Refusal, entry_type, is_pair, spelled, within
from ops.files.arrow.types import (
    arrow,
    fixed_size_lists,
    is_bytes,
    is_extension,
    is_list,
    is_text,
    list_items,
    null_mask,
    take,
)


def fit(array: Any, target: Any) -> Any:
    """`array` as the type `target`, or else a `Refusal`."""
    pa, kind = arrow(), array.type
    types = pa.types
    if kind == target:
        return array
    try:
        if is_extension(target):
            return pa.ExtensionArray.from_storage(target, _fit_storage(array, target))
        if types.is_dictionary(target):
            return _fit_dictionary(array, target)
        if types.is_null(kind):
            return pa.array([None] * len(array), target)
        if types.is_union(kind):
            return _fit_union(array, target)
        if is_pair(kind) and is_list(target):
            return _fit_lists(_pairs_as_lists(array), target)
        if types.is_struct(kind) and types.is_struct(target) and is_pair(kind) == is_pair(target):
            return _fit_structs(array, target)
        if is_list(kind) and is_list(target):
            return _fit_lists(array, target)
        if _is_number(kind) and _is_number(target):
            return _fit_numbers(array, target)
        if _have_one_meaning(kind, target):
            if types.is_timestamp(kind):
                array = array.view(pa.timestamp(kind.unit, target.tz))
            return (array.storage if is_extension(kind) else array).cast(target)
    except pa.ArrowException as error:
        raise Refusal(f"it is {spelled(target)}, which would change a value ({error})") from None
    raise Refusal(f"it is {spelled(target)}, but a row has {spelled(kind)}")


def fit_fields(arrays: dict[str, Any], fields: Any, length: int, absent: Any = None) -> list[Any]:
    """An array for each of the fields. `absent` is the mask of the structs that are null."""
    pa, fitted = arrow(), []
    for field in fields:
        try:
            array = fit(arrays.pop(field.name, None) or pa.nulls(length), field.type)
            if not field.nullable and array.null_count:
                array = _required(array, absent)
            fitted.append(array)
        except Refusal as error:
            raise within(field.name, error) from None
    if arrays:
        raise within(next(iter(arrays)), Refusal("the file has no such column"))
    return fitted


def _required(array: Any, absent: Any = None) -> Any:
    """The array of a field that allows no nulls, except under a struct that is null itself."""
    if array.null_count > (0 if absent is None else absent.true_count):
        raise Refusal("it is declared not null, but a row has no value")
    pa, kind = arrow(), array.type
    if kind.num_fields or is_extension(kind) or pa.types.is_dictionary(kind):
        return array
    # Parquet's writer refuses even those nulls, though it never looks at what stands in for them.
    return pa.Array.from_buffers(kind, len(array), [None, *array.buffers()[1:]], 0, array.offset)


def _fit_storage(array: Any, target: Any) -> Any:
    pa = arrow()
    if target.extension_name == "arrow.bool8" and pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    return fit(array, target.storage_type)


def _fit_dictionary(array: Any, target: Any) -> Any:
    pa, kind = arrow(), target.value_type
    plain = pa.string() if is_text(kind) else pa.binary() if is_bytes(kind) else kind
    encoded = fit(array, plain).dictionary_encode()
    indices, values = encoded.indices.cast(target.index_type), encoded.dictionary.cast(kind)
    return pa.DictionaryArray.from_arrays(indices, values, ordered=target.ordered)


def _fit_union(array: Any, target: Any) -> Any:
    pa = arrow()
    members = [fit(array.field(index), target) for index in range(array.type.num_fields)]
    starts = np.cumsum([0, *map(len, members)])
    # `type_codes` and `offsets` take no account of a slice.
    rows = slice(array.offset, array.offset + len(array))
    _, codes, offsets, *_ = array.buffers()
    codes, offsets = np.frombuffer(codes, np.int8), np.frombuffer(offsets, np.int32, rows.stop)
    order = starts[codes[rows]] + offsets[rows]
    return take(pa.concat_arrays(members), pa.array(order))


def _pairs_as_lists(pairs: Any) -> Any:
    pa, mask = arrow(), null_mask(pairs)
    valid = pairs.is_valid().to_numpy(zero_copy_only=False)
    rows = np.flatnonzero(valid).astype(np.int32)
    codes = pa.array(np.tile(np.array([0, 1], np.int8), len(rows)))
    items = pa.UnionArray.from_dense(codes, pa.array(rows.repeat(2)), _fields(pairs))
    offsets = np.concatenate([[0], 2 * np.cumsum(valid)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def _fields(structs: Any) -> list[Any]:
    """Not `flatten`, which cannot mask a union. The fields of a null were built as nulls."""
    return [structs.field(index) for index in range(structs.type.num_fields)]


def _fit_structs(array: Any, target: Any) -> Any:
    pa, mask = arrow(), null_mask(array)
    arrays = dict(zip([field.name for field in array.type], _fields(array), strict=True))
    fitted = fit_fields(arrays, target, len(array), mask)
    return pa.StructArray.from_arrays(fitted, fields=list(target), mask=mask)


def _fit_lists(array: Any, target: Any) -> Any:
    pa, mask, field = arrow(), null_mask(array), target.field(0)
    types = pa.types
    items, offsets = list_items(array)
    items = fit(items, entry_type(target) if types.is_map(target) else field.type)
    if not field.nullable and items.null_count:
        raise Refusal("its items are declared not null, but one is None")
    if types.is_map(target):
        offsets = offsets.astype(np.int32)
        return pa.MapArray.from_arrays(offsets, *items.flatten(), type=target, mask=mask)
    if types.is_list_view(target) or types.is_large_list_view(target):
        views = pa.ListViewArray if types.is_list_view(target) else pa.LargeListViewArray
        return views.from_arrays(offsets[:-1], np.diff(offsets), items, type=target, mask=mask)
    if types.is_fixed_size_list(target):
        if len(items) != target.list_size * (len(array) - array.null_count) or (
            np.diff(offsets).max(initial=0) > target.list_size
        ):
            raise Refusal(f"it is {spelled(target)}, but a row has a list of another length")
        return fixed_size_lists(items, offsets, target, mask)
    lists = pa.LargeListArray if types.is_large_list(target) else pa.ListArray
    return lists.from_arrays(offsets, items, type=target, mask=mask)


def _is_number(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def _fit_numbers(array: Any, target: Any) -> Any:
    pa = arrow()
    types = pa.types
    if types.is_decimal(target) and types.is_integer(array.type):
        array = array.cast(pa.decimal128(20))
    if not (types.is_floating(array.type) or types.is_floating(target)):
        return array.cast(target)  # Among integers and decimals, Arrow's checks are exact.
    if types.is_decimal(array.type) or types.is_decimal(target):
        raise Refusal(f"it is {target}, but a row has {array.type}")
    array = array.cast(pa.float64())
    fitted = array.cast(target)
    if types.is_floating(target) and target != array.type:
        before = array.to_numpy(zero_copy_only=False)
        after = fitted.to_numpy(zero_copy_only=False)
        if len(changed := before[(before != after) & ~np.isnan(before)]):
            cure = f"to round on purpose, use numpy.{after.dtype}"
            raise Refusal(f"it is {after.dtype}, which would round {changed[0]} ({cure})")
    return fitted


def _have_one_meaning(kind: Any, target: Any) -> bool:
    """Whether two types differ only in their layout, their unit or the zone that shows them."""
    types = arrow().types
    if types.is_timestamp(kind) and types.is_timestamp(target):
        return kind.tz == ANY_ZONE or (kind.tz is None) == (target.tz is None)
    if types.is_fixed_size_binary(target):
        return is_bytes(kind) or is_extension(kind)
    families = is_text, is_bytes, types.is_date, types.is_time, types.is_duration
    return any(family(kind) and family(target) for family in families)
