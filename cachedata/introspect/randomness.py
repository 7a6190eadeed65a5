"""All detectors of randomness. They can prove it but never rule it out, so the build keeps watching.

A new type of generator goes into `_GENERATORS`, `_get_state`, `_set_state` and `RNGMonitor.reseed`. A new
source of entropy goes into `EntropyTrace` (for the probes) and `counted_by` (for the build). What shows only
in code is found like `reads_worker_seed`. `tracing/cutting.py` turns the findings into each step's verdict.
"""

import os
import pickle
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..runtime import rng
from ..runtime.log import is_logging
from .bytecode import code_names, passes_a_value
from .callers import CallFilter
from .contention import OwnDraws, fork_all_but, moved_by_others, restore_profile
from .libraries import is_users
from .marks import Marked, mark_of
from .objects import own_dict, reachable, read_slot, slots, users_functions

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
#: Functions whose result is new in each call or process, and names by which that could become a seed.
_EVER_NEW = ("time", "time_ns", "now", "getpid")
_SEEDING = frozenset({"default_rng", "RandomState", "Random", "manual_seed"})
#: Names by which a draw from torch could escape an RNGMonitor.
_HIDING = frozenset({"Generator", "fork_rng", "set_rng_state"})


class RNGMonitor:
    """A watch on the global generators, and on the private ones that `roots` can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        #: Requests for the system's randomness, while someone counts them.
        self.entropy = 0
        self._private: list[Any] = []
        self._own, self._pid = OwnDraws(), os.getpid()
        self.extend(roots)

    @property
    def contended(self) -> set[int]:
        """The global generators that other threads draw from. A forked process has no such threads."""
        return self._own.contended if self._own.contended and os.getpid() == self._pid else set()

    def listen(self, seconds: float) -> bool:
        """Wait for other threads to draw, and return whether they did from a generator not known for it.

        From then on its state is neither compared, seeded nor put back. This thread's uses are counted.
        """
        new = moved_by_others(seconds) - self._own.contended
        self._own.contended |= new
        return bool(new)

    def extend(self, roots: Iterable[Any]) -> bool:
        """Watch the generators that `roots` reach too, and return whether any is new."""
        objects = (obj for root in roots for obj in reachable(root))
        found = {id(g): g for g in map(_generator_of, objects) if g is not None}
        known = set(map(id, self._private))
        new = [generator for key, generator in found.items() if key not in known]
        self._private = self._private + new
        return bool(new)

    def snapshot(self) -> bytes:
        """Return the state of all generators. Equal snapshots mean that nothing was drawn in between."""
        private = [_get_state(generator) for generator in self._private]
        contended = self.contended
        states = [self._own.count if n in contended else state for n, state in enumerate(rng.get_globals())]
        return pickle.dumps((states, _gpu_offsets(), self.entropy, private))

    def fork_globals(self, seed: int | None = None) -> AbstractContextManager[None]:
        """Like `rng.fork_rng`, but without disturbing other threads that are known to draw."""
        return fork_all_but(self.contended, seed) if self.contended else rng.fork_rng(seed)

    @contextmanager
    def fork_rng(self, seed: int) -> Iterator[None]:
        """Seed the global generators, and afterwards put every generator back."""
        entropy, states = self.entropy, [(generator, _get_state(generator)) for generator in self._private]
        offsets, count = _gpu_offsets(), self._own.count
        try:
            with self.fork_globals(seed), self._own.counting() if self.contended else nullcontext():
                self._own.count = count
                yield
        finally:
            self.entropy, self._own.count = entropy, count
            for gpu in {*offsets, *_gpu_offsets()}:
                torch.cuda.default_generators[gpu].set_offset(offsets.get(gpu, 0))
            for generator, state in states:
                _set_state(generator, state)

    def reseed(self, seed: int) -> None:
        """Start each private generator on a new stream. Those that were in step stay in step."""
        for generator in self._private:
            own = zlib.crc32(pickle.dumps((seed, _get_state(generator))))
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(own).state
            else:
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(own)


def has_generators(root: Any, ignoring: Iterable[Any] = ()) -> bool:
    """Return whether `root` leads to a private generator. `randint`, imported by name, has a global one."""
    bound: Any = random.random, np.random.random
    shared = torch.default_generator, *(method.__self__ for method in bound)
    return any(_generator_of(obj) is not None for obj in reachable(root, (*shared, *ignoring)))


def _generator_of(obj: Any) -> Any:
    """Return what holds the state of a generator, or None if `obj` is not one that has state."""
    if issubclass(type(obj), np.random.Generator):
        return obj.bit_generator
    return obj if isinstance(obj, _GENERATORS) and not isinstance(obj, random.SystemRandom) else None


def _gpu_offsets() -> dict[int, int]:
    """Return how far each GPU's generator has drawn, without zeros: to start CUDA is not to draw."""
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
    """Drop the generators that the block makes: a step may make one on first use, for each worker."""
    objects = [obj for root in roots for obj in reachable(root) if not isinstance(obj, type | ModuleType)]
    before = [(own, dict(own)) for own in map(own_dict, objects) if type(own) is dict]
    empty = [(slot, obj) for obj in objects for _, slot in slots(type(obj)) if read_slot(slot, obj) is None]
    generators = (*_GENERATORS, np.random.Generator)
    try:
        yield
    finally:
        for now, old in before:
            for name, value in list(now.items()):
                if isinstance(value, generators) and old.get(name) is None:
                    now[name] = None
                    if name not in old:
                        del now[name]
        for slot, obj in empty:
            if isinstance(read_slot(slot, obj), generators):
                slot.__set__(obj, None)


def holds_stochastic(root: Any, ignoring: Sequence[Any] = ()) -> bool:
    """Return whether `root` can reach something marked `stochastic`, which it presumably calls."""
    known = set(map(id, ignoring))
    marked = (obj for obj in reachable(root, ignoring) if mark_of(obj) == "stochastic")
    return any(not issubclass(type(obj), Marked) or id(obj.__wrapped__) not in known for obj in marked)


def reads_worker_seed(codes: Iterable[CodeType]) -> bool:
    """Return whether the code reads its worker's seed, which is new in each epoch and shows in no probe."""
    return any({"get_worker_info", "seed"} <= code_names(code) for code in codes)


class EntropyTrace:
    """A count of requests for the system's randomness inside `with`. Thorough but slow, so for probes."""

    count = 0

    def __enter__(self) -> None:
        self._previous: Any = sys.getprofile()
        self._is_nested = type(getattr(self._previous, "__self__", None)) is OwnDraws
        sys.setprofile(self._event)

    def __exit__(self, *_: object) -> None:
        restore_profile(self._previous)

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._is_nested:
            self._previous(frame, event, function)
        if event == "c_call":
            asks = _asks_for_entropy(frame, function)
        else:
            asks = (
                event == "call"
                and frame.f_code is random.Random.seed.__code__
                and frame.f_locals["a"] is None
            )
        if asks and not is_logging():
            self.count += 1


def _asks_for_entropy(frame: FrameType, function: Any) -> bool:
    name = function.__name__
    if name in ("urandom", "getrandom"):
        return not _is_harmless(frame)
    if name in _EVER_NEW:  # To time itself is harmless, and to seed a generator with it is not.
        return is_users(frame.f_globals.get("__name__")) and not _SEEDING.isdisjoint(frame.f_code.co_names)
    return name == "seed" and isinstance(function.__self__, torch.Generator)


class TorchDraws(TorchDispatchMode):
    """A log of the generator's state before each of torch's random operations inside `with`.

    Two runs that note different states are random, even if the generator is out of reach, new, or put back
    afterwards. It slows every operation down.
    """

    def __init__(self) -> None:
        super().__init__()
        self._states: list[int] = []

    def take(self) -> list[int]:
        states, self._states = self._states, []
        return states

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*args, **kwargs)
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
        generator = next(given, torch.default_generator)
        before = _checksum(generator)
        result = function(*args, **kwargs)
        if _checksum(generator) != before:  # Attention has the tag, and draws only for its dropout.
            self._states.append(before)
        return result


def _checksum(generator: torch.Generator) -> int:
    return zlib.crc32(generator.get_state().numpy().data)


def may_hide_torch_draws(roots: Iterable[Any]) -> bool:
    """Return whether the user's code names something by which a draw could escape an RNGMonitor."""
    return any(not _HIDING.isdisjoint(code_names(function.__code__)) for function in users_functions(roots))


@contextmanager
def counted_by(monitor: RNGMonitor) -> Iterator[None]:
    """Count in `monitor` the entropy that numpy, `random` and `os.urandom` give, at no cost to other code."""
    urandom, seed, calls = os.urandom, random.Random.seed, CallFilter()

    def for_random(size: int) -> bytes:
        if not _is_harmless(sys._getframe(1)) and calls.counts():
            monitor.entropy += 1
        return urandom(size)

    def seeding(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and not _is_library_work(sys._getframe(1)) and calls.counts():
            monitor.entropy += 1
        seed(self, a, version)

    def for_os(size: int) -> bytes:
        if not _is_library_work(sys._getframe(1)) and calls.counts():
            monitor.entropy += 1
        return urandom(size)

    patches = (random, "_urandom", for_random), (random.Random, "seed", seeding), (os, "urandom", for_os)
    before = [(holder, name, getattr(holder, name)) for holder, name, _ in patches]
    try:
        for patch in patches:
            setattr(*patch)
        yield
    finally:
        for original in before:
            setattr(*original)


def _is_library_work(frame: FrameType) -> bool:
    """Return whether a library asks for itself, as `tempfile` does, or a module is being imported."""
    caller = frame.f_back if frame.f_globals is vars(random) and frame.f_back else frame
    return not is_users(caller.f_globals.get("__name__")) or caller.f_code.co_name == "<module>"


def _is_harmless(frame: FrameType | None) -> bool:
    """Return whether an import asks, or `RandomState(seed)`, which throws the answer away."""
    while frame is not None and not is_users(frame.f_globals.get("__name__")):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    if frame is None or "RandomState" not in frame.f_code.co_names:
        return frame is not None and frame.f_code.co_name == "<module>"
    return passes_a_value(frame)
