"""A script's loaders, and ours that iterate in their place."""

import argparse
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils import data

from ...decorator.caches import drop_orphans
from ...decorator.loaders import TorchLoader, is_internal, replacement
from ...errors import CacheError
from ...introspect.libraries import is_installed
from ...loader.dataloader import DataLoader, find_cache
from ...loader.device import check_device
from ...loader.torch_iterator import length_of
from ...runtime import machine
from ...runtime.progress import say
from ..cache_options import wrap
from .report import Report

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
#: A subclass that has one of these decides for itself what its batches are.
_ITERATION = "__iter__", "_get_iterator", "_index_sampler", "_auto_collation"
#: When so many caches from one line were dropped after a single pass, its datasets run uncached.
_MOST_WASTED = 3


@dataclass
class _Cache:
    line: str
    #: What our loaders read: a CachedDataset or, for `reason`, the script's own dataset.
    dataset: Any
    reason: str | None = None
    passes: int = 0


@dataclass
class _Made:
    #: Where the script made the loader, as `train.py:12`.
    line: str
    has_num_workers: bool = False
    cache: _Cache | None = None
    ours: DataLoader | None = None


class ScriptLoaders:
    """The loaders that a script has made and still holds, in order."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._made = weakref.WeakKeyDictionary[TorchLoader, _Made]()
        self._lock = threading.RLock()
        self._working_thread: int | None = None

    def add(self, loader: TorchLoader, has_num_workers: bool) -> None:
        if self._is_scripts(loader):
            self._made[loader] = _Made(_current_line(), has_num_workers)

    def iterator(self, loader: TorchLoader) -> Iterator[Any] | None:
        """Return the loader's batches, or None to leave it to PyTorch."""
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def _is_scripts(self, loader: TorchLoader) -> bool:
        is_working = self._working_thread == threading.get_ident()
        return not (is_working or is_internal(loader) or data.get_worker_info() is not None)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Leave alone the loaders that this thread makes or iterates meanwhile."""
        with self._lock:
            self._working_thread = threading.get_ident()
            try:
                yield
            finally:
                self._working_thread = None


class CachingLoaders(ScriptLoaders):
    """A dataset is cached when a loader is first iterated over it, and stays so while the script holds it."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        check_device(arguments.device)
        #: These two go by the id of the dataset. That of a plain list lasts only as its loaders do.
        self._caches = weakref.WeakValueDictionary[int, _Cache]()
        self._kept: dict[int, tuple[Any, _Cache]] = {}
        self._wasted = Counter[str]()
        self._report, self._rank = Report(), machine.rank()

    def add(self, loader: TorchLoader, has_num_workers: bool) -> None:
        super().add(loader, has_num_workers)
        if loader not in self._made:
            return
        if isinstance(loader, DataLoader):
            self._report.add(
                self._made[loader].line, loader.dataset, "it is cachedata's own already", route=None
            )
        elif _iterates_itself(loader):
            reason = f"{type(loader).__name__} iterates in its own way. Give it a CachedDataset"
            self._report.add(self._made[loader].line, loader.dataset, reason, route=None)

    def iterator(self, loader: TorchLoader) -> Iterator[Any] | None:
        if _iterates_itself(loader) or not self._is_scripts(loader):
            return None
        with self._working():
            self._rank = machine.rank()  # At exit, the process group may be gone.
            made = self._made.setdefault(loader, _Made(_current_line()))  # A copy has had no __init__.
            if made.cache is None or self._caches.get(id(loader.dataset)) is not made.cache:
                made.cache = self._cache_of(loader.dataset, made.line)
            made.cache.passes += 1
            options = {"device": self._arguments.device or "cpu"}
            if made.has_num_workers and not loader.num_workers:
                options["num_workers"] = 0
            made.ours = replacement(loader, made.cache.dataset, made.ours, **options)
            cached = find_cache(made.cache.dataset)[0]
            route = "plain" if cached is None else cached.explain().route
            reason = made.cache.reason if cached is None else cached.explain()._declined
            self._report.add(made.line, loader.dataset, reason, route, made.ours.stats)
        return iter(made.ours)

    def finish(self) -> None:
        if self._rank == 0:
            self._report.show(self._arguments.json)

    def _cache_of(self, dataset: Any, line: str) -> _Cache:
        if (cache := self._caches.get(id(dataset))) is not None:
            return cache
        if find_cache(dataset)[0] is not None:
            cache = _Cache(line, dataset)
        elif not is_cacheable(dataset):
            cache = _Cache(line, dataset, "a cache takes a dataset with __getitem__ and __len__")
        elif self._wastes_caches(line):
            cache = _Cache(line, dataset, "this line gets a new dataset for each pass. Make the dataset once")
        else:
            cache = self._build(dataset, line)
            self._kept[id(dataset)] = dataset, cache
        self._caches[id(dataset)] = cache
        return cache

    def _build(self, dataset: Any, line: str) -> _Cache:
        try:
            cached = wrap(dataset, None, self._arguments)
        except CacheError as error:  # The script runs without us, so it has to run with us.
            say(f"the loader of {line} runs uncached:", *str(error).splitlines())
            return _Cache(line, dataset, " ".join(str(error).splitlines()))
        if cached.explain().route == "plain":
            return _Cache(line, dataset, cached.explain()._declined)
        return _Cache(line, cached)

    def _wastes_caches(self, line: str) -> bool:
        """Free the caches of datasets that are gone, and return whether to build no more for this line."""
        if self._wasted[line] < _MOST_WASTED:
            used_once = {key: cache.line for key, (_, cache) in self._kept.items() if cache.passes == 1}
            drop_orphans(self._kept, set())
            self._wasted.update(where for key, where in used_once.items() if key not in self._caches)
        return self._wasted[line] >= _MOST_WASTED


def is_cacheable(dataset: Any) -> bool:
    return not isinstance(dataset, data.IterableDataset) and length_of(dataset) is not None


def _iterates_itself(loader: TorchLoader) -> bool:
    return any(getattr(type(loader), name) is not getattr(data.DataLoader, name) for name in _ITERATION)


def _current_line() -> str:
    """Return the innermost line of the user's own code that is running, or else the outermost of all."""
    frame: FrameType = sys._getframe()
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if not (is_installed(file) or file.startswith((_PACKAGE, "<"))):
            break
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
