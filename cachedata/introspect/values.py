"""Compares values, and undoes in-place edits to them."""

import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from . import tree

_DEEPEST = 32
_MOST_PIECES = 64


def digest(value: Any, depth: int = 0) -> Any:
    """Return a small summary that is equal for values of equal type and bits, whatever their strides."""
    cls = type(value)
    if isinstance(value, Image.Image):
        return Image.Image, value.mode, value.size, zlib.crc32(value.tobytes()), value.getpalette()
    if isinstance(value, torch.Tensor):
        plain = value.detach().as_subclass(torch.Tensor).cpu().to_dense().resolve_conj().resolve_neg()
        flat = plain.contiguous().as_strided((plain.numel(),), (1,))
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data)
        return cls, value.dtype, value.shape, checksum, str(vars(value))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, isinstance(value, np.generic), zlib.crc32(value.tobytes())
    if value is None or isinstance(value, int | float | complex | str | bytes | PurePath | Enum):
        return cls, repr(value)
    if depth == _DEEPEST:
        return cls
    if (items := tree.children(value)) is not None:
        keyed = isinstance(value, Mapping | SimpleNamespace)
        return cls, [(digest(key) if keyed else None, digest(item, depth + 1)) for key, item in items]
    # Attributes of an unknown class may lead anywhere, so only a few levels are followed.
    return cls, digest(getattr(value, "__dict__", None), min(max(depth + 1, _DEEPEST - 4), _DEEPEST))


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
    if len(container) == len(old) and all(map(operator.is_, *items)):
        return False
    container.clear()
    (container.update if isinstance(old, dict) else container.extend)(old)
    return True
