"""What cached code writes as it runs, outside the working copy: a global dict of loaded files, for one.

The cache holds what such a memo would be filled with. If anyone else writes to it, nothing shows whether
that was a read of the dataset or an edit.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ..builder.fingerprint.comparing import differs
from ..builder.fingerprint.snapshot import Place, StateSnapshot
from ..builder.fingerprint.state_walk import snapshot_beside
from ..introspect.libraries import is_library
from ..introspect.objects import reachable

#: Those of all datasets, which may have a memo in common.
_in_use: "WeakSet[Memos]" = WeakSet()
#: The `functools.lru_cache`s that only our own reads have filled, each with its count of misses.
_filled_by_us: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()
#: So few results may be models or handles. More are samples.
_FEW_RESULTS = 3


class Memos:
    """The memos that the code in a snapshot uses, as our own latest reads left them."""

    def __init__(self, state: StateSnapshot) -> None:
        self._state = state
        self._places: list[Place] = []
        self._changed: str | None = None
        self._add(state.memoized)

    def changed(self) -> str | None:
        """Name one that someone else has written to."""
        self._changed = self._changed or self._difference()
        return self._changed

    def note_reads(self) -> None:
        """Take what has just changed in the snapshot for memos."""
        if _is_alone():
            self._add(self._state.take_changed())

    def _add(self, places: list[Place]) -> None:
        if places:
            self._places += places
            self._remember()
            _in_use.add(self)

    def _remember(self) -> None:
        self._values = [(label, get()) for label, get in self._places]
        self._contents = snapshot_beside(self._state, self._values)

    def _difference(self) -> str | None:
        if not self._places:
            return None
        pairs = zip(self._places, self._values, strict=True)
        replaced = [label for (label, get), (_, value) in pairs if differs(get(), value)]
        return next(iter(replaced or self._contents.changes()), None)


@contextmanager
def our_own_reads() -> Iterator[None]:
    """Accept what the block writes to the memos of any dataset."""
    unchanged = [memos for memos in list(_in_use) if not memos.changed()] if _is_alone() else []
    try:
        yield
    finally:
        for memos in unchanged:
            if memos._difference():
                memos._changed = None
                memos._remember()


@contextmanager
def forgetting_memoized_samples(dataset: Any) -> Iterator[None]:
    """Empty its `functools.lru_cache`s of what earlier blocks alone put there, which differs in each run."""
    ours = []
    for function in reachable(dataset, forward=False):
        if type(function).__name__ == "_lru_cache_wrapper" and not is_library(function.__module__):
            info = function.cache_info()
            if not info.currsize or _filled_by_us.get(function) == info.misses:
                ours.append(function)
                if info.currsize > _FEW_RESULTS:
                    function.cache_clear()
    try:
        yield
    finally:
        _filled_by_us.update({function: function.cache_info().misses for function in ours if _is_alone()})


def _is_alone() -> bool:
    """On another thread, what changes meanwhile may be the trainer's doing."""
    return threading.current_thread() is threading.main_thread()
