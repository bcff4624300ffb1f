"""Stacks PyTorch's tensors, and decides what the rows of one are.

The rows of a tensor are numpy arrays, with two exceptions: one that numpy cannot hold, and one
that was itself stacked from tensors, so that `unbatch` gives back what went into `batch`. Such a
batch is marked by an attribute, which stays with it in a copy, a pickle or a checkpoint.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from ops import tensors

_MARK = "_aiodataset_batch"
"""It is on disk, so it must never change."""


def mark(batch: Any) -> Any:
    """Record that the rows of this tensor are tensors."""
    setattr(batch, _MARK, True)
    return batch


def has_tensor_rows(tensor: Any) -> bool:
    """Whether cutting `tensor` gives tensors, rather than numpy arrays."""
    if hasattr(tensor, _MARK):
        return True
    try:
        tensor.numpy()
    except (TypeError, RuntimeError):  # Its dtype, device or layout, or it requires a gradient.
        return True
    return False


def stack(values: Sequence[Any]) -> Any:
    """One tensor with a new first axis, or `None` unless all are dense and of one shape."""
    # A nested tensor has no shape, so this comes first.
    if not all(value.layout is values[0].layout and not value.is_nested for value in values):
        return None
    if not tensors.is_dense(values[0]) or len({value.shape for value in values}) > 1:
        return None
    try:
        if len({value.dtype for value in values}) > 1:
            dtype = common_dtype(values)
            values = [value.to(dtype) for value in values]
        return mark(tensors.torch().stack(list(values)))
    except RuntimeError:  # They are on several devices, or their dtypes have none in common.
        if len({(value.device, value.dtype) for value in values}) == 1:
            raise
        return None


def join(parts: Sequence[Any]) -> Any:
    """The rows of these tensors as one, or `None` unless all have one dtype and shape of row."""
    if len({(part.shape[1:], part.dtype, part.device) for part in parts}) > 1:
        return None
    return mark(tensors.torch().cat(list(parts)))


def common_dtype(values: Sequence[Any]) -> Any:
    """The dtype of a batch of these tensors."""
    torch = tensors.torch()
    # Empty ones do not count: `torch.tensor([])` has only a default dtype.
    dtypes = {value.dtype for value in values if value.numel()} or {values[0].dtype}
    dtype = reduce(torch.promote_types, dtypes)
    if dtype.is_floating_point and any(not d.is_floating_point and d.itemsize > 1 for d in dtypes):
        return torch.float64  # PyTorch would keep the narrow float, and round the integers.
    return dtype
