"""The marks by which a user declares a step deterministic or stochastic."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, TypeVar, cast

Mark = Literal["deterministic", "stochastic"]
AnyStep = TypeVar("AnyStep", bound=Callable[..., Any])

_CLASS_MARK = "_cachedata_mark"


def deterministic(step: AnyStep) -> AnyStep:
    """Declare that `step` may be cached, whatever it seems to draw.

    Wraps a function or an object, or decorates a function or a class. If the step is random after all,
    its result is frozen: that is on the caller. A step that follows a live one stays live.
    """
    return _mark(step, "deterministic")


def stochastic(step: AnyStep) -> AnyStep:
    """Declare that `step`, and so everything after it, must run anew in each epoch.

    Wraps a function or an object, or decorates a function or a class.
    """
    return _mark(step, "stochastic")


class Marked:
    """A step with a mark. It behaves as the step that it wraps, which is left unchanged."""

    def __init__(self, step: Callable[..., Any], mark: Mark | None) -> None:
        self.__wrapped__ = step
        self._mark = mark
        if hasattr(step, "__qualname__"):
            functools.update_wrapper(self, step, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        # As a decorator this has taken over the function's name, and pickle would not find the function.
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Marked, (self.__wrapped__, self._mark)

    def __repr__(self) -> str:
        return f"{self._mark}({self.__wrapped__!r})"


def mark_of(step: Any) -> Mark | None:
    cls = type(step)
    if issubclass(cls, Marked):
        return step._mark
    if cls is MethodType:
        return mark_of(step.__func__)
    # A subclass may add randomness, so only the cautious mark is inherited.
    inherited = "stochastic" if getattr(cls, _CLASS_MARK, None) == "stochastic" else None
    methods = (vars(cls).get(name) for name in ("__call__", "forward"))
    on_method = next((method._mark for method in methods if type(method) is Marked), None)
    return vars(cls).get(_CLASS_MARK, inherited) or on_method


def _mark(step: AnyStep, mark: Mark) -> AnyStep:
    if not callable(step):
        raise TypeError(f"{mark}() takes one step (a function, a callable object or a class), not {step!r}.")
    if isinstance(step, type) and any("__call__" in vars(base) for base in step.__mro__):
        setattr(step, _CLASS_MARK, mark)
        return cast(AnyStep, step)
    return cast(AnyStep, Marked(step, mark))
