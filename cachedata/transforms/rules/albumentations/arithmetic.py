"""Tries the installed OpenCV on one small image. Its arithmetic differs between releases and processors."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from ....kernels.inplace_ops import InPlaceOp
from ....kernels.opencv_ops import ShiftHSV, WarpAffine
from ....kernels.primitives import Border, Filter, Images, Window
from ....kernels.runner import run_torch_ops
from ....kernels.stages import stages
from ...rule import NoRule

#: By OpenCV's constants.
_FILTERS = {0: Filter.OPENCV_NEAREST, 1: Filter.OPENCV_LINEAR, 2: Filter.OPENCV_CUBIC, 3: Filter.OPENCV_AREA}
_BORDERS = {0: Border.CONSTANT, 1: Border.EDGE, 2: Border.SYMMETRIC, 4: Border.REFLECT}
AREA = 3
_SIZE = 26, 38
_OTHERWISE = "this OpenCV's arithmetic is not one that the kernels follow"


def border_of(mode: Any) -> Border:
    if mode not in _BORDERS:
        raise NoRule(f"border mode {mode} has no batched rule")
    return _BORDERS[mode]


def filter_of(interpolation: Any, channels: int) -> Filter:
    if interpolation not in _FILTERS:
        raise NoRule(f"interpolation {interpolation} has no batched rule")
    if not _resizes_alike(interpolation, channels):
        raise NoRule(_OTHERWISE)
    return _FILTERS[interpolation]


def warps_in_fixed_point(mode: int, channels: int) -> bool:
    if (fixed_point := _fixed_point(mode, channels)) is None:
        raise NoRule(_OTHERWISE)
    return fixed_point


def require_hsv_alike() -> None:
    if not _hsv_alike():
        raise NoRule(_OTHERWISE)


@cache
def _resizes_alike(interpolation: int, channels: int) -> bool:
    image, filter = _noise(channels), _FILTERS[interpolation]
    for height, width in ((11, 17), (39, 57), (14, 45)):
        window = _copy()._replace(filter=filter)
        window.geometry[2::3, :, 0] = height, width
        theirs = import_module("cv2").resize(image, (width, height), interpolation=interpolation)
        if _off_by(image, [window], theirs) > filter.blends:
            return False
    return True


@cache
def _fixed_point(mode: int, channels: int) -> bool | None:
    cv2, image, matrix = (
        import_module("cv2"),
        _noise(channels),
        np.array(((1.03, 0.21, -4.4), (-0.17, 0.93, 2.7))),
    )
    theirs = cv2.warpAffine(image, matrix, _SIZE[::-1], None, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, mode)
    for fixed in (False, True):
        warp = WarpAffine(
            np.ones(1, bool), matrix.reshape(1, 6), True, _BORDERS[mode], (0,) * channels, fixed
        )
        if _off_by(image, [_copy(), warp], theirs) <= 1:
            return fixed
    return None


@cache
def _hsv_alike() -> bool:
    cv2, image = import_module("cv2"), _noise(3)
    theirs = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), cv2.COLOR_HSV2RGB)
    return _off_by(image, [_copy(), ShiftHSV(np.ones(1, bool), np.zeros((1, 3)))], theirs) <= 1


def _noise(channels: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (*_SIZE, channels), np.uint8)


def _copy() -> Window:
    return Window.copy_of(np.array(_SIZE)[:, None], torch.uint8)


def _off_by(image: np.ndarray, passes: list[Window | InPlaceOp], theirs: np.ndarray) -> int:
    source = Images(
        torch.from_numpy(image.ravel()), np.zeros(1, np.int64), _copy().size, image.shape[2], False
    )
    held, out = stages(source, passes, lambda count, dtype: torch.empty(count, dtype=dtype, device="cpu"))
    for stage in held:
        run_torch_ops(stage)
    ours = out.stacked(out.data)[0].numpy().transpose(1, 2, 0)
    return int(abs(ours.astype(int) - np.atleast_3d(theirs)).max())
