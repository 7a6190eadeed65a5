"""Finds counters, and tries whether results depend on them.

A warm-up that waits for the 1000th call, or a generator seeded from `self.epoch`, looks deterministic in any
probe. What gives it away is that its results change when the counter does.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from ..introspect.randomness import is_users, own_dict, reachable
from .finding import MOST_TRANSFORMS, outer_names

#: How far a counter is wound forward, and what any test of it is then made to answer.
WINDINGS = ((1_000_003, True), (1, False), (101, None))
_ROUND = math.lcm(*range(1, 17), 2**12, 10**6)
_ABSENT = object()


class _Place(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]


class Counters:
    """The numbers that `roots` can reach, and which of them count."""

    def __init__(self, roots: Iterable[Any], ignoring: Iterable[Any] = (), lengths: bool = False) -> None:
        """With `lengths`, a list that grows counts too."""
        roots, ignoring = list(roots), list(ignoring)
        things = {id(thing): thing for root in roots for thing in reachable(root, ignoring)}
        self._numbers = [
            p for thing in things.values() for p in _places(thing) if _reading(p.get()) is not None
        ]
        # One that is kept where it cannot be replaced, as in a tuple, is taken to matter.
        placed = {id(place.get()) for place in self._numbers}
        fixed = (
            thing for thing in things.values() if type(thing) is itertools.count and id(thing) not in placed
        )
        self._numbers += [_Place("", partial(next, itertools.repeat(thing)), _cannot_wind) for thing in fixed]
        self._numbers = [p for p in self._numbers if lengths or type(p.get()) is not list]
        self._readings: list[float | None] = []
        self._counting: dict[int, _Place] = {}
        self._epochs = [
            place
            for root in roots
            for place in _places(root)
            if "epoch" in place.name.lower() and (place.get() is None or type(place.get()) is int)
        ]

    def __bool__(self) -> bool:
        return bool(self._counting or self._epochs)

    def note(self) -> None:
        """Call between two reads of one sample. The number of an open shard, say, then stays as it is."""
        self._readings = [_reading(place.get()) for place in self._numbers]

    def compare(self) -> None:
        """Call after the second."""
        for number, (place, earlier) in enumerate(zip(self._numbers, self._readings, strict=True)):
            if _reading(place.get()) not in (earlier, None):
                self._counting[number] = place

    @contextmanager
    def wound_forward(self, by: int, answer: bool | None) -> Iterator[None]:
        """Advances what counts, or is named as an epoch. Raises LookupError if it cannot."""
        with ExitStack() as restoring:
            for place in (*self._counting.values(), *self._epochs):
                value = place.get()
                restoring.callback(place.put, value)
                place.put(_wound(value, by, answer))
            yield


def _wound(value: Any, by: int, answer: bool | None) -> Any:
    if type(value) is list:  # A length cannot be rigged, but it can be round.
        length = _ROUND + {True: 0, False: 1, None: by}[answer]
        return type("Long", (list,), {"__len__": lambda _: length})(value)
    start = (_reading(value) or 0) + by
    number = type(start) if answer is None else _RIGGED[type(start), answer]
    return map(number, itertools.count(start)) if type(value) is itertools.count else number(start)


def _cannot_wind(value: Any) -> None:
    raise LookupError


def _reading(value: Any) -> float | None:
    if type(value) is itertools.count:
        start = repr(value)[6:-1].partition(",")[0]
        return int(start) if start.isdecimal() else None
    if type(value) is list:
        return len(value)
    if (
        issubclass(type(value), np.number)
        or (type(value) is np.ndarray and value.size == 1)
        or _is_one_number(value)
    ):
        value = value.item()
    return value if type(value) is int or (type(value) is float and not math.isnan(value)) else None


def _is_one_number(value: Any) -> bool:
    return (
        type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and value.numel() == 1
    )


def _places(thing: Any) -> Iterator[_Place]:
    cls = type(thing)
    if cls is FunctionType:
        if is_users(thing.__module__):
            cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
            for name in outer_names(thing):
                yield (
                    _attribute(cells[name], "cell_contents")
                    if name in cells
                    else _item(thing.__globals__, name)
                )
    elif issubclass(cls, dict | list):
        if len(thing) <= MOST_TRANSFORMS:
            yield from (
                _item(thing, key) for key in (list(thing) if isinstance(thing, dict) else range(len(thing)))
            )
    elif issubclass(cls, type):
        if is_users(thing.__module__):
            yield from (
                _attribute(thing, name) for name, value in vars(thing).items() if type(value) in (int, float)
            )
    elif type(own := own_dict(thing)) is dict and not issubclass(cls, ModuleType):
        # With its class's, since a counter often starts as a class attribute.
        for name in {**vars(cls), **own}:
            yield _Place(str(name), partial(_own_or_inherited, thing, name), partial(_set_own, thing, name))


def _item(container: Any, key: Any) -> _Place:
    def get() -> Any:
        is_there = key in container if isinstance(container, dict) else key < len(container)
        return container[key] if is_there else _ABSENT

    return _Place(str(key), get, partial(container.__setitem__, key))


def _attribute(holder: Any, name: str) -> _Place:
    return _Place(name, partial(getattr, holder, name, _ABSENT), partial(setattr, holder, name))


def _own_or_inherited(thing: Any, name: str) -> Any:
    return own_dict(thing).get(name, vars(type(thing)).get(name, _ABSENT))


def _set_own(thing: Any, name: str, value: Any) -> None:
    if value is vars(type(thing)).get(name, _ABSENT):
        own_dict(thing).pop(name, None)
    else:
        own_dict(thing)[name] = value


def _rigged(base: type, answer: bool) -> type:
    """A number whose tests all give `answer`: no winding would hit upon `calls % 1000 == 0`."""

    def arithmetic(name: str) -> Any:
        def method(self: Any, other: Any) -> Any:
            result = getattr(base, name)(self, other)
            return type(self)(result) if type(result) is base else result

        return method

    names = "add", "sub", "mod", "floordiv", "and" if base is int else "mul"
    methods = {f"__{name}__": arithmetic(f"__{name}__") for name in names}
    tests = {f"__{name}__": lambda *_: answer for name in ("eq", "ne", "lt", "le", "gt", "ge", "bool")}
    return type("Rigged", (base,), {**methods, **tests, "__hash__": base.__hash__})


_RIGGED = {(base, answer): _rigged(base, answer) for base in (int, float) for answer in (False, True)}
