"""Rules for rotations, affine transforms, perspectives and elastic distortions."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ...kernels.elastic import Elastic
from ...kernels.inplace_ops import Backend, Grid, Interpolation, Warp
from ...kernels.primitives import Border
from ...runtime.rng import fork_rng
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..points import Points
from ..rule import Action, NoRule, is_v2, register, sometimes
from ..specs import InputSpec
from . import matrices
from .settings import backend, fill_values, interpolation, number_range
from .stencils import gaussian

#: PIL finds nearest neighbours in 16.16 fixed point, as long as the positions fit.
_FIXED_ONE, _FIXED_MOST = 65536, 32768


class Warper:
    """A step's warp, which makes and applies matrices in the coordinates of the back end it would use."""

    def __init__(
        self, spec: InputSpec, arithmetic: Backend, name: str, fill: tuple[float, ...] | None
    ) -> None:
        """`name` is that of the interpolation."""
        name = "nearest" if spec.is_target else name
        if name not in ("nearest", "bilinear") and (name, arithmetic) != ("bicubic", Backend.PIL):
            raise NoRule(f"{name} warps have no batched rule")
        if name != "nearest" and spec.type == "pil" and spec.channels in (2, 4):
            raise NoRule("PIL weights the colours by alpha")
        self.backend, self._kind, self._fill = arithmetic, spec, fill
        self._interpolation, self._nearest = Interpolation[name.upper()], name == "nearest"

    @classmethod
    def of(cls, step: Any, spec: InputSpec) -> "Warper":
        arithmetic, name = backend(step, spec), interpolation(step)
        return cls(spec, arithmetic, name, fill_values(step, spec, int if spec.type == "pil" else round))

    def affine(self, batch: Lowering, centre: Any, *parameters: Any) -> np.ndarray:
        """Return an affine matrix. A tensor's counts from the image's centre, and PIL's from its corner."""
        middle = batch.size[::-1] / 2
        pivot = middle if centre is None else np.reshape(centre, (2, -1)) + 0 * middle
        return matrices.affine(pivot if self.backend == Backend.PIL else pivot - middle, *parameters)

    def rotation(self, batch: Lowering, centre: Any, angle: np.ndarray) -> np.ndarray:
        matrix = self.affine(batch, centre, -(angle if self.backend == Backend.V1 else angle % 360))
        # PIL rounds, which makes quarter turns exact.
        return matrix.round(12) if self.backend == Backend.PIL else matrix

    def apply_affine(self, batch: Lowering, matrix: np.ndarray, size: np.ndarray | None = None) -> None:
        sides, out = batch.size[::-1], (batch.size if size is None else size)[::-1]
        if self.backend == Backend.PIL:
            matrix = matrices.shifted(matrices.shifted(matrix, (sides - out) / 2), (0.5, 0.5))
            if self._nearest:
                reach = (abs(matrix[:2, :2]) * out).sum(axis=1) + abs(matrix[:2, 2])
                fixed = ((matrix[0, 1] != 0) | (matrix[1, 0] != 0)) & (reach < _FIXED_MOST).all(axis=0)
                matrix = np.where(fixed, np.floor(matrix * _FIXED_ONE + 0.5) / _FIXED_ONE, matrix)
        elif not self._nearest:
            matrix = matrices.shifted(matrix, (1 - out) / 2)
            matrix[:2, 2] += sides / 2
        else:
            return self._apply(batch, _on_grid(matrix, sides), size, Grid.AFFINE)
        self._apply(batch, matrix, size)

    def apply_perspective(self, batch: Lowering, matrix: np.ndarray) -> None:
        if self.backend == Backend.PIL or not self._nearest:
            self._apply(batch, matrices.shifted(matrix, (0.5, 0.5)), None)
        else:
            self._apply(batch, _on_grid(matrix, batch.size[::-1]), None, Grid.PERSPECTIVE)

    def _apply(
        self, batch: Lowering, matrix: np.ndarray, size: np.ndarray | None, grid: Grid = Grid.NONE
    ) -> None:
        out = batch.size if size is None else size
        numbers = np.vstack((matrix.reshape(9, -1), batch.size, out), dtype=np.float64)
        if size is not None:  # A warp works in place, so it needs room for the source and for the result.
            borders = batch.borders
            batch.pad(0 * size, np.maximum(size - batch.size, 0), Border.CONSTANT, (0,) * self._kind.channels)
            batch.borders = borders
        fused = grid != Grid.NONE and _products_fuse()
        batch.add_inplace(
            Warp(batch.among(), numbers.T, self._interpolation, grid, self.backend, self._fill, fused)
        )
        if size is not None:
            batch.crop(0 * size, size)


@cache
def _products_fuse() -> bool:
    """Whether `bmm`, with which torchvision makes its grid, fuses multiply and add on this processor."""
    odd = 1 + 2**-12
    points = torch.tensor([[[-1, odd, 1]] * 256], dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        return points.bmm(points.new_tensor([[[1, odd, 0]] * 2]).mT)[0, 0, 0].item() != 2**-11


def _on_grid(matrix: np.ndarray, sides: np.ndarray) -> np.ndarray:
    matrix = matrix.astype(np.float32)
    matrix[:2] /= (sides / 2).astype(np.float32)[:, None]
    return matrix


def _centre(step: Any) -> Any:
    if step.center is not None and (not isinstance(step.center, list | tuple) or len(step.center) != 2):
        raise NoRule("its center is not two numbers")
    return step.center


@register(v1.RandomRotation, v2.RandomRotation, targets=True)
def _rotation(step: Any, spec: InputSpec) -> Action:
    warper, degrees, centre = Warper.of(step, spec), number_range(step.degrees), _centre(step)

    def rotate(batch: Lowering, rng: BatchRNG) -> None:
        angle = rng.between(*degrees)
        if isinstance(batch, Points):
            return batch.call(F.rotate, angle=angle, expand=step.expand, center=centre)
        matrix, size = warper.rotation(batch, centre, angle), None
        if step.expand:
            size = matrices.expanded(matrix, batch.size[::-1], warper.backend != Backend.PIL)[::-1]
            if centre is None and warper.backend != Backend.V1:
                size = np.where(angle % 180 == 90, batch.size[::-1], size)
        warper.apply_affine(batch, matrix, size)

    return rotate


@register(v1.RandomAffine, v2.RandomAffine, targets=True)
def _affine(step: Any, spec: InputSpec) -> Action:
    warper, degrees, centre = Warper.of(step, spec), number_range(step.degrees), _centre(step)
    scales = (1.0, 1.0) if step.scale is None else number_range(step.scale, 1e-30)
    ends = [*(step.shear or ()), 0, 0, 0, 0]
    shears = number_range(ends[:2]), number_range(ends[2:4])
    only_scales = not any((*degrees, *shears[0], *shears[1])) and scales[0] == scales[1]
    if spec.type == "pil" and interpolation(step) == "nearest" and only_scales and math.log2(scales[0]) % 1:
        raise NoRule("PIL's rounding errors decide the neighbours at a fixed scale")

    def transform(batch: Lowering, rng: BatchRNG) -> None:
        angle, scale = rng.of("angle").between(*degrees), rng.of("scale").between(*scales)
        reach = np.reshape(step.translate or (0, 0), (2, 1)) * batch.size[::-1]
        shift = np.rint([rng.of("shift", axis).between(-reach[axis], reach[axis]) for axis in (0, 1)])
        shear = np.array([rng.of("shear", axis).between(*shears[axis]) for axis in (0, 1)])
        if isinstance(batch, Points):
            return batch.call(F.affine, angle=angle, translate=shift, scale=scale, shear=shear, center=centre)
        warper.apply_affine(batch, warper.affine(batch, centre, angle, shift, scale, shear))

    return transform


@register(v1.RandomPerspective, v2.RandomPerspective, targets=True)
def _perspective(step: Any, spec: InputSpec) -> Action:
    warper, (distortion, _) = Warper.of(step, spec), number_range([step.distortion_scale] * 2, 0, 1)

    def distort(batch: Lowering, rng: BatchRNG) -> None:
        sides = batch.size[::-1]
        choices = (distortion * (sides // 2)).astype(np.int64) + 1
        steps = [[rng.of(corner, axis).below(choices[axis]) for axis in (0, 1)] for corner in range(4)]
        matrix = matrices.perspective(sides, matrices.CORNERS * (sides - choices) + steps)
        if isinstance(batch, Points):
            terms = matrix.reshape(9, -1)[:8]
            return batch.call(F.perspective, startpoints=None, endpoints=None, coefficients=terms)
        warper.apply_perspective(batch, matrix)

    return sometimes(step.p, distort)


@register(v1.ElasticTransform, v2.ElasticTransform, targets=True)
def _elastic(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)
    name = "nearest" if spec.is_target else interpolation(step)
    if spec.type in ("boxes", "keypoints"):
        raise NoRule("it has no batched rule for boxes and key points")
    if name not in ("nearest", "bilinear"):
        raise NoRule(f"{name} warps have no batched rule")
    if _swaps_sides(is_v2(step)):
        raise NoRule("this release of torchvision scales its shifts differently")
    alphas, sigmas = (np.array(each, np.float64) for each in (step.alpha, step.sigma))
    if {alphas.shape, sigmas.shape} != {(2,)} or not np.isfinite((alphas, sigmas)).all():
        raise NoRule("its alpha and sigma are not two finite numbers each")
    if (sigmas > 0).any() != (sigmas > 0).all():
        raise NoRule("only one of its sigmas is positive")
    # Each plane has a square kernel of its own size, with both sigmas.
    radii, fill = (8 * sigmas.clip(0) + 1).astype(np.int64) // 2, fill_values(step, spec, round)
    weights = gaussian(sigmas[::-1, None].clip(1e-30), radii[:, None, None])

    def displace(batch: Lowering, rng: BatchRNG) -> None:
        batch.require(radii.max() < batch.size, "the kernel is too large to mirror the image ({size})")
        keys, scales = rng.noise_keys().T.astype(np.float64), (alphas[0] / 2, alphas[1] / 2)
        batch.add_inplace(Elastic(batch.among(), keys, weights, scales, name == "bilinear", fill))
        batch.forget_info()

    return displace


@cache
def _swaps_sides(in_v2: bool) -> bool:
    """Return whether ElasticTransform divides horizontal shifts by the height, as earlier releases do."""
    with fork_rng(0), torch.device("cpu"):
        if in_v2:
            shifts = v2.ElasticTransform(1.0, 0.0).make_params([torch.zeros(1, 1, 64)])["displacement"]
        else:
            shifts = v1.ElasticTransform.get_params([1.0, 1.0], [0.0, 0.0], [1, 64])
    return bool(shifts[..., 0].abs().max() > 1 / 64)
