"""What contenders are given, and what they give back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import workloads

from cachedata import machine
from cachedata.bench.workloads import with_tail

CORES = machine.cores()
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
    lanes: int = 1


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
        """Shuffled passes over the samples, cut into that many batches of indices."""
        count, random = batches * self.batch_size, np.random.default_rng()
        passes = [random.permutation(len(self.images)) for _ in range(-(-count // len(self.images)))]
        return np.concatenate(passes)[:count].reshape(batches, -1)


def through_loader(label, data, dataset, workers, cls=torch.utils.data.DataLoader, whole=False, **options):
    """A setting for a DataLoader. With `whole`, the dataset is given the indices of a whole batch."""
    order = []
    sampling = {"sampler": order, "batch_size": None} if whole else {"batch_sampler": order}
    loader = cls(dataset, num_workers=workers, persistent_workers=workers > 0, **sampling, **options)

    def epoch(batches):
        torch.set_num_threads(CORES)
        order[:] = data.order(batches).tolist()
        return loader

    return Setting(label, epoch, max(workers, 1))


def normalize_into(out, levels):
    """ToTensor and Normalize for uint8 CHW or NCHW, with no memory taken."""
    return torch.addcmul(_SHIFT, out.copy_(levels), _SCALE, out=out)


_SCALE, _SHIFT = (torch.from_numpy(each).view(3, 1, 1) for each in (1 / STD, -MEAN / STD))
