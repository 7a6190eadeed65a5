"""The torch kernel set: batched ops on the source's device. It covers every window, and is the reference."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch

from .primitives import Border, Filter, Images, Window, finished

_CPU_PIXELS = 1 << 18


class _Axis(NamedTuple):
    """One axis of a window. Tensors are int64 [batch, 1], but `places` has one column for each output."""

    start: torch.Tensor
    extent: torch.Tensor
    scaled: torch.Tensor
    places: torch.Tensor
    #: The same geometry on the host, for deciding shapes without waiting for the device.
    host: np.ndarray


def prepare(source: Images, window: Window, out: Images) -> Callable[[int, int], None]:
    """A function that fills in a range of `out`'s samples."""
    return partial(_run, source, window, out)


# Only inference mode may write both ordinary tensors and those that a caller made in inference mode.
@torch.inference_mode()
def _run(source: Images, window: Window, out: Images, first: int, last: int) -> None:
    samples = np.arange(first, last)[window.size[:, first:last].all(axis=0)]
    # A group is padded to its largest member, so one huge photograph gets a group of its own.
    largest = np.maximum(window.size, window.extent if window.filter >= Filter.BILINEAR else 0).max(axis=0)
    groups = np.log2(largest[samples]).astype(int)
    for group in np.unique(groups):
        members = samples[groups == group]
        # On the CPU, temporaries must be small enough for malloc to reuse them, or page faults take over.
        most = max(1, _CPU_PIXELS >> (2 * group)) if source.data.is_cpu else len(members)
        for some in np.split(members, range(most, len(members), most)):
            _write(_compute(source, window, some), out, some)


def _compute(source: Images, window: Window, members: np.ndarray) -> torch.Tensor:
    """NCHW, padded to the largest output."""
    device = source.data.device
    rows, columns = (_axis(window.geometry[:, axis, members], device) for axis in (0, 1))
    offsets, heights, widths = (
        torch.from_numpy(values[members]).to(device).view(-1, 1, 1, 1)
        for values in (source.offsets, *source.sizes)
    )
    channels = torch.arange(source.channels, device=device).view(1, -1, 1, 1)
    corners = offsets + (channels * heights * widths if source.planar else channels)
    pixel = 1 if source.planar else source.channels

    def read(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return source.data[(corners + y[:, None, :, None] * (widths * pixel)) + x[:, None, None, :] * pixel]

    if window.filter >= Filter.BILINEAR:
        return finished(_resample(read, rows, columns, window.filter, source.data.dtype), window.finish)
    batch = finished(read(_locate(rows, window), _locate(columns, window)), window.finish)
    if window.fill is None:
        return batch
    y, x = ((axis.places >= 0) & (axis.places < axis.extent) for axis in (rows, columns))
    colour = window.fill.colour().to(device).view(1, -1, 1, 1)
    return torch.where(y[:, None, :, None] & x[:, None, None, :], batch, colour)


def _axis(host: np.ndarray, device: torch.device) -> _Axis:
    start, extent, scaled, origin, step, size = torch.from_numpy(host).to(device)[:, :, None]
    outputs = torch.arange(int(host[5].max()), device=device).minimum(size - 1)
    return _Axis(start, extent, scaled, origin + step * outputs, host)


def _locate(axis: _Axis, window: Window) -> torch.Tensor:
    places, extent = axis.places, axis.extent
    if window.filter == Filter.NEAREST_PIL:
        # PIL adds the ratio up, and its rounding errors decide ties. A device would add in another order.
        ratios = np.repeat((axis.host[1] / axis.host[2])[:, None], axis.host[2].max(), axis=1)
        ratios[:, 0] /= 2
        places = torch.from_numpy(ratios.cumsum(axis=1).astype(np.int64)).to(places.device).gather(1, places)
    elif window.filter != Filter.NONE:
        centres = places.float() + (0.5 if window.filter == Filter.NEAREST_EXACT else 0)
        places = (centres * (extent.float() / axis.scaled.float())).long()
    elif window.border in (Border.REFLECT, Border.SYMMETRIC):
        repeats_edge = int(window.border == Border.SYMMETRIC)
        period = (2 * (extent - 1 + repeats_edge)).clamp(min=1)
        places = places % period
        places = places.minimum(period - places - repeats_edge)
    return axis.start + places.minimum(extent - 1).clamp(min=0)


def _resample(
    read: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    rows: _Axis,
    columns: _Axis,
    filter: Filter,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Sums over taps instead of multiplying matrices, whose precision autocast and TF32 would change."""
    exact = torch.promote_types(dtype, torch.float32)
    across = torch.arange(int(columns.host[1].max()), device=rows.start.device)
    box = columns.start + across.minimum(columns.extent - 1)
    tall = _total(read(rows.start + y, box) * w[:, None, :, None] for y, w in _taps(rows, filter, exact))
    batch = _total(
        tall.gather(3, x[:, None, None, :].expand(*tall.shape[:3], -1)) * w[:, None, None, :]
        for x, w in _taps(columns, filter, exact)
    )
    return (batch.clamp_(0, 255).add_(0.5) if dtype == torch.uint8 else batch).to(dtype)


def _taps(axis: _Axis, filter: Filter, dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For each tap, every output's source pixel within the box, and its weight."""
    radius = 2 if filter == Filter.BICUBIC else 1
    most = int(np.ceil(2 * radius * max((axis.host[1] / axis.host[2]).max(), 1)))
    ratio = axis.extent.double() / axis.scaled
    stretch = ratio.clamp(min=1)
    reach = torch.where(axis.extent == axis.scaled, 0.5, radius * stretch)
    centres = (axis.places + 0.5) * ratio
    low = (centres - reach + 0.5).long().clamp(min=0)
    high = (centres + reach + 0.5).long().minimum(axis.extent)
    pixels = low + torch.arange(most, device=low.device).view(-1, 1, 1)
    x = (pixels + 0.5 - centres).abs() / stretch
    if filter == Filter.BILINEAR:
        weights = (1 - x).clamp(min=0)
    else:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = weights * (pixels < high)
    return zip(pixels.minimum(high - 1), (weights / weights.sum(dim=0)).to(dtype), strict=True)


def _total(terms: Iterator[torch.Tensor]) -> torch.Tensor:
    return reduce(torch.Tensor.add_, terms)


def _write(batch: torch.Tensor, out: Images, members: np.ndarray) -> None:
    device = batch.device
    sizes = out.sizes[:, members]
    offsets = torch.from_numpy(out.offsets[members]).to(device)
    if (sizes == sizes[:, :1]).all():
        flat = (batch if out.planar else batch.permute(0, 2, 3, 1)).flatten(1)
        if len(members) == len(out):
            out.data.view_as(flat).copy_(flat)
        else:
            out.data[offsets[:, None] + torch.arange(flat.shape[1], device=device)] = flat
        return
    # The padding repeats each image's last row and column, so it may safely land on them again.
    heights, widths = torch.from_numpy(sizes).to(device).view(2, -1, 1, 1, 1)
    channels, y, x = (torch.arange(count, device=device) for count in batch.shape[1:])
    channels = channels.view(1, -1, 1, 1)
    pixels = y.view(-1, 1).minimum(heights - 1) * widths + x.minimum(widths - 1)
    places = channels * heights * widths + pixels if out.planar else channels + pixels * out.channels
    out.data[offsets.view(-1, 1, 1, 1) + places] = batch
