"""What a batched rule is, and how one is registered."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torchvision.transforms import v2

from .batch_rng import BatchRNG
from .lowering import Lowering
from .specs import InputSpec

Action = Callable[[Lowering, BatchRNG], None]
#: Reads a step's settings, and either raises NoRule or returns what to do to a batch of such inputs.
Binder = Callable[[Any, InputSpec], Action]


class NoRule(Exception):
    """Raised for a step that must run as written. The message says why, for `explain()`."""


def never(step: Any, spec: InputSpec) -> bool:
    return False


class Rule(NamedTuple):
    bind: Binder
    #: Whether it costs next to nothing inside a pass that is made anyway.
    free: bool
    #: Whether `bind` takes masks, boxes and key points too. If not, the step passes them through.
    targets: bool
    #: Whether its result never shares memory with a PIL image. On tensors, even a resized crop can be a view.
    copies_pil: bool
    #: Whether it leaves the spec of such an image as it is, so that some samples may skip it.
    keeps_spec: Callable[[Any, InputSpec], bool]
    #: Whether it does the same to each frame of a video. No adapter's rule is taken to.
    frames: bool
    #: Whether it goes by the sample's one set of boxes.
    needs_boxes: bool
    #: The attribute in which the step keeps another, which `bind` looks into.
    holds: str | None


_METHODS = FunctionType, staticmethod, classmethod
#: What a subclass may define anew, and still compute what its base does.
_HARMLESS = {"__init__", "__repr__", "__str__", "extra_repr", "__module__", "__doc__", "__annotations__"}
_HARMLESS |= {"__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
_HARMLESS |= {"__abstractmethods__", "_abc_impl"}

RULES: dict[type, Rule] = {}
RULES_BY_NAME: dict[str, Rule] = {}


def register(
    *classes: type | str,
    free: bool = False,
    targets: bool = False,
    copies_pil: bool = False,
    keeps_spec: Callable[[Any, InputSpec], bool] = lambda step, spec: True,
    frames: bool = True,
    needs_boxes: bool = False,
    holds: str | None = None,
) -> Callable[[Binder], Binder]:
    """Make a function the rule of these classes, and of those whose `plain_base` is one of them.

    An adapter gives their full names, since not every release of its library has every class.
    """

    def add(bind: Binder) -> Binder:
        rule = Rule(bind, free, targets, copies_pil, keeps_spec, frames, needs_boxes, holds)
        RULES.update({cls: rule for cls in classes if isinstance(cls, type)})
        RULES_BY_NAME.update({name: rule for name in classes if isinstance(name, str)})
        return bind

    return add


def plain_base(cls: type, has_rule: Callable[[type], Any]) -> type | None:
    """Return the class that has a rule, if `cls` is that or differs only in how it is made and shown."""
    base = next(filter(has_rule, cls.__mro__), None)
    if base is None or base is cls:
        return base
    for added in set(cls.__mro__) - set(base.__mro__):
        for name, value in vars(added).items():
            if name in _HARMLESS or (hasattr(base, name) and getattr(cls, name) is getattr(base, name)):
                continue
            # A property or a special method may stand in for a setting.
            is_property = hasattr(value, "__get__") and not isinstance(value, _METHODS)
            if hasattr(base, name) or name.startswith("__") or is_property:
                return None
    return base


def registered(cls: type | None) -> Rule | None:
    return (
        None if cls is None else RULES.get(cls) or RULES_BY_NAME.get(f"{cls.__module__}.{cls.__qualname__}")
    )


def ruled_class(step: Any) -> Any:
    """Return the class whose rule is the step's, or None."""
    return plain_base(type(step), registered)


def nothing(batch: Lowering, rng: BatchRNG) -> None:
    """Pass the batch through."""


def is_v2(step: Any) -> bool:
    return isinstance(step, v2.Transform)


def sometimes(p: float, action: Action) -> Action:
    def maybe(batch: Lowering, rng: BatchRNG) -> None:
        with batch.only(rng.of("applies").chance(float(p))):
            action(batch, rng)

    return maybe
