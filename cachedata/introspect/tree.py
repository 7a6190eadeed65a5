"""Takes nested samples and batches apart, and puts them together again.

Containers are mappings, lists, tuples, deques, dataclasses and namespaces, with their subclasses. Torch's
pytree knows only exact, registered types, and so serves only where torchvision's own flattening is meant.
Only types decide what is a container: `isinstance` would count as a use of a placeholder.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

#: The keys, field names and indices that lead to a value.
Path = tuple[Any, ...]
Predicate = Callable[[Any], bool]
_SEQUENCES = list, tuple, deque
_Builder = Callable[[Iterator[Any]], Any]


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys with its items, and None for anything else."""
    cls = type(value)
    if issubclass(cls, _SEQUENCES):
        return zip(cls._fields, value, strict=True) if hasattr(cls, "_make") else enumerate(value)  # type: ignore[union-attr]
    if issubclass(cls, Mapping):
        return value.items()
    if cls is SimpleNamespace:
        return vars(value).items()
    if dataclasses.is_dataclass(cls):
        fields = (field.name for field in dataclasses.fields(cls))
        names = dict.fromkeys([*fields, *getattr(value, "__dict__", ())])
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def is_not_builtin(value: Any) -> bool:
    """Return whether it is no dict, list or tuple. As an `is_leaf`, this runs none of the user's code."""
    return not issubclass(type(value), dict | list | tuple)


def walk(
    root: Any, is_leaf: Predicate | None = None, depth: int = 64, width: int | None = None
) -> Iterator[tuple[Path, Any, bool]]:
    """Yield each value, parents first, with its path and whether it is a leaf.

    `depth` and `width` limit how far down and how far along a container it goes. A cycle is followed once.
    """

    def visit(value: Any, path: Path, parents: tuple[int, ...]) -> Iterator[tuple[Path, Any, bool]]:
        items = None if is_leaf and is_leaf(value) else children(value)
        yield path, value, items is None
        if items is not None and len(path) < depth and id(value) not in parents:
            for key, item in islice(items, width):
                yield from visit(item, (*path, key), (*parents, id(value)))

    return visit(root, (), ())


def leaves(root: Any, is_leaf: Predicate | None = None) -> Iterator[tuple[Path, Any]]:
    """Yield all that is not a container, with its path."""
    return ((path, value) for path, value, is_a_leaf in walk(root, is_leaf) if is_a_leaf)


def put(container: Any, key: Any, item: Any) -> None:
    """Set an item of a mutable container, or a field of a dataclass even if that is frozen."""
    if isinstance(container, MutableMapping | list | deque):
        container[key] = item
    else:
        object.__setattr__(container, key, item)


def rebuilder(container: Any, keys: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """Return a function that makes a container like this one, from an item for each of its keys."""
    cls = type(container)
    if cls is list or issubclass(cls, tuple):
        return getattr(cls, "_make", cls)
    if cls is dict or (issubclass(cls, Mapping) and not issubclass(cls, MutableMapping)):
        return lambda items: dict(zip(keys, items, strict=True))

    def rebuild(items: Sequence[Any]) -> Any:
        changed = copy.copy(container)
        for key, item in zip(keys, items, strict=True):
            put(changed, key, item)
        return changed

    return rebuild


class Tree:
    """The values in `root` for which `is_leaf` holds. `unflatten` replaces them with others, in a copy."""

    def __init__(self, root: Any, is_leaf: Predicate) -> None:
        self.leaves: list[Any] = []
        self.paths: list[Path] = []
        self._build = self._flatten(root, (), is_leaf)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _flatten(self, value: Any, path: Path, is_leaf: Predicate) -> _Builder:
        if is_leaf(value):
            self.leaves.append(value)
            self.paths.append(path)
            return next
        cls, items = type(value), children(value)
        # Nothing says what the constructor of any other tuple takes.
        if items is None or (issubclass(cls, tuple) and cls is not tuple and not hasattr(cls, "_make")):
            return lambda leaves: value
        if issubclass(cls, list | tuple) and set(map(type, value)) <= {str, bytes, int, float}:
            return lambda leaves: copy.copy(value)
        parts = {key: self._flatten(item, (*path, key), is_leaf) for key, item in items}
        rebuild = rebuilder(value, list(parts))
        return lambda leaves: rebuild([part(leaves) for part in parts.values()])
