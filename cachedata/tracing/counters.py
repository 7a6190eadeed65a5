"""Finds counters, and tries whether results depend on them.

A warm-up that waits for the 1000th call, or a generator seeded from `self.epoch`, looks deterministic in any
probe. What gives it away is that its results change when the counter does.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..introspect.libraries import is_users
from ..introspect.objects import ABSENT, MOST_ITEMS, Child, children, own_dict, reachable

#: How far a counter is wound forward, and what any test of it is then made to answer.
WINDINGS = ((1_000_003, True), (1, False), (101, None))
_ROUND = math.lcm(*range(1, 17), 2**12, 10**6)


class Counters:
    """The numbers that `roots` can reach, and which of them count."""

    def __init__(self, roots: Iterable[Any], ignoring: Iterable[Any] = (), lengths: bool = False) -> None:
        """With `lengths`, a list that grows counts too."""
        roots, ignoring = list(roots), list(ignoring)
        objects = {id(obj): obj for root in roots for obj in reachable(root, ignoring)}
        self._numbers = [
            child
            for obj in objects.values()
            for child in _replaceable(obj)
            if _reading(child.value) is not None and (lengths or type(child.value) is not list)
        ]
        # One that is kept where it cannot be replaced, as in a tuple, is taken to matter.
        fixed = objects.keys() - {id(child.value) for child in self._numbers}
        self._numbers += [
            Child("item", "", objects[key]) for key in fixed if type(objects[key]) is itertools.count
        ]
        self._readings: list[float | None] = []
        self._counting: dict[int, Child] = {}
        self._epochs = [
            child
            for root in roots
            for child in _replaceable(root)
            if "epoch" in str(child.name).lower() and (child.value is None or type(child.value) is int)
        ]

    def __bool__(self) -> bool:
        return bool(self._counting or self._epochs)

    @property
    def counting(self) -> bool:
        """Whether reading has changed any number."""
        return bool(self._counting)

    def note(self) -> None:
        """Read the numbers between two reads of one sample, when that of an open shard stays the same."""
        self._readings = [_reading(child.getter()()) for child in self._numbers]

    def compare(self) -> None:
        """Take the numbers that have changed since `note` for counters. Call it after the second read."""
        for index, (child, earlier) in enumerate(zip(self._numbers, self._readings, strict=True)):
            if _reading(child.getter()()) not in (earlier, None):
                self._counting[index] = child

    @contextmanager
    def wound_forward(self, by: int, answer: bool | None) -> Iterator[None]:
        """Advance what counts, or is named as an epoch. Raises LookupError if it cannot."""
        with ExitStack() as restoring:
            for child in (*self._counting.values(), *self._epochs):
                value = child.getter()()
                restoring.callback(child.put, value)
                child.put(_wound(value, by, answer))
            yield


def _wound(value: Any, by: int, answer: bool | None) -> Any:
    if type(value) is list:  # A length cannot be rigged, but it can be round.
        length = _ROUND + {True: 0, False: 1, None: by}[answer]
        return type("Long", (list,), {"__len__": lambda _: length})(value)
    start = (_reading(value) or 0) + by
    number = type(start) if answer is None else _RIGGED[type(start), answer]
    return map(number, itertools.count(start)) if type(value) is itertools.count else number(start)


def _reading(value: Any) -> float | None:
    if type(value) is itertools.count:
        start = repr(value)[6:-1].partition(",")[0]
        return int(start) if start.isdecimal() else None
    if type(value) is list:
        return len(value)
    if _is_one_number(value):
        value = value.item()
    return value if type(value) is int or (type(value) is float and not math.isnan(value)) else None


def _is_one_number(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and value.numel() == 1
    return issubclass(type(value), np.number) or (type(value) is np.ndarray and value.size == 1)


def _replaceable(obj: Any) -> list[Child]:
    """Return the references in which `obj` may keep a counter."""
    cls = type(obj)
    if cls is FunctionType:
        return children(obj, "global", "cell", "attribute") if is_users(obj.__module__) else []
    if issubclass(cls, dict | list):
        return children(obj, "item") if len(obj) <= MOST_ITEMS else []
    if issubclass(cls, type):
        return [c for c in children(obj) if type(c.value) in (int, float) and is_users(obj.__module__)]
    found = children(obj, "slot")
    if type(own := own_dict(obj)) is dict and not issubclass(cls, ModuleType):
        found += [_Attribute("attribute", name, value, obj) for name, value in {**vars(cls), **own}.items()]
    return found


class _Attribute(Child):
    """An attribute of an object or else of its class, where a counter often starts."""

    def getter(self) -> Callable[[], Any]:
        return lambda: own_dict(self.holder).get(self.name, vars(type(self.holder)).get(self.name, ABSENT))

    def put(self, value: Any) -> None:
        if value is vars(type(self.holder)).get(self.name, ABSENT):
            own_dict(self.holder).pop(self.name, None)
        else:
            own_dict(self.holder)[self.name] = value


def _rigged(base: type, answer: bool) -> type:
    """Return a number type whose tests all give `answer`: no winding would hit `calls % 1000 == 0`."""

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
