"""Finds the places where a dataset keeps its transforms, and puts stand-ins there on a shallow copy."""

import copy
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset
from torchvision.datasets.vision import StandardTransform

from .marks import mark_of
from .steps import Arguments


class StandIn:
    """Looks like the transform, but hands its calls to `handler`."""

    def __init__(self, transform: Any, site: int, handler: Callable[[int, Arguments], Any]) -> None:
        self._cachedata = transform, site, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _, site, handler = self._cachedata
        return handler(site, Arguments(args, kwargs))

    def __getattribute__(self, name: str) -> Any:
        own = name in ("_cachedata", "__call__")
        return object.__getattribute__(self, name) if own else getattr(self._cachedata[0], name)

    def __bool__(self) -> bool:
        return bool(self._cachedata[0])


class Sites:
    """A dataset's transforms, numbered. One object that is kept in several places is one site."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.names: list[str] = []
        self.transforms: list[Any] = []
        self._numbers: dict[int, int] = {}
        _copy(dataset, self._note, {})

    def copy(self, handler: Callable[[int, Arguments], Any] | None = None) -> Any:
        """A shallow copy of the dataset. With a handler, it has a stand-in for each transform."""

        def replace(name: str, transform: Any) -> Any:
            return StandIn(transform, self._numbers[id(transform)], handler) if handler else transform

        return _copy(self.dataset, replace, {})

    def in_next_epoch(self) -> "Sites | None":
        """The same, on a copy whose epoch counters have moved on. None if the dataset has no such thing."""
        copies: dict[int, Any] = {}
        later = _copy(self.dataset, lambda name, transform: transform, copies)
        moved = False
        for original, holder in copies.items():
            for name, value in vars(holder).items() if id(holder) != original else ():
                if "epoch" in name.lower() and (value is None or type(value) is int):
                    vars(holder)[name], moved = (value or 0) + 1, True
        return Sites(later) if moved else None

    def _note(self, name: str, transform: Any) -> Any:
        if self._numbers.setdefault(id(transform), len(self.names)) == len(self.names):
            self.names.append(name)
            self.transforms.append(transform)
        return transform


class Extended(Dataset[Any]):
    """A dataset followed by CachedDataset's `transform=`."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.transform = transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        sample = self.dataset[index]
        # Not isinstance, which a placeholder would take for a use.
        if not issubclass(type(sample), tuple | list):
            return self.transform(sample)
        return getattr(sample, "_make", type(sample))([self.transform(sample[0]), *sample[1:]])


def shallow_copy(dataset: Any) -> Any:
    cls = type(dataset)
    if not hasattr(dataset, "__dict__"):
        return dataset
    if hasattr(cls, "__del__"):  # The copy's end must not close what the original still uses.
        cls = type(cls.__name__, (cls,), {"__del__": lambda self: None, "__slots__": ()})
    elif not hasattr(cls, "__getattr__") and not hasattr(cls, "__setstate__") and not _drops_state(cls):
        return copy.copy(dataset)
    # copy.copy would recurse for ever in a forwarding __getattr__, or drop the handles that pickling drops.
    try:
        clone = object.__new__(cls)
    except TypeError:
        return dataset if cls is not type(dataset) else copy.copy(dataset)
    vars(clone).update(vars(dataset))
    return clone


def _drops_state(cls: type) -> bool:
    return cls.__getstate__ is not object.__getstate__


def _copy(holder: Any, replace: Callable[[str, Any], Any], copies: dict[int, Any]) -> Any:
    if id(holder) in copies:
        return copies[id(holder)]
    clone = copies[id(holder)] = shallow_copy(holder)
    if clone is not holder:
        for name, value in vars(holder).items():
            if _holds_transforms(value):
                vars(clone)[name] = _copy(value, replace, copies)
            elif type(value) in (list, tuple) and value and _holds_transforms(value[0]):
                parts = (_copy(part, replace, copies) if _holds_transforms(part) else part for part in value)
                vars(clone)[name] = type(value)(parts)
            elif _is_transform(name, value):
                vars(clone)[name] = replace(name, value)
    return clone


def _holds_transforms(value: Any) -> bool:
    if isinstance(value, Dataset) or type(value) is StandardTransform:
        return True
    # A dataset need not inherit from torch's.
    return hasattr(type(value), "__getitem__") and "transform" in getattr(value, "__dict__", ())


def _is_transform(name: str, value: Any) -> bool:
    if not callable(value) or isinstance(value, type):
        return False
    named = "transform" in name.lower() or "augment" in name.lower()
    return named or type(value).__module__.startswith("torchvision.transforms") or mark_of(value) is not None
