"""Hands over batches that a GPU finishes on its side stream.

Four waits order that:
- `DeviceTransfer.run` queues an upload only after the threads that fill its pinned memory have finished;
- the caller's stream waits for the parcel's event;
- `record_stream` keeps a batch's memory from the side stream until the caller's stream has done with it;
- the host waits when it is several batches ahead of the caller's stream, which bounds the memory in flight.
"""

import contextlib
import sys
from collections import deque
from itertools import accumulate
from typing import Any

import torch

from ..batching.batch import Joined, Joining
from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..records.layout import Store
from . import streams
from .clock import LOOP, Clock
from .device import move
from .device_cache import DeviceCache
from .device_transfer import DeviceTransfer, Setting
from .formats import Format
from .movable import movable_parts

#: How many batches the host may hand over that the caller's stream has not reached.
_LEAD = 4

_JOINED_BATCHES = 128


class Gpu:
    """What a loader keeps on one GPU from epoch to epoch. `resident` is the loader's argument."""

    def __init__(self, device: torch.device, store: Store | None, resident: bool | None) -> None:
        self.device = device
        self.device_cache = DeviceCache(store, device, resident)
        #: Running out of memory ends the joining.
        self.join = Joining(nbytes, _JOINED_BATCHES) if (nbytes := streams.joined_bytes(device)) else None
        #: That of the epoch under way.
        self.clock = Clock()
        self._handed = 0
        self._marks: deque[tuple[int, torch.cuda.Event]] = deque()

    def pack(self, batch: Any, runner: Runner, format: Format, fresh: bool = False) -> "GpuPendingBatch":
        batch, sizes = batch if isinstance(batch, Joined) else (batch, [])
        step = self.clock.seconds[LOOP] / max(1, self.clock.batches)
        setting = Setting(self.device, self.device_cache, runner, format, fresh, step * max(1, len(sizes)))
        return GpuPendingBatch(self, setting, batch, sizes)

    def keep_pace(self, consumer: torch.cuda.Stream, batches: int) -> None:
        while self._marks and self._marks[0][0] <= self._handed - _LEAD:
            # It is the caller's own work that the host waits for here.
            self.clock.timed(LOOP, self._marks.popleft()[1].synchronize)
        self._marks.append((self._handed, consumer.record_event()))
        self._handed += batches


class GpuPendingBatch:
    """If there is no room to make it ahead, each of its batches is made alone, when it is due."""

    def __init__(self, gpu: Gpu, setting: Setting, batch: Any, sizes: list[int]) -> None:
        self._gpu, self._setting, self._sizes, self.count = gpu, setting, sizes, len(sizes) or 1
        self._batch = movable_parts(batch, setting.runner.defers)
        self._images = setting.format.images(self._batch)
        self._work = self._planned(self._batch.leaves) if gpu.join or not sizes else None
        self.gathers = bool(self._work and self._work.jobs)
        self._sent: _Sent | None = None
        self._received = 0

    def send(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._sent = _Sent(self._gpu, self._made(work), self._sizes)

    def receive(self) -> Any:
        number, self._received = self._received, self._received + 1
        leaves = None
        if self._sent is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                leaves = self._sent.take(number)
        if leaves is None:
            self._sent, self._gpu.join = None, None
            leaves = _Sent(self._gpu, self._made(self._planned(self._leaves_of(number))), []).take(0)
        return self._batch.unflatten(
            [self._moved(n) if leaf is None else leaf for n, leaf in enumerate(leaves)]
        )

    def _planned(self, leaves: list[Any]) -> DeviceTransfer:
        return DeviceTransfer(self._setting, leaves, self._images, max(self._sizes, default=sys.maxsize))

    def _made(self, work: DeviceTransfer) -> list[Any]:
        device_cache = self._gpu.device_cache
        if not work.reads_resident:
            return work.run()
        if device_cache.data is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                return work.run()
            device_cache.evict()
        return self._planned(work.leaves).run()

    def _leaves_of(self, number: int) -> list[Any]:
        if not self._sizes:
            return self._batch.leaves
        part = slice(*[0, *accumulate(self._sizes)][number : number + 2])
        return [
            leaf.part(part) if isinstance(leaf, PendingImages) else leaf[part] for leaf in self._batch.leaves
        ]

    def _moved(self, place: int) -> Any:
        """On the caller's stream, for a leaf that may hold tensors that `record_stream` cannot reach."""
        leaf = move(self._batch.leaves[place], self._gpu.device, pin=False)
        return self._setting.format.of_tensor(leaf) if place in self._images else leaf


class _Sent:
    """Leaves that the side stream has just been told to make."""

    def __init__(self, gpu: Gpu, leaves: list[Any], sizes: list[int]) -> None:
        self._gpu, self._leaves = gpu, leaves
        self._ready = streams.side_stream(gpu.device).record_event()
        self._parts = (
            list(zip(*(leaf.split_with_sizes(sizes) for leaf in leaves), strict=True)) if sizes else []
        )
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
