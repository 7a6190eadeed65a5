"""Batches that a GPU finishes on its side stream.

Four waits order that:
- `DeviceTransfer.run` queues an upload only after the threads that fill its pinned memory have finished;
- the caller's stream waits for the batch's event;
- `record_stream` keeps a batch's memory from the side stream until the caller's stream has done with it;
- the host waits when it is several batches ahead of the caller's stream, which bounds the memory in flight.
"""

import sys
from collections import deque
from contextlib import suppress
from typing import Any

import torch

from ..batching.batch import JoinedBatches, JoinLimits
from ..kernels.runner import Runner
from ..records.layout import Store
from . import streams
from .clock import LOOP, Clock
from .device import move
from .device_cache import DeviceCache
from .device_transfer import Context, DeviceTransfer
from .formats import Format
from .movable import movable_parts

#: How many batches the host may deliver that the caller's stream has not reached.
_LEAD = 4
_JOINED_BATCHES = 128


class Gpu:
    """What a loader keeps on one GPU from epoch to epoch. `resident` is the loader's argument."""

    def __init__(self, device: torch.device, store: Store | None, resident: bool | None) -> None:
        self.device = device
        self.device_cache = DeviceCache(store, device, resident)
        #: Running out of memory ends the joining.
        self.join = JoinLimits(nbytes, _JOINED_BATCHES) if (nbytes := streams.joined_bytes(device)) else None
        #: The clock of the epoch under way.
        self.clock = Clock()
        self._delivered = 0
        self._marks: deque[tuple[int, torch.cuda.Event]] = deque()

    def pack(self, batch: Any, runner: Runner, format: Format, fresh: bool = False) -> "GpuPendingBatch":
        batch, sizes = batch if isinstance(batch, JoinedBatches) else (batch, [])
        step = self.clock.seconds[LOOP] / max(1, self.clock.batches)
        context = Context(self.device, self.device_cache, runner, format, fresh, step * max(1, len(sizes)))
        return GpuPendingBatch(self, context, batch, sizes)

    def keep_pace(self, consumer: torch.cuda.Stream, batches: int) -> None:
        while self._marks and self._marks[0][0] <= self._delivered - _LEAD:
            # It is the caller's own work that the host waits for here.
            self.clock.timed(LOOP, self._marks.popleft()[1].synchronize)
        self._marks.append((self._delivered, consumer.record_event()))
        self._delivered += batches


class GpuPendingBatch:
    """A `PendingBatch` for a GPU. With no room to make it ahead, each batch is made alone, when it is due."""

    def __init__(self, gpu: Gpu, context: Context, batch: Any, sizes: list[int]) -> None:
        self._gpu, self._context, self._sizes, self.count = gpu, context, sizes, len(sizes) or 1
        self._batch = movable_parts(batch, context.runner.defers)
        self._images = context.format.images(self._batch)
        self._transfer = self._plan(self._batch.leaves) if gpu.join or not sizes else None
        self.gathers = bool(self._transfer and self._transfer.jobs)
        self._sent: _Sent | None = None
        self._received = 0

    def send(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            with suppress(torch.OutOfMemoryError):
                self._sent = _Sent(self._gpu, self._run(transfer), self._sizes)

    def receive(self) -> Any:
        number, self._received = self._received, self._received + 1
        leaves = None
        if self._sent is not None:
            with suppress(torch.OutOfMemoryError):
                leaves = self._sent.take(number)
        if leaves is None:
            self._sent, self._gpu.join = None, None
            leaves = _Sent(self._gpu, self._run(self._plan(self._leaves_of(number))), []).take(0)
        leaves = [self._move(index) if leaf is None else leaf for index, leaf in enumerate(leaves)]
        return self._batch.unflatten(leaves)

    def _plan(self, leaves: list[Any]) -> DeviceTransfer:
        return DeviceTransfer(self._context, leaves, self._images, max(self._sizes, default=sys.maxsize))

    def _run(self, transfer: DeviceTransfer) -> list[Any]:
        device_cache = self._gpu.device_cache
        if not transfer.reads_resident:
            return transfer.run()
        if device_cache.data is not None:
            with suppress(torch.OutOfMemoryError):
                return transfer.run()
            device_cache.evict()
        return self._plan(transfer.leaves).run()

    def _leaves_of(self, number: int) -> list[Any]:
        leaves = self._batch.leaves
        if not self._sizes:
            return leaves
        part = slice(sum(self._sizes[:number]), sum(self._sizes[: number + 1]))
        return [leaf[part] if isinstance(leaf, torch.Tensor) else leaf.part(part) for leaf in leaves]

    def _move(self, index: int) -> Any:
        """Move a leaf on the caller's stream, since it may hold tensors that `record_stream` cannot reach."""
        leaf = move(self._batch.leaves[index], self._gpu.device, pin=False)
        return self._context.format.of_tensor(leaf) if index in self._images else leaf


class _Sent:
    """Leaves that the side stream has just been told to make."""

    def __init__(self, gpu: Gpu, leaves: list[Any], sizes: list[int]) -> None:
        self._gpu, self._leaves = gpu, leaves
        self._ready = streams.side_stream(gpu.device).record_event()
        splits = [leaf.split_with_sizes(sizes) for leaf in leaves] if sizes else []
        self._parts = list(zip(*splits, strict=True))
        self._consumer: torch.cuda.Stream | None = None

    def take(self, number: int) -> list[Any]:
        consumer = torch.cuda.current_stream(self._gpu.device.index)
        if self._consumer is None or consumer != self._consumer:
            consumer.wait_event(self._ready)
            for leaf in self._leaves:
                if leaf is not None:
                    leaf.record_stream(consumer)
            self._gpu.keep_pace(consumer, len(self._parts) or 1)
            self._consumer = consumer
        # A view would keep the other batches alive, reach them through `resize_`, and be saved with them.
        return [part.clone() for part in self._parts[number]] if self._parts else self._leaves
