"""Runs a kernel and the torch ops on a few made-up images, to see whether this GPU and compiler get it right.

The images take a real stage's dtype, layout and settings. Their sizes and parameters reach the branches that
the first real batch may not have drawn.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from .. import finishes
from ..blends import Blend
from ..elastic import Elastic
from ..inplace_ops import Backend, Blur, BoxBlur, Colour, Grid, InPlaceOp, Lookup, Op, Patch, Sharpen, Warp
from ..opencv_ops import ShiftHSV, WarpAffine
from ..primitives import Border, Images, Window
from ..runner import run_torch_ops
from ..stages import Stage, stages

#: Heights and widths. The last image has more pixels than a block has threads.
_SIZES = np.array(((13, 22, 16, 53), (19, 11, 16, 47)))
#: The share of values that may round the other way.
_MOST_ROUNDED = 0.02
#: For windows. Their outputs are so large on average that each is shared among several blocks.
_WINDOW_SIZES = np.array(((13, 22, 16, 73), (19, 11, 16, 79)))
#: By the number of colours.
_IMPOSSIBLE = {3: (), 1: (Op.SATURATION, Op.HUE, Op.GREY)}


#: Runs stages in one launch, and returns the flat output. It leaves the stages' own memory as it is.
Run = Callable[[Sequence[Stage]], torch.Tensor]


def agrees(real: Stage, run: Run) -> bool:
    """Return whether the kernel gives the torch ops' pixels for a stage like `real`."""
    (stage,) = _sample_stages([real])
    ours = run([stage]).double()
    run_torch_ops(stage)
    expected, dtype = stage.out.data.double(), stage.out.data.dtype
    # A fill may be NaN or infinite.
    same = (ours == expected) | (ours.isnan() & expected.isnan())
    errors, sizes = torch.where(same, 0, (ours - expected).abs()), expected.nan_to_num(0, 0, 0).abs()
    noise = 2e-5 * float(sizes.max()) if dtype.is_floating_point else 0
    rounding = _level(stage) + (torch.finfo(dtype).eps * sizes if dtype.is_floating_point else 0)
    return bool((errors <= noise + rounding).all() and (errors > noise).double().mean() <= _MOST_ROUNDED)


def agrees_in_one_launch(real: Sequence[Stage], run: Run) -> bool:
    """Return whether in-place ops like `real` give the same bits in one launch as in a launch for each."""
    made_up = _sample_stages(real)
    together, data = run(made_up), made_up[0].source.data
    for stage in made_up:
        data.copy_(run([stage]))
    return torch.equal(together.view(torch.uint8), data.view(torch.uint8))


def _level(stage: Stage) -> float:
    """Return what rounding a byte the other way does to the output."""
    source, work, *_ = stage
    if source.data.dtype != torch.uint8:
        return 0
    if not isinstance(work, Window):
        return 0 if isinstance(work, BoxBlur | Lookup | ShiftHSV) else 1
    if not work.filter.blends:
        return 0
    return float(finishes.table(work.finish, source.channels).double().diff().abs().nan_to_num().max())


def _sample_stages(real: Sequence[Stage]) -> list[Stage]:
    generator, (source, first, *_) = np.random.default_rng(0), real[0]

    def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
        values = torch.from_numpy(generator.uniform(20, 230, count))
        if dtype == torch.bool:
            return values > 128
        return (values / 255 if dtype.is_floating_point else values).to(dtype)

    passes: list[Window | InPlaceOp]
    if isinstance(first, Window):
        sizes, passes = _WINDOW_SIZES, [first._replace(geometry=_geometry(first))]
    else:
        ops = [stage.work for stage in real if isinstance(stage.work, InPlaceOp)]
        sizes = _SIZES + max((max(op.radii) for op in ops if isinstance(op, Blur)), default=0)
        if len(ops) == 1 and isinstance(first, Colour):
            sizes = np.tile(sizes, len(_colour_ops(first)))
        passes = [_sample_op(op, sizes, source.data.dtype, generator) for op in ops]
    images = Images.packed(sizes, source.channels, source.planar, source.data.dtype, allocate)
    return stages(images, passes, allocate)[0]


def _geometry(window: Window) -> np.ndarray:
    start, step = np.array(((1, 0, 2, 3), (2, 1, 0, 4))), np.array(((1, -1, 1, -1), (-1, 1, 1, -1)))
    extent = _WINDOW_SIZES - start - 1
    scaled = np.array(((7, 29, 13, 59), (23, 7, 19, 97))) if window.filter else extent
    first = -3 if window.border != Border.NONE else 1
    size = scaled - 2 * first
    return np.array((start, extent, scaled, np.where(step > 0, first, first + size - 1), step, size))


def _colour_ops(colour: Colour) -> list[Op]:
    if colour.backend == Backend.OPENCV:
        return [Op.BRIGHTNESS, Op.SATURATION, Op.GREY, Op.CONTRAST]
    return [op for op in Op if op not in _IMPOSSIBLE.get(colour.colours, (*_IMPOSSIBLE[1], Op.CONTRAST))]


def _sample_op(
    real: InPlaceOp, sizes: np.ndarray, dtype: torch.dtype, generator: np.random.Generator
) -> InPlaceOp:
    count = sizes.shape[1]
    if isinstance(real, Colour):
        threshold, added = (99, 41) if dtype == torch.uint8 else (0.4, 0)
        amounts = {Op.HUE: 0.31, Op.POSTERIZE: 3, Op.SOLARIZE: threshold, Op.SOLARIZE_ADD: added}
        programs = np.array([((Op.BRIGHTNESS, 0.9), (op, amounts.get(op, 1.37))) for op in _colour_ops(real)])
        numbers = programs[np.arange(count) * len(programs) // count]
    elif isinstance(real, Warp):
        matrices = np.eye(3)[:, :, None] + generator.uniform(-0.3, 0.3, (3, 3, count)) * ((1,), (1,), (9,))
        matrices[2] = ((0,), (0,), (1,))
        if real.grid != Grid.AFFINE:
            matrices[2, :2, ::2] = 0.003
        if real.grid:
            matrices[:2] /= sizes[::-1, None] / 2
        numbers = np.vstack((matrices.reshape(9, count), sizes - (0, 1, 0, 2), sizes)).T
    elif isinstance(real, WarpAffine):
        numbers = np.eye(2, 3).ravel() + generator.uniform(-0.4, 0.4, (count, 6)) * (1, 1, 30, 1, 1, 30)
    elif isinstance(real, ShiftHSV):
        numbers = generator.integers((0, -60, -60), (180, 60, 60), (count, 3))
    elif isinstance(real, Blur):
        radii = np.array(real.radii)[:, None]
        distances = np.arange(radii.max() + 1)
        weights = generator.uniform(0.1, 1, (count, 2, len(distances))) * (distances <= radii)
        numbers = weights / (2 * weights.sum(axis=2, keepdims=True) - weights[:, :, :1])
    elif isinstance(real, BoxBlur):
        numbers = np.array(((0.3, 1.6, 3), (1, 1, 1), (40.5, 0, 1), (2.2, 5.7, 2)))
    elif isinstance(real, Lookup):
        numbers = generator.integers(0, 256, (count, *real.numbers.shape[1:]))
    elif isinstance(real, Blend):
        numbers = generator.dirichlet(np.ones(real.numbers.shape[1]), count)
    elif isinstance(real, Elastic):
        numbers, weights = generator.integers(0, 2**32, (count, 2)), np.array(((6, 4, 1), (8, 4, 0))) / 16
        real = replace(real, weights=np.array((weights, weights[::-1])), scales=(9.0, 5.0))
    elif isinstance(real, Sharpen):
        numbers = np.linspace(0.1, 1.9, count)
    else:
        assert isinstance(real, Patch)
        numbers = np.vstack((sizes // 5, sizes * 3 // 4, generator.integers(0, 2**32, (2, count)))).T
        numbers = np.hstack((numbers, generator.uniform(0.5, 20, (count, real.numbers.shape[1] - 6))))
    chosen = np.arange(count) % _SIZES.shape[1] != 1
    return replace(real, chosen=chosen, numbers=numbers.astype(np.float64))
