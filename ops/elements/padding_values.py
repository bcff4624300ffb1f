"""Checks that a padding value fits the leaf that it is to pad."""

from typing import Any

import numpy as np

from ops import tensors
from ops.elements.foreign import as_numpy


def for_array(padding: Any, dtype: np.dtype[Any], sample: Any, path: str) -> Any:
    """What to fill an array with. `sample`, one of its values, tells what its objects are."""
    if dtype.kind == "O":
        return _for_objects(padding, sample, path)
    if (converted := _converted(padding, dtype)) is None:
        raise _misfit_error(padding, str(dtype), path)
    return converted


def for_tensor(padding: Any, dtype: Any, path: str) -> Any:
    """What to fill a tensor with, as a tensor of that dtype."""
    torch, equivalent = tensors.torch(), tensors.numpy_dtype(dtype)
    value = _converted(0 if padding is None else padding, equivalent or np.dtype(float))
    if value is not None:
        tensor = torch.from_numpy(value).to(dtype)
        # Where numpy has no such dtype to check against, see what became of the value.
        finite = np.isfinite(value)
        in_range = equivalent or (abs(value[finite]) <= torch.finfo(dtype).max).all()
        if in_range and np.array_equal(as_numpy(tensor)[~finite], value[~finite], equal_nan=True):
            return tensor
    raise _misfit_error(padding, str(dtype), path)


def _for_objects(padding: Any, sample: Any, path: str) -> Any:
    for text in (str, bytes):
        if isinstance(sample, text):
            if not isinstance(padding, text | None):
                raise _misfit_error(padding, text.__name__, path)
            return text() if padding is None else padding
    if isinstance(sample, int):  # Beside `None`, or beyond 64 bits.
        if isinstance(padding, str | bytes):
            raise _misfit_error(padding, "int", path)
        return 0 if padding is None else padding
    return padding


def _converted(padding: Any, dtype: np.dtype[Any]) -> Any:
    """`padding` as an array of `dtype`, or `None` if that is another value. A float may round."""
    if type(padding) is int and dtype == np.int64 and abs(padding) < 2**63:  # The usual case.
        return np.array(padding, dtype)
    given = as_numpy(padding)
    if given.dtype.kind in "SUT":
        return None
    if given.dtype.kind == "c" and dtype.kind != "c":
        return None if given.imag.any() else _converted(given.real, dtype)
    if given.dtype.kind in "mM" and given.dtype.kind != dtype.kind:
        return None
    try:
        with np.errstate(all="ignore"):
            converted = given.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return None
    if dtype.kind in "biu":
        fits = converted.tolist() == given.tolist()  # Python compares numbers exactly.
    elif dtype.kind in "fc":
        fits = bool(np.all((converted == given) | ~np.isinf(converted)))
    else:
        fits = given.dtype.kind not in "mM" or np.array_equal(converted, given, equal_nan=True)
    return converted if fits else None


def _misfit_error(padding: Any, kind: str, path: str) -> Exception:
    is_float = isinstance(padding, float | np.floating)
    is_whole = isinstance(padding, int | np.integer) or (is_float and float(padding).is_integer())
    out_of_range = is_whole and kind not in ("str", "bytes")
    return (OverflowError if out_of_range else TypeError)(
        f"cannot pad {path}, which is {kind}, with {padding!r}. Give padding_values a value that "
        "fits for each leaf, or convert the leaf to a type that holds this one."
    )
