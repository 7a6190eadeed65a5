"""What a lowering rule is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchvision.transforms import v2

from .draws import Draws
from .kinds import Kind
from .lowering import Lowering

Action = Callable[[Lowering, Draws], None]


class NoRule(Exception):
    """The step must run as written. The message says why, for `explain()`."""


class Rule(NamedTuple):
    #: The exact classes that it covers. A subclass may compute something else.
    classes: tuple[type, ...]
    #: Reads a step's settings, and either raises NoRule or returns what to do to a batch of that kind.
    bind: Callable[[Any, Kind], Action]
    #: Whether it costs next to nothing inside a pass that is made anyway.
    free: bool = True


def is_v2(step: Any) -> bool:
    return isinstance(step, v2.Transform)
