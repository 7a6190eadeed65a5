"""Finds the places where a dataset keeps its transforms, and puts stand-ins there on a shallow copy."""

import copy
from collections import OrderedDict, defaultdict
from typing import Any, Protocol

from torch.utils.data import Dataset
from torchvision.datasets.vision import StandardTransform

from .detect import reachable
from .marks import mark_of
from .steps import Arguments

_CONTAINERS = (list, dict, set, OrderedDict, defaultdict)
#: Longer containers hold data, and are not searched.
_MOST_TRANSFORMS = 64


class Handler(Protocol):
    """Decides what a stand-in does."""

    def called(self, site: int, arguments: Arguments) -> Any: ...

    def touched(self, site: int, harmless: bool) -> None:
        """The dataset reached into the transform. `harmless`: it only read a plain value."""


class Sites:
    """A dataset's transforms, numbered. One object that is kept in several places is one site.

    All reads go through one working copy, since a dataset may open on first use what can be open only once.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.names: list[str] = []
        self.transforms: list[Any] = []
        self.handler: Handler | None = None
        #: How many samples have been read.
        self.reads = 0
        #: The sites whose insides the dataset was seen to use.
        self.touched: set[int] = set()
        #: Records the files that are opened during a read, for a cache on disk.
        self.opens: Any = None
        self._numbers: dict[int, int] = {}
        self._shared: set[int] = set()
        self._copy: _Copy | None = None
        for _, _, name, transform in _Copy(dataset, set()).slots:
            if self._numbers.setdefault(id(transform), len(self.names)) == len(self.names):
                self.names.append(name)
                self.transforms.append(transform)
        self._shared = {id(thing) for transform in self.transforms for thing in reachable(transform)}

    def read(self, index: int, handler: Handler | None) -> Any:
        """A sample of the working copy: with stand-ins that answer to `handler`, or with none."""
        dataset = self._answering_to(handler)
        self.reads += 1
        if self.opens is None or handler is None:
            return dataset[index]
        with self.opens:
            return dataset[index]

    def uses(self, transform: Any) -> int:
        """In how many places it is kept."""
        return sum(kept is transform for *_, kept in self._working().slots)

    def with_stand_ins(self) -> Any:
        """The working copy, to be looked at and not read."""
        return self._answering_to(self.handler or object())

    def _answering_to(self, handler: Any) -> Any:
        working = self._working()
        if handler is not self.handler:
            self.handler = handler
            for container, key, _, transform in working.slots:
                container[key] = StandIn(self, self._numbers[id(transform)]) if handler else transform
        return working.dataset

    @property
    def holders(self) -> list[Any]:
        """The working copies of the dataset, and of the datasets inside it."""
        return self._working().holders

    def release(self) -> None:
        """Drops the working copy and what it has opened, which a forked process must not inherit."""
        self._copy = self.handler = None

    def _working(self) -> "_Copy":
        self._copy = self._copy or _Copy(self.dataset, self._shared)
        return self._copy


class StandIn:
    """Looks like a transform, but reports to the handler."""

    def __init__(self, sites: Sites, site: int) -> None:
        object.__setattr__(self, "_cachedata", (sites, site))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sites, site = self._cachedata
        if sites.handler is None:
            return sites.transforms[site](*args, **kwargs)
        return sites.handler.called(site, Arguments(args, kwargs))

    def __getattribute__(self, name: str) -> Any:
        if name in ("_cachedata", "__call__"):
            return object.__getattribute__(self, name)
        sites, site = self._cachedata
        value = getattr(sites.transforms[site], name)
        if name != "__class__":
            _touch(self, harmless=value is None or isinstance(value, int | float | str | tuple))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_touch(self), name, value)

    def __iter__(self) -> Any:
        return iter(_touch(self))

    def __getitem__(self, key: Any) -> Any:
        return _touch(self)[key]

    def __len__(self) -> int:
        return len(self._cachedata[0].transforms[self._cachedata[1]])

    def __bool__(self) -> bool:
        return bool(self._cachedata[0].transforms[self._cachedata[1]])


def _touch(stand_in: StandIn, harmless: bool = False) -> Any:
    sites, site = stand_in._cachedata
    if sites.handler is not None:
        sites.handler.touched(site, harmless)
    return sites.transforms[site]


class _Copy:
    """A shallow copy of a dataset, of the datasets inside it, and of their lists and dicts.

    Those are copied because a dataset may remember samples in them, unless a transform can see them too.
    """

    def __init__(self, dataset: Any, shared: set[int]) -> None:
        self.holders: list[Any] = []
        #: Each transform's container, its key there, its name, and the transform.
        self.slots: list[tuple[Any, Any, str, Any]] = []
        self._shared = shared
        self._copies: dict[int, Any] = {}
        self.dataset = self._holder(dataset)

    def _holder(self, holder: Any) -> Any:
        if id(holder) in self._copies:
            return self._copies[id(holder)]
        clone = self._copies[id(holder)] = shallow_copy(holder)
        if clone is not holder:
            self.holders.append(clone)
            for name, value in vars(holder).items():
                if _is_transform(name, value) and not _holds_transforms(value):
                    self.slots.append((vars(clone), name, name, value))
                else:
                    vars(clone)[name] = self._attribute(name, value)
        return clone

    def _attribute(self, name: str, value: Any) -> Any:
        cls = type(value)
        if _holds_transforms(value):
            return self._holder(value)
        if cls in (list, tuple) and value and _holds_transforms(value[0]):
            return cls(self._holder(part) if _holds_transforms(part) else part for part in value)
        if cls not in _CONTAINERS or id(value) in self._shared:
            return value
        if id(value) not in self._copies:
            clone = self._copies[id(value)] = value.copy()
            items = value.items() if isinstance(value, dict) else enumerate(value)
            if cls is not set and len(value) <= _MOST_TRANSFORMS:
                self.slots += [(clone, k, f"{name}[{k!r}]", v) for k, v in items if _is_transform(name, v)]
        return self._copies[id(value)]


def shallow_copy(dataset: Any) -> Any:
    cls = type(dataset)
    if not hasattr(dataset, "__dict__"):
        return dataset
    custom_state = hasattr(cls, "__setstate__") or cls.__getstate__ is not object.__getstate__
    if hasattr(cls, "__del__"):  # The copy's end must not close what the original still uses.
        cls = type(cls.__name__, (cls,), {"__del__": lambda self: None, "__slots__": ()})
    elif not hasattr(cls, "__getattr__") and not custom_state:
        return copy.copy(dataset)
    # copy.copy would recurse for ever in a forwarding __getattr__, or drop the handles that pickling drops.
    try:
        clone = object.__new__(cls)
    except TypeError:
        return dataset if cls is not type(dataset) else copy.copy(dataset)
    vars(clone).update(vars(dataset))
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
