"""Kornia's batched augmentations, in eager mode, on one uint8 tensor in memory."""

import kornia.augmentation as K
import numpy as np
import torch
from kornia.augmentation.auto import TrivialAugment
from PIL import Image

from .common import CORES, MEAN, STD, through_loader

_RESIZED = "One tensor needs one size, so images are stored at 500x375. Crops are not antialiased."
DIFFERS = {
    "train": _RESIZED,
    "heavy": f"{_RESIZED} Its TrivialAugment has other operations, and picks one for a whole call.",
}


class Batches:
    def __init__(self, images, steps, piece):
        self.images, self.steps, self.piece = images, torch.nn.Sequential(*steps), piece

    @torch.inference_mode()
    def __getitem__(self, indices):
        indices = torch.tensor(indices)
        parts = [self.steps(self.images.index_select(0, some) / 255) for some in indices.split(self.piece)]
        return torch.cat(parts) if len(parts) > 1 else parts[0], indices


def settings(data):
    images = data.images
    if data.name in DIFFERS:
        images = [Image.fromarray(image).resize((500, 375), Image.Resampling.NEAREST) for image in images]
    planar = [np.asarray(image).transpose(2, 0, 1) for image in images]
    images = torch.from_numpy(np.stack(planar)).contiguous()
    for label, steps, piece in _pipelines(data):
        for workers in (0, CORES):
            batches = Batches(images, steps, piece)
            yield through_loader(f"{label}, {workers} workers", data, batches, workers, whole=True)


def _pipelines(data):
    normalize = K.Normalize(torch.from_numpy(MEAN / 255), torch.from_numpy(STD / 255))
    if data.name == "small":
        for mode in ("slice", "resample"):
            crop = K.RandomCrop((32, 32), padding=4, cropping_mode=mode, resample="nearest")
            yield f"crops by {mode}", [crop, K.RandomHorizontalFlip(), normalize], data.batch_size
        return
    steps = [] if data.name == "eval" else [K.RandomResizedCrop((224, 224)), K.RandomHorizontalFlip()]
    if data.name == "heavy":
        steps = [*steps, TrivialAugment(), normalize, K.RandomErasing(p=0.1)]
    else:
        steps = [*steps, normalize]
    # Whole batches of float32 are too large for the allocator to reuse, and page faults cost more than calls.
    yield "8 images a call", steps, 8
