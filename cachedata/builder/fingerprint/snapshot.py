"""Remembers the state that some code can read, so that a change to it is found in about a millisecond.

A fingerprint would take longer than a small epoch. So the objects are walked once, and what is left for each
epoch are a few comparisons that run in C.
"""

import io
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...introspect.bytecode import ANY_NAME, operands, readable_names
from ...introspect.libraries import is_library
from ...introspect.objects import ABSENT, attributes, children, own_dict, read_slot, slots, variables
from ...runtime.log import log_ignored
from .contents import contents_in, objects_in, reader_of

_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, np.generic, PurePath)
_UNWATCHED = (logging.Logger, io.IOBase)
_CONTAINERS: tuple[Any, ...] = (dict, list, set, deque)
#: What runs without being named.
_ENTRIES = "getitem len call getattr iter next contains missing enter array fspath"
#: More objects of one class than this are data, and are watched whole.
_FEW = 64


class Binding(NamedTuple):
    """An attribute or a variable, and what it was."""

    label: str
    owner: Any
    get: Callable[[], Any]
    value: Any


class StateSnapshot:
    """A snapshot of all that `roots` lead to, through the attributes that the code on the way names.

    The walk ends at `stops`, and the attributes that hold those are left in `stopped`. It skips the
    attributes in `ignored`, which are given by their owner's id.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        stops: Iterable[Any] = (),
        ignored: Collection[tuple[int, str]] = (),
        names: Iterable[str] = (),
    ) -> None:
        self.stopped: list[Binding] = []
        self._names = {*names, *(f"__{entry}__" for entry in _ENTRIES.split())}
        self._stops, self._ignored = {id(stop): stop for stop in stops}, ignored
        self._bindings: list[Binding] = []
        #: Containers, and shallow copies of them. Items that are still the same objects compare at once.
        self._containers: list[tuple[str, list[Any], list[Any]]] = []
        self._contents: list[tuple[str, Callable[[], Any], Any]] = []
        #: Each object's attributes, and the names that it had.
        self._namespaces: list[tuple[str, Any, dict[str, Any], set[str]]] = []
        self._waiting: dict[str, list[Binding]] = defaultdict(list)
        self._roots: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[str, list[Any]]] = deque()
        for label, root in roots:
            self._roots.add(id(root))
            self._follow(label, [root])
        while self._queue:
            self._visit(*self._queue.popleft())
        self._waiting.clear()
        self._seen.clear()

    def change(self) -> str | None:
        """Return the name of something that has changed, or None."""
        return next(self._changes(), None)

    def _changes(self) -> Iterator[str]:
        yield from (binding.label for binding in self._bindings if differs(binding.get(), binding.value))
        yield from (label + _key(now, old) for label, now, old in self._containers if differs(now, old))
        yield from (label for label, read, old in self._contents if differs(read(), old))
        for label, owner, space, names in self._namespaces:
            if len(space) != len(names):
                yield from (f"{label}.{name}" for name in space.keys() - names if self._is_read(owner, name))

    def may_read(self, name: str) -> bool:
        return not self._names.isdisjoint((name, ANY_NAME))

    def forgive(self, changed: Collection[tuple[Any, str]]) -> None:
        """Stop watching `changed`, and what a read has just changed: those are counters, logs or memos."""
        self._ignored = {*self._ignored, *((id(owner), name) for owner, name in changed)}
        scratch = {id(attributes(owner).get(name)) for owner, name in changed}
        self._bindings = [
            binding
            for binding in self._bindings
            if (id(binding.owner), binding.label.rpartition(".")[2]) not in self._ignored
            and not differs(binding.get(), binding.value)
        ]
        for label, now, old in self._containers:
            if id(now[0]) in scratch or differs(now, old):
                for index in reversed(range(len(now))):
                    if id(now[index]) in scratch or differs(now[index], old[index]):
                        self._keep_settings(label, now.pop(index), old.pop(index))
        readings = ((label, read, read(), old) for label, read, old in self._contents)
        self._contents = [
            (label, read, now)
            for label, read, now, old in readings
            if not differs(contents_in(now), contents_in(old))
        ]
        for _, _, space, names in self._namespaces:
            names.update(space)

    def _keep_settings(self, label: str, container: Any, before: Any) -> None:
        """Watch the unchanged entries of a small dict, since a counter may be kept among settings."""
        if type(container) is dict and len(before) <= _FEW:
            for key, value in before.items():
                get = partial(dict.get, container, key, ABSENT)
                if type(key) is str and not differs(get(), value):
                    self._bindings.append(Binding(label, container, get, value))

    def _is_read(self, owner: Any, name: str) -> bool:
        named = name in self._names or (ANY_NAME in self._names and _is_plain_data(owner, name))
        return named and (id(owner), name) not in self._ignored

    def _visit(self, label: str, values: list[Any]) -> None:
        """Take one step of the walk, for any number of values at once."""
        classes = set(map(type, values))
        for cls in classes:
            if issubclass(cls, _IMMUTABLE + _UNWATCHED):
                continue
            group: list[Any] = values if len(classes) == 1 else [v for v in values if type(v) is cls]
            if issubclass(cls, tuple | frozenset):
                self._follow(label, chain.from_iterable(group))
                continue
            fresh = {id(value): value for value in group if id(value) not in self._seen}
            group = [value for key, value in fresh.items() if key not in self._stops or key in self._roots]
            self._seen.update(fresh)
            if not group:
                continue
            if base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
                copies = [base(dict.items(value) if base is dict else value) for value in group]
                self._containers.append((label, group, copies))
                self._follow(label, chain.from_iterable(map(dict.values, copies) if base is dict else copies))
                if cls is not base and len(group) <= _FEW and not is_library(cls.__module__):
                    for value in group:
                        self._instance(label, value)
            elif read := reader_of(group):
                self._read_contents(label, group, read)
                self._follow(label, objects_in(group))
            elif len(group) > _FEW and not callable(group[0]) and not hasattr(cls, "__getitem__"):
                self._follow(label, [cls, *map(own_dict, group)])
                for name, slot in slots(cls):
                    read = partial(_in_slot, slot, group)
                    self._contents.append((f"{label}.{name}", read, held := read()))
                    self._follow(f"{label}.{name}", held)
            else:
                for value in group:
                    self._object(label, value)

    def _read_contents(self, label: str, group: list[Any], read: Callable[[], Any]) -> None:
        reading = _or_absent(read)
        if reading is not ABSENT or len(group) == 1:
            self._contents.append((label, partial(_or_absent, read), reading))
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
            if slots(cls):  # As a WeakMethod has, for its function.
                self._follow(label, attributes(value).values())
        elif hasattr(cls, "_cachedata_identity"):
            self._contents.append((label, value._cachedata_identity, identity := value._cachedata_identity()))
            self._follow(label, [identity])
        elif issubclass(cls, type):
            self._follow(label, value.__bases__)
            self._offer(value.__name__, value)
        elif not issubclass(cls, ModuleType):
            self._instance(label, value)
        elif not is_library(value.__name__):
            self._offer(value.__name__, value)

    def _instance(self, label: str, value: Any) -> None:
        cls = type(value)
        self._follow(label, [cls])
        if type(own := own_dict(value)) is dict:
            self._namespaces.append((label, value, own, set(own)))
            self._offer(label, value)
        for name, slot in slots(cls):
            get = partial(read_slot, slot, value)
            self._wait(name, Binding(f"{label}.{name}", value, get, get()))

    def _function(self, function: FunctionType) -> None:
        users = not is_library(function.__globals__.get("__name__"))
        for name, child in variables(function).items():
            if child.kind == "cell" or (users and name in operands(function.__code__, "LOAD_GLOBAL")):
                self._watch(Binding(name, function, child.getter(), child.value))
        new_names = readable_names(function.__code__) - self._names
        if users:
            self._follow(function.__name__, [child.value for child in children(function, "default")])
        else:
            new_names -= {ANY_NAME}
        self._names |= new_names
        for name in list(self._waiting) if ANY_NAME in new_names else new_names:
            for binding in self._waiting.pop(name, ()):
                self._wait(name, binding)

    def _offer(self, label: str, owner: Any) -> None:
        for child in children(owner, "attribute"):
            self._wait(child.name, Binding(f"{label}.{child.name}", owner, child.getter(), child.value))

    def _wait(self, name: str, binding: Binding) -> None:
        """Watch a binding, or keep it waiting until some code is found to name it."""
        if not self._is_read(binding.owner, name):
            self._waiting[name].append(binding)
        elif isinstance(binding.owner, type) and is_library(binding.owner.__module__):
            if callable(binding.value) or hasattr(type(binding.value), "__get__"):
                self._follow(binding.label, [binding.value])  # Only to learn which attributes it reads.
        else:
            self._watch(binding)

    def _watch(self, binding: Binding) -> None:
        (self.stopped if id(binding.value) in self._stops else self._bindings).append(binding)
        self._follow(binding.label, [binding.value])


def differs(now: Any, old: Any) -> bool:
    try:
        return now is not old and (not issubclass(type(now), type(old)) or [now] != [old])
    except Exception:  # Two arrays, for one.
        log_ignored("comparing a value with what it was")
        return True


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


def _key(now: list[Any], old: list[Any]) -> str:
    """Return the key of the entry that has changed, if the containers are a single dict."""
    if len(now) != 1 or type(old[0]) is not dict:
        return ""
    keys = (k for k, value in old[0].items() if differs(dict.get(now[0], k, ABSENT), value))
    return next((f"[{key!r}]" for key in keys), "")


def _is_plain_data(owner: Any, name: str) -> bool:
    return not isinstance(owner, ModuleType) and not str(name).startswith("__")
