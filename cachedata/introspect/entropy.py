"""Notices requests for the system's randomness, such as a new generator with no seed makes."""

import dis
import os
import random
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .randomness import RNGMonitor, code_names, is_users, users_functions

_EVER_NEW = ("time", "time_ns", "now", "getpid")
_SEEDING = frozenset({"default_rng", "RandomState", "Random", "manual_seed"})
_HIDING = frozenset({"Generator", "fork_rng", "set_rng_state"})


class EntropyTrace:
    """Counts requests inside `with`. Thorough, but it slows Python down, so it is for probes."""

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
            elif name in _EVER_NEW:  # To time itself is harmless, and to seed a generator with it is not.
                self.count += is_users(frame.f_globals.get("__name__")) and not _SEEDING.isdisjoint(
                    frame.f_code.co_names
                )
            elif name == "seed":
                self.count += isinstance(function.__self__, torch.Generator)
        elif event == "call" and frame.f_code is random.Random.seed.__code__:
            self.count += frame.f_locals["a"] is None


class TorchDraws(TorchDispatchMode):
    """Notes the state of the generator before each of torch's random operations inside `with`.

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
    """Whether the user's code names something by which a draw from torch could escape a Watch."""
    return any(not _HIDING.isdisjoint(code_names(function.__code__)) for function in users_functions(roots))


@contextmanager
def counted_by(monitor: RNGMonitor) -> Iterator[None]:
    """Makes the requests of numpy, `random` and `os.urandom` show in `monitor`, at no cost to other code."""
    urandom, seed = os.urandom, random.Random.seed

    def counting(size: int) -> bytes:
        monitor.entropy += not _is_harmless(sys._getframe(1))
        return urandom(size)

    def seeding(self: random.Random, a: Any = None, version: int = 2) -> None:
        monitor.entropy += a is None and not _is_library_work(sys._getframe(1))
        seed(self, a, version)

    def asking(size: int) -> bytes:
        monitor.entropy += not _is_library_work(sys._getframe(1))
        return urandom(size)

    taps = (random, "_urandom", counting), (random.Random, "seed", seeding), (os, "urandom", asking)
    before = [(holder, name, getattr(holder, name)) for holder, name, _ in taps]
    try:
        for tap in taps:
            setattr(*tap)
        yield
    finally:
        for original in before:
            setattr(*original)


def _is_library_work(frame: FrameType) -> bool:
    """As when `tempfile` makes its generator, or a module is imported."""
    caller = frame.f_back if frame.f_globals is vars(random) and frame.f_back else frame
    return not is_users(caller.f_globals.get("__name__")) or caller.f_code.co_name == "<module>"


def _is_harmless(frame: FrameType | None) -> bool:
    """A module may ask while it is imported, and `RandomState(seed)` asks but throws the answer away."""
    while frame is not None and not is_users(frame.f_globals.get("__name__")):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    if frame is None or "RandomState" not in frame.f_code.co_names:
        return frame is not None and frame.f_code.co_name == "<module>"
    *before, call = _up_to(frame.f_code, frame.f_lasti)
    return "CALL" in call.opname and bool(call.arg) and not _loads_none(before, frame)


@lru_cache(maxsize=16)
def _up_to(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions so far, less those that only prepare the last one."""
    *before, last = (op for op in dis.get_instructions(code) if op.offset <= offset)
    while before and (before[-1].opname in ("PRECALL", "KW_NAMES") or type(before[-1].argval) is tuple):
        if before[-1].opname.startswith("LOAD_FAST"):  # Two locals at once.
            break
        before.pop()
    return [*before, last]


def _loads_none(instructions: list[dis.Instruction], frame: FrameType) -> bool:
    """Whether they end by loading None, as a constant, a variable or its attribute."""
    names = []
    while instructions[-1].opname == "LOAD_ATTR":
        names.append(instructions.pop().argval)
    load = instructions[-1]
    if not load.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return load.opname == "LOAD_CONST" and load.argval is None
    variable = load.argval[-1] if type(load.argval) is tuple else load.argval
    value = frame.f_locals.get(variable, frame.f_globals.get(variable))
    for name in reversed(names):
        value = getattr(value, name, None)
    return value is None
