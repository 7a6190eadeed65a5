"""Finds things among a call's arguments, and replaces them without changing the caller's containers."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

Place = tuple[Any, ...]


def walk(value: Any, place: Place = (), seen: frozenset[int] = frozenset()) -> Iterator[tuple[Place, Any]]:
    """All that is not a list, tuple or dict, with the keys that lead to it."""
    if not isinstance(value, list | tuple | dict):
        yield place, value
    elif id(value) not in seen:
        for key, item in _items(value):
            if type(item) not in (int, float, str):
                yield from walk(item, (*place, key), seen | {id(value)})


class Swap:
    """Only the containers on the way to a replacement are copied."""

    def __init__(self) -> None:
        #: By the id of each stand-in: it, and what it stands for.
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._copies: list[tuple[Any, Any, list[Any]]] = []

    def replaced(self, value: Any, replacements: dict[Place, Any]) -> Any:
        result = replacements[()] if () in replacements else self._copied(value, replacements)
        self._originals[id(result)] = result, value
        return result

    def write_back(self) -> None:
        """What the function did to a copy, such as noting its best score there, reaches the original."""
        for original, changed, before in self._copies:
            items = list(_items(changed))
            if len(items) != len(before) or any(
                key != old_key or item is not old
                for (key, item), (old_key, old) in zip(items, before, strict=True)
            ):
                restored = {key: self._originals.get(id(item), (item, item))[1] for key, item in items}
                original.clear()
                extend: Callable[[Any], None] = (
                    original.update if isinstance(original, dict) else original.extend
                )
                extend(restored if isinstance(original, dict) else restored.values())

    def _copied(self, container: Any, replacements: dict[Place, Any]) -> Any:
        changed: Any = list(container) if isinstance(container, tuple) else copy.copy(container)
        for key in dict.fromkeys(place[0] for place in replacements):
            below = {place[1:]: new for place, new in replacements.items() if place[0] == key}
            changed[key] = self.replaced(container[key], below)
        if isinstance(container, tuple):
            return getattr(type(container), "_make", type(container))(changed)
        self._copies.append((container, changed, list(_items(changed))))
        return changed


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)
