"""Steps for the primitives whose torchvision transforms cannot be given fixed parameters."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from ...kernels.elastic import Elastic
from ...kernels.inplace_ops import Op
from ...kernels.reference.noise import uniform
from ...transforms.rule import Action, register
from ...transforms.rules.colours import painter
from ...transforms.rules.stencils import gaussian
from ...transforms.specs import InputSpec

_KEYS, _SIGMA, _RADIUS, _SCALE = (12345, 67890), 2.0, 8, 25.0
_WEIGHTS, _BITS = (0.2, 0.5, 0.3), (8, 2, 4)


class Displaced:
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        _, height, width = image.shape
        noise = uniform(torch.arange(2 * height * width), *torch.tensor(_KEYS)).view(1, 2, height, width)
        shifts = F.gaussian_blur(noise, 2 * _RADIUS + 1, _SIGMA).permute(0, 2, 3, 1) * _SCALE
        return F.elastic(image, shifts * 2 / torch.tensor((width, height)))


class Mixed:
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        copies = [weight * F.posterize(image, bits) for weight, bits in zip(_WEIGHTS, _BITS, strict=True)]
        return torch.stack(copies).sum(0).to(image.dtype)


@register(f"{__name__}.Displaced")
def _displaced(step: Any, spec: InputSpec) -> Action:
    weights = gaussian(np.full((2, 2, 1), _SIGMA), np.array([_RADIUS]))
    return lambda batch, rng: batch.add_inplace(
        Elastic(batch.among(), _KEYS * np.ones((len(rng.keys), 1)), weights, (_SCALE, _SCALE), True, None)
    )


@register(f"{__name__}.Mixed")
def _mixed(step: Any, spec: InputSpec) -> Action:
    paint = painter(step, spec, {Op.POSTERIZE})
    return lambda batch, rng: batch.mix(
        np.tile(_WEIGHTS, (len(rng.keys), 1)).T,
        lambda copies: paint(copies, Op.POSTERIZE, np.tile(_BITS, len(rng.keys))),
    )
