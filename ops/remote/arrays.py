"""How arrays, tensors and Arrow data are pickled for another process.

A view sends its own elements, not the storage behind it. A large array is left out of the pickle,
for the channel to copy. No library is imported before one of its values has been seen.
"""

import sys
from pickle import PickleBuffer
from typing import Any

from ops import tensors

LARGE_BYTES = 2**16
"""Below this, copying a buffer with its pickle costs less than keeping track of shared memory."""


class _Placeholder(bytearray):
    """Stands for an array among a pickle's buffers, which would have to be contiguous."""

    array: Any


def is_large(buffer: PickleBuffer) -> bool:
    """Whether `buffer` should be left out of its pickle."""
    return size_of(buffer) >= LARGE_BYTES


def size_of(buffer: Any) -> int:
    """The bytes in a buffer that has been sent or received."""
    view = memoryview(buffer)
    return int(view.obj.array.nbytes if type(view.obj) is _Placeholder else view.nbytes)


def source_of(buffer: PickleBuffer) -> Any:
    """The array whose elements, in C order, are the contents of `buffer`."""
    import numpy as np

    view = buffer.raw()
    return view.obj.array if type(view.obj) is _Placeholder else np.frombuffer(view, np.uint8)


def as_bytes(array: Any) -> Any:
    """The elements of `array` in C order, as a flat array of bytes."""
    return array.ravel().view("u1")


def empty_bytes(size: int) -> Any:
    """Memory to read a buffer into. Unlike a `bytearray`, it is not cleared under the GIL."""
    import numpy as np

    return np.empty(size, np.uint8)


def reduce(value: Any, out_of_band: bool) -> Any:
    """How to pickle `value`, or `None` if that is best left to its class."""
    if (np := sys.modules.get("numpy")) and type(value) in (np.ndarray, np.memmap):
        return _reduce_array(value) if out_of_band else None
    if tensors.is_tensor(value):
        return _reduce_tensor(value)
    if type(value).__module__ == "pyarrow.lib":
        return _reduce_arrow(value)
    return None


def _reduce_array(array: Any) -> Any:
    if array.nbytes < LARGE_BYTES or array.dtype.hasobject or array.dtype.kind not in "biufcmMSUV":
        return None
    # In the order of their strides the axes copy quickest, and a layout such as Fortran's is kept.
    axes = sorted(range(array.ndim), key=lambda axis: -(abs(array.strides[axis]) or array.nbytes))
    placeholder = _Placeholder()
    placeholder.array = source = array.transpose(axes)
    layout = source.shape, array.dtype, [axes.index(axis) for axis in range(array.ndim)]
    return _make_array, (PickleBuffer(placeholder), type(array), *layout, array.flags.writeable)


def _make_array(
    buffer: Any, kind: type, shape: tuple[int, ...], dtype: Any, axes: list[int], writeable: bool
) -> Any:
    import numpy as np

    array = np.ndarray(shape, dtype, buffer).transpose(axes)
    array.flags.writeable = writeable
    return array if kind is np.ndarray else array.view(kind)


def _reduce_tensor(tensor: Any) -> Any:
    torch = tensors.torch()
    if not tensors.is_dense(tensor) or tensor.nbytes > tensor.untyped_storage().nbytes():
        return None  # If it repeats its elements, its storage is the smaller of the two.
    if type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return tensors.compact(tensor).__reduce_ex__(5)
    # numpy lacks some dtypes, such as bfloat16, so the elements go as integers of their size.
    carriers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    plain = tensor.detach().resolve_conj().resolve_neg()
    array = plain.view(carriers.get(tensor.element_size(), tensor.dtype)).numpy()
    parts = array, tensor.dtype, tensor.requires_grad
    return _make_tensor, parts, vars(tensor) or None, None, None, _set_attributes


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _make_tensor(array: Any, dtype: Any, requires_grad: bool) -> Any:
    import torch

    tensor = torch.from_numpy(array).view(dtype)
    if array.nbytes < LARGE_BYTES:
        tensor = tensor.clone()  # With a storage of its own, it can be resized.
    return tensor.requires_grad_(requires_grad)


def _reduce_arrow(value: Any) -> Any:
    """Tables, batches and chunked arrays are pickled as their arrays, so those are enough."""
    pa = sys.modules["pyarrow"]
    if not isinstance(value, pa.Array):
        return None
    compact = pa.concat_arrays([value]) if _may_be_a_slice(value) else value
    return compact.__reduce__()


def _may_be_a_slice(array: Any) -> bool:
    try:
        return bool(array.get_total_buffer_size() > 2 * array.nbytes + 1024)
    except (TypeError, NotImplementedError):
        return True
