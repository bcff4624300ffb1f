"""The values in `kept/`, and a strict comparison. Put new values in another file."""

from collections import Counter, OrderedDict, UserDict
from collections.abc import Mapping
from types import MappingProxyType
from uuid import UUID

from PIL import Image


def plain():
    ordered = OrderedDict(b=1, a=2)
    ordered._metadata = OrderedDict({"": {"version": 1}})
    pixels = bytes(range(48))
    modes = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F")
    images = [Image.frombytes(mode, (3, 2), pixels) for mode in modes]
    images[3].putpalette(pixels, "RGBA")
    images[4].info["dpi"] = 72, 72
    mappings = [ordered, Counter("aab"), UserDict(a=[1]), MappingProxyType({"a": 1})]
    return [UUID(int=7), *mappings, *images]


def of_pytorch():
    import torch

    grid = torch.arange(6).reshape(2, 3)
    dtypes = (torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex64)
    return [
        *[grid.to(dtype) for dtype in dtypes],
        *(grid.T, grid[:1, 1], grid[0, 0], grid[:0], grid[0].expand(2, 3), grid.to_sparse()),
        torch.tensor([1j]).conj(),
        torch.ones(1, requires_grad=True),
        torch.nn.Parameter(torch.ones(1), requires_grad=False),
        *(torch.bfloat16, torch.device("cpu"), grid.shape),
    ]


def tokenizer():
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "a", "b", "c"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")


def of_transformers():
    import transformers
    from transformers import image_processing_base

    encoded = tokenizer()("a  b c", return_token_type_ids=False, return_attention_mask=True)
    features = (transformers.BatchFeature, image_processing_base.BatchFeature)
    return [encoded, *[kind({"x": [1]}) for kind in features]]


KEPT = {"plain": plain, "torch": of_pytorch, "transformers": of_transformers}


def exact(value):
    """Something that is equal only for values of the same type and content."""
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes(), value.getpalette(None), value.info
    if isinstance(value, Mapping):
        offsets = [each.offsets for each in getattr(value, "encodings", None) or ()]
        return type(value), list(value.items()), getattr(value, "_metadata", None), offsets
    if hasattr(value, "to_dense"):
        return type(value), value.shape, value.dtype, value.layout, repr(value)
    return type(value), value
