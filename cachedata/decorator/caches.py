"""The caches that a decorated function has built, for as long as they are right and of use."""

import weakref
from contextlib import suppress
from typing import Any

from ..dataset import CachedDataset
from ..errors import CacheError
from ..fingerprint.recipe import Fingerprint
from ..fingerprint.sources import stamp_of
from ..fingerprint.walker import hash_of
from ..naming import files_of
from ..split.sites import Sites
from ..split.steps import steps_of


class Kept:
    """A cache, and what its dataset was like. Nobody wraps it again, so we have to notice changes."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        sites = Sites(dataset)
        fingerprint = _fingerprint(sites)
        self.dataset, self._steps, self._stamps = dataset, _steps(sites), _stamps(dataset)
        self.cached = CachedDataset(dataset, **options)
        self._parts = None
        if fingerprint is not None:
            fingerprint.leave_out_scratch()
            self._parts = fingerprint.parts(self.cached._pipeline.plan, False)

    def is_current(self) -> bool:
        sites = Sites(self.dataset)
        if list(map(id, _steps(sites))) != list(map(id, self._steps)):
            return False
        if self.cached._pipeline.store is None:  # It reads the dataset itself.
            return len(self.cached) == len(self.dataset)
        if self._parts is None or (fingerprint := _fingerprint(sites)) is None:
            return False
        return not fingerprint.differences(self._parts) and _stamps(self.dataset) == self._stamps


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


def _fingerprint(sites: Sites) -> Fingerprint | None:
    with suppress(CacheError):
        return Fingerprint(sites)
    return None


def _steps(sites: Sites) -> list[Any]:
    return [step.function for transform in sites.transforms for step in steps_of(transform)]


def _stamps(dataset: Any) -> str:
    """Of the files that the dataset lists for its samples."""
    if not len(dataset) or not files_of(dataset, 0):
        return ""
    return hash_of([stamp_of(file) for index in range(len(dataset)) for file in files_of(dataset, index)])
