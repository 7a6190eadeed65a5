"""`Colour` in torch ops. In each slot of the program, an operation runs on just the samples that drew it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .cargo import Cargo
from .edits import GREY_WEIGHTS, TO_BYTES, Backend, Colour, Op

Tensor = torch.Tensor


class _Subject(NamedTuple):
    """What an operation is given beside the pixels, which are float32 NCHW in their own dtype's scale."""

    backend: Backend
    is_bytes: bool
    #: Each [n, 1, 1, 1]: the amount, and what follows from it.
    amount: Tensor
    rest: Tensor
    area: Tensor
    #: 1 inside the image and 0 in its padding, if there is any.
    inside: Tensor | None

    @property
    def white(self) -> float:
        return 255.0 if self.is_bytes else 1.0

    def stored(self, pixels: Tensor) -> Tensor:
        return pixels.floor() if self.is_bytes else pixels


def colourer(edit: Colour, sizes: np.ndarray, dtype: torch.dtype, cargo: Cargo) -> Callable[[Tensor], Tensor]:
    """For a batch in which smaller images are padded with their own last row and column."""
    ragged = (sizes != sizes[:, :1]).any()
    lines = [cargo.add(np.arange(sides.max()) < sides[:, None]) for sides in sizes] if ragged else []
    steps = []
    for ops, amounts in edit.numbers.transpose(1, 2, 0):
        for op in map(Op, np.unique(ops[ops != Op.NONE]).astype(int)):
            members = np.flatnonzero(ops == op)
            rest = 2 ** amounts[members] if op == Op.POSTERIZE else 1 - amounts[members]
            terms = np.array((amounts[members], rest, sizes[:, members].prod(axis=0)), np.float32)
            steps.append((op, cargo.add(members), cargo.add(terms[..., None, None, None])))

    def run(batch: Tensor) -> Tensor:
        for op, ticket, terms in steps:
            members, inside = cargo[ticket], None
            if lines and op >= Op.CONTRAST:
                rows, columns = (cargo[line][members] for line in lines)
                inside = rows[:, None, :, None] * columns[:, None, None, :]
            subject = _Subject(edit.backend, dtype == torch.uint8, *cargo[terms], inside)  # type: ignore[call-arg]
            colours, alpha = batch[:, : edit.colours], batch[:, edit.colours :]
            colours.index_put_((members,), _OPS[op](colours[members].float(), subject).to(dtype))
            if op == Op.HUE and alpha.numel():
                alpha.index_put_((members,), alpha[members].clamp(min=255))
        return batch

    return run


def blend(pixels: Tensor, other: Tensor, share: Tensor, rest: Tensor, backend: Backend) -> Tensor:
    """Before clamping. `addcmul` rounds once, as v2's `add_(alpha=)` does."""
    if backend == Backend.PIL:
        return other + share * (pixels - other)
    return (share * pixels).addcmul(rest, other) if backend == Backend.V2 else share * pixels + rest * other


def _blended(pixels: Tensor, other: Tensor, subject: _Subject) -> Tensor:
    return blend(pixels, other, subject.amount, subject.rest, subject.backend).clamp(0, subject.white)


def _grey(pixels: Tensor, subject: _Subject) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels
    (r, g, b), (wr, wg, wb) = pixels.split(1, dim=1), GREY_WEIGHTS[subject.backend].tolist()
    if subject.backend == Backend.V1:
        return subject.stored(r * wr + g * wg + b * wb)
    grey = (r * wr).add(g, alpha=wg).add(b, alpha=wb)
    return subject.stored(grey + 0.5 if subject.backend == Backend.PIL else grey)


def _contrast(pixels: Tensor, subject: _Subject) -> Tensor:
    grey = _grey(pixels, subject).double()
    grey = grey if subject.inside is None else grey * subject.inside
    mean = grey.sum((2, 3), keepdim=True) / subject.area
    return _blended(
        pixels, ((mean + 0.5).floor() if subject.backend == Backend.PIL else mean).float(), subject
    )


def _hue(pixels: Tensor, subject: _Subject) -> Tensor:
    r, g, b = pixels.split(1, dim=1)
    high = pixels.amax(1, keepdim=True)
    span = high - pixels.amin(1, keepdim=True)
    safe = span + (span == 0)
    hue = torch.where(
        high == r, (g - b) / safe, torch.where(high == g, (b - r) / safe + 2, (r - g) / safe + 4)
    )
    starts = torch.arange(5, 0, -2, device=pixels.device).view(3, 1, 1)
    fall = 2 - ((hue + 6 * subject.amount + starts) % 6 - 2).abs()
    shades = torch.where(fall > 0, (high - span * fall.clamp(max=1)).clamp(0, subject.white), high)
    return shades * (TO_BYTES / 255) if subject.is_bytes else shades


def _posterize(pixels: Tensor, subject: _Subject) -> Tensor:
    levels = subject.rest
    if subject.is_bytes:
        return (pixels * (levels / 256)).floor() * (256 / levels)
    return (pixels * levels).floor().clamp(min=0).minimum(levels - 1) / levels


def _autocontrast(pixels: Tensor, subject: _Subject) -> Tensor:
    low = pixels.amin((2, 3), keepdim=True)
    span = pixels.amax((2, 3), keepdim=True) - low
    if subject.backend == Backend.PIL:
        span = span.double()
        scale = (0 * span + 255) / span  # `255 / span` would multiply by a rounded reciprocal.
        stretched = (pixels * scale - low * scale).floor().float()
    elif subject.backend == Backend.V1:
        stretched = (pixels - low) * (subject.white / span)
    else:
        stretched = (pixels - low) / (span * (1 / subject.white))
    return torch.where(span == 0, pixels, stretched).clamp(0, subject.white)


def _equalize(pixels: Tensor, subject: _Subject) -> Tensor:
    levels = (pixels if subject.is_bytes else pixels * TO_BYTES).long().flatten(2) % 256
    ones = torch.ones_like(levels) if subject.inside is None else subject.inside.flatten(2).long()
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, ones.expand_as(levels))
    sums = counts.cumsum(2)
    step = (sums[..., -1:] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((sums - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    result = torch.where(step == 0, levels, table.gather(2, levels)).view(pixels.shape).float()
    return result if subject.is_bytes else result * (1 / 255)


_OPS: dict[Op, Callable[[Tensor, _Subject], Tensor]] = {
    Op.BRIGHTNESS: lambda pixels, subject: (pixels * subject.amount).clamp(0, subject.white),
    Op.SATURATION: lambda pixels, subject: _blended(pixels, _grey(pixels, subject), subject),
    Op.HUE: _hue,
    Op.GREY: _grey,
    Op.POSTERIZE: _posterize,
    Op.SOLARIZE: lambda pixels, subject: torch.where(
        pixels >= subject.amount, subject.white - pixels, pixels
    ),
    Op.CONTRAST: _contrast,
    Op.AUTOCONTRAST: _autocontrast,
    Op.EQUALIZE: _equalize,
}
