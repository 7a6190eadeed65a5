"""MONAI's CacheDataset, set as its guide to fast training says: no copy of the cache, and no metadata.

MONAI's own transforms are made for volumes and have no policy, so the live steps are torchvision's.
"""

import torch
from monai.data import CacheDataset, DataLoader, ThreadDataLoader, set_track_meta
from monai.transforms import Compose, Transform
from PIL import Image
from torchvision.transforms import v2

from .common import CORES, MEAN, STD, random_resized_crop, through_loader

DIFFERS = {}


class Load(Transform):
    """A MONAI Transform, since MONAI caches the results of those, up to the first other callable."""

    def __init__(self, images, convert):
        self.images, self.convert = images, convert

    def __call__(self, index):
        return self.convert(self.images[index]), index


def settings(data):
    set_track_meta(False)
    for label, convert, live in _pipelines(data):
        steps = [Load(data.images, convert), *([_on_image(live)] if live else [])]
        options = {"copy_cache": False, "as_contiguous": False, "progress": False, "num_workers": CORES}
        cached = CacheDataset(range(len(data.images)), Compose(steps, map_items=False), **options)
        plain = {"collate_fn": torch.utils.data.default_collate}
        yield through_loader(f"{label}, {CORES} workers", data, cached, CORES, DataLoader, **plain)
        yield through_loader(f"{label}, ThreadDataLoader", data, cached, 0, ThreadDataLoader, **plain)
        threads = {"use_thread_workers": True, **plain}
        yield through_loader(
            f"{label}, {CORES} thread workers", data, cached, CORES, ThreadDataLoader, **threads
        )


def _on_image(step):
    return lambda sample: (step(sample[0]), sample[1])


def _pipelines(data):
    tail = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN / 255, STD / 255, inplace=True)]
    if data.name == "eval":
        yield "float32 cached", lambda image: v2.Compose(tail)(_channels_last(image).contiguous()), None
        return
    yield "PIL steps", Image.fromarray, data.dataset.transform
    if data.name == "small":
        steps = [v2.RandomCrop(32), v2.RandomHorizontalFlip(), *tail]
        yield "v2 uint8 steps", lambda image: v2.functional.pad(_channels_last(image), [4]), v2.Compose(steps)
        return
    steps = [random_resized_crop, v2.RandomHorizontalFlip(), torch.Tensor.contiguous, *tail]
    if data.name == "heavy":
        steps = [*steps[:3], v2.TrivialAugmentWide(), *tail, v2.RandomErasing(0.1, inplace=True)]
    yield "v2 uint8 steps", _channels_last, v2.Compose(steps)


def _channels_last(image):
    return torch.from_numpy(image).permute(2, 0, 1)
