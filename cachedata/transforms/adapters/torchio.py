"""Takes a TorchIO `Compose` apart, before its first random transform.

Every transform draws a number to compare with its `p`, even if that is 1. The steps before the first random
one only count those draws, and the next step makes up for them, so the generator ends where it would have.
Up to there, a `Subject` passes from step to step as plain values, which every cache holds.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...introspect.marks import Marked, mark_of
from ..plain_values import VALUES, Rewrite, flattened, rewritten, unflattened
from ..rule import NoRule
from . import Adapter, PipelineStep, require_tested

tio: Any = sys.modules["torchio"]
_CLASS, _FUNCTION = "torchio.class", "torchio.function"
#: The checksum of the code that this file follows, in release 1.2.1.
_TESTED = (0xBA87E2D5,)


def _steps(transform: Any) -> list[PipelineStep] | None:
    if not isinstance(transform, tio.Transform):
        return None
    try:
        require_tested((tio.Transform.__call__, tio.Compose.apply_transform), _TESTED)
    except NoRule:
        return None
    members = list(_members(transform, ()))
    first = next((n for n, (step, _) in enumerate(members) if _is_random(step)), len(members))
    constant, inside = [step for step, _ in members[:first]], members[0][0] is not transform
    steps: list[PipelineStep] = [_Part(*each, inside, constant, n) for n, each in enumerate(members)]
    return steps if first < len(members) else [*steps, _Restore(constant)]


def _members(transform: Any, starting: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield each step, with the Composes that start with it."""
    cls = type(transform)
    is_compose = cls.__call__ is tio.Transform.__call__ and cls.apply_transform is tio.Compose.apply_transform
    if (
        not is_compose
        or _is_random(transform)
        or transform.keep
        or transform.parse_input
        or not len(transform)
    ):
        yield transform, starting
        return
    for position, step in enumerate(transform.transforms):
        yield from _members(step, () if position else (*starting, transform))


def _is_random(step: Any) -> bool:
    if mark_of(step) == "stochastic":
        return True
    if type(step) is Marked:
        return _is_random(step.__wrapped__)
    is_optional = isinstance(step, tio.Transform) and step.probability < 1
    return is_optional or isinstance(step, tio.transforms.augmentation.RandomTransform)


class _Part(PipelineStep):
    """One step, which may be `inside` a Compose. `constant` are those before the first random one."""

    def __init__(
        self, transform: Any, starting: tuple[Any, ...], inside: bool, constant: list[Any], position: int
    ) -> None:
        super().__init__(transform, mark_of(transform))
        self.starting, self.inside, self.constant = starting, inside, constant
        self.unpacks, self.packs = 0 < position <= len(constant), position < len(constant)

    def __call__(self, data: Any) -> Any:
        data, owed = (_unpacked(data[0], self.constant), data[1]) if self.unpacks else (data, 0)
        draws = _OwedDraws(owed + len(self.starting))
        if any(compose.copy for compose in self.starting):
            data = copy.deepcopy(data)
        with np.errstate(all="raise", under="ignore") if self.inside else nullcontext():
            if not self.packs:
                draws.make()
                return self.transform(data)
            with draws:
                data = self.transform(data)
        return _packed(data, self.constant), draws.count

    def _cachedata_identity(self) -> Any:
        settings = [(each.probability, each.copy, each.keep) for each in self.starting]
        return self.transform, settings, self.inside, self.packs


class _Restore(PipelineStep):
    """The end of a Compose with no random step."""

    def __init__(self, constant: list[Any]) -> None:
        super().__init__(constant[-1], name="(the draws for p)")
        self.constant = constant

    def __call__(self, data: Any) -> Any:
        _OwedDraws(data[1]).make()
        return _unpacked(data[0], self.constant)

    def _cachedata_identity(self) -> Any:
        return self.__name__


class _OwedDraws(TorchDispatchMode):
    """Inside `with`, the draws for a `p` of 1 are counted. They are made before any other draw."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def make(self) -> None:
        for _ in range(self.count):
            torch.rand(1)
        self.count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            if _decides_nothing(sys._getframe(1)):
                self.count += 1
                return torch.zeros(1)
            self.make()
        return function(*args, **(kwargs or {}))


def _decides_nothing(frame: FrameType) -> bool:
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    return frame.f_code is tio.Transform.__call__.__code__ and frame.f_locals["self"].probability >= 1


def _packed(data: Any, steps: list[Any]) -> Any:
    """Return plain values. A function, as in a subject's history, is named by the step that holds it."""
    names = {id(function): name for name, function in _functions(steps).items()}

    def convert(value: Any, rewrite: Rewrite) -> Any:
        if (cls := type(value)) in (tio.Subject, tio.ScalarImage, tio.LabelMap):
            return {
                _CLASS: cls.__name__,
                "items": rewrite(dict(value.items())),
                "attributes": rewrite(vars(value)),
            }
        if cls is torch.Tensor and value.ndim == 4 and value.layout == torch.strided:
            return flattened(value)
        return (_FUNCTION, names[id(value)]) if id(value) in names else None

    return rewritten(data, convert)


def _unpacked(data: Any, steps: list[Any]) -> Any:
    classes = {cls.__name__: cls for cls in (tio.Subject, tio.ScalarImage, tio.LabelMap)}

    def convert(value: Any, rewrite: Rewrite) -> Any:
        if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _FUNCTION:
            return _functions(steps)[value[1]]
        if type(value) is not dict:
            return None
        if _CLASS in value:
            made = dict.__new__(classes[value[_CLASS]])
            dict.update(made, rewrite(value["items"]))
            vars(made).update(rewrite(value["attributes"]))
            return made
        return unflattened(value) if VALUES in value else None

    return rewritten(data, convert)


def _functions(steps: list[Any]) -> dict[str, Any]:
    found = {"read_image": tio.data.io.read_image}
    for position, step in enumerate(steps):
        held = getattr(step, "__dict__", {}).items()
        found |= {f"{position}.{name}": value for name, value in held if type(value) is FunctionType}
    return found


def _collate(value: Any) -> Callable[[Any], Any] | None:
    return tio.SubjectsLoader(value).collate_fn if isinstance(value, tio.SubjectsDataset) else None


ADAPTER = Adapter(transform_modules=("torchio.transforms.",), pipeline_steps=_steps, collate=_collate)
