"""Rules for the automatic augmentation policies. Each sample pays for just the operations that it drew."""

from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.inplace_ops import Op
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, is_v2, register
from ..specs import InputSpec
from .colours import INVERT, painter
from .settings import backend, number_range
from .stencils import sharpener
from .warps import Warper

_COLOURS = {
    "Brightness": Op.BRIGHTNESS,
    "Color": Op.SATURATION,
    "Contrast": Op.CONTRAST,
    "Posterize": Op.POSTERIZE,
    "Solarize": Op.SOLARIZE,
    "Invert": Op.SOLARIZE,
    "AutoContrast": Op.AUTOCONTRAST,
    "Equalize": Op.EQUALIZE,
}
_WARPS = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
_NAMES = "Identity", *_WARPS, "Sharpness", *_COLOURS
_OPS = np.array([_COLOURS.get(name, Op.NONE) for name in _NAMES])
_AUTO_AUGMENT_BINS = 10
#: The most operations in one of AugMix's chains, unless their number is given.
_DEEPEST = 3


@lru_cache(maxsize=4096)
def _space(cls: Any, all_ops: bool, bins: int, side: int) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Return the class's operations as indices into `_NAMES`, and each name's signedness and magnitudes."""
    if issubclass(cls, v2.Transform):
        table = cls._AUGMENTATION_SPACE if all_ops else cls._PARTIAL_AUGMENTATION_SPACE
        space = {name: (f(bins, side, side), signed) for name, (f, signed) in table.items()}
    elif issubclass(cls, v1.TrivialAugmentWide):
        space = cls._augmentation_space(None, bins)
    else:
        space = cls._augmentation_space(SimpleNamespace(all_ops=all_ops), bins, (side, side))
    if not set(space) <= set(_NAMES):
        raise NoRule("it has an operation with no batched rule")
    signs, magnitudes = np.zeros(len(_NAMES), bool), np.zeros((len(_NAMES), bins))
    for name, (values, signed) in space.items():
        signs[_NAMES.index(name)] = signed
        magnitudes[_NAMES.index(name)] = 0 if values is None else values.tolist()
    return [_NAMES.index(name) for name in space], signs, magnitudes


class _Operations:
    """A policy's operations, of which a call applies one to each sample."""

    def __init__(self, step: Any, spec: InputSpec, bins: Any, all_ops: bool = True) -> None:
        if spec.is_target:
            raise NoRule("torchvision's policies take no masks, boxes or key points")
        if type(bins) is not int or bins < 2 or any("_AUGMENTATION_SPACE" in name for name in vars(step)):
            raise NoRule("its magnitudes are not the usual ones")
        self._space = partial(_space, step.__class__, all_ops, bins)
        self._paint, self._sharpen = painter(step, spec, set(_COLOURS.values())), sharpener(step, spec)
        self._warper = Warper.of(step, spec)
        self._threshold_scale = 255 if is_v2(step) and spec.dtype == torch.uint8 else 1
        names, self._signed, self._magnitudes = self._space(1)
        self.names = np.array(names)
        self._follows_size = (self._magnitudes != self._space(2)[2]).any(axis=1)

    def __call__(self, batch: Lowering, names: np.ndarray, bins: np.ndarray, rng: BatchRNG) -> None:
        drew = dict(zip(_NAMES, names == np.arange(len(_NAMES))[:, None], strict=True))
        magnitude = self._magnitudes[names, bins]
        sides = np.where(drew["TranslateX"], batch.size[1], batch.size[0])
        for side in np.unique(sides[self._follows_size[names]]).tolist():
            same = sides == side
            magnitude[same] = self._space(side)[2][names[same], bins[same]]
        magnitude[self._signed[names] & rng.chance(0.5)] *= -1

        amounts = magnitude + self._signed[names]
        amounts[drew["Solarize"]] *= self._threshold_scale
        amounts[drew["Invert"]] = INVERT
        self._paint(batch, _OPS[names], amounts)
        with batch.only(drew["Sharpness"]):
            self._sharpen(batch, amounts)
        with batch.only(np.any([drew[name] for name in _WARPS], axis=0)):
            shear = np.degrees(np.arctan(magnitude)) * (drew["ShearX"], drew["ShearY"])
            shift = np.trunc(magnitude) * (drew["TranslateX"], drew["TranslateY"])
            centre = batch.size[::-1] / 2 * ~(drew["ShearX"] | drew["ShearY"])
            others = self._warper.affine(batch, centre, 0, shift, 1, shear)
            turns = self._warper.rotation(batch, None, magnitude * drew["Rotate"])
            self._warper.apply_affine(batch, np.where(drew["Rotate"], turns, others))

    def pick(self, rng: BatchRNG) -> np.ndarray:
        return self.names[rng.below(len(self.names))]


@register(v1.TrivialAugmentWide, v2.TrivialAugmentWide, targets=True)
def _trivial_augment(step: Any, spec: InputSpec) -> Action:
    operations = _Operations(step, spec, step.num_magnitude_bins)
    return lambda batch, rng: operations(
        batch, operations.pick(rng.of("name")), rng.of("bin").below(step.num_magnitude_bins), rng
    )


@register(v1.RandAugment, v2.RandAugment, targets=True)
def _rand_augment(step: Any, spec: InputSpec) -> Action:
    operations = _Operations(step, spec, step.num_magnitude_bins)
    if type(step.magnitude) is not int or not 0 <= step.magnitude < step.num_magnitude_bins:
        raise NoRule("its magnitude is not one of its bins")

    def augment(batch: Lowering, rng: BatchRNG) -> None:
        bins = np.full(len(rng.keys), step.magnitude)
        for turn in range(step.num_ops):
            operations(batch, operations.pick(rng.of("name", turn)), bins, rng.of("sign", turn))

    return augment


@register(v1.AutoAugment, v2.AutoAugment, targets=True)
def _auto_augment(step: Any, spec: InputSpec) -> Action:
    operations = _Operations(step, spec, _AUTO_AUGMENT_BINS)
    known = {_NAMES[name] for name in operations.names}
    policies = step._policies if is_v2(step) else step.policies
    if not all(len(policy) == 2 and {name for name, *_ in policy} <= known for policy in policies):
        raise NoRule("its policies are not pairs of known operations")
    table = np.array([[(_NAMES.index(name), p, bin or 0) for name, p, bin in policy] for policy in policies])

    def augment(batch: Lowering, rng: BatchRNG) -> None:
        for turn, (names, p, bins) in enumerate(table[rng.below(len(table))].transpose(1, 2, 0)):
            names = names * rng.of("applies", turn).chance(p)
            operations(batch, names.astype(np.int64), bins.astype(np.int64), rng.of("sign", turn))

    return augment


@register(v1.AugMix, v2.AugMix, targets=True, frames=False)
def _aug_mix(step: Any, spec: InputSpec) -> Action:
    backend(step, spec)
    as_tensor = spec if spec.is_target else spec._replace(type="tensor")
    operations = _Operations(step, as_tensor, step._PARAMETER_MAX, bool(step.all_ops))
    (alpha, _), width, depth = number_range([step.alpha] * 2, 1e-6, 1e6), step.mixture_width, step.chain_depth
    if {*map(type, (width, depth, step.severity))} != {int} or width < 1:
        raise NoRule("its severity, width and depth are not whole numbers")
    if not 0 < step.severity <= step._PARAMETER_MAX:
        raise NoRule("its severity is not one of its bins")

    def chains(copies: Lowering, rng: BatchRNG) -> None:
        depths = (depth if depth > 0 else 1 + rng.of("depth").below(_DEEPEST)) * np.ones_like(rng.keys, int)
        depths[:: width + 1] = 0  # The image itself.
        for turn in range(depth if depth > 0 else _DEEPEST):
            names = operations.pick(rng.of("name", turn)) * (turn < depths)
            operations(copies, names, rng.of("bin", turn).below(step.severity), rng.of("sign", turn))

    def mix(batch: Lowering, rng: BatchRNG) -> None:
        kept, rest = rng.of("kept").dirichlet(alpha, 2).astype(np.float32)
        shares = rng.of("shares").dirichlet(alpha, width).astype(np.float32) * rest
        batch.mix(np.vstack((kept, shares), dtype=np.float64), partial(chains, rng=rng.split(width + 1)))
        batch.forget_info()

    return mix
