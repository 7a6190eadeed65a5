"""What transforms are lowered to. Both kernel sets read these, and know nothing of transforms.

Per-sample parameters are int64 arrays of shape [2, batch]: vertical first, then horizontal.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
import torch
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2


@dataclass
class Images:
    """Images of any sizes, somewhere in one flat buffer."""

    data: torch.Tensor
    #: Where each image starts, in elements.
    offsets: np.ndarray
    sizes: np.ndarray
    channels: int
    #: CHW, as opposed to HWC.
    planar: bool

    def __len__(self) -> int:
        return len(self.offsets)

    def part(self, samples: slice) -> "Images":
        return Images(self.data, self.offsets[samples], self.sizes[:, samples], self.channels, self.planar)


class Filter(IntEnum):
    NONE = 0
    # PIL and torch's two modes break ties between neighbours in three different ways.
    NEAREST_PIL = 1
    NEAREST_FLOOR = 2
    NEAREST_EXACT = 3
    # Both antialiased.
    BILINEAR = 4
    BICUBIC = 5


class Border(IntEnum):
    NONE = 0
    CONSTANT = 1
    EDGE = 2
    REFLECT = 3
    SYMMETRIC = 4


Scaling = Literal["v1", "v2", "none"]


class Convert(NamedTuple):
    """A change of dtype. The two torchvision versions scale differently in the last bit."""

    dtype: torch.dtype
    scaling: Scaling

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        if self.scaling == "v1":
            return v1.convert_image_dtype(batch, self.dtype)
        return v2.to_dtype_image(batch, self.dtype, scale=self.scaling == "v2")


class Normalize(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        mean, std = torch.tensor(self, dtype=batch.dtype, device=batch.device)[:, :, None, None]
        return (batch - mean).div_(std)


#: Pointwise operations on NCHW tensors, in order.
Finish = tuple[Convert | Normalize, ...]


def finished(batch: torch.Tensor, finish: Finish) -> torch.Tensor:
    for operation in finish:
        batch = operation(batch)
    return batch


class Fill(NamedTuple):
    """The colour of a constant border, and the operations that came after the padding."""

    values: tuple[float, ...]
    dtype: torch.dtype
    finish: Finish

    def colour(self) -> torch.Tensor:
        values = torch.tensor(self.values, dtype=self.dtype, device="cpu")
        return finished(values.view(1, -1, 1, 1), self.finish).flatten()


class Window(NamedTuple):
    """One pass over a batch: crop, resample, pad, crop again, flip and finish.

    `geometry` is int64 [6, 2, batch]: start, extent, scaled, origin, step and size.
    The box at `start`, of size `extent`, is resampled to `scaled`. Output pixel `i`, of `size`, shows pixel
    `origin + step * i` of that, with `border` deciding what lies outside. `step` is 1 or -1.
    A window has a filter or a border, never both. Resampled uint8 is rounded once, before the finish.
    """

    geometry: np.ndarray
    #: Of the output, after the finish.
    dtype: torch.dtype
    filter: Filter
    border: Border
    fill: Fill | None
    finish: Finish
    #: The output's layout. Only a window with an HWC source and no finish may write HWC.
    planar: bool

    @property
    def extent(self) -> np.ndarray:
        return self.geometry[1]

    @property
    def size(self) -> np.ndarray:
        return self.geometry[5]

    def part(self, samples: slice) -> "Window":
        return Window(self.geometry[:, :, samples].copy(), *self[1:])
