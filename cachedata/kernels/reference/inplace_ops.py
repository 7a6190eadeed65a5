"""The in-place ops in torch ops. The chosen samples are read as one batch, and written back."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.nn.functional import avg_pool2d

from ..blends import Blend
from ..elastic import Elastic
from ..inplace_ops import Backend, Blur, BoxBlur, Colour, InPlaceOp, Lookup, Patch, Sharpen, Warp
from ..opencv_ops import ShiftHSV, WarpAffine
from ..param_buffer import Kernel, ParamBuffer
from ..primitives import Images, Window
from . import kernel_set
from .colour import blend_, prepare_colour
from .elastic import prepare_elastic
from .noise import deviates
from .opencv import prepare_shift_hsv, prepare_warp_affine
from .warp import prepare_warp

Tensor = torch.Tensor
#: From NCHW to NCHW. Smaller images come padded with their last row and column, and that part of the result
#: is not used.
_BatchFunction = Callable[[Tensor], Tensor]


def prepare_inplace(images: Images, op: InPlaceOp, params: ParamBuffer, most: int | None = None) -> Kernel:
    """Return a kernel, as `prepare_window` does, whose source and target are the same memory."""
    window, chosen = Window.copy_of(images.sizes, images.data.dtype), np.flatnonzero(op.chosen)
    if isinstance(op, Colour) and images.shape:
        return _colour_in_place(images, op, kernel_set.groups(window, most), params)
    groups = []
    for group in kernel_set.groups(window.part(chosen), most):
        members = chosen[group]
        sizes = images.sizes[:, members]
        read, write = _reader(images, window, members, params), kernel_set.writer(images, members, params)
        change = _PREPARE[type(op)](op.part(members), sizes, window.dtype, params)
        repad = _picker([np.minimum(np.arange(s.max()), s[:, None] - 1) for s in sizes], params)
        groups.append((read, change, repad if (sizes != sizes[:, :1]).any() else None, write))

    @torch.inference_mode()
    def run(data: Tensor, target: Tensor) -> None:
        for read, change, repad, write in groups:
            batch = change(read(data))
            write(target, repad(batch) if repad else batch, None)

    return run


def _colour_in_place(images: Images, op: Colour, groups: Iterable[np.ndarray], params: ParamBuffer) -> Kernel:
    # Each slot picks its own samples, so images of one size need not be read out first.
    spans = [slice(int(members[0]), int(members[-1]) + 1) for members in groups]
    changes = [
        prepare_colour(op.part(span), images.sizes[:, span], images.data.dtype, params) for span in spans
    ]

    @torch.inference_mode()
    def run(data: Tensor, target: Tensor) -> None:
        for span, change in zip(spans, changes, strict=True):
            change(images.stacked(data)[span])

    return run


def _reader(images: Images, window: Window, members: np.ndarray, params: ParamBuffer) -> _BatchFunction:
    if images.shape:
        offset = params.add(members)
        return lambda data: images.stacked(data)[params[offset]]
    read = kernel_set.gatherer(images.part(members), window.part(members), params)
    return lambda data: read(data)[0]


def _picker(indices: list[np.ndarray], params: ParamBuffer) -> _BatchFunction:
    """Return a function that takes the given rows and columns of each image."""
    rows, columns = indices
    down, across = params.add(rows[:, None, :, None]), params.add(columns[:, None, None, :])

    def pick(batch: Tensor) -> Tensor:
        count, channels, _, width = batch.shape
        batch = batch.gather(2, params[down].expand(count, channels, -1, width))
        return batch.gather(3, params[across].expand(count, channels, rows.shape[1], -1))

    return pick


def _each(numbers: np.ndarray, dtype: Any, params: ParamBuffer) -> int:
    """Add [batch, k] numbers as k values that broadcast to NCHW."""
    return params.add(numbers.T.astype(dtype)[..., None, None, None])


def _boxes(
    corners: np.ndarray, ends: np.ndarray, sizes: np.ndarray, params: ParamBuffer
) -> Callable[[], Tensor]:
    """Return a function that makes a mask, True in each image's box. The arguments are [2, batch]."""
    rows, columns = (
        params.add((np.arange(sides.max()) >= first[:, None]) & (np.arange(sides.max()) < end[:, None]))
        for first, end, sides in zip(corners, ends, sizes, strict=True)
    )
    return lambda: params[rows][:, None, :, None] & params[columns][:, None, None, :]


def _prepare_blur(op: Blur, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _BatchFunction:
    """Blur by shifted sums. A convolution's precision would follow the caller's autocast and TF32."""
    indices = [np.arange(-r, sides.max() + r) for r, sides in zip(op.radii, sizes, strict=True)]
    mirror = _picker(
        [np.minimum(abs(p), 2 * s[:, None] - 2 - p).clip(0) for p, s in zip(indices, sizes, strict=True)],
        params,
    )
    kernels = [_each(op.numbers[:, axis], np.float32, params) for axis in (0, 1)]

    def run(batch: Tensor) -> Tensor:
        values = mirror(batch).float()
        for dim, radius, offset in zip((2, 3), op.radii, kernels, strict=True):
            shifted = [values.narrow(dim, shift, batch.shape[dim]) for shift in range(2 * radius + 1)]
            weights = params[offset]
            values = weights[0] * shifted[radius]
            for k in range(1, radius + 1):
                values.addcmul_(weights[k], shifted[radius - k] + shifted[radius + k])
        return (values + 0.5).to(dtype) if dtype == torch.uint8 else values

    return run


def _prepare_box_blur(
    op: BoxBlur, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> _BatchFunction:
    """Take each box's sum from the cumulative sums, so that the work does not grow with the radius."""
    boxes, axes = op.boxes(), []
    for axis in (1, 0):
        (radius, weight, side_weight, passes), last = boxes[:, axis].T[..., None], sizes[axis, :, None] - 1
        at = np.minimum(np.arange(last.max() + 1), last)
        pixels = (at + np.array((-radius, radius, -radius - 1, radius + 1))).clip(0, last)
        # The weights of those four pixels. The box's ends stand for what lies past the image too.
        repeats = (radius - at).clip(0) + 1, (at + radius - last).clip(0)
        terms = np.broadcast_arrays(*(weight * n for n in repeats), side_weight, side_weight, weight, passes)
        shape = (-1, len(at), 1, *((1, at.shape[1]) if axis else (at.shape[1], 1)))
        axes.append((2 + axis, params.add(pixels.reshape(shape)), params.add(np.reshape(terms, shape))))

    def run(batch: Tensor) -> Tensor:
        values = batch.long()
        for dim, indices, numbers in axes:
            picks, (*weights, weight, passes) = (
                [p.expand_as(values) for p in params[indices]],
                params[numbers],
            )
            for turn in range(boxes[:, 0, 3].max()):
                sums = values.cumsum(dim)
                total = (sums.gather(dim, picks[1]) - sums.gather(dim, picks[0])) * weight + 2**23
                for pick, own in zip(picks, weights, strict=True):
                    total.addcmul_(values.gather(dim, pick), own)
                values = torch.where(passes > turn, total >> 24, values)
        return values.to(dtype)

    return run


def _prepare_lookup(op: Lookup, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _BatchFunction:
    tables = params.add(op.numbers.astype(np.uint8))
    return lambda batch: params[tables].gather(2, batch.long().flatten(2)).view(batch.shape)


def _prepare_sharpen(
    op: Sharpen, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> _BatchFunction:
    numbers = _each(np.column_stack((op.numbers, 1 - op.numbers)), np.float32, params)
    inner = _boxes(np.ones_like(sizes), sizes - 1, sizes, params)

    def run(batch: Tensor) -> Tensor:
        (share, rest), colours = params[numbers], batch[:, : op.colours]
        pixels = colours.float()
        smooth = avg_pool2d(pixels, 3, 1, 1, divisor_override=13).add_(pixels, alpha=4 / 13)
        smooth = torch.where(inner(), smooth.round_() if dtype == torch.uint8 else smooth, pixels)
        if op.backend == Backend.V2:
            pixels.addcmul_(rest, smooth - pixels)
        else:
            blend_(pixels, smooth, share, rest, op.backend)
        colours.copy_(pixels.clamp_(0, 255 if dtype == torch.uint8 else 1))
        return batch

    return run


def _prepare_patch(op: Patch, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _BatchFunction:
    corners, extents = op.numbers.T[:2], op.numbers.T[2:4]
    inside = _boxes(corners, corners + extents, sizes, params)
    numbers = _each(np.column_stack((op.numbers[:, 4:6], *sizes)), np.int64, params)
    term, factor = (op.numbers[:, 6:] if op.numbers.shape[1] > 6 else np.array([[0, 1]])).T[..., None]
    means, sigmas = (
        params.add(own.astype(np.float32)[..., None, None]) for own in (term + op.means, factor * op.sigma)
    )
    counting = params.add(np.arange(max(sizes.max(), len(op.means))))

    def run(batch: Tensor) -> Tensor:
        value = params[means]
        if op.sigma:
            key, other_key, rows, columns = params[numbers]
            c, y, x = (params[counting][:side] for side in batch.shape[1:])
            indices = x.addcmul(y[:, None].addcmul(c[:, None, None], rows), columns)
            value = value + deviates(indices, key, other_key) * params[sigmas]
        value = value.long() if dtype == torch.uint8 else value
        value = batch + value if op.adds else value
        value = value.clamp(0, 255 if dtype == torch.uint8 else 1) if op.clips else value
        return torch.where(inside(), value.to(dtype), batch)

    return run


def _prepare_blend(op: Blend, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer) -> _BatchFunction:
    weights = _each(op.numbers, np.float32, params)

    def run(batch: Tensor) -> Tensor:
        groups = batch.chunk(op.numbers.shape[1], dim=1)
        groups[0].copy_(reduce(torch.add, map(torch.mul, groups, params[weights])))
        return batch

    return run


_PREPARE: dict[type, Callable[[Any, np.ndarray, torch.dtype, ParamBuffer], _BatchFunction]] = {
    Colour: prepare_colour,
    Warp: prepare_warp,
    Blur: _prepare_blur,
    BoxBlur: _prepare_box_blur,
    Lookup: _prepare_lookup,
    Sharpen: _prepare_sharpen,
    Patch: _prepare_patch,
    WarpAffine: prepare_warp_affine,
    ShiftHSV: prepare_shift_hsv,
    Blend: _prepare_blend,
    Elastic: prepare_elastic,
}
