"""A GPU's work for one pending batch: gathering into pinned memory, uploads and the last kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.tv_tensors import TVTensor

from ..kernels.boxes import DECODING_COST, EncodedImages, cut_out
from ..kernels.cuda.kernel_set import on_stream
from ..kernels.interleaved import InterleavedImages
from ..kernels.param_buffer import ParamBuffer, as_bytes
from ..kernels.primitives import PendingImages, Window
from ..kernels.runner import Runner
from ..kernels.stages import stages
from ..kernels.threads import Job
from . import streams
from .device_cache import DeviceCache
from .formats import Format

#: A field of up to this many bytes travels with the parameters.
_SMALL = 1 << 20
#: The fewest bytes for a gathering thread.
_PART = 8 << 20
#: Bytes a second that one thread gathers, at the least.
_GATHER_RATE = 1.5e9

_Maker = Callable[[], Any]


class Context(NamedTuple):
    device: torch.device
    device_cache: DeviceCache
    runner: Runner
    format: Format
    #: Whether a tensor that is pinned already is known to have no other user.
    fresh: bool
    #: How long the caller is likely to be busy before the gathering is waited for.
    spare_seconds: float


class DeviceTransfer:
    """A batch's transfer, whose gathering starts at once. `images` index the leaves that take the format."""

    def __init__(self, context: Context, leaves: list[Any], images: list[int], batch_size: int) -> None:
        self._context, self._params, self._batch_size = context, ParamBuffer(), batch_size
        self.leaves = leaves
        self.jobs: list[Job] = []
        self.reads_resident = False
        self._makers = [self._maker(leaf, index in images) for index, leaf in enumerate(leaves)]

    def run(self) -> list[Any]:
        """Queue it all on the side stream. Return each leaf, or None for one that has to move itself."""
        device, params = self._context.device, self._params
        numbers = params.pack(streams.pinned(params.nbytes, device)) if params.nbytes else None
        for job in self.jobs:
            job.wait()
        # A batch made ahead must not take on the mode that the caller happens to be in now.
        with on_stream(streams.side_stream(device)), torch.inference_mode(False):
            if numbers is not None:
                params.data = streams.upload(numbers, device)
            return [make() for make in self._makers]

    def _maker(self, leaf: Any, is_image: bool) -> _Maker:
        format = self._context.format
        if isinstance(leaf, PendingImages):
            return self._kernels(format.of_pending(leaf) if is_image else leaf)
        if isinstance(leaf, InterleavedImages):
            return self._interleaver(format.of_interleaved(leaf) if is_image else leaf)
        if isinstance(leaf, TVTensor) and _is_plain(plain := leaf.as_subclass(torch.Tensor)):
            return partial(_typed_like, leaf, self._maker(plain, is_image))
        if not _is_plain(leaf):
            return lambda: None
        copy = self._copier(leaf)
        return (lambda: format.of_tensor(copy())) if is_image else copy

    def _copier(self, tensor: torch.Tensor) -> _Maker:
        params, device = self._params, self._context.device
        if self._context.fresh and tensor.is_pinned():
            return partial(streams.upload, tensor, device)
        if tensor.nbytes <= _SMALL and tensor.is_contiguous():
            slot = params.add(tensor)
            return lambda: params[slot].clone()
        # Dimensions in the order in which they lie, so that a channels-last tensor stays one.
        order = tensor.dim_order()
        dense, back = tensor.permute(order).contiguous(), sorted(range(tensor.ndim), key=order.__getitem__)
        staged = streams.pinned(tensor.nbytes, device)
        self._gather(partial(_copy_range, as_bytes(dense).numpy(), staged.numpy()), len(staged), len(staged))
        return partial(streams.upload, staged.view(dense.dtype).view(dense.shape).permute(back), device)

    def _kernels(self, pending: PendingImages) -> _Maker:
        source, (first, *rest), _ = pending
        device, device_cache = self._context.device, self._context.device_cache
        assert isinstance(first, Window)
        if resident := device_cache.holds(source):
            self.reads_resident = True
        else:
            cost = DECODING_COST if isinstance(source, EncodedImages) else 1
            source, first, copy = cut_out(source, first, partial(streams.pinned, device=device))
            self._gather(copy, len(source), cost * source.data.nbytes)
        pixels, (planned, last) = source.data, stages(source, (first, *rest), _no_memory)
        kernels = streams.kernel_set(device).prepare(planned, self._params, self._batch_size)

        def make() -> torch.Tensor:
            # Looked up now, so that work which is waiting does not keep an evicted cache alive.
            data = device_cache.view(pixels.dtype) if resident else streams.upload(pixels, device)
            for kernel, out in kernels:
                target = data if out is None else torch.empty(out.end, dtype=out.data.dtype, device=device)
                kernel(data, target)
                data = target
            return pending.stacked(last, data)

        return make

    def _interleaver(self, images: InterleavedImages) -> _Maker:
        params, device = self._params, self._context.device
        parts = [(params.add(torch.from_numpy(rows)), self._kernels(part)) for rows, part in images.parts]
        layout = torch.contiguous_format if images.planar else torch.channels_last

        def make() -> torch.Tensor:
            batch = torch.empty(images.shape, dtype=images.dtype, device=device, memory_format=layout)
            for rows, make_part in parts:
                batch.index_copy_(0, params[rows], make_part())
            return batch

        return make

    def _gather(self, copy: Callable[[int, int], None], count: int, nbytes: int) -> None:
        """Copy on no more threads than will finish in time: each costs the loop turns at the GIL."""
        part = max(_PART, _GATHER_RATE * self._context.spare_seconds)
        self.jobs += self._context.runner.share(copy, count, math.ceil(nbytes / part))


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.layout != torch.strided:
        return False
    return not (leaf.requires_grad or leaf.is_nested or leaf.is_quantized or leaf.is_conj() or leaf.is_neg())


def _typed_like(leaf: TVTensor, make: _Maker) -> TVTensor:
    typed = make().as_subclass(type(leaf))
    vars(typed).update(vars(leaf))
    return typed


def _copy_range(source: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    out[first:last] = source[first:last]


def _no_memory(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")
