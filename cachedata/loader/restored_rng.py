"""The global generators as they were saved. A new process has them at their seed, as in epoch 0."""

import weakref

import torch

from ..runtime import rng


class RestoredRNG:
    def __init__(self, packed: list[str]) -> None:
        self.packed, self.stream = packed, rng.Stream(rng.unpacked(packed))
        self.torch_seed = torch.initial_seed()
        #: The loaders whose states it serves.
        self.users: set[int | None] = set()
        self._dropped = False

    @property
    def unused(self) -> bool:
        with self.stream:
            return self._torch_is_as_saved()

    def superseded(self) -> bool:
        """Whether the trainer has reseeded or restored the real ones."""
        # Other draws may walk the real generator through the saved state, after we have used what follows it.
        restored = self._torch_is_as_saved() and self.unused
        self._dropped |= restored or torch.initial_seed() != self.torch_seed
        return self._dropped

    def _torch_is_as_saved(self) -> bool:
        return rng.state_of(torch.default_generator) == self.packed[0]


_by_torchs_state: weakref.WeakValueDictionary[str, RestoredRNG] = weakref.WeakValueDictionary()


def restored_rng_for(packed: list[str], loader: int | None) -> RestoredRNG:
    """Loaders that were saved together took turns at one generator. Two copies would draw alike."""
    known = _by_torchs_state.get(packed[0])
    if known is None or loader in known.users or not known.unused or known.superseded():
        known = _by_torchs_state[packed[0]] = RestoredRNG(packed)
    elif len(packed) > len(known.packed):
        known.packed, known.stream = packed, rng.Stream(rng.unpacked(packed))
    known.users.add(loader)
    return known
