"""TensorFlow's `Example` message, to and from arrays."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ops.elements import Spec, leaf_array
from ops.errors import DataError
from ops.extras import require
from ops.files.example_vectorized import parse_vectorized
from ops.files.example_wire import BYTES, FLOATS, INTEGERS, Column, UnexpectedLayout

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: ".Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: ".Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: ".Integers" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: ".Feature" }
}
message_type { name: "Features" field { name: "entry" number: 1 label: 3 type_name: ".Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: ".Features" } }
"""
"""The same on the wire as TensorFlow's. The label 3 means "repeated"."""

_DTYPES = {BYTES: np.dtype(object), FLOATS: np.dtype(np.float32), INTEGERS: np.dtype(np.int64)}
_KINDS = dict.fromkeys("biu", INTEGERS) | {"f": FLOATS} | dict.fromkeys("OSUT", BYTES)
_ANY_SPEC = Spec(None, None)

_MIN_FAST_BATCH = 32
"""The size of batch from which numpy is quicker than protobuf."""


@cache
def _protobuf() -> tuple[Any, type[Exception]]:
    """The message class, in a pool that cannot clash with TensorFlow's, and the error class."""
    names = "descriptor_pb2", "descriptor_pool", "message", "message_factory", "text_format"
    modules = [require(f"google.protobuf.{n}", "tfrecord", "The Example format") for n in names]
    descriptors, pools, message, factory, text = modules
    pool = pools.DescriptorPool()
    pool.Add(text.Parse(_SCHEMA, descriptors.FileDescriptorProto()))
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example")), message.DecodeError


def encode_example(features: Mapping[str, Any]) -> bytes:
    """A serialized `tf.train.Example`, for `to_tfrecord`. Equal dicts give equal bytes.

    Each value is flattened. Integers and bools are stored as int64, floats as float32, and
    text as UTF-8.

    >>> parse_example(encode_example({"ids": [3, 4], "word": "cat"}))
    {'ids': array([3, 4]), 'word': array([b'cat'], dtype=object)}
    """
    if not (isinstance(features, Mapping) and all(isinstance(name, str) for name in features)):
        raise TypeError("encode_example takes a dict from names to values")
    example = _protobuf()[0]()
    example.features.SetInParent()
    for name in sorted(features):
        feature = example.features.entry.add(key=name).value
        feature.SetInParent()
        kind, values = _flattened(name, features[name])
        if kind is not None:
            getattr(feature, kind).SetInParent()
            getattr(feature, kind).value.extend(values)
    return bytes(example.SerializeToString())


def _flattened(name: str, value: Any) -> tuple[str | None, list[Any]]:
    """The kind of a feature, and its values. An empty list has no kind."""
    array = leaf_array(list(value) if isinstance(value, tuple) else value, f"the feature {name!r}")
    kind, values = _KINDS.get(array.dtype.kind), array.ravel().tolist()
    if not values and not isinstance(value, np.ndarray):
        return None, []
    if kind == BYTES and all(isinstance(each, str | bytes) for each in values):
        return kind, [each.encode() if isinstance(each, str) else bytes(each) for each in values]
    if kind == INTEGERS and max(values, default=0) >= 2**63:
        raise OverflowError(f"the feature {name!r} has a value that does not fit in int64")
    if kind == FLOATS and _as_floats(array, np.float32) is None:
        raise OverflowError(f"the feature {name!r} has a value that does not fit in float32")
    if kind in (INTEGERS, FLOATS):
        return kind, list(map(int, values)) if array.dtype == bool else values
    raise TypeError(f"the feature {name!r} must hold only numbers, or only text and bytes")


def _as_floats(values: Any, dtype: Any) -> Any:
    """The floats in another width, or `None` if a finite one would become infinite."""
    try:
        with np.errstate(over="raise"):
            return values.astype(dtype)
    except FloatingPointError:
        return None


def parse_example(
    serialized: bytes | Sequence[bytes] | np.ndarray[Any, Any],
    features: Mapping[str, Spec] | None = None,
) -> dict[str, Any]:
    """A dict of arrays from one `tf.train.Example`, or from a batch, which is much quicker.

    Without `features`, each feature is a flat array of int64, float32 or bytes. With them, it
    has its `Spec`'s shape and dtype, and others are left out. A batch adds a first axis. A shape
    can begin with `None`: that axis is padded to the batch's longest, with 0 or empty text, and
    only such a feature can be absent. What does not fit is a `DataError`.

    >>> records = [encode_example({"label": 1, "ids": [7]}), encode_example({"label": 0})]
    >>> parsed = parse_example(records, {"label": Spec((), bool), "ids": Spec([None], "int32")})
    >>> parsed["label"].tolist(), parsed["ids"].tolist()
    ([True, False], [[7], [0]])
    """
    single = isinstance(serialized, bytes | bytearray | memoryview)
    records: list[Any] = [serialized] if single else _checked_batch(serialized)
    for name, spec in (features or {}).items():
        if not isinstance(spec, Spec) or None in (spec.shape or ())[1:]:
            raise TypeError(
                f"features[{name!r}] must be a Spec whose shape has None at most as its first "
                f"length, such as Spec((None, 3), 'float32'), not {spec!r}"
            )
    columns, parsed = _columns(records, features), {}
    for name in sorted(columns) if features is None else features:
        column = columns.get(name) or Column(None, (), np.zeros(len(records), np.intp))
        array = _shaped_feature(name, column, _ANY_SPEC if features is None else features[name])
        parsed[name] = array[0] if single else array
    return parsed


# So that a pickle holds their public names.
encode_example.__module__ = parse_example.__module__ = "pipeline"


def _checked_batch(serialized: Any) -> list[bytes]:
    """The records of a batch, which must all be bytes."""
    if isinstance(serialized, np.ndarray) and serialized.dtype.kind == "S":
        raise TypeError("an array of dtype S drops trailing zero bytes. Use dtype=object.")
    records = serialized.tolist() if isinstance(serialized, np.ndarray) else serialized
    if not (isinstance(records, list | tuple) and set(map(type, records)) <= {bytes}):
        raise TypeError("parse_example takes the bytes of a record, or a list or array of them")
    return list(records)


def _columns(records: list[bytes], wanted: Mapping[str, Any] | None) -> dict[str, Column]:
    """The features that are wanted, from numpy if it can deal with these records."""
    if len(records) >= _MIN_FAST_BATCH:
        with suppress(UnexpectedLayout, UnicodeDecodeError):
            return parse_vectorized(records, wanted)
    return _with_protobuf(records, wanted)


def _with_protobuf(records: list[bytes], wanted: Mapping[str, Any] | None) -> dict[str, Column]:
    """The general parser, which takes all that protobuf allows."""
    example, decode_error = _protobuf()
    kinds: dict[str, str] = {}
    gathered: dict[str, tuple[list[Any], list[int]]] = defaultdict(lambda: ([], [0] * len(records)))
    for number, record in enumerate(records):
        try:
            entries = example.FromString(record).features.entry
        except decode_error as error:
            raise DataError(f"{_which(number, records)} is not a tf.train.Example") from error
        # As in a protobuf map, the last entry with a name wins.
        for name, feature in {entry.key: entry.value for entry in entries}.items():
            if wanted is not None and name not in wanted:
                continue
            values, counts = gathered[name]
            if (kind := feature.WhichOneof("kind")) is not None:
                if kinds.setdefault(name, kind) != kind:
                    raise DataError(
                        f"the feature {name!r} holds {kind} in {_which(number, records)}, but "
                        f"{kinds[name]} in an earlier one"
                    )
                values += (more := getattr(feature, kind).value[:])
                counts[number] = len(more)
    return {name: Column(kinds.get(name), v, np.array(n)) for name, (v, n) in gathered.items()}


def _which(number: int, records: Any) -> str:
    """How a message names one of the records."""
    return f"record {number} of the batch" if len(records) > 1 else "the record"


def _shaped_feature(name: str, column: Column, spec: Spec) -> Any:
    """One feature, with the batch as its first axis."""
    values, counts = _typed_values(name, column, spec.dtype), column.counts
    shape: Any = spec.shape
    if shape is None:  # Every record must then have as many values as the first.
        shape = (int(counts[0]) if len(counts) else 0,)
        mismatch = counts != shape[0]
        why = (
            f"but {shape[0]} in the first. To pad it, give it Spec([None], dtype) in features=; "
            "or parse before you batch."
        )
    else:
        size = math.prod([length for length in shape if length is not None])
        mismatch = counts % max(1, size) != 0 if None in shape and size else counts != size
        why = f"which do not fit the shape {shape}. For a length that varies, or none, use None."
    if np.count_nonzero(mismatch):
        number = int(mismatch.argmax())
        raise DataError(
            f"the feature {name!r} has {counts[number]} values in {_which(number, counts)}, {why}"
        )
    if None not in shape:
        return values.reshape(len(counts), *shape)
    # The first axis varies, so pad each record's values to the longest.
    longest = int(counts.max(initial=0))
    if len(values) < len(counts) * longest:
        blank = 0 if values.dtype != object else "" if spec.dtype is str else b""
        padded = np.full((len(counts), longest), blank, values.dtype)
        padded[np.arange(longest) < counts[:, None]] = values
        values = padded
    return values.reshape(len(counts), longest // max(1, size), *shape[1:])


def _typed_values(name: str, column: Column, dtype: Any) -> Any:
    """The values as a flat array of the dtype that was asked for, if any."""
    textual = dtype is str or dtype is bytes
    kind = BYTES if textual else None if dtype is None else _KINDS.get(dtype.kind, "other")
    if column.kind and kind and column.kind != kind:
        raise DataError(
            f"the feature {name!r} holds {column.kind}, which cannot be read as "
            f"{getattr(dtype, '__name__', dtype)}. Correct its Spec in features=."
        )
    values: Any = column.values
    if dtype is str:
        try:
            values = list(map(bytes.decode, values))
        except UnicodeDecodeError as error:
            raise DataError(f"the feature {name!r} is not UTF-8. Ask for bytes.") from error
    stored = _DTYPES.get(column.kind or kind or "", _DTYPES[FLOATS])
    if not isinstance(values, np.ndarray):
        values = np.fromiter(values, stored, len(values))
    if dtype is None or textual or dtype == stored:
        return values
    converted = _as_floats(values, dtype) if kind == FLOATS else values.astype(dtype)
    if converted is None or (kind == INTEGERS and (converted != values).any()):
        raise DataError(f"the feature {name!r} has a value that does not fit in {dtype}")
    return converted
