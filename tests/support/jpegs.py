"""JPEG files for the tests, and the pixels that PIL makes of them."""

import io
import itertools

import numpy as np
from PIL import Image
from torchvision import transforms as v1

from tests.support.common import loader, tail


def photo(height, width, seed=0, noise=12):
    """Smooth colours, sharp edges that overshoot, and some grain."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (height // 9 + 2, width // 9 + 2, 3), np.uint8))
    values = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), float)
    values[height // 3 : height // 2, width // 4 : width // 2] = random.choice([0, 255], 3)
    return Image.fromarray((values + random.normal(0, noise, values.shape)).clip(0, 255).astype(np.uint8))


def jpeg_of(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def pixels_of(file, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(file)).convert(mode))


#: Ordinary kinds of file: a mode, and options to save with.
KINDS = {
    "4:4:4": ("RGB", {"subsampling": 0}),
    "4:2:2": ("RGB", {"subsampling": 1, "optimize": True}),
    "4:2:0": ("RGB", {"subsampling": 2, "quality": 90}),
    "progressive": ("RGB", {"progressive": True}),
    "progressive 4:4:4": ("RGB", {"progressive": True, "subsampling": 0, "quality": 95}),
    "restarts": ("RGB", {"restart_marker_blocks": 3}),
    "progressive restarts": ("RGB", {"progressive": True, "restart_marker_blocks": 2}),
    "grey": ("L", {}),
    "progressive grey": ("L", {"progressive": True}),
    "finest": ("RGB", {"quality": 100, "subsampling": 0}),
    "coarsest": ("RGB", {"quality": 1}),
}


def file_of_kind(kind, height, width, seed=0):
    mode, options = KINDS[kind]
    return jpeg_of(photo(height, width, seed).convert(mode), **options)


def write_photos(root, count=24):
    """An ImageFolder with every kind of file, and two that cannot be kept encoded: a CMYK one and a PNG."""
    for index, kind in zip(range(count), itertools.cycle(KINDS), strict=False):
        (folder := root / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        size = 91 + 7 * index % 40, 150 - 11 * index % 50
        if index == 4:
            photo(*size).save(folder / f"{index:03}.png")
        else:
            file = jpeg_of(photo(*size).convert("CMYK")) if index == 7 else file_of_kind(kind, *size, index)
            (folder / f"{index:03}.jpg").write_bytes(file)
    return root


def training(*steps):
    steps = steps or (v1.RandomResizedCrop(24), v1.RandomHorizontalFlip())
    return v1.Compose([*steps, *tail(v1, "pil", 3)])


def epoch(cached, batch_size=5, **options):
    return list(loader(cached, batch_size, shuffle=True, seed=3, **options))
