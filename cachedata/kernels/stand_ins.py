"""What runs a stage while its loop is being compiled. It gives the loop's own bits, or there is none.

The torch ops do so wherever both are exact. For resampling and warping, numpy repeats the loops' arithmetic.
`tests/kernels/test_stand_ins.py` fails if the two ever part.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from . import finishes
from .cpu.bicubic import FEWEST_BITS, MOST_BITS
from .cpu.kernel_set import in_fixed_point
from .inplace_ops import Backend, Colour, Interpolation, Op, Patch, Sharpen, Warp
from .primitives import SUPPORTS, Filter, Window
from .stages import Stage, alone, pixels_of

_EXACT_OPS = (
    *(Op.NONE, Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.GREY),
    *(Op.POSTERIZE, Op.SOLARIZE, Op.AUTOCONTRAST, Op.EQUALIZE),
)
#: The torch ops hold an image's area in a float32.
_LARGEST_AREA = 1 << 24
#: The bits of a float64 that a float32 lacks, and their value halfway between two float32s.
_EXTRA, _HALFWAY = (1 << 29) - 1, 1 << 28


def can_stand_in(stage: Stage) -> bool:
    """This is asked for every launch, so what depends on the samples is left to `stand_in`."""
    work, is_bytes = stage.work, stage.source.data.dtype == torch.uint8
    if isinstance(work, Window):
        if work.filter == Filter.NONE:
            return is_bytes or not work.finish
        return is_bytes and work.filter in (Filter.BILINEAR, Filter.BICUBIC) and _fuses()
    if isinstance(work, Colour | Sharpen):
        return is_bytes and work.backend == Backend.PIL
    if isinstance(work, Warp):
        return is_bytes and work.interpolation == Interpolation.NEAREST and not work.grid
    return isinstance(work, Patch) and not work.sigma and not work.adds


def stand_in(
    stage: Stage, torch_ops: Callable[[Stage], None], loop: Callable[[int, int], None], first: int, last: int
) -> None:
    """Run some of a stage's samples, whose output is packed. What has no stand-in waits for `loop`."""
    span = slice(first, last)
    source, work, out = stage.source.part(span), stage.work.part(span), alone(stage.out.part(span))
    if isinstance(work, Window) and work.filter.blends:
        for index in range(len(out)):
            _resample(pixels_of(source, index), work.part(slice(index, index + 1)), pixels_of(out, index))
    elif isinstance(work, Warp):
        for index in np.flatnonzero(work.chosen).tolist():
            _warp(pixels_of(out, index).numpy(), work.numbers[index], work.fill)
    elif isinstance(work, Colour) and not (
        np.isin(work.numbers[..., 0], _EXACT_OPS).all() and out.sizes.prod(axis=0).max() <= _LARGEST_AREA
    ):
        loop(first, last)
    elif out.data.numel():
        torch_ops(Stage(source if isinstance(work, Window) else out, work, out))


@cache
def _fuses() -> bool:
    """Return whether the loops round once for a product and a sum."""
    from numba.core.registry import cpu_target

    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+fma" in features.split(",")


@torch.inference_mode()
def _resample(source: torch.Tensor, window: Window, out: torch.Tensor) -> None:
    if not out.numel():
        return
    (top, left), (height, width) = window.geometry[:2, :, 0]
    box = source.numpy()[:, top : top + height, left : left + width].transpose(1, 0, 2)
    blend = _blend_in_fixed_point if in_fixed_point(window, source.dtype).any() else _blend
    wide = blend(
        np.ascontiguousarray(blend(np.ascontiguousarray(box), window, 0).transpose(2, 1, 0)), window, 1
    )
    levels = torch.from_numpy(wide.clip(0, 255).astype(np.uint8)).permute(1, 2, 0)
    if window.finish:
        table = finishes.table(window.finish, len(levels))
        levels = table.gather(1, levels.flatten(1).long()).view(levels.shape)
    out.copy_(levels)


def _taps(window: Window, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's source pixels and their weights in any scale, as the loops work them out."""
    _, extent, scaled, origin, step, size = window.geometry[:, axis, 0].tolist()
    ratio = extent / scaled
    stretch = max(ratio, 1.0)
    reach = 0.5 if extent == scaled else stretch * SUPPORTS[window.filter]
    centres = (origin + step * np.arange(size)[:, None] + 0.5) * ratio
    pixels = np.maximum((centres - reach + 0.5).astype(int), 0) + np.arange(
        min(int(np.ceil(2 * reach)), extent)
    )
    x = abs(pixels + 0.5 - centres) * (1 / stretch)
    if window.filter == Filter.BILINEAR:
        weights = np.maximum(1 - x, 0)
    else:
        far = np.minimum(((2.5 - 0.5 * x) * x - 4) * x + 2, 0)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    weights *= pixels < np.minimum((centres + reach + 0.5).astype(int), extent)
    return np.minimum(pixels, extent - 1), weights


def _blend_in_fixed_point(rows: np.ndarray, window: Window, axis: int) -> np.ndarray:
    (pixels, weights), (extent, scaled) = _taps(window, axis), window.geometry[1:3, axis, 0].tolist()
    bits = min(FEWEST_BITS + max(extent // scaled, 1).bit_length() - 1, MOST_BITS)
    weights = np.rint(weights * ((1 << bits) / weights.cumsum(axis=1)[:, -1:])).astype(np.int32)
    terms = (rows[picks] * shares[:, None, None] for picks, shares in zip(pixels.T, weights.T, strict=True))
    return sum(terms, np.array(1 << (bits - 1), np.int32)) >> bits


def _blend(rows: np.ndarray, window: Window, axis: int) -> np.ndarray:
    pixels, weights = _taps(window, axis)
    weights = weights.astype(np.float32) * (1 / weights.cumsum(axis=1)[:, -1:]).astype(np.float32)
    total = np.full((len(pixels), *rows.shape[1:]), 0.5 * axis, np.float32)
    for picks, shares in zip(pixels.T, weights.T, strict=True):
        total = fused(rows[picks], shares[:, None, None], total)
    return total


def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return `a * b + c` in float32, rounded once. `c` has the result's shape."""
    product = a * b.astype(np.float64)
    total = product + c
    # The product is exact. A sum that was rounded onto a tie moves off it, towards the true one.
    ties = np.flatnonzero(total.view(np.int64) & _EXTRA == _HALFWAY)
    x, y, tie = (array.reshape(-1)[ties] for array in (product, c, total))
    lost = (x - (tie - (tie - x))) + (y - (tie - x))
    total.reshape(-1)[ties] = np.nextafter(tie, tie + np.sign(lost) * abs(tie))
    return total.astype(np.float32)


def _warp(image: np.ndarray, m: np.ndarray, fill: tuple[float, ...] | None) -> None:
    """Warp by nearest neighbours in place, as `cpu.warp` does without a grid."""
    height, width, out_height, out_width = m[9:13].astype(int)
    if not min(height, width, out_height, out_width):
        return
    frame = np.empty((len(image), height + 2, width + 2), np.uint8)
    frame[:] = np.array(fill or (0,)).astype(np.uint8)[:, None, None]
    frame[:, 1:-1, 1:-1] = image[:, :height, :width]
    x, y = np.arange(float(out_width)), np.arange(float(out_height))[:, None]
    with np.errstate(all="ignore"):
        columns, rows, depth = (m[at] * x + (m[at + 1] * y + m[at + 2]) for at in (0, 3, 6))
        rows, columns = (
            (np.fmin(np.fmax(positions / depth, -1), side) + 1).astype(int)
            for positions, side in ((rows, height), (columns, width))
        )
    image[:, :out_height, :out_width] = frame[:, rows, columns]
