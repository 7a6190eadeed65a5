"""The decorator itself."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any, ParamSpec, TypeVar, overload

from torch import nn
from torch.utils import data

from ..dataset.cached_dataset import CachedDataset
from ..errors import CacheError, CacheWarning
from ..introspect import tree
from ..loader.dataloader import DataLoader, find_cache
from ..loader.device import Device, check_device
from ..loader.formats import check_format
from ..loader.torch_iterator import length_of
from ..transforms.batch_rng import combine
from .arguments import Swap
from .caches import CacheEntry, drop_orphans
from .loaders import TorchLoader, replacement

P = ParamSpec("P")
R = TypeVar("R")

_FOR_CACHE = [
    name for name in inspect.signature(CachedDataset).parameters if name not in ("dataset", "transform")
]
_FOR_LOADER = ("device", "seed", "dtype", "memory_format", "resident")
_Loaders = dict[tree.Path, TorchLoader]
_Modules = list[weakref.ref[nn.Module]]
#: One of our loaders, with the cache that it keeps alive.
_Replacement = tuple[DataLoader, CacheEntry | None]


@overload
def accelerated(function: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def accelerated(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def accelerated(function: Any = None, /, **options: Any) -> Any:
    """Replace each PyTorch DataLoader among a function's arguments with a cached one, set up alike.

    It looks inside lists, tuples and dicts. Later calls reuse a cache while its dataset is unchanged. Batches
    arrive on the device of the first `nn.Module` among the arguments, or else stay on the CPU.

    Args:
        options: The keywords of CachedDataset, such as `path`, and `device`, `seed`, `dtype`,
            `memory_format` and `resident` for the loaders.
    """
    known = [*_FOR_CACHE, *_FOR_LOADER]
    if unknown := [name for name in options if name not in known]:
        raise CacheError(f"accelerated has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    check_device(options.get("device"))
    check_format(options.get("dtype"), options.get("memory_format"))
    if function is None:
        return functools.partial(accelerated, **options)
    if not callable(function):
        raise CacheError(
            f"accelerated decorates a function, not a {type(function).__name__}. Pass options by keyword, "
            "as in @accelerated(path='caches')."
        )
    replacer = _Replacer(getattr(function, "__name__", "The function"), options)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        swap, call = Swap(), (args, kwargs)
        args, kwargs = swap.replaced(call, replacer.replacements(call))
        try:
            return function(*args, **kwargs)
        finally:
            swap.write_back()

    return wrapper


class _Replacer:
    """A function's replacements. Each lasts as its original does, and the last at a path as its dataset."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._name = name
        self._cache_options = {name: options[name] for name in _FOR_CACHE if name in options}
        self._options = {name: options[name] for name in _FOR_LOADER if name in options}
        #: These two go by the id of the dataset.
        self._caches = weakref.WeakValueDictionary[int, CacheEntry]()
        self._last: dict[int, tuple[Any, dict[tree.Path, _Replacement]]] = {}
        self._by_original = weakref.WeakKeyDictionary[TorchLoader, _Replacement]()
        #: How many replacements have begun at epoch 0.
        self._begun = 0

    def replacements(self, call: Any) -> dict[tree.Path, DataLoader]:
        found = list(tree.leaves(call, _is_leaf))
        originals = self._replaceable({path: it for path, it in found if isinstance(it, data.DataLoader)})
        modules = [weakref.ref(it) for _, it in found if isinstance(it, nn.Module)]
        datasets = {id(original.dataset): original.dataset for original in originals.values()}
        wanted = [key for key, dataset in datasets.items() if self._wants_cache(dataset)]
        caches = {key: self._current_cache(key) for key in wanted}
        if datasets.keys() - self._last.keys() or None in caches.values():
            drop_orphans(self._last, set(datasets))
        made: dict[TorchLoader, _Replacement] = {}
        for path, original in originals.items():
            key = id(original.dataset)
            _, by_path = self._last.setdefault(key, (original.dataset, {}))
            if original not in made:
                if key in caches and caches[key] is None:
                    caches[key] = self._caches[key] = CacheEntry(original.dataset, self._cache_options)
                last = self._by_original.get(original) or self._predecessor(by_path.get(path), originals)
                made[original] = self._replace(original, caches.get(key), last[0] if last else None, modules)
            by_path[path] = made[original]
        self._by_original.update(made)
        return {path: made[original][0] for path, original in originals.items()}

    def _current_cache(self, key: int) -> CacheEntry | None:
        cache = self._caches.get(key)
        return cache if cache is not None and cache.is_current() else None

    def _predecessor(self, last: _Replacement | None, originals: _Loaders) -> _Replacement | None:
        """Return what a loader made anew for each call goes on from: `last`, unless that is in this call."""
        return None if any(self._by_original.get(other) is last for other in originals.values()) else last

    def _replace(
        self, original: TorchLoader, cache: CacheEntry | None, before: DataLoader | None, modules: _Modules
    ) -> _Replacement:
        options = {"device": _device_of(modules), **self._options}
        if before is not None:
            options["seed"] = before.seed
        elif self._begun and options.get("seed") is not None:
            # With one seed, it would repeat the draws of the first.
            options["seed"] = combine(int(options["seed"]), self._begun)
        loader = replacement(original, cache.cached if cache else original.dataset, before, **options)
        if before is None:
            self._begun += 1
        loader.device = options["device"]
        # The function may move its model only after it has been called.
        loader._device_now = None if "device" in self._options else functools.partial(_device_of, modules)
        return loader, cache

    def _replaceable(self, loaders: _Loaders) -> _Loaders:
        if not loaders:
            _warn(
                f"{self._name} was given no DataLoader, so accelerated has nothing to replace. Pass the "
                "loader as an argument, or use CachedDataset and cachedata.DataLoader where it is made."
            )
        for cls in {type(loader) for loader in loaders.values()} - {data.DataLoader}:
            if not issubclass(cls, DataLoader):
                _warn(
                    f"accelerated leaves the {cls.__name__} of {self._name} as it is, since ours would not "
                    "do what that class does. Give it a CachedDataset."
                )
        return {path: loader for path, loader in loaders.items() if type(loader) is data.DataLoader}

    def _wants_cache(self, dataset: Any) -> bool:
        if isinstance(dataset, data.IterableDataset) or length_of(dataset) is None:
            _warn(f"{type(dataset).__name__} runs uncached: a cache takes __getitem__ and __len__.")
            return False
        return not isinstance(dataset, CachedDataset) and find_cache(dataset)[0] is None


def _device_of(modules: _Modules) -> Device:
    """Return the first tensor's device. Parameters come first, since a loss may keep a buffer on the CPU."""
    alive = [module for reference in modules if (module := reference()) is not None]
    tensors = chain(*(module.parameters() for module in alive), *(module.buffers() for module in alive))
    return next((tensor.device for tensor in tensors), "cpu")


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=5)


def _is_leaf(value: Any) -> bool:
    """Return whether to look no further. A long list of numbers or names is not worth a search."""
    return tree.is_not_builtin(value) or (type(value) is list and set(map(type, value)) <= {int, float, str})
