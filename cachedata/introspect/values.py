"""Compares values, and undoes in-place edits to them."""

import copyreg
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..runtime.log import ignoring_errors
from . import tree

_DEEPEST = 32
_MOST_PIECES = 64


def digest(value: Any, depth: int = 0) -> Any:
    """Return a small summary that is equal for values of equal type and bits, whatever their strides."""
    cls = type(value)
    if isinstance(value, Image.Image):
        pixels = zlib.crc32(value.tobytes())
        return Image.Image, value.mode, value.size, pixels, value.mode in ("P", "PA") and value.getpalette()
    if isinstance(value, torch.Tensor) and "sparse" in str(value.layout):
        sparse = value.detach().to_sparse_coo().coalesce()
        return cls, value.layout, value.shape, digest(sparse.indices()), digest(sparse.values())
    if isinstance(value, torch.Tensor):
        plain = value.detach().as_subclass(torch.Tensor).cpu().to_dense().resolve_conj().resolve_neg()
        flat = plain.contiguous().as_strided((plain.numel(),), (1,))
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data)
        return cls, value.dtype, value.shape, checksum, depth < _DEEPEST and digest(vars(value), depth + 1)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, isinstance(value, np.generic), zlib.crc32(value.tobytes())
    if value is None or isinstance(value, int | float | complex | str | bytes | PurePath | Enum):
        return cls, repr(value)
    if depth == _DEEPEST:
        return cls
    if isinstance(value, set | frozenset):
        return cls, sorted(repr(digest(item, depth + 1)) for item in value)
    if (items := tree.children(value)) is not None:
        keyed = isinstance(value, Mapping | SimpleNamespace)
        return cls, [(digest(key) if keyed else None, digest(item, depth + 1)) for key, item in items]
    # Attributes of an unknown class may lead anywhere, so only a few levels are followed.
    depth = min(max(depth + 1, _DEEPEST - 4), _DEEPEST)
    return cls, [digest(state, depth) for state in _states(value)]


def _states(value: Any) -> Iterator[Any]:
    """Yield what an object holds: its attributes, its slots, and what a date or the like reduces to."""
    cls: Any = type(value)
    yield (attributes := getattr(value, "__dict__", None))
    for base in (base for base in cls.__mro__ if "__slots__" in vars(base)):
        names = (name for name, member in vars(base).items() if type(member) is MemberDescriptorType)
        yield {name: getattr(value, name, None) for name in names}
    reduces = cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__
    reducer: Any = copyreg.dispatch_table.get(cls, operator.methodcaller("__reduce_ex__", 4))
    if (reduces or cls in copyreg.dispatch_table) and not attributes and not callable(value):
        with ignoring_errors("reducing a value to compare it"):
            yield reducer(value)[1:3]


def pieces(value: Any, depth: int = 3) -> Iterator[Any]:
    """Yield a value, and what the tuples, lists and dicts in it hold. Only types are looked at."""
    return (piece for _, piece, _ in tree.walk(value, tree.is_not_builtin, depth, _MOST_PIECES))


def is_unread(value: Any) -> bool:
    """Return whether it is an image yet to be decoded. Doing so early would defeat `draft` or `thumbnail`."""
    return issubclass(type(value), Image.Image) and bool(getattr(value, "tile", None))


class Undo:
    """Copies by which to undo in-place steps, which may be writing into the dataset's own memory."""

    def __init__(self) -> None:
        self._restorers: list[Callable[[], bool]] = []

    def keep(self, root: Any) -> None:
        for _, value, _ in tree.walk(root, tree.is_not_builtin, _DEEPEST):
            if issubclass(type(value), dict | list):
                self._restorers.append(partial(_refill, value, value.copy()))
            elif issubclass(type(value), torch.Tensor | np.ndarray | Image.Image) and not is_unread(value):
                self._restorers.append(partial(_restore, value, _copy(value)))

    def restore(self) -> bool:
        """Undo all edits to what was kept, and return whether there were any."""
        restorers, self._restorers = self._restorers, []
        return any([restorer() for restorer in reversed(restorers)])  # noqa: C419 (all must run)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def _restore(value: Any, old: Any) -> bool:
    try:
        if digest(value) == digest(old):
            return False
        if isinstance(value, Image.Image):
            value.__setstate__(old.__getstate__())
        else:
            value[...] = old
    except (ValueError, RuntimeError):  # Closed or reshaped since: a temporary, not the dataset's.
        pass
    return True


def _refill(container: Any, old: Any) -> bool:
    items = (container.values(), old.values()) if isinstance(old, dict) else (container, old)
    if len(items[0]) == len(old) and all(map(operator.is_, *items)):
        return False
    container.clear()
    (container.update if isinstance(old, dict) else container.extend)(old)
    return True
