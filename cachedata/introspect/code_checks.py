"""Reads the user's code for what happens too rarely to show in the probes."""

import dis
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from .randomness import LEAVES, MOST_OBJECTS, code_names, is_users, neighbours, reachable

READING = ("__getitem__", "__call__")


def running(
    roots: Iterable[Any], entries: Iterable[str], ignoring: Iterable[Any] = (), without: str = ""
) -> list[CodeType]:
    """The user's code that `roots` lead to. A method counts if it is among `entries` or other code names it.

    So `__init__` does not, and neither does the attribute `without`.
    """
    names, found = set(entries), []
    waiting: dict[str, list[Any]] = defaultdict(list)
    seen = {id(thing): thing for thing in ignoring}
    queue = deque(roots)
    while queue and len(seen) < MOST_OBJECTS:
        thing = queue.popleft()
        if issubclass(type(thing), LEAVES) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if issubclass(type(thing), type):
            for name, value in (item for base in thing.__mro__[:-1] for item in vars(base).items()):
                (queue if name in names else waiting[name]).append(value)
            continue
        queue.extend(neighbours(thing))
        if type(thing) is FunctionType:
            found += [thing.__code__] * is_users(thing.__module__)
            for name in set(code_names(thing.__code__)) - names - {without}:
                names.add(name)
                queue.extend(waiting.pop(name, ()))
    return found


def run_on(holder: Any, step: Any) -> list[CodeType]:
    """The code of a step that leads back to `holder`, as a bound method or a closure does. Else nothing."""
    if not any(thing is holder for thing in reachable(step)):
        return []
    return running([step, type(holder)], ["__call__"], [holder])


def stored(codes: Iterable[CodeType]) -> set[str]:
    """The attributes that they set."""
    return {name for code in codes for op, name in _operations(code) if op == "STORE_ATTR"}


def loaded(codes: Iterable[CodeType]) -> set[str]:
    """The attributes that they read."""
    return {name for code in codes for op, name in _operations(code) if op in ("LOAD_ATTR", "LOAD_METHOD")}


def reads_worker_seed(codes: Iterable[CodeType]) -> bool:
    """It is new in each epoch, and no probe runs in a worker."""
    return any({"get_worker_info", "seed"} <= set(code_names(code)) for code in codes)


def catches(codes: Iterable[CodeType]) -> bool:
    """Whether they have a `try`."""
    pairs = (pair for code in codes for pair in pairwise(op for op, _ in _operations(code)))
    return any(op == "PUSH_EXC_INFO" and following != "WITH_EXCEPT_START" for op, following in pairs)


def asks_for_none(codes: Iterable[CodeType]) -> bool:
    """Whether they test for None anything but an attribute, as in `self.transform is not None`."""
    pairs = (pair for code in codes for pair in pairwise(_operations(code)))
    return any(
        (op.endswith("_NONE") and before != "LOAD_ATTR") or (op == "IS_OP" and value is None)
        for (before, value), (op, _) in pairs
    )


@lru_cache(maxsize=4096)
def _operations(code: CodeType) -> list[tuple[str, Any]]:
    own = [(op.opname, op.argval) for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return own + [operation for constant in inner for operation in _operations(constant)]
