"""Takes apart the objects that have no tag of their own, and puts them together again.

Their schemas name classes and functions, so only a cache in memory holds them.
"""

import copyreg
import inspect
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

#: A sample only refers to these. A copy would stop following them, or be as large as they are.
_SHARED = (
    *(Dataset, torch.nn.Module, torch.Generator, torch.UntypedStorage, torch.TypedStorage),
    *(random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator),
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@dataclass
class Parts:
    """What `__reduce_ex__` returns. It is stored as any dataclass is, and the decoder then calls `build`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    state: Any = None
    items: list[Any] | None = None
    entries: dict[Any, Any] | None = None

    def build(self) -> Any:
        value = self.function(*self.args)
        if self.state is not None and hasattr(type(value), "__setstate__"):
            value.__setstate__(self.state)
        elif self.state is not None:
            attributes, slots = self.state if type(self.state) is tuple else (self.state, None)
            _with_attributes(value, attributes or {}, slots or {})
        for item in self.items or ():
            value.append(item)
        for key, item in (self.entries or {}).items():
            value[key] = item
        return value


def is_named(value: Any) -> bool:
    """Return whether it is a class, a function or a constant that is the same object in every sample."""
    if isinstance(value, type) or value is Ellipsis:
        return True
    if not inspect.isroutine(value):
        return False
    if isinstance(getattr(value, "__self__", None), type):  # A class method.
        return True
    found: Any = sys.modules.get(getattr(value, "__module__", ""))
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


def take_apart(value: Any) -> tuple[Parts, bool]:
    """Return an object's parts, and whether they are known to be all of it. Raises if it has none."""
    cls = type(value)
    if cls in (object, FunctionType) or issubclass(cls, _SHARED) or hasattr(cls, "__del__"):
        raise TypeError("a copy cannot take its place")
    if str(cls.__module__).startswith("cachedata."):
        raise TypeError("it stands in for something else")
    if cls in (set, frozenset):
        return Parts(cls, (list(value),)), True
    if cls is MappingProxyType:  # Pickle cannot name this class, and a build's workers send schemas.
        return Parts(_read_only, (dict(value),)), True
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value), True
    if not _is_plain(cls):
        reduced: Any = (
            copyreg.dispatch_table[cls](value) if cls in copyreg.dispatch_table else value.__reduce_ex__(4)
        )
        if type(reduced) is str:  # The name of a global.
            return Parts(_global, (value.__module__, reduced)), False
        function, args, state, items, entries = reduced + (None,) * (5 - len(reduced))
        return Parts(function, args, state, items and list(items), entries and dict(entries)), False
    attributes, slots = attributes_of(value)
    if cls.__eq__ is object.__eq__ and (not (attributes or slots) or _is_a_global(value)):
        raise TypeError("it is known by its identity")
    base = dict if isinstance(value, dict) else list if isinstance(value, list) else None
    content = dict(dict.items(value)) if base is dict else list.copy(value) if base else None
    own = None if attributes is value else SimpleNamespace(**attributes)  # As after `self.__dict__ = self`.
    return Parts(_instance, (cls, content, own, slots)), True


def attributes_of(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an object's `__dict__` and its slots, without running any of its code."""
    cls, slots = type(value), {}
    for base in (base for base in cls.__mro__ if "__slots__" in vars(base)):
        for name, member in vars(base).items():
            if type(member) is MemberDescriptorType:
                try:
                    slots[name] = member.__get__(value)
                except AttributeError:
                    continue
    return object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else {}, slots


def _is_a_global(value: Any) -> bool:
    """Return whether its class, or the module of that, holds it by name."""
    holders = type(value), sys.modules.get(type(value).__module__)
    return any(id(value) in map(id, list(getattr(holder, "__dict__", {}).values())) for holder in holders)


def _is_plain(cls: Any) -> bool:
    """Return whether its objects consist of their attributes, and of the items of a dict or a list."""
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return False
    return all(base in (object, dict, list) or _is_written_in_python(base) for base in cls.__mro__)


def _is_written_in_python(cls: type) -> bool:
    allocates = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not allocates


def _instance(cls: Any, content: Any, attributes: SimpleNamespace | None, slots: dict[str, Any]) -> Any:
    base: Any = object if content is None else type(content)
    value = base.__new__(cls)
    if content:
        base.__init__(value, content)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    return _with_attributes(value, vars(attributes) if attributes else {}, slots)


def _with_attributes(value: Any, attributes: dict[str, Any], slots: dict[str, Any]) -> Any:
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, item in slots.items():
        object.__setattr__(value, name, item)
    return value


def _global(module: str, name: str) -> Any:
    return getattr(sys.modules[module], name)


def _read_only(items: dict[Any, Any]) -> Any:
    return MappingProxyType(items)


def _tensor_parts(tensor: torch.Tensor) -> Parts:
    cls, layout = type(tensor), tensor.layout
    if tensor.requires_grad or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError("its values are not all of it")
    if cls is not torch.Tensor:
        attributes, slots = attributes_of(tensor)
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
        return Parts(_subclassed, (plain, cls, SimpleNamespace(**attributes), slots))
    if layout == torch.sparse_coo:
        return Parts(_coordinates, (tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()))
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    return Parts(_compressed, (*indices, tensor.values(), tensor.shape, str(layout).removeprefix("torch.")))


def _subclassed(plain: torch.Tensor, cls: type, attributes: SimpleNamespace, slots: dict[str, Any]) -> Any:
    return _with_attributes(plain.as_subclass(cls), vars(attributes), slots)


def _coordinates(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, coalesced: bool) -> Any:
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", check_invariants=False, is_coalesced=coalesced
    )


def _compressed(outer: Any, inner: Any, values: torch.Tensor, shape: torch.Size, layout: str) -> Any:
    return torch.sparse_compressed_tensor(
        outer, inner, values, shape, layout=getattr(torch, layout), device="cpu", check_invariants=False
    )
