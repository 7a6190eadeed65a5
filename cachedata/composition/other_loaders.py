"""Batches for torch's own loader, which reads a ConcatDataset or a wrapper one sample at a time.

Its first read of a cache for a batch has the others made too. What is not among those is made as written.
"""

from collections import defaultdict, deque
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..batching.batch import Task
from ..introspect.objects import ABSENT
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..runtime import rng
from ..runtime.log import ignoring_errors
from ..transforms.batch_rng import combine
from .composition import INDEX_BITS, Composition
from .member_batches import MemberBatches
from .structure import Member

#: Fewer samples are made as fast one by one.
_FEWEST = 2


class _Fetching:
    """One epoch of a composition, in one process."""

    def __init__(self, composition: Composition) -> None:
        self._composition, self._buffers = composition, BufferPool()
        self._members = set(map(id, composition.members))
        self._numbers: dict[int, int] = {}
        #: The batch's list of indices, and a copy: a sampler may refill one list.
        self._indices: tuple[Any, list[Any]] = None, []
        self._ready: dict[int, deque[Any]] = {}
        self._seed = 0

    def sample(self, cached: Member, index: int, indices: list[Any]) -> Any:
        if id(cached) not in self._members:
            return ABSENT
        if indices is not self._indices[0] or indices != self._indices[1]:
            self._indices, self._ready = (indices, indices.copy()), {}
            self._make(indices)
        number = self._numbers.get(id(cached))
        if number is None or cached._pipeline is not self._composition.pipelines[number]:
            return ABSENT
        waiting = self._ready.get(index + (number + 1 << INDEX_BITS))
        return waiting.popleft() if waiting and torch.initial_seed() == self._seed else ABSENT

    def _make(self, indices: list[Any]) -> None:
        composition = self._composition
        # Each member is checked when it is read, and what was made from an old pipeline is not handed out.
        composition.pipelines = [member._pipeline for member in composition.members]
        self._numbers, self._seed = composition.numbers(), torch.initial_seed()
        if not self._numbers:
            return
        batches = MemberBatches(
            composition, Task(indices, combine(rng.draw_seed()), 0), Runner(self._buffers)
        )
        batches.launch()
        ready: dict[int, deque[Any]] = defaultdict(deque)
        for (_, read), sample in batches.finish()[0].items():
            ready[read].append(sample)
        self._ready = ready


#: By torch's fetcher, of which each epoch has a new one in each worker.
_epochs: "WeakKeyDictionary[Any, _Fetching | None]" = WeakKeyDictionary()


def made_ahead(cached: Member, index: Any, fetch: FrameType) -> Any:
    """Return the sample, or ABSENT. `fetch` is the frame in which torch's loader is reading a batch."""
    variables = fetch.f_locals
    fetcher, indices = variables["self"], variables.get("possibly_batched_index")
    if type(indices) is not list or len(indices) < _FEWEST or not isinstance(indices[0], int | np.integer):
        return ABSENT
    if fetcher not in _epochs:
        _epochs[fetcher] = None
        with ignoring_errors("looking for the caches in a loader's dataset"):
            if fetcher.auto_collation and (composition := Composition.of(fetcher.dataset)):
                _epochs[fetcher] = _Fetching(composition)
    if type(index) is torch.Tensor and not index.ndim:  # From a Subset of `randperm`.
        index = index.item()
    is_position = (type(index) is int or isinstance(index, np.integer)) and 0 <= index < 1 << INDEX_BITS
    epoch = _epochs[fetcher]
    return epoch.sample(cached, int(index), indices) if epoch and is_position else ABSENT
