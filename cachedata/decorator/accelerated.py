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
from .caches import Caches, Kept, drop_orphans
from .loaders import like

P = ParamSpec("P")
R = TypeVar("R")

_FOR_CACHE = [
    name for name in inspect.signature(CachedDataset).parameters if name not in ("dataset", "transform")
]
_FOR_LOADER = ("device", "seed", "dtype", "memory_format", "resident")


@overload
def accelerated(function: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def accelerated(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def accelerated(function: Any = None, /, **options: Any) -> Any:
    """Replaces each stock DataLoader among a function's arguments with a cached one of the same settings.

    It looks inside lists, tuples and dicts. Later calls reuse a cache while its dataset is unchanged. Batches
    arrive on the device of the first `nn.Module` among the arguments, or else stay on the CPU.

    Args:
        options: The keywords of CachedDataset, such as `path`, and `device`, `seed`, `dtype`,
            `memory_format` and `resident` for the loaders.
    """
    if unknown := [name for name in options if name not in (*_FOR_CACHE, *_FOR_LOADER)]:
        raise CacheError(
            f"accelerated has no option {unknown[0]!r}. It takes {', '.join([*_FOR_CACHE, *_FOR_LOADER])}."
        )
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
    """Keeps a replacement while its stock loader lives, and the last at each place while its dataset does."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._name = name
        self._caches = Caches({name: options[name] for name in _FOR_CACHE if name in options})
        self._options = {name: options[name] for name in _FOR_LOADER if name in options}
        self._by_stock: weakref.WeakKeyDictionary[Any, tuple[DataLoader, Kept | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._last: dict[int, tuple[Any, dict[tree.Path, tuple[DataLoader, Kept | None]]]] = {}
        #: How many replacements have begun at epoch 0.
        self._begun = 0

    def replacements(self, call: Any) -> dict[tree.Path, DataLoader]:
        found = list(tree.leaves(call, _is_leaf))
        stocks = self._stock_loaders(
            {place: thing for place, thing in found if isinstance(thing, data.DataLoader)}
        )
        modules = [weakref.ref(thing) for _, thing in found if isinstance(thing, nn.Module)]
        datasets = {id(stock.dataset): stock.dataset for stock in stocks.values()}
        datasets = {key: dataset for key, dataset in datasets.items() if self._wants_cache(dataset)}
        kept = {key: self._caches.current(dataset) for key, dataset in datasets.items()}
        used = {id(stock.dataset) for stock in stocks.values()}
        if used - self._last.keys() or None in kept.values():
            drop_orphans(self._last, used)
        made: dict[Any, tuple[DataLoader, Kept | None]] = {}
        for place, stock in stocks.items():
            key = id(stock.dataset)
            _, places = self._last.setdefault(key, (stock.dataset, {}))
            if stock not in made:
                if key in kept:
                    kept[key] = kept[key] or self._caches.build(stock.dataset)
                before = self._by_stock.get(stock) or self._successor(places.get(place), stocks)
                made[stock] = self._replacement(stock, kept.get(key), before, modules)
            places[place] = made[stock]
        self._by_stock.update(made)
        return {place: made[stock][0] for place, stock in stocks.items()}

    def _successor(self, pair: Any, stocks: dict[tree.Path, Any]) -> Any:
        """A loader made anew for each call carries on from the last, unless that is in this call too."""
        return None if any(self._by_stock.get(other) is pair for other in stocks.values()) else pair

    def _replacement(
        self, stock: Any, kept: Kept | None, before: Any, modules: list["weakref.ref[nn.Module]"]
    ) -> tuple[DataLoader, Kept | None]:
        options = {"device": _device_of(modules), **self._options}
        if before:
            options["seed"] = before[0].seed
        elif self._begun and options.get("seed") is not None:
            # With one seed, it would repeat the draws of the first.
            options["seed"] = combine(int(options["seed"]), self._begun)
        loader = like(stock, kept.cached if kept else stock.dataset, before and before[0], **options)
        self._begun += not before
        loader.device = options["device"]
        # The function may move its model only after it has been called.
        loader._device_now = None if "device" in self._options else functools.partial(_device_of, modules)
        return loader, kept

    def _stock_loaders(self, loaders: dict[tree.Path, Any]) -> dict[tree.Path, Any]:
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
        return {place: loader for place, loader in loaders.items() if type(loader) is data.DataLoader}

    def _wants_cache(self, dataset: Any) -> bool:
        if isinstance(dataset, data.IterableDataset) or length_of(dataset) is None:
            _warn(f"{type(dataset).__name__} runs uncached: a cache takes __getitem__ and __len__.")
            return False
        return not isinstance(dataset, CachedDataset) and find_cache(dataset)[0] is None


def _device_of(modules: list["weakref.ref[nn.Module]"]) -> Device:
    """Parameters come first, since a loss may hold a buffer that stays on the CPU."""
    alive = [module for reference in modules if (module := reference()) is not None]
    tensors = chain(*(module.parameters() for module in alive), *(module.buffers() for module in alive))
    return next((tensor.device for tensor in tensors), "cpu")


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=5)


def _is_leaf(value: Any) -> bool:
    """A long list of numbers or names is not worth a search."""
    return tree.is_not_builtin(value) or (type(value) is list and set(map(type, value)) <= {int, float, str})
