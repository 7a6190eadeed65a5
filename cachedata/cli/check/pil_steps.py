"""Steps for the primitives that follow a call of PIL's which no torchvision transform makes."""

from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from ...kernels.inplace_ops import Lookup
from ...transforms.rule import Action, register
from ...transforms.rules.stencils import pil_blur
from ...transforms.specs import InputSpec

_RADII = 1.3, 6.0
_TABLES = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint8)


class Filtered:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(_RADII[::-1]))


class LookedUp:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.point(_TABLES.ravel().tolist())


@register(f"{__name__}.Filtered")
def _filtered(step: Any, spec: InputSpec) -> Action:
    return lambda batch, rng: pil_blur(batch, np.array(_RADII)[:, None], gaussian=True)


@register(f"{__name__}.LookedUp")
def _looked_up(step: Any, spec: InputSpec) -> Action:
    return lambda batch, rng: batch.add_inplace(
        Lookup(batch.among(), np.tile(_TABLES, (len(rng.keys), 1, 1)))
    )
