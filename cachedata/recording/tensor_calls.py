"""Records the calls that make a tensor of an image, and those that change its values."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from ..introspect.hooks import Hook
from ..introspect.libraries import is_users
from ..kernels.primitives import Convert, Filter, Normalize
from ..transforms.specs import MASK_DTYPES, TENSOR_DTYPES
from . import steps
from .context import Recording, current
from .loads import Values, loader
from .lower import Piece, Planes
from .pil_core import node_of
from .results import Pixels, key_of
from .sources import Source
from .steps import Arithmetic, Step
from .tensor_views import assign, constant, given, is_canvas, join, like, records, then
from .tensors import DeferredTensor, Unfit, deferred, require, settle_now

Tensor = torch.Tensor
_CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "byte": torch.uint8,
    "bool": torch.bool,
}
#: For each function, the method that computes the same, and whether the function works in place.
_ARITHMETIC = {
    **{
        f: (name, False)
        for name in ("add", "sub", "mul", "div")
        for f in (getattr(Tensor, name), getattr(torch, name))
    },
    **{getattr(Tensor, f"{name}_"): (name, True) for name in ("add", "sub", "mul", "div")},
    **{getattr(Tensor, name): (name, False) for name in ("gt", "ge", "lt", "le", "eq", "ne", "__rsub__")},
    **{
        getattr(Tensor, f"__{name}__"): (name, False)
        for name in ("add", "sub", "mul", "gt", "ge", "lt", "le", "eq", "ne")
    },
    **{getattr(Tensor, f"__i{name}__"): (name, True) for name in ("add", "sub", "mul")},
    Tensor.__truediv__: ("div", False),
    Tensor.__itruediv__: ("div", True),
    Tensor.__radd__: ("add", False),
    Tensor.__rmul__: ("mul", False),
}
#: The recorded calls whose result is a copy, unless it is their input.
COPYING = {getattr(Tensor, name) for name in (*_CASTS, "to", "type", "contiguous")}
COPYING |= {function for function, (_, in_place) in _ARITHMETIC.items() if not in_place}
_TO_FLOAT = steps.finishing(Convert(torch.float32, "none"))
#: These after `_TO_FLOAT` are torchvision's two scalings of bytes, for which the kernels have a formula.
_SCALINGS = {("div", 255): "v1", ("mul", 1 / 255): "v2"}
_FILTERS = {"bilinear": Filter.BILINEAR, "bicubic": Filter.BICUBIC}
_NEAREST = {"nearest": Filter.NEAREST_FLOOR, "nearest-exact": Filter.NEAREST_EXACT}


def _finished(value: Planes, operation: Any, dtype: torch.dtype) -> Planes:
    require(dtype in TENSOR_DTYPES or dtype in MASK_DTYPES)
    return then(value, steps.finishing(operation), dtype=dtype)


@records(*_CASTS, "to", "type")
def _cast(function: Any, tensor: Any, *args: Any, dtype: Any = None, **others: Any) -> Any:
    value = given(tensor, *args[dtype is None :], **others)
    dtype = _CASTS.get(function.__name__) if not args and dtype is None else dtype or args[0]
    require(isinstance(dtype, torch.dtype))
    return tensor if dtype == value.dtype else like(tensor, _finished(value, Convert(dtype, "none"), dtype))


@records(*_ARITHMETIC)
def _arithmetic(function: Any, tensor: Any = None, other: Any = None, *more: Any, **others: Any) -> Any:
    value, (method, in_place) = given(tensor, *more, **others), _ARITHMETIC[function]
    operand, kind = other, cast(Any, type(other))
    if kind is Tensor:
        require(other.is_cpu and not other.requires_grad and other.ndim <= len(value.shape))
        operand, kind = other.item() if other.ndim == 0 else _per_channel(other, value), other.dtype
    require(type(operand) in (int, float, tuple) and not (isinstance(kind, torch.dtype) and kind.is_complex))
    dtype = _result_dtype(method, kind, type(operand) is tuple, value.dtype, torch.get_default_dtype())
    require(dtype and (dtype == value.dtype or not in_place) and (kind is not int or abs(operand) < 256))
    assert dtype is not None
    scaling: Any = _SCALINGS.get((method, operand)) if kind in (int, float) else None
    if scaling and all(type(piece) is Piece and _is_float_of_bytes(piece) for piece in value.pieces):
        value = value._replace(pieces=tuple(piece._replace(steps=piece.steps[:-1]) for piece in value.pieces))  # type: ignore[call-arg, union-attr]
        result = _finished(value, Convert(dtype, scaling), dtype)
    else:
        result = _finished(value, Arithmetic(method, operand, kind, dtype), dtype)
    return assign(tensor, result) if in_place else like(tensor, result)


def _is_float_of_bytes(piece: Any) -> bool:
    finishes = [step.kind for step in piece.steps if step.kind[0] is steps.finish]
    return finishes == [_TO_FLOAT.kind] and piece.steps[-1].kind == _TO_FLOAT.kind


def _per_channel(other: Tensor, value: Planes) -> tuple[float, ...]:
    channels = value.shape[-3] if len(value.shape) > 2 else 0
    require(other.shape[-3:] == (channels, 1, 1) and other.numel() == channels)
    require(all(piece.channels == channels for piece in value.pieces))
    return tuple(other.reshape(-1).tolist())


@lru_cache(maxsize=256)
def _result_dtype(method: str, kind: Any, is_each: bool, dtype: torch.dtype, _: Any) -> torch.dtype | None:
    one = (1,) if is_each else 1 if isinstance(kind, torch.dtype) else kind(1)
    try:
        return Arithmetic(method, one, kind, dtype)(torch.ones(1, 1, 1, dtype=dtype, device="cpu")).dtype
    except RuntimeError:
        return None


def _on_stand_ins(name: str, record: Callable[..., Any]) -> Hook:
    def handler(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) is DeferredTensor:
            with suppress(Unfit):
                return record(tensor, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    return Hook(name, handler)


def _normalize(tensor: Any, mean: Any, std: Any, inplace: Any) -> Any:
    value = given(tensor)
    require(value.dtype == torch.float32 and len(value.shape) > 2)
    require(all(piece.channels == value.shape[-3] for piece in value.pieces))
    operation = Normalize(_terms(mean, value.shape[-3]), _terms(std, value.shape[-3]))
    require(min(map(abs, operation.std)) > 1e-30)
    result = _finished(value, operation, value.dtype)
    return assign(tensor, result) if inplace else like(tensor, result)


def _terms(values: Any, channels: int) -> tuple[float, ...]:
    values = values.tolist() if type(values) in (np.ndarray, Tensor) else values
    values = values if type(values) in (list, tuple) else [values]
    require(len(values) in (1, channels) and all(isinstance(value, int | float) for value in values))
    return tuple(map(float, values)) * (channels // len(values))


def _resize(tensor: Any, size: Any, interpolation: Any, antialias: Any) -> Any:
    value, name = given(tensor), getattr(interpolation, "value", interpolation)
    require(type(size) in (list, tuple) and len(size) == 2 and all(type(n) is int and n > 1 for n in size))
    require(value.dtype in (torch.uint8, torch.float32) and len(value.shape) in (3, 4))
    filter = _NEAREST.get(name) or (antialias is True and _FILTERS.get(name))
    require(filter and max(size) <= 1 << 14)
    return like(
        tensor, then(value, Step((steps.resample, filter), tuple(size)), shape=(*value.shape[:-2], *size))
    )


def _resize_v2(tensor: Any, size: Any, interpolation: Any, max_size: Any, antialias: Any) -> Any:
    height, width = given(tensor).shape[-2:]
    require(max_size is None and getattr(interpolation, "value", interpolation) != "bicubic")
    size = [size] if type(size) is int else size
    if type(size) in (list, tuple) and len(size) == 1 and type(short := size[0]) is int:
        long = int(short * max(height, width) / min(height, width))
        size = (long, short) if width <= height else (short, long)
    require(type(size) in (list, tuple) and tuple(size) != (height, width))
    return _resize(tensor, size, interpolation, antialias)


def _bytes_as_planes(recording: Recording, image: Any) -> Planes | None:
    """Describe a PIL image or an array of bytes. One that is not put off is copied, as torchvision does."""
    if isinstance(image, Image.Image):
        piece = Piece.of_image(image) if node_of(image) or recording.defers(image.size) else None
        return piece and Planes((piece,), (piece.channels, *image.size[::-1]), torch.uint8)
    if type(image) is not np.ndarray or image.dtype != np.uint8 or image.ndim not in (2, 3):
        return None
    source = image.shape[0], image.shape[1], image.shape[2] if image.ndim == 3 else 1
    # Torch refuses negative strides.
    if not recording.defers(source) or not 0 < source[2] <= 4 or min(image.strides) < 0:
        return None
    return Planes(
        (Piece(Pixels.of(image.tobytes()), source, (), source[2]),), (source[2], *source[:2]), torch.uint8
    )


def deferring() -> Recording | None:
    recording = current()
    return recording if recording and recording.defers_tensors else None


def _to_tensor(original: Callable[..., Any], image: Any) -> Any:
    if (recording := deferring()) and (value := _bytes_as_planes(recording, image)):
        dtype = torch.get_default_dtype()
        return deferred(recording, _finished(value, Convert(dtype, "v1"), dtype))
    return original(image)


def _pil_to_tensor(original: Callable[..., Any], image: Any) -> Any:
    if (
        (recording := deferring())
        and isinstance(image, Image.Image)
        and (value := _bytes_as_planes(recording, image))
    ):
        return deferred(recording, value._replace(interleaved=value.shape[0] > 1))
    return original(image)


def _collate(original: Callable[..., Any], batch: Any, **others: Any) -> Any:
    if stand_ins := [tensor for tensor in batch if type(tensor) is DeferredTensor]:
        with suppress(Unfit):
            return join(torch.stack, batch)
        settle_now(stand_ins)
    return original(batch, **others)


def _zeros(original: Callable[..., Any], *sizes: Any, **keywords: Any) -> Any:
    """Put off the tensor into which a `collate_fn` will copy images of different sizes."""
    recording, dtype = deferring(), keywords.get("dtype") or torch.get_default_dtype()
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if (
        recording
        and keywords.keys() <= {"dtype", "device"}
        and str(keywords.get("device") or torch.get_default_device()) == "cpu"
        and all(type(size) is int for size in shape)
        and is_canvas(shape)
        and dtype in TENSOR_DTYPES
        and is_users(sys._getframe(2).f_globals.get("__name__"))
    ):
        return constant(recording, shape, 0, dtype)
    return original(*sizes, **keywords)


class _DecodedImages:
    """Keeps what torchvision decodes as pixels that the kernels can read where they lie."""

    @staticmethod
    def get(recording: Recording, key: bytes) -> tuple[Any, int | None] | None:
        results = recording.results
        assert results is not None
        if (pixels := results.pixels(key[::-1])) is None or (source := results.get(key)) is None:
            return Values.get(recording, key_of(key))
        if recording.defers_tensors and recording.defers(source):
            return _decoded(recording, pixels, source), None
        return torch.from_numpy(pixels.raw().data.copy()).view(source).permute(2, 0, 1), None

    @staticmethod
    def put(recording: Recording, key: bytes, image: Any, _: None, source: Source | None) -> tuple[Any, Any]:
        results, fits = (
            recording.results,
            type(image) is Tensor and image.dtype == torch.uint8 and image.is_cpu,
        )
        if (
            not fits
            or results is None
            or image.ndim != 3
            or not (dense := image.permute(1, 2, 0)).is_contiguous()
        ):
            return Values.put(recording, key_of(key), image, None, source)
        data = dense.numpy().tobytes()
        if source:
            results.put(key, tuple(dense.shape))
            results.put_pixels(key[::-1], data, dense.shape, source.jpeg)
        if recording.defers_tensors and recording.defers(dense.shape):
            return _decoded(recording, results.pixels(key[::-1]) or Pixels.of(data), tuple(dense.shape)), None
        return image, None


def _decoded(recording: Recording, pixels: Pixels, source: Any) -> Any:
    shape = source[2], *source[:2]
    return deferred(
        recording, Planes((Piece(pixels, source, (), shape[0]),), shape, torch.uint8, shape[0] > 1)
    )


_V1, _V2 = "torchvision.transforms._functional_tensor", "torchvision.transforms.v2.functional"
HOOKS = [
    Hook("torchvision.transforms.functional:to_tensor", _to_tensor),
    Hook("torchvision.transforms.functional:pil_to_tensor", _pil_to_tensor),
    _on_stand_ins(f"{_V1}:normalize", _normalize),
    _on_stand_ins(f"{_V2}._misc:normalize_image", _normalize),
    _on_stand_ins(f"{_V1}:resize", _resize),
    _on_stand_ins(f"{_V2}._geometry:resize_image", _resize_v2),
]
LOADING_HOOKS = [
    loader(f"torchvision.io.image:{name}", storage=_DecodedImages)
    for name in ("read_image", "decode_image", "decode_jpeg", "decode_png", "decode_webp")
]
COLLATING_HOOKS = [
    Hook("torch.utils.data._utils.collate:collate_tensor_fn", _collate),
    Hook("torch:zeros", _zeros),
]
