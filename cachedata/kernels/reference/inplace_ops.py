"""The edits in torch ops, on any device. The chosen samples are read as one batch, and written back."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import avg_pool2d

from ..inplace_ops import NOISE_ROUNDS, Backend, Blur, Colour, InPlaceOp, Patch, Sharpen, Warp
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Images, Window
from . import kernel_set as torch_ops
from .colour import blend_, colourer
from .warp import warper

Tensor = torch.Tensor
#: From NCHW to NCHW. Smaller images come padded with their last row and column, and that part of the result
#: is not used.
_Editor = Callable[[Tensor], Tensor]


def prepare(images: Images, edit: InPlaceOp, params: ParamBuffer, most: int | None = None) -> Kernel:
    """As `torch_ops.prepare`. The kernel's source and target are the same memory."""
    window, chosen = Window.copy_of(images.sizes, images.data.dtype), np.flatnonzero(edit.chosen)
    if isinstance(edit, Colour) and images.shape:
        return _colour_in_place(images, edit, torch_ops.groups(window, most), params)
    groups = []
    for group in torch_ops.groups(window.part(chosen), most):
        members = chosen[group]
        sizes = images.sizes[:, members]
        read, write = _reader(images, window, members, params), torch_ops.writer(images, members, params)
        change = _EDITORS[type(edit)](edit.part(members), sizes, window.dtype, params)
        repad = _picker([np.minimum(np.arange(s.max()), s[:, None] - 1) for s in sizes], params)
        groups.append((read, change, repad if (sizes != sizes[:, :1]).any() else None, write))

    @torch.inference_mode()
    def run(data: Tensor, target: Tensor) -> None:
        for read, change, repad, write in groups:
            batch = change(read(data))
            write(target, repad(batch) if repad else batch, None)

    return run


def _colour_in_place(
    images: Images, edit: Colour, groups: Iterable[np.ndarray], params: ParamBuffer
) -> Kernel:
    """Each slot picks its own samples, so images of one size need not be read out first."""
    spans = [slice(int(members[0]), int(members[-1]) + 1) for members in groups]
    changes = [colourer(edit.part(span), images.sizes[:, span], images.data.dtype, params) for span in spans]

    @torch.inference_mode()
    def run(data: Tensor, target: Tensor) -> None:
        for span, change in zip(spans, changes, strict=True):
            change(images.stacked(data)[span])

    return run


def _reader(images: Images, window: Window, members: np.ndarray, params: ParamBuffer) -> _Editor:
    if images.shape:
        ticket = params.add(members)
        return lambda data: images.stacked(data)[params[ticket]]
    read = torch_ops.gatherer(images.part(members), window.part(members), params)
    return lambda data: read(data)[0]


def _picker(places: list[np.ndarray], params: ParamBuffer) -> _Editor:
    """Takes the given rows and columns of each image."""
    rows, columns = places
    down, across = params.add(rows[:, None, :, None]), params.add(columns[:, None, None, :])

    def pick(batch: Tensor) -> Tensor:
        count, channels, _, width = batch.shape
        batch = batch.gather(2, params[down].expand(count, channels, -1, width))
        return batch.gather(3, params[across].expand(count, channels, rows.shape[1], -1))

    return pick


def _each(numbers: np.ndarray, dtype: Any, params: ParamBuffer) -> int:
    """[batch, k] as k values that broadcast to NCHW."""
    return params.add(numbers.T.astype(dtype)[..., None, None, None])


def _boxes(
    corners: np.ndarray, ends: np.ndarray, sizes: np.ndarray, params: ParamBuffer
) -> Callable[[], Tensor]:
    """Makes a mask that is True in each image's box. The arguments are [2, batch]."""
    rows, columns = (
        params.add((np.arange(sides.max()) >= first[:, None]) & (np.arange(sides.max()) < end[:, None]))
        for first, end, sides in zip(corners, ends, sizes, strict=True)
    )
    return lambda: params[rows][:, None, :, None] & params[columns][:, None, None, :]


def _blurrer(edit: Blur, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _Editor:
    """Shifted sums. A convolution's precision would follow the caller's autocast and TF32 settings."""
    places = [np.arange(-r, sides.max() + r) for r, sides in zip(edit.radii, sizes, strict=True)]
    mirror = _picker(
        [np.minimum(abs(p), 2 * s[:, None] - 2 - p).clip(0) for p, s in zip(places, sizes, strict=True)],
        params,
    )
    kernels = [_each(edit.numbers[:, axis], np.float32, params) for axis in (0, 1)]

    def run(batch: Tensor) -> Tensor:
        values = mirror(batch).float()
        for dim, radius, ticket in zip((2, 3), edit.radii, kernels, strict=True):
            shifted = [values.narrow(dim, shift, batch.shape[dim]) for shift in range(2 * radius + 1)]
            weights = params[ticket]
            values = weights[0] * shifted[radius]
            for k in range(1, radius + 1):
                values.addcmul_(weights[k], shifted[radius - k] + shifted[radius + k])
        return (values + 0.5).to(dtype) if dtype == torch.uint8 else values

    return run


def _sharpener(edit: Sharpen, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _Editor:
    numbers = _each(np.column_stack((edit.numbers, 1 - edit.numbers)), np.float32, params)
    inner = _boxes(np.ones_like(sizes), sizes - 1, sizes, params)

    def run(batch: Tensor) -> Tensor:
        (share, rest), colours = params[numbers], batch[:, : edit.colours]
        pixels = colours.float()
        smooth = avg_pool2d(pixels, 3, 1, 1, divisor_override=13).add_(pixels, alpha=4 / 13)
        smooth = torch.where(inner(), smooth.round_() if dtype == torch.uint8 else smooth, pixels)
        if edit.backend == Backend.V2:
            pixels.addcmul_(rest, smooth - pixels)
        else:
            blend_(pixels, smooth, share, rest, edit.backend)
        colours.copy_(pixels.clamp_(0, 255 if dtype == torch.uint8 else 1))
        return batch

    return run


def _patcher(edit: Patch, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _Editor:
    corners, extents = edit.numbers.T[:2], edit.numbers.T[2:4]
    inside = _boxes(corners, corners + extents, sizes, params)
    numbers = _each(np.column_stack((edit.numbers[:, 4:], *sizes)), np.int64, params)
    means = params.add(np.array(edit.means, np.float32).reshape(-1, 1, 1))
    counting = params.add(np.arange(max(sizes.max(), len(edit.means))))

    def run(batch: Tensor) -> Tensor:
        value = params[means]
        if edit.sigma:
            key, other_key, rows, columns = params[numbers]
            c, y, x = (params[counting][:side] for side in batch.shape[1:])
            places = x.addcmul(y[:, None].addcmul(c[:, None, None], rows), columns)
            value = value + _deviates(places, key, other_key) * edit.sigma
        value = value.long() if dtype == torch.uint8 else value
        value = batch + value if edit.adds else value
        value = value.clamp(0, 255 if dtype == torch.uint8 else 1) if edit.clips else value
        return torch.where(inside(), value.to(dtype), batch)

    return run


def _deviates(places: Tensor, key: Tensor, other_key: Tensor) -> Tensor:
    def mixed(x: Tensor, number: int) -> Tensor:
        shift, factor = NOISE_ROUNDS[number]
        return (x ^ (x >> shift)) * factor & 0xFFFFFFFF

    bits = mixed(mixed(((places >> 1) + key) & 0xFFFFFFFF, 0) ^ other_key, 1)
    radius = (-2 * (((bits >> 8) | 1).float() * 2**-24).log()).sqrt()
    angle = ((mixed(bits, 2) ^ 2**31) - 2**31).float() * (math.pi / 2**32)
    return radius * torch.where((places & 1) == 0, angle.sin(), angle.cos() * (1 - ((bits >> 6) & 2)))


_EDITORS: dict[type, Callable[[Any, np.ndarray, torch.dtype, ParamBuffer], _Editor]] = {
    Colour: colourer,
    Warp: warper,
    Blur: _blurrer,
    Sharpen: _sharpener,
    Patch: _patcher,
}
