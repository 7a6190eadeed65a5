"""Tells this thread's draws from those of other threads, which move the same global generators."""

import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..runtime import rng
from .handles import first_handle
from .libraries import is_library

#: The global generators, by their places in `rng.get_globals()`.
TORCH, RANDOM, NUMPY = range(3)
_SETTERS: tuple[Callable[[Any], Any], ...] = (
    lambda state: torch.set_rng_state(torch.from_numpy(state)),
    random.setstate,
    np.random.set_state,
)
_RANDOMS = random.random.__self__  # type: ignore[attr-defined]
#: A profiler is not told of calls to numpy's generator, so code that names one is taken to make it.
_NUMPY_DRAWS = {name for name in dir(np.random.RandomState) if name[0] != "_"}
_NUMPY_DRAWS -= {"bytes", "f", "power", "get_state"}


def others_may_draw(dataset: Any) -> bool:
    """Return whether other threads are running the user's code, and the dataset holds no thread."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_runs_users_code, frames.values())) and first_handle([dataset]) is None


def _runs_users_code(frame: FrameType | None) -> bool:
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame is not None


def moved_by_others(seconds: float) -> set[int]:
    """Wait, and return the global generators that have moved meanwhile."""
    before = list(map(pickle.dumps, rng.get_globals()))
    time.sleep(seconds)
    return {which for which, state in enumerate(rng.get_globals()) if pickle.dumps(state) != before[which]}


@contextmanager
def fork_all_but(contended: Collection[int], seed: int | None) -> Iterator[None]:
    """Like `rng.fork_rng`, but leave some generators alone, whose users would get the same numbers twice."""
    states, free = rng.get_globals(), [which for which in (TORCH, RANDOM, NUMPY) if which not in contended]
    seeders: tuple[Any, ...] = torch.default_generator.manual_seed, random.seed, np.random.seed
    try:
        for which in free if seed is not None else ():
            seeders[which](hash((seed, which)) & 0xFFFFFFFF)
        yield
    finally:
        for which in free:
            _SETTERS[which](states[which])


class OwnDraws:
    """A count of the uses that this thread makes of the contended generators."""

    def __init__(self) -> None:
        self.contended: set[int] = set()
        self.count = 0
        self._counting = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count within the block, which slows every call down."""
        if self._counting:
            yield
            return
        previous: Any = sys.getprofile()
        for_threads, self._counting = threading.getprofile(), True
        try:
            with _TorchOperations(self) if TORCH in self.contended else nullcontext():
                threading.setprofile(self._in_new_thread)
                sys.setprofile(self.event)
                yield
        finally:
            self._counting = False
            restore_profile(previous)
            threading.setprofile(for_threads)

    def event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ not in ("getstate", "get_state"):
            owner = getattr(function, "__self__", None)
            which = RANDOM if owner is _RANDOMS else TORCH if owner is torch.default_generator else None
            self.count += which in self.contended
        elif event == "call" and NUMPY in self.contended:
            is_ours = str(frame.f_globals.get("__name__")).startswith(("cachedata.", "random"))
            self.count += not is_ours and not _NUMPY_DRAWS.isdisjoint(frame.f_code.co_names)

    def _in_new_thread(self, frame: FrameType, event: str, function: Any) -> None:
        """Count the start of a thread as a draw, since it may work for the dataset unseen."""
        sys.setprofile(None)
        runs = type(thread := threading.current_thread()).__module__, thread.name
        self.count += not runs[0].startswith("tqdm.") and runs[1] != "QueueFeederThread"


class _TorchOperations(TorchDispatchMode):
    def __init__(self, draws: OwnDraws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._draws.count += torch.Tag.nondeterministic_seeded in function.tags
        return function(*args, **(kwargs or {}))


def restore_profile(previous: Any) -> None:
    """Put back what `sys.getprofile` gave."""
    if callable(previous) or previous is None:
        sys.setprofile(previous)
    else:  # cProfile
        sys.setprofile(None)
        previous.enable()
