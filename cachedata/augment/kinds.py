"""What a step would have been given. Torchvision's results depend on it, so the rules' results do too."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

PIL_CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
PIL_MODES = {channels: mode for mode, channels in PIL_CHANNELS.items()}
_ARRAY_DTYPES = {np.dtype(np.uint8): torch.uint8, np.dtype(np.float32): torch.float32}
TENSOR_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Kind(NamedTuple):
    #: "image" is tv_tensors.Image, and "array" is an HW or HWC numpy array.
    type: Literal["pil", "array", "tensor", "image"]
    dtype: torch.dtype
    channels: int

    @property
    def is_tensor(self) -> bool:
        return self.type in ("tensor", "image")


def pil_kind(mode: str) -> Kind | None:
    return Kind("pil", torch.uint8, PIL_CHANNELS[mode]) if mode in PIL_CHANNELS else None


def array_kind(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Kind | None:
    if dtype not in _ARRAY_DTYPES or len(shape) not in (2, 3):
        return None
    return Kind("array", _ARRAY_DTYPES[dtype], shape[2] if len(shape) == 3 else 1)


def tensor_kind(cls: type, dtype: torch.dtype, shape: tuple[int, ...]) -> Kind | None:
    if cls not in (torch.Tensor, tv_tensors.Image) or dtype not in TENSOR_DTYPES or len(shape) != 3:
        return None
    return Kind("tensor" if cls is torch.Tensor else "image", dtype, shape[0])


def kind_of(value: Any) -> Kind | None:
    """None for anything that the kernels do not take."""
    if isinstance(value, Image.Image):
        return pil_kind(value.mode)
    if type(value) in (np.ndarray, np.memmap):
        return array_kind(value.dtype, value.shape)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        return None if value.requires_grad else tensor_kind(type(value), value.dtype, value.shape)
    return None


def common_kind(values: list[Any]) -> Kind | None:
    kinds = set(map(kind_of, values))
    return kinds.pop() if len(kinds) == 1 else None
