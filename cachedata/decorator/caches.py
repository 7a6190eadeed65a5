"""The caches that a decorated function has built, for as long as they are right and of use."""

import gc
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from ..dataset.cached_dataset import CachedDataset
from ..introspect.naming import files_of
from ..runtime.hashing import hash_of
from ..storage.sources import stamp_of

_PARKED = "_cachedata_parked"


class SharedDataset(CachedDataset):
    """A cached dataset whose assignments reach the caller's dataset, as they would without the decorator."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or get_worker_info() is not None or hasattr(self._wrapped, name):
            super().__setattr__(name, value)
        else:
            self._assign(name, value)

    def _assign(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)
        self._for_epoch()


class CacheEntry:
    """A cache with its files' stamps. It follows changes to its dataset by itself, but not to the files."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self.dataset, self._stamps = dataset, _stamps(dataset)
        self.cached = SharedDataset(dataset, **options)

    def is_current(self) -> bool:
        if _stamps(self.dataset) != self._stamps:
            return False
        return self.cached._for_epoch().length + len(self.cached.explain().skipped) == len(self.dataset)


def drop_orphans(entries: dict[int, tuple[Any, Any]], wanted: set[int]) -> None:
    """Drop those entries, (dataset, what is kept for it) by id, whose dataset nobody else holds.

    What is kept holds its dataset, so a weak reference alone would never die. For one collection the dataset
    is made the only owner of its entry, and the two go or stay together.
    """
    parked = [_park(entries.pop(key)) for key in entries.keys() - wanted]
    try:
        if any(parked):
            gc.collect()
    finally:
        for reference in filter(None, parked):
            if (dataset := reference()) is not None:
                entries[id(dataset)] = vars(dataset).pop(_PARKED)


def _park(entry: tuple[Any, Any]) -> "weakref.ref[Any] | None":
    try:
        reference = weakref.ref(entry[0])
        vars(entry[0])[_PARKED] = entry
    except TypeError:  # A list, or a class with slots.
        return None
    return reference


def _stamps(dataset: Any) -> str:
    """Return a hash of the stamps of the files that the dataset lists for its samples."""
    if not len(dataset) or not files_of(dataset, 0):
        return ""
    return hash_of([stamp_of(file) for index in range(len(dataset)) for file in files_of(dataset, index)])
