"""Rules for the tensor and dtype conversions, and Normalize."""

from numbers import Real
from typing import Any, Literal, cast

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...kernels.primitives import Normalize, Scaling
from ..batch_rng import BatchRNG
from ..lowering import Lowering
from ..rule import Action, NoRule, is_v2, never, nothing, register
from ..specs import CLASSES, MASK_DTYPES, PIL_MODES, TENSOR_DTYPES, InputSpec
from .settings import per_channel, require_image

_TensorType = Literal["tensor", "image", "video"]


def _converter(type: _TensorType, dtype: torch.dtype, scaling: Scaling = "none") -> Action:
    if dtype not in TENSOR_DTYPES:
        raise NoRule(f"the kernels do not write {dtype}")

    def convert(batch: Lowering, rng: BatchRNG) -> None:
        batch.spec = batch.spec._replace(type=type)
        batch.convert(dtype, scaling)

    return convert


def _tensor_type(spec: InputSpec) -> _TensorType:
    if not spec.is_tensor:
        raise NoRule("its input is not a tensor")
    return cast(_TensorType, spec.type)


@register(v1.ToTensor, v2.ToTensor, free=True, copies_pil=True, keeps_spec=never)
def to_tensor(step: Any, spec: InputSpec) -> Action:
    if spec.is_tensor:
        raise NoRule("its input is already a tensor")
    return _converter("tensor", torch.get_default_dtype() if spec.dtype == torch.uint8 else spec.dtype, "v1")


@register(v1.PILToTensor, v2.PILToTensor, free=True, copies_pil=True, keeps_spec=never)
def pil_to_tensor(step: Any, spec: InputSpec) -> Action:
    if spec.type != "pil":
        raise NoRule("its input is not a PIL image")
    return _converter("tensor", spec.dtype)


@register(v2.ToImage, free=True, copies_pil=True, keeps_spec=never)
def _to_image(step: Any, spec: InputSpec) -> Action:
    return nothing if spec.type == "video" else _converter("image", spec.dtype)


@register(v1.ToPILImage, v2.ToPILImage, keeps_spec=never, frames=False)
def _to_pil_image(step: Any, spec: InputSpec) -> Action:
    if spec.type == "pil" or spec.dtype not in (torch.uint8, torch.float32):
        raise NoRule("its input is not a uint8 or float32 tensor or array")
    if spec.channels not in PIL_MODES or step.mode not in (None, PIL_MODES[spec.channels]):
        raise NoRule("its mode is not L, LA, RGB or RGBA")

    def convert(batch: Lowering, rng: BatchRNG) -> None:
        batch.convert(torch.uint8, "pil")
        if spec.dtype != torch.uint8:  # So that later conversions start from bytes, which have tables.
            batch.flush()
        batch.spec = batch.spec._replace(type="pil")
        batch.forget_info()

    return convert


def _cast_target(spec: InputSpec, dtype: torch.dtype | None) -> Action:
    if spec.type == "mask" and dtype not in (None, *MASK_DTYPES):
        raise NoRule(f"the kernels do not write masks of {dtype}")
    return nothing if dtype is None else lambda batch, rng: batch.convert(dtype, "none")


def _unwrap_target(batch: Lowering, rng: BatchRNG) -> None:
    batch.spec = batch.spec._replace(type="plain")


@register(v2.ToPureTensor, free=True, targets=True, keeps_spec=never)
def _to_pure_tensor(step: Any, spec: InputSpec) -> Action:
    if spec.is_target:
        return _unwrap_target
    _tensor_type(spec)
    return _converter("tensor", spec.dtype)


@register(v1.ConvertImageDtype, v2.ConvertImageDtype, free=True, targets=True, keeps_spec=never)
def _convert_image_dtype(step: Any, spec: InputSpec) -> Action:
    if spec.is_target:
        return _cast_target(spec, step.dtype)
    return _converter(_tensor_type(spec), step.dtype, "v2" if is_v2(step) else "v1")


@register(v2.ToDtype, free=True, targets=True, keeps_spec=never)
def _to_dtype(step: Any, spec: InputSpec) -> Action:
    type, dtype = spec.type if spec.is_target else _tensor_type(spec), step.dtype
    if isinstance(dtype, dict):
        if CLASSES[type] not in dtype and "others" not in dtype:
            raise NoRule(f"it names no dtype for {CLASSES[type].__name__}")
        dtype = dtype.get(CLASSES[type], dtype.get("others"))
    elif spec.is_target:
        return nothing
    if spec.is_target or dtype is None:
        return _cast_target(spec, dtype)
    return _converter(_tensor_type(spec), dtype, "v2" if step.scale else "none")


@register(v2.Identity, torch.nn.Identity)
def _identity(step: Any, spec: InputSpec) -> Action:
    require_image(spec)
    return nothing


@register(v1.Normalize, v2.Normalize, free=True, keeps_spec=never)
def _normalize(step: Any, spec: InputSpec) -> Action:
    if not spec.dtype.is_floating_point or not spec.is_tensor:
        raise NoRule("its input is not a float tensor")
    operation = Normalize(_per_channel(step.mean, spec), _per_channel(step.std, spec))
    if not all(operation.std):
        raise NoRule("its std is zero")
    return lambda batch, rng: batch.apply(operation)


def _per_channel(values: Any, spec: InputSpec) -> tuple[float, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(map(float, per_channel(values, spec, "mean or std", _is_number)))


def _is_number(value: Any) -> bool:
    return type(value) is float or isinstance(value, Real) or getattr(value, "ndim", None) == 0
