"""A step that mixes in other samples, from a buffer that the dataset fills, as Ultralytics' mosaic does."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from tests.support.common import cache, loader

COUNT, KEPT = 90, 16


class Mosaic:
    def __init__(self, dataset):
        self.dataset = dataset

    def __call__(self, image):
        return np.stack([image, self.dataset.load(random.choice(self.dataset.buffer))])


class OfBuffer:
    def __init__(self, dataset):
        self.recent = dataset.buffer

    def __call__(self, image):
        return np.stack([image, np.full_like(image, random.choice(self.recent))])


class Buffering(Dataset):
    def __init__(self, files, mosaic):
        self.files, self.images, self.buffer = files, [None] * len(files), []
        self.transforms = mosaic(self)

    def __len__(self):
        return len(self.files)

    def load(self, index):
        if self.images[index] is None:
            self.images[index] = np.array(Image.open(self.files[index]))
            self.buffer.append(index)
            if len(self.buffer) > KEPT:
                self.images[self.buffer.pop(0)] = None
        return self.images[index]

    def __getitem__(self, index):
        return self.transforms(self.load(index))


@pytest.mark.parametrize("mosaic", [Mosaic, OfBuffer])
def test_the_other_images_come_from_the_whole_dataset(mosaic, tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(COUNT)]
    for index, file in enumerate(files):
        Image.new("L", (8, 8), index).save(file)
    cached = cache(Buffering(files, mosaic))
    own, others = torch.cat(list(loader(cached, 10, seed=0)))[:, :, 0, 0].T
    assert own.tolist() == list(range(COUNT))
    assert len(others.unique()) > 2 * KEPT
    assert cached.explain().route == "recorded"
