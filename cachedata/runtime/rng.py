"""The global generators of torch, `random` and numpy. They are the trainer's, so each use restores them."""

import base64
import json
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

#: The states of the global generators: torch's alone, or torch's, `random`'s and numpy's.
GlobalState = tuple[Any, ...]
Generator = torch.Generator | random.Random | np.random.RandomState | np.random.Generator


def seed_globals(seed: int) -> None:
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
    """Let the block use the global generators, seeded if asked, and restore them afterwards."""
    state = get_globals()
    try:
        if seed is not None:
            seed_globals(seed)
        yield
    finally:
        set_globals(state)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw one int64 from torch, exactly as PyTorch's DataLoader draws its base seed."""
    device = generator.device if generator is not None else "cpu"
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

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._swap()

    def _swap(self) -> None:
        state, self._state = self._state, get_globals(len(self._state) == 1)
        set_globals(state)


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
