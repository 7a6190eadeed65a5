"""Reads the user's code for what happens too rarely to show in the probes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from .bytecode import (
    code_names,
    has_try,
    is_inside_try,
    items_set_in,
    operands,
    sets_globals,
    tests_for_none,
    uses_in,
)
from .libraries import is_installed, is_users
from .objects import attributes, breadth_first, children, neighbours, reachable

READING = ("__getitem__", "__call__")
_CHANGING = {
    f".{name}"
    for name in (
        *("append", "appendleft", "extend", "add", "add_", "update", "pop", "popleft", "insert", "put"),
        *("setdefault", "remove", "discard", "clear", "popitem", "rotate", "reverse"),
    )
}


def running(
    roots: Iterable[Any], entries: Iterable[str], ignoring: Iterable[Any] = (), without: str = ""
) -> list[CodeType]:
    """Return the user's code that `roots` lead to.

    A method counts if it is among `entries` or other code names it. So `__init__` does not, and neither does
    the attribute `without`.
    """
    names = set(entries)
    waiting: dict[str, list[Any]] = defaultdict(list)

    def expand(obj: Any) -> Iterator[Any]:
        if issubclass(type(obj), type):
            for child in (child for base in obj.__mro__[:-1] for child in children(base)):
                if child.name in names:
                    yield child.value
                else:
                    waiting[child.name].append(child.value)
            return
        yield from neighbours(obj)
        for name in code_names(obj.__code__) - names - {without} if type(obj) is FunctionType else ():
            names.add(name)
            yield from waiting.pop(name, ())

    found = breadth_first(roots, expand, {id(obj): obj for obj in ignoring})
    return [obj.__code__ for obj in found if type(obj) is FunctionType and is_users(obj.__module__)]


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


def evaluates_text(codes: Iterable[CodeType]) -> bool:
    """Return whether code that is no library's calls `eval` or `exec`, which may read anything."""
    own = (code for code in codes if not is_installed(code.co_filename))
    return any(not operands(code, "LOAD_GLOBAL").isdisjoint(("eval", "exec")) for code in own)


def is_guarded(frame: FrameType | None, top: CodeType) -> bool:
    """Return whether a caller of the user's, below `top`, may answer an error or None from this call."""
    while frame is not None and frame.f_code is not top:
        is_own = is_users(frame.f_globals.get("__name__")) and not is_installed(frame.f_code.co_filename)
        if is_own and (is_inside_try(frame) or tests_for_none(frame.f_code, frame.f_lasti)):
            return True
        frame = frame.f_back
    return False


def catches(codes: Iterable[CodeType]) -> bool:
    return any(map(has_try, codes))


def asks_for_none(codes: Iterable[CodeType]) -> bool:
    return any(map(tests_for_none, codes))
