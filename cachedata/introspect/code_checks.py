"""Reads the user's code for what happens too rarely to show in the probes."""

from collections import defaultdict, deque
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from .bytecode import code_names, has_try, operands, tests_for_none
from .libraries import is_users
from .objects import LEAVES, MOST_OBJECTS, children, neighbours, reachable

READING = ("__getitem__", "__call__")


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


def catches(codes: Iterable[CodeType]) -> bool:
    return any(map(has_try, codes))


def asks_for_none(codes: Iterable[CodeType]) -> bool:
    return any(map(tests_for_none, codes))
