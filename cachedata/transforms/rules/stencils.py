"""Rules for the steps that mix each pixel with its neighbours."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.inplace_ops import Blur, BoxBlur, Sharpen
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, register, sometimes
from ..specs import InputSpec
from .colours import colours_of
from .settings import backend, number_range

#: PIL's Gaussian blur is so many box blurs.
_PASSES = 3


@register(v1.GaussianBlur, v2.GaussianBlur)
def _blur(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)
    sigmas, sides = number_range(step.sigma, 1e-30), step.kernel_size
    if len(sides) != 2 or not all(type(side) is int and side > 0 and side % 2 for side in sides):
        raise NoRule("its kernel size is not two odd numbers")
    radii = np.array(sides[::-1])[:, None] // 2

    def blur(batch: Lowering, rng: BatchRNG) -> None:
        batch.require(radii < batch.size, "the kernel is too large to mirror the image ({size})")
        weights = gaussian(rng.between(*sigmas)[:, None, None], radii)
        batch.add_inplace(Blur(batch.among(), weights, (sides[1] // 2, sides[0] // 2)))
        batch.forget_info()

    return blur


def gaussian(sigmas: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return halves of kernels. The last axis of both arguments has length 1, and becomes the distance."""
    distances = np.arange(radii.max() + 1)
    weights = np.exp(-0.5 * (distances / sigmas) ** 2) * (distances <= radii)
    return weights / (2 * weights.sum(axis=-1, keepdims=True) - 1)


def pil_blur(batch: Lowering, radii: np.ndarray, gaussian: bool) -> None:
    """Blur bytes as `ImageFilter.GaussianBlur` or `ImageFilter.BoxBlur` does with these radii."""
    chosen = batch.among()
    radii = np.where(chosen, radii, np.zeros((2, 1))).astype(np.float32)
    radii = _box_radii(radii) if gaussian else radii
    batch.require((radii >= 0) & (radii < 2**30), "the radius of its blur is negative, or far too large")
    passes = np.full(len(chosen), _PASSES if gaussian else 1)
    batch.add_inplace(BoxBlur(chosen & radii.any(axis=0), np.vstack((radii, passes), dtype=np.float64).T))


def _box_radii(sigmas: np.ndarray) -> np.ndarray:
    """Return the radii of the boxes whose passes have this deviation (Gwosdek et al., 2011), in float32."""
    variance = sigmas * sigmas / _PASSES
    whole = (np.sqrt(12 * variance.astype(np.float64) + 1).astype(np.float32) - 1) // 2
    return whole + (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (
        6 * (variance - (whole + 1) ** 2)
    )


def sharpener(step: Any, spec: InputSpec) -> Callable[[Lowering, float | np.ndarray], None]:
    arithmetic, colours = backend(step, spec), colours_of(spec)
    if colours not in (1, 3):
        raise NoRule(f"it does not take images of {spec.channels} channels")

    def sharpen(batch: Lowering, factors: float | np.ndarray) -> None:
        large = batch.size.min(axis=0) > 2
        batch.add_inplace(Sharpen(large, factors + np.zeros(len(large)), arithmetic, colours))

    return sharpen


@register(v1.RandomAdjustSharpness, v2.RandomAdjustSharpness)
def _sharpness(step: Any, spec: InputSpec) -> Action:
    sharpen, (factor, _) = sharpener(step, spec), number_range([step.sharpness_factor] * 2, 0)
    return sometimes(step.p, lambda batch, rng: sharpen(batch, factor))
