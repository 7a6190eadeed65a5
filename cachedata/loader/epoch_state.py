"""One pass over a loader: what decides its batches, and which of them have been delivered."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ..batching.batch import Task
from ..errors import CacheError
from ..runtime import machine, rng, turns
from ..transforms.batch_rng import combine
from .clock import Clock
from .restored_rng import GlobalRNG
from .samplers import Samplers

StateDict = dict[str, Any]
_END = object()
_OTHER_ORDER = (
    "This epoch cannot be resumed: the sampler does not repeat the batches that came before the state "
    "was saved.",
    "Make the loader with the sampler and the number of ranks that it had then. A sampler "
    "that draws as it goes needs seed=, and one with other state needs state_dict and load_state_dict. "
    "To give up the rest of the epoch, call set_epoch with the next one's number.",
)
_OTHER_ORDER_AFTER_CTRL_C = (
    "This epoch cannot go on: Ctrl-C stopped the sampler, which does not repeat its order.",
    "Start another epoch. To go on, a sampler that draws as it goes needs seed=, and one with other state "
    "needs state_dict and load_state_dict.",
)


class EpochSeed(NamedTuple):
    """The numbers that determine an epoch's batches, together with the generators."""

    epoch: int
    #: The last epoch that was named to the loader.
    announced: int
    #: From torch's generator, at `iter()`.
    drawn: int
    seed: int | None
    #: `Samplers.epoch` and `Samplers.told`, when the epoch began.
    sampler_epoch: int | None
    told: int
    #: Not 0 where `epoch` may be a number that an earlier run has used.
    branch: int

    def key(self, rank: str) -> int:
        if self.seed is None:
            # Not the running count: reseeding torch must repeat an epoch, as with PyTorch's DataLoader.
            return combine(self.drawn, self.announced, rank)
        return combine(self.seed, self.number, rank)

    @property
    def number(self) -> int:
        return combine(self.epoch, self.branch) if self.branch else self.epoch


class EpochState:
    """One epoch's random streams and delivered batches. Its `EpochSeed` is set at the first `next()`.

    `previous` is the epoch that was current at `iter()`, and the first `skip` batches count as delivered.
    """

    def __init__(
        self,
        samplers: Samplers,
        seed: int | None,
        cached: bool,
        global_rng: GlobalRNG,
        previous: "EpochState | None" = None,
        skip: int = 0,
    ) -> None:
        self.samplers, self.seed, self.cached, self.clock = samplers, seed, cached, Clock()
        self._global_rng, self._previous = global_rng, previous
        # Lightning drops the first iterator of a loader that it has asked for again.
        self.told_at_iter: int = previous.told_at_iter if previous and not previous.begun else samplers.told
        #: None if `iter()` made no draw, because an epoch was waiting to be resumed.
        self.drawn: int | None = None
        self.epoch_seed: EpochSeed | None = None
        self.complete = self._closed = self._resumed = False
        #: What the sampler draws from, and the dataset of a loader that has no cache.
        self._order_stream: AbstractContextManager[None] = turns.SHARED
        self.data_stream: AbstractContextManager[None] = turns.SHARED
        #: Whether the sampler, once torch's iterator is made, goes on to draw from the dataset's stream.
        self._joins_data_stream = False
        #: The states of the global generators and of the samplers, before those were read.
        self.start: tuple[tuple[Any, ...] | None, list[Any]] | None = None
        #: Delivered are the first `done` batches and, if they come in any order, those in `beyond`.
        self.done = skip
        self.beyond: set[int] = set()
        self._length: int | None = None
        self._loaded_witness: list[int] | None = None
        #: Batches by number: the last one delivered, those taken from the sampler, and those due next.
        self._last: tuple[int, Any] | None = None
        self._taken: deque[tuple[int, Any]] = deque()
        self._due = self._taken
        self._order: Iterator[Any] = iter(())
        #: How many batches the sampler has given, and whether it is being asked for one.
        self._pulled, self._pulling = 0, False
        #: Whether `remaining` goes on with the last order, and what it raises if a new one differs.
        self._keeps_order, self._other_order = False, _OTHER_ORDER

    @property
    def begun(self) -> bool:
        return self.epoch_seed is not None

    @property
    def witness(self) -> list[int] | None:
        """The last batch's number and checksum, by which a resumed epoch knows that its order is the same."""
        return [self._last[0], _checksum(self._last[1])] if self._last else self._loaded_witness

    def set_default_seed(self, seed: int | None) -> None:
        if self.seed is None:
            self.seed = seed

    def draw(self) -> None:
        """Draw once, as PyTorch's DataLoader does before its shuffle even when it has no use for it."""
        if self.drawn is None:
            self.drawn = 0
            if self.cached and (self.seed is None or self.samplers.generator is not None):
                with self._global_rng.stream():
                    self.drawn = rng.draw_seed(self.samplers.generator)

    def start_early(self) -> AbstractContextManager[None]:
        """Save the generators for a sampler that is read at `iter()`, and return what to read it under."""
        self.start = self._generators()
        return self._global_rng.stream()

    def forget_start(self) -> None:
        self.drawn = self.start = None

    def begin(self, epoch_seed: EpochSeed) -> None:
        stream = self._seeded_stream(epoch_seed) or self._global_rng.stream()
        if self.cached:
            self._order_stream = stream
        else:
            self.data_stream = stream
        self.start = self.start or self._generators()
        self.epoch_seed, self._resumed = epoch_seed, False

    def resume(self, state: StateDict) -> EpochSeed:
        """Begin as the rest of a saved epoch. The sampler repeats its order, and `remaining` skips."""
        samplers, seed = self.samplers, self.seed
        if state["rank"] == [machine.rank(), samplers.rank]:
            self._loaded_witness, seed = state["witness"], state["seed"]
        keys = "epoch", "announced", "drawn", "sampler_epoch", "told", "branch"
        epoch_seed = EpochSeed(seed=seed, **{key: state[key] for key in keys})
        samplers.rewind(epoch_seed.sampler_epoch, epoch_seed.told)
        self.drawn, self.done, self.beyond = state["drawn"], state["batches"], set(state["beyond"])
        self._global_rng.accept_reseeding()
        unseeded = self._global_rng.stream()
        start = state["globals_at_start"] and rng.decode_state(state["globals_at_start"])
        if state["held_at_start"] is not None:
            samplers.restore(state["held_at_start"])
        self.start = start or self._generators()[0], samplers.states()
        self._order_stream = self._seeded_stream(epoch_seed) or (rng.Stream(start) if start else unseeded)
        if not self.cached:
            if seed is None:
                self.data_stream = unseeded
            elif not state["begun"]:
                self.data_stream = self._order_stream
            elif (state["seed"], state["rank"][1]) == (seed, samplers.rank):
                self.data_stream = rng.Stream(rng.decode_state(state["globals"]))
            else:
                self.data_stream = rng.Stream(combine(epoch_seed.key(samplers.rank), self.done))
            self._joins_data_stream = not state["begun"]
        self.epoch_seed, self._resumed = epoch_seed, True
        return epoch_seed

    @contextmanager
    def making_torch_iterator(self) -> Iterator[None]:
        with self._order_stream if self._resumed and not self._keeps_order else self.data_stream:
            yield
        if self._joins_data_stream:
            self._order_stream = self.data_stream

    def get_globals(self) -> tuple[Any, ...] | None:
        """Return the global generators as this epoch sees them, or None if its seed determines them."""
        in_dataset = self.begun and not self.cached
        seed = self.seed if self.epoch_seed is None else self.epoch_seed.seed
        if seed is not None and not in_dataset:
            return None
        with self.data_stream if in_dataset else self._global_rng.stream():
            return rng.get_globals(self._torch_only())

    def remaining(self, order: Iterator[Any]) -> Iterator[Any]:
        """Yield the tasks or indices of the batches that have not been delivered."""
        if self._keeps_order:
            yield from [item for _, item in self._taken]
        else:
            self._order, self._pulled, self._pulling = order, 0, True
            self._taken.clear()
        witness = self._loaded_witness
        while True:
            self._pulling = True
            if (item := self.clock.timed("sampler", self._pull)) is _END:
                break
            number = self._pulled
            if witness and number == witness[0] and _checksum(item) != witness[1]:
                raise CacheError(*self._other_order)
            if wanted := number >= self.done and number not in self.beyond:
                self._taken.append((number, item))
            self._pulled, self._pulling = number + 1, False
            if wanted:
                yield item
        if witness and self._pulled <= witness[0]:
            raise CacheError(*self._other_order)
        self._pulling = False

    def release_generators(self) -> None:
        """Give back the global generators, wherever Ctrl-C has come."""
        for stream in (self._order_stream, self.data_stream):
            if isinstance(stream, rng.Stream):
                stream.leave()
        turns.give_up()

    def recover(self) -> None:
        """After Ctrl-C, make `remaining` yield again all that has not been delivered.

        An exception ends a generator for good. So if it came in the sampler, that repeats its order.
        """
        if self.epoch_seed is None or self.start is None:
            return
        self.beyond = {number for number in self.beyond if number >= self.done}
        waiting = sorted(dict((*self._due, *self._taken)).items())
        self._due = self._taken = deque(e for e in waiting if e[0] >= self.done and e[0] not in self.beyond)
        self._keeps_order = bool(self._pulled) and not self._pulling
        if not self._keeps_order:
            generators, held = self.start
            self.samplers.restore(held)
            self._order_stream = self._seeded_stream(self.epoch_seed) or rng.Stream(generators or 0)
            self._loaded_witness, self._other_order = self.witness, _OTHER_ORDER_AFTER_CTRL_C
            self._resumed = True

    def exhaust_sampler(self) -> None:
        """Let the sampler draw or count after its last batch. Torch's iterator gets there a step later."""
        with self.data_stream:
            if (item := self._pull()) is not _END:
                self._order = chain([item], self._order)

    def set_length(self, batches: int | None) -> None:
        """Set the number of batches, where nothing else tells which is the last."""
        self._length = batches

    def allow_any_order(self) -> None:
        """From now on, make a batch due only at `mark_arrived`."""
        self._due = deque()

    def mark_arrived(self, task: Task) -> None:
        if self._due is not self._taken:
            position = next(n for n, (_, item) in enumerate(self._taken) if item is task)
            self._due.append(self._taken[position])
            del self._taken[position]

    def advance(self) -> Any:
        """Count the batch that is due as done, and return its indices, or None if none is due."""
        if not self._due:
            return None
        number, item = self._due[0]
        self.beyond.add(number)
        self._last = self._due.popleft()
        while self.done in self.beyond:
            self.done += 1
            self.beyond.remove(self.done - 1)
        return _indices(item)

    def deliver(self, batch: Any) -> int:
        """Count a batch as delivered, and return the number of its samples."""
        if (indices := self.advance()) is None:  # From an iterable dataset.
            self.done += 1
        if self._length is not None:
            self.complete = self.done == self._length
        if not self.samplers.batched:
            return 1
        if indices is not None:
            return len(indices)
        most = self.samplers.order.batch_size
        return min(_size(batch) or most, most)

    def finish(self) -> None:
        self.complete = self.clock.completed = True

    def close(self) -> "EpochState | None":
        """Note that the iterator is gone. If it took one batch inside another epoch, return that epoch."""
        outer, self._previous, self._closed = self._previous, None, True
        under_way = outer and outer.begun and not (outer._closed or outer.complete)
        return outer if under_way and self.done == self.clock.batches == 1 else None

    def _pull(self) -> Any:
        with self._order_stream:
            return next(self._order, _END)

    def _generators(self) -> tuple[tuple[Any, ...] | None, list[Any]]:
        with self._global_rng.stream():
            torch_only = self.samplers.torch_sampler is not None
            return rng.get_globals(torch_only) if self.seed is None else None, self.samplers.states()

    def _seeded_stream(self, epoch_seed: EpochSeed) -> rng.Stream | None:
        """Return what the sampler draws from under a seed and, where there is no cache, the dataset too."""
        if epoch_seed.seed is None:
            return None
        if not self.cached and self.samplers.rank != "0" and self.samplers.shards_alone:
            return rng.Stream(epoch_seed.key(self.samplers.rank))
        # Ranks share the shuffle, since a sampler may count on that to shard the data.
        return rng.Stream(combine(epoch_seed.seed, epoch_seed.number), self._torch_only())

    def _torch_only(self) -> bool:
        return self.cached and self.samplers.torch_sampler is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_order": iter(()), "_previous": None}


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
