"""Finishes batches on a GPU: gathers into pinned memory, uploads, and runs the last kernels on a side stream.

Four waits order all this:
- an upload is queued only after the threads that fill its pinned memory have finished;
- the caller's stream waits for the parcel's event;
- `record_stream` keeps a batch's memory from the side stream until the caller's stream has done with it;
- the host waits when it is several batches ahead of the caller's stream, which bounds the memory in flight.

Pinned memory is never refilled. It goes back to torch's allocator, which holds it until its copy has ended.
"""

import sys
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ..batch.batch import Joined
from ..kernels import cuda, nvrtc, torch_ops
from ..kernels.boxes import cut_out
from ..kernels.cargo import Cargo, as_bytes
from ..kernels.primitives import Images, Recipe
from ..kernels.runner import Runner, wants_fused
from ..kernels.threads import Job
from .device import move
from .formats import Format
from .residence import Residence, upload
from .structure import Structure

#: A field of up to this many bytes travels with the parameters, and joined batches may share its memory.
_SMALL = 1 << 20
#: Bytes for each gathering thread. More parts cost the training loop more turns at the GIL.
_PART = 8 << 20
#: How many batches the host may hand over that the caller's stream has not reached.
_LEAD = 4
#: Torch ops have large temporaries, so they take this many bytes of a parcel at a time, or one batch.
_TORCH_BYTES = 32 << 20

_Maker = Callable[[], Any]


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, because torch's allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


@cache
def joined_bytes(device: torch.device) -> int:
    """Batches are made several at a time, up to this size, since their cost is all in Python and launches."""
    return torch.cuda.get_device_properties(device).total_memory // 256


def pinned(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class Uploader:
    """Makes the parcels of one epoch. With `fresh`, a pinned tensor is known to have no other user."""

    def __init__(
        self, device: torch.device, runner: Runner, format: Format, residence: Residence, fresh: bool = False
    ) -> None:
        self.device, self.runner, self.format, self.residence, self.fresh = (
            device,
            runner,
            format,
            residence,
            fresh,
        )
        self.stream = side_stream(device)
        self._handed = 0
        self._marks: deque[tuple[int, torch.cuda.Event]] = deque()

    def __call__(self, batch: Any) -> "GpuParcel":
        return GpuParcel(self, *(batch if isinstance(batch, Joined) else (batch, [])))

    def keep_pace(self, consumer: torch.cuda.Stream, batches: int) -> None:
        while self._marks and self._marks[0][0] <= self._handed - _LEAD:
            self._marks.popleft()[1].synchronize()
        self._marks.append((self._handed, consumer.record_event()))
        self._handed += batches


class GpuParcel:
    def __init__(self, uploader: Uploader, batch: Any, sizes: list[int]) -> None:
        self._uploader, self._sizes, self.count = uploader, sizes, len(sizes) or 1
        self._batch = Structure(batch)
        self._images = uploader.format.images(self._batch)
        self._work: _Work | None = self._planned()
        self.gathers = bool(self._work.jobs)
        self._consumer: torch.cuda.Stream | None = None

    def _planned(self) -> "_Work":
        return _Work(self._uploader, self._batch.leaves, self._images, max(self._sizes, default=sys.maxsize))

    def send(self) -> None:
        uploader, work, self._work = self._uploader, self._work, None
        assert work is not None
        try:
            made = work.run()
        except torch.OutOfMemoryError:
            if not work.resident:
                raise
            made = None
        if made is None:
            del work  # It holds the cache's copy.
            uploader.residence.evict()
            made = self._planned().run()
        self._ready = uploader.stream.record_event()
        self._made = made
        parts = (tensor.split_with_sizes(self._sizes) for tensor in made)
        self._due = deque(zip(*parts, strict=True) if self._sizes else [made])

    def receive(self) -> Any:
        uploader = self._uploader
        consumer = torch.cuda.current_stream(uploader.device.index)
        if self._consumer is None or consumer != self._consumer:
            consumer.wait_event(self._ready)
            for tensor in self._made:
                if tensor is not None:
                    tensor.record_stream(consumer)
            uploader.keep_pace(consumer, self.count)
            self._consumer = consumer
        leaves = self._due.popleft()
        if self._sizes:
            # A view would keep the whole parcel alive, and share autograd's version counter with the others.
            pairs = zip(leaves, self._made, strict=True)
            return self._batch.rebuilt(
                [part.clone() if whole.nbytes > _SMALL else part.data for part, whole in pairs]
            )
        return self._batch.rebuilt(self._moved(n) if leaf is None else leaf for n, leaf in enumerate(leaves))

    def _moved(self, place: int) -> Any:
        """On the caller's stream, for a leaf that may hold tensors that `record_stream` cannot reach."""
        leaf = move(self._batch.leaves[place], self._uploader.device, pin=False)
        return self._uploader.format.of_tensor(leaf) if place in self._images else leaf


class _Work:
    """All that the device is to do for one parcel. Making this starts the gathering."""

    def __init__(self, uploader: Uploader, leaves: list[Any], images: list[int], batch_size: int) -> None:
        self._uploader, self._cargo, self._batch_size = uploader, Cargo(), batch_size
        self.jobs: list[Job] = []
        self.resident = False
        self._makers = [self._maker(leaf, place in images) for place, leaf in enumerate(leaves)]

    def run(self) -> list[Any]:
        """Each leaf on the device, or None for one that has to move itself."""
        uploader, cargo = self._uploader, self._cargo
        numbers = cargo.pack(pinned(cargo.nbytes)) if cargo.nbytes else None
        for job in self.jobs:
            job.wait()
        # A batch made ahead must not take on the mode that the caller happens to be in now.
        with torch.cuda.stream(uploader.stream), torch.inference_mode(False):
            if numbers is not None:
                cargo.data = upload(numbers, uploader.device)
            return [make() for make in self._makers]

    def _maker(self, leaf: Any, is_image: bool) -> _Maker:
        format = self._uploader.format
        if isinstance(leaf, Recipe):
            return self._kernels(format.of_recipe(leaf) if is_image else leaf)
        if not _is_plain(leaf):
            return lambda: None
        copy = self._copier(leaf)
        return (lambda: format.of_tensor(copy())) if is_image else copy

    def _copier(self, tensor: torch.Tensor) -> _Maker:
        cargo, device = self._cargo, self._uploader.device
        if self._uploader.fresh and tensor.is_pinned():
            return partial(upload, tensor, device)
        if tensor.nbytes <= _SMALL and tensor.is_contiguous():
            ticket = cargo.add(tensor)
            return lambda: cargo[ticket].clone()
        # Dimensions in the order in which they lie, so that a channels-last tensor stays one.
        order = tensor.dim_order()
        dense, back = tensor.permute(order).contiguous(), sorted(range(tensor.ndim), key=order.__getitem__)
        staged = pinned(tensor.nbytes)
        self._gather(partial(_copy_range, as_bytes(dense).numpy(), staged.numpy()), len(staged), len(staged))
        arranged = staged.view(dense.dtype).view(dense.shape).permute(back)
        return partial(upload, arranged, device)

    def _kernels(self, recipe: Recipe) -> _Maker:
        uploader, (source, (first, *rest)) = self._uploader, recipe
        device, resident = uploader.device, uploader.residence.find(source)
        if resident is None:
            source, first, copy = cut_out(source, first, pinned)
            self._gather(copy, len(source), source.data.nbytes)
        self.resident |= resident is not None
        launch = nvrtc.launcher(uploader.stream) if wants_fused() else None
        pixels, passes = source.data, []
        for window in (first, *rest):
            out = Images.packed(
                window.size, source.channels, window.planar, partial(_no_memory, window.dtype)
            )
            kernel = launch and cuda.prepare(source, window, out, self._cargo, launch)
            passes.append(
                (
                    kernel or torch_ops.prepare(source, window, out, self._cargo, self._at_once(source, out)),
                    out,
                )
            )
            source = out

        def make() -> torch.Tensor:
            data = upload(pixels, device) if resident is None else resident
            for kernel, out in passes:
                target = torch.empty(out.end, dtype=out.data.dtype, device=device)
                kernel(data, target)
                data = target
            return out.stacked(data)

        return make

    def _at_once(self, *images: Images) -> int:
        largest = max(int(some.sizes[0] @ some.sizes[1]) * some.channels * 4 for some in images)
        return max(self._batch_size, _TORCH_BYTES * len(images[0]) // max(largest, 1))

    def _gather(self, copy: Callable[[int, int], None], count: int, nbytes: int) -> None:
        self.jobs += self._uploader.runner.share(copy, count, round(nbytes / _PART))


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is not torch.Tensor or not leaf.is_cpu or leaf.layout != torch.strided:
        return False
    return not (leaf.requires_grad or leaf.is_nested or leaf.is_quantized or leaf.is_conj() or leaf.is_neg())


def _copy_range(source: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    out[first:last] = source[first:last]


def _no_memory(dtype: torch.dtype, count: int) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")
