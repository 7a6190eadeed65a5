"""Rules for the steps that change colours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.inplace_ops import Backend, Colour, Op
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, is_v2, nothing, register, sometimes
from ..specs import InputSpec
from .settings import backend, number_range

#: Given an Op and an amount for each slot and sample, or what broadcasts to that.
Painter = Callable[[Lowering, Any, Any], None]

#: The threshold at which solarizing inverts everything.
INVERT = float(np.finfo(np.float32).min)
_JITTERED = {"brightness": Op.BRIGHTNESS, "contrast": Op.CONTRAST, "saturation": Op.SATURATION, "hue": Op.HUE}
_TABLES = {Op.POSTERIZE, Op.SOLARIZE, Op.AUTOCONTRAST, Op.EQUALIZE}
#: By Op, for a look-up.
_NEEDS_RGB = np.isin(list(Op), (Op.SATURATION, Op.HUE, Op.GREY))
_MAKES_NEW_IMAGE = np.isin(list(Op), (Op.BRIGHTNESS, Op.CONTRAST, Op.HUE, Op.GREY))


def colours_of(spec: InputSpec) -> int:
    has_alpha = spec.type == "pil" and spec.channels in (2, 4)
    return spec.channels - 1 if has_alpha else spec.channels


def painter(step: Any, spec: InputSpec, ops: set[Op]) -> Painter:
    """Return a function that applies colour `ops`. Raise NoRule if torchvision would refuse one of them."""
    arithmetic, colours = backend(step, spec), colours_of(spec)
    if arithmetic == Backend.PIL:
        takes = colours == spec.channels or not ops & (_TABLES | ({Op.HUE} if colours == 1 else set()))
    else:
        takes = colours in (1, 3) or (is_v2(step) and ops <= _TABLES - {Op.AUTOCONTRAST})
    if not takes:
        raise NoRule(f"it does not take images of {spec.channels} channels")
    if arithmetic == Backend.V1 and spec.dtype != torch.uint8 and ops & {Op.POSTERIZE, Op.EQUALIZE}:
        raise NoRule("v1 posterizes and equalizes uint8 only")

    def paint(batch: Lowering, ops: Any, amounts: Any) -> None:
        ops, amounts, _ = np.broadcast_arrays(ops, amounts, batch.size[:1])
        ops = ops if colours == 3 else ops * ~_NEEDS_RGB[ops]
        if spec.dtype == torch.uint8 and (solarizes := ops == Op.SOLARIZE).any():
            levels = np.ceil(amounts if arithmetic == Backend.PIL else amounts.astype(np.float32))
            ops, amounts = ops * ~(solarizes & (levels > 255)), np.where(solarizes, levels, amounts)
        program = np.stack((ops.T, amounts.T), axis=2, dtype=np.float64)
        batch.add_inplace(Colour(ops.any(axis=0), program, arithmetic, colours))
        batch.forget_info(_MAKES_NEW_IMAGE[ops].any(axis=0))

    return paint


def _sometimes_paint(step: Any, spec: InputSpec, op: Op, amount: float = 0) -> Action:
    paint = painter(step, spec, {op})
    return sometimes(step.p, lambda batch, rng: paint(batch, op, amount))


@register(v1.RandomInvert, v2.RandomInvert)
def _invert(step: Any, spec: InputSpec) -> Action:
    return _sometimes_paint(step, spec, Op.SOLARIZE, INVERT)


@register(v1.RandomAutocontrast, v2.RandomAutocontrast)
def _autocontrast(step: Any, spec: InputSpec) -> Action:
    return _sometimes_paint(step, spec, Op.AUTOCONTRAST)


@register(v1.RandomEqualize, v2.RandomEqualize)
def _equalize(step: Any, spec: InputSpec) -> Action:
    return _sometimes_paint(step, spec, Op.EQUALIZE)


@register(v1.RandomPosterize, v2.RandomPosterize)
def _posterize(step: Any, spec: InputSpec) -> Action:
    action, fewest = _sometimes_paint(step, spec, Op.POSTERIZE, step.bits), 1 if spec.type == "pil" else 0
    if type(step.bits) is not int or not fewest <= step.bits <= 8:
        raise NoRule("its bits are not a whole number from 1 to 8")
    return action


@register(v1.RandomSolarize, v2.RandomSolarize)
def _solarize(step: Any, spec: InputSpec) -> Action:
    paint = painter(step, spec, {Op.SOLARIZE})
    most = np.inf if spec.type == "pil" else 255 if spec.dtype == torch.uint8 else 1
    threshold, _ = number_range((step.threshold, step.threshold), 0, most)
    return sometimes(step.p, lambda batch, rng: paint(batch, Op.SOLARIZE, threshold))


def _jitter_ranges(step: Any) -> dict[Op, tuple[float, float]]:
    return {
        op: number_range(values, *((-0.5, 0.5) if op == Op.HUE else (0,)))
        for name, op in _JITTERED.items()
        if (values := getattr(step, name)) is not None
    }


@register(v1.ColorJitter, v2.ColorJitter)
def _jitter(step: Any, spec: InputSpec) -> Action:
    ranges = _jitter_ranges(step)
    paint = painter(step, spec, set(ranges))
    ops = np.array([op if op in ranges else Op.NONE for op in _JITTERED.values()])

    def jitter(batch: Lowering, rng: BatchRNG) -> None:
        order, amounts = rng.order(len(ops)), np.zeros((len(ops), len(rng.keys)))
        for index in np.flatnonzero(ops).tolist():
            amounts[index] = rng.of(index).between(*ranges[ops[index]])
        paint(batch, ops[order], np.take_along_axis(amounts, order, axis=0))

    return jitter


@register(v2.RandomPhotometricDistort)
def _photometric(step: Any, spec: InputSpec) -> Action:
    ranges = _jitter_ranges(step)
    if len(ranges) < len(_JITTERED):
        raise NoRule("one of its ranges is None")
    paint, permute = painter(step, spec, set(ranges)), sometimes(step.p, _permutation(step, spec))
    sequence = Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE, Op.CONTRAST

    def distort(batch: Lowering, rng: BatchRNG) -> None:
        ops = np.array([op * rng.of("applies", op.name).chance(step.p) for op in sequence])
        early = rng.of("early").chance(0.5)
        ops[1::3] *= (early, ~early)
        paint(batch, ops, np.array([rng.of(op.name).between(*ranges[op]) for op in sequence]))
        permute(batch, rng)

    return distort


@register(v2.RandomChannelPermutation)
def _permutation(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)

    def permute(batch: Lowering, rng: BatchRNG) -> None:
        batch.pick_channels(rng.order(spec.channels))
        batch.forget_info()

    return permute


def _require_no_video(spec: InputSpec) -> None:
    if spec.type == "video":
        raise NoRule("torchvision passes a tv_tensors.Video through it")


def _grey(channels: int, step: Any, spec: InputSpec) -> Action:
    _require_no_video(spec)
    paint = painter(step, spec, {Op.GREY})
    if channels not in (1, 3) or (spec.is_tensor and not is_v2(step) and channels > spec.channels):
        raise NoRule(f"it does not make {channels} channels from {spec.channels}")

    def grey(batch: Lowering, rng: BatchRNG) -> None:
        paint(batch, Op.GREY, 0)
        if channels != spec.channels:
            batch.pick_channels(np.zeros((channels, 1), np.int64))
        batch.forget_info(channels == 3)

    return grey


@register(v1.Grayscale, v2.Grayscale, keeps_spec=lambda step, spec: step.num_output_channels == spec.channels)
def _grayscale(step: Any, spec: InputSpec) -> Action:
    return _grey(step.num_output_channels, step, spec)


@register(v1.RandomGrayscale, v2.RandomGrayscale)
def _random_grayscale(step: Any, spec: InputSpec) -> Action:
    return sometimes(step.p, _grey(spec.channels, step, spec))


@register(v2.RGB, keeps_spec=lambda step, spec: spec.channels == 3)
def _rgb(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)
    _require_no_video(spec)
    if spec.channels == 3 or (spec.is_tensor and spec.channels > 3):
        return nothing
    if spec.is_tensor and spec.channels == 2:
        raise NoRule("it does not take images of 2 channels")
    return lambda batch, rng: batch.pick_channels(np.arange(3)[:, None] % colours_of(spec))
