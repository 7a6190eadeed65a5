"""Datasets whose own code draws, and so take the recorded route, and comparisons with their plain runs."""

import random
import warnings

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms.functional import pil_to_tensor

from tests.support.common import assert_same, cache, seed_all


class Program:
    """It runs `function(path)`, after a draw that keeps it from being split."""

    def __init__(self, paths, function):
        self.paths, self.function = list(paths), function

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        random.random()
        return self.function(self.paths[index])


class Crops:
    """It draws a crop and a flip itself. All its pixel work is exact, but for a resize that recurs."""

    def __init__(self, paths, side=16, resize=None):
        self.paths, self.side, self.resize = list(paths), side, resize

    def __len__(self):
        return len(self.paths)

    def open(self, path):
        return Image.open(path)

    def __getitem__(self, index):
        image = self.open(self.paths[index]).convert("RGB")
        if self.resize:
            image = image.resize(self.resize)
        left, top = (random.randint(0, length - self.side) for length in image.size)
        image = image.crop((left, top, left + self.side, top + self.side))
        if torch.rand(1) < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return pil_to_tensor(image), index


def smooth(height, width, channels, seed=0):
    """Like a photograph: a level's difference in a position does not show as many in a colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, channels), np.uint8)
    planes = [
        Image.fromarray(coarse[:, :, c]).resize((width, height), Image.BICUBIC) for c in range(channels)
    ]
    return np.stack(planes, axis=2)


def write_photos(folder, count=6, suffix=".jpg", size=(40, 52)):
    paths = [folder / f"{index}{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        Image.fromarray(smooth(size[0] + index, size[1] - index, 3, index)).save(path)
    return paths


def recorded(dataset, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is slower with")  # Such small files may well be.
        cached = cache(dataset, **options)
    assert cached.explain().route == "recorded"
    return cached


def batch_and_truth(cached, dataset, seed=0, collate=default_collate):
    """Under other loaders, the recorded route draws just what the dataset would."""
    indices = list(range(len(dataset)))
    seed_all(seed)
    expected = collate([dataset[index] for index in indices])
    seed_all(seed)
    return collate(cached.__getitems__(indices)), expected


def assert_same_batches(cached, dataset, tolerance=0, collate=default_collate):
    for seed in range(2):
        assert_same(*batch_and_truth(cached, dataset, seed, collate), tolerance)
