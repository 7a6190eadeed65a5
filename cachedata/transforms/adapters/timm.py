"""Rules for the steps of timm's `create_transform`."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1

from ...kernels.inplace_ops import Backend, Op, Patch
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, never, nothing, register, ruled_class, sometimes
from ..rules.colours import INVERT, painter
from ..rules.conversions import pil_to_tensor, to_tensor
from ..rules.crops import size_column
from ..rules.patches import draw_erasures
from ..rules.resizes import draw_boxes, resampler
from ..rules.settings import interpolation, number_range
from ..rules.stencils import sharpener
from ..rules.warps import Warper
from ..specs import InputSpec
from . import Adapter, require_tested
from .torchvision import ByInput

#: By timm's function: its argument, from the level (1 at a magnitude of 10), a random sign and the hparams.
_LEVELS: dict[str | None, Callable[[np.ndarray, np.ndarray, Any], Any]] = {
    None: lambda level, sign, hparams: 0,
    "_rotate_level_to_arg": lambda level, sign, hparams: sign * level * 30,
    "_enhance_level_to_arg": lambda level, sign, hparams: level * 1.8 + 0.1,
    "_enhance_increasing_level_to_arg": lambda level, sign, hparams: np.maximum(1 + sign * level * 0.9, 0.1),
    "_shear_level_to_arg": lambda level, sign, hparams: sign * level * 0.3,
    "_translate_abs_level_to_arg": lambda level, sign, hparams: sign * level * hparams["translate_const"],
    "_translate_rel_level_to_arg": lambda level, sign, hparams: (
        sign * level * hparams.get("translate_pct", 0.45)
    ),
    "_posterize_level_to_arg": lambda level, sign, hparams: np.floor(level * 4),
    "_posterize_increasing_level_to_arg": lambda level, sign, hparams: 4 - np.floor(level * 4),
    "_posterize_original_level_to_arg": lambda level, sign, hparams: np.floor(level * 4) + 4,
    "_solarize_level_to_arg": lambda level, sign, hparams: np.floor(level * 256).clip(max=256),
    "_solarize_increasing_level_to_arg": lambda level, sign, hparams: (
        256 - np.floor(level * 256).clip(max=256)
    ),
    "_solarize_add_level_to_arg": lambda level, sign, hparams: np.floor(level * 110).clip(max=128),
}
_COLOURS = {
    "auto_contrast": Op.AUTOCONTRAST,
    "equalize": Op.EQUALIZE,
    "invert": Op.SOLARIZE,
    "solarize": Op.SOLARIZE,
    "solarize_add": Op.SOLARIZE_ADD,
    "posterize": Op.POSTERIZE,
    "contrast": Op.CONTRAST,
    "color": Op.SATURATION,
    "brightness": Op.BRIGHTNESS,
}
#: The entry of PIL's matrix that each one sets.
_AFFINE = {
    "shear_x": (0, 1),
    "shear_y": (1, 0),
    "translate_x_abs": (0, 2),
    "translate_y_abs": (1, 2),
    "translate_x_rel": (0, 2),
    "translate_y_rel": (1, 2),
}
_WARPS = *_AFFINE, "rotate"
#: None is an operation that was skipped.
_FUNCTIONS = None, "sharpness", *_WARPS, *_COLOURS
_OPS = np.array([_COLOURS.get(name or "", Op.NONE) for name in _FUNCTIONS])
_HELPERS = "_interpolation", "_check_args_tf", "_randomly_negate"

#: The checksums of the code that each rule follows, in the releases from 0.9.2 to 1.0.32.
_TESTED = {
    "RandomResizedCropAndInterpolation": (0x70843C9A, 0xC52FF4BC),
    "RandAugment": (0xDC37F74F, 0xF39B275E),
    "AutoAugment": (0xC15F96A0, 0xC6931DF1),
    "RandomErasing": (0x4B387837,),
    "MaybeToTensor": (0x0841D48A,),
    "MaybePILToTensor": (0xBDA16812,),
}


def _require_tested(step: Any, *others: Any) -> None:
    require_tested((type(step).__call__, *others), _TESTED[ruled_class(step).__name__])


def _module(step: Any) -> Any:
    return sys.modules[(ruled_class(step) or type(step)).__module__]


@register("timm.data.transforms.RandomResizedCropAndInterpolation", copies_pil=True)
def _resized_crop(step: Any, spec: InputSpec) -> Action:
    _require_tested(step, step.get_params)
    modes = step.interpolation if isinstance(step.interpolation, tuple | list) else [step.interpolation]
    resamplers = [resampler(SimpleNamespace(interpolation=mode, antialias=True), spec) for mode in modes]
    size, scale, ratio = size_column(step.size), number_range(step.scale, 0), number_range(step.ratio, 1e-30)

    def crop(batch: Lowering, rng: BatchRNG) -> None:
        batch.crop(*draw_boxes(batch.size, scale, ratio, rng))
        picks = rng.of("interpolation").below(len(modes))
        for number, resample in enumerate(resamplers):
            with batch.only(picks == number):
                resample(batch, size)

    return crop


class _Operations:
    """A set of timm's `AugmentOp`s, of which a call applies one to each sample."""

    def __init__(self, step: Any, ops: Sequence[Any], spec: InputSpec) -> None:
        module = _module(step)
        names = filter(None, (*_FUNCTIONS, *_LEVELS, *_HELPERS))
        _require_tested(step, module.AugmentOp.__call__, *(getattr(module, name, None) for name in names))
        if spec.type != "pil":
            raise NoRule("its input is not a PIL image")
        if not ops or any(type(op) is not module.AugmentOp or op.kwargs != ops[0].kwargs for op in ops):
            raise NoRule("its operations are not timm's own, with one fill and interpolation")
        self._ops, self._denominator = ops, module._LEVEL_DENOM
        self._functions = np.array([_FUNCTIONS.index(_name(op, op.aug_fn, _FUNCTIONS)) for op in ops])
        self._levels = [_LEVELS[_name(op, op.level_fn, _LEVELS)] for op in ops]
        self._settings = np.array(
            [(op.prob, op.magnitude, op.magnitude_std, op.magnitude_max or self._denominator) for op in ops],
            float,
        )
        self._paint, self._sharpen = painter(step, spec, set(_COLOURS.values())), sharpener(step, spec)
        self._warpers = _warpers(ops[0].kwargs, spec)

    def __call__(self, batch: Lowering, picks: np.ndarray, rng: BatchRNG) -> None:
        """Apply to each sample the operation whose index is in `picks`."""
        p, magnitude, deviation, most = self._settings[picks].T
        functions, amounts = self._functions[picks] * rng.of("applies").chance(p), np.zeros(len(picks))
        uniform = deviation == np.inf
        noise = np.where(uniform, 0, deviation.clip(0)) * rng.of("noise").normal()
        magnitude = np.where(uniform, magnitude * rng.of("share").uniform(1)[0], magnitude + noise)
        level = magnitude.clip(0, most) / self._denominator
        sign = np.where(rng.of("sign").chance(0.5), 1, -1)
        for pick in np.unique(picks).tolist():
            own = picks == pick
            amounts[own] = self._levels[pick](level[own], sign[own], self._ops[pick].hparams)

        drew = dict(zip(_FUNCTIONS, functions == np.arange(len(_FUNCTIONS))[:, None], strict=True))
        amounts[drew["invert"]] = INVERT
        amounts[drew["posterize"]] = amounts[drew["posterize"]].clip(0, 8)
        self._paint(batch, _OPS[functions], amounts)
        with batch.only(drew["sharpness"]):
            self._sharpen(batch, amounts)
        self._warp(batch, drew, amounts, rng.of("interpolation").below(len(self._warpers)))

    def _warp(
        self, batch: Lowering, drew: dict[Any, np.ndarray], amounts: np.ndarray, picks: np.ndarray
    ) -> None:
        matrix = self._warpers[0].rotation(batch, None, np.where(drew["rotate"], amounts, 0))
        for name, (row, column) in _AFFINE.items():
            unit = batch.size[1 - row] if name.endswith("_rel") else 1
            matrix[row, column] += np.where(drew[name], amounts * unit, 0)
        warped = np.any([drew[name] for name in _WARPS], axis=0)
        for number, warper in enumerate(self._warpers):
            with batch.only(warped & (picks == number)):
                warper.apply_affine(batch, matrix)


def _name(op: Any, function: Any, known: Any) -> Any:
    name = getattr(function, "__name__", None)
    if name not in known or function is not (name and getattr(_module(op), name)):
        raise NoRule(f"its operation {op.name} has no batched rule")
    return name


def _warpers(options: dict[str, Any], spec: InputSpec) -> list[Warper]:
    """Return a Warper for each interpolation that the operations pick from."""
    if set(options) != {"fillcolor", "resample"}:
        raise NoRule("its operations have options of their own")
    fill, modes = options["fillcolor"], options["resample"]
    fill = fill if type(fill) is tuple else (fill,)
    if len(fill) != spec.channels or not all(type(level) is int and 0 <= level <= 255 for level in fill):
        raise NoRule("its fill is not one level for each channel")
    modes = modes if isinstance(modes, tuple | list) else [modes]
    return [Warper(spec, Backend.PIL, interpolation(SimpleNamespace(interpolation=m)), fill) for m in modes]


@register("timm.data.auto_augment.RandAugment")
def _rand_augment(step: Any, spec: InputSpec) -> Action:
    operations, layers = _Operations(step, step.ops, spec), step.num_layers
    weights = None if step.choice_weights is None else np.array(step.choice_weights, float)[:, None]
    if weights is not None and (
        len(weights) != len(step.ops) or not (weights > 0).all() or layers > len(weights)
    ):
        raise NoRule("its weights are not one positive number for each operation")

    def augment(batch: Lowering, rng: BatchRNG) -> None:
        if weights is None:
            picks = [rng.of("pick", layer).below(len(step.ops)) for layer in range(layers)]
        else:  # Without replacement: the first to finish, of exponential waits at these rates.
            picks = list((-np.log1p(-rng.uniform(len(weights))) / weights).argsort(axis=0)[:layers])
        for layer, own in enumerate(picks):
            operations(batch, own, rng.of(layer))

    return augment


@register("timm.data.auto_augment.AutoAugment")
def _auto_augment(step: Any, spec: InputSpec) -> Action:
    if len(lengths := set(map(len, step.policy))) != 1:
        raise NoRule("its sub-policies differ in length")
    operations, length = _Operations(step, [op for ops in step.policy for op in ops], spec), lengths.pop()

    def augment(batch: Lowering, rng: BatchRNG) -> None:
        firsts = rng.below(len(step.policy)) * length
        for layer in range(length):
            operations(batch, firsts + layer, rng.of(layer))

    return augment


@register("timm.data.random_erasing.RandomErasing")
def _erasing(step: Any, spec: InputSpec) -> Action:
    _require_tested(step, type(step)._erase, _module(step)._get_pixels)
    if (spec.type, spec.dtype) != ("tensor", torch.float32) or str(step.device) != "cpu":
        raise NoRule("it does not work on a float32 tensor on the CPU")
    if step.rand_color and not step.per_pixel:
        raise NoRule("mode='rand' has no batched rule")
    least, most = step.min_count, step.max_count
    if type(least) is not int or type(most) is not int or not 0 < least <= most:
        raise NoRule("its counts are not a range of positive numbers")
    scale, ratios = number_range((step.min_area, step.max_area), 0), number_range(step.log_aspect_ratio)

    def erase(batch: Lowering, rng: BatchRNG) -> None:
        counts = least + rng.of("count").below(most - least + 1)
        for turn in range(most):
            found, numbers = draw_erasures(batch.size, np.divide.outer(scale, counts), ratios, rng.of(turn))
            batch.add_inplace(
                Patch(found & (turn < counts), numbers, (0.0,) * spec.channels, float(step.per_pixel))
            )

    return sometimes(step.probability, erase)


@register("timm.data.transforms.MaybeToTensor", "timm.data.transforms.MaybePILToTensor", keeps_spec=never)
def _maybe_to_tensor(step: Any, spec: InputSpec) -> Action:
    _require_tested(step)
    convert = to_tensor if ruled_class(step).__name__ == "MaybeToTensor" else pil_to_tensor
    return nothing if spec.is_tensor else convert(step, spec)


def _equivalent(step: Any) -> ByInput | None:
    if (type(step).__module__, type(step).__name__) != ("timm.data.transforms", "MaybeToTensor"):
        return None
    return ByInput([], v1.ToTensor(), [])


ADAPTER = Adapter(equivalent=_equivalent)
