"""Finds the caches inside a dataset, and works out which of their samples an index will read."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, StackDataset, Subset

from ..batching.pipeline import Pipeline
from ..introspect.libraries import is_users
from ..introspect.objects import MOST_ITEMS, attributes

READERS = "__getitem__", "__getitems__"
_TORCHS = Subset, ConcatDataset, StackDataset
_TABLES = list, tuple, range, np.ndarray, torch.Tensor
_INDEX_NAMES = re.compile("ind[ei]|inds|idx|ids|perm|order", re.IGNORECASE)
_DEEPEST = 16


class Member:
    """The base of CachedDataset, by which this layer knows one."""

    _pipeline: Pipeline
    _build_seconds: float
    _for_epoch: Callable[..., Pipeline]
    _for_reading: Callable[..., Pipeline]
    _update: Callable[..., None]
    _may_have_changed: Callable[..., bool]


@dataclass(eq=False)
class Node:
    """A dataset, and the datasets that it holds. One that leads to no cache has no parts."""

    dataset: Any
    parts: list["Node"]
    #: The attribute of a wrapper that seems to hold the indices which it passes on.
    table: str | None = None

    @property
    def is_cache(self) -> bool:
        return issubclass(type(self.dataset), Member)

    @property
    def has_cache(self) -> bool:
        return self.is_cache or bool(self.parts)

    @property
    def is_wrapper(self) -> bool:
        """Whether it leads to a cache through code of the user's."""
        if self.is_cache:
            return bool(own_readers(self.dataset))
        return bool(self.parts) and not any(is_plain(self.dataset, cls) for cls in _TORCHS)

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def reads(self, rows: np.ndarray, indices: np.ndarray) -> Iterator[tuple[Member, np.ndarray, np.ndarray]]:
        """Yield each cache that `indices` read, in order, with their `rows` and its own indices.

        For a wrapper this is a guess. None of the user's code runs, but for `__len__`.
        """
        dataset, cls = self.dataset, type(self.dataset)
        if not self.has_cache or not len(rows):
            return
        if self.table is not None:
            indices = look_up(attributes(dataset)[self.table], indices)
        if self.is_cache:
            length = dataset._pipeline.length
            yield dataset, rows, indices % length if self.is_wrapper else indices + (indices < 0) * length
        if issubclass(cls, ConcatDataset):
            starts = np.array([0, *dataset.cumulative_sizes])
            indices = indices + (indices < 0) * starts[-1]
            numbers = starts.searchsorted(indices, "right") - 1
            for number in np.flatnonzero(np.bincount(numbers)).tolist():
                chosen = numbers == number
                yield from self.parts[number].reads(rows[chosen], indices[chosen] - starts[number])
        elif issubclass(cls, Subset):
            yield from self.parts[0].reads(rows, look_up(dataset.indices, indices))
        else:
            for part in (part for part in self.parts if part.has_cache):
                yield from part.reads(rows, indices % len(part.dataset))


def structure_of(dataset: Any, parents: tuple[int, ...] = ()) -> Node:
    cls, inside = type(dataset), (*parents, id(dataset))
    if id(dataset) in parents or len(parents) > _DEEPEST or issubclass(cls, IterableDataset):
        return Node(None, [])
    node = Node(dataset, [structure_of(part, inside) for part in _parts(dataset)])
    if not any(part.has_cache for part in node.parts):
        node.parts = []
    if node.is_wrapper and not issubclass(cls, _TORCHS):
        node.table = _index_table(node)
    return node


def is_plain(dataset: Any, base: type) -> bool:
    """Return whether it is of that class, or of a subclass that reads in the same way."""
    cls = type(dataset)
    return issubclass(cls, base) and all(getattr(cls, n, None) is getattr(base, n, None) for n in READERS)


def behind_subsets(dataset: Any) -> tuple[Any, list[Sequence[int]]]:
    """Return the dataset inside any plain Subsets, and the indices of each, outermost first."""
    subsets = []
    while is_plain(dataset, Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, subsets


def own_readers(dataset: Any) -> list[Any]:
    """Return the `__getitem__` and `__getitems__` of each of the user's classes that it inherits from."""
    spaces = (vars(cls) for cls in type(dataset).__mro__ if is_users(cls.__module__))
    return [space[name] for space in spaces for name in READERS if name in space]


def own_attributes(dataset: Any) -> dict[str, Any]:
    """Return its attributes, first those that its readers name, in the order in which they do."""
    held = attributes(dataset)
    if issubclass(type(dataset), Member):
        held = {name: value for name, value in held.items() if not name.startswith("_")}
    codes = (reader.__code__ for reader in own_readers(dataset) if type(reader) is FunctionType)
    return {name: held[name] for code in codes for name in code.co_names if name in held} | held


def look_up(table: Any, indices: np.ndarray) -> np.ndarray:
    """Return a Subset's indices for these. Raises TypeError unless they are plainly whole numbers."""
    if not issubclass(type(table), _TABLES):
        raise TypeError(f"a {type(table).__name__} may not give the same index twice")
    if isinstance(table, np.ndarray | torch.Tensor):
        found = np.asarray(table)[indices]
    else:
        found = np.array([table[index] for index in indices.tolist()])
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise TypeError("the indices are not whole numbers")
    return found.astype(np.int64, copy=False)


def _parts(dataset: Any) -> list[Any]:
    cls = type(dataset)
    if issubclass(cls, _TORCHS):
        if issubclass(cls, Subset):
            return [attributes(dataset).get("dataset")]
        held = attributes(dataset).get("datasets", ())
        return list(held.values() if type(held) is dict else held)
    if not own_readers(dataset):
        return []
    return [part for value in own_attributes(dataset).values() for part in _datasets_in(value)]


def _datasets_in(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict):
        return [value] if _is_dataset(value) else []
    items = value.values() if type(value) is dict else value
    return list(filter(_is_dataset, items)) if len(items) <= MOST_ITEMS else []


def _is_dataset(value: Any) -> bool:
    cls = type(value)
    return hasattr(cls, "__len__") and (issubclass(cls, Dataset) or bool(own_readers(value)))


def _index_table(node: Node) -> str | None:
    names = (name for name, value in own_attributes(node.dataset).items() if _holds_integers(value))
    return next(filter(_INDEX_NAMES.search, names), None)


def _holds_integers(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim == 1 and "int" in str(value.dtype)
    return type(value) in _TABLES and len(value) > 0 and isinstance(value[0], int | np.integer)
