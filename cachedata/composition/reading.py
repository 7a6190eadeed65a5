"""Answers `cached[i]` while a loader is inside a dataset that holds the cache."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..batching.batch import Task
from ..kernels.runner import Runner
from ..runtime import turns
from .composition import INDEX_BITS, Composition
from .member_batches import member_batch
from .structure import Member

_initial_seed = torch.default_generator.initial_seed


class _Thread(threading.local):
    reader: "Reader | None" = None


this_thread = _Thread()


@contextmanager
def _answered_by(reader: "Reader | None") -> Iterator[None]:
    outer = this_thread.reader
    try:
        this_thread.reader = reader
        yield
    finally:
        this_thread.reader = outer


class Reader:
    """One batch's reads. A sample is the same whether it is `ready` or is made when it is asked for."""

    def __init__(
        self, composition: Composition, task: Task, runner: Runner, ready: dict[tuple[int, int], Any]
    ) -> None:
        self._composition, self._task, self._runner, self._ready = composition, task, runner, ready
        self._numbers = composition.numbers()
        #: The place of the next read, as `MemberBatches.finish` counts, and how far on the one after it is.
        self._place, self._stride = 0, len(task.indices)
        self._made: list[tuple[int, int]] = []
        self._missed = False
        self._seed = 0

    def samples(self, batched: bool) -> Any:
        """Run the dataset, as torch's loader would. The caller has seeded the global generators."""
        dataset, indices = self._composition.source, self._task.indices
        indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
        self._seed, samples = _initial_seed(), []
        with _answered_by(self):
            if batched and self._composition.has_getitems:
                self._stride = 1  # Nothing tells which sample a read is for.
                samples = dataset.__getitems__(indices)
            else:
                for self._place, index in enumerate(indices):
                    turns.note_progress()
                    samples.append(dataset[index])
        if self._missed or self._ready:
            places, made = np.array(self._made, np.int64).reshape(-1, 2).T
            reads = np.zeros((places.max(initial=0) // len(indices) + 1, len(indices)), np.int64)
            reads.flat[places] = made
            self._composition.remember(indices, reads)
        self._ready.clear()
        return samples

    def sample(self, cached: Member, index: Any) -> Any:
        composition, number = self._composition, self._numbers.get(id(cached))
        if (
            number is None
            or (pipeline := cached._pipeline) is not composition.pipelines[number]
            or _initial_seed() != self._seed
            or (composition.may_write and cached._may_have_changed((index,)))
        ):
            return _as_written(cached, index)
        if type(index) is not int or not 0 <= index < pipeline.length:
            if pipeline.normalize_indices([index]) is None:
                return _as_written(cached, index)
            index = int(index) % pipeline.length
        self._made.append(key := (self._place, index + (number + 1 << INDEX_BITS)))
        self._place += self._stride
        if key in self._ready:
            return self._ready.pop(key)
        self._missed = True
        nth, row = divmod(key[0], len(self._task.indices))
        with _answered_by(None):
            batch = member_batch(
                composition, self._task, nth, np.array([row]), np.array(key[1:]), self._runner
            )
            return batch.launch().samples()[0]


def _as_written(cached: Member, index: Any) -> Any:
    with _answered_by(None):
        return cached._for_reading((index,)).sample(index)
