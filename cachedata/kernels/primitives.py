"""Images, and the window: the primitive that moves them. Kernels read these, and know nothing of transforms.

Per-sample parameters are int64 arrays of shape [2, batch]: vertical first, then horizontal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from .inplace_ops import InPlaceOp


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

    @classmethod
    def packed(
        cls,
        sizes: np.ndarray,
        channels: int,
        planar: bool,
        dtype: torch.dtype,
        allocate: Callable[[int, torch.dtype], torch.Tensor],
    ) -> "Images":
        """Allocate images of these sizes, one after another. `allocate` is given the number of elements."""
        counts = sizes[0] * sizes[1] * channels
        ends = counts.cumsum()
        return cls(allocate(int(ends[-1]), dtype), ends - counts, sizes, channels, planar)

    def __len__(self) -> int:
        return len(self.offsets)

    def part(self, samples: slice | np.ndarray) -> "Images":
        return Images(self.data, self.offsets[samples], self.sizes[:, samples], self.channels, self.planar)

    @property
    def planes(self) -> int:
        return self.channels if self.planar else 1

    @property
    def pixel_stride(self) -> int:
        """The number of interleaved channels."""
        return 1 if self.planar else self.channels

    def plane_offsets(self) -> np.ndarray:
        """Return where each plane starts within its image, as [batch, planes]."""
        return (self.sizes[0] * self.sizes[1])[:, None] * np.arange(self.planes)

    @property
    def end(self) -> int:
        """The end of packed images, in elements."""
        return int(self.offsets[-1] + self.sizes[0, -1] * self.sizes[1, -1] * self.channels)

    @cached_property
    def shape(self) -> tuple[int, int, int, int] | None:
        """The NCHW shape, if the images are all of one size."""
        size = common_size(self.sizes)
        return size and (len(self), self.channels, *size)

    def stacked(self, data: torch.Tensor) -> torch.Tensor:
        """View packed images of one size, lying in `data`, as one NCHW tensor."""
        assert self.shape is not None
        count, channels, height, width = self.shape
        if self.planar:
            return data.view(self.shape)
        return data.view(count, height, width, channels).permute(0, 3, 1, 2)


def common_size(sizes: np.ndarray) -> tuple[int, int] | None:
    return (int(sizes[0, 0]), int(sizes[1, 0])) if (sizes == sizes[:, :1]).all() else None


class Filter(IntEnum):
    NONE = 0
    # PIL and torch's two modes break ties between neighbours in three different ways.
    NEAREST_PIL = 1
    NEAREST_FLOOR = 2
    NEAREST_EXACT = 3
    # PIL's, which are antialiased.
    BILINEAR = 4
    BICUBIC = 5
    LANCZOS = 6
    BOX = 7
    HAMMING = 8
    # OpenCV's. Only the last is antialiased.
    OPENCV_NEAREST = 9
    OPENCV_LINEAR = 10
    OPENCV_CUBIC = 11
    OPENCV_AREA = 12

    @property
    def blends(self) -> bool:
        """Whether an output pixel may come from several source pixels."""
        return self >= Filter.BILINEAR and self != Filter.OPENCV_NEAREST

    @property
    def is_symmetric(self) -> bool:
        """Whether it commutes with a flip. The others break ties to one side."""
        return self.blends and self not in (Filter.BOX, Filter.OPENCV_AREA)


#: By Filter, up to PIL's: how far it reaches from its centre, in pixels of the coarser image.
SUPPORTS = 0.0, 0.0, 0.0, 0.0, 1.0, 2.0, 3.0, 0.5, 1.0


class Border(IntEnum):
    NONE = 0
    CONSTANT = 1
    EDGE = 2
    REFLECT = 3
    SYMMETRIC = 4


Scaling = Literal["v1", "v2", "pil", "none"]


class Pointwise(Protocol):
    """An operation in a window's finish: each value of its result follows from one value and its channel.

    On a uint8 source it is run once, on every level, for a table. On others it runs as torch ops, on any
    device. It leaves its argument alone. Tables are kept by equality, so equal operations must compute the
    same: named tuples of two classes are equal if their fields are.
    """

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its result."""

    def __call__(self, batch: torch.Tensor, /) -> torch.Tensor: ...

    def __hash__(self) -> int: ...


class Convert(NamedTuple):
    """A change of dtype. The two torchvision versions scale differently in the last bit."""

    dtype: torch.dtype
    scaling: Scaling

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        if self.scaling == "pil":
            return (batch * 255).to(self.dtype)
        if self.scaling == "v1":
            return v1.convert_image_dtype(batch, self.dtype)
        return v2.to_dtype_image(batch, self.dtype, scale=self.scaling == "v2")


class Normalize(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        return self.apply(batch, self.terms(batch.dtype))

    def terms(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(self, dtype=dtype, device="cpu").view(2, -1, 1, 1)

    @staticmethod
    def apply(batch: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        mean, std = terms
        return (batch - mean).div_(std)


#: Pointwise operations on NCHW tensors, in order.
Finish = tuple[Pointwise | Normalize, ...]


def dtype_after(operation: Pointwise | Normalize, dtype: torch.dtype) -> torch.dtype:
    return dtype if isinstance(operation, Normalize) else operation.dtype


def finished(batch: torch.Tensor, finish: Finish) -> torch.Tensor:
    for operation in finish:
        batch = operation(batch)
    return batch


class Fill(NamedTuple):
    """The colour of a constant border, and the operations that came after the padding."""

    values: tuple[float, ...]
    dtype: torch.dtype
    finish: Finish

    def then(self, operation: Pointwise | Normalize) -> "Fill":
        return self._replace(finish=(*self.finish, operation))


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
    #: The output's layout.
    planar: bool

    @classmethod
    def copy_of(cls, sizes: np.ndarray, dtype: torch.dtype) -> "Window":
        zeros = np.zeros(sizes.shape, np.int64)
        geometry = np.array((zeros, sizes, sizes, zeros, zeros + 1, sizes))
        return cls(geometry, dtype, Filter.NONE, Border.NONE, None, (), True)

    @property
    def extent(self) -> np.ndarray:
        return self.geometry[1]

    @property
    def size(self) -> np.ndarray:
        return self.geometry[5]

    def part(self, samples: slice | np.ndarray) -> "Window":
        return Window(self.geometry[:, :, samples], *self[1:])

    def then(self, operation: Pointwise | Normalize) -> "Window":
        """Return this window with one more operation in its finish."""
        return self._replace(
            dtype=dtype_after(operation, self.dtype),
            fill=self.fill and self.fill.then(operation),
            finish=(*self.finish, operation),
        )

    def before_narrowing(self, source: torch.dtype) -> "Window | None":
        """Return this window without its last operation, if that takes float32 to a narrower dtype."""
        kinds = [*map(type, self.finish)]
        converts_last = kinds == [Normalize] * (len(kinds) - 1) + [Convert]
        narrows = source == torch.float32 and self.dtype.itemsize <= 2 and converts_last
        if not narrows or (self.fill and not self.fill.finish):
            return None
        fill = self.fill and self.fill._replace(finish=self.fill.finish[:-1])
        return self._replace(dtype=source, fill=fill, finish=self.finish[:-1])


class Planes(NamedTuple):
    """A choice of channels: channel `c` of sample `b` copies `picks[b, c]`. It follows a planar pass."""

    picks: np.ndarray

    def part(self, samples: slice | np.ndarray) -> "Planes":
        return Planes(self.picks[samples])


#: The first pass is always a window, so that no in-place op writes to the store.
Pass = Window | Planes | InPlaceOp


class PendingImages(NamedTuple):
    """A batch of images of one size, whose kernels have not run: where they run is not decided yet."""

    source: Images
    passes: list[Pass]
    #: For masks, whose planes are images of their own: the dimensions before height and width.
    leading: tuple[int, ...] | None = None

    def part(self, samples: slice) -> "PendingImages":
        assert self.leading is None
        return PendingImages(self.source.part(samples), [work.part(samples) for work in self.passes])

    @property
    def last_window(self) -> Window:
        return next(work for work in reversed(self.passes) if isinstance(work, Window))

    @property
    def dtype(self) -> torch.dtype:
        return self.last_window.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        channels = [self.source.channels, *(p.picks.shape[1] for p in self.passes if isinstance(p, Planes))]
        return *(self.leading or (len(self.source), channels[-1])), *self.last_window.size[:, 0].tolist()

    def stacked(self, out: Images, data: torch.Tensor) -> torch.Tensor:
        """View what the passes made as the batch."""
        return out.stacked(data) if self.leading is None else data.view(self.shape)
