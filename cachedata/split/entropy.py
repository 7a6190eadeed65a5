"""Notices requests for the system's randomness, such as a new generator with no seed makes."""

import dis
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from .detect import Watch, is_users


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
            elif name == "seed":
                self.count += isinstance(function.__self__, torch.Generator)
        elif event == "call" and frame.f_code is random.Random.seed.__code__:
            self.count += frame.f_locals["a"] is None


@contextmanager
def counted_by(watch: Watch) -> Iterator[None]:
    """Makes numpy's requests show in `watch`. It costs nothing, so it is for the whole build."""
    module: Any = random
    urandom = module._urandom

    def counting(size: int) -> bytes:
        watch.entropy += not _is_harmless(sys._getframe(1))
        return urandom(size)

    module._urandom = counting
    try:
        yield
    finally:
        module._urandom = urandom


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
