"""Takes a batch apart into its leaves, and puts other leaves in their place."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch

from ..kernels.primitives import PendingImages

_Builder = Callable[[Iterator[Any]], Any]


class Structure:
    """Leaves are tensors, recipes, and objects that can move or pin themselves. The rest stays as it is.

    An `unfinished` batch may hold recipes or joined tensors, which a named tuple's own `to` must not meet.
    """

    def __init__(self, batch: Any, unfinished: bool = False) -> None:
        self._unfinished = unfinished
        self.leaves: list[Any] = []
        #: For each leaf, the keys, field names and indices that lead to it.
        self.paths: list[tuple[Any, ...]] = []
        self._build = self._take(batch, ())

    def rebuilt(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _take(self, value: Any, path: tuple[Any, ...]) -> _Builder:
        cls = type(value)
        if isinstance(value, torch.Tensor | PendingImages):
            return self._leaf(value, path)
        if isinstance(value, Mapping):
            keys, parts = list(value), self._each(value.items(), path)
            if cls is dict or not isinstance(value, MutableMapping):
                return lambda leaves: {key: part(leaves) for key, part in zip(keys, parts, strict=True)}
            return _changer(value, keys, parts, cls.__setitem__)
        # It knows best: a PackedSequence keeps one of its tensors on the host.
        if callable(getattr(value, "to", None)) and not self._unfinished:
            return self._leaf(value, path)
        if (
            cls is tuple
            or isinstance(value, list | deque)
            or (isinstance(value, tuple) and hasattr(cls, "_make"))
        ):
            if set(map(type, value)) <= {str, bytes, int, float}:
                return lambda leaves: copy.copy(value)
            keys = list(getattr(cls, "_fields", range(len(value))))
            parts, make = self._each(zip(keys, value, strict=True), path), getattr(cls, "_make", cls)
            if cls is list or isinstance(value, tuple):
                return lambda leaves: make([part(leaves) for part in parts])
            return _changer(value, keys, parts, cls.__setitem__)
        if cls is SimpleNamespace or dataclasses.is_dataclass(cls):
            keys = (
                list(vars(value)) if cls is SimpleNamespace else [f.name for f in dataclasses.fields(value)]
            )
            parts = self._each(((key, getattr(value, key)) for key in keys), path)
            return _changer(value, keys, parts, object.__setattr__)
        return self._leaf(value, path) if hasattr(value, "pin_memory") else lambda leaves: value

    def _each(self, items: Iterable[tuple[Any, Any]], path: tuple[Any, ...]) -> list[_Builder]:
        return [self._take(item, (*path, key)) for key, item in items]

    def _leaf(self, value: Any, path: tuple[Any, ...]) -> _Builder:
        self.leaves.append(value)
        self.paths.append(path)
        return next


def _changer(value: Any, keys: list[Any], parts: list[_Builder], put: Callable[..., None]) -> _Builder:
    def build(leaves: Iterator[Any]) -> Any:
        changed = copy.copy(value)
        for key, part in zip(keys, parts, strict=True):
            put(changed, key, part(leaves))
        return changed

    return build
