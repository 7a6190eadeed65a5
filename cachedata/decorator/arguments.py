"""Replaces things among a call's arguments without changing the caller's containers."""

from collections.abc import Callable
from typing import Any

from ..introspect import tree


class Swap:
    """Only the containers on the way to a replacement are copied."""

    def __init__(self) -> None:
        #: By the id of each stand-in: it, and what it stands for.
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._copies: list[tuple[Any, Any, list[Any]]] = []

    def replaced(self, value: Any, replacements: dict[tree.Path, Any]) -> Any:
        result = replacements[()] if () in replacements else self._copied(value, replacements)
        self._originals[id(result)] = result, value
        return result

    def write_back(self) -> None:
        """What the function did to a copy, such as noting its best score there, reaches the original."""
        for original, changed, before in self._copies:
            items = _items(changed)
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

    def _copied(self, container: Any, replacements: dict[tree.Path, Any]) -> Any:
        items = dict(_items(container))
        for key in dict.fromkeys(place[0] for place in replacements):
            below = {place[1:]: new for place, new in replacements.items() if place[0] == key}
            items[key] = self.replaced(items[key], below)
        changed = tree.rebuilder(container, list(items))(list(items.values()))
        if not isinstance(container, tuple):
            self._copies.append((container, changed, list(items.items())))
        return changed


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(tree.children(container) or ())
