"""Takes a transform apart into steps, and runs them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..introspect.marks import Mark, Marked, mark_of
from .registry import is_customized, keyword_steps, pipeline_steps


class Step(NamedTuple):
    function: Callable[..., Any]
    mark: Mark | None = None
    #: How the next step is given this one's result: as `result`, `*result` or `**result`.
    passes: Literal["", "*", "**"] = ""

    def hands_on(self, result: Any) -> "Arguments":
        if self.passes == "**":
            return Arguments((), dict(result))
        return Arguments(tuple(result) if self.passes else (result,), {})

    @property
    def name(self) -> str:
        function: Any = self.function
        while isinstance(function, functools.partial | Marked):
            function = function.__wrapped__ if isinstance(function, Marked) else function.func
        return getattr(function, "__name__", type(function).__name__)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def joint(self) -> bool:
        """Whether these are anything but one positional argument, as in `transforms(image, target)`."""
        return len(self.args) != 1 or bool(self.kwargs)


def steps_of(transform: Any, joint: bool = False) -> tuple[Step, ...]:
    """Return the steps that a call would run. A step's own mark beats its container's."""
    steps = list(_flattened(transform, None, joint))
    return (*steps[:-1], *(last._replace(passes="") for last in steps[-1:]))


def is_container(transform: Any) -> bool:
    return _parts(transform, joint=False) is not None


def _flattened(transform: Any, mark: Mark | None, joint: bool) -> Iterator[Step]:
    mark = mark_of(transform) or mark
    if type(transform) is Marked:
        yield from _flattened(transform.__wrapped__, mark, joint)
    elif (parts := _parts(transform, joint)) is not None:
        for part in parts:
            yield from _flattened(part, mark, joint)
    elif (keyworded := keyword_steps(transform)) is not None:
        yield from (Step(function, mark, "**") for function in keyworded)
    elif not joint and (own := pipeline_steps(transform)) is not None:
        yield from (Step(function, function.mark or mark) for function in own)
    else:
        yield Step(transform, mark, "*" if joint else "")


def _parts(transform: Any, joint: bool) -> Sequence[Any] | None:
    cls = type(transform)
    if cls.__call__ is v1.Compose.__call__ and not joint:
        return transform.transforms
    if cls.__call__ is torch.nn.Module.__call__ and not is_customized(transform):
        if cls.forward is v2.Compose.forward:
            return transform.transforms
        if cls.forward is torch.nn.Sequential.forward and not joint:
            return list(transform)
    return None


class Chain:
    """A runner of steps, in order. An exception passes through as it is, and `blame` says whose it was."""

    def __init__(self) -> None:
        self._failure: tuple[BaseException, str] | None = None

    def run(self, steps: Sequence[Step], arguments: Arguments) -> Any:
        if not steps:
            return arguments.args[0]
        for step in steps:
            try:
                result = self.call(step, arguments)
                arguments = step.hands_on(result)
            except Exception as error:
                self._failure = error, step.name
                raise
        return result

    def call(self, step: Step, arguments: Arguments) -> Any:
        return step.function(*arguments.args, **arguments.kwargs)

    def blame(self, error: BaseException) -> str | None:
        failure, self._failure = self._failure, None
        return failure[1] if failure and failure[0] is error else None
