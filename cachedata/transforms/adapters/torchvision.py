"""Rewrites `weights.transforms()` as a Compose, so that its images are stored before they become floats."""

from typing import Any

import torch
from torchvision import transforms as v1

from . import Adapter

_PRESETS = ("ImageClassification", "SemanticSegmentation", "ObjectDetection")


class ByInput:
    """Two lists of steps, between which the input is converted to a tensor unless it is one already."""

    def __init__(self, before: list[Any], convert: Any, after: list[Any]) -> None:
        self.pil = v1.Compose([*before, convert, *after])
        self.tensor = v1.Compose([*before, *after])

    def __call__(self, img: Any) -> Any:
        return (self.tensor if isinstance(img, torch.Tensor) else self.pil)(img)


def _equivalent(preset: Any) -> ByInput | None:
    """Rewrite a preset, or return None. Like every cut, the result is proved against the preset itself."""
    cls = type(preset)
    if cls.__module__ != "torchvision.transforms._presets" or cls.__name__ not in _PRESETS:
        return None
    before, after = [], [v1.ConvertImageDtype(torch.float32)]
    if size := getattr(preset, "resize_size", None):
        before.append(v1.Resize(size, preset.interpolation, antialias=preset.antialias))
    if size := getattr(preset, "crop_size", None):
        before.append(v1.CenterCrop(size))
    if hasattr(preset, "mean"):
        after.append(v1.Normalize(preset.mean, preset.std))
    return ByInput(before, v1.PILToTensor(), after)


ADAPTER = Adapter(transform_modules=("torchvision.transforms",), equivalent=_equivalent)
