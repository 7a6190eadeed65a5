"""Rules for albumentations' changes of colour, its blurs, noise and holes, and its conversions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ....kernels.inplace_ops import Backend, Blur, Colour, Lookup, Op, Patch
from ....kernels.opencv_ops import ShiftHSV
from ....kernels.primitives import Normalize
from ...arrays import ArrayLowering
from ...batch_rng import BatchRNG
from ...rule import NoRule, nothing
from ..settings import number_range
from .arithmetic import require_hsv_alike
from .binding import Action, Target, fill_of, note, register, require_bytes, uniform, whole

_LEVELS = np.arange(256, dtype=np.float32)
#: How far the float tail may be off.
_FLOAT_TOLERANCE = 1e-5


def _looks_up(target: Target, tables: Callable[[BatchRNG], np.ndarray]) -> Action:
    """`tables` returns what broadcasts to [batch, channel, level]. It is clamped and truncated."""
    require_bytes(target)

    def look_up(batch: ArrayLowering, rng: BatchRNG) -> None:
        numbers = tables(rng).clip(0, 255).astype(np.uint8)
        batch.add_inplace(
            Lookup(batch.among(), np.broadcast_to(numbers, (len(rng.keys), target.channels, 256)))
        )

    return look_up


@register("RandomBrightnessContrast")
def _brightness_contrast(step: Any, target: Target) -> Action:
    if not step.brightness_by_max or step.ensure_safe_range:
        raise NoRule("only brightness_by_max=True without ensure_safe_range has a batched rule")
    contrast, brightness = uniform(step.contrast_limit), uniform(step.brightness_limit)

    def tables(rng: BatchRNG) -> np.ndarray:
        terms = 1 + contrast(rng.of("contrast")), brightness(rng.of("brightness")) * 255
        factor, shift = np.array(terms, np.float32)[..., None, None]
        return _LEVELS * factor + shift

    return _looks_up(target, tables)


@register("RandomGamma")
def _gamma(step: Any, target: Target) -> Action:
    percent, shares = uniform(step.gamma_limit, 0), np.arange(256) * (1 / 255)
    return _looks_up(target, lambda rng: shares ** (percent(rng)[:, None, None] / 100) * 255)


@register("InvertImg")
def _invert(step: Any, target: Target) -> Action:
    return _looks_up(target, lambda rng: 255 - _LEVELS)


@register("Solarize")
def _solarize(step: Any, target: Target) -> Action:
    share = uniform(step.threshold_range)
    return _looks_up(
        target, lambda rng: np.where(share(rng)[:, None, None] * 255 > _LEVELS, _LEVELS, 255 - _LEVELS)
    )


@register("RGBShift")
def _rgb_shift(step: Any, target: Target) -> Action:
    require_bytes(target, [3])
    shares = [*map(uniform, step.noise_params["ranges"])]
    if (step.noise_type, step.spatial_mode, len(shares)) != ("uniform", "constant", 3):
        raise NoRule("its noise is not a uniform shift of each colour")

    def tables(rng: BatchRNG) -> np.ndarray:
        shifts = np.array([share(rng.of(c)) for c, share in enumerate(shares)]) * 255
        return _LEVELS + np.trunc(shifts.T[..., None])

    return _looks_up(target, tables)


def _shift_hsv(batch: ArrayLowering, chosen: np.ndarray, hue: np.ndarray, others: Any) -> None:
    numbers = np.column_stack((np.floor(hue) % 180, *np.trunc(others).clip(-255, 255)))
    batch.add_inplace(ShiftHSV(chosen, numbers))


@register("HueSaturationValue")
def _hue_saturation_value(step: Any, target: Target) -> Action:
    require_bytes(target, [3])
    require_hsv_alike()
    draws = [*map(uniform, (step.hue_shift_limit, step.sat_shift_limit, step.val_shift_limit))]

    def shift(batch: ArrayLowering, rng: BatchRNG) -> None:
        shifts = np.array([draw(rng.of(number)) for number, draw in enumerate(draws)])
        _shift_hsv(batch, np.any(shifts, axis=0), shifts[0], shifts[1:])

    return shift


def _paint(batch: ArrayLowering, ops: np.ndarray, amounts: np.ndarray) -> None:
    batch.add_inplace(Colour(ops != Op.NONE, np.column_stack((ops, amounts))[:, None], Backend.OPENCV, 3))


@register("ColorJitter")
def _jitter(step: Any, target: Target) -> Action:
    require_bytes(target, [3])
    require_hsv_alike()
    draws = [
        *(uniform(each, 0) for each in (step.brightness, step.contrast, step.saturation)),
        uniform(step.hue),
    ]
    ops = np.array((Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.NONE))

    def jitter(batch: ArrayLowering, rng: BatchRNG) -> None:
        amounts = np.array([draw(rng.of(number)) for number, draw in enumerate(draws)])
        for picks in rng.order(len(ops)):
            _paint(batch, ops[picks], np.choose(picks, amounts))
            _shift_hsv(batch, (picks == 3) & (amounts[3] != 0), 180 * amounts[3], 0 * amounts[:2])

    return jitter


@register("ToGray")
def _to_gray(step: Any, target: Target) -> Action:
    require_bytes(target, [3])
    if (step.method, step.num_output_channels) != ("weighted_average", 3):
        raise NoRule("only a weighted average in three channels has a batched rule")
    return lambda batch, rng: _paint(batch, np.full(len(rng.keys), Op.GREY), np.zeros(len(rng.keys)))


def _blurs(target: Target, radius: int, draw: Callable[[np.ndarray, BatchRNG], np.ndarray]) -> Action:
    """`draw` is given distances up to `radius`, and returns each sample's weights for them in any scale."""
    require_bytes(target)

    def blur(batch: ArrayLowering, rng: BatchRNG) -> None:
        if (batch.size <= radius).any():
            raise NoRule("the kernel is too large to mirror the image")
        weights = draw(np.arange(radius + 1), rng)
        weights = weights / (2 * weights.sum(axis=1, keepdims=True) - weights[:, :1])
        batch.add_inplace(Blur(batch.among(), weights[:, None].repeat(2, axis=1), (radius, radius)))

    return blur


@register("Blur")
def _box_blur(step: Any, target: Target) -> Action:
    least, most = (max(int(side) // 2, 1) for side in number_range(step.blur_limit))
    radii = whole((least, most))
    return _blurs(target, most, lambda distances, rng: 1.0 * (distances <= radii(rng)[:, None]))


@register("GaussianBlur")
def _gaussian_blur(step: Any, target: Target) -> Action:
    sigmas, lengths = uniform(step.sigma_limit, 1e-6), whole(step.blur_limit, 0)
    radius = max(int(step.blur_limit[1]) // 2, 0 if step.blur_limit[0] else int(step.sigma_limit[1] * 3.5))

    def weights(distances: np.ndarray, rng: BatchRNG) -> np.ndarray:
        sigma, length = sigmas(rng.of("sigma"))[:, None], lengths(rng.of("length"))[:, None]
        reach = np.where(length, length // 2, np.floor(sigma * 3.5))
        return np.exp(-0.5 * (distances / sigma) ** 2) * (distances <= reach)

    return _blurs(target, radius, weights)


@register("GaussNoise")
def _noise(step: Any, target: Target) -> Action:
    require_bytes(target)
    if not step.per_channel or step.noise_scale_factor != 1:
        raise NoRule("only noise for each pixel and channel has a batched rule")
    means, sigmas = uniform(step.mean_range), uniform(step.std_range, 0)

    def add(batch: ArrayLowering, rng: BatchRNG) -> None:
        own = means(rng.of("mean")) * 255, sigmas(rng.of("sigma")) * 255
        numbers = np.vstack((0.0 * batch.size, batch.size, rng.noise_keys(), own)).T
        batch.add_inplace(Patch(batch.among(), numbers, (0.0,) * target.channels, 1, adds=True, clips=True))

    return add


@register("CoarseDropout")
def _dropout(step: Any, target: Target) -> Action:
    if target.is_mask and step.fill_mask is None:
        return nothing
    if target.dtype not in (torch.uint8, torch.float32):
        raise NoRule("its mask is neither uint8 nor float32")
    fill, counts, most = fill_of(step, target), whole(step.num_holes_range, 0), int(step.num_holes_range[1])
    ranges = np.array([number_range(each, 0) for each in (step.hole_height_range, step.hole_width_range)])
    low, high = ranges.T[..., None, None]

    def drop(batch: ArrayLowering, rng: BatchRNG) -> None:
        count, size = counts(rng.of("count")), batch.size[:, None]
        shares, places = rng.uniform(4 * most).reshape(2, 2, most, len(count))
        if high[0] >= 1:
            choices = np.floor(np.minimum(high, size) + 1) - np.floor(low)
            fits, boxes = choices > 0, np.floor(low) + np.floor(shares * choices)
        else:
            boxes = np.floor(size * (low + (high - low) * shares))
            fits = (boxes <= size) | (np.arange(most)[:, None] >= count)
        batch.require(fits.all(axis=1), "a hole is larger than the image ({size})")
        corners = np.floor(places * (size - boxes + 1))
        holes = np.vstack((corners[::-1], (corners + boxes)[::-1])).astype(np.int64).T
        note(batch, step, lambda row: {"holes": holes[row, : count[row]], "seed": 0})
        for hole in range(most):
            numbers = np.vstack((corners[:, hole], boxes[:, hole], 0 * batch.size)).T
            batch.add_inplace(Patch((hole < count) & boxes[:, hole].all(axis=0), numbers, fill))

    return drop


def _scales_levels(operation: Normalize) -> Action:
    if not all(operation.std) or not np.isfinite(operation).all():
        raise NoRule("its std is zero, or not finite")

    def normalize(batch: ArrayLowering, rng: BatchRNG) -> None:
        batch.convert(torch.float32, "none")
        batch.apply(operation)

    return normalize


@register("Normalize", converts=True)
def _normalize(step: Any, target: Target) -> Action:
    mean, factor = (np.atleast_1d(each) for each in (step.mean_np, step.denominator))
    if step.normalization != "standard" or {(each.dtype.name, each.ndim) for each in (mean, factor)} != {
        ("float32", 1)
    }:
        raise NoRule("only the standard normalization has a batched rule")
    count = target.channels
    mean, factor = (each[:count] if len(each) >= count else each[:1].repeat(count) for each in (mean, factor))
    # The kernels divide where it multiplies, which shows in the last bit.
    with np.errstate(all="ignore"):
        std, centred = 1 / factor, _LEVELS[:, None] - mean
        if not (abs(centred / std - centred * factor) <= _FLOAT_TOLERANCE).all():
            raise NoRule("its results are too large for the kernels to match")
    return _scales_levels(Normalize((*mean.tolist(),), (*std.tolist(),)))


@register("ToFloat", converts=True)
def _to_float(step: Any, target: Target) -> Action:
    if target.dtype == torch.float32:
        return nothing
    top, _ = number_range([255 if step.max_value is None else step.max_value] * 2)
    return _scales_levels(Normalize((0.0,) * target.channels, (top,) * target.channels))


@register("ToTensorV2", converts=True)
def _to_tensor(step: Any, target: Target) -> Action:
    return lambda batch, rng: batch.to_tensor(
        not target.is_mask or (step.transpose_mask and batch.dimensions == 3)
    )
