"""An image's masks, boxes and key points on their way through the kernels, and back into samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from ..kernels.primitives import Images, PendingImages, common_size
from ..kernels.runner import Runner
from ..records.layout import RecordBatch, Schema
from ..transforms.lowering import Lowering
from ..transforms.points import Points
from .kernel_launch import KernelLaunch


class PackedMasks(NamedTuple):
    """A mask for each sample, of any number of planes, in one flat buffer."""

    data: torch.Tensor
    offsets: np.ndarray
    #: [dimension, batch]
    shapes: np.ndarray

    @classmethod
    def stored(cls, rows: RecordBatch, schema: Schema) -> "PackedMasks | None":
        tensor = schema.children[0]
        dtype, dimensions, interleaved = tensor.meta
        offsets, *shapes = rows.words[tensor.word : tensor.word + 1 + dimensions]
        data = torch.from_numpy(rows.data).view(dtype)
        return None if interleaved else cls(data, (rows.starts + offsets) // dtype.itemsize, np.array(shapes))

    @classmethod
    def packed(cls, masks: Sequence[torch.Tensor]) -> "PackedMasks":
        depth = max(mask.ndim for mask in masks)
        shapes = np.array([mask.shape for mask in masks], np.int64).reshape(-1, depth).T
        counts = shapes.prod(axis=0)
        data = np.concatenate([mask.numpy().ravel() for mask in masks])
        return cls(torch.from_numpy(data), counts.cumsum() - counts, shapes)


class MaskBatch:
    """A batch of masks in the kernels. Each plane is an image to them, with its sample's parameters."""

    def __init__(self, masks: PackedMasks, batch: Lowering, runner: Runner, last: bool) -> None:
        self._shapes, self._plain = np.vstack((masks.shapes[:-2], batch.size)), batch.spec.type == "plain"
        self._dtype, counts = batch.spec.dtype, masks.shapes[:-2].prod(axis=0)
        owners = np.arange(len(counts)).repeat(counts)
        sizes = masks.shapes[-2:, owners]
        planes = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        source = Images(masks.data, masks.offsets[owners] + planes * sizes[0] * sizes[1], sizes, 1, True)
        leading = len(counts), *self._shapes[:-2, 0].tolist()
        self._pending = PendingImages(source, [work.part(owners) for work in batch.passes()], leading)
        self._can_stack = bool(common_size(self._shapes) and self._shapes.all())
        defer = last and self._can_stack and runner.defers
        self._launch = KernelLaunch(self._pending, runner, defer) if len(owners) else None
        self._values: list[Any] | None = None
        self._taken = False

    def stacked(self) -> torch.Tensor | PendingImages | None:
        if self._launch is None or not self._can_stack or self._taken:
            return None
        self._taken = True
        return self._launch.deferred or self._launch.output().data.view(self._pending.shape)

    def values(self) -> list[Any]:
        if self._values is None:
            data = (
                self._launch.output().data
                if self._launch
                else torch.empty(0, dtype=self._dtype, device="cpu")
            )
            parts = zip(data.split(self._shapes.prod(axis=0).tolist()), self._shapes.T.tolist(), strict=True)
            masks = [part.view(shape) for part, shape in parts]
            self._values = masks if self._plain else [mask.as_subclass(tv_tensors.Mask) for mask in masks]
        return self._values


class PointsBatch:
    """Boxes or key points, which their rules have moved already."""

    def __init__(self, batch: Points) -> None:
        plain = batch.spec.type == "plain"
        self._values = [value.as_subclass(torch.Tensor) for value in batch.values] if plain else batch.values

    def stacked(self) -> None:
        return None

    def values(self) -> list[Any]:
        return self._values
