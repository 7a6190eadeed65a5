"""Turns recorded images into work for the kernels, with as few passes as their different calls allow."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..errors import Damaged
from ..jpeg.codec import Payloads
from ..jpeg.layout import MOST_GAIN
from ..kernels.primitives import Images, Pass
from ..kernels.runner import Runner
from ..transforms.lowering import Lowering
from ..transforms.specs import InputSpec
from . import steps
from .nodes import CHANNELS, Node
from .pil_core import node_of
from .results import Pixels
from .steps import Step


class Piece(NamedTuple):
    """One image: where its bytes are, and what is to be done to them."""

    pixels: Pixels
    #: Height, width and channels, before the steps.
    source: tuple[int, int, int]
    steps: tuple[Step, ...]
    #: After them.
    channels: int

    @classmethod
    def of(cls, node: Node) -> "Piece":
        chain = node.chain()
        assert chain is not None
        base, lowered = chain
        return cls(base.pixels(), (*base.size[::-1], CHANNELS[base.mode]), lowered, CHANNELS[node.mode])

    @classmethod
    def of_image(cls, image: Image.Image) -> "Piece | None":
        """Describe an image that the kernels take. One that is not put off is copied."""
        if image.mode not in CHANNELS or not min(image.size):
            return None
        if (node := node_of(image)) and node.chain():
            return cls.of(node)
        return cls(
            Pixels.of(image.tobytes()), (*image.size[::-1], CHANNELS[image.mode]), (), CHANNELS[image.mode]
        )

    def then(self, *more: Step) -> "Piece":
        return Piece(self.pixels, self.source, self.steps + more, self.channels)

    @property
    def is_sound(self) -> bool:
        """Whether its size fits its bytes. The decoder goes on to compare it with a payload's own."""
        count, nbytes = math.prod(self.source), self.pixels.nbytes
        return min(self.source) >= 0 and (
            count <= MOST_GAIN * nbytes if self.pixels.is_encoded else count == nbytes
        )

    @property
    def group(self) -> tuple[Any, ...]:
        """What images must have in common to be made together."""
        return self.source[2], *(step.kind for step in self.steps if step.kind[0] in steps.FOR_ALL)


class Work(NamedTuple):
    """Images that are made together."""

    pixels: list[Pixels]
    #: int64 [(height, width), image]
    sizes: np.ndarray
    channels: int
    passes: list[Pass]

    def source(self, runner: Runner) -> Images:
        """Return the kernels' input. It is a copy unless all of it lies in one buffer of the cache."""
        buffer = self.pixels[0].buffer
        if buffer.flags.writeable and all(each.buffer is buffer for each in self.pixels):
            data, offsets = torch.from_numpy(buffer), np.array([each.offset for each in self.pixels])
        else:
            rows = np.array([(1, each.nbytes) for each in self.pixels]).T
            copy = runner.allocate(rows, 1, torch.uint8, False)
            data, offsets, flat = copy.data, copy.offsets, copy.data.numpy()
            for each, offset in zip(self.pixels, offsets.tolist(), strict=True):
                flat[offset : offset + each.nbytes] = each.data
        if any(lengths := [each.is_encoded * each.nbytes for each in self.pixels]):
            return Payloads(data, offsets, self.sizes, self.channels, False, np.array(lengths))
        return Images(data, offsets, self.sizes, self.channels, False)


def lower(pieces: Sequence[Piece], planar: bool = True) -> Work:
    """Return the work for pieces of one `group`."""
    sizes, channels = np.array([piece.source[:2] for piece in pieces]).T.copy(), pieces[0].source[2]
    if not all(piece.is_sound for piece in pieces):
        raise Damaged("the size of an image does not fit its pixels")
    batch = Lowering(InputSpec("pil", torch.uint8, channels), sizes, False)
    rows, plan = [piece.steps for piece in pieces], list(_aligned([piece.steps for piece in pieces]))
    functions = [kind[0] for kind, _ in plan]
    for number, (kind, positions) in enumerate(plan):
        # Bytes are resampled, and then padded and finished in one pass. Else the floats would take two.
        is_first_finish = functions[number] is steps.finish and steps.finish not in functions[:number]
        if is_first_finish and steps.pad in functions[number:] and steps.resize in functions[:number]:
            batch.flush()
        other = next(rows[row][at].numbers for row, at in enumerate(positions) if at >= 0)
        numbers = np.array([other if at < 0 else rows[row][at].numbers for row, at in enumerate(positions)]).T
        with batch.only(np.array(positions) >= 0) if min(positions) < 0 else nullcontext():
            kind[0](batch, numbers, *kind[1:])
    batch.spec = batch.spec._replace(type="tensor" if planar else "array")
    return Work([piece.pixels for piece in pieces], sizes, channels, batch.passes())


def _aligned(rows: list[tuple[Step, ...]]) -> Iterator[tuple[Any, list[int]]]:
    """Yield kinds of step in an order that has every row's, each with its position in each row, or -1."""
    numbers: dict[tuple[Any, ...], int] = {}
    which = [numbers.setdefault(tuple(step.kind for step in row), len(numbers)) for row in rows]
    chains, done = list(numbers), [0] * len(numbers)
    while heads := {n: chain[done[n]] for n, chain in enumerate(chains) if done[n] < len(chain)}:
        counts = Counter(kind for kind in heads.values() if kind[0] not in steps.FOR_ALL)
        # A kind that some row has yet to come to can wait for that row.
        awaited = {kind for n, head in heads.items() for kind in chains[n][done[n] :] if kind != head}
        kind = max(counts, key=lambda k: (k not in awaited, counts[k]), default=None) or heads[0]
        taken = {n for n, head in heads.items() if head == kind}
        yield kind, [done[n] if n in taken else -1 for n in which]
        for n in taken:
            done[n] += 1


def run(work: Work, runner: Runner) -> Images:
    images, jobs = runner.launch(work.source(runner), work.passes)
    for job in jobs:
        job.wait()
    return images


def array_of(piece: Piece, runner: Runner) -> np.ndarray:
    """Return one image's bytes, with its channels interleaved."""
    return run(lower([piece], planar=False), runner).data.numpy()


class Constant(NamedTuple):
    """A plane of one value: the `number`th of its tensor, or the part of that from `corner` on."""

    value: float
    number: int
    corner: tuple[int, int] = (0, 0)
    channels: int = 1


class Planes(NamedTuple):
    """A tensor's value: the planes of its pieces, one after another."""

    pieces: tuple[Piece | Constant, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Whether it is one image whose channels lie last in memory, as `pil_to_tensor` leaves them.
    interleaved: bool = False

    def lowered(self) -> "LoweredPlanes":
        groups: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
        plane = 0
        for piece in self.pieces:
            groups[piece.group if type(piece) is Piece else piece[0]].append((piece, plane))
            plane += piece.channels
        parts: list[tuple[Work | float, list[int]]] = []
        for members in groups.values():
            planes = [first + n for piece, first in members for n in range(piece.channels)]
            pieces = [piece for piece, _ in members]
            parts.append((lower(pieces) if type(pieces[0]) is Piece else pieces[0].value, planes))
        return LoweredPlanes(parts, self.shape, self.dtype, self.interleaved)


class LoweredPlanes(NamedTuple):
    #: Work or a value, and the planes that it fills.
    parts: list[tuple[Work | float, list[int]]]
    shape: tuple[int, ...]
    dtype: torch.dtype
    interleaved: bool

    @property
    def single(self) -> Work | None:
        """The work, if its output is the whole tensor."""
        (work, _), *others = self.parts
        return work if isinstance(work, Work) and not others and not self.interleaved else None

    def compute(self, runner: Runner) -> torch.Tensor:
        if work := self.single:
            return run(work, runner).data.view(self.shape)
        sizes = np.array(self.shape[-2:])[:, None]
        tensor = runner.allocate(sizes, math.prod(self.shape[:-2]), self.dtype, True).data
        if self.interleaved:
            tensor = tensor.view(*self.shape[-2:], -1).permute(2, 0, 1)
        planes = tensor.view(-1, *self.shape[-2:])
        for part, numbers in self.parts:
            made = run(part, runner).data.view(-1, *self.shape[-2:]) if isinstance(part, Work) else None
            for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
                (at, first), *rest = pairs
                values: Any = part if made is None else made[at : at + len(rest) + 1]
                planes[first : first + len(rest) + 1] = values
        return planes.view(self.shape)
