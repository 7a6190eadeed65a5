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


class _Subject(NamedTuple):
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

    def part(self, start: int, end: int) -> "_Subject":
        pixels, amount, rest, area, inside, *shared = self
        own = (
            tensor if tensor is None else tensor[start:end] for tensor in (pixels, amount, rest, area, inside)
        )
        return _Subject(*own, *shared)  # type: ignore[arg-type]


class _Constants(NamedTuple):
    """They come with the parameters, since making a tensor on the device would cost a launch."""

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


_CONSTANTS = (
    *map(np.array, ([0.5], [255.0], [1])),
    *np.array((GREY_WEIGHTS[Backend.PIL], (0.5, 0, 0), (5, 3, 1)), np.float32)[..., None, None],
)


def colourer(
    edit: Colour, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> Callable[[Tensor], Tensor]:
    """Changes a batch in place. Smaller images in it are padded with their own last row and column."""
    ragged = (sizes != sizes[:, :1]).any()
    constants, slots = [*map(params.add, _CONSTANTS)], []
    for ops, amounts in edit.numbers.transpose(1, 2, 0):
        ranks = _RANKS[ops.astype(int) * edit.chosen]
        starts = [0, *np.bincount(ranks, minlength=len(_ORDER)).cumsum().tolist()[:-1]]
        if not len(members := ranks.argsort(kind="stable")[: starts[-1]]):
            continue
        amount = amounts[members]
        bin_width = (256 if dtype == torch.uint8 else 1) / 2 ** amount.clip(0, 8)
        rest = np.where(ops[members] == Op.POSTERIZE, bin_width, 1 - amount)
        terms = np.array((amount, rest, sizes[:, members].prod(axis=0)), np.float32)[..., None, None, None]
        lines = [params.add(np.arange(s.max()) < s[members, None]) for s in sizes] if ragged else []
        slots.append(
            (dict(zip(_ORDER, pairwise(starts), strict=False)), params.add(members), params.add(terms), lines)
        )

    def run(batch: Tensor) -> Tensor:
        colours, alpha = batch[:, : edit.colours], batch[:, edit.colours :]
        shared = edit.backend, dtype == torch.uint8, _Constants(*map(params.__getitem__, constants))
        for spans, ticket, terms, lines in slots:
            members, (amount, rest, area) = params[ticket], params[terms]
            inside = (
                params[lines[0]][:, None, :, None] & params[lines[1]][:, None, None, :] if lines else None
            )
            subject = _Subject(colours[members].float().contiguous(), amount, rest, area, inside, *shared)
            _operate(subject, spans)
            colours.index_put_((members,), subject.pixels.to(dtype))
            if alpha.numel() and len(turned := members[slice(*spans[Op.HUE])]):
                alpha.index_put_((turned,), alpha[turned].clamp(min=255))
        return batch

    return run


def _operate(subject: _Subject, spans: dict[Op, tuple[int, int]]) -> None:
    if blended := spans[Op.SATURATION][1]:
        _blend_with_grey(subject.part(0, blended), contrasted=spans[Op.CONTRAST][1])
    for op, operation in _OPS.items():
        start, end = spans[op]
        if start < end:
            operation(subject.part(start, end))
    if clamped := spans[_LAST_CLAMPED][1]:
        subject.pixels[:clamped].clamp_(0, subject.white)


def blend_(pixels: Tensor, other: Tensor, share: Tensor, rest: Tensor, backend: Backend) -> Tensor:
    """In place, and before clamping. `addcmul` rounds once, as v2's `add_(alpha=)` does."""
    if backend == Backend.PIL:
        return pixels.sub_(other).mul_(share).add_(other)
    pixels.mul_(share)
    return pixels.addcmul_(rest, other) if backend == Backend.V2 else pixels.add_(rest * other)


def _grey(subject: _Subject) -> Tensor:
    pixels, constants = subject.pixels, subject.constants
    if pixels.shape[1] == 1:
        return pixels.clone()
    if subject.backend == Backend.PIL:  # Nothing is rounded, so the order of the sum is free.
        return constants.rounding.addcmul(pixels, constants.weights).sum(1, keepdim=True).floor_()
    (r, g, b), (wr, wg, wb) = pixels.split(1, dim=1), GREY_WEIGHTS[subject.backend].tolist()
    grey = (
        r * wr + g * wg + b * wb
        if subject.backend == Backend.V1
        else (r * wr).add_(g, alpha=wg).add_(b, alpha=wb)
    )
    return grey.floor_() if subject.is_bytes else grey


def _blend_with_grey(subject: _Subject, contrasted: int) -> None:
    """Contrast for the first samples, and saturation for the rest."""
    grey = _grey(subject)
    if contrasted:
        first, own = subject.part(0, contrasted), grey[:contrasted]
        total = (own if first.inside is None else own * first.inside).sum((2, 3), True, dtype=torch.float64)
        rounds = subject.backend == Backend.PIL
        own.copy_(
            subject.constants.half.addcdiv(total, first.area).floor_() if rounds else total / first.area
        )
    blend_(subject.pixels, grey, subject.amount, subject.rest, subject.backend)


def _hue(subject: _Subject) -> None:
    pixels = subject.pixels
    (r, g, b), (low, high) = pixels.split(1, dim=1), pixels.aminmax(dim=1, keepdim=True)
    span = high - low
    safe = span + (span == 0)
    hue = torch.where(
        high == r, (g - b) / safe, torch.where(high == g, (b - r) / safe + 2, (r - g) / safe + 4)
    )
    fall = 2 - ((hue + 6 * subject.amount + subject.constants.starts) % 6 - 2).abs()
    torch.where(fall > 0, (high - span * fall.clamp(max=1)).clamp(0, subject.white), high, out=pixels)
    if subject.is_bytes:
        pixels.mul_(TO_BYTES / 255)


def _posterize(subject: _Subject) -> None:
    pixels, step = subject.pixels, subject.rest
    if subject.is_bytes:
        pixels.sub_(pixels % step)
    else:
        torch.minimum(pixels.div(step).floor_().clamp_(min=0).mul_(step), 1 - step, out=pixels)


def _solarize(subject: _Subject) -> None:
    pixels = subject.pixels
    torch.where(pixels >= subject.amount, subject.white - pixels, pixels, out=pixels)


def _autocontrast(subject: _Subject) -> None:
    pixels = subject.pixels.flatten(2)
    low, high = pixels.aminmax(dim=2, keepdim=True)
    span = high - low
    if subject.backend == Backend.PIL:
        scale = subject.constants.top_level / span
        stretched = (pixels * scale - low * scale).floor_().float()
    elif subject.backend == Backend.V1:
        stretched = (pixels - low) * (subject.white / span)
    else:
        stretched = (pixels - low) / (span * (1 / subject.white))
    torch.where(span == 0, pixels, stretched, out=pixels)


def _equalize(subject: _Subject) -> None:
    pixels, constants = subject.pixels.flatten(2), subject.constants
    levels = pixels.long() if subject.is_bytes else (pixels * TO_BYTES).long() % 256
    ones = constants.one if subject.inside is None else subject.inside.flatten(2).long()
    # One bin along, so that each sum counts the pixels below its level.
    counts = levels.new_zeros(*levels.shape[:2], 257)
    counts[..., 1:].scatter_add_(2, levels, ones.expand_as(levels))
    below = counts.cumsum(2)
    step = below.gather(2, levels.amax(2, keepdim=True)) // constants.top_level
    table = (below.add(step, alpha=0.5) // step).float()
    torch.where(step == 0, pixels if subject.is_bytes else levels, table.gather(2, levels), out=pixels)
    if not subject.is_bytes:
        pixels.mul_(1 / 255)


_OPS: dict[Op, Callable[[_Subject], object]] = {
    Op.BRIGHTNESS: lambda subject: subject.pixels.mul_(subject.amount),
    Op.HUE: _hue,
    Op.GREY: lambda subject: subject.pixels.copy_(_grey(subject)),
    Op.POSTERIZE: _posterize,
    Op.SOLARIZE: _solarize,
    Op.SOLARIZE_ADD: lambda subject: subject.pixels.addcmul_(subject.pixels < 128, subject.amount),
    Op.AUTOCONTRAST: _autocontrast,
    Op.EQUALIZE: _equalize,
}
