"""Rules for albumentations' crops, pads, resizes, flips and quarter turns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....kernels.inplace_ops import Backend
from ....kernels.primitives import Border
from ...arrays import ArrayLowering
from ...batch_rng import BatchRNG
from ...rule import NoRule, nothing
from ..resizes import draw_boxes
from ..settings import number_range
from ..warps import Warper
from .arithmetic import AREA, border_of, filter_of
from .binding import Action, Target, fill_of, note, register, require_bytes, sides, uniform, whole

#: By a pad's position: the share of the rows and of the columns that come before the image.
_POSITIONS = {"top_left": (0, 0), "top_right": (0, 1), "bottom_left": (1, 0), "bottom_right": (1, 1)}
#: By the library's name: whether it flips vertically, flips horizontally, and then transposes.
_SYMMETRIES = {
    "e": (0, 0, 0),
    "r90": (0, 1, 1),
    "r180": (1, 1, 0),
    "r270": (1, 0, 1),
    "v": (1, 0, 0),
    "hvt": (1, 1, 1),
    "h": (0, 1, 0),
    "t": (0, 0, 1),
}


@register("NoOp")
def _no_op(step: Any, target: Target) -> Action:
    return nothing


def _flip(axis: int, step: Any) -> Action:
    def flip(batch: ArrayLowering, rng: BatchRNG) -> None:
        note(batch, step, lambda row: {})
        batch.flip(axis, batch.among())

    return flip


register("VerticalFlip")(lambda step, target: _flip(0, step))
register("HorizontalFlip")(lambda step, target: _flip(1, step))


def _symmetry(step: Any, names: list[str], params: Callable[[int], dict[str, Any]]) -> Action:
    """Return what applies one of these symmetries. `params` is given its index."""
    table = np.array([_SYMMETRIES[name] for name in names], bool)

    def turn(batch: ArrayLowering, rng: BatchRNG) -> None:
        picks = rng.below(len(names))
        note(batch, step, lambda row: params(int(picks[row])))
        *flips, transposes = table[picks].T
        for axis, chosen in enumerate(flips):
            batch.flip(axis, chosen)
        matrix = np.eye(3)[[1, 0, 2], :, None].repeat(len(picks), axis=2)
        matrix[:2, 2] = (batch.size[::-1] - batch.size) / 2
        with batch.only(transposes):
            Warper(batch.spec, Backend.PIL, "nearest", None).apply_affine(batch, matrix, batch.size[::-1])

    return turn


@register("Transpose")
def _transpose(step: Any, target: Target) -> Action:
    return _symmetry(step, ["t"], lambda pick: {})


@register("RandomRotate90")
def _rotate90(step: Any, target: Target) -> Action:
    return _symmetry(step, [*_SYMMETRIES][:4], lambda pick: {"factor": pick})


@register("D4")
def _d4(step: Any, target: Target) -> Action:
    return _symmetry(step, [*_SYMMETRIES], lambda pick: {"group_element": [*_SYMMETRIES][pick]})


def _padder(step: Any, target: Target) -> Callable[[ArrayLowering, np.ndarray, np.ndarray], None]:
    border = border_of(step.border_mode)
    fill = fill_of(step, target) if border == Border.CONSTANT else ()
    return lambda batch, before, after: batch.pad(before, after, border, fill)


def _placer(position: Any) -> Callable[[np.ndarray, BatchRNG], np.ndarray]:
    """Return what says how much of some padding comes before the image."""
    if position == "center":
        return lambda total, rng: total // 2
    if position == "random":
        return lambda total, rng: (rng.of("position").uniform(2) * (total + 1)).astype(np.int64)
    if position not in _POSITIONS:
        raise NoRule("its position is unknown")
    return lambda total, rng: total * np.array(_POSITIONS[position])[:, None]


def _pad_params(before: np.ndarray, after: np.ndarray, row: int) -> dict[str, int]:
    amounts = *before[:, row].tolist(), *after[:, row].tolist()
    return dict(zip(("pad_top", "pad_left", "pad_bottom", "pad_right"), amounts, strict=True))


def _crop_params(corner: np.ndarray, size: np.ndarray, row: int) -> dict[str, Any]:
    (top, left), (height, width) = corner[:, row].tolist(), size[:, row].tolist()
    return {"crop_coords": (left, top, left + width, top + height)}


@register("PadIfNeeded")
def _pad_if_needed(step: Any, target: Target) -> Action:
    pad, place, least = _padder(step, target), _placer(step.position), (step.min_height, step.min_width)
    divisors = step.pad_height_divisor, step.pad_width_divisor
    multiple = sides(*(d if m is None and d is not None else 1 for m, d in zip(least, divisors, strict=True)))
    smallest = sides(*(side or 0 for side in least), least=0)

    def grow(batch: ArrayLowering, rng: BatchRNG) -> None:
        total = np.maximum(smallest - batch.size, -batch.size % multiple)
        before = place(total, rng)
        note(batch, step, lambda row: _pad_params(before, total - before, row))
        pad(batch, before, total - before)

    return grow


def _crop(step: Any, target: Target, locate: Callable[[np.ndarray, BatchRNG], np.ndarray]) -> Action:
    """`locate` is given the room that the crop leaves, and returns its corner."""
    size, pad = sides(step.height, step.width), _padder(step, target) if step.pad_if_needed else None
    place = _placer(step.pad_position)

    def crop(batch: ArrayLowering, rng: BatchRNG) -> None:
        batch.require((batch.size >= size) | bool(pad), "the crop is larger than the image ({size})")
        total, box = (size - batch.size).clip(0), size + 0 * batch.size
        before, corner = place(total, rng), locate(batch.size + total - size, rng)

        def params(row: int) -> dict[str, Any]:
            padding = _pad_params(before, total - before, row) if total[:, row].any() else None
            return {**_crop_params(corner, box, row), "pad_params": padding}

        note(batch, step, params)
        if pad:
            pad(batch, before, total - before)
        batch.crop(corner, size)

    return crop


def _anywhere(room: np.ndarray, rng: BatchRNG) -> np.ndarray:
    return (rng.uniform(2) * (room + 1)).astype(np.int64)


register("RandomCrop")(lambda step, target: _crop(step, target, _anywhere))
register("CenterCrop")(lambda step, target: _crop(step, target, lambda room, rng: room // 2))


def _resizer(step: Any, target: Target) -> Callable[[ArrayLowering, np.ndarray, np.ndarray], None]:
    """Return what resizes to a size. It is also told for which samples that counts as a downscale."""
    interpolation = step.mask_interpolation if target.is_mask else step.interpolation
    by_area = step.area_for_downscale in ("image_mask", "mask" if target.is_mask else "image")
    if target.is_mask and (interpolation or by_area):
        raise NoRule("it blends the values of a mask")
    if interpolation or by_area:
        require_bytes(target)
    filter = filter_of(interpolation, target.channels)
    if not by_area:
        return lambda batch, size, shrinks: batch.resample(size, filter)
    area = filter_of(AREA, target.channels)

    def resize(batch: ArrayLowering, size: np.ndarray, shrinks: np.ndarray) -> None:
        for chosen, own in ((shrinks, area), (~shrinks, filter)):
            with batch.only(chosen):
                batch.resample(size, own)

    return resize


def _resized_crop(
    step: Any, target: Target, draw: Callable[[np.ndarray, BatchRNG], tuple[np.ndarray, np.ndarray]]
) -> Action:
    resize, size = _resizer(step, target), sides(*step.size)

    def crop(batch: ArrayLowering, rng: BatchRNG) -> None:
        corner, box = draw(batch.size, rng)
        note(batch, step, lambda row: _crop_params(corner, box, row))
        batch.crop(corner, box)
        resize(batch, size, np.any(box > size, axis=0))

    return crop


@register("RandomResizedCrop")
def _random_resized_crop(step: Any, target: Target) -> Action:
    scale, ratio = number_range(step.scale, 0), number_range(step.ratio, 1e-30)
    return _resized_crop(step, target, lambda sizes, rng: draw_boxes(sizes, scale, ratio, rng))


@register("RandomSizedCrop")
def _random_sized_crop(step: Any, target: Target) -> Action:
    heights, (ratio, _) = whole(step.min_max_height, 1), number_range([step.w2h_ratio] * 2, 0)

    def draw(sizes: np.ndarray, rng: BatchRNG) -> tuple[np.ndarray, np.ndarray]:
        height = heights(rng.of("height"))
        box = np.minimum((height, (height * ratio).astype(np.int64)), sizes)
        return _anywhere(sizes - box, rng), box

    return _resized_crop(step, target, draw)


@register("Resize")
def _resize(step: Any, target: Target) -> Action:
    resize, size = _resizer(step, target), sides(step.height, step.width)

    def run(batch: ArrayLowering, rng: BatchRNG) -> None:
        note(batch, step, lambda row: {})
        resize(batch, size, np.any(batch.size > size, axis=0))

    return run


def _scaler(
    step: Any, target: Target, draw: Callable[[np.ndarray, BatchRNG], np.ndarray], rounded: Callable[..., Any]
) -> Action:
    resize = _resizer(step, target)

    def run(batch: ArrayLowering, rng: BatchRNG) -> None:
        scale = draw(batch.size, rng)
        note(batch, step, lambda row: {"scale": float(scale[row])})
        resize(batch, rounded(batch.size * scale).astype(np.int64), scale < 1)

    return run


@register("RandomScale")
def _random_scale(step: Any, target: Target) -> Action:
    change = uniform(step.scale_limit, -1)
    return _scaler(step, target, lambda sizes, rng: change(rng) + 1, np.floor)


def _max_size(step: Any, target: Target, pick: Callable[..., np.ndarray]) -> Action:
    if step.max_size is None:
        raise NoRule("max_size_hw has no batched rule")
    choices = sides(*step.max_size if isinstance(step.max_size, list | tuple) else [step.max_size])[:, 0]

    def draw(sizes: np.ndarray, rng: BatchRNG) -> np.ndarray:
        return choices[rng.below(len(choices))] / pick(sizes, axis=0)

    return _scaler(step, target, draw, lambda size: np.rint(size).clip(1))


register("LongestMaxSize")(lambda step, target: _max_size(step, target, np.max))
register("SmallestMaxSize")(lambda step, target: _max_size(step, target, np.min))
