"""`WarpAffine` and `ShiftHSV` in torch ops."""

from collections.abc import Callable

import numpy as np
import torch

from ..opencv_ops import ShiftHSV, WarpAffine
from ..param_buffer import ParamBuffer
from ..primitives import Border

Tensor = torch.Tensor


def prepare_warp_affine(
    op: WarpAffine, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> Callable[[Tensor], Tensor]:
    """Positions are [batch, (x, y), row, column], so one operation serves both axes."""
    slopes, climbs, starts = op.numbers.reshape(-1, 2, 3).transpose(2, 0, 1)[..., None, None]
    terms = slopes * np.arange(sizes[1].max()), climbs * np.arange(sizes[0].max())[:, None] + starts
    across, down = (params.add(np.rint(term * 1024) / 1024 if op.fixed_point else term) for term in terms)
    last, half = sizes[::-1].T[..., None, None] - 1.0, 0.5 * (op.border == Border.SYMMETRIC)
    limits = params.add(np.array((0 * last, last, np.maximum(2 * (last + 2 * half), 1))))
    fill = params.add(torch.tensor(op.fill, dtype=torch.float64, device="cpu").to(dtype).view(-1, 1, 1))

    def run(batch: Tensor) -> Tensor:
        (zero, last, period), points = params[limits], params[across] + params[down]

        def fetch(pixels: Tensor) -> Tensor:
            nearest = pixels.clamp(zero, last)
            column, row = nearest.long().split(1, dim=1)
            index = column.add(row, alpha=batch.shape[3]).expand_as(batch)
            values = batch.flatten(2).gather(2, index.flatten(2)).view_as(batch)
            if op.border != Border.CONSTANT:
                return values
            return torch.where((pixels != nearest).any(1, keepdim=True), params[fill], values)

        if op.fixed_point or not op.bilinear:
            steps = 32 if op.bilinear else 1
            points = (points * steps + 0.5).floor_() / steps
        if op.border >= Border.REFLECT:
            points = (points + half - period * ((points + half) / period).round_()).abs_() - half
        if not op.bilinear:
            return fetch(points)
        first = points.floor()
        right, below = (points - first).float().split(1, dim=1)
        x, y = params[axes]
        a, b, c, d = (fetch(pixels).float() for pixels in (first, first + x, first + y, first + 1))
        upper, lower = a.addcmul(b - a, right), c.addcmul(d - c, right)
        return upper.addcmul_(lower - upper, below).add_(0.5).to(dtype)

    axes = params.add(np.eye(2)[..., None, None])
    return run


def prepare_shift_hsv(
    op: ShiftHSV, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> Callable[[Tensor], Tensor]:
    shifts = params.add(op.numbers.T.astype(np.int64)[..., None, None, None])
    starts = params.add(np.array((150, 90, 30)).reshape(3, 1, 1))

    def quotient(value: Tensor, scale: int, divisor: Tensor) -> Tensor:
        divisor = divisor.clamp(min=1)
        return (value * ((divisor // 2 + (scale << 12)) // divisor) + 2048) >> 12

    def run(batch: Tensor) -> Tensor:
        (turn, saturate, brighten), pixels = params[shifts], batch.long()
        (r, g, b), (low, high) = pixels.split(1, dim=1), pixels.aminmax(dim=1, keepdim=True)
        span = high - low
        lean = torch.where(high == r, g - b, torch.where(high == g, b - r + 2 * span, r - g + 4 * span))
        phases = (quotient(lean, 30, span) + turn + params[starts]) % 180
        saturation, value = quotient(span, 255, high), (high + brighten).clamp_(0, 255)
        chroma = value * (saturation + saturate).clamp_(0, 255) * (saturation > 0)
        falls = (60 - (phases - 60).abs_()).clamp_(0, 30)
        return ((value * (30 * 255) - chroma * falls) // (30 * 255)).to(dtype)

    return run
