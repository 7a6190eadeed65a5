"""Rules for the tensor and dtype conversions, and Normalize."""

from numbers import Real
from typing import Any, Literal

import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..kernels.primitives import Normalize, Scaling
from .draws import Draws
from .kinds import TENSOR_DTYPES, Kind
from .lowering import Lowering
from .rule import Action, NoRule, Rule, is_v2


def _converter(type: Literal["tensor", "image"], dtype: torch.dtype, scaling: Scaling = "none") -> Action:
    if dtype not in TENSOR_DTYPES:
        raise NoRule(f"the kernels do not write {dtype}")

    def convert(batch: Lowering, draws: Draws) -> None:
        batch.kind = batch.kind._replace(type=type)
        batch.convert(dtype, scaling)

    return convert


def _tensor_type(kind: Kind) -> Literal["tensor", "image"]:
    if not kind.is_tensor:
        raise NoRule("its input is not a tensor")
    return "image" if kind.type == "image" else "tensor"


def _to_tensor(step: Any, kind: Kind) -> Action:
    if kind.is_tensor:
        raise NoRule("its input is already a tensor")
    return _converter("tensor", torch.get_default_dtype() if kind.dtype == torch.uint8 else kind.dtype, "v1")


def _pil_to_tensor(step: Any, kind: Kind) -> Action:
    if kind.type != "pil":
        raise NoRule("its input is not a PIL image")
    return _converter("tensor", kind.dtype)


def _to_image(step: Any, kind: Kind) -> Action:
    return _converter("image", kind.dtype)


def _to_pure_tensor(step: Any, kind: Kind) -> Action:
    _tensor_type(kind)
    return _converter("tensor", kind.dtype)


def _convert_image_dtype(step: Any, kind: Kind) -> Action:
    return _converter(_tensor_type(kind), step.dtype, "v2" if is_v2(step) else "v1")


def _to_dtype(step: Any, kind: Kind) -> Action:
    type, dtype = _tensor_type(kind), step.dtype
    if isinstance(dtype, dict):
        dtype = dtype.get(tv_tensors.Image if type == "image" else torch.Tensor, dtype.get("others"))
        if dtype is None:
            raise NoRule("it names no dtype for images")
    return _converter(type, dtype, "v2" if step.scale else "none")


def _normalize(step: Any, kind: Kind) -> Action:
    if not kind.dtype.is_floating_point or not kind.is_tensor:
        raise NoRule("its input is not a float tensor")
    operation = Normalize(_per_channel(step.mean, kind), _per_channel(step.std, kind))
    if not all(operation.std):
        raise NoRule("its std is zero")
    return lambda batch, draws: batch.apply(operation)


def _per_channel(values: Any, kind: Kind) -> tuple[float, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, list | tuple) else [values]
    numbers = all(type(v) is float or isinstance(v, Real) or getattr(v, "ndim", None) == 0 for v in values)
    if not numbers or len(values) not in (1, kind.channels):
        raise NoRule("its mean or std is not one number for each channel")
    return tuple(map(float, values)) * (kind.channels // len(values))


RULES = [
    Rule((v1.ToTensor, v2.ToTensor), _to_tensor),
    Rule((v1.PILToTensor, v2.PILToTensor), _pil_to_tensor),
    Rule((v2.ToImage,), _to_image),
    Rule((v2.ToPureTensor,), _to_pure_tensor),
    Rule((v1.ConvertImageDtype, v2.ConvertImageDtype), _convert_image_dtype),
    Rule((v2.ToDtype,), _to_dtype),
    Rule((v1.Normalize, v2.Normalize), _normalize),
]
