"""Steps for the primitives that follow OpenCV, which has to be installed. They take and return PIL images."""

from importlib import import_module
from typing import Any

import numpy as np
from PIL import Image

from ...kernels.opencv_ops import ShiftHSV, WarpAffine
from ...kernels.primitives import Border
from ...transforms.batch_rng import BatchRNG
from ...transforms.lowering import Lowering
from ...transforms.rule import Action, register
from ...transforms.rules.albumentations.arithmetic import filter_of, warps_in_fixed_point
from ...transforms.specs import InputSpec

_HEIGHT, _WIDTH = 37, 50
_MATRIX = np.array(((0.91, 0.33, -7.3), (-0.29, 1.07, 4.6)))
_REFLECT_101, _TURN = 4, 37


class Resized:
    def __init__(self, interpolation: int) -> None:
        self.interpolation = interpolation

    def __call__(self, image: Image.Image) -> Image.Image:
        cv2 = import_module("cv2")
        return Image.fromarray(
            cv2.resize(np.array(image), (_WIDTH, _HEIGHT), interpolation=self.interpolation)
        )


class Warped:
    def __call__(self, image: Image.Image) -> Image.Image:
        cv2 = import_module("cv2")
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return Image.fromarray(
            cv2.warpAffine(np.array(image), _MATRIX, image.size, None, flags, _REFLECT_101)
        )


class Turned:
    def __call__(self, image: Image.Image) -> Image.Image:
        cv2 = import_module("cv2")
        hsv = cv2.cvtColor(np.array(image), cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0] + _TURN) % 180
        return Image.fromarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


@register(f"{__name__}.Resized")
def _resized(step: Any, spec: InputSpec) -> Action:
    filter = filter_of(step.interpolation, spec.channels)
    return lambda batch, rng: batch.resample(np.array([[_HEIGHT], [_WIDTH]]), filter)


@register(f"{__name__}.Warped")
def _warped(step: Any, spec: InputSpec) -> Action:
    fixed_point = warps_in_fixed_point(_REFLECT_101, spec.channels)

    def warp(batch: Lowering, rng: BatchRNG) -> None:
        numbers = np.tile(_MATRIX.ravel(), (len(rng.keys), 1))
        batch.add_inplace(WarpAffine(batch.among(), numbers, True, Border.REFLECT, (0, 0, 0), fixed_point))

    return warp


@register(f"{__name__}.Turned")
def _turned(step: Any, spec: InputSpec) -> Action:
    return lambda batch, rng: batch.add_inplace(
        ShiftHSV(batch.among(), np.tile((_TURN, 0.0, 0.0), (len(rng.keys), 1)))
    )
