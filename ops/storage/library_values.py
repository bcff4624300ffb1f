"""Composites for the values that training has in its elements and in its `state_dict`s.

A class is known by its module and its name, so saving imports nothing. Loading imports the
library that a value needs. That is one of a fixed few: the data never names a module.
"""

import importlib
import numbers
from collections import Counter, OrderedDict, UserDict
from types import MappingProxyType
from typing import Any

from ops import tensors
from ops.errors import CheckpointError
from ops.storage.composites import Composite

Parts = tuple[Any, ...]


def split(value: Any, contents: dict[Any, Any] | None = None) -> tuple[str, Parts] | None:
    """The name and the parts to save `value` as, or `None` if only a pickle can hold it.

    `contents` gathers the bytes of tensors that the caller keeps alive. Those that are the very
    same memory, as a model's tied weights are, then get one array, which can be stored once.
    """
    cls = type(value)
    path = f"{cls.__module__}.{cls.__qualname__}"
    if path.startswith("PIL.") and hasattr(cls, "getpalette"):  # Each file format has a subclass.
        path = "PIL.Image.Image"
    if (composite := _BY_CLASS.get(path)) is None:
        return None
    try:
        is_tensor = composite.split is _split_tensor
        parts = _split_tensor(value, contents) if is_tensor else composite.split(value)
    except Exception as error:  # Such as an image that is not yet read, and whose file is closed.
        raise CheckpointError(f"cannot save a value of type {path}: {error!r}") from error
    return None if parts is None else (composite.name, parts)


def join(name: str, parts: Parts) -> Any:
    """The value that `split` gave this name and these parts for."""
    if name not in _BY_NAME:
        raise CheckpointError(f"the saved data holds a {name!r}, which needs a newer release")
    try:
        return _BY_NAME[name].join(*parts)
    except ImportError as error:
        raise CheckpointError(
            f"the saved data holds a {name}, which needs {error.name}. Install that first."
        ) from error
    except RuntimeError as error:  # PyTorch's error for nearly anything.
        raise CheckpointError(f"the saved {name} cannot be read: {error}") from error


def _torch() -> Any:
    return importlib.import_module("torch")


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> Any:
    torch = _torch()
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CheckpointError(f"the saved data holds the dtype {name}, which this PyTorch lacks")
    return dtype


def _split_tensor(tensor: Any, contents: dict[Any, Any] | None = None) -> Parts | None:
    if tensor.layout is _torch().sparse_coo:
        # The public `indices` and `values` refuse a tensor that is not coalesced.
        content = tensor._indices(), tensor._values(), tensor.is_coalesced()
    elif tensors.is_dense(tensor):
        content = tensors.bytes_of(tensor)
        if contents is not None:
            memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
            meaning = tensor.dtype, tensor.is_conj(), tensor.is_neg()
            content = contents.setdefault((memory, meaning), content)
    else:
        return None
    form = _dtype_name(tensor.dtype), tuple(tensor.shape), str(tensor.device)
    return *form, content, tensor.requires_grad, dict(vars(tensor))


def _join_tensor(
    dtype: str, shape: Parts, device: str, content: Any, requires_grad: bool, attributes: Any
) -> Any:
    torch = _torch()
    if isinstance(content, tuple):
        *arrays, coalesced = content
        tensor = torch.sparse_coo_tensor(
            *arrays, shape, check_invariants=True, is_coalesced=coalesced
        )
    elif content.size:
        # `detach`, so that it does not count as a view of another tensor.
        tensor = torch.from_numpy(content).view(_dtype(dtype)).reshape(shape).detach()
    else:
        tensor = torch.empty(0, dtype=_dtype(dtype), device="cpu").reshape(shape)
    tensor = tensor.to(_if_present(torch.device(device))).requires_grad_(requires_grad)
    return _with_attributes(tensor, attributes)


def _if_present(device: Any) -> Any:
    """The device, or the CPU on a machine that lacks it."""
    module = getattr(_torch(), device.type, None)
    count = module.device_count() if module and module.is_available() else 0
    return device if (device.index or 0) < count else "cpu"


def _join_parameter(*parts: Any) -> Any:
    tensor = _join_tensor(*parts)
    return _with_attributes(_torch().nn.Parameter(tensor, tensor.requires_grad), vars(tensor))


def _split_image(image: Any) -> Parts:
    pixels = image.tobytes()  # First, since reading the file may change the rest.
    palette = image.palette and (image.palette.mode, bytes(image.getpalette(None) or b""))
    info = {key: _plain_info(value) for key, value in image.info.items()}
    origin = image.format, getattr(image, "filename", None)
    return image.mode, image.size, pixels, palette, info, *origin


def _plain_info(value: Any) -> Any:
    """Pillow has classes of its own for a resolution in a TIFF file and for text in a PNG file."""
    if type(value) is tuple:
        return tuple(map(_plain_info, value))
    if not type(value).__module__.startswith("PIL."):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    return str.__str__(value) if isinstance(value, str) else value


def _join_image(
    mode: str, size: Parts, pixels: bytes, palette: Any, info: Any, kind: Any, filename: Any
) -> Any:
    image = importlib.import_module("PIL.Image").frombytes(mode, size, pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info, image.format = info, kind
    if filename is not None:
        image.filename = filename
    return image


def _split_encoding(encoding: Any) -> Parts:
    return (encoding.__getstate__(),)  # JSON, which the library parses as data.


def _join_encoding(state: bytes) -> Any:
    encoding = importlib.import_module("tokenizers").Encoding()
    encoding.__setstate__(state)
    return encoding


def _split_mapping(mapping: Any) -> Parts:
    # A model's `state_dict` has the versions of its modules in an attribute.
    return dict(mapping), dict(vars(mapping))


def _split_user_dict(mapping: Any) -> Parts:
    return (dict(vars(mapping)),)


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    vars(value).update(attributes)
    return value


def _user_dict(name: str, module: str, class_name: str) -> Composite:
    """A `UserDict` is its attributes, one of which has the items."""

    def join(attributes: dict[str, Any]) -> UserDict[Any, Any]:
        mapping: UserDict[Any, Any] = getattr(importlib.import_module(module), class_name)()
        vars(mapping).update(attributes)
        return mapping

    return Composite(name, _split_user_dict, join)


_BY_CLASS = {
    "torch.Tensor": Composite("tensor", _split_tensor, _join_tensor),
    "torch.nn.parameter.Parameter": Composite("parameter", _split_tensor, _join_parameter),
    "torch.dtype": Composite("torch_dtype", lambda dtype: (_dtype_name(dtype),), _dtype),
    "torch.device": Composite("torch_device", lambda d: (str(d),), lambda d: _torch().device(d)),
    "torch.Size": Composite("torch_size", lambda s: (tuple(s),), lambda s: _torch().Size(s)),
    "PIL.Image.Image": Composite("image", _split_image, _join_image),
    "collections.OrderedDict": Composite(
        "ordered_dict",
        _split_mapping,
        lambda items, rest: _with_attributes(OrderedDict(items), rest),
    ),
    "collections.Counter": Composite(
        "counter", _split_mapping, lambda items, rest: _with_attributes(Counter(items), rest)
    ),
    "builtins.mappingproxy": Composite("mapping_proxy", lambda m: (dict(m),), MappingProxyType),
    "collections.UserDict": _user_dict("user_dict", "collections", "UserDict"),
    "transformers.tokenization_utils_base.BatchEncoding": _user_dict(
        "batch_encoding", "transformers", "BatchEncoding"
    ),
    "transformers.feature_extraction_utils.BatchFeature": _user_dict(
        "batch_feature", "transformers", "BatchFeature"
    ),
    "transformers.image_processing_base.BatchFeature": _user_dict(
        "image_batch_feature", "transformers.image_processing_base", "BatchFeature"
    ),
    "tokenizers.Encoding": Composite("encoding", _split_encoding, _join_encoding),
}
_BY_NAME = {composite.name: composite for composite in _BY_CLASS.values()}
