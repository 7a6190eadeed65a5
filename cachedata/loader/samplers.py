"""What a loader's order depends on, apart from the global generators: its samplers' epoch and generators."""

import copy
import numbers
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..errors import CacheError
from ..runtime import rng

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Samplers:
    """Those of one loader. `order` yields a list of indices for each batch, or one index if not `batched`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.batched = loader.batch_sampler is not None
        self._sampler: Any = loader.sampler
        self.order: Any = loader.batch_sampler if self.batched else loader.sampler
        self.generator = loader.generator

    @property
    def rank(self) -> str:
        return str(self._attribute("rank") or 0)

    @property
    def torchs_own(self) -> Any:
        """The sampler of indices, if it is one of torch's, batched by torch or not at all."""
        inner = self.order.sampler if type(self.order) is BatchSampler else self.order
        is_torchs = type(inner).__module__.startswith("torch.utils.data.")
        return inner if is_torchs and type(inner) is not BatchSampler else None

    @property
    def shards_alone(self) -> bool:
        """Whether it is known that the ranks need no common random stream to get separate shards."""
        *outer, inner = self._chain()
        return type(inner) is DistributedSampler and all(
            type(sampler) is BatchSampler or _is_ignites(sampler) for sampler in outer
        )

    @property
    def heard(self) -> bool:
        """Whether someone other than the loader has named an epoch to the sampler since `listen`."""
        return self._note is not None and self._note.heard

    @property
    def epoch(self) -> int | None:
        """What the sampler's own `set_epoch` was last given, if that shows."""
        return next((epoch for epoch in map(_epoch_of, self._chain()) if epoch is not None), None)

    @property
    def told(self) -> int:
        """The epoch that a framework or the user has named to the sampler."""
        return max(self.epoch or 0, note.epoch if (note := self._note) else 0)

    def set_epoch(self, epoch: int) -> None:
        heard = self.heard
        if set_epoch := self._attribute("set_epoch"):
            set_epoch(epoch)
        if note := self._note:
            note.heard = heard

    def rewind(self, epoch: int | None, told: int) -> None:
        """To what `epoch` and `told` once were."""
        if epoch is not None and epoch != self.epoch:
            self.set_epoch(epoch)
        if note := self._note:
            note.epoch = told

    def take_skip(self) -> int:
        """To resume, ignite has its sampler drop batches. If we skip them, the rest keep their place."""
        if not _is_ignites(self.order):
            return 0
        skip, self.order.start_iteration = self.order.start_iteration, None
        return skip or 0

    def ignites_pass(self) -> int:
        """How many passes lie behind the engine that is asking for an iterator. It tells nobody."""
        frame: FrameType | None = sys._getframe() if _is_ignites(self.order) else None
        while frame is not None:
            if frame.f_code.co_name == "_setup_engine" and frame.f_globals["__name__"].startswith("ignite."):
                return frame.f_locals["self"].state.iteration // max(1, len(self.order))
            frame = frame.f_back
        return 0

    def listen(self) -> None:
        """Lightning names the epoch to samplers only, and torch's plain ones have no `set_epoch`. Where there
        is one, its `epoch` does not show whether it was told 0 or nothing.

        Nobody else gets one, since accelerate would then call it in place of the dataset's.
        """
        lightning = "lightning" in sys.modules or "pytorch_lightning" in sys.modules
        if lightning and self._note is None:
            with suppress(AttributeError):  # A list.
                self._sampler.set_epoch = _Note(getattr(self._sampler, "set_epoch", None))

    def states(self) -> list[Any]:
        """Of the generators that the loader and its samplers hold, and of samplers that save themselves."""
        return [
            rng.state_of(thing) if isinstance(thing, _GENERATORS) else copy.deepcopy(thing.state_dict())
            for thing in self._held()
        ]

    def restore(self, states: list[Any]) -> None:
        held = self._held()
        if len(held) != len(states):
            raise CacheError(
                "This state is from a loader with another sampler or generator. Make the loader with the "
                "arguments that it had then."
            )
        for thing, state in zip(held, states, strict=True):
            if isinstance(thing, _GENERATORS):
                rng.set_state(thing, state)
            else:
                thing.load_state_dict(copy.deepcopy(state))

    @property
    def _note(self) -> "_Note | None":
        note = getattr(self._sampler, "set_epoch", None)
        return note if isinstance(note, _Note) else None

    def _held(self) -> list[Any]:
        held: list[Any] = [] if self.generator is None else [self.generator]
        for sampler in self._chain():
            values = getattr(sampler, "__dict__", {}).values()
            held += [v for v in values if isinstance(v, _GENERATORS) and type(v) is not random.SystemRandom]
            # One that is told its epoch follows from that. Its own state would only skip batches again.
            saves = hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
            if saves and not hasattr(type(sampler), "set_epoch"):
                held.append(sampler)
        return list({id(thing): thing for thing in held}.values())

    def _attribute(self, name: str) -> Any:
        return next((getattr(sampler, name) for sampler in self._chain() if hasattr(sampler, name)), None)

    def _chain(self) -> Iterator[Any]:
        sampler = self.order
        while sampler is not None:
            yield sampler
            if hasattr(sampler, "batch_sampler"):
                sampler = sampler.batch_sampler
            elif type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's.
                sampler = getattr(sampler.dataset, "_sampler", None)
            else:
                sampler = getattr(sampler, "sampler", None)


class _Note:
    """A `set_epoch` that remembers, in front of the sampler's own if it has one."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own = own
        self.epoch, self.heard = 0, False

    def __call__(self, epoch: int) -> None:
        self.epoch, self.heard = int(epoch), True
        if self._own is not None:
            self._own(epoch)


def _is_ignites(sampler: Any) -> bool:
    return type(sampler).__name__ == "ReproducibleBatchSampler"


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return int(epoch) if isinstance(epoch, numbers.Integral) and hasattr(type(sampler), "set_epoch") else None
