"""Finishes batches on a GPU: gathers into pinned memory, uploads, and runs the last kernels on a side stream.

Four waits order all this:
- an upload is queued only after the threads that fill its pinned memory have finished;
- the caller's stream waits for the parcel's event;
- `record_stream` keeps a batch's memory from the side stream until the caller's stream has done with it;
- the host waits when it is many parcels ahead of the caller's stream, which bounds the memory in flight.

Pinned memory is never refilled. It goes back to torch's allocator, which holds it until its copy has ended.
"""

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

#: Small batches are made several at a time, up to this many bytes: their cost is all in launches and Python.
JOINED_BYTES = 32 << 20
#: A field of up to this many bytes travels with the parameters.
_SMALL = 1 << 20
#: Bytes for each gathering thread. More parts cost the training loop more turns at the GIL.
_PART = 4 << 20
#: How many parcels the host may hand over that the caller's stream has not reached.
_LEAD = 4

_Maker = Callable[[], Any]


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, because torch's allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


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
        self._handed: deque[torch.cuda.Event] = deque()

    def __call__(self, batch: Any) -> "GpuParcel":
        return GpuParcel(self, *(batch if isinstance(batch, Joined) else (batch, [])))

    def keep_pace(self, consumer: torch.cuda.Stream) -> None:
        self._handed.append(consumer.record_event())
        if len(self._handed) > _LEAD:
            self._handed.popleft().synchronize()


class GpuParcel:
    def __init__(self, uploader: Uploader, batch: Any, sizes: list[int]) -> None:
        self._uploader, self._sizes, self.count = uploader, sizes, len(sizes) or 1
        self._batch = Structure(batch)
        self._images = uploader.format.images(self._batch)
        self._work: _Work | None = _Work(uploader, self._batch.leaves, self._images)
        self.gathers = bool(self._work.jobs)
        self._consumer: torch.cuda.Stream | None = None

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
            made = _Work(uploader, self._batch.leaves, self._images).run()
        self._ready = uploader.stream.record_event()
        self._tensors = [tensor for tensor in made if tensor is not None]
        self._late = len(self._tensors) < len(made)
        self._due = deque(zip(*map(self._split, made), strict=True) if self._sizes else [made])

    def _split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        # Views share one version counter: changing a batch would spoil autograd's use of its neighbours.
        with torch.inference_mode(False):
            return [part.data for part in tensor.split_with_sizes(self._sizes)]

    def receive(self) -> Any:
        uploader = self._uploader
        consumer = torch.cuda.current_stream(uploader.device)
        if self._consumer is None or consumer != self._consumer:
            consumer.wait_event(self._ready)
            for tensor in self._tensors:
                tensor.record_stream(consumer)
            uploader.keep_pace(consumer)
            self._consumer = consumer
        leaves = self._due.popleft()
        if self._late:
            leaves = [self._moved(place) if leaf is None else leaf for place, leaf in enumerate(leaves)]
        return self._batch.rebuilt(leaves)

    def _moved(self, place: int) -> Any:
        """On the caller's stream, for a leaf that may hold tensors that `record_stream` cannot reach."""
        leaf = move(self._batch.leaves[place], self._uploader.device, pin=False)
        return self._uploader.format.of_tensor(leaf) if place in self._images else leaf


class _Work:
    """All that the device is to do for one parcel. Making this starts the gathering."""

    def __init__(self, uploader: Uploader, leaves: list[Any], images: list[int]) -> None:
        self._uploader, self._cargo = uploader, Cargo()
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
        # Dimensions in the order in which they lie, so that a channels-last tensor stays one.
        order = list(range(tensor.ndim)) if tensor.is_contiguous() else list(tensor.dim_order())
        dense, back = tensor.permute(order).contiguous(), sorted(range(tensor.ndim), key=order.__getitem__)
        if tensor.nbytes <= _SMALL:
            ticket = cargo.add(dense)
            return lambda: cargo[ticket].permute(back).clone()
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
            passes.append((kernel or torch_ops.prepare(source, window, out, self._cargo), out))
            source = out

        def make() -> torch.Tensor:
            data = upload(pixels, device) if resident is None else resident
            for kernel, out in passes:
                target = torch.empty(out.end, dtype=out.data.dtype, device=device)
                kernel(data, target)
                data = target
            return out.stacked(data)

        return make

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
