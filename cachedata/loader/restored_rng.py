"""The global generators as a state saved them. A new process has them at their seed, as in epoch 0."""

import weakref
from contextlib import AbstractContextManager

import torch

from ..runtime import rng, turns


class RestoredRNG:
    """A private copy of the saved generators. Loaders that were saved together take turns at one copy."""

    def __init__(self, packed: list[str], loader: int) -> None:
        self._packed, self.stream, self._loaders = packed, rng.Stream(rng.decode_state(packed)), {loader}
        self._torch_seed, self._superseded = rng.initial_seed(), False

    def share(self, packed: list[str], loader: int) -> bool:
        """Serve another loader's state too, and return whether that was possible."""
        if loader in self._loaders or not self._is_unused() or self.is_superseded():
            return False
        if len(packed) > len(self._packed):
            self._packed, self.stream = packed, rng.Stream(rng.decode_state(packed))
        self._loaders.add(loader)
        return True

    def accept_reseeding(self) -> None:
        self._torch_seed = rng.initial_seed()

    def is_superseded(self) -> bool:
        """Return whether the trainer has reseeded or restored the real generators."""
        # Other draws may walk the real generator through the saved state, after we have used what follows it.
        restored = self._torch_is_as_saved() and self._is_unused()
        self._superseded |= restored or rng.initial_seed() != self._torch_seed
        return self._superseded

    def _is_unused(self) -> bool:
        with self.stream:
            return self._torch_is_as_saved()

    def _torch_is_as_saved(self) -> bool:
        with turns.SHARED:
            return rng.state_of(torch.default_generator) == self._packed[0]


_by_torch_state: weakref.WeakValueDictionary[str, RestoredRNG] = weakref.WeakValueDictionary()


class GlobalRNG:
    """What a loader without a seed draws from: a `RestoredRNG` while that holds, else the real generators."""

    _restored: RestoredRNG | None = None

    def restore(self, packed: list[str] | None, loader: int) -> None:
        self._restored = _by_torch_state.get(packed[0]) if packed else None
        # Two copies of one generator would draw alike.
        if packed and not (self._restored and self._restored.share(packed, loader)):
            self._restored = _by_torch_state[packed[0]] = RestoredRNG(packed, loader)

    def accept_reseeding(self) -> None:
        """Keep the restored generators although torch has been seeded since they were loaded."""
        if self._restored is not None:
            self._restored.accept_reseeding()

    def stream(self) -> AbstractContextManager[None]:
        if self._restored is not None and self._restored.is_superseded():
            self._restored = None
        return turns.SHARED if self._restored is None else self._restored.stream
