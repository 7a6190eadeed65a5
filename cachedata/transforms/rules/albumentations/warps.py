"""Rules for albumentations' affine transforms. Pairs are (x, y), and matrices are [batch, row, column]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....kernels.opencv_ops import WarpAffine
from ....kernels.primitives import Border
from ...arrays import ArrayLowering
from ...batch_rng import BatchRNG
from ...rule import NoRule
from ..settings import number_range
from .arithmetic import border_of, warps_in_fixed_point
from .binding import Action, Target, fill_of, note, register, require_bytes, uniform, whole

_AXES = "x", "y"
_Draw = Callable[[BatchRNG], np.ndarray]


def _warper(step: Any, target: Target, has_ties: bool) -> Callable[..., None]:
    """Return what scales, turns and shears about the centre, and then shifts.

    `has_ties`: fixed settings may put whole rows of positions halfway between two pixels.
    """
    interpolation, border = (
        step.mask_interpolation if target.is_mask else step.interpolation,
        border_of(step.border_mode),
    )
    if interpolation not in ((0,) if target.is_mask else (0, 1)):
        raise NoRule(f"warps with interpolation {interpolation} have no batched rule")
    if interpolation:
        require_bytes(target)
    elif has_ties:
        raise NoRule("OpenCV's rounding errors decide the neighbours at a fixed angle and scale")
    fill = fill_of(step, target) if border == Border.CONSTANT else (0.0,) * target.channels
    fixed_point = warps_in_fixed_point(step.border_mode, target.channels)

    def warp(
        batch: ArrayLowering, scale: np.ndarray, angle: np.ndarray, shear: np.ndarray, shift: Any
    ) -> None:
        turn, one, size = np.radians(angle % 360), np.ones_like(angle), batch.size
        turned = np.array(((np.cos(turn), np.sin(turn)), (-np.sin(turn), np.cos(turn)))) * scale
        across, down = np.tan(np.radians(shear))
        linear = np.einsum("ijb,jkb->bik", np.array(((one, across), (down, one))), turned)

        def about(centre: np.ndarray) -> np.ndarray:
            matrix = np.tile(np.eye(3), (len(angle), 1, 1))
            matrix[:, :2, :2] = linear
            matrix[:, :2, 2] = (centre + shift).T - np.einsum("bij,jb->bi", linear, centre)
            return matrix

        matrix, for_boxes = about(size[::-1] / 2 - 0.5), about(size[::-1] / 2)

        def params(row: int) -> dict[str, Any]:
            return {
                "matrix": matrix[row],
                "bbox_matrix": for_boxes[row],
                "scale": dict(zip(_AXES, scale[:, row].tolist(), strict=True)),
                "output_shape": (*size[:, row].tolist(),),
                **dict.fromkeys(("x_min", "x_max", "y_min", "y_max"), -1),
            }

        note(batch, step, params)
        numbers = np.linalg.inv(matrix)[:, :2].reshape(-1, 6)
        batch.add_inplace(WarpAffine(batch.among(), numbers, bool(interpolation), border, fill, fixed_point))

    return warp


def _is_fixed(setting: Any) -> bool:
    return len({*number_range(setting)}) == 1


@register("Rotate")
def _rotate(step: Any, target: Target) -> Action:
    if step.crop_border:
        raise NoRule("crop_border has no batched rule")
    angles, warp = uniform(step.limit), _warper(step, target, _is_fixed(step.limit) and any(step.limit))

    def rotate(batch: ArrayLowering, rng: BatchRNG) -> None:
        warp(batch, np.ones(batch.size.shape), angles(rng), np.zeros(batch.size.shape), 0)

    return rotate


def _scales(setting: Any, balanced: bool) -> _Draw:
    low, high = number_range(setting, 1e-6)
    if not balanced:
        return uniform(setting)
    ranges = np.array([(low, 1)] * (low < 1) + [(1, high)] * (high > 1) or [(1, 1)])

    def draw(rng: BatchRNG) -> np.ndarray:
        least, most = ranges[rng.of("side").below(len(ranges))].T
        return least + (most - least) * rng.uniform(1)[0]

    return draw


def _pair(draws: list[_Draw], rng: BatchRNG) -> np.ndarray:
    return np.array([draw(rng.of(axis)) for axis, draw in enumerate(draws)])


@register("Affine", "ShiftScaleRotate")
def _affine(step: Any, target: Target) -> Action:
    if step.fit_output:
        raise NoRule("fit_output has no batched rule")
    scales = [_scales(step.scale[axis], step.balanced_scale) for axis in _AXES]
    angles, shears = uniform(step.rotate), [uniform(step.shear[axis]) for axis in _AXES]
    steepest = np.abs([step.shear[axis] for axis in _AXES]).max(axis=1)
    if steepest.sum() >= 90:
        raise NoRule("its shears may flatten the image")
    in_pixels = step.translate_px is not None
    reach = step.translate_px if in_pixels else step.translate_percent or dict.fromkeys(_AXES, (0, 0))
    shifts = [(whole if in_pixels else uniform)(reach[axis]) for axis in _AXES]
    has_ties = _is_fixed(step.rotate) and any(
        _is_fixed(step.scale[axis])
        and (
            step.scale[axis][0] != 1
            or any(step.rotate)
            or (_is_fixed(step.shear[axis]) and any(step.shear[axis]))
        )
        for axis in _AXES
    )
    warp = _warper(step, target, has_ties)

    def transform(batch: ArrayLowering, rng: BatchRNG) -> None:
        scale = _pair(scales, rng.of("scale"))[[0, 0 if step.keep_ratio else 1]]
        shift = np.trunc(_pair(shifts, rng.of("shift")) * (1 if in_pixels else batch.size[::-1]))
        warp(batch, scale, angles(rng.of("angle")), -_pair(shears, rng.of("shear")), shift)

    return transform
