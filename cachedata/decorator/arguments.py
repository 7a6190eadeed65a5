"""Replacement of values among a call's arguments, without changing the caller's containers."""

from typing import Any

from ..introspect import tree


class Swap:
    """One call's replacements. Only the containers on the way to one are copied."""

    def __init__(self) -> None:
        #: By the id of each replacement: it, and the original.
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._copies: list[tuple[Any, Any, list[Any]]] = []

    def replaced(self, value: Any, replacements: dict[tree.Path, Any]) -> Any:
        result = replacements[()] if () in replacements else self._copied(value, replacements)
        self._originals[id(result)] = result, value
        return result

    def write_back(self) -> None:
        """Apply to each original what the function did to its copy, such as noting its best score there."""
        for original, changed, before in self._copies:
            items = _items(changed)
            if len(items) != len(before) or any(
                key != old_key or item is not old
                for (key, item), (old_key, old) in zip(items, before, strict=True)
            ):
                restored = {key: self._originals.get(id(item), (item, item))[1] for key, item in items}
                original.clear()
                if isinstance(original, dict):
                    original.update(restored)
                else:
                    original.extend(restored.values())

    def _copied(self, container: Any, replacements: dict[tree.Path, Any]) -> Any:
        items = dict(_items(container))
        for key in dict.fromkeys(path[0] for path in replacements):
            below = {path[1:]: new for path, new in replacements.items() if path[0] == key}
            items[key] = self.replaced(items[key], below)
        changed = tree.rebuilder(container, list(items))(list(items.values()))
        if not isinstance(container, tuple):
            self._copies.append((container, changed, list(items.items())))
        return changed


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(tree.children(container) or ())
