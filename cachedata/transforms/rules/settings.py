"""Reads the settings that several transforms share, and checks their input."""

from collections.abc import Callable
from math import inf
from numbers import Real
from typing import Any

import torch
from PIL import Image

from ...kernels.inplace_ops import Backend
from ..rule import NoRule, is_v2
from ..specs import CLASSES, InputSpec

_PIL_CONSTANTS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


def require_image(spec: InputSpec) -> None:
    if spec.type == "array":
        raise NoRule("its input is a numpy array")


def backend(step: Any, spec: InputSpec) -> Backend:
    """Return whose arithmetic a step follows as an in-place op. Raise NoRule if its input rules that out."""
    require_image(spec)
    if spec.dtype not in (torch.uint8, torch.float32) and not spec.is_target:
        raise NoRule("its input is neither uint8 nor float32")
    return Backend.PIL if spec.type == "pil" else Backend.V2 if is_v2(step) else Backend.V1


def interpolation(step: Any) -> str:
    if isinstance(step.interpolation, str) and not is_v2(step):
        raise NoRule("v1 does not take a name as its interpolation")
    name = getattr(step.interpolation, "value", step.interpolation)
    return _PIL_CONSTANTS.get(name, name)


def fill_setting(step: Any, spec: InputSpec) -> Any:
    if not is_v2(step):
        return step.fill
    fills = step._fill
    if spec.type == "pil" and any(isinstance(key, type) and issubclass(key, Image.Image) for key in fills):
        raise NoRule("its fill depends on the class of the PIL image")
    return fills.get(CLASSES.get(spec.type, "others"), fills.get("others"))


def fill_values(step: Any, spec: InputSpec, whole: Callable[[float], int] = int) -> tuple[float, ...] | None:
    """Return a fill for each channel. `whole` says how an image of integers takes a fraction."""
    fill = fill_setting(step, spec)
    if fill is None or spec.type in ("boxes", "keypoints"):
        return None
    values = per_channel(fill, spec, "fill", lambda value: isinstance(value, int | float))
    if not spec.dtype.is_floating_point:
        limits = torch.iinfo(spec.dtype) if spec.dtype != torch.bool else None
        low, high = (limits.min, limits.max) if limits else (0, 1)
        if not all(low <= value <= high for value in values):
            raise NoRule(f"its fill is outside {low} to {high}")
        return tuple(map(whole, values))
    return values


def per_channel(
    setting: Any, spec: InputSpec, name: str, is_number: Callable[[Any], bool]
) -> tuple[Any, ...]:
    values = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    if len(values) not in (1, spec.channels) or not all(map(is_number, values)):
        raise NoRule(f"its {name} is not one number, or one for each channel")
    return values * (spec.channels // len(values))


#: The abstract class is slow to ask.
_REAL = float, int, Real


def number_range(values: Any, least: float = -inf, most: float = inf) -> tuple[float, float]:
    is_pair = isinstance(values, list | tuple) and len(values) == 2
    if not (
        is_pair and all(isinstance(v, _REAL) for v in values) and least <= values[0] <= values[1] <= most
    ):
        raise NoRule(f"{values!r} is not a range that it can draw from")
    return float(values[0]), float(values[1])
