"""The one object walker: `children` lists what an object refers to, and `reachable` follows that."""

import gc
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ..runtime.log import log_ignored
from .bytecode import code_names
from .libraries import is_users
from .marks import Marked

Kind = Literal["attribute", "slot", "member", "item", "cell", "global", "default", "wrapped"]
#: What a getter returns once its attribute, item or variable is gone.
ABSENT = object()


class Unsearched:
    """A base for our own notes on the user's objects. They lead to whole modules, which no read runs."""


#: `reachable` stops at these. A logger leads to every handler, and to the records that those keep.
LEAVES = (
    str,
    bytes,
    int,
    float,
    type(None),
    np.ndarray,
    np.generic,
    torch.Tensor,
    os.PathLike,
    logging.Logger,
    Unsearched,
)
MOST_OBJECTS = 5000
#: Longer containers hold data, and only their start is searched.
MOST_ITEMS = 64
_CONTAINERS = (dict, list, tuple, set, deque)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    **dict.fromkeys((Marked, staticmethod, classmethod), ("__wrapped__",)),
}


class Child(NamedTuple):
    """One reference from an object to another, with the means to read it again and to replace it."""

    kind: Kind
    name: Any
    value: Any
    #: The dict, list or class that has it under `name`, or what `descriptor` applies to. None if read-only.
    holder: Any = None
    descriptor: Any = None

    def getter(self) -> Callable[[], Any]:
        """Return a function that reads the current value. For an attribute, it runs no Python code."""
        _, name, value, holder, descriptor = self
        if descriptor is not None:
            return partial(read_slot, descriptor, holder)
        if issubclass(type(holder), dict):
            return partial(dict.get, holder, name, ABSENT)
        if issubclass(type(holder), type):
            return partial(vars(holder).get, name, ABSENT)
        return lambda: value if holder is None else holder[name] if name < len(holder) else ABSENT

    def put(self, value: Any) -> None:
        """Replace the value. Raises LookupError if it is read-only."""
        if self.holder is None:
            raise LookupError(self.name)
        if self.descriptor is not None:
            self.descriptor.__set__(self.holder, value)
        elif issubclass(type(self.holder), type):
            setattr(self.holder, self.name, value)
        else:
            self.holder[self.name] = value


def own_dict(obj: Any) -> Any:
    """Return the object's `__dict__`, or None. Unlike `vars`, this never asks `__getattr__`."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return None


def children(obj: Any, *kinds: Kind, namespace: Callable[[Any], Any] = own_dict) -> list[Child]:
    """Return the object's references of the given kinds, or of all. `namespace` finds its `__dict__`."""
    cls = type(obj)
    found = list(_wrapped(obj))
    if cls is FunctionType:
        found += _function_parts(obj)
    elif issubclass(cls, _CONTAINERS) and (not kinds or "item" in kinds):
        items = dict.items(obj) if issubclass(cls, dict) else enumerate(obj)
        holder = obj if issubclass(cls, dict | list) else None
        found += [Child("item", key, item, holder) for key, item in list(islice(items, MOST_ITEMS))]
    if issubclass(cls, type):
        found += [Child("attribute", name, value, obj) for name, value in list(vars(obj).items())]
    elif cls not in _CONTAINERS:
        if has_dict := issubclass(type(own := namespace(obj)), dict):  # A proxy may answer with anything.
            found += [Child("attribute", name, value, own) for name, value in list(dict.items(own))]
        for base in cls.__mro__[:-1]:
            is_slotted = "__slots__" in vars(base)
            if is_slotted or not (has_dict or found):  # A class written in C has members instead.
                for name, slot in _descriptors(base):
                    if (value := read_slot(slot, obj)) is not ABSENT:
                        found.append(Child("slot" if is_slotted else "member", name, value, obj, slot))
    return [child for child in found if child.kind in kinds] if kinds else found


def attributes(obj: Any) -> dict[str, Any]:
    """Return what the object keeps in its `__dict__` and its slots, without running any of its code."""
    return {child.name: child.value for child in children(obj, "attribute", "slot")}


def variables(function: FunctionType) -> dict[str, Child]:
    """Return the globals and the enclosing variables that a function names."""
    return {child.name: child for child in children(function, "global", "cell")}


def slots(cls: type) -> list[tuple[str, Any]]:
    """Return the name and the descriptor of each slot of a class, whether or not an object has filled it."""
    return [slot for base in cls.__mro__ if "__slots__" in vars(base) for slot in _descriptors(base)]


def read_slot(descriptor: Any, holder: Any) -> Any:
    try:
        return descriptor.__get__(holder)
    except (AttributeError, ValueError):  # The slot or the cell is empty.
        return ABSENT


def _descriptors(cls: type) -> list[tuple[str, Any]]:
    return [item for item in vars(cls).items() if type(item[1]) is MemberDescriptorType]


def _wrapped(obj: Any) -> Iterator[Child]:
    cls = type(obj)
    if type(cls) is type and cls in _WRAPPERS:  # Another metaclass may be unhashable.
        yield from (Child("wrapped", name, getattr(obj, name)) for name in _WRAPPERS[cls])
    elif cls is cached_property:
        yield Child("wrapped", "fget", obj.func)
    elif cls.__name__ == "_lru_cache_wrapper":
        yield Child("wrapped", "__wrapped__", obj.__wrapped__)
    elif issubclass(cls, weakref.ref):
        yield Child("wrapped", "()", weakref.ref.__call__(obj))
    elif cls in weakref.ProxyTypes:
        with suppress(ReferenceError, AttributeError):  # A method taken from a proxy is bound to its target.
            yield Child("wrapped", "()", obj.__getattribute__.__self__)


def memoized_results(wrapper: Any) -> list[Any]:
    """Return the results that a `functools.lru_cache` holds. Only the collector can see them."""
    held = [obj for obj in gc.get_referents(wrapper) if obj is not vars(wrapper)]
    place = max(n for n, obj in enumerate(held) if type(obj) is dict)
    if wrapper.cache_parameters()["maxsize"] is None:
        return list(held[place].values())
    keys = set(map(id, held[place]))
    return [obj for obj in held[:place] if id(obj) not in keys and not isinstance(obj, type)]


def _function_parts(function: FunctionType) -> Iterator[Child]:
    space, code = function.__globals__, function.__code__
    yield from (Child("global", name, space[name], space) for name in sorted(space.keys() & code_names(code)))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if (value := read_slot(CellType.cell_contents, cell)) is not ABSENT:
            yield Child("cell", name, value, cell, CellType.cell_contents)
    yield from (
        Child("default", name, getattr(function, name)) for name in ("__defaults__", "__kwdefaults__")
    )


def reachable(
    root: Any, ignoring: Iterable[Any] = (), forward: bool = True, stop_at: tuple[type, ...] = ()
) -> Iterator[Any]:
    """Yield the objects that `root` leads to, the nearest first, and at most MOST_OBJECTS.

    With `forward`, a proxy shows the attributes of its target. That runs its code, and counts as a use of it.
    Objects of the classes in `stop_at` are yielded, and not looked into.
    """

    def expand(obj: Any) -> list[Any]:
        return [] if issubclass(type(obj), stop_at) else neighbours(obj, forward)

    return breadth_first([root], expand, {id(obj): obj for obj in ignoring})


def breadth_first(
    roots: Iterable[Any],
    expand: Callable[[Any], Iterable[Any]],
    seen: dict[int, Any],
    most: int = MOST_OBJECTS,
    leaves: tuple[type, ...] = LEAVES,
) -> Iterator[Any]:
    """Yield each object once, and put it in `seen` by its id, until that has `most`. It skips `leaves`."""
    queue = deque(roots)
    while queue and len(seen) < most:
        obj = queue.popleft()
        if not issubclass(type(obj), leaves) and id(obj) not in seen:
            seen[id(obj)] = obj
            yield obj
            queue.extend(expand(obj))


def neighbours(obj: Any, forward: bool = True) -> list[Any]:
    """Return what a search visits after `obj`: its children and its class, but no code of a library."""
    cls = type(obj)
    if issubclass(cls, ModuleType):
        return []
    if issubclass(cls, type):
        own = [child.value for base in obj.__mro__ if is_users(base.__module__) for child in children(base)]
        # A MONAI transform that was never seeded draws from a generator of its base class.
        return own + [vars(base)["R"] for base in obj.__mro__ if "R" in vars(base)]
    found: list[Any] = [cls]
    for kind, _, value, _, _ in children(obj, namespace=_forwarded_dict if forward else own_dict):
        if kind != "global" or is_users(obj.__module__):
            found.append(value)
            if kind == "global" and type(value) is ModuleType and is_users(value.__name__):
                found += [vars(value).get(name) for name in sorted(code_names(obj.__code__))]
    return found


def _forwarded_dict(obj: Any) -> Any:
    """Return `vars(obj)`, or None. For a proxy, that is the `__dict__` of its target."""
    try:
        return vars(obj)
    except (TypeError, ReferenceError):
        return None
    except Exception:
        log_ignored("looking for an object's attributes")
        return None


def users_functions(roots: Iterable[Any], ignoring: Iterable[Any] = ()) -> Iterator[FunctionType]:
    found = (obj for root in roots for obj in reachable(root, ignoring))
    return (obj for obj in found if type(obj) is FunctionType and is_users(obj.__module__))


def names_attribute(root: Any, holder: Any, name: str) -> bool:
    """Return whether `root` leads to `holder`, as a bound method does, and its own code uses that name."""
    named = any(name in code_names(function.__code__) for function in users_functions([root], [holder]))
    return named and any(obj is holder for obj in reachable(root))
