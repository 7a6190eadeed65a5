"""Finds counters, and winds them forward.

A warm-up that waits for the 1000th call, or a generator seeded from `self.epoch`, looks deterministic in any
probe. What gives it away is that its results change when the counter does.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def whole_numbers(things: Iterable[Any]) -> dict[tuple[int, str], Any]:
    """The attributes that might be counters, with their values now."""
    return {
        (place, name): value
        for place, thing in enumerate(things)
        for name, value in _attributes(thing).items()
        if type(value) is int or (value is None and "epoch" in name.lower())
    }


@contextmanager
def wound_forward(things: list[Any], earlier: dict[tuple[int, str], Any], by: int) -> Iterator[bool]:
    """Advances what has grown since `earlier`, or is named as an epoch. Yields whether there was any."""
    counters = {
        key: value
        for key, value in whole_numbers(things).items()
        if "epoch" in key[1].lower() or (type(earlier.get(key)) is int and value > earlier[key])
    }
    inherited = [(place, name) for place, name in counters if name not in vars(things[place])]
    try:
        for (place, name), value in counters.items():
            vars(things[place])[name] = (value or 0) + by
        yield bool(counters)
    finally:
        for (place, name), value in counters.items():
            vars(things[place])[name] = value
        for place, name in inherited:
            del vars(things[place])[name]


def _attributes(thing: Any) -> dict[str, Any]:
    """With its class's, since a counter often starts as a class attribute."""
    own = getattr(thing, "__dict__", None)
    return {**vars(type(thing)), **own} if type(own) is dict else {}
