"""Finds the rule of an albumentations transform, and holds what the rules share."""

from collections.abc import Callable, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import transforms as v1

from ...arrays import ArrayLowering
from ...batch_rng import BatchRNG
from ...rule import NoRule, nothing, plain_base, sometimes
from ..containers import CONTAINERS
from ..settings import number_range
from .tested import require_tested_class

#: The keys of boxes and key points, and those of what no rule takes.
ANNOTATIONS = "bboxes", "keypoints"
OTHER_TARGETS = "images", "masks", "volume", "volumes", "mask3d", "masks3d"
_METHODS = {"image": "apply", "mask": "apply_to_mask"}
_CONTAINERS = "Compose", "Sequential", "OneOf"


class Target(NamedTuple):
    """An image or a mask, as a step would be given it."""

    is_mask: bool
    dtype: torch.dtype
    channels: int


#: Given an ArrayLowering.
Action = Callable[[Any, BatchRNG], None]
Binder = Callable[[Any, Target], Action]
#: By the name of a class: its rule, and whether it changes its input's type, which all samples must do alike.
_RULES: dict[str, tuple[Binder, bool]] = {}


def register(*names: str, converts: bool = False) -> Callable[[Binder], Binder]:
    def add(bind: Binder) -> Binder:
        _RULES.update(dict.fromkeys(names, (bind, converts)))
        return bind

    return add


def _has_rule(cls: type) -> bool:
    return cls.__module__.startswith("albumentations.") and cls.__name__ in (*_RULES, *_CONTAINERS)


def tested_name(step: Any) -> str:
    """Return the name of the class whose code the step runs. Raise NoRule unless that is known code."""
    base = plain_base(type(step), _has_rule)
    if base is None and type(step).__module__.startswith("albumentations."):
        raise NoRule("it has no batched rule")
    if base is None or any(map(callable, vars(step).values())):
        raise NoRule("it has code of its own")
    require_tested_class(base, vars(step).get("transforms", ()) if base.__name__ == "ColorJitter" else ())
    if (
        step.replay_mode
        or getattr(step, "deterministic", False)
        or getattr(step, "save_applied_params", False)
    ):
        raise NoRule("it records or replays its parameters")
    return base.__name__


def bind(
    step: Any, key: str, role: str, target: Target, forced: bool = False, nested: bool = False
) -> Action:
    """Return what a step does to the image or mask under a key. `forced` is the library's `force_apply`."""
    name, (p, _) = tested_name(step), number_range([step.p] * 2)
    p = 1 if forced and (p > 0 or name in _CONTAINERS) else p
    if name in _CONTAINERS:
        action = _container(name, step, key, role, target)
    else:
        rule, converts = _RULES[name]
        if converts and (nested or p < 1):
            raise NoRule("it converts or normalizes, which all samples of a batch must do alike")
        method = getattr(step, _METHODS[role]) if role in step.targets else None
        if step._key2func.get(key) != method:
            raise NoRule(f"it does not take `{key}` as the others do")
        action = rule(step, target) if method else nothing
    return action if p >= 1 else sometimes(p, action)


def _container(name: str, step: Any, key: str, role: str, target: Target) -> Action:
    actions, picks_one = [], name == "OneOf"
    for child in step.transforms:
        try:
            actions.append(bind(child, key, role, target, forced=picks_one, nested=True))
        except NoRule as reason:
            raise NoRule(f"it holds {type(child).__name__}: {reason}") from None
    if picks_one:
        return CONTAINERS[v1.RandomChoice](SimpleNamespace(p=step.transforms_ps), actions)

    def in_turn(batch: ArrayLowering, rng: BatchRNG) -> None:
        for number, action in enumerate(actions):
            action(batch, rng.of(number))
            batch.note(lambda row, data: step.check_data_post_transform(data))

    return in_turn


def note(batch: ArrayLowering, step: Any, params: Callable[[int], dict[str, Any]]) -> None:
    """Leave the step's parameters for a row, under the library's names, for its boxes and key points."""
    size = batch.size

    def change(row: int, data: dict[str, Any]) -> dict[str, Any]:
        own = {key: data[key] for key in data if step._additional_targets.get(key, key) in ANNOTATIONS}
        return data | step.apply_with_params({"shape": (*size[:, row].tolist(),), **params(row)}, **own)

    batch.note(change)


def uniform(setting: Any, least: float = -np.inf) -> Callable[[BatchRNG], np.ndarray]:
    """Return what draws from a range, in float64 as Python does."""
    low, high = number_range(setting, least)
    return lambda rng: low + (high - low) * rng.uniform(1)[0]


def whole(setting: Any, least: float = -np.inf) -> Callable[[BatchRNG], np.ndarray]:
    """Return what draws from a range of whole numbers, both ends included."""
    low, high = map(int, number_range(setting, least))
    return lambda rng: low + rng.below(high - low + 1)


def sides(*values: Any, least: int = 1) -> np.ndarray:
    """Return numbers of pixels as a column."""
    if not all(isinstance(value, int | np.integer) and value >= least for value in values):
        raise NoRule(f"its sizes are not whole numbers from {least} on")
    return np.array(values, np.int64)[:, None]


def require_bytes(target: Target, channels: Sequence[int] = (1, 2, 3, 4)) -> None:
    if target.dtype != torch.uint8:
        raise NoRule("its image is not uint8")
    if target.channels not in channels:
        raise NoRule(f"it has no rule for images of {target.channels} channels")


def fill_of(step: Any, target: Target) -> tuple[float, ...]:
    """Return a fill for each channel. OpenCV would give a single int to the first alone."""
    fill = step.fill_mask if target.is_mask else step.fill
    values = (fill,) * target.channels if isinstance(fill, float) or fill == 0 else fill
    if not isinstance(values, tuple | list) or len(values) != target.channels:
        raise NoRule("its fill is not one float, or a number for each channel")
    limits = None if target.dtype.is_floating_point else torch.iinfo(target.dtype)
    for value in values:
        if not isinstance(value, Real) or (
            limits and (value % 1 or not limits.min <= float(value) <= limits.max)
        ):
            raise NoRule(f"its fill is no value of {target.dtype}")
    return tuple(map(float, values))
