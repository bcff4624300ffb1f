"""The images that loaders race on, and what they do to each. Workers import it, so it is small."""

from pathlib import Path

import numpy as np
from PIL import Image

FILES, EPOCH, BATCH, SIDE = 128, 512, 32, 224
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
_STD = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]


def write_images(folder: str) -> list[str]:
    """The paths of an epoch. The images have from 160 to 640 pixels a side."""
    rng, paths = np.random.default_rng(0), [str(Path(folder, f"{i}.jpg")) for i in range(FILES)]
    for path in paths:
        coarse = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
        size = rng.integers(160, 641, size=2).tolist()
        coarse.resize(size, Image.Resampling.BICUBIC).save(path, quality=90)
    return rng.choice(paths, EPOCH).tolist()


def decode(path: str) -> np.ndarray:
    """150 KB of pixels. Pillow lets go of the GIL for nearly all of this."""
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def augment(path: str) -> np.ndarray:
    """600 KB of floats, with a step in pure Python, which threads could not overlap."""
    pixels = decode(path)
    brightness = sum(value * value for value in pixels[::4, ::4].tobytes()) ** 0.5 / 10**4
    channels = pixels.transpose(2, 0, 1).astype(np.float32, order="C") / (255 * max(1, brightness))
    return (channels - _MEAN) / _STD


class Images:
    """A dataset as PyTorch's users write it."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return augment(self.paths[index])
