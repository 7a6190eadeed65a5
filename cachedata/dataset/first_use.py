"""Attributes that a read fills in, as in `if self.labels is None: self.labels = load()`.

The cache is built from a copy, so the user's dataset gets its value later, from a read or from the user.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ..builder.fingerprint.comparing import CONTAINERS, differs
from ..builder.fingerprint.hasher import are_alike
from ..builder.fingerprint.snapshot import StateSnapshot
from ..builder.fingerprint.source_search import may_hold_files
from ..builder.fingerprint.state_walk import snapshot_beside
from ..introspect.naming import files_of
from ..introspect.objects import ABSENT, attributes, children, own_dict, reachable
from ..introspect.randomness import forgetting_new_generators
from ..runtime.log import ignoring_errors
from ..tracing.copies import Copy
from .memos import Memos, our_own_reads
from .spot_check import SpotCheck

#: At most so many samples are read to have an attribute filled in.
_READS = 16
#: More new entries of a memo than this are not checked one by one: a build has workers.
_MOST_KEYS = 256


class Written(NamedTuple):
    """An attribute that reading changes, and what it was before any read."""

    holder: Any
    name: str
    before: Any
    #: Whether the first read that needs it fills it in. If not, every read writes to it: it is a counter,
    #: a log or scratch space.
    is_lazy: bool

    @property
    def value(self) -> Any:
        return _value(self.holder, self.name)

    @property
    def label(self) -> str:
        return f"dataset.{self.name}"

    def is_filled(self) -> bool:
        return not _is_unset(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (
            self.holder,
            self.name,
            () if self.before is ABSENT else (self.before,),
            self.is_lazy,
        )


def _restored(holder: Any, name: str, before: tuple[Any, ...], is_lazy: bool) -> Written:
    return Written(holder, name, before[0] if before else ABSENT, is_lazy)


def written_by(read: Callable[[], Any], working: Copy) -> Iterator[Written]:
    """Yield what `read`, which reads one sample, writes to in the copy. Data is left out, to stay watched."""
    read()
    clones = {id(holder): clone for holder, clone in working.pairs}
    firsts = [(holder, name, _value(clones[id(holder)], name)) for holder, name in working.changes()]
    contents = [_copied(first) for *_, first in firsts]
    if firsts:
        read()
    for (holder, name, first), content in zip(firsts, contents, strict=True):
        before, second = _value(holder, name), _value(clones[id(holder)], name)
        if _is_unset(before) and not isinstance(before, defaultdict):
            is_same = second is first and not differs(_copied(second), content)
            yield Written(holder, name, _copied(before), is_lazy=is_same)
        elif not isinstance(before, dict | np.ndarray) and differs(_copied(second), content):
            yield Written(holder, name, before, is_lazy=False)


class _Filled(NamedTuple):
    """A value that reads were shown to give. A dict's entries are kept apart, since reads may add more."""

    value: Any
    entries: dict[Any, Any]
    state: StateSnapshot

    def is_edited(self, value: Any, strict: bool) -> bool:
        now, old = _entries(value), self.entries
        parts = (now, old), (now.values(), old.values())
        is_replaced = any(differs(list(islice(ones, len(old))), list(others)) for ones, others in parts)
        return is_replaced or differs(value, self.value) or bool(self.state.changes(strict))


class LazyAttributes:
    """Watches them on the user's dataset. What appears there must be what reading a fresh copy gives."""

    def __init__(self, written: list[Written], state: StateSnapshot, check: SpotCheck) -> None:
        self._written, self._state, self._check = written, state, check
        #: By position in `written`.
        self._filled: dict[int, _Filled] = {}
        #: Set when something has been filled in.
        self.has_news = False

    def changed(self, strict: bool, memos: Memos) -> str | None:
        """Name one that holds what no read has put there."""
        wanted: dict[int, list[Any]] = {}
        for number, each in enumerate(self._written):
            if not each.is_lazy or ((filled := self._filled.get(number)) is None and not each.is_filled()):
                continue
            if filled and filled.is_edited(each.value, strict):
                return each.label
            keys = list(islice(_entries(each.value), len(filled.entries) if filled else 0, None))
            if keys or not filled:
                wanted[number] = keys
        if not wanted:
            return None
        loaded, self.has_news = self._loaded(wanted), True
        memos.note_reads()
        for number, keys in wanted.items():
            each, value = self._written[number], loaded[number]
            own = each.value
            if number in self._filled:
                value, own = ([_entries(held).get(key, ABSENT) for key in keys] for held in (value, own))
            if value is ABSENT or not (value is own or are_alike(value, own)):
                return each.label
            entries = dict(_entries(each.value))
            state = snapshot_beside(self._state, [(each.label, list(entries.values()) or each.value)])
            self._filled[number] = _Filled(each.value, entries, state)
        return None

    def _loaded(self, wanted: dict[int, list[Any]]) -> dict[int, Any]:
        """Return what reading a fresh copy puts in each attribute, or ABSENT. `wanted` has their new keys."""
        with ignoring_errors("reading what a dataset loads on first use"):
            check = self._check
            with (
                our_own_reads(),
                forgetting_new_generators([check.dataset]),
                closing(check.reader()) as reader,
            ):
                clones = {id(holder): clone for holder, clone in reader.copies}
                for holder, name, before, _ in self._written:
                    if id(holder) in clones:
                        _reset(clones[id(holder)], name, before)
                copies = {
                    n: self._written[n]._replace(holder=clones[id(self._written[n].holder)]) for n in wanted
                }
                for index in filter(check.has_record, self._indices(list(chain(*wanted.values())))):
                    reader.record(index, 0)
                    if all(
                        c.is_filled() and _entries(c.value).keys() >= set(wanted[n])
                        for n, c in copies.items()
                    ):
                        break
                return {number: each.value for number, each in copies.items()}
        # It may be a handle that cannot be open twice, as lmdb's.
        values = {number: self._written[number].value for number in wanted}
        return {number: value if _holds_handle(value) else ABSENT for number, value in values.items()}

    def _indices(self, keys: list[Any]) -> Iterator[int]:
        """Yield the samples that a memo's keys stand for, as an index or a file does, then a few others."""
        count = len(self._check.dataset)
        for key in keys if len(keys) <= _MOST_KEYS else ():
            index = self._samples_by_file.get(os.fspath(key)) if isinstance(key, str | PurePath) else key
            if isinstance(index, int | np.integer) and 0 <= index < count:
                yield int(index)
        yield from sorted({n * (count - 1) // (_READS - 1) for n in range(_READS)})

    @cached_property
    def _samples_by_file(self) -> dict[str, int]:
        dataset = self._check.dataset
        return {file: index for index in range(len(dataset)) for file in files_of(dataset, index)}


def _entries(value: Any) -> dict[Any, Any]:
    return value if type(value) is dict else {}


def _value(holder: Any, name: str) -> Any:
    own = own_dict(holder)
    return (own if own and name in own else attributes(holder)).get(name, ABSENT)


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, CONTAINERS) else value


def _reset(clone: Any, name: str, before: Any) -> None:
    for child in children(clone, "attribute", "slot"):
        if child.name == name and before is ABSENT:
            object.__delattr__(clone, name)
        elif child.name == name:
            child.put(_copied(before))


def _is_unset(value: Any) -> bool:
    return value is None or value is ABSENT or (isinstance(value, (*CONTAINERS, tuple)) and not value)


def _holds_handle(value: Any) -> bool:
    return any(may_hold_files(type(obj)) for obj in reachable(value, forward=False))
