"""What contenders are given, and what they give back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import workloads
from torch.nn.functional import interpolate
from torchvision.transforms import v2

from cachedata.cli.bench.workloads import with_tail
from cachedata.runtime import machine

CORES = machine.cores()
_CROP = v2.RandomResizedCrop(224)
_NORMALIZE = with_tail().transforms[-1]
#: In grey levels.
MEAN, STD = 255 * np.float32(_NORMALIZE.mean), 255 * np.float32(_NORMALIZE.std)


class Unsupported(Exception):
    """The contender cannot do this workload."""


class Setting(NamedTuple):
    label: str
    #: Runs an epoch of about this many batches. No work may start before the call, or outlast the last batch.
    epoch: Callable[[int], Iterable]
    #: How many batches are made side by side. An epoch has a multiple of that, so that no worker idles.
    parallel: int = 1


@dataclass
class Data:
    name: str
    #: As a user has it, except that a sample's label is its index, so that batches can be checked.
    dataset: Any
    #: Decoded, as uint8 HWC. For eval they are resized and cropped too.
    images: Any
    #: For files that contenders write.
    folder: Path

    @property
    def batch_size(self):
        return workloads.BATCH_SIZES[self.name]

    @property
    def side(self):
        return 32 if self.name == "small" else 224

    def order(self, batches):
        """Return shuffled passes over the samples, cut into that many batches of indices."""
        count, random = batches * self.batch_size, np.random.default_rng()
        passes = [random.permutation(len(self.images)) for _ in range(-(-count // len(self.images)))]
        return np.concatenate(passes)[:count].reshape(batches, -1)


def through_loader(label, data, dataset, workers, cls=torch.utils.data.DataLoader, whole=False, **options):
    """Return a setting for a DataLoader. With `whole`, the dataset is given the indices of a whole batch."""
    order = []
    sampling = {"sampler": order, "batch_size": None} if whole else {"batch_sampler": order}
    loader = cls(dataset, num_workers=workers, persistent_workers=workers > 0, **sampling, **options)

    def epoch(batches):
        torch.set_num_threads(CORES)
        order[:] = data.order(batches).tolist()
        return loader

    return Setting(label, epoch, max(workers, 1))


def random_resized_crop(image):
    """Crop a CHW view of HWC bytes as v2 does. v2 itself misses ATen's channels-last path for a crop."""
    box = _CROP.make_params([image])
    crop = image.permute(1, 2, 0).narrow(0, box["top"], box["height"]).narrow(1, box["left"], box["width"])
    return interpolate(crop[None].permute(0, 3, 1, 2), _CROP.size, mode="bilinear", antialias=True)[0]
