"""Batches that the CPU finishes, for a loader that changes their format or moves them with plain copies."""

from typing import Any

import torch

from ..kernels.interleaved import InterleavedImages
from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..kernels.threads import Job
from .device import move
from .formats import Format
from .movable import movable_parts


class HostPendingBatch:
    count, gathers = 1, False

    def __init__(self, batch: Any, runner: Runner, format: Format, device: torch.device, pin: bool) -> None:
        self._batch, self._device, self._pin = movable_parts(batch, runner.defers), device, pin
        self._jobs: list[Job] = []
        leaves, images = self._batch.leaves, format.images(self._batch)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, PendingImages):
                pending = format.of_pending(leaf) if index in images else leaf
                out, jobs = runner.launch(pending.source, pending.passes)
                leaves[index] = pending.stacked(out, out.data)
                self._jobs += jobs
            elif isinstance(leaf, InterleavedImages):
                leaves[index], jobs = (format.of_interleaved(leaf) if index in images else leaf).launch(
                    runner
                )
                self._jobs += jobs
            elif index in images:
                leaves[index] = format.of_tensor(leaf)

    def send(self) -> None:
        """Do nothing: the kernels are running already."""

    def receive(self) -> Any:
        for job in self._jobs:
            job.wait()
        leaves = self._batch.leaves
        if self._pin or self._device.type != "cpu":
            leaves = [move(leaf, self._device, self._pin) for leaf in leaves]
        return self._batch.unflatten(leaves)
