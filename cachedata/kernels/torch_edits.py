"""The edits in torch ops, on any device. The chosen samples are read as one batch, and written back."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import torch_ops
from .cargo import Cargo, Kernel
from .edits import NOISE_ROUNDS, Backend, Blur, Colour, Edit, Grid, Patch, Sharpen, Warp
from .primitives import Images, Window
from .torch_colour import blend, colourer

Tensor = torch.Tensor
#: From NCHW to NCHW. Smaller images come padded with their last row and column, and that part of the result
#: is not used.
_Editor = Callable[[Tensor], Tensor]


def prepare(images: Images, edit: Edit, cargo: Cargo, most: int | None = None) -> Kernel:
    """As `torch_ops.prepare`. The kernel's source and target are the same memory."""
    window, chosen = Window.copy_of(images.sizes, images.data.dtype), np.flatnonzero(edit.chosen)
    groups = []
    for group in torch_ops.groups(window.part(chosen), most):
        members = chosen[group]
        sizes = images.sizes[:, members]
        read, write = _reader(images, window, members, cargo), torch_ops.writer(images, members, cargo)
        change = _EDITORS[type(edit)](edit.part(members), sizes, window.dtype, cargo)
        repad = _picker([np.minimum(np.arange(s.max()), s[:, None] - 1) for s in sizes], cargo)
        groups.append((read, change, repad if (sizes != sizes[:, :1]).any() else None, write))

    @torch.inference_mode()
    def run(data: Tensor, target: Tensor) -> None:
        for read, change, repad, write in groups:
            batch = change(read(data))
            write(target, repad(batch) if repad else batch, None)

    return run


def _reader(images: Images, window: Window, members: np.ndarray, cargo: Cargo) -> _Editor:
    if images.shape:
        ticket = cargo.add(members)
        return lambda data: images.stacked(data)[cargo[ticket]]
    read = torch_ops.gatherer(images.part(members), window.part(members), cargo)
    return lambda data: read(data)[0]


def _picker(places: list[np.ndarray], cargo: Cargo) -> _Editor:
    """Takes the given rows and columns of each image."""
    rows, columns = places
    down, across = cargo.add(rows[:, None, :, None]), cargo.add(columns[:, None, None, :])

    def pick(batch: Tensor) -> Tensor:
        count, channels, _, width = batch.shape
        batch = batch.gather(2, cargo[down].expand(count, channels, -1, width))
        return batch.gather(3, cargo[across].expand(count, channels, rows.shape[1], -1))

    return pick


def _each(numbers: np.ndarray, dtype: Any, cargo: Cargo) -> int:
    """[batch, k] as k values that broadcast to NCHW."""
    return cargo.add(numbers.T.astype(dtype)[..., None, None, None])


def _places(batch: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    y, x = (torch.arange(side, dtype=dtype, device=batch.device) for side in batch.shape[2:])
    return y[:, None], x


def _warper(edit: Warp, sizes: np.ndarray, dtype: torch.dtype, cargo: Cargo) -> _Editor:
    exact = torch.float32 if edit.grid else torch.float64
    numbers = _each(edit.numbers, np.float32 if edit.grid else np.float64, cargo)
    fill = cargo.add(torch.tensor(edit.fill or (0,), device="cpu").to(dtype).view(-1, 1, 1))

    def run(batch: Tensor) -> Tensor:
        *m, height, width, out_height, out_width = cargo[numbers]
        y, x = _places(batch, exact)

        def fetch(row: Tensor, column: Tensor) -> Tensor:
            row, column = (
                p.nan_to_num(0).clamp(min=0).minimum(s - 1) for p, s in ((row, height), (column, width))
            )
            places = row.long() * batch.shape[3] + column.long()
            return batch.flatten(2).gather(2, places.expand_as(batch).flatten(2)).view_as(batch)

        def within(row: Tensor, column: Tensor) -> Tensor:
            return (row >= 0) & (row < height) & (column >= 0) & (column < width)

        if edit.grid:
            centred = edit.grid == Grid.AFFINE
            y, x = (y - (out_height - 1) / 2, x - (out_width - 1) / 2) if centred else (y + 0.5, x + 0.5)
            column, row, depth = (
                ((x * m[k]).addcmul(y, m[k + 1]) if edit.fused else x * m[k] + y * m[k + 1]) + m[k + 2]
                for k in (0, 3, 6)
            )
            column, row = (
                (0 * side - 0.5).addcmul((place if centred else place / depth - 1) + 1, side / 2).round()
                for place, side in ((column, width), (row, height))
            )
        else:
            column, row, depth = (m[k] * x + (m[k + 1] * y + m[k + 2]) for k in (0, 3, 6))
            column, row = column / depth, row / depth
        if not edit.bilinear:
            return torch.where(within(row, column), fetch(row, column), cargo[fill])
        hard, top, left = edit.backend == Backend.PIL, (row - 0.5).floor(), (column - 0.5).floor()
        below, right = ((p - 0.5 - first).nan_to_num(0).float() for p, first in ((row, top), (column, left)))
        total: Any = 0
        shown: Any = within(row, column) if hard else 0
        for r, down in ((top, 1 - below), (top + 1, below)):
            for c, across in ((left, 1 - right), (left + 1, right)):
                weight = down * across if hard else down * across * within(r, c)
                total, shown = total + weight * fetch(r, c), shown if hard else shown + weight
        if hard or edit.fill is not None:
            total = (total - cargo[fill]) * shown + cargo[fill]
        return (total + (1e-3 if hard else 0.5)).to(dtype) if dtype == torch.uint8 else total

    return run


def _blurrer(edit: Blur, sizes: np.ndarray, dtype: torch.dtype, cargo: Cargo) -> _Editor:
    """Shifted sums. A convolution's precision would follow the caller's autocast and TF32 settings."""
    places = [np.arange(-r, sides.max() + r) for r, sides in zip(edit.radii, sizes, strict=True)]
    mirror = _picker(
        [np.minimum(abs(p), 2 * s[:, None] - 2 - p).clip(0) for p, s in zip(places, sizes, strict=True)],
        cargo,
    )
    kernels = [_each(edit.numbers[:, axis], np.float32, cargo) for axis in (0, 1)]

    def run(batch: Tensor) -> Tensor:
        values = mirror(batch).float()
        for dim, radius, ticket in zip((2, 3), edit.radii, kernels, strict=True):
            shifted = [values.narrow(dim, shift, batch.shape[dim]) for shift in range(2 * radius + 1)]
            weights = cargo[ticket]
            values = weights[0] * shifted[radius]
            for k in range(1, radius + 1):
                values.addcmul_(weights[k], shifted[radius - k] + shifted[radius + k])
        return (values + 0.5).to(dtype) if dtype == torch.uint8 else values

    return run


def _sharpener(edit: Sharpen, sizes: np.ndarray, dtype: torch.dtype, cargo: Cargo) -> _Editor:
    numbers = _each(np.column_stack((edit.numbers, 1 - edit.numbers, *(sizes - 1))), np.float32, cargo)

    def run(batch: Tensor) -> Tensor:
        share, rest, last_row, last_column = cargo[numbers]
        pixels, (y, x) = batch[:, : edit.colours].float(), _places(batch, torch.float32)
        columns = pixels.roll(1, 2) + pixels + pixels.roll(-1, 2)
        smooth = (columns.roll(1, 3) + columns + columns.roll(-1, 3) + 4 * pixels) * (1 / 13)
        inner = (y > 0) & (y < last_row) & (x > 0) & (x < last_column)
        smooth = torch.where(inner, smooth.round() if dtype == torch.uint8 else smooth, pixels)
        if edit.backend == Backend.V2:
            result = pixels.addcmul(rest, smooth - pixels)
        else:
            result = blend(pixels, smooth, share, rest, edit.backend)
        batch[:, : edit.colours].copy_(result.clamp(0, 255 if dtype == torch.uint8 else 1))
        return batch

    return run


def _patcher(edit: Patch, sizes: np.ndarray, dtype: torch.dtype, cargo: Cargo) -> _Editor:
    numbers = _each(np.column_stack((edit.numbers, *sizes)), np.int64, cargo)
    means = cargo.add(np.array(edit.means, np.float32).reshape(-1, 1, 1))

    def run(batch: Tensor) -> Tensor:
        top, left, height, width, key, other_key, rows, columns = cargo[numbers]
        value, (y, x) = cargo[means], _places(batch, torch.int64)
        if edit.sigma:
            planes = torch.arange(batch.shape[1], device=batch.device).view(-1, 1, 1)
            value = value + _deviates((planes * rows + y) * columns + x, key, other_key) * edit.sigma
        value = value.long() if dtype == torch.uint8 else value
        value = batch + value if edit.adds else value
        value = value.clamp(0, 255 if dtype == torch.uint8 else 1) if edit.clips else value
        inside = ((y >= top) & (y < top + height)) & ((x >= left) & (x < left + width))
        return torch.where(inside, value.to(dtype), batch)

    return run


def _deviates(places: Tensor, key: Tensor, other_key: Tensor) -> Tensor:
    def mixed(x: Tensor, number: int) -> Tensor:
        shift, factor = NOISE_ROUNDS[number]
        return (x ^ (x >> shift)) * factor & 0xFFFFFFFF

    bits = mixed(mixed(((places >> 1) + key) & 0xFFFFFFFF, 0) ^ other_key, 1)
    radius = (-2 * (((bits >> 8) | 1).float() * 2**-24).log()).sqrt()
    angle = ((mixed(bits, 2) ^ 2**31) - 2**31).float() * (math.pi / 2**32)
    return radius * torch.where((places & 1) == 0, angle.sin(), angle.cos() * (1 - ((bits >> 6) & 2)))


_EDITORS: dict[type, Callable[[Any, np.ndarray, torch.dtype, Cargo], _Editor]] = {
    Colour: colourer,
    Warp: _warper,
    Blur: _blurrer,
    Sharpen: _sharpener,
    Patch: _patcher,
}
