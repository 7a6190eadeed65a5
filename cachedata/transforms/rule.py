"""What a lowering rule is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchvision.transforms import v2

from .batch_rng import BatchRNG
from .lowering import Lowering
from .specs import InputSpec

Action = Callable[[Lowering, BatchRNG], None]


class NoRule(Exception):
    """Raised for a step that must run as written. The message says why, for `explain()`."""


class Rule(NamedTuple):
    #: The exact classes that it covers: a subclass may compute something else. An adapter has their names.
    classes: tuple[type, ...]
    #: Reads a step's settings, and either raises NoRule or returns what to do to a batch of such inputs.
    bind: Callable[[Any, InputSpec], Action]
    #: Whether it costs next to nothing inside a pass that is made anyway.
    free: bool = False
    #: Whether `bind` takes masks, boxes and key points too. If not, the step passes them through.
    targets: bool = False
    #: Whether its result never shares memory with a PIL image that it is given.
    copies_pil: bool = False
    #: Whether it leaves the spec of such an image as it is, so that some samples may skip it.
    keeps_spec: Callable[[Any, InputSpec], bool] = lambda step, spec: True


def never(step: Any, spec: InputSpec) -> bool:
    return False


def nothing(batch: Lowering, rng: BatchRNG) -> None:
    """Pass the batch through."""


def is_v2(step: Any) -> bool:
    return isinstance(step, v2.Transform)


def sometimes(p: float, action: Action) -> Action:
    def maybe(batch: Lowering, rng: BatchRNG) -> None:
        with batch.only(rng.of("applies").chance(float(p))):
            action(batch, rng)

    return maybe
