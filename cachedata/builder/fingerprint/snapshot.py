"""Remembers the state that some code can read, so that a change to it is found in about a millisecond.

A fingerprint would take longer than a small epoch. So the objects are walked once, and what is left for each
epoch are a few comparisons that run in C.
"""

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
from operator import attrgetter, call, methodcaller
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...introspect.bytecode import ANY_NAME, operands, read_code, readable_names
from ...introspect.keys import (
    Key,
    KeyPath,
    fields_in,
    indirect_names,
    key_paths,
    overwritten_fields,
    used_whole,
)
from ...introspect.libraries import is_library, is_users
from ...introspect.objects import ABSENT, attributes, children, own_dict, read_slot, slots, variables
from ...runtime.log import log_ignored
from .comparing import CONTAINERS, Containers, differs, is_edited, is_unequal
from .contents import contents_in, is_tiny, objects_in, reader_of, state_reader_of

_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, np.generic, PurePath)
_UNWATCHED = (logging.Logger, io.IOBase)
#: What runs without being named, in a library's class.
_ENTRIES = "getitem len call getattr iter next contains missing enter array fspath"
#: In a user's class, that is every special method but those that make, copy or change an object.
_MAKERS = {
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "attrs_post_init", "init_subclass", "class_getitem", "set_name", "del"),
        *("getstate", "setstate", "reduce", "reduce_ex", "getnewargs", "copy", "deepcopy", "replace"),
        *("setattr", "delattr", "dir", "annotate", "annotate_func"),
    )
}
#: These may read every attribute. That counts only where the code is seen to print or compare the object.
_SUMMARIES = {f"__{name}__" for name in ("repr", "str", "eq", "ne", "lt", "le", "gt", "ge", "hash")}
#: More strings than this are data, and no templates for `format`.
_MOST_TEMPLATES = 4096
#: More objects of one class than this are data, and are watched whole.
_FEW = 64
#: A glance takes in at most this many attributes, small containers and tiny arrays.
_GLANCED_BINDINGS, _GLANCED_CONTAINERS, _GLANCED_ARRAYS = 256, 64, 4
#: The parts of the standard library whose objects hold data out of sight.
_OPAQUE = ("sqlite3", "mmap", "ctypes", "dbm", "shelve", "socket")
#: What Cython and pybind11 make of a method.
_C_METHODS = ("cython_function", "instancemethod")
#: A container with which the code does nothing else is a log.
_ADDING = {Key(name, is_attribute=True) for name in ("append", "appendleft", "extend", "add")}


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
        self._containers: list[Containers] = []
        self._contents: list[tuple[str, Callable[[], Any], Any]] = []
        #: Each object's attributes, and the names that it had.
        self._namespaces: list[tuple[str, Any, dict[str, Any], set[str]]] = []
        self._waiting: dict[str, list[Binding]] = defaultdict(list)
        #: Whether the code uses C code that may keep state where no snapshot sees it.
        self.has_blind_spots = False
        #: The labels of what is watched here, and may be missing from a fingerprint.
        self._unhashed: set[str] = set()
        self._tiny: set[str] = set()
        #: The labels of tensors that a cached step edits in place.
        self._edited_by_reads: set[str] = set()
        #: The fields that reading a sample sets in its row, by the name of the rows.
        self._overwritten: set[tuple[str, Any]] = set()
        self._libraries: list[ModuleType] = []
        #: The objects in arrays, whose addresses must not be used again.
        self._held: list[Any] = []
        #: By name: how the code looks into a dict of that name, and how the user's looks into `os.environ`.
        self._paths: dict[str, set[KeyPath]] = defaultdict(set)
        self._environment: set[KeyPath] = set()
        #: Bindings that hold a container, each with its name and the paths that have been taken from it.
        self._dicts: list[tuple[str, Binding, set[KeyPath]]] = []
        #: The names of what the code prints or compares, the objects that this reads whole, by id, and the
        #: bindings of those that it may yet turn out to.
        self._used_whole: set[str] = set()
        self._whole: dict[int, Any] = {}
        self._summarized: list[tuple[str | None, Binding]] = []
        self._roots: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[str, list[Any]]] = deque()
        for label, root in roots:
            self._roots.add(id(root))
            self._follow(label, [root])
        while self._queue:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._look_into_summarized()
                self._look_into_dicts()
        self._watch_process()
        named = (vars(module).get(name) for module in self._libraries for name in self._names)
        self.has_blind_spots |= any(type(value) is BuiltinFunctionType for value in named)
        for walked in (self._waiting, self._seen, self._paths, self._dicts, self._summarized):
            walked.clear()
        self._choose_glanced()

    def glance(self) -> bool:
        """Return whether one of the nearest and smallest things has changed. This takes microseconds."""
        return (
            is_unequal(list(map(call, self._getters)), self._values)
            or is_unequal(*self._small)
            or list(map(len, self._sized)) != self._sizes
        )

    def _choose_glanced(self) -> None:
        tiny = self._tiny - self._edited_by_reads
        pairs = [(binding.get, binding.value) for binding in self._bindings[:_GLANCED_BINDINGS]]
        pairs += [(read, old) for label, read, old in self._contents if label in tiny][:_GLANCED_ARRAYS]
        self._getters, self._values = [get for get, _ in pairs], [value for _, value in pairs]
        groups = (zip(each.now, each.old, strict=True) for each in self._containers if len(each.now) <= _FEW)
        plain = [pair for group in groups for pair in group if type(pair[0]) in CONTAINERS]
        small = [pair for pair in plain if len(pair[1]) <= _FEW][:_GLANCED_CONTAINERS]
        self._small = [now for now, _ in small], [old for _, old in small]
        self._sized = [now for now, old in plain if len(old) > _FEW][:_GLANCED_CONTAINERS]
        self._sizes = list(map(len, self._sized))

    def changes(self, strict: bool = True) -> list[str]:
        """Return the names of what has changed.

        Without `strict`, the tensors and fields are left out that reading the plain dataset changes too.
        """
        return [name for name in self._changes(strict) if strict or name not in self._edited_by_reads]

    def may_be_unhashed(self, name: str) -> bool:
        """Return whether a fingerprint may lack what has changed under this name."""
        return name.startswith(tuple(self._unhashed))

    def _changes(self, strict: bool) -> Iterator[str]:
        yield from (binding.label for binding in self._bindings if differs(binding.get(), binding.value))
        for group in self._containers:
            if group.are_edited():
                label, now, old = group.label, group.now, group.old
                fields = {key for name, key in self._overwritten if label.endswith(f".{name}")}
                if strict or not fields or differs(_without(fields, now), _without(fields, old)):
                    yield label + _key(now, old)
        yield from (label for label, read, old in self._contents if differs(read(), old))
        for label, owner, space, names in self._namespaces:
            if len(space) != len(names):
                yield from (f"{label}.{name}" for name in space.keys() - names if self._is_read(owner, name))

    def of_value(self, label: str, value: Any) -> "StateSnapshot":
        """Return a snapshot of one more value that the same code reads."""
        return StateSnapshot([(label, value)], self._stops.values(), self._ignored, self._names)

    def may_read(self, name: str) -> bool:
        return not self._names.isdisjoint((name, ANY_NAME))

    def forgive(self, changed: Collection[tuple[Any, str]], arrays: bool = True) -> None:
        """Stop watching `changed`, and what a read has just changed: those are counters, logs or memos.

        Leave `arrays` out if another process may have written to one meanwhile.
        """
        self._ignored = {*self._ignored, *((id(owner), name) for owner, name in changed)}
        scratch = {id(attributes(owner).get(name)) for owner, name in changed}
        self._bindings = [
            binding
            for binding in self._bindings
            if (id(binding.owner), binding.label.rpartition(".")[2]) not in self._ignored
            and not differs(binding.get(), binding.value)
        ]
        for group in self._containers:
            if (group.now and id(group.now[0]) in scratch) or group.are_edited():
                pairs = enumerate(zip(group.now, group.old, strict=True))
                gone = {index for index, (now, old) in pairs if id(now) in scratch or is_edited(now, old)}
                for index in gone:
                    self._keep_settings(group.label, group.now[index], group.old[index])
                group.drop(gone)
        if arrays:
            readings = [(label, read, read(), old) for label, read, old in self._contents]
            self._contents = [
                (label, read, now)
                for label, read, now, old in readings
                if not differs(contents_in(now), contents_in(old))
            ]
            self._edited_by_reads.update(label for label, _, now, old in readings if _is_undone(now, old))
        for _, _, space, names in self._namespaces:
            names.update(space)
        self._choose_glanced()

    def _keep_settings(self, label: str, container: Any, before: Any) -> None:
        """Watch the unchanged entries of a small dict, since a counter may be kept among settings."""
        if type(container) is dict and len(before) <= _FEW:
            for key, value in before.items():
                get = partial(dict.get, container, key, ABSENT)
                if type(key) is str and not differs(get(), value):
                    self._bindings.append(Binding(label, container, get, value))

    def _is_read(self, owner: Any, name: str) -> bool:
        is_whole = ANY_NAME in self._names or id(owner) in self._whole
        named = name in self._names or (is_whole and _is_plain_data(owner, name)) or _is_special(owner, name)
        return named and (id(owner), name) not in self._ignored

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
            fresh = {id(value): value for value in group if id(value) not in self._seen}
            group = [value for key, value in fresh.items() if key not in self._stops or key in self._roots]
            self._seen.update(fresh)
            if not group:
                continue
            if base := next((base for base in CONTAINERS if issubclass(cls, base)), None):
                self._containers.append(containers := Containers(label, group))
                copies = containers.old
                if issubclass(cls, defaultdict):
                    self._unhashed.add(label)
                self._follow(label, chain.from_iterable(map(dict.values, copies) if base is dict else copies))
                if cls is not base and len(group) <= _FEW and not is_library(cls.__module__):
                    for value in group:
                        self._instance(label, value)
            elif read := reader_of(group):
                self._read_contents(label, group, read)
                self._held.append(held := list(objects_in(group)))
                self._follow(label, held)
                if is_tiny(group):
                    self._tiny.add(label)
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
            self._contents.append((label, value._cachedata_identity, identity := value._cachedata_identity()))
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
        self.has_blind_spots |= _hides_state(cls)
        if hasattr(cls, "__get__"):  # A descriptor runs the functions that it holds.
            held = [*attributes(value).values(), value.fget if issubclass(cls, property) else None]
            self._follow(label, [function for function in held if type(function) is FunctionType])
        if read := state_reader_of(value):
            self._read_contents(label, [value], read)
            self._unhashed.add(label)
        if type(own := own_dict(value)) is dict:
            self._namespaces.append((label, value, own, set(own)))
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
        for name, paths in key_paths(function.__code__).items():
            self._paths[name] |= paths
        new_names = readable_names(code) - self._names
        if users:
            self._follow(function.__name__, [child.value for child in children(function, "default")])
            self._environment |= key_paths(function.__code__).get("environ", set())
            self._overwritten |= overwritten_fields(function.__code__)
            self._follow(function.__name__, _imported_by(function))
            self._used_whole |= used_whole(code)
            self._name(indirect_names(code))
        if not users or code.co_name in _SUMMARIES:
            new_names -= {ANY_NAME}
        self._add_names(new_names)

    def _name(self, names: Iterable[str]) -> None:
        """Note attributes that are read in a way that does not show what is taken from them."""
        found = frozenset(names)
        for name in found:
            self._paths[name].add(())
        self._add_names(found - self._names)

    def _add_names(self, new_names: frozenset[str], again: Iterable[str] = ()) -> None:
        """Watch the bindings that have waited for these names, and look at those for `again` anew."""
        self._names |= new_names
        for name in list(self._waiting) if ANY_NAME in new_names else (*new_names, *again):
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
            self._watch(name, binding)

    def _watch(self, name: str | None, binding: Binding) -> None:
        """Watch a binding and what it holds. Of a dict, that is what code takes from one of this `name`."""
        (self.stopped if id(binding.value) in self._stops else self._bindings).append(binding)
        if name == "__match_args__":
            self._name(binding.value)
        if _has_summary(type(binding.value)):
            self._summarized.append((name, binding))
        if name is not None and (_is_plain_dict(binding.value) or type(binding.value) in CONTAINERS):
            self._dicts.append((name, binding, set()))
        elif name != "environ" or binding.value is not os.environ:
            self._follow(binding.label, [binding.value])

    def _look_into_summarized(self) -> None:
        """Watch every attribute of the settings that the code prints or compares, and of those in them."""
        for name, (_, owner, _, value) in self._summarized:
            if id(value) not in self._whole and (name in self._used_whole or id(owner) in self._whole):
                self._whole[id(value)] = value
                for attribute in attributes(value):
                    self._paths[attribute].add(())
                self._add_names(frozenset(), attributes(value))

    def _look_into_dicts(self) -> None:
        """Take the paths that are new since the last time. What they lead to may bring more code."""
        for name, binding, taken in self._dicts:
            paths = {()} if ANY_NAME in self._names else self._paths[name] or {()}
            for path in sorted(paths - taken, key=repr):
                self._take(binding.label, binding.value, path)
            taken |= paths

    def _take(self, label: str, value: Any, path: KeyPath) -> None:
        if path and path[0] in _ADDING and type(value) in CONTAINERS:
            return
        if not path or not _is_plain_dict(value) or not _is_entry(value, path[0]):
            self._follow(label, [value])
            return
        key = path[0].value
        label, get = f"{label}[{key!r}]", partial(dict.get, value, key, ABSENT)
        if _is_plain_dict(entry := get()):
            self._bindings.append(Binding(label, value, get, entry))
            self._take(label, entry, path[1:])
        else:
            self._watch(None, Binding(label, value, get, entry))

    def _watch_process(self) -> None:
        """Watch the environment variables that the user's code reads, and torch's default dtype."""
        dtype = torch.get_default_dtype
        self._bindings.append(Binding("torch's default dtype", torch, dtype, dtype()))
        names = {path[0].value if path and not path[0].is_attribute else None for path in self._environment}
        for name in names:
            if type(name) is str:
                label, get = f"the environment variable {name}", partial(os.environ.get, name)
                self._bindings.insert(0, Binding(label, os.environ, get, get()))
            else:
                self._contents.append((label := "the environment", os.environ.copy, os.environ.copy()))
            self._unhashed.add(label)


def _is_special(owner: Any, name: str) -> bool:
    """Return whether it is a method of a user's class that an operator or a builtin may run."""
    if not issubclass(type(owner), type) or not str(name).startswith("__") or not name.endswith("__"):
        return False
    member = vars(owner).get(name)
    is_method = callable(member) or isinstance(member, partialmethod | singledispatchmethod | classmethod)
    return is_method and name not in _MAKERS and not is_library(owner.__module__)


def _has_summary(cls: type) -> bool:
    """Return whether printing or comparing its objects reads all of their attributes."""
    if issubclass(cls, Namespace | SimpleNamespace) or is_dataclass(cls):
        return True
    methods = (vars(base).get(name) for base in cls.__mro__[:-1] for name in _SUMMARIES)
    return any(type(each) is FunctionType and ANY_NAME in readable_names(each.__code__) for each in methods)


def _is_plain_dict(value: Any) -> bool:
    """Return whether it is a dict, whose entries come out as they are."""
    cls = type(value)
    if not issubclass(cls, dict) or hasattr(cls, "__missing__"):
        return False
    return cls.__getitem__ is dict.__getitem__ and cls.get is dict.get


def _is_entry(value: Any, key: Key) -> bool:
    """Return whether the key leads to one entry. An attribute does in a dict that shows them as such."""
    if not key.is_attribute:
        return True
    entry = dict.get(value, key.value, ABSENT)
    if entry is ABSENT or hasattr(type(value), key.value):
        return False
    return (own_dict(value) or {}).get(key.value, entry) is entry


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


def _is_undone(now: Any, old: Any) -> bool:
    return differs(now, old) and not differs(contents_in(now), contents_in(old))


def _without(fields: set[Any], rows: list[Any]) -> list[Any]:
    """Return the entries of several rows, less those fields. A single container is the list of the rows."""
    entries = (row.items() if isinstance(row, dict) else enumerate(row) for row in rows)
    return [[entry for entry in row if entry[0] not in fields or len(rows) == 1] for row in entries]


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
