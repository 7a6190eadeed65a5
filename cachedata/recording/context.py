"""What a thread that is inside the dataset has recorded, and may record."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch.utils.data import Subset

from ..kernels.runner import Runner
from .results import Results
from .survey import CallSite, Survey

T = TypeVar("T")
#: With fewer pixels than this, the libraries compute a call in the time that it takes to record it.
FEWEST_PIXELS = 96 * 96


@dataclass
class Recording:
    #: Where loads and recurring work are kept. Without it, nothing is.
    results: Results | None
    #: The call sites that do the same under every seed. None while `survey` is finding them.
    recurring: frozenset[CallSite] | None = frozenset()
    #: With it, the kernels compute what is looked at as an array or a tensor. Without, the libraries do.
    runner: Runner | None = None
    defers_images: bool = True
    defers_tensors: bool = False
    survey: Survey | None = None
    #: The images that have been put off, and the states of the tensors.
    images: list[weakref.ref[Any]] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)
    #: The tensors that share an array's memory, and have a class of ours for now.
    arrays: list[weakref.ref[Any]] = field(default_factory=list)
    #: For a composition: by its recorder's id, the recording of each cache in it.
    members: dict[int, "Recording"] = field(default_factory=dict)

    def defers(self, size: Sequence[int]) -> bool:
        """Return whether work on an image of this size is put off."""
        return self.defers_images and size[0] * size[1] >= FEWEST_PIXELS

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the user's code, with this thread recording."""
        outer, this_thread.recording = this_thread.recording, self
        try:
            return function(*arguments)
        finally:
            this_thread.recording = outer

    def forcing(self, function: Callable[..., T], *arguments: Any) -> T:
        """Compute pixels that the user's code looks at."""
        if self.survey is None:
            return unrecorded(function, *arguments)
        start = perf_counter()
        try:
            return unrecorded(function, *arguments)
        finally:
            self.survey.note_forcing(sys._getframe(1) if current() else None, _RUN, perf_counter() - start)


class _Thread(threading.local):
    recording: Recording | None = None
    #: While a worker pickles its batch: what reduces a tensor to its recorded calls, if it can.
    send: Callable[[Any], Any] | None = None


this_thread = _Thread()
_RUN: CodeType = Recording.run.__code__
#: These are no part of a call site: skipping samples puts a Subset around the dataset that was surveyed.
_PASSING_ON = Subset.__getitem__.__code__, Subset.__getitems__.__code__
#: By id: some code, and a number for each of its instructions.
_positions: dict[int, tuple[CodeType, list[int]]] = {}
_MOST_CODES = 4096


def current() -> Recording | None:
    return this_thread.recording


def unrecorded(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a library with this thread's hooks passing everything through."""
    outer, this_thread.recording = this_thread.recording, None
    try:
        return function(*args, **kwargs)
    finally:
        this_thread.recording = outer


def call_site(depth: int = 2) -> CallSite:
    """Return where in the dataset's code this thread is: each call on the way down from `Recording.run`.

    The last `depth` calls, which are ours, are left out.
    """
    frame: FrameType | None = sys._getframe(depth)
    calls: list[int] = []
    while frame is not None and (code := frame.f_code) is not _RUN:
        if positions := (_positions.get(id(code)) or _note_positions(code))[1]:
            calls.append(positions[frame.f_lasti // 2])
        frame = frame.f_back
    return hash(tuple(calls))  # A hash of numbers is the same in every process.


def _note_positions(code: CodeType) -> tuple[CodeType, list[int]]:
    """Name each instruction by its place in the source. `f_lasti` moves when Python specializes a call."""
    if len(_positions) >= _MOST_CODES:
        _positions.clear()
    places = () if code in _PASSING_ON else code.co_positions()
    known = _positions[id(code)] = code, [hash(tuple(number or 0 for number in place)) for place in places]
    return known
