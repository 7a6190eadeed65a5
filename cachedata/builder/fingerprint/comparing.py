"""Compares values with what they were. `==` would ignore types and order, and users define it."""

import ctypes
import gc
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import cache
from itertools import chain, compress
from operator import is_, is_not, mul, not_
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...introspect.libraries import is_library
from ...introspect.objects import attributes
from ...runtime.log import log_ignored

CONTAINERS: tuple[Any, ...] = (dict, list, set, deque)
_EXACT = {type(None), bool, int, str, bytes}
_POINTER = ctypes.sizeof(ctypes.c_void_p)
#: From this length, lists are compared by their memory.
_LONG = 256


class Containers:
    """Containers of one class, and shallow copies of them."""

    def __init__(self, label: str, now: list[Any]) -> None:
        self.label, self.now, self.old = label, now, list(map(_copy, now))
        self._layout = self._layout_now()
        #: Each torch module has a dozen such.
        self._were_empty = not any(self.old) and all(type(each) in (*CONTAINERS, OrderedDict) for each in now)

    def are_edited(self) -> bool:
        """Return whether they differ from their copies by more than what looking into them adds."""
        if self._were_empty:
            return any(self.now)
        if self._is_one_list():
            return is_edited(self.now[0], self.old[0])
        layout = self._layout_now()
        if layout[0] == self._layout[0] and all(map(_are_identical, layout[1:], self._layout[1:])):
            return False
        if any(map(is_edited, self.now, self.old)):
            return True
        self._layout = layout
        return False

    def drop(self, indices: set[int]) -> None:
        """Stop watching some. The others must be unedited."""
        kept = [index not in indices for index in range(len(self.now))]
        self.now, self.old = list(compress(self.now, kept)), list(compress(self.old, kept))
        self._layout = self._layout_now()

    def _is_one_list(self) -> bool:
        return len(self.now) == 1 and type(self.now[0]) is list

    def _layout_now(self) -> list[list[Any]]:
        """Return the sizes, and all that they hold. This runs in C, however many they are."""
        if not self.now or self._is_one_list():
            return [[]]
        cls = type(self.now[0])
        base = OrderedDict if issubclass(cls, OrderedDict) else _base(cls)
        sizes = list(map(len if cls is base else base.__len__, self.now))
        if cls is list:
            return [sizes, gc.get_referents(*self.now)]
        items = list(chain.from_iterable(self.now if cls is base else map(base.__iter__, self.now)))
        if not issubclass(cls, dict):
            return [sizes, items]
        # The collector is the quickest to list the values, but for some dicts it lists more or fewer.
        if cls is not dict or len(values := gc.get_referents(*self.now)) != len(items):
            values = list(chain.from_iterable(map(dict.values, self.now)))
        return [sizes, items, values]


def is_edited(now: Any, copy: Any) -> bool:
    """Return whether a container differs from its shallow copy by more than what looking into it adds."""
    return differs(now if type(now) is type(copy) else _copy(now), copy) and not has_only_defaults(now, copy)


def has_only_defaults(now: Any, old: Any) -> bool:
    """Return whether it is a defaultdict that differs from `old` only by entries with the default value."""
    if not isinstance(now, defaultdict) or not is_constant(now.default_factory):
        return False
    default = now.default_factory()  # type: ignore[misc]
    if differs(list(now)[: len(old)], list(old)):
        return False
    return not any(differs(value, old.get(key, default)) for key, value in now.items())


def is_constant(factory: Any) -> bool:
    """Return whether calling it is sure to change nothing. A factory may count, as a vocabulary's does."""
    if type(factory) is FunctionType:
        return not factory.__code__.co_names and not factory.__code__.co_freevars
    return type(factory) is type and factory.__module__ == "builtins"


def is_unequal(now: Any, old: Any) -> bool:
    """Return what `!=` says. That is quick, and what is unequal also `differs`."""
    try:
        return now is not old and bool(now != old)
    except Exception:  # Two arrays, for one.
        log_ignored("comparing a value with what it was")
        return True


def differs(now: Any, old: Any) -> bool:
    """Return whether code could tell the two apart, other than by their identity."""
    try:
        return now is not old and _differs(now, old)
    except Exception:  # Two arrays, or objects that hold themselves.
        log_ignored("comparing a value with what it was")
        return True


def _differs(now: Any, old: Any) -> bool:
    cls = type(now)
    if now is old or cls is not type(old):
        return now is not old
    if cls in _EXACT:
        return bool(now != old)
    if cls in (list, tuple, deque):
        return _items_differ(now, old)
    if cls is dict:
        return _items_differ(now, old) or _items_differ(now.values(), old.values())
    if now != old:
        return True
    if issubclass(cls, float | complex | np.inexact):  # Zero has a sign.
        return repr(now) != repr(old)
    if issubclass(cls, np.ndarray | torch.Tensor):
        return bool(now.dtype != old.dtype or now.shape != old.shape)
    if issubclass(cls, set | frozenset):
        twins = {item: item for item in old}
        return any(_differs(item, twins[item]) for item in now)
    if issubclass(cls, dict) and _differs(_copy(now), _copy(old)):
        return True
    if issubclass(cls, list | tuple | deque) and _items_differ(now, old):
        return True
    if cls in (Namespace, SimpleNamespace) or not is_library(cls.__module__):
        return _differs(attributes(now), attributes(old))
    return False


def _items_differ(now: Iterable[Any], old: Iterable[Any]) -> bool:
    ones, others = (items if type(items) is list else list(items) for items in (now, old))
    if len(ones) != len(others):
        return True
    if _are_identical(ones, others):
        return False
    if len(ones) >= _LONG:
        replaced = list(map(is_not, ones, others))
        ones, others = list(compress(ones, replaced)), list(compress(others, replaced))
        if (_EXACT | {float}).issuperset(types := list(map(type, ones))):
            if ones != others or types != list(map(type, others)):
                return True
            zeros = list(map(not_, ones)) if float in types else []
            return repr(list(compress(ones, zeros))) != repr(list(compress(others, zeros)))
    return any(map(_differs, ones, others))


def _base(cls: type) -> Any:
    return next(base for base in CONTAINERS if issubclass(cls, base))


def _copy(container: Any) -> Any:
    cls = type(container)
    if cls in CONTAINERS:
        return container.copy()
    if issubclass(cls, dict):
        return dict(OrderedDict.items(container) if issubclass(cls, OrderedDict) else dict.items(container))
    return _base(cls)(_base(cls).__iter__(container))


def _are_identical(now: list[Any], old: list[Any]) -> bool:
    """Return whether two lists hold the very same objects. For a million, that takes under a millisecond."""
    if len(now) != len(old):
        return False
    if len(now) < _LONG or (memcmp := _memcmp()) is None:
        return all(map(is_, now, old))
    # The lengths and addresses are read within one call to C, so that no thread resizes a list meanwhile.
    size = map(mul, map(min, map(len, [now]), map(len, [old])), [_POINTER])
    return not next(map(memcmp, [_items_pointer(now)], [_items_pointer(old)], size))


def _items_pointer(items: list[Any]) -> ctypes.c_void_p:
    """Return a view of the field of CPython's list that points to its items."""
    return ctypes.c_void_p.from_address(id(items) + list.__basicsize__ - 2 * _POINTER)


@cache
def _memcmp() -> Any:
    """Return a memcmp that keeps the GIL, or None if lists cannot be compared with it."""
    if sys.implementation.name != "cpython" or "t" in getattr(sys, "abiflags", "t"):
        return None
    if list.__basicsize__ != object.__basicsize__ + 3 * _POINTER or not hasattr(ctypes.pythonapi, "memcmp"):
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return signature(("memcmp", ctypes.pythonapi))
