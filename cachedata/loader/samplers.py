"""What a loader's order depends on, apart from the global generators: its samplers' epoch and generators."""

import copy
import numbers
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..errors import CacheError
from ..runtime import rng
from .frameworks import is_ignite_sampler, recorder_of, wrapped_sampler

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Samplers:
    """A loader's samplers. `order` yields a list of indices for each batch, or one if not `batched`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.batched = loader.batch_sampler is not None
        self.sampler: Any = loader.sampler
        self.order: Any = loader.batch_sampler if self.batched else loader.sampler
        self.generator = loader.generator

    @property
    def rank(self) -> str:
        return str(self._attribute("rank") or 0)

    @property
    def torch_sampler(self) -> Any:
        """The sampler of indices, if it is one of torch's, batched by torch or not at all."""
        inner = self.order.sampler if type(self.order) is BatchSampler else self.order
        is_torchs = type(inner).__module__.startswith("torch.utils.data.")
        return inner if is_torchs and type(inner) is not BatchSampler else None

    @property
    def shards_alone(self) -> bool:
        """Whether it is known that the ranks need no common random stream to get separate shards."""
        *outer, inner = self._chain()
        return type(inner) is DistributedSampler and all(
            type(sampler) is BatchSampler or is_ignite_sampler(sampler) for sampler in outer
        )

    @property
    def told_by_lightning(self) -> bool:
        """Whether Lightning is in use, and someone other than the loader has told the sampler an epoch."""
        return recorder_of(self.sampler).called

    @property
    def epoch(self) -> int | None:
        """What the sampler's own `set_epoch` was last given, if that shows."""
        return next((epoch for epoch in map(_epoch_of, self._chain()) if epoch is not None), None)

    @property
    def told(self) -> int:
        """The epoch that a framework or the user has told the sampler."""
        return max(self.epoch or 0, recorder_of(self.sampler).epoch)

    def set_epoch(self, epoch: int) -> None:
        if set_epoch := self._attribute("set_epoch"):
            recorder_of(self.sampler).call_unnoticed(set_epoch, epoch)

    def rewind(self, epoch: int | None, told: int) -> None:
        """Set `epoch` and `told` back to what they once were."""
        if epoch is not None and epoch != self.epoch:
            self.set_epoch(epoch)
        recorder_of(self.sampler).rewind(told)

    def states(self) -> list[Any]:
        """Return the states of the loader's and samplers' generators, and of samplers that save their own."""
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
            sampler = wrapped_sampler(sampler)


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return int(epoch) if isinstance(epoch, numbers.Integral) and hasattr(type(sampler), "set_epoch") else None
