"""Attributes that a read fills in, as in `if self.labels is None: self.labels = load()`.

The cache is built from a copy, so the user's dataset gets its value later, from a read or from the user.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ..builder.fingerprint.comparing import CONTAINERS, differs
from ..builder.fingerprint.source_search import may_hold_files
from ..introspect.objects import ABSENT, attributes, children, own_dict, reachable
from ..introspect.randomness import forgetting_new_generators
from ..runtime.log import ignoring_errors
from ..tracing.copies import Copy
from .memos import our_own_reads
from .spot_check import SpotCheck

#: At most so many samples are read to have an attribute filled in.
_READS = 16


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


def filled_in(check: SpotCheck, written: list[Written], wanted: list[Written]) -> list[Any]:
    """Return what reading a fresh copy puts in each of `wanted`, or ABSENT."""
    with ignoring_errors("reading what a dataset loads on first use"):
        return _filled_in(check, written, wanted)
    # It may be a handle that cannot be open twice, as lmdb's.
    return [each.value if _holds_handle(each.value) else ABSENT for each in wanted]


def _filled_in(check: SpotCheck, written: list[Written], wanted: list[Written]) -> list[Any]:
    with our_own_reads(), forgetting_new_generators([check.dataset]), closing(check.reader()) as reader:
        clones = {id(holder): clone for holder, clone in reader.copies}
        for holder, name, before, _ in written:
            if id(holder) in clones:
                _reset(clones[id(holder)], name, before)
        copies = [each._replace(holder=clones.get(id(each.holder))) for each in wanted]
        last = len(check.dataset) - 1
        for index in filter(check.has_record, sorted({n * last // (_READS - 1) for n in range(_READS)})):
            reader.record(index, 0)
            if all(each.is_filled() for each in copies):
                break
        return [each.value for each in copies]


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
