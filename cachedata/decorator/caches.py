"""The caches that a decorated function has built, for as long as they are right and of use."""

import weakref
from typing import Any

from ..dataset import CachedDataset
from ..fingerprint.sources import stamp_of
from ..fingerprint.walker import hash_of
from ..naming import files_of


class Kept:
    """A cache follows changes to its dataset by itself, but not those to the dataset's files."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self.dataset, self._stamps = dataset, _stamps(dataset)
        self.cached = CachedDataset(dataset, **options)

    def is_current(self) -> bool:
        if _stamps(self.dataset) != self._stamps:
            return False
        return self.cached._for_epoch().length + len(self.cached.explain().skipped) == len(self.dataset)


class Caches:
    """By dataset. A cache lasts while someone holds its `Kept`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._kept: weakref.WeakValueDictionary[int, Kept] = weakref.WeakValueDictionary()

    def current(self, dataset: Any) -> Kept | None:
        kept = self._kept.get(id(dataset))
        return kept if kept is not None and kept.is_current() else None

    def build(self, dataset: Any) -> Kept:
        kept = self._kept[id(dataset)] = Kept(dataset, self._options)
        return kept


def _stamps(dataset: Any) -> str:
    """Of the files that the dataset lists for its samples."""
    if not len(dataset) or not files_of(dataset, 0):
        return ""
    return hash_of([stamp_of(file) for index in range(len(dataset)) for file in files_of(dataset, index)])
