"""`Elastic` in torch ops."""

from collections.abc import Callable

import numpy as np
import torch

from ..elastic import Elastic
from ..inplace_ops import Interpolation
from ..param_buffer import ParamBuffer
from .noise import uniform
from .warp import sampler

Tensor = torch.Tensor


def prepare_elastic(
    op: Elastic, sizes: np.ndarray, dtype: torch.dtype, params: ParamBuffer
) -> Callable[[Tensor], Tensor]:
    radius, (heights, widths) = op.weights.shape[2] - 1, sizes[:, :, None, None, None]
    y, x = (np.arange(-radius, sides.max() + radius) for sides in sizes)
    y, x = (np.minimum(abs(p), 2 * s - 2 - p) for p, s in ((y[:, None], heights), (x, widths)))
    rows, columns = params.add((np.arange(2)[:, None, None] * heights + y) * widths), params.add(x)
    keys = params.add(op.numbers.T.astype(np.int64)[..., None, None, None])
    weights = params.add(op.weights.transpose(1, 2, 0).astype(np.float32)[..., None, None])
    scales = params.add(np.array(op.scales, np.float32)[:, None, None])
    centres = params.add(np.indices(sizes.max(axis=1))[::-1] + 0.5)
    interpolation = Interpolation.BILINEAR if op.bilinear else Interpolation.NEAREST
    sample = sampler(sizes[::-1].T.astype(np.float64), interpolation, False, op.fill, dtype, params)

    def run(batch: Tensor) -> Tensor:
        shifts = uniform(params[rows] + params[columns], *params[keys])
        for dim, own in zip((2, 3), params[weights], strict=True):
            near = [shifts.narrow(dim, start, batch.shape[dim]) for start in range(2 * radius + 1)]
            shifts = own[0] * near[radius]
            for k in range(1, radius + 1):
                shifts.addcmul_(own[k], near[radius - k] + near[radius + k])
        return sample(batch, params[centres] + shifts * params[scales])

    return run
