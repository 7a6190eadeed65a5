"""One pass over a loader: what decides its batches, and which of them have been handed over."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ..batching.batch import Task
from ..errors import CacheError
from ..runtime import rng
from ..transforms.batch_rng import combine
from .clock import Clock
from .samplers import Samplers

_END = object()


class EpochSeed(NamedTuple):
    """What an epoch's batches follow from, beside the generators."""

    epoch: int
    #: The last epoch that was named to the loader.
    announced: int
    #: From torch's generator, at `iter()`.
    drawn: int
    seed: int | None
    sampler_epoch: int | None
    told: int
    #: Not 0 where `epoch` may be a number that an earlier run has used.
    branch: int

    def key(self, rank: str) -> int:
        if self.seed is None:
            # Not the running count: reseeding torch must repeat an epoch, as it does under the stock loader.
            return combine(self.drawn, self.announced, rank)
        return combine(self.seed, self._number, rank)

    def shuffle(self, torch_only: bool) -> rng.Stream | None:
        # Ranks share the shuffle, since a sampler may count on that to shard the data.
        return None if self.seed is None else rng.Stream(combine(self.seed, self._number), torch_only)

    @property
    def _number(self) -> int:
        return combine(self.epoch, self.branch) if self.branch else self.epoch


class EpochState:
    """Made at `iter()`. The course fills it in at the first `next()`."""

    def __init__(self, samplers: Samplers, seed: int | None, cached: bool) -> None:
        self.samplers, self.seed, self.cached = samplers, seed, cached
        self.told_at_first = samplers.told
        #: None if `iter()` made no draw, because an epoch was waiting to be resumed.
        self.drawn: int | None = None
        self.epoch_seed: EpochSeed | None = None
        #: The trip that was current at `iter()`, and whether this one's iterator is gone.
        self.previous: EpochState | None = None
        self.left = False
        self.clock = Clock()
        #: What the sampler draws from, and the dataset of a loader that has no cache.
        self.order_stream: AbstractContextManager[None] = nullcontext()
        self.data_stream: AbstractContextManager[None] = nullcontext()
        #: Whether the sampler, once torch's iterator is made, goes on to draw from the dataset's stream.
        self.joins_data_stream = False
        #: The global and the held generators, before the sampler was read.
        self.start: tuple[tuple[Any, ...] | None, list[Any]] | None = None
        #: Handed over are the first `done` batches and, if they come in any order, those in `beyond`.
        self.done = 0
        self.beyond: set[int] = set()
        self.complete = False
        #: The number of batches, where nothing else tells which is the last.
        self.length: int | None = None
        #: The number and checksum of a batch, by which a resumed epoch knows that its order is the same.
        self.witness: list[int] | None = None
        self._last: tuple[int, Any] | None = None
        self._taken: deque[tuple[int, Any]] = deque()
        self._due = self._taken
        self._order: Iterator[Any] = iter(())

    def remaining(self, order: Iterator[Any]) -> Iterator[Any]:
        """The tasks or indices of the batches that have not been handed over."""
        number, skipped, beyond, witness = 0, self.done, set(self.beyond), self.witness
        self._order = order
        while (item := self.clock.timed("sampler", self._pull)) is not _END:
            if witness and number == witness[0] and _checksum(item) != witness[1]:
                raise _other_order()
            if number >= skipped and number not in beyond:
                self._taken.append((number, item))
                yield item
            number += 1
        if witness and number <= witness[0]:
            raise _other_order()

    def finish_order(self) -> None:
        """A sampler may draw or count after its last batch, and torch's iterator gets there a step later."""
        with self.data_stream:
            if (item := self._pull()) is not _END:
                self._order = chain([item], self._order)

    def in_any_order(self) -> None:
        """From now on a batch is due only when it has `arrived`."""
        self._due = deque()

    def arrived(self, task: Task) -> None:
        if self._due is not self._taken:
            place = next(place for place, (_, item) in enumerate(self._taken) if item is task)
            self._due.append(self._taken[place])
            del self._taken[place]

    def hand_over(self) -> Any:
        """Counts the batch that is due, and returns its indices. None if there was none."""
        if not self._due:
            return None
        number, item = self._last = self._due.popleft()
        self.beyond.add(number)
        while self.done in self.beyond:
            self.beyond.remove(self.done)
            self.done += 1
        return _indices(item)

    def count(self, batch: Any) -> int:
        """Notes that a batch is handed over, and returns the number of its samples."""
        if (indices := self.hand_over()) is None:  # From an iterable dataset.
            self.done += 1
        if self.length is not None:
            self.complete = self.done == self.length
        if not self.samplers.batched:
            return 1
        if indices is not None:
            return len(indices)
        most = self.samplers.order.batch_size
        return min(_size(batch) or most, most)

    def latest_witness(self) -> list[int] | None:
        return [self._last[0], _checksum(self._last[1])] if self._last else self.witness

    def _pull(self) -> Any:
        with self.order_stream:
            return next(self._order, _END)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_order": iter(()), "previous": None}


def _indices(item: Any) -> Any:
    return item.indices if type(item) is Task else item


def _size(batch: Any) -> int | None:
    """Return the length of the first tensor. It runs for every batch, so it builds no tree."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim and not batch.is_nested else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if type(batch) in (list, tuple) else ()
    return next(filter(None, map(_size, parts)), None)


def _checksum(item: Any) -> int:
    try:
        return zlib.crc32(np.array(_indices(item), np.int64).tobytes())
    except (TypeError, ValueError, OverflowError):  # Keys that only the dataset understands.
        return 0


def _other_order() -> CacheError:
    return CacheError(
        "This epoch cannot be resumed: the sampler does not repeat the batches that came before the state "
        "was saved.\nMake the loader with the sampler and the number of ranks that it had then. A sampler "
        "that draws as it goes needs seed=, and one with other state needs state_dict and load_state_dict. "
        "To give up the rest of the epoch, call set_epoch with the next one's number."
    )
