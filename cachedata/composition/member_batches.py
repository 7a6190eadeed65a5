"""The samples that one batch reads from a composition's members, with their images in the batch's order."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from ..batching.batch import Batch, Group, Task
from ..batching.field_batch import FieldBatch, StepFailed
from ..kernels.buffers import BufferPool
from ..kernels.interleaved import InterleavedImages
from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..kernels.threads import Job
from ..runtime.log import ignoring_errors
from ..transforms.batch_rng import shifted_key
from .composition import INDEX_BITS, Composition
from .stacking import Stack

#: A sample's later reads draw as if they came this far on in the epoch.
_BEYOND_THE_EPOCH = 1 << 44


class Part(NamedTuple):
    """One member's share of the samples' `nth` reads. `rows` are their positions in the whole batch."""

    nth: int
    rows: np.ndarray
    reads: np.ndarray
    batch: Batch


class _Field(NamedTuple):
    rows: np.ndarray
    field: FieldBatch
    pending: PendingImages


def member_batch(
    composition: Composition, task: Task, nth: int, rows: np.ndarray, reads: np.ndarray, runner: Runner
) -> Batch:
    """Return the batch for some reads of one member. A read draws the same in whichever batch it is made."""
    number = (int(reads[0]) >> INDEX_BITS) - 1
    key = shifted_key(task.key, composition.starts[number])
    positions: Any = rows + (task.position + nth * _BEYOND_THE_EPOCH)
    return Batch(composition.pipelines[number], Task(reads % (1 << INDEX_BITS), key, positions), runner)


class MemberBatches:
    """A batch for each member. A read that fails here is left out, to fail when the dataset asks for it."""

    def __init__(self, composition: Composition, task: Task, runner: Runner) -> None:
        self._runner, self._count = runner, len(task.indices)
        self.parts: list[Part] = []
        for nth, reads in enumerate(composition.predict(task.indices)):
            numbers = reads >> INDEX_BITS
            for number in np.flatnonzero(np.bincount(numbers)[1:]) + 1:
                rows = np.flatnonzero(numbers == number)
                with ignoring_errors("looking samples up ahead"):
                    batch = member_batch(composition, task, nth, rows, reads[rows], runner)
                    self.parts.append(Part(nth, rows, reads[rows], batch))
        self._started: list[tuple[torch.Tensor, list[Job], list[_Field]]] = []
        #: Those of the fields whose last kernels are started here, by what they must share to share a buffer.
        self._deferred: dict[Any, list[_Field]] = defaultdict(list)
        self._defer()

    def groups(self) -> Iterator[tuple[Part, Group]]:
        return ((part, group) for part in self.parts for group in part.batch.groups)

    def _defer(self) -> None:
        for part, group in self.groups():
            for ordinal, field in enumerate(group.fields.values()):
                with suppress(StepFailed):  # The member's batch meets it again, and deals with it.
                    field.lower(self._runner)
                    if field.bytes_each() is not None and (lowered := field.lower(self._runner)):
                        pending = lowered.pending
                        kind = pending.shape[1:], pending.dtype, pending.last_window.planar
                        entry = _Field(part.rows[group.members], field, pending)
                        self._deferred[part.nth, ordinal, *kind].append(entry)

    def leave_kernels(self) -> None:
        """Make the groups collate to PendingImages."""
        deferring = Runner(BufferPool(), defers=True)
        for _, field, _ in (entry for entries in self._deferred.values() for entry in entries):
            if lowered := field.lower(deferring):
                field.start(lowered, deferring)

    def launch(self) -> None:
        self.leave_kernels()
        for fields in self._deferred.values():
            if fields[0].pending.dtype != torch.bfloat16:  # Numpy lacks it.
                images = InterleavedImages([(each.rows, each.pending) for each in fields], self._count)
                self._started.append((*images.launch(self._runner), fields))
        parts, self.parts = self.parts, []
        for part in parts:
            with ignoring_errors("starting samples ahead"):
                part.batch.launch()
                self.parts.append(part)

    def finish(self) -> tuple[dict[tuple[int, int], Any], list[Stack]]:
        """Return the samples by place and read, and their images' buffers. Nothing else then refers to them.

        The place of the nth read of a batch's kth sample is `n * len(batch) + k`.
        """
        stacks, samples = [], dict[tuple[int, int], Any]()
        for buffer, jobs, fields in self._started:
            for job in jobs:
                job.wait()
            stacks.append(stack := Stack(buffer))
            for rows, field, _ in fields:
                values = [stack.rows[row] for row in rows.tolist()]
                if field.state.spec and field.state.spec.type == "image":
                    values = [value.as_subclass(tv_tensors.Image) for value in values]
                field.state.values = values
        for nth, rows, reads, batch in self.parts:
            with ignoring_errors("making samples ahead"):
                keys = zip((rows + nth * self._count).tolist(), reads.tolist(), strict=True)
                samples.update(zip(keys, batch.samples(), strict=True))
        self.parts, self._started, self._deferred = [], [], {}
        return samples, stacks
