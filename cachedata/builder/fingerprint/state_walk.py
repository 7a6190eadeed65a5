"""Finds the state that some code can read, and takes a snapshot of it."""

import io
import logging
import os
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import is_dataclass
from functools import partial, partialmethod, singledispatchmethod
from itertools import chain
from multiprocessing.synchronize import Event
from operator import attrgetter, methodcaller
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...introspect.bytecode import ANY_NAME, Uses, operands, outer_uses, read_code, readable_names
from ...introspect.indirect import fields_in, indirect_names
from ...introspect.libraries import is_library, is_users
from ...introspect.objects import (
    ABSENT,
    attributes,
    children,
    memoized_results,
    own_dict,
    read_slot,
    slots,
    variables,
)
from ...runtime.log import log_ignored
from .comparing import CONTAINERS, Containers
from .contents import is_tiny, objects_in, reader_of, state_reader_of
from .snapshot import FEW, Binding, StateSnapshot

_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, np.generic, PurePath)
_UNWATCHED = (logging.Logger, io.IOBase)
#: What runs without being named, in a library's class.
_ENTRIES = "getitem len call getattr iter next contains missing enter array fspath"
#: These may read every attribute.
_SUMMARIES = {f"__{name}__" for name in ("repr", "str", "eq", "ne", "lt", "le", "gt", "ge", "hash")}
#: More strings than this are data, and no templates for `format`.
_MOST_TEMPLATES = 4096
#: The parts of the standard library whose objects hold data out of sight.
_OPAQUE = ("sqlite3", "mmap", "ctypes", "dbm", "shelve", "socket")
#: What Cython and pybind11 make of a method.
_C_METHODS = ("cython_function", "instancemethod")
#: A container with which the code does nothing else is a log.
_ADDING = ".append", ".appendleft", ".extend", ".add"


def take_snapshot(
    roots: Iterable[tuple[str, Any]],
    stops: Iterable[Any] = (),
    ignored: Collection[tuple[int, str]] = (),
    names: Iterable[str] = (),
) -> StateSnapshot:
    """Return a snapshot of all that `roots` lead to, through the attributes that code on the way names."""
    snapshot = StateSnapshot(stops, ignored, {*names, *(f"__{entry}__" for entry in _ENTRIES.split())})
    _Walk(snapshot, roots).run()
    snapshot.prepare_quick_check()
    return snapshot


def snapshot_beside(first: StateSnapshot, roots: Iterable[tuple[str, Any]]) -> StateSnapshot:
    """Return a snapshot of more values that the same code reads."""
    return take_snapshot(roots, first.stops.values(), first.ignored, first.names)


class _Walk:
    def __init__(self, snapshot: StateSnapshot, roots: Iterable[tuple[str, Any]]) -> None:
        self._snapshot = snapshot
        #: By name: the bindings that no code has named so far.
        self._waiting: dict[str, list[Binding]] = defaultdict(list)
        self._libraries: list[ModuleType] = []
        #: What all the code takes from each name, and what the user's takes from `os.environ`.
        self._uses: Uses = defaultdict(set)
        self._environment: set[str] = set()
        #: Bindings that hold a container or settings, each with its name and the uses that were followed.
        self._holders: list[tuple[str, Binding, set[str]]] = []
        #: The user's modules, each with a name that the code has for it.
        self._modules: list[tuple[str, ModuleType]] = []
        self._roots: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[str, list[Any]]] = deque()
        for label, root in roots:
            self._roots.add(id(root))
            self._follow(label, [root])

    def run(self) -> None:
        has_news = True
        while has_news:
            while self._queue:
                self._visit(*self._queue.popleft())
            has_news = self._look_into_holders()
        self._watch_process()
        named = (vars(module).get(name) for module in self._libraries for name in self._snapshot.names)
        self._snapshot.has_blind_spots |= any(type(value) is BuiltinFunctionType for value in named)

    def _visit(self, label: str, values: list[Any]) -> None:
        """Take one step of the walk, for any number of values at once."""
        classes = set(map(type, values))
        for cls in classes:
            if cls is str and len(values) <= _MOST_TEMPLATES:
                self._name(fields_in(value for value in values if type(value) is str))
            if issubclass(cls, (*_IMMUTABLE, *CONTAINERS, tuple)) and not is_library(cls.__module__):
                self._follow(label, [cls])
            if issubclass(cls, _IMMUTABLE + _UNWATCHED):
                continue
            group: list[Any] = values if len(classes) == 1 else [v for v in values if type(v) is cls]
            if issubclass(cls, tuple | frozenset):
                self._follow(label, chain.from_iterable(group))
                continue
            if len(group) <= FEW and _is_settings(cls):
                for value in group:
                    self._watch_whole(value)
            fresh = {id(value): value for value in group if id(value) not in self._seen}
            group = [
                value for key, value in fresh.items() if key not in self._snapshot.stops or key in self._roots
            ]
            self._seen.update(fresh)
            if not group:
                continue
            if base := next((base for base in CONTAINERS if issubclass(cls, base)), None):
                self._snapshot.containers.append(containers := Containers(label, group))
                copies = containers.old
                if issubclass(cls, defaultdict):
                    self._snapshot.unhashed.add(label)
                self._follow(label, chain.from_iterable(map(dict.values, copies) if base is dict else copies))
                if cls is not base and len(group) <= FEW and not is_library(cls.__module__):
                    for value in group:
                        self._instance(label, value)
            elif read := reader_of(group):
                self._read_contents(label, group, read)
                self._snapshot.held.append(held := list(objects_in(group)))
                self._follow(label, held)
                if is_tiny(group):
                    self._snapshot.tiny.add(label)
            elif len(group) > FEW and not callable(group[0]) and not hasattr(cls, "__getitem__"):
                self._follow(label, [cls, *map(own_dict, group)])
                for name, slot in slots(cls):
                    read = partial(_in_slot, slot, group)
                    self._snapshot.contents.append((f"{label}.{name}", read, held := read()))
                    self._follow(f"{label}.{name}", held)
            else:
                for value in group:
                    self._object(label, value)

    def _read_contents(self, label: str, group: list[Any], read: Callable[[], Any]) -> None:
        reading = _or_absent(read)
        if reading is not ABSENT or len(group) == 1:
            self._snapshot.contents.append((label, partial(_or_absent, read), reading))
        else:  # One that cannot be read must not hide changes to the others.
            for half in (group[::2], group[1::2]):
                if read_half := reader_of(half):
                    self._read_contents(label, half, read_half)

    def _follow(self, label: str, values: Iterable[Any]) -> None:
        if items := list(values):
            self._queue.append((label, items))

    def _object(self, label: str, value: Any) -> None:
        cls = type(value)
        if cls is FunctionType:
            self._function(value)
        elif wrapped := children(value, "wrapped"):
            self._follow(label, [child.value for child in wrapped])
            if cls.__name__ == "_lru_cache_wrapper" and not is_library(value.__module__):
                self._snapshot.memoized.append((f"a result of {label}", partial(_editable_results, value)))
            if slots(cls):  # As a WeakMethod has, for its function.
                self._follow(label, attributes(value).values())
        elif cls in (attrgetter, methodcaller):
            make, arguments = value.__reduce__()
            arguments = (*getattr(make, "args", ()), *arguments, *getattr(make, "keywords", {}).values())
            self._name(part for text in arguments if type(text) is str for part in text.split("."))
            self._follow(label, arguments)
        elif issubclass(cls, partialmethod):
            self._follow(label, [value.func, value.args, value.keywords])
        elif issubclass(cls, singledispatchmethod):
            self._follow(label, value.dispatcher.registry.values())
        elif hasattr(cls, "_cachedata_identity"):
            self._snapshot.contents.append(
                (label, value._cachedata_identity, identity := value._cachedata_identity())
            )
            self._follow(label, [identity])
        elif issubclass(cls, type):
            self._follow(label, [*value.__bases__, *([] if is_library(cls.__module__) else [cls])])
            self._offer(value.__name__, value)
        elif not issubclass(cls, ModuleType):
            self._instance(label, value)
        elif not is_library(value.__name__):
            self._offer(value.__name__, value)
        elif _is_opaque(value.__name__):
            self._libraries.append(value)

    def _instance(self, label: str, value: Any) -> None:
        cls = type(value)
        self._follow(label, [cls])
        self._snapshot.has_blind_spots |= _hides_state(cls)
        if hasattr(cls, "__get__"):  # A descriptor runs the functions that it holds.
            held = [*attributes(value).values(), value.fget if issubclass(cls, property) else None]
            self._follow(label, [function for function in held if type(function) is FunctionType])
        if read := state_reader_of(value):
            self._read_contents(label, [value], read)
            self._snapshot.unhashed.add(label)
        if type(own := own_dict(value)) is dict:
            self._snapshot.namespaces.append((label, value, own, set(own)))
            self._offer(label, value)
        for name, slot in slots(cls):
            get = partial(read_slot, slot, value)
            self._wait(name, Binding(f"{label}.{name}", value, get, get()))

    def _function(self, function: FunctionType) -> None:
        users, code = not is_library(function.__globals__.get("__name__")), function.__code__
        if code.co_name in _SUMMARIES and code.co_qualname.startswith("__create_fn__"):  # A dataclass's.
            return
        for name, child in variables(function).items():
            if child.kind == "cell" or (users and name in operands(function.__code__, "LOAD_GLOBAL")):
                self._watch(name, Binding(name, function, child.getter(), child.value))
        for name, uses in outer_uses(code).items():
            self._uses[name] |= uses
        new_names = readable_names(code) - self._snapshot.names
        if users:
            self._follow(function.__name__, [child.value for child in children(function, "default")])
            self._environment |= outer_uses(code).get("environ", set()) - {".get"}
            self._follow(function.__name__, _imported_by(function))
            self._name(indirect_names(code))
        if not users or code.co_name in _SUMMARIES:
            new_names -= {ANY_NAME}
        self._add_names(new_names)

    def _name(self, names: Iterable[str]) -> None:
        """Note attributes that are read in a way that does not show what is taken from them."""
        found = frozenset(names)
        for name in found:
            self._uses[name].add(ANY_NAME)
        self._add_names(found - self._snapshot.names)

    def _add_names(self, new_names: frozenset[str], again: Iterable[str] = ()) -> None:
        """Watch the bindings that have waited for these names, and look at those for `again` anew."""
        self._snapshot.names |= new_names
        for name in list(self._waiting) if ANY_NAME in new_names else (*new_names, *again):
            for binding in self._waiting.pop(name, ()):
                self._wait(name, binding)

    def _offer(self, label: str, owner: Any) -> None:
        for child in children(owner, "attribute"):
            self._wait(child.name, Binding(f"{label}.{child.name}", owner, child.getter(), child.value))

    def _wait(self, name: str, binding: Binding) -> None:
        """Watch a binding, or keep it waiting until some code is found to name it."""
        if not self._snapshot.is_read(binding.owner, name):
            self._waiting[name].append(binding)
        elif isinstance(binding.owner, type) and is_library(binding.owner.__module__):
            if callable(binding.value) or hasattr(type(binding.value), "__get__"):
                self._follow(binding.label, [binding.value])  # Only to learn which attributes it reads.
        else:
            self._watch(name, binding)

    def _watch(self, name: str, binding: Binding) -> None:
        """Watch a binding and what it holds. Of a dict, that is what code takes from one of this `name`."""
        (
            self._snapshot.stopped if id(binding.value) in self._snapshot.stops else self._snapshot.bindings
        ).append(binding)
        if name == "__match_args__":
            self._name(binding.value)
        cls = type(binding.value)
        if cls is ModuleType and not is_library(binding.value.__name__):
            self._modules.append((name, binding.value))
        if cls in CONTAINERS or _is_plain_dict(binding.value) or _is_settings(cls):
            self._holders.append((name, binding, set()))
        elif name != "environ" or binding.value is not os.environ:
            self._follow(binding.label, [binding.value])

    def _look_into_holders(self) -> bool:
        """Follow the uses that are new since the last time, and return whether there were any.

        What they lead to may bring more code.
        """
        has_news = False
        for name, module in self._modules if ANY_NAME in self._snapshot.names else ():
            # It is handed on, as to `getattr`.
            if ANY_NAME in self._uses.get(name, ()) and id(module) not in self._snapshot.whole:
                has_news = True
                self._watch_whole(module)
        for name, (label, _, _, value), followed in self._holders:
            is_any = ANY_NAME in self._snapshot.names or name not in self._uses
            for use in sorted(({ANY_NAME} if is_any else self._uses[name]) - followed):
                has_news = True
                followed.add(use)
                self._take(label, value, use)
        return has_news

    def _take(self, label: str, value: Any, use: str) -> None:
        """Watch as much of a container, or of settings, as one use may read."""
        if type(value) in CONTAINERS and use in _ADDING:
            return
        if _is_settings(type(value)) and use[0] == "." and _is_field(value, use[1:]):
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._instance(label, value)
        elif not _is_plain_dict(value) or not _is_entry(value, use):
            self._follow(label, [value])
        elif use != ".get":  # That comes with its key.
            get = partial(dict.get, value, key := use[1:], ABSENT)
            self._watch(key, Binding(f"{label}[{key!r}]", value, get, get()))

    def _watch_whole(self, settings: Any) -> None:
        """Watch every attribute of settings that are handed on, since they may be printed or compared."""
        if id(settings) not in self._snapshot.whole:
            self._snapshot.whole[id(settings)] = settings
            for name in attributes(settings):
                self._uses[name].add(ANY_NAME)
            self._add_names(frozenset(), attributes(settings))

    def _watch_process(self) -> None:
        """Watch the environment variables that the user's code reads, and torch's default dtype."""
        dtype = torch.get_default_dtype
        self._snapshot.bindings.append(Binding("torch's default dtype", torch, dtype, dtype()))
        names = {use[1:] if use[0] == "[" else None for use in self._environment}
        for name in names:
            if name is not None:
                label, get = f"the environment variable {name}", partial(os.environ.get, name)
                self._snapshot.bindings.insert(0, Binding(label, os.environ, get, get()))
            else:
                self._snapshot.contents.append(
                    (label := "the environment", os.environ.copy, os.environ.copy())
                )
            self._snapshot.unhashed.add(label)


def _is_settings(cls: type) -> bool:
    """Return whether it is no dataset or step, and printing or comparing one reads all of its attributes."""
    if any("__call__" in vars(base) or "__getitem__" in vars(base) for base in cls.__mro__):
        return False
    if issubclass(cls, Namespace | SimpleNamespace) or is_dataclass(cls):
        return True
    methods = (vars(base).get(name) for base in cls.__mro__[:-1] for name in _SUMMARIES)
    return any(type(each) is FunctionType and ANY_NAME in readable_names(each.__code__) for each in methods)


def _is_field(settings: Any, name: str) -> bool:
    """Return whether the attribute is data. A method or a property may read any other."""
    member = next((vars(base)[name] for base in type(settings).__mro__ if name in vars(base)), None)
    return name in attributes(settings) or not hasattr(type(member), "__get__")


def _is_plain_dict(value: Any) -> bool:
    """Return whether it is a dict, whose entries come out as they are."""
    cls = type(value)
    if not issubclass(cls, dict) or hasattr(cls, "__missing__"):
        return False
    return cls.__getitem__ is dict.__getitem__ and cls.get is dict.get


def _is_entry(value: Any, use: str) -> bool:
    """Return whether the use takes one entry. An attribute does in a dict that shows them as such."""
    if use[0] != "." or use == ".get":
        return use[0] in ".["
    entry = dict.get(value, name := use[1:], ABSENT)
    if entry is ABSENT or hasattr(type(value), name):
        return False
    return (own_dict(value) or {}).get(name, entry) is entry


def _editable_results(wrapper: Any) -> list[Any]:
    results = (
        each
        for each in memoized_results(wrapper)
        if isinstance(each, (*CONTAINERS, tuple)) or reader_of([each])
    )
    return sorted(results, key=id)


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """Yield the modules that a function has imported for itself."""
    package = str(function.__globals__.get("__package__")).split(".")
    for name, _ in read_code(function.__code__).imports:
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*package[: len(package) + 1 - dots], name[dots:]]).rstrip(".")
        yield from filter(None, map(sys.modules.get, (name, name.partition(".")[0])))


def _is_opaque(module: Any) -> bool:
    return str(module).partition(".")[0] in _OPAQUE or (is_users(module) and is_library(module))


def _hides_state(cls: type) -> bool:
    """Return whether its objects may keep their state in C code, or in another process."""
    if cls.__module__ in ("ctypes", "multiprocessing.managers") or cls is Event:
        return True
    bases = (base for base in cls.__mro__ if _is_opaque(base.__module__))
    return any(
        type(member) is MethodDescriptorType or type(member).__name__.startswith(_C_METHODS)
        for base in bases
        for member in vars(base).values()
    )


def _or_absent(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:  # An odd or closed array.
        log_ignored("reading an array's contents")
        return ABSENT


def _in_slot(slot: Any, group: list[Any]) -> list[Any]:
    try:
        return list(map(slot.__get__, group))
    except AttributeError:
        return [read_slot(slot, value) for value in group]
