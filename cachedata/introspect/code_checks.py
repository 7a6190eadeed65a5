"""Reads the user's code for what happens too rarely to show in the probes."""

from collections import defaultdict, deque
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from .bytecode import code_names, has_try, items_set_in, operands, sets_globals, tests_for_none, uses_in
from .libraries import is_users
from .objects import LEAVES, MOST_OBJECTS, attributes, children, neighbours, reachable

READING = ("__getitem__", "__call__")
_CHANGING = {
    f".{name}"
    for name in ["append", "appendleft", "extend", "add", "add_", "update", "pop", "popleft", "insert", "put"]
}


def running(
    roots: Iterable[Any], entries: Iterable[str], ignoring: Iterable[Any] = (), without: str = ""
) -> list[CodeType]:
    """Return the user's code that `roots` lead to.

    A method counts if it is among `entries` or other code names it. So `__init__` does not, and neither does
    the attribute `without`.
    """
    names, found = set(entries), []
    waiting: dict[str, list[Any]] = defaultdict(list)
    seen = {id(obj): obj for obj in ignoring}
    queue = deque(roots)
    while queue and len(seen) < MOST_OBJECTS:
        obj = queue.popleft()
        if issubclass(type(obj), LEAVES) or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if issubclass(type(obj), type):
            for child in (child for base in obj.__mro__[:-1] for child in children(base)):
                (queue if child.name in names else waiting[child.name]).append(child.value)
            continue
        queue.extend(neighbours(obj))
        if type(obj) is FunctionType:
            if is_users(obj.__module__):
                found.append(obj.__code__)
            for name in code_names(obj.__code__) - names - {without}:
                names.add(name)
                queue.extend(waiting.pop(name, ()))
    return found


def run_on(holder: Any, step: Any) -> list[CodeType]:
    """Return a step's code if it leads back to `holder`, as a bound method or a closure does."""
    if not any(obj is holder for obj in reachable(step)):
        return []
    return running([step, type(holder)], ["__call__"], [holder])


def stored(codes: Iterable[CodeType]) -> set[str]:
    """Return the attributes that the code sets."""
    return {name for code in codes for name in operands(code, "STORE_ATTR")}


def loaded(codes: Iterable[CodeType]) -> set[str]:
    """Return the attributes that the code reads."""
    return {name for code in codes for name in operands(code, "LOAD_ATTR")}


def keeps_state(root: Any, entries: Iterable[str]) -> bool:
    """Return whether the code may change something that outlasts the call. In a worker that is lost."""
    codes = running([root], entries)
    held = {name for obj in reachable(root) for name in attributes(obj)}
    held |= {name for code in codes for name in (*code.co_freevars, *operands(code, "LOAD_GLOBAL"))}
    held -= {"np", "numpy", "torch", "cv2"}
    if stored(codes) & held or any(map(sets_globals, codes)):
        return True
    changed = {name for code in codes for name, uses in uses_in(code).items() if uses & _CHANGING}
    return bool(held & changed.union(*map(items_set_in, codes)))


def catches(codes: Iterable[CodeType]) -> bool:
    return any(map(has_try, codes))


def asks_for_none(codes: Iterable[CodeType]) -> bool:
    return any(map(tests_for_none, codes))
