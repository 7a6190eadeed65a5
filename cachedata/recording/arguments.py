"""Describes a call's arguments for a key, and takes its result apart for a record."""

import enum
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from ..introspect.libraries import is_library
from ..introspect.tree import Tree, children, is_not_builtin, leaves
from ..records.encode import Unstorable

_PLAIN = type(None), bool, int, float, complex, str, bytes, slice, range, torch.dtype, torch.device
_MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"_buffers", "_modules", "_parameters"}


class Indescribable(Exception):
    """An argument whose effect on the call no hash can stand for, such as a function of the user's."""


def describe(value: Any) -> Any:
    """Return plain values that are equal only for arguments that have the same effect."""
    cls = type(value)
    if cls in _PLAIN or value is ... or isinstance(value, enum.Enum | np.dtype | np.generic):
        return value
    if cls in (tuple, list, torch.Size):
        return cls.__name__, *map(describe, value)
    if cls is dict:
        return {describe(key): describe(item) for key, item in value.items()}
    if is_hashable(value):
        strides = value.strides if cls is np.ndarray else value.stride()
        return value.dtype, value.shape, strides, content_of(value)
    if isinstance(value, type) and is_library(value.__module__):
        return value
    is_module = cls.__module__.startswith("torchaudio.") and isinstance(value, torch.nn.Module)
    if is_module and not (value._forward_hooks or value._forward_pre_hooks):
        return cls, describe({name: item for name, item in vars(value).items() if name not in _MODULE_STATE})
    raise Indescribable


def is_hashable(value: Any) -> bool:
    """Return whether it is an array that `content_of` takes, and no more than that."""
    if type(value) is not torch.Tensor:
        return type(value) is np.ndarray and not value.dtype.hasobject
    is_dense = value.is_cpu and value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    return is_dense and not value.requires_grad and not vars(value)


def content_of(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy()
    return xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def arrays_in(value: Any) -> list[Any]:
    """Return those in its lists, tuples and dicts. An archive would load its items."""
    return [leaf for _, leaf in leaves(value, is_not_builtin) if is_array(leaf)]


def packed(result: Any, given: list[Any]) -> tuple[Any, list[Any]]:
    """Return a result with its arrays in C order, and what `unpacked` needs to lay them out as they were.

    Raises Unstorable unless a copy is as good as the result: it must share no memory, within or with `given`.
    """
    changeable = [id(container) for container in _containers(result) if type(container) is not tuple]
    if len(set(changeable)) < len(changeable):
        raise Unstorable("a container that occurs twice")
    tree = Tree(result, is_array)
    owners = [_owner(array) for array in given]
    layouts = []
    for array in tree.leaves:
        if not is_hashable(array) or (owner := _owner(array)) in owners:
            raise Unstorable("an unusual array, or one that shares its memory")
        owners.append(owner)
        is_numpy = type(array) is np.ndarray
        strides = array.strides if is_numpy else array.stride()
        order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(strides[axis])))
        layouts.append((order, not is_numpy or array.flags.writeable))
    dense = [_permuted(array, order) for array, (order, _) in zip(tree.leaves, layouts, strict=True)]
    return tree.unflatten(dense), layouts


def unpacked(result: Any, layouts: list[Any]) -> Any:
    tree, arrays = Tree(result, is_array), []
    for array, (order, is_writeable) in zip(tree.leaves, layouts, strict=True):
        arrays.append(_permuted(array, tuple(sorted(range(len(order)), key=order.__getitem__))))
        if not is_writeable:
            arrays[-1].flags.writeable = False
    return tree.unflatten(arrays)


def _containers(value: Any, depth: int = 0) -> list[Any]:
    if depth > 16:
        raise Unstorable("a result that is nested too deeply")
    if not (is_array(value) or type(value) in _PLAIN or isinstance(value, np.generic)):
        if type(value) not in (tuple, list, dict):
            raise Unstorable("an object")
        return [value, *(each for _, item in children(value) or () for each in _containers(item, depth + 1))]
    return []


def _permuted(array: Any, order: tuple[int, ...]) -> Any:
    if order == tuple(range(len(order))):
        return array
    return array.transpose(order) if type(array) is np.ndarray else array.permute(order)


def _owner(array: Any) -> int:
    if isinstance(array, torch.Tensor):
        return array.untyped_storage().data_ptr() or id(array) if array.layout == torch.strided else id(array)
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)
