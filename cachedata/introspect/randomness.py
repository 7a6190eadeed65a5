"""Detectors of randomness. They can prove it but never rule it out, so the build keeps watching."""

import functools
import os
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ..runtime import rng
from .marks import Marked, mark_of

# Their code is not searched for generators; their objects are.
_PACKAGES = "torch torchvision numpy PIL cachedata albumentations albucore pydantic pandas pyarrow"
_LIBRARIES = frozenset({*_PACKAGES.split(), *sys.stdlib_module_names})
LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, os.PathLike)
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
_MOST_ITEMS = 64
MOST_OBJECTS = 5000


class RNGMonitor:
    """Watches the global generators, and the private ones that `roots` can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        #: Requests for the system's randomness, while someone counts them.
        self.entropy = 0
        self._private: list[Any] = []
        self.extend(roots)

    def extend(self, roots: Iterable[Any]) -> bool:
        """Returns whether `roots` reach generators that were not watched before."""
        known = set(map(id, self._private))
        found = {id(thing): thing for root in roots for thing in reachable(root) if id(thing) not in known}
        new = [
            g for g in found.values() if isinstance(g, _GENERATORS) and not isinstance(g, random.SystemRandom)
        ]
        self._private = self._private + new
        return bool(new)

    def snapshot(self) -> bytes:
        """Equal snapshots mean that nothing was drawn in between."""
        private = [_get_state(generator) for generator in self._private]
        return pickle.dumps((rng.get_globals(), _gpu_offsets(), self.entropy, private))

    @contextmanager
    def fork_rng(self, seed: int) -> Iterator[None]:
        """Seeds the global generators, and afterwards puts every generator back."""
        entropy, states = self.entropy, [(generator, _get_state(generator)) for generator in self._private]
        offsets = _gpu_offsets()
        try:
            with rng.fork_rng(seed):
                yield
        finally:
            self.entropy = entropy
            for gpu in {*offsets, *_gpu_offsets()}:
                torch.cuda.default_generators[gpu].set_offset(offsets.get(gpu, 0))
            for generator, state in states:
                _set_state(generator, state)

    def reseed(self, seed: int) -> None:
        """Starts each private generator on a new stream. Those that were in step stay in step."""
        for generator in self._private:
            own = zlib.crc32(pickle.dumps((seed, _get_state(generator))))
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(own).state
            else:
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(own)


def _gpu_offsets() -> dict[int, int]:
    """How far each GPU's default generator has drawn. To start CUDA is not to draw, so zeros are left out."""
    generators: Any = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {gpu: offset for gpu, generator in enumerate(generators) if (offset := generator.get_offset())}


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


@contextmanager
def forgetting_new_generators(roots: Iterable[Any]) -> Iterator[None]:
    """A step may make its generator on first use so that each worker has its own. This keeps it so."""
    things = (
        thing for root in roots for thing in reachable(root) if not isinstance(thing, type | ModuleType)
    )
    before = [(own, dict(own)) for own in map(own_dict, things) if type(own) is dict]
    try:
        yield
    finally:
        for now, old in before:
            for name, value in list(now.items()):
                if isinstance(value, (*_GENERATORS, np.random.Generator)) and old.get(name) is None:
                    del now[name]
                    now.update({name: None} if name in old else {})


def own_dict(thing: Any) -> Any:
    """Not through getattr: without a `__dict__` that would ask `__getattr__`, which may raise anything."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return None


def holds_stochastic(root: Any, ignoring: Sequence[Any] = ()) -> bool:
    """Whether `root` can reach something marked `stochastic`, which it presumably calls."""
    known = set(map(id, ignoring))
    marked = (thing for thing in reachable(root, ignoring) if mark_of(thing) == "stochastic")
    return any(type(thing) is not Marked or id(thing.__wrapped__) not in known for thing in marked)


def users_functions(roots: Iterable[Any], ignoring: Iterable[Any] = ()) -> Iterator[FunctionType]:
    things = (thing for root in roots for thing in reachable(root, ignoring))
    return (thing for thing in things if type(thing) is FunctionType and is_users(thing.__module__))


def names_attribute(root: Any, holder: Any, name: str) -> bool:
    """Whether `root` leads to `holder`, as a bound method does, and its own code has that name in it."""
    named = any(name in code_names(function.__code__) for function in users_functions([root], [holder]))
    return named and any(thing is holder for thing in reachable(root))


def reachable(root: Any, ignoring: Iterable[Any] = ()) -> Iterator[Any]:
    """Objects reached through attributes, closures and the globals that code names; the nearest first."""
    seen = {id(thing): thing for thing in ignoring}
    queue = deque([root])
    while queue and len(seen) < MOST_OBJECTS:
        thing = queue.popleft()
        if not issubclass(type(thing), LEAVES) and id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            queue.extend(neighbours(thing))


def neighbours(thing: Any) -> Iterable[Any]:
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
        return [v for base in thing.__mro__ if is_users(base.__module__) for v in vars(base).values()]
    try:
        return [cls, *vars(thing).values()]
    except Exception:  # It has no `__dict__`, and its `__getattr__` may raise anything.
        found = [cls]
        for slot in (
            s for base in cls.__mro__ for s in vars(base).values() if type(s) is MemberDescriptorType
        ):
            with suppress(AttributeError):
                found.append(slot.__get__(thing))
        return found


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not bound yet.
            yield cell.cell_contents
    if is_users(function.__module__):
        names = set(code_names(function.__code__))
        for value in (function.__globals__.get(name) for name in sorted(names)):
            yield value
            if type(value) is ModuleType and is_users(value.__name__):
                yield from map(vars(value).get, sorted(names))


def code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_names(constant)


def is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES
