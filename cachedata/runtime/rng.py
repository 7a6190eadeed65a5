"""The global generators of torch, `random` and numpy. They are the trainer's, so each use restores them."""

import base64
import json
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from . import turns

#: The states of the global generators: torch's alone, or torch's, `random`'s and numpy's.
GlobalState = tuple[Any, ...]
Generator = torch.Generator | random.Random | np.random.RandomState | np.random.Generator


def seed_globals(seed: int) -> None:
    turns.note_progress()
    # torch.manual_seed is a hundred times slower, and reseeds every GPU too.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # All three are the same Mersenne Twister: one seed would give torch and numpy the same stream.
    np.random.seed((seed ^ (seed >> 32) ^ 0x5BD1E995) & 0xFFFFFFFF)


def get_globals(torch_only: bool = False) -> GlobalState:
    # Copying numpy's state costs as much as a small batch, so callers who can, leave it out.
    others = () if torch_only else (random.getstate(), np.random.get_state(legacy=False))
    return torch.get_rng_state().numpy(), *others


def set_globals(state: GlobalState) -> None:
    torch.set_rng_state(torch.from_numpy(state[0]))
    if len(state) > 1:
        random.setstate(state[1])
        np.random.set_state(state[2])


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """Let the block use the global generators, seeded if asked, and restore them afterwards.

    With a seed, other threads wait. A block that does its own seeding takes `turns.EXCLUSIVE` first.
    """
    with nullcontext() if seed is None else turns.EXCLUSIVE:
        with turns.SHARED:
            state = get_globals()
        try:
            if seed is not None:
                seed_globals(seed)
            yield
            _restore(state)
        except BaseException:  # Unlike `finally`, this covers Ctrl-C in the line above.
            _restore(state)
            raise


def _restore(state: GlobalState) -> None:
    with turns.SHARED:
        set_globals(state)


def initial_seed() -> int:
    """Return the program's seed of torch, and never one that another thread has set for a step."""
    with turns.SHARED:
        return torch.initial_seed()


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw one int64 from torch, exactly as PyTorch's DataLoader draws its base seed."""
    device = generator.device if generator is not None else "cpu"
    with turns.SHARED:
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class Stream:
    """A private random stream for code that only knows the global generators. Each `with` continues it.

    It starts from a seed, or from what `get_globals` gave.
    """

    def __init__(self, start: int | GlobalState, torch_only: bool = False) -> None:
        if isinstance(start, int):
            with fork_rng(start):
                start = get_globals(torch_only)
        self._state = start
        self._depth = 0
        #: The state that it has displaced.
        self._outer: GlobalState | None = None

    def __enter__(self) -> None:
        turns.EXCLUSIVE.__enter__()
        self._depth += 1
        if self._depth == 1:
            turns.note_progress()
            self._outer = get_globals(len(self._state) == 1)
            set_globals(self._state)

    def __exit__(self, *_: object) -> None:
        if self._depth > 1:
            self._depth -= 1
        else:
            self._state = get_globals(len(self._state) == 1)
            self.leave()
        turns.EXCLUSIVE.__exit__()

    def leave(self) -> None:
        """Give the global generators back, if it has them. Ctrl-C can keep a `with` from doing so."""
        if self._outer is not None:
            set_globals(self._outer)
        self._outer, self._depth = None, 0


def encode_state(state: GlobalState) -> list[str]:
    """Encode a result of `get_globals` as short strings that any checkpoint can hold."""
    return [_text(state[0].tobytes()), *map(_json_text, state[1:])]


def decode_state(texts: list[str]) -> GlobalState:
    return np.frombuffer(_bytes(texts[0]), np.uint8), *map(_from_json, texts[1:])


def state_of(generator: Generator) -> str:
    """Encode one generator's state, as `packed` does."""
    if isinstance(generator, torch.Generator):
        return _text(generator.get_state().numpy().tobytes())
    if isinstance(generator, np.random.RandomState):
        return _json_text(generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return _json_text(generator.getstate())
    return _json_text(generator.bit_generator.state)


def set_state(generator: Generator, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(_bytes(text), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _from_json(text)
    elif isinstance(generator, random.Random):
        generator.setstate(_from_json(text))
    else:
        generator.set_state(_from_json(text))


def _text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _bytes(text: str) -> bytearray:
    return bytearray(zlib.decompress(base64.b64decode(text)))


def _json_text(state: Any) -> str:
    return _text(json.dumps(state, default=np.ndarray.tolist, separators=(",", ":")).encode())


def _from_json(text: str) -> Any:
    state = json.loads(_bytes(text))
    # Numpy's states are dicts. That of `random` has to be tuples again.
    return state if isinstance(state, dict) else (state[0], tuple(state[1]), state[2])
