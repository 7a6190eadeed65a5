"""Rules for the steps that change colours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.inplace_ops import Backend, Colour, Op
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, Rule, is_v2, nothing, sometimes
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


def colours_of(kind: InputSpec) -> int:
    return kind.channels - (kind.type == "pil" and kind.channels in (2, 4))


def painter(step: Any, kind: InputSpec, ops: set[Op]) -> Painter:
    """Raises NoRule if torchvision would refuse one of `ops` for this kind of image."""
    arithmetic, colours = backend(step, kind), colours_of(kind)
    if arithmetic == Backend.PIL:
        takes = colours == kind.channels or not ops & (_TABLES | ({Op.HUE} if colours == 1 else set()))
    else:
        takes = colours in (1, 3) or (is_v2(step) and ops <= _TABLES - {Op.AUTOCONTRAST})
    if not takes:
        raise NoRule(f"it does not take images of {kind.channels} channels")
    if arithmetic == Backend.V1 and kind.dtype != torch.uint8 and ops & {Op.POSTERIZE, Op.EQUALIZE}:
        raise NoRule("v1 posterizes and equalizes uint8 only")

    def paint(batch: Lowering, ops: Any, amounts: Any) -> None:
        ops, amounts, _ = np.broadcast_arrays(ops, amounts, batch.size[:1])
        ops = ops if colours == 3 else ops * ~_NEEDS_RGB[ops]
        if kind.dtype == torch.uint8 and (solarizes := ops == Op.SOLARIZE).any():
            levels = np.ceil(amounts if arithmetic == Backend.PIL else amounts.astype(np.float32))
            ops, amounts = ops * ~(solarizes & (levels > 255)), np.where(solarizes, levels, amounts)
        program = np.stack((ops.T, amounts.T), axis=2, dtype=np.float64)
        batch.edit(Colour(ops.any(axis=0), program, arithmetic, colours))
        batch.forget_info(_MAKES_NEW_IMAGE[ops].any(axis=0))

    return paint


def _simple(op: Op, amount: Callable[[Any, InputSpec], float], step: Any, kind: InputSpec) -> Action:
    paint, value = painter(step, kind, {op}), amount(step, kind)
    return sometimes(step.p, lambda batch, draws: paint(batch, op, value))


def _bits(step: Any, kind: InputSpec) -> float:
    if type(step.bits) is not int or not (kind.type == "pil") <= step.bits <= 8:
        raise NoRule("its bits are not a whole number from 1 to 8")
    return step.bits


def _threshold(step: Any, kind: InputSpec) -> float:
    most = np.inf if kind.type == "pil" else 255 if kind.dtype == torch.uint8 else 1
    return number_range((step.threshold, step.threshold), 0, most)[0]


def _jitter_ranges(step: Any) -> dict[Op, tuple[float, float]]:
    return {
        op: number_range(values, *((-0.5, 0.5) if op == Op.HUE else (0,)))
        for name, op in _JITTERED.items()
        if (values := getattr(step, name)) is not None
    }


def _jitter(step: Any, kind: InputSpec) -> Action:
    ranges = _jitter_ranges(step)
    paint, ops = (
        painter(step, kind, set(ranges)),
        np.array([op * (op in ranges) for op in _JITTERED.values()]),
    )

    def jitter(batch: Lowering, draws: BatchRNG) -> None:
        order, amounts = draws.order(len(ops)), np.zeros((len(ops), len(draws.keys)))
        for place in np.flatnonzero(ops).tolist():
            amounts[place] = draws.of(place).between(*ranges[ops[place]])
        paint(batch, ops[order], np.take_along_axis(amounts, order, axis=0))

    return jitter


def _photometric(step: Any, kind: InputSpec) -> Action:
    ranges = _jitter_ranges(step)
    if len(ranges) < len(_JITTERED):
        raise NoRule("one of its ranges is None")
    paint, permute = painter(step, kind, set(ranges)), sometimes(step.p, _permutation(step, kind))
    sequence = Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE, Op.CONTRAST

    def distort(batch: Lowering, draws: BatchRNG) -> None:
        ops = np.array([op * draws.of("applies", op.name).chance(step.p) for op in sequence])
        early = draws.of("early").chance(0.5)
        ops[1::3] *= (early, ~early)
        paint(batch, ops, np.array([draws.of(op.name).between(*ranges[op]) for op in sequence]))
        permute(batch, draws)

    return distort


def _permutation(step: Any, kind: InputSpec) -> Action:
    backend(step, kind)

    def permute(batch: Lowering, draws: BatchRNG) -> None:
        batch.pick_channels(draws.order(kind.channels))
        batch.forget_info()

    return permute


def _grey(channels: int, step: Any, kind: InputSpec) -> Action:
    paint = painter(step, kind, {Op.GREY})
    if channels not in (1, 3) or (kind.is_tensor and not is_v2(step) and channels > kind.channels):
        raise NoRule(f"it does not make {channels} channels from {kind.channels}")

    def grey(batch: Lowering, draws: BatchRNG) -> None:
        paint(batch, Op.GREY, 0)
        if channels != kind.channels:
            batch.pick_channels(np.zeros((channels, 1), np.int64))
        batch.forget_info(channels == 3)

    return grey


def _rgb(step: Any, kind: InputSpec) -> Action:
    backend(step, kind)
    if kind.channels == 3 or (kind.is_tensor and kind.channels > 3):
        return nothing
    if kind.is_tensor and kind.channels == 2:
        raise NoRule("it does not take images of 2 channels")
    return lambda batch, draws: batch.pick_channels(np.arange(3)[:, None] % colours_of(kind))


RULES = [
    Rule((v1.ColorJitter, v2.ColorJitter), _jitter),
    Rule((v2.RandomPhotometricDistort,), _photometric),
    Rule((v2.RandomChannelPermutation,), _permutation),
    Rule(
        (v1.Grayscale, v2.Grayscale),
        lambda step, kind: _grey(step.num_output_channels, step, kind),
        keeps_spec=lambda step, kind: step.num_output_channels == kind.channels,
    ),
    Rule(
        (v1.RandomGrayscale, v2.RandomGrayscale),
        lambda step, kind: sometimes(step.p, _grey(kind.channels, step, kind)),
    ),
    Rule((v2.RGB,), _rgb, keeps_spec=lambda step, kind: kind.channels == 3),
    Rule((v1.RandomInvert, v2.RandomInvert), partial(_simple, Op.SOLARIZE, lambda step, kind: INVERT)),
    Rule((v1.RandomPosterize, v2.RandomPosterize), partial(_simple, Op.POSTERIZE, _bits)),
    Rule((v1.RandomSolarize, v2.RandomSolarize), partial(_simple, Op.SOLARIZE, _threshold)),
    Rule((v1.RandomAutocontrast, v2.RandomAutocontrast), partial(_simple, Op.AUTOCONTRAST, lambda *_: 0)),
    Rule((v1.RandomEqualize, v2.RandomEqualize), partial(_simple, Op.EQUALIZE, lambda *_: 0)),
]
