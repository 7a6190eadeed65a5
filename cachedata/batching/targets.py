"""Videos, masks, boxes and key points on their way through the kernels, and back into samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.inplace_ops import Patch
from ..kernels.primitives import Images, Pass, PendingImages, common_size
from ..kernels.runner import Runner
from ..recording.sending import PendingPlanes
from ..records.layout import RecordBatch, Schema
from ..transforms.lowering import Lowering
from ..transforms.points import Points
from ..transforms.specs import CLASSES
from .kernel_launch import KernelLaunch

#: From one frame's keys for noise to the next one's: the golden ratio's share of 32 bits.
_KEY_STEP = 0x9E3779B9


class PackedStacks(NamedTuple):
    """A mask of any number of planes for each sample, or a video, in one flat buffer."""

    data: torch.Tensor
    offsets: np.ndarray
    #: [dimension, batch]
    shapes: np.ndarray

    @classmethod
    def stored(cls, rows: RecordBatch, schema: Schema) -> "PackedStacks | None":
        tensor = schema.children[0] if schema.tag == "typed" else schema
        dtype, dimensions, interleaved = tensor.meta
        offsets, *shapes = rows.words[tensor.word : tensor.word + 1 + dimensions]
        data = torch.from_numpy(rows.data).view(dtype)
        return None if interleaved else cls(data, (rows.starts + offsets) // dtype.itemsize, np.array(shapes))

    @classmethod
    def packed(cls, stacks: Sequence[torch.Tensor]) -> "PackedStacks":
        depth = max(each.ndim for each in stacks)
        shapes = np.array([each.shape for each in stacks], np.int64).reshape(-1, depth).T
        counts = shapes.prod(axis=0)
        data = np.concatenate([each.numpy().ravel() for each in stacks])
        return cls(torch.from_numpy(data), counts.cumsum() - counts, shapes)


class StackBatch:
    """Masks or videos in the kernels. Each plane or frame is an image to them, with its sample's draws."""

    def __init__(self, stacks: PackedStacks, batch: Lowering, runner: Runner, last: bool) -> None:
        spec, is_video = batch.spec, not batch.spec.is_target
        outer = (
            np.array((stacks.shapes[0], 0 * batch.borders + spec.channels))
            if is_video
            else stacks.shapes[:-2]
        )
        counts, channels = (outer[0], int(stacks.shapes[1, 0])) if is_video else (outer.prod(axis=0), 1)
        self._shapes, self._dtype = np.vstack((outer, batch.size)), spec.dtype
        self._class = CLASSES.get(spec.type, torch.Tensor)
        owners = np.arange(len(counts)).repeat(counts)
        sizes = stacks.shapes[-2:, owners]
        places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        offsets = stacks.offsets[owners] + places * channels * sizes[0] * sizes[1]
        self._pending = (PendingPlanes if is_video else PendingImages)(
            Images(stacks.data, offsets, sizes, channels, True),
            [_with_own_noise(work.part(owners), places) for work in batch.passes()],
            (len(counts), *outer[:, 0].tolist()),
        )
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
            self._values = [part.view(shape).as_subclass(self._class) for part, shape in parts]
        return self._values


def _with_own_noise(work: Pass, places: np.ndarray) -> Pass:
    """Torchvision adds other noise to each frame, though it erases them all with the same."""
    if isinstance(work, Patch) and work.adds:
        numbers = work.numbers.copy()
        numbers[:, 4:6] = (numbers[:, 4:6].astype(np.int64) + places[:, None] * _KEY_STEP) % 2**32
        return replace(work, numbers=numbers)
    return work


class PointsBatch:
    """Boxes or key points, which their rules have moved already."""

    def __init__(self, batch: Points) -> None:
        plain = batch.spec.type == "plain"
        self._values = [value.as_subclass(torch.Tensor) for value in batch.values] if plain else batch.values

    def stacked(self) -> None:
        return None

    def values(self) -> list[Any]:
        return self._values
