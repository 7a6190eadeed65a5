"""`Warp` in torch ops. Positions are [batch, (x, y), row, column], so one operation serves both axes."""

from collections.abc import Callable

import numpy as np
import torch

from ..inplace_ops import Backend, Grid, Interpolation, Warp
from ..param_buffer import ParamBuffer

Tensor = torch.Tensor


def prepare_warp(
    warp: Warp, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> Callable[[Tensor], Tensor]:
    locate, exact = _locator(warp, sizes, params), np.float32 if warp.grid else np.float64
    sides, hard = warp.numbers[:, 10:8:-1].astype(exact), warp.backend == Backend.PIL
    sample = sampler(sides, warp.interpolation, hard, warp.fill, dtype, params)
    return lambda batch: sample(batch, locate())


def sampler(
    sides: np.ndarray,
    interpolation: Interpolation,
    hard: bool,
    colour: tuple[float, ...] | None,
    dtype: torch.dtype,
    params: ParamBuffer,
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return what reads images at positions. `sides` is [batch, (width, height)], in the positions' dtype."""
    sides = sides[..., None, None]
    bounds = params.add(np.array((0 * sides, np.nextafter(sides, 0))))
    fill = params.add(torch.tensor(colour or (0,), device="cpu").to(dtype).view(-1, 1, 1))

    def run(batch: Tensor, points: Tensor) -> Tensor:
        def fetch(column: Tensor, row: Tensor) -> Tensor:
            index = column.add(row, alpha=batch.shape[3]).expand_as(batch)
            return batch.flatten(2).gather(2, index.flatten(2)).view_as(batch)

        def bounded(points: Tensor) -> Tensor:
            return points.clamp(*params[bounds])

        def outside(points: Tensor, nearest: Tensor) -> Tensor:
            return (points != nearest).any(1, keepdim=True)

        if interpolation == Interpolation.NEAREST:
            nearest = bounded(points)
            return torch.where(outside(points, nearest), params[fill], fetch(*nearest.long().split(1, dim=1)))
        first = (points - 0.5).floor_()
        weights = _weights((points - 0.5 - first).float(), interpolation)
        taps = [first + tap for tap in range(1 - len(weights) // 2, 1 + len(weights) // 2)]
        nearest_taps = [bounded(tap).long() for tap in taps]
        if not hard:
            weights = [w * (tap == near) for w, tap, near in zip(weights, taps, nearest_taps, strict=True)]
        total = batch.new_zeros(batch.shape, dtype=torch.float32)
        for rows, down in zip(nearest_taps, weights, strict=True):
            for columns, across in zip(nearest_taps, weights, strict=True):
                values = fetch(columns[:, :1], rows[:, 1:])
                total.addcmul_(values, down[:, 1:] * across[:, :1])
        if hard:  # PIL truncates in float64. The margin keeps float32 from ending just below a whole number.
            total = total.add_(1e-3).clamp_(0, 255).to(dtype)
            return torch.where(outside(points, bounded(points)), params[fill], total)
        if colour is not None:
            across, down = (weights[0] + weights[1]).split(1, dim=1)
            total = (total - params[fill]) * (across * down) + params[fill]
        return total.add_(0.5).to(dtype) if dtype == torch.uint8 else total

    return run


def _weights(share: Tensor, interpolation: Interpolation) -> list[Tensor]:
    """Return the weight of each tap. PIL's warps use the cubic convolution kernel with a = -1."""
    rest = 1 - share
    if interpolation == Interpolation.BILINEAR:
        return [rest, share]
    both = share * rest
    return [-both * rest, rest.addcmul(both, rest), share.addcmul(both, share), -both * share]


def _locator(warp: Warp, sizes: np.ndarray, params: ParamBuffer) -> Callable[[], Tensor]:
    """Return a function that finds each result pixel in the source, or outside if its matrix degenerates."""
    exact = np.float32 if warp.grid else np.float64
    numbers: np.ndarray = warp.numbers.astype(exact)
    matrices, sides, out_sides = numbers[:, :9].reshape(-1, 3, 3), numbers[:, 10:8:-1], numbers[:, :10:-1]
    divides = warp.grid == Grid.PERSPECTIVE or (matrices[:, 2] != (0, 0, 1)).any()
    finite = not (divides or warp.grid) and np.isfinite(matrices).all()
    terms = params.add(matrices[:, : 3 if divides else 2].transpose(2, 0, 1)[..., None, None])
    origins = (1 - out_sides) / 2 if warp.grid == Grid.AFFINE else 0 * sides + (0.5 if warp.grid else 0)
    height, width = sizes.max(axis=1)
    columns = params.add(origins[:, 0, None, None, None] + np.arange(width, dtype=exact))
    rows = params.add(origins[:, 1, None, None, None] + np.arange(height, dtype=exact)[:, None])
    to_pixels = params.add(np.array((0 * sides - 0.5, sides / 2))[..., None, None])

    def locate() -> Tensor:
        (across, down, shift), x, y = params[terms], params[columns], params[rows]
        if warp.grid:
            points = ((x * across).addcmul(y, down) if warp.fused else x * across + y * down) + shift
        else:
            points = shift.addcmul(y, down).addcmul(x, across)
        if divides:
            points = points[:, :2] / points[:, 2:]
        if warp.grid:
            offset, scale = params[to_pixels]
            centred = points - 1 if warp.grid == Grid.PERSPECTIVE else points
            points = offset.addcmul(centred + 1, scale).round_()
        return points if finite else points.nan_to_num_(-2, -2, -2)

    return locate
