"""Rules for the steps that write a constant or noise into an image."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.inplace_ops import Patch
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, is_v2, register, sometimes
from ..self_check import RELEASE
from ..specs import InputSpec
from .settings import backend, number_range, per_channel

_ATTEMPTS = 10


@register(v1.RandomErasing, v2.RandomErasing)
def _erasing(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)
    if spec.type == "pil" and not is_v2(step):
        raise NoRule("v1 erases tensors only")
    scale, ratios = number_range(step.scale, 0), number_range(step.ratio, 1e-30)
    log_ratios = step._log_ratio.tolist() if is_v2(step) else [*map(math.log, ratios)]
    noisy = step.value is None or isinstance(step.value, str)
    values = per_channel(0 if noisy else step.value, spec, "value", lambda value: isinstance(value, Real))
    means = tuple(map(float, values))

    def erase(batch: Lowering, rng: BatchRNG) -> None:
        found, numbers = draw_erasures(batch.size, scale, log_ratios, rng)
        batch.add_inplace(Patch(found, numbers, means, float(noisy)))
        batch.forget_info(found)

    return sometimes(step.p, erase)


def draw_erasures(
    sizes: np.ndarray, scale: Any, log_ratios: Any, rng: BatchRNG
) -> tuple[np.ndarray, np.ndarray]:
    """Return which samples found a box that fits, and the numbers of their `Patch`."""
    (least, most), (low, high), numbers = scale, log_ratios, rng.uniform(2 + 2 * _ATTEMPTS)
    area = sizes[0] * sizes[1] * (least + (most - least) * numbers[2::2])
    aspect = np.exp(low + (high - low) * numbers[3::2])
    attempts = np.rint(np.sqrt((area * aspect, area / aspect)))
    fits = np.all(attempts < sizes[:, None], axis=0)
    box = attempts[:, fits.argmax(axis=0), np.arange(sizes.shape[1])]
    corner = np.floor(numbers[:2] * (sizes - box + 1))
    return fits.any(axis=0), np.vstack((corner, box, rng.of("noise").noise_keys())).T


@register(v2.GaussianNoise)
def _noise(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)
    if not spec.is_tensor:
        raise NoRule("its input is not a tensor")
    if spec.dtype == torch.uint8 and RELEASE < (0, 24):
        raise NoRule("this release of torchvision adds noise only to floats")
    (mean, _), (sigma, _) = number_range([step.mean] * 2), number_range([step.sigma] * 2, 0)
    white = 255 if spec.dtype == torch.uint8 else 1
    means = (mean * white,) * spec.channels

    def add(batch: Lowering, rng: BatchRNG) -> None:
        numbers = np.vstack((0.0 * batch.size, batch.size, rng.noise_keys())).T
        batch.add_inplace(
            Patch(batch.among(), numbers, means, sigma * white, adds=True, clips=bool(step.clip))
        )

    return add
