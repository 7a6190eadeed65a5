"""Rules for the steps that only move pixels: crops, pads and flips."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.primitives import Border
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..points import Points
from ..rule import Action, NoRule, is_v2, register, sometimes
from ..specs import InputSpec
from .settings import fill_setting, fill_values, require_image

_BORDERS = {
    "constant": Border.CONSTANT,
    "edge": Border.EDGE,
    "reflect": Border.REFLECT,
    "symmetric": Border.SYMMETRIC,
}


def size_column(size: Any) -> np.ndarray:
    """Return a (height, width) setting as int64 [2, 1]."""
    if len(size) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
        raise NoRule("its size is not two positive whole numbers")
    return np.array(size, np.int64)[:, None]


@register(v1.RandomVerticalFlip, v2.RandomVerticalFlip, free=True, targets=True)
@register(v1.RandomHorizontalFlip, v2.RandomHorizontalFlip, free=True, targets=True)
def _flip(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    axis = 0 if isinstance(step, v1.RandomVerticalFlip | v2.RandomVerticalFlip) else 1
    return lambda batch, rng: batch.flip(axis, rng.chance(float(step.p)))


@register(v1.CenterCrop, free=True, targets=True, copies_pil=True)
@register(v2.CenterCrop, free=True, targets=True)
def _center_crop(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    size = size_column(step.size)

    def crop(batch: Lowering, rng: BatchRNG) -> None:
        missing = np.maximum(size - batch.size, 0)
        if missing.any() and not isinstance(batch, Points):
            batch.pad(missing // 2, (missing + 1) // 2, Border.CONSTANT, (0,) * spec.channels)
        batch.crop(np.rint((batch.size - size) / 2).astype(np.int64), size)

    return crop


@register(v1.Pad, v2.Pad, free=True, targets=True)
def _pad(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    pad, margins = _padder(step, spec), _margins(step.padding)
    return lambda batch, rng: pad(batch, *margins)


@register(v1.RandomCrop, free=True, targets=True, copies_pil=True)
@register(v2.RandomCrop, free=True, targets=True)
def _random_crop(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    size, padding = size_column(step.size), step.padding
    pads = padding is not None or step.pad_if_needed
    if padding is not None and is_v2(step):
        padding = [padding[side] for side in (0, 2, 1, 3)]  # It keeps left, right, top, bottom.
    pad, margins = _padder(step, spec) if pads else None, _margins(0 if padding is None else padding)
    # v1 pads a second time, and a reflection of a reflection is not one long reflection.
    twice = padding is not None and not is_v2(step) and step.padding_mode in ("reflect", "symmetric")
    too_large = f"the crop ({size[0, 0]}x{size[1, 0]}) is larger than the image ({{size}})"

    def crop(batch: Lowering, rng: BatchRNG) -> None:
        before, after = margins
        if pad and step.pad_if_needed:
            missing = np.maximum(size - batch.size - before - after, 0)
            if twice:
                pad(batch, before, after)
                before = after = np.zeros_like(before)
            before, after = before + missing, after + missing
        if pad and (before.any() or after.any()):
            with batch.only((before + after).any(axis=0)) if spec.is_target else nullcontext():
                pad(batch, before, after)
        choices = batch.size - (size - 1)
        batch.require(choices > 0, too_large)
        # A pad or crop that is not needed would still clamp boxes.
        with batch.only((choices > 1).any(axis=0)) if spec.is_target else nullcontext():
            batch.crop((rng.uniform(2) * choices).astype(np.int64), size)

    return crop


def _margins(padding: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return torchvision's one, two or four numbers as (top, left) and (bottom, right)."""
    sides = list(padding) if isinstance(padding, list | tuple) else [padding]
    if len(sides) not in (1, 2, 4) or not all(type(side) is int and side >= 0 for side in sides):
        raise NoRule("its padding is negative, or not whole numbers")
    left, top, right, bottom = sides * (4 // len(sides))
    return np.array([[top], [left]]), np.array([[bottom], [right]])


def _padder(step: Any, spec: InputSpec) -> Callable[[Lowering, np.ndarray, np.ndarray], None]:
    if step.padding_mode not in _BORDERS:
        raise NoRule("its padding mode is unknown")
    border = _BORDERS[step.padding_mode]
    if spec.type in ("boxes", "keypoints") and border != Border.CONSTANT:
        raise NoRule("torchvision pads boxes and key points with a constant only")
    fill = _fill(step, spec, border)

    def pad(batch: Lowering, before: np.ndarray, after: np.ndarray) -> None:
        if spec.type != "pil" and border in (Border.REFLECT, Border.SYMMETRIC):
            room = batch.size - 1 if border == Border.REFLECT else batch.size
            batch.require(np.maximum(before, after) <= room, "the padding is too wide to mirror ({size})")
        batch.pad(before, after, border, fill)

    return pad


def _fill(step: Any, spec: InputSpec, border: Border) -> tuple[float, ...]:
    several = isinstance(fill_setting(step, spec), list | tuple)
    if several and spec.type != "pil" and (spec.is_target or not is_v2(step) or border != Border.CONSTANT):
        raise NoRule("torchvision takes only one number as this fill")
    return fill_values(step, spec) or (0,) * spec.channels


@register(v2.RandomZoomOut, targets=True)
def _zoom_out(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    fill, (low, high) = _fill(step, spec, Border.CONSTANT), step.side_range

    def zoom(batch: Lowering, rng: BatchRNG) -> None:
        ratio, left, top = rng.uniform(3).astype(np.float32)
        room = (batch.size.astype(np.float32) * (low + ratio * (high - low))).astype(np.int64) - batch.size
        before = (room.astype(np.float32) * (top, left)).astype(np.int64)
        batch.pad(before, room - before, Border.CONSTANT, fill)

    return sometimes(step.p, zoom)
