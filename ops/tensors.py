"""What several layers need to know about PyTorch's tensors.

PyTorch is never imported for this: a program that has a tensor has imported it already.
"""

import sys
from operator import is_
from types import SimpleNamespace
from typing import Any

PLAIN_KEYS = frozenset({int, str, bytes, float, bool, type(None)})
"""Keys of these types need not go through `as_key`."""


def torch() -> Any:
    """The module, or `None` unless the program has imported it."""
    return sys.modules.get("torch")


def is_tensor_type(kind: type) -> bool:
    """Whether values of this type are tensors."""
    # The class is absent while another thread is still importing the module.
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> bool:
    """Whether `value` is a tensor."""
    return is_tensor_type(type(value))


def is_dense(tensor: Any) -> bool:
    """Whether the tensor is an ordinary array of numbers, on any device.

    Sparse, nested and quantized tensors are not. Nor are those on the meta device, and wrappers
    such as `DTensor`, which have no storage of their own.
    """
    module = torch()
    return (
        tensor.layout is module.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is module.Tensor.__torch_dispatch__
    )


def numpy_dtype(dtype: Any) -> Any:
    """numpy's equivalent of one of PyTorch's dtypes, or `None` if it has none."""
    try:
        return torch().empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return None


def to_numpy(tensor: Any) -> Any:
    """The values of a tensor as a numpy array, which may share its memory.

    A type of float that numpy lacks, such as bfloat16, becomes float32, which holds it exactly.
    """
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype is not torch().float16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's own elements in row-major order, as a numpy array of bytes.

    They are not copied if they already lie so.
    """
    import numpy as np  # Not at the top: a worker process starts sooner without it.

    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not flat.numel():
        return np.zeros(0, np.uint8)
    # Not by `Tensor.numpy`, after which the storage can never be resized again. Some modules do
    # resize their buffers, and saving a model must not break it.
    layout = {"version": 3, "data": (flat.data_ptr(), True), "shape": (flat.nbytes,)}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": "|u1"}, owner=flat))


def compact(tensor: Any) -> Any:
    """The tensor itself, or a copy of it if it is a view of a larger storage.

    A copy has the same class, attributes and `requires_grad`.
    """
    if not is_dense(tensor) or tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    copy = tensor.detach().clone()
    if type(copy) is not type(tensor):
        copy = copy.as_subclass(type(tensor))
    vars(copy).update(vars(tensor))
    return copy.requires_grad_(tensor.requires_grad)


def reduce_view(value: Any) -> Any:
    """A `Pickler.reducer_override` that pickles a view's own elements, not its whole storage."""
    if is_tensor(value) and (copy := compact(value)) is not value:
        return copy.__reduce_ex__(5)
    return NotImplemented


def as_key(key: Any) -> Any:
    """A key that is hashed by its value. That of a tensor is its identity, which no other has.

    A scalar tensor becomes its number, in a tuple too. Any other raises `TypeError`.
    """
    if "torch" not in sys.modules:
        return key
    if isinstance(key, tuple):
        parts = [part if type(part) in PLAIN_KEYS else as_key(part) for part in key]
        if all(map(is_, parts, key)):
            return key
        return key._make(parts) if hasattr(key, "_make") else tuple(parts)
    if not is_tensor(key):
        return key
    if key.ndim:
        raise TypeError(
            f"a tensor of shape {tuple(key.shape)} cannot be a key, since it is not hashed by its "
            "values. Pass a key function that makes a tuple of them: tuple(x.flatten().tolist())."
        )
    return key.item()
