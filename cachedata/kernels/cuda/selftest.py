"""Runs a kernel and the torch ops on a few made-up images, to see whether this GPU and compiler get it right.

The images take a real stage's dtype, layout and settings. Their sizes and parameters reach the branches that
the first real batch may not have drawn.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from .. import finishes
from ..inplace_ops import Blur, Colour, Grid, InPlaceOp, Op, Patch, Sharpen, Warp
from ..primitives import Border, Filter, Images, Window
from ..runner import run_torch_ops
from ..stages import Stage, stages

#: Heights and widths. The last image has more pixels than a block has threads.
_SIZES = np.array(((13, 22, 16, 53), (19, 11, 16, 47)))
#: The share of values that may round the other way.
_MOST_ROUNDED = 0.02
#: By the number of colours.
_IMPOSSIBLE = {3: (), 1: (Op.SATURATION, Op.HUE, Op.GREY)}


def agrees(real: Stage, run: Callable[[Stage], torch.Tensor]) -> bool:
    """`run` returns the kernel's flat output for a stage, which it leaves as it is."""
    stage = _sample_stage(real)
    ours = run(stage).double()
    run_torch_ops(stage)
    expected = stage.out.data.double()
    dtype = stage.out.data.dtype
    noise = 2e-5 * float(expected.abs().max()) if dtype.is_floating_point else 0
    rounding = _level(stage) + (torch.finfo(dtype).eps * expected.abs() if dtype.is_floating_point else 0)
    errors = (ours - expected).abs()
    return bool((errors <= noise + rounding).all() and (errors > noise).double().mean() <= _MOST_ROUNDED)


def _level(stage: Stage) -> float:
    """What rounding a byte the other way does to the output."""
    source, work, *_ = stage
    if source.data.dtype != torch.uint8:
        return 0
    if not isinstance(work, Window):
        return 1
    if work.filter < Filter.BILINEAR:
        return 0
    return float(finishes.table(work.finish, source.channels).double().diff().abs().max())


def _sample_stage(real: Stage) -> Stage:
    generator, (source, work, *_) = np.random.default_rng(0), real

    def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
        values = torch.from_numpy(generator.uniform(20, 230, count))
        if dtype == torch.bool:
            return values > 128
        return (values / 255 if dtype.is_floating_point else values).to(dtype)

    sizes = _SIZES
    if isinstance(work, Window):
        work = work._replace(geometry=_geometry(work))
    else:
        sizes, work = _sample_edit(work, source.data.dtype, generator)
    images = Images.packed(sizes, source.channels, source.planar, source.data.dtype, allocate)
    return stages(images, [work], allocate)[0][0]


def _geometry(window: Window) -> np.ndarray:
    start, step = np.array(((1, 0, 2, 3), (2, 1, 0, 4))), np.array(((1, -1, 1, -1), (-1, 1, 1, -1)))
    extent = _SIZES - start - 1
    scaled = np.array(((7, 29, 13, 37), (23, 7, 19, 41))) if window.filter else extent
    first = -3 if window.border != Border.NONE else 1
    size = scaled - 2 * first
    return np.array((start, extent, scaled, np.where(step > 0, first, first + size - 1), step, size))


def _sample_edit(
    edit: InPlaceOp, dtype: torch.dtype, generator: np.random.Generator
) -> tuple[np.ndarray, InPlaceOp]:
    sizes, count = _SIZES, _SIZES.shape[1]
    if isinstance(edit, Colour):
        threshold, added = (99, 41) if dtype == torch.uint8 else (0.4, 0)
        amounts = {Op.HUE: 0.31, Op.POSTERIZE: 3, Op.SOLARIZE: threshold, Op.SOLARIZE_ADD: added}
        ops = [op for op in Op if op not in _IMPOSSIBLE.get(edit.colours, (*_IMPOSSIBLE[1], Op.CONTRAST))]
        programs = [((Op.BRIGHTNESS, 0.9), (op, amounts.get(op, 1.37))) for op in ops]
        sizes, numbers = np.tile(sizes, len(ops)), np.repeat(programs, count, axis=0)
    elif isinstance(edit, Warp):
        matrices = np.eye(3)[:, :, None] + generator.uniform(-0.3, 0.3, (3, 3, count)) * ((1,), (1,), (9,))
        matrices[2] = ((0,), (0,), (1,))
        if edit.grid != Grid.AFFINE:
            matrices[2, :2, ::2] = 0.003
        if edit.grid:
            matrices[:2] /= sizes[::-1, None] / 2
        numbers = np.vstack((matrices.reshape(9, count), sizes - (0, 1, 0, 2), sizes)).T
    elif isinstance(edit, Blur):
        radii = np.array(edit.radii)[:, None]
        weights = generator.uniform(0.1, 1, (count, 2, radii.max() + 1)) * (
            np.arange(radii.max() + 1) <= radii
        )
        sizes, numbers = sizes + radii, weights / (2 * weights.sum(axis=2, keepdims=True) - weights[:, :, :1])
    elif isinstance(edit, Sharpen):
        numbers = np.linspace(0.1, 1.9, count)
    else:
        assert isinstance(edit, Patch)
        numbers = np.vstack((sizes // 5, sizes * 3 // 4, generator.integers(0, 2**32, (2, count)))).T
    chosen = np.arange(sizes.shape[1]) % count != 1
    return sizes, replace(edit, chosen=chosen, numbers=numbers.astype(np.float64))
