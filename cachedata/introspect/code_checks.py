"""Reads the user's code for what happens too rarely to show in the probes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from inspect import getattr_static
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
    without_first_use,
)
from .indirect import computes_environment_key
from .libraries import is_installed, is_library, is_users
from .objects import ABSENT, attributes, breadth_first, children, neighbours, reachable, users_functions

READING = ("__getitem__", "__call__")
_CALENDAR = {"now", "utcnow", "today", "localtime", "gmtime"}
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


def first_use_attributes(root: Any, entries: Iterable[str]) -> set[str]:
    """Return the attributes that the code sets or fills, but only while it finds one to be None."""
    codes = list(running([root], entries))
    later = [without_first_use(code)[0] for code in codes]
    return (stored(codes) | edited(codes)) - (stored(later) | edited(later))


def keeps_state(root: Any, entries: Iterable[str]) -> bool:
    """Return whether the code may change something that outlasts the call. In a worker that is lost.

    What it sets up at first use counts until it has done so. Other libraries' functions do not count.
    """
    libraries = library_functions(root)
    objects = list(reachable(root, libraries))
    held = {name for obj in objects for name in attributes(obj)}
    codes = [_once_set_up(code, objects) for code in running([root], entries, libraries)]
    held |= {name for code in codes for name in (*code.co_freevars, *operands(code, "LOAD_GLOBAL"))}
    held -= {"np", "numpy", "torch", "cv2"}
    if stored(codes) & held or any(map(sets_globals, codes)):
        return True
    return bool(held & edited(codes))


def edited(codes: Collection[CodeType]) -> set[str]:
    """Return the names of the containers that the code may change in place."""
    changed = {name for code in codes for name, uses in uses_in(code).items() if uses & _CHANGING}
    return changed.union(*map(items_set_in, codes))


def _once_set_up(code: CodeType, objects: list[Any]) -> CodeType:
    later, names = without_first_use(code)
    for name in names:
        values = [getattr_static(obj, name, ABSENT) for obj in objects if not issubclass(type(obj), type)]
        if any(value is None for value in values) or all(value is ABSENT for value in values):
            return code
    return later


def library_functions(root: Any) -> list[FunctionType]:
    """Return the plain functions that the code calls in installed packages, other than its own package."""
    own = str(type(root).__module__).partition(".")[0]
    return [
        function
        for function in users_functions([root])
        if "." not in function.__qualname__
        and is_library(function.__module__)
        and function.__module__.partition(".")[0] != own
    ]


def unwatchable_read(codes: Iterable[CodeType]) -> str | None:
    """Say what code that is no library's reads in a way that no snapshot or fingerprint can follow."""
    for code in _not_installed(codes):
        names = code_names(code)
        if called := operands(code, "LOAD_GLOBAL") & {"eval", "exec", "globals"}:
            return f"calls {min(called)}, which may read anything"
        if "import_module" in names or {"sys", "modules"} <= names:
            return "looks up a module by its name"
        if computes_environment_key(code):
            return "reads an environment variable by a computed name"
        if names & _CALENDAR and names & {"datetime", "date", "time"}:
            return "reads the date"
    return None


def asks_for_classes(codes: Iterable[CodeType]) -> bool:
    return any(code_names(code) & {"isinstance", "type", "__class__"} for code in _not_installed(codes))


def _not_installed(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    return (code for code in codes if not is_installed(code.co_filename))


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
