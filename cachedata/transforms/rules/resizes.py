"""Rules for the steps that resample."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.primitives import Filter
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, is_v2, register
from ..specs import InputSpec
from .crops import size_column
from .settings import interpolation, require_image

_PIL_VERSION = tuple(int(part) for part in PIL.__version__.split(".")[:2])
_ATTEMPTS = 10


@register(v1.Resize, v2.Resize, targets=True)
def _resize(step: Any, spec: InputSpec) -> Action:
    resample, longest = resampler(step, spec), step.max_size
    size = [step.size] if isinstance(step.size, int) else step.size
    if size is not None and len(size) == 2 and longest is None:
        exact = size_column(size)
        return lambda batch, rng: resample(batch, exact)
    shortest = None if size is None else size_column([*size, *size])[0, 0]
    if shortest is not None and longest is not None and longest <= shortest:
        raise NoRule("its max_size is not larger than its size")
    return lambda batch, rng: resample(batch, _by_sides(batch, shortest, longest))


def _by_sides(batch: Lowering, shortest: int | np.ndarray | None, longest: int | None) -> np.ndarray:
    batch.require(batch.size > 0, "an empty image ({size}) cannot be resized")
    short, long = batch.size.min(axis=0), batch.size.max(axis=0)
    if shortest is not None:
        short, long = np.full_like(short, shortest), shortest * long // short
    if longest is not None:
        capped = (long > longest) | (shortest is None)
        short, long = np.where(capped, longest * short // long, short), np.where(capped, longest, long)
    return np.where(batch.size[1] <= batch.size[0], (long, short), (short, long))


@register(v2.RandomResize, targets=True)
def _random_resize(step: Any, spec: InputSpec) -> Action:
    resample, least, most = resampler(step, spec), step.min_size, step.max_size
    if not 0 < least < most:
        raise NoRule("its sizes are not a range of positive numbers")
    return lambda batch, rng: resample(batch, _by_sides(batch, least + rng.below(most - least), None))


@register(v2.RandomShortestSize, targets=True)
def _shortest_size(step: Any, spec: InputSpec) -> Action:
    resample, choices = resampler(step, spec), np.array(step.min_size)

    def resize(batch: Lowering, rng: BatchRNG) -> None:
        ratio = choices[rng.below(len(choices))] / batch.size.min(axis=0)
        if step.max_size is not None:
            ratio = np.minimum(ratio, step.max_size / batch.size.max(axis=0))
        resample(batch, (batch.size * ratio).astype(np.int64))

    return resize


@register(v2.ScaleJitter, targets=True)
def _scale_jitter(step: Any, spec: InputSpec) -> Action:
    resample, (low, high) = resampler(step, spec), step.scale_range
    target = np.array(step.target_size[::-1])[:, None]

    def resize(batch: Lowering, rng: BatchRNG) -> None:
        scale = low + rng.uniform(1)[0].astype(np.float32) * (high - low)
        ratio = (target / batch.size).min(axis=0).astype(np.float32) * scale
        resample(batch, (batch.size.astype(np.float32) * ratio).astype(np.int64))

    return resize


@register(v1.RandomResizedCrop, v2.RandomResizedCrop, targets=True, copies_pil=True)
def _random_resized_crop(step: Any, spec: InputSpec) -> Action:
    resample, size = resampler(step, spec), size_column(step.size)
    if min(step.scale) < 0 or min(step.ratio) <= 0 or any(r[0] > r[1] for r in (step.scale, step.ratio)):
        raise NoRule("its scale or ratio is not a range of positive numbers")

    def crop(batch: Lowering, rng: BatchRNG) -> None:
        batch.crop(*draw_boxes(batch.size, step.scale, step.ratio, rng))
        resample(batch, size)

    return crop


def draw_boxes(
    sizes: np.ndarray, scale: Any, ratio: Any, rng: BatchRNG, tries: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Draw crops' corners and sizes. A sample takes its first attempt that fits, or else a central box."""
    numbers = rng.uniform(2 + 2 * tries)
    height, width = sizes
    low, high = math.log(ratio[0]), math.log(ratio[1])
    area = height * width * (scale[0] + (scale[1] - scale[0]) * numbers[2::2])
    aspect = np.exp(low + (high - low) * numbers[3::2])
    attempts = np.rint(np.sqrt((area / aspect, area * aspect))).astype(np.int64)
    fits = ((attempts > 0) & (attempts <= sizes[:, None])).all(axis=0)
    box = attempts[:, fits.argmax(axis=0), np.arange(len(height))]
    corner = (numbers[:2] * (sizes - box + 1)).astype(np.int64)
    found = fits.any(axis=0)
    if found.all():
        return corner, box
    if tries < _ATTEMPTS:  # Few samples need more. Their first attempts come out the same again.
        rest = BatchRNG(rng.keys[~found], rng.stream)
        corner[:, ~found], box[:, ~found] = draw_boxes(sizes[:, ~found], scale, ratio, rest, _ATTEMPTS)
        return corner, box
    central = np.minimum(sizes, np.rint((width / ratio[0], height * ratio[1])).astype(np.int64))
    return np.where(found, corner, (sizes - central) // 2), np.where(found, box, central)


def resampler(step: Any, spec: InputSpec) -> Callable[[Lowering, np.ndarray], None]:
    require_image(spec)
    filter = _filter(step, spec)
    if spec.type == "pil":
        return lambda batch, size: pil_resize(batch, size, filter)
    if filter == Filter.BICUBIC and spec.dtype == torch.uint8 and is_v2(step):
        return lambda batch, size: _in_two_passes(batch, size, filter, np.array([False]))
    return lambda batch, size: batch.resample(size, filter)


def pil_resize(batch: Lowering, size: np.ndarray, filter: Filter) -> None:
    """Resize bytes as PIL does, with no regard for alpha."""
    # Rounding and clamping between PIL's passes shows where a filter overshoots. A box's means are often
    # halves, which both passes round up.
    if filter in (Filter.BICUBIC, Filter.LANCZOS, Filter.BOX):
        _in_two_passes(batch, size, filter, _pil_goes_down_first(batch.size, size))
    else:
        batch.resample(size, filter)


def _in_two_passes(batch: Lowering, size: np.ndarray, filter: Filter, down_first: np.ndarray) -> None:
    batch.resample(np.where((down_first, ~down_first), size, batch.size), filter)
    batch.resample(size, filter)


def _pil_goes_down_first(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether Pillow resamples vertically first. That is undocumented, so a test compares the two."""
    lost_rows, lost_columns = before - after
    if _PIL_VERSION >= (13, 0):
        return (lost_rows > 0) & (lost_rows > 2 * lost_columns)
    return (lost_rows > 0) & (before[0] > 100 * before[1]) & (_PIL_VERSION >= (12, 2))


def _filter(step: Any, spec: InputSpec) -> Filter:
    name = interpolation(step)
    if spec.is_target:
        exact = name == "nearest-exact" and not isinstance(step, v2.RandomResizedCrop)
        return Filter.NEAREST_EXACT if exact else Filter.NEAREST_FLOOR
    if name in ("nearest", "nearest-exact"):
        if spec.type == "pil":
            return Filter.NEAREST_PIL
        if spec.dtype == torch.float64:
            raise NoRule("torch breaks ties differently for float64")
        return Filter.NEAREST_FLOOR if name == "nearest" else Filter.NEAREST_EXACT
    if name not in ("bilinear", "bicubic", *(("lanczos", "box", "hamming") if spec.type == "pil" else ())):
        raise NoRule(f"{name} interpolation has no batched rule")
    if spec.is_tensor and not step.antialias:
        raise NoRule("it does not antialias")
    if spec.type == "pil" and spec.channels in (2, 4):
        raise NoRule("PIL weights the colours by alpha")
    return Filter[name.upper()]
