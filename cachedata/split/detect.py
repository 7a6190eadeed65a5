"""Detectors of randomness. They can prove it but never rule it out, so the build keeps watching."""

import dis
import functools
import os
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from .. import rng
from .marks import Marked, mark_of

# Their code is not searched for generators; their objects are.
_LIBRARIES = frozenset({"torch", "torchvision", "numpy", "PIL", "cachedata", *sys.stdlib_module_names})
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, os.PathLike)
_MOST_ITEMS = 64
_MOST_OBJECTS = 5000


class Watch:
    """Watches the global generators, and the private ones that `roots` can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        found = (thing for root in roots for thing in reachable(root))
        kinds = torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator
        private = {id(g): g for g in found if isinstance(g, kinds) and not isinstance(g, random.SystemRandom)}
        self._private = list(private.values())

    def snapshot(self) -> bytes:
        """Equal snapshots mean that nothing was drawn in between."""
        return pickle.dumps((rng.get_globals(), [_get_state(generator) for generator in self._private]))

    @contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """Seeds the global generators, and afterwards puts every generator back."""
        states = [_get_state(generator) for generator in self._private]
        try:
            with rng.borrowed(seed):
                yield
        finally:
            for generator, state in zip(self._private, states, strict=True):
                _set_state(generator, state)

    def reseed(self, seed: int) -> None:
        """Gives each private generator a stream of its own."""
        seeds = np.random.SeedSequence(seed).generate_state(len(self._private)).tolist()
        for generator, own in zip(self._private, seeds, strict=True):
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(own).state
            else:
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(own)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.state if hasattr(generator, "state") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "state"):
        generator.state = state
    else:
        generator.set_state(state)


def holds_stochastic(root: Any, ignoring: Sequence[Any] = ()) -> bool:
    """Whether `root` can reach something marked `stochastic`, which it presumably calls."""
    known = set(map(id, ignoring))
    marked = (thing for thing in reachable(root, ignoring) if mark_of(thing) == "stochastic")
    return any(type(thing) is not Marked or id(thing.__wrapped__) not in known for thing in marked)


def reachable(root: Any, ignoring: Iterable[Any] = ()) -> Iterator[Any]:
    """Objects reached through attributes, closures and the globals that code names; the nearest first."""
    seen = {id(thing): thing for thing in ignoring}
    queue = deque([root])
    while queue and len(seen) < _MOST_OBJECTS:
        thing = queue.popleft()
        if not issubclass(type(thing), _LEAVES) and id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            queue.extend(_neighbours(thing))


def _neighbours(thing: Any) -> Iterable[Any]:
    cls = type(thing)
    if issubclass(cls, dict | list | tuple | set | deque):
        return list(islice(dict.values(thing) if issubclass(cls, dict) else thing, _MOST_ITEMS))
    if cls is FunctionType:
        return _used_by(thing)
    if cls is MethodType:
        return thing.__self__, thing.__func__
    if cls is type(len):
        return (thing.__self__,)
    if cls is functools.partial:
        return thing.func, thing.args, thing.keywords
    if cls in (Marked, staticmethod, classmethod):
        return (thing.__wrapped__,)
    if cls is property:
        return (thing.fget,)
    if issubclass(cls, np.random.Generator):
        return (thing.bit_generator,)
    if issubclass(cls, ModuleType):
        return ()
    if issubclass(cls, type):
        return [v for base in thing.__mro__ if _is_users(base.__module__) for v in vars(base).values()]
    try:
        return [cls, *vars(thing).values()]
    except TypeError:
        slots = [s for base in cls.__mro__ for s in vars(base).values() if type(s) is MemberDescriptorType]
        return [cls, *(getattr(thing, slot.__name__, None) for slot in slots)]


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not bound yet.
            yield cell.cell_contents
    if _is_users(function.__module__):
        names = set(_names(function.__code__))
        for value in (function.__globals__.get(name) for name in sorted(names)):
            yield value
            if type(value) is ModuleType and _is_users(value.__name__):
                yield from map(vars(value).get, sorted(names))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


class EntropyTrace:
    """Inside `with`, counts requests for the system's randomness, such as an unseeded new generator makes."""

    count = 0

    def __enter__(self) -> None:
        self._previous: Any = sys.getprofile()
        sys.setprofile(self._event)

    def __exit__(self, *_: object) -> None:
        if callable(self._previous) or self._previous is None:
            sys.setprofile(self._previous)
        else:  # cProfile
            sys.setprofile(None)
            self._previous.enable()

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name = function.__name__
            if name in ("urandom", "getrandom"):
                self.count += not _is_harmless(frame)
            elif name == "seed":
                self.count += isinstance(function.__self__, torch.Generator)
        elif event == "call" and frame.f_code is random.Random.seed.__code__:
            self.count += frame.f_locals["a"] is None


def _is_harmless(frame: FrameType | None) -> bool:
    """`RandomState(seed)` asks for entropy, and then throws it away."""
    while frame is not None and not _is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    if frame is None or "RandomState" not in frame.f_code.co_names:
        return False
    call = [op for op in dis.get_instructions(frame.f_code) if op.offset <= frame.f_lasti][-1]
    return "CALL" in call.opname and bool(call.arg)
