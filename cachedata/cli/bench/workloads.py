"""The benchmark's transforms, and data to run them on."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import transforms

from ...runtime import machine

Scene = Callable[[np.random.Generator, tuple[int, int]], Image.Image]


def with_tail(*steps: Any) -> transforms.Compose:
    """Compose the steps, followed by ToTensor and ImageNet's Normalize."""
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return transforms.Compose([*steps, transforms.ToTensor(), normalize])


def train_transform() -> transforms.Compose:
    return with_tail(transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip())


def clouds(random: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Draw noise at several scales, which costs a JPEG decoder about what a photograph does."""
    total = np.zeros((size[1], size[0], 3), np.float32)
    for cell, strength in ((64, 0.55), (12, 0.27), (2, 0.18)):
        noise = random.integers(0, 256, (size[1] // cell + 1, size[0] // cell + 1, 3), np.uint8)
        layer = Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR)
        total += np.float32(strength) * np.asarray(layer)
    return Image.fromarray(total.astype(np.uint8))


def write_jpegs(root: Path, count: int, scene: Scene = clouds) -> None:
    """Write an image folder of ten classes. Sizes vary around 500x375, and a quarter are upright."""

    def write(index: int) -> None:
        random = np.random.default_rng(index)
        long, short = int(random.integers(450, 551)), int(random.integers(330, 421))
        folder = root / f"class{index % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        size = (short, long) if random.random() < 0.25 else (long, short)
        scene(random, size).save(folder / f"{index:06}.jpg", quality=90)

    with ThreadPoolExecutor(machine.cores()) as pool:
        list(pool.map(write, range(count)))
