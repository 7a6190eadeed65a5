"""`Colour` in torch ops. In each slot of the program, an operation runs on just the samples that drew it."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..inplace_ops import GREY_WEIGHTS, TO_BYTES, Backend, Colour, Op
from ..param_buffer import ParamBuffer

Tensor = torch.Tensor

#: The order in which a slot's samples are read. Those up to `_LAST_CLAMPED` may leave the range of levels.
_ORDER = (
    *(Op.CONTRAST, Op.SATURATION, Op.BRIGHTNESS, Op.AUTOCONTRAST, Op.EQUALIZE),
    *(Op.HUE, Op.GREY, Op.POSTERIZE, Op.SOLARIZE, Op.SOLARIZE_ADD, Op.NONE),
)
_LAST_CLAMPED = Op.EQUALIZE
_RANKS = np.argsort(_ORDER)


class _Samples(NamedTuple):
    """Some samples' pixels, which an operation changes in place: float32 NCHW, in their own dtype's scale."""

    pixels: Tensor
    #: Each [n, 1, 1, 1]: the amount, and what follows from it.
    amount: Tensor
    rest: Tensor
    area: Tensor
    #: True inside the image and False in its padding, if there is any.
    inside: Tensor | None
    backend: Backend
    is_bytes: bool
    constants: "_Constants"

    @property
    def white(self) -> float:
        return 255.0 if self.is_bytes else 1.0

    def part(self, start: int, end: int) -> "_Samples":
        inside = None if self.inside is None else self.inside[start:end]
        pixels, amount, rest, area = (tensor[start:end] for tensor in self[:4])
        return _Samples(pixels, amount, rest, area, inside, self.backend, self.is_bytes, self.constants)


class _Constants(NamedTuple):
    """Constants that come with the parameters, since making a tensor on the device would cost a launch."""

    #: float64 [1]
    half: Tensor
    top_level: Tensor
    #: int64 [1]
    one: Tensor
    #: float32 [3, 1, 1]: PIL's grey is the floor of the sum of `pixels * weights + rounding`.
    weights: Tensor
    rounding: Tensor
    #: float32 [3, 1, 1]: in sixths of a turn, how far red, green and blue are past where they start to fall.
    starts: Tensor
    #: float32 [1]: a GPU would not divide by a plain number, but multiply by its reciprocal.
    six: Tensor


_CONSTANTS = (
    *map(np.array, ([0.5], [255.0], [1])),
    *np.array((GREY_WEIGHTS[Backend.PIL], (0.5, 0, 0), (5, 3, 1)), np.float32)[..., None, None],
    np.array([6], np.float32),
)


def prepare_colour(
    colour: Colour, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> Callable[[Tensor], Tensor]:
    """Return a function that changes a batch in place. Small images are padded with their own edge."""
    ragged = (sizes != sizes[:, :1]).any()
    constants, slots = [*map(params.add, _CONSTANTS)], []
    for ops, amounts in colour.numbers.transpose(1, 2, 0):
        ranks = _RANKS[ops.astype(int) * colour.chosen]
        starts = [0, *np.bincount(ranks, minlength=len(_ORDER)).cumsum().tolist()[:-1]]
        if not len(members := ranks.argsort(kind="stable")[: starts[-1]]):
            continue
        amount = amounts[members]
        bin_width = (256 if dtype == torch.uint8 else 1) / 2 ** amount.clip(0, 8)
        rest = np.where(ops[members] == Op.POSTERIZE, bin_width, 1 - amount)
        rest = np.where(ops[members] == Op.HUE, np.trunc(amount * 255), rest)
        terms = np.array((amount, rest, sizes[:, members].prod(axis=0)), np.float32)[..., None, None, None]
        lines = [params.add(np.arange(s.max()) < s[members, None]) for s in sizes] if ragged else []
        spans = dict(zip(_ORDER, pairwise(starts), strict=False))
        slots.append((spans, params.add(members), params.add(terms), lines))

    def run(batch: Tensor) -> Tensor:
        colours, alpha = batch[:, : colour.colours], batch[:, colour.colours :]
        shared = colour.backend, dtype == torch.uint8, _Constants(*map(params.__getitem__, constants))
        for spans, offset, terms, lines in slots:
            members, (amount, rest, area) = params[offset], params[terms]
            inside = None
            if lines:
                inside = params[lines[0]][:, None, :, None] & params[lines[1]][:, None, None, :]
            samples = _Samples(colours[members].float().contiguous(), amount, rest, area, inside, *shared)
            _operate(samples, spans)
            colours.index_put_((members,), samples.pixels.to(dtype))
            if alpha.numel() and len(turned := members[slice(*spans[Op.HUE])]):
                alpha.index_put_((turned,), alpha[turned].clamp(min=255))
        return batch

    return run


def _operate(samples: _Samples, spans: dict[Op, tuple[int, int]]) -> None:
    if blended := spans[Op.SATURATION][1]:
        _blend_with_grey(samples.part(0, blended), contrasted=spans[Op.CONTRAST][1])
    for op, operation in _OPS.items():
        start, end = spans[op]
        if start < end:
            operation(samples.part(start, end))
    if clamped := spans[_LAST_CLAMPED][1]:
        samples.pixels[:clamped].clamp_(0, samples.white)


def blend_(pixels: Tensor, other: Tensor, share: Tensor, rest: Tensor, backend: Backend) -> Tensor:
    """Blend in place, without clamping. `addcmul` rounds once, as v2's `add_(alpha=)` does."""
    if backend == Backend.PIL:
        return pixels.sub_(other).mul_(share).add_(other)
    pixels.mul_(share)
    return pixels.addcmul_(rest, other) if backend == Backend.V2 else pixels.add_(rest * other)


def _grey(samples: _Samples) -> Tensor:
    pixels, constants = samples.pixels, samples.constants
    if pixels.shape[1] == 1:
        return pixels.clone()
    if samples.backend == Backend.PIL:  # Nothing is rounded, so the order of the sum is free.
        return constants.rounding.addcmul(pixels, constants.weights).sum(1, keepdim=True).floor_()
    (r, g, b), (wr, wg, wb) = pixels.split(1, dim=1), GREY_WEIGHTS[samples.backend].tolist()
    if samples.backend == Backend.OPENCV:
        grey = r * wr + g * wg + b * wb + 0.5
    elif samples.backend == Backend.V1:
        grey = r * wr + g * wg + b * wb
    else:
        grey = (r * wr).add_(g, alpha=wg).add_(b, alpha=wb)
    return grey.floor_() if samples.is_bytes else grey


def _blend_with_grey(samples: _Samples, contrasted: int) -> None:
    """Change the contrast of the first `contrasted` samples, and the saturation of the rest."""
    grey = _grey(samples)
    if contrasted:
        first, own = samples.part(0, contrasted), grey[:contrasted]
        total = (own if first.inside is None else own * first.inside).sum((2, 3), True, dtype=torch.float64)
        if samples.backend == Backend.PIL:
            own.copy_(samples.constants.half.addcdiv(total, first.area).floor_())
        else:
            own.copy_(total / first.area)
    blend_(samples.pixels, grey, samples.amount, samples.rest, samples.backend)
    if samples.backend == Backend.OPENCV:
        samples.pixels[contrasted:].round_()


def _hue(samples: _Samples) -> None:
    (_shift_hue if samples.is_bytes and samples.backend == Backend.PIL else _turn_hue)(samples)


def _shift_hue(samples: _Samples) -> None:
    """Add to the hue of PIL's HSV bytes, rounding as `Op.HUE` describes."""
    pixels, constants = samples.pixels, samples.constants
    (r, g, b), (low, high) = pixels.split(1, dim=1), pixels.aminmax(dim=1, keepdim=True)
    span, is_red, is_green = high - low, high == r, high == g
    sector = (4 - 2 * is_green.float()) * (high != r)
    lean = torch.where(is_red, g - b, torch.where(is_green, b - r, r - g))
    gap = (span - lean.abs()) / span.clamp(min=1)
    sixths = torch.where(lean >= 0, sector + 1 - gap, sector - 1 + gap)
    hue = (((sixths / constants.six + (sixths < 0)) * 255).floor_() + samples.rest) % 256
    chroma = high * (span / high.clamp(min=1) * 255).floor_()
    fall = (170 - ((2 * hue + 85 * constants.starts) % 510 - 170).abs()).clamp_(0, 85)
    torch.sub(high, fall.mul_(chroma).mul_(1 / (85 * 255)).add_(0.5).floor_(), out=pixels)


def _turn_hue(samples: _Samples) -> None:
    pixels = samples.pixels
    (r, g, b), (low, high) = pixels.split(1, dim=1), pixels.aminmax(dim=1, keepdim=True)
    span = high - low
    safe = span + (span == 0)
    hue = torch.where(
        high == r, (g - b) / safe, torch.where(high == g, (b - r) / safe + 2, (r - g) / safe + 4)
    )
    fall = 2 - ((hue + 6 * samples.amount + samples.constants.starts) % 6 - 2).abs()
    torch.where(fall > 0, (high - span * fall.clamp(max=1)).clamp(0, samples.white), high, out=pixels)
    if samples.is_bytes:
        pixels.mul_(TO_BYTES / 255)


def _posterize(samples: _Samples) -> None:
    pixels, step = samples.pixels, samples.rest
    if samples.is_bytes:
        pixels.sub_(pixels % step)
    else:
        torch.minimum(pixels.div(step).floor_().clamp_(min=0).mul_(step), 1 - step, out=pixels)


def _solarize(samples: _Samples) -> None:
    pixels = samples.pixels
    torch.where(pixels >= samples.amount, samples.white - pixels, pixels, out=pixels)


def _autocontrast(samples: _Samples) -> None:
    pixels = samples.pixels.flatten(2)
    low, high = pixels.aminmax(dim=2, keepdim=True)
    span = high - low
    if samples.backend == Backend.PIL:
        scale = samples.constants.top_level / span
        stretched = (pixels * scale - low * scale).floor_().float()
    elif samples.backend == Backend.V1:
        stretched = (pixels - low) * (samples.white / span)
    else:
        stretched = (pixels - low) / (span * (1 / samples.white))
    torch.where(span == 0, pixels, stretched, out=pixels)


def _equalize(samples: _Samples) -> None:
    pixels, constants = samples.pixels.flatten(2), samples.constants
    levels = pixels.long() if samples.is_bytes else (pixels * TO_BYTES).long() % 256
    ones = constants.one if samples.inside is None else samples.inside.flatten(2).long()
    # One bin along, so that each sum counts the pixels below its level.
    counts = levels.new_zeros(*levels.shape[:2], 257)
    counts[..., 1:].scatter_add_(2, levels, ones.expand_as(levels))
    below = counts.cumsum(2)
    step = below.gather(2, levels.amax(2, keepdim=True)) // constants.top_level
    table = (below.add(step, alpha=0.5) // step).float()
    torch.where(step == 0, pixels if samples.is_bytes else levels, table.gather(2, levels), out=pixels)
    if not samples.is_bytes:
        pixels.mul_(1 / 255)


_OPS: dict[Op, Callable[[_Samples], object]] = {
    Op.BRIGHTNESS: lambda samples: samples.pixels.mul_(samples.amount),
    Op.HUE: _hue,
    Op.GREY: lambda samples: samples.pixels.copy_(_grey(samples)),
    Op.POSTERIZE: _posterize,
    Op.SOLARIZE: _solarize,
    Op.SOLARIZE_ADD: lambda samples: samples.pixels.addcmul_(samples.pixels < 128, samples.amount),
    Op.AUTOCONTRAST: _autocontrast,
    Op.EQUALIZE: _equalize,
}
