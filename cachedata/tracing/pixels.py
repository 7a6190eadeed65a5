"""What a plan's steps mean for `short_side`: which set an image's size, and which count its pixels."""

from collections.abc import Iterator
from typing import Any

from ..transforms.adapters import unwrapped
from .plan import Cut, Plan

# By class name, which torchvision's two versions and albumentations mostly share.
_RESIZES = {
    *("Resize", "RandomResizedCrop", "RandomResize", "RandomShortestSize", "ScaleJitter"),
    *("LongestMaxSize", "SmallestMaxSize", "RandomSizedBBoxSafeCrop"),
}
_CROPS = {"RandomCrop", "CenterCrop", "FiveCrop", "TenCrop", "Crop", "CropNonEmptyMaskIfExists"}
_IN_PIXELS = _CROPS | {
    *("Pad", "PadIfNeeded", "CropAndPad", "RandomSizedCrop", "ElasticTransform"),
    *("GaussianBlur", "Blur", "MedianBlur", "MotionBlur", "TrivialAugmentWide"),
}


def sized_already(plan: Plan) -> str | None:
    """Name a cached step that sets the output's size, if any. Storing less would change the batch's shape."""
    for cut in plan.values():
        if not any(_is(step.function, _RESIZES) for step in cut.live):
            for step in reversed(cut.cached):
                if _is(step.function, _RESIZES | _CROPS):
                    return step.name
    return None


def measured_in_pixels(plan: Plan, short_side: int) -> list[str]:
    """Return the names of the live steps whose effect depends on the size of the stored image."""
    return list(dict.fromkeys(name for cut in plan.values() for name in _measured(cut, short_side)))


def _measured(cut: Cut, short_side: int) -> Iterator[str]:
    for step in cut.live:
        yield from (type(part).__name__ for part in _parts(step.function) if _is(part, _IN_PIXELS))
        if _is(step.function, _RESIZES):
            size: Any = getattr(step.function, "size", None) or 0
            if _is(step.function, {"Resize"}) and (size if type(size) is int else min(size)) > short_side:
                yield step.name
            return


def _is(step: Any, names: set[str]) -> bool:
    return any(cls.__name__ in names for cls in type(unwrapped(step)).__mro__)


def _parts(step: Any) -> Iterator[Any]:
    yield (step := unwrapped(step))
    if hasattr(held := getattr(step, "transforms", ()), "__len__"):
        for child in held:
            yield from _parts(child)
