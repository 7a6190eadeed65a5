"""Default collation that does not copy images which already lie in the batch's order."""

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate
from torchvision import tv_tensors

from ..batching.packing import pack
from ..kernels.runner import Runner
from ..transforms.specs import common_spec

_KIND = attrgetter("shape", "dtype", "requires_grad")
#: From this size, fresh memory for a batch costs more than filling it.
_LARGE = 1 << 20


class Stack:
    """A batch of images, lent out row by row. Each row has a storage of its own, as a sample's would."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self._buffer, array = buffer, buffer.numpy()
        self.rows = list(map(torch.from_numpy, array))
        # Every row, and every view of one, keeps this array alive.
        self._lent = weakref.ref(array)

    def holds(self, column: Sequence[torch.Tensor]) -> bool:
        """Return whether these are its rows, whole and in order, whatever has been written to them."""
        buffer = self._buffer
        start, step = buffer.data_ptr(), buffer.nbytes // len(buffer)
        if not set(map(type, column)) <= {torch.Tensor, tv_tensors.Image} or not column[0].is_cpu:
            return False
        return (
            set(map(_KIND, column)) == {(buffer.shape[1:], buffer.dtype, False)}
            and list(map(torch.Tensor.data_ptr, column)) == list(range(start, start + buffer.nbytes, step))
            and set(map(torch.Tensor.stride, column)) == {buffer.stride()[1:]}
        )

    def batch(self) -> torch.Tensor:
        return torch.from_numpy(self._buffer.numpy())

    def is_in_use(self) -> bool:
        self.rows = []
        return self._lent() is not None


def collate_in_place(samples: list[Any], stacks: list[Stack], runner: Runner) -> Any:
    """Return `default_collate(samples)`, and empty that list."""
    functions, free = torch_collate.default_collate_fn_map, list(stacks)
    taken: list[tuple[Stack, torch.Tensor]] = []

    def collate_tensors(column: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        if stack := next((stack for stack in free if stack.holds(column)), None):
            free.remove(stack)
            taken.append((stack, stack.batch()))
            return taken[-1][1]
        return _stacked(column, runner)

    if functions.get(torch.Tensor) is torch_collate.collate_tensor_fn:
        functions = {**functions, torch.Tensor: collate_tensors}
    batch = torch_collate.collate(samples, collate_fn_map=functions)
    samples.clear()
    for stack, images in taken:
        if stack.is_in_use():  # The dataset has kept a sample, which must not share memory with the batch.
            copy = runner.allocate(np.array([[1], [images.numel()]]), 1, images.dtype, True).data
            images.set_(copy.view(images.shape).copy_(images))  # type: ignore[call-overload]
    return batch


def _stacked(column: Sequence[Any], runner: Runner) -> torch.Tensor:
    """Stack large images into a recycled buffer: `torch.stack` takes a new one."""
    spec = common_spec(list(column)) if column[0].numel() * len(column) > _LARGE else None
    if spec is None or not spec.is_tensor or len(set(map(_KIND, column))) > 1:
        return torch_collate.collate_tensor_fn(column)
    images = pack(column, spec, runner)
    return images.stacked(images.data)
