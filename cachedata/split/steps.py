"""Takes a transform apart into steps, and runs them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ..augment.rules import is_customized
from .marks import Mark, Marked, mark_of


class Step(NamedTuple):
    function: Callable[..., Any]
    mark: Mark | None = None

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
        """Anything but one positional argument, as in `transforms(image, target)`."""
        return len(self.args) != 1 or bool(self.kwargs)


def steps_of(transform: Any, mark: Mark | None = None) -> Iterator[Step]:
    """The steps that a call with one argument would run. A step's own mark beats its container's."""
    mark = mark_of(transform) or mark
    if type(transform) is Marked:
        yield from steps_of(transform.__wrapped__, mark)
    elif (parts := _parts(transform)) is not None:
        for part in parts:
            yield from steps_of(part, mark)
    else:
        yield Step(transform, mark)


def _parts(transform: Any) -> Sequence[Any] | None:
    cls = type(transform)
    if cls.__call__ is v1.Compose.__call__:
        return transform.transforms
    if cls.__call__ is torch.nn.Module.__call__ and not is_customized(transform):
        if cls.forward is v2.Compose.forward:
            return transform.transforms
        if cls.forward is torch.nn.Sequential.forward:
            return list(transform)
    return None


class Chain:
    """Runs steps in order. An exception passes through as it is, and `blame` says whose it was."""

    def __init__(self) -> None:
        self._failure: tuple[BaseException, str] | None = None

    def run(self, steps: Sequence[Step], arguments: Arguments) -> Any:
        for step in steps:
            try:
                arguments = Arguments((self.call(step, arguments),), {})
            except Exception as error:
                self._failure = error, step.name
                raise
        return arguments.args[0]

    def call(self, step: Step, arguments: Arguments) -> Any:
        return step.function(*arguments.args, **arguments.kwargs)

    def blame(self, error: BaseException) -> str | None:
        failure, self._failure = self._failure, None
        return failure[1] if failure and failure[0] is error else None
