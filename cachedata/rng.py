"""The global generators of torch, `random` and numpy. They belong to the trainer, so we only borrow them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    # torch.manual_seed is a hundred times slower, and reseeds every GPU too.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # All three are the same Mersenne Twister: one seed would give torch and numpy the same stream.
    np.random.seed((seed ^ (seed >> 32) ^ 0x5BD1E995) & 0xFFFFFFFF)


def get_globals() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy(), random.getstate(), np.random.get_state(legacy=False)


def set_globals(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch.from_numpy(state[0]))
    random.setstate(state[1])
    np.random.set_state(state[2])


@contextmanager
def borrowed(seed: int | None = None) -> Iterator[None]:
    """Lets the block use the global generators, seeded if asked, and puts them back afterwards."""
    state = get_globals()
    try:
        if seed is not None:
            seed_globals(seed)
        yield
    finally:
        set_globals(state)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One int64 from torch, drawn exactly as the stock loader draws its own."""
    device = generator.device if generator is not None else "cpu"
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class Stream:
    """A private random stream for code that only knows the global generators. Each `with` continues it."""

    def __init__(self, seed: int, torch_only: bool = False) -> None:
        # Swapping numpy's state costs as much as a small batch, so callers who can, leave it out.
        self._get: Any = torch.get_rng_state if torch_only else get_globals
        self._set: Any = torch.set_rng_state if torch_only else set_globals
        with borrowed(seed):
            self._state = self._get()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        state, self._state = self._state, self._get()
        self._set(state)
