"""Attributes that a read fills once, as in `if self.labels is None: self.labels = load()`.

The cache is built from a copy, so the user's dataset gets its value later, from a read or from the user.
"""

import copy
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..builder.fingerprint.comparing import CONTAINERS
from ..builder.fingerprint.contents import reader_of
from ..builder.fingerprint.snapshot import StateSnapshot
from ..introspect.bytecode import ANY_NAME
from ..introspect.libraries import is_library
from ..introspect.objects import ABSENT, LEAVES, attributes, children, own_dict
from ..introspect.randomness import forgetting_new_generators
from .spot_check import SpotCheck

#: So many samples are read to see whether an attribute stays as the first read left it.
_READS = 16
_DEEPEST = 4


class Scratch(NamedTuple):
    """An attribute that reading changes, and what it was before any read."""

    holder: Any
    name: str
    before: Any

    @classmethod
    def of(cls, holder: Any, name: str) -> "Scratch":
        value = attributes(holder).get(name, ABSENT)
        return cls(holder, name, copy.copy(value) if _is_empty(value) else value)

    @property
    def value(self) -> Any:
        own = own_dict(self.holder)
        return (own if own and self.name in own else attributes(self.holder)).get(self.name, ABSENT)

    def is_newly_filled(self) -> bool:
        """Return whether it was unset, and now holds data. A handle is no data, and nor is a number."""
        if not _is_unset(self.before) or _is_unset(value := self.value):
            return False
        return (not isinstance(value, LEAVES) or bool(getattr(value, "shape", ()))) and _is_data(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.holder, self.name, () if self.before is ABSENT else (self.before,))


def _restored(holder: Any, name: str, before: tuple[Any, ...]) -> Scratch:
    return Scratch(holder, name, before[0] if before else ABSENT)


def filled_once(check: SpotCheck, scratch: list[Scratch], wanted: list[Scratch]) -> list[Any]:
    """Return what reading a fresh copy puts in each of `wanted`, or ABSENT if reads go on changing that."""
    with forgetting_new_generators([check.dataset]), closing(check.reader()) as reader:
        clones = {id(holder): clone for holder, clone in reader.copies}
        for holder, name, before in scratch:
            if id(holder) in clones:
                _reset(clones[id(holder)], name, before)
        pending = {n: each._replace(holder=clones.get(id(each.holder))) for n, each in enumerate(wanted)}
        firsts: dict[int, tuple[Any, StateSnapshot]] = {}
        for index in _indices(len(check.dataset)):
            if pending and check.has_record(index):
                reader.record(index, 0)
            for n, each in list(pending.items()):
                if n in firsts and (each.value is not firsts[n][0] or firsts[n][1].changes()):
                    del pending[n], firsts[n]
                elif n not in firsts and not _is_unset(each.value):
                    firsts[n] = each.value, StateSnapshot([(each.name, each.value)], names=[ANY_NAME])
        return [firsts[n][0] if n in firsts else ABSENT for n in range(len(wanted))]


def _indices(length: int) -> Iterator[int]:
    """Yield pairs of neighbours, so that a part of a concatenation gets two reads if it gets one."""
    starts = {step * max(length - 2, 0) // (_READS // 2 - 1) for step in range(_READS // 2)}
    return (index for start in sorted(starts) for index in range(start, min(start + 2, length)))


def _reset(clone: Any, name: str, before: Any) -> None:
    for child in children(clone, "attribute", "slot"):
        if child.name == name and before is ABSENT:
            object.__delattr__(clone, name)
        elif child.name == name:
            child.put(copy.copy(before) if isinstance(before, CONTAINERS) else before)


def _is_empty(value: Any) -> bool:
    return isinstance(value, (*CONTAINERS, tuple)) and not value


def _is_unset(value: Any) -> bool:
    return value is None or value is ABSENT or _is_empty(value)


def _is_data(value: Any, depth: int = 0) -> bool:
    """Return whether it consists of arrays, tables and plain objects, as far as a look at its start shows."""
    cls = type(value)
    if issubclass(cls, LEAVES) or reader_of([value]):
        return True
    is_plain = issubclass(cls, (*CONTAINERS, tuple, frozenset, Namespace, SimpleNamespace))
    if callable(value) or (not is_plain and is_library(cls.__module__)):
        return False
    parts = children(value, "item", "attribute", "slot") if depth < _DEEPEST else []
    return all(_is_data(part.value, depth + 1) for part in parts)
