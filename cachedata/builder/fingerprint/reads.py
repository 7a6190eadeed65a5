"""Finds the parts of a fingerprint that no sample can depend on, such as the learning rate in `self.args`.

An attribute or a key is left out only if the code shows every use of its holder, and none of them takes it.
"""

import os
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, Generic, Literal

from torch.utils.data import ConcatDataset, Dataset, Subset

from ...introspect.bytecode import (
    ANY_NAME,
    INDEXED,
    Uses,
    code_names,
    readable_names,
    strings_in,
    taken_from,
    uses_in,
)
from ...introspect.libraries import is_library
from ...introspect.marks import Marked
from ...introspect.objects import attributes, children
from ...runtime.hashing import hash_of
from .describe import Behaviour
from .hasher import ObjectHasher

#: What is called on a dataset or a step without being named.
_ENTRIES = frozenset(f"__{name}__" for name in ("getitem", "getitems", "len", "call", "iter", "getattr"))
#: Code that names one of these may read anything.
_REFLECTION = frozenset(
    {ANY_NAME, "attrgetter", "methodcaller", "eval", "exec", "locals", "__getattribute__"}
)
_ENVIRONMENT = frozenset({"environ", "getenv"})
#: A cache keeps these attributes of its dataset.
_STORED = (".classes", ".targets")
_SETTINGS = (dict, OrderedDict, Namespace, SimpleNamespace)
#: How an object is used: by code that we see, as a dataset inside another, or in any way.
_Use = Literal["named", "indexed", "any"]


class Reads:
    """What the code in a hasher reads of the objects in it. `root` labels the dataset or the step."""

    def __init__(self, hasher: ObjectHasher, root: str | None) -> None:
        self._hasher = hasher
        self.functions = set(hasher.unlabelled_functions)
        while True:  # More that is read leads to more code, which may read more.
            known = len(self.functions)
            self._names = {name for function in self.functions for name in readable_names(function.__code__)}
            self._uses = _merged(uses_in(function.__code__) for function in self.functions)
            self._visited: set[tuple[str, str, _Use]] = set()
            self._queue: list[tuple[str, str, _Use]] = [
                (label, "", "indexed" if label == root else "any") for label in hasher.roots
            ]
            while self._queue:
                if (visit := self._queue.pop()) not in self._visited:
                    self._visited.add(visit)
                    self._visit(*visit)
            if len(self.functions) == known:
                break
        self.labels = {label for label, _, _ in self._visited}
        #: Whether the code may read anything, whatever `labels` has.
        self.is_reflective = not self._names.isdisjoint(_REFLECTION)

    def names_of(self, label: str) -> set[str]:
        """Return the names by which the code takes a part. "" means that it may get it without one."""
        return {name if use == "named" else "" for each, name, use in self._visited if each == label}

    def parts(self, spelled_out: bool = False) -> dict[str, str]:
        """Return the parts that are read. Of a holder that is read in part, only those names count.

        With `spelled_out`, that goes for every holder, so that it matches one that had more.
        """
        if self.is_reflective:
            return self._hasher.parts | self._environment()
        parts = {}
        for label, part in self._hasher.parts.items():
            if label in self.labels:
                node = self._hasher.nodes.get(label)
                read = [name for name, child in node.children if child in self.labels] if node else []
                if node and (spelled_out or len(read) < len(node.children)):
                    parts[label + READ_NAMES] = hash_of([node.head, sorted(read)])
                else:
                    parts[label] = part
        return parts | self._environment()

    def _environment(self) -> dict[str, str]:
        """Return a part for each environment variable that the code may read."""
        codes = [f.__code__ for f in self.functions if not _ENVIRONMENT.isdisjoint(code_names(f.__code__))]
        names = {text for code in codes for text in strings_in(code) if text.isidentifier()}
        names |= self._hasher.variable_names if codes else set()
        return {f"the environment variable {name}": hash_of(os.environ.get(name)) for name in sorted(names)}

    def _visit(self, label: str, name: str, use: _Use) -> None:
        """Follow the object that has `label`, and that the code knows as `name`."""
        if (first := self._hasher.aliases.get(label)) is not None:
            self._queue.append((first, name, use))
        if (node := self._hasher.nodes.get(label)) is None:
            return
        value, cls = node.value, type(node.value)
        read: Collection[str] | None = None
        if cls is FunctionType and not is_library(value.__globals__.get("__name__")):
            # Those that a dataclass gets read its own fields, and run only if it is handed on.
            if not value.__code__.co_qualname.startswith("__create_fn__") or value.__name__ == "__init__":
                self.functions.add(value)
            for child, below in node.children:
                variable = child.startswith(" > ") and child[3:].rpartition(".")[2]
                self._queue.append((below, variable or "", "named" if variable else "any"))
            return
        if use == "indexed" and cls.__module__.startswith("cachedata.") and cls.__name__ == "MethodCalls":
            self._names.add(value.name)
            self._queue += [
                (below, "", use if child == ".dataset" else "any") for child, below in node.children
            ]
            return
        if use == "named" and isinstance(value, Dataset):
            use = "indexed" if name in self._uses and ANY_NAME not in taken_from(self._uses, name) else "any"
        if use == "indexed" and (
            cls in (Subset, ConcatDataset)
            or (cls is list and all(isinstance(item, Dataset) for item in value))
        ):
            self._queue += [(below, "", "indexed") for _, below in node.children]
            return
        if use == "indexed" and (isinstance(value, Dataset) or label in self._hasher.roots):
            read = self._read_by_methods(value)
        elif use == "named":
            read = self._taken_from(value, name)
        own = {} if read is None else _entries(value)
        for child, below in node.children:
            if read is None or child not in own or child in _STORED:
                self._queue.append((below, "", "any"))
            elif own[child] in read:
                self._queue.append((below, own[child], "named"))

    def _read_by_methods(self, value: Any) -> Collection[str] | None:
        """Return the names that may be read from a dataset or a step, or None if it hands itself on."""
        cls = type(value)
        if is_library(cls.__module__) or any(map(_is_native, cls.__mro__[:-1])):
            return None
        methods = [
            function
            for base in cls.__mro__
            for name, member in vars(base).items()
            if name in self._names or name in _ENTRIES
            for function in _functions_in(member)
        ]
        self.functions.update(methods)
        for code in (method.__code__ for method in methods):
            if not code.co_argcount or ANY_NAME in taken_from(uses_in(code), code.co_varnames[0]):
                return None
        return self._names

    def _taken_from(self, value: Any, name: str) -> Collection[str] | None:
        """Return the settings that the code takes from a dict or a plain object, or None for all."""
        cls, taken = type(value), taken_from(self._uses, name)
        if name not in self._uses or any(use in (ANY_NAME, INDEXED) or use[:3] == ".__" for use in taken):
            return None
        if cls in (dict, OrderedDict):
            has_method = any(use[0] == "." and hasattr(cls, use[1:]) for use in taken - {".get"})
            return None if has_method else {use[1:] for use in taken if use[0] == "["}
        bases = () if cls in _SETTINGS else cls.__mro__[:-1]
        if cls is Behaviour or issubclass(cls, type) or any(is_library(base.__module__) for base in bases):
            return None
        members = {key: member for base in reversed(cls.__mro__[:-1]) for key, member in vars(base).items()}
        for member in (members.get(use[1:]) for use in taken):
            if hasattr(type(member), "__get__") and type(member) is not MemberDescriptorType:
                return None
        if bases and not members.keys().isdisjoint(("__getattr__", "__getattribute__", "__getitem__")):
            return None
        return {use[1:] for use in taken}


#: What ends the label of the part that says which of a holder's attributes or keys are read.
READ_NAMES = "'s settings"


def _is_native(cls: type) -> bool:
    return cls is not Generic and any(
        type(member) in (WrapperDescriptorType, MethodDescriptorType) for member in vars(cls).values()
    )


def _entries(value: Any) -> dict[str, str]:
    """Return the name of each attribute or key, by the way it is spelled in a label."""
    if type(value) in (dict, OrderedDict):
        return {f"[{key!r}]": key for key in value if type(key) is str}
    return {f".{name}": name for name in attributes(value) if name not in ("arguments", "items")}


def _functions_in(member: Any) -> Iterator[FunctionType]:
    if type(member) is FunctionType:
        yield member
        for cell in children(member, "cell"):  # A decorator has the method there.
            if type(cell.value) is FunctionType and cell.value is not member:
                yield cell.value
    elif issubclass(type(member), Marked):
        yield from _functions_in(member.__wrapped__)
    elif type(member) in (property, cached_property) or type(member).__name__ == "_lru_cache_wrapper":
        for child in children(member, "wrapped"):
            yield from _functions_in(child.value)


def _merged(all_uses: Iterator[Uses]) -> Uses:
    merged: Uses = defaultdict(set)
    for uses in all_uses:
        for name, taken in uses.items():
            merged[name] |= taken
    return dict(merged)
