"""What a step would have been given. Torchvision's results depend on it, so the rules' results do too."""

from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors

PIL_CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
PIL_MODES = {channels: mode for mode, channels in PIL_CHANNELS.items()}
_ARRAY_DTYPES = {np.dtype(np.uint8): torch.uint8, np.dtype(np.float32): torch.float32}
TENSOR_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
MASK_DTYPES = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32)
#: By `InputSpec.type`. A target that ToPureTensor has unwrapped is "plain".
CLASSES = {
    "tensor": torch.Tensor,
    "image": tv_tensors.Image,
    "mask": tv_tensors.Mask,
    "boxes": tv_tensors.BoundingBoxes,
    "keypoints": tv_tensors.KeyPoints,
}
#: What v2 transforms pass through, beside tensors that are not the image.
_BYSTANDERS = str | bytes | int | float | np.generic | PurePath | Enum | None


class InputSpec(NamedTuple):
    #: "image" is tv_tensors.Image, and "array" is an HW or HWC numpy array.
    type: Literal["pil", "array", "tensor", "image", "mask", "boxes", "keypoints", "plain"]
    dtype: torch.dtype
    channels: int

    @property
    def is_tensor(self) -> bool:
        return self.type in ("tensor", "image")

    @property
    def is_target(self) -> bool:
        return self.type in ("mask", "boxes", "keypoints", "plain")


class JointSpec(NamedTuple):
    """An image and its targets, anywhere in tuples, lists and dicts, as v2 transforms take them."""

    #: The image comes first.
    members: tuple[InputSpec, ...]
    #: Whether no other tensor precedes the image. Torchvision takes the first for one that has lost its type.
    image_leads: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.members[0].dtype


def pil_kind(mode: str) -> InputSpec | None:
    return InputSpec("pil", torch.uint8, PIL_CHANNELS[mode]) if mode in PIL_CHANNELS else None


def array_kind(dtype: np.dtype[Any], shape: tuple[int, ...]) -> InputSpec | None:
    if dtype not in _ARRAY_DTYPES or len(shape) not in (2, 3):
        return None
    return InputSpec("array", _ARRAY_DTYPES[dtype], shape[2] if len(shape) == 3 else 1)


def tensor_kind(cls: type, dtype: torch.dtype, shape: tuple[int, ...]) -> InputSpec | None:
    if cls not in (torch.Tensor, tv_tensors.Image) or dtype not in TENSOR_DTYPES or len(shape) != 3:
        return None
    return InputSpec("tensor" if cls is torch.Tensor else "image", dtype, shape[0])


def target_kind(cls: type, dtype: torch.dtype, dimensions: int) -> InputSpec | None:
    if cls is tv_tensors.Mask:
        return InputSpec("mask", dtype, 1) if dtype in MASK_DTYPES and dimensions in (2, 3) else None
    if cls in (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints):
        return InputSpec("boxes" if cls is tv_tensors.BoundingBoxes else "keypoints", dtype, 1)
    return None


def kind_of(value: Any) -> InputSpec | JointSpec | None:
    """None for anything that the kernels do not take."""
    if not isinstance(value, tuple | list | dict):
        return _image_kind(value)
    found = bundle_in(tree_leaves(value))
    return found and found[0]


def bundle_in(leaves: list[Any]) -> tuple[JointSpec, list[int]] | None:
    """And which of the leaves its members are."""
    places = [n for n, leaf in enumerate(leaves) if not isinstance(leaf, _BYSTANDERS)]
    typed = [n for n in places if isinstance(leaves[n], Image.Image | tv_tensors.Image)]
    plain = [n for n in places if type(leaves[n]) is torch.Tensor]
    targets = sorted({*places} - {*typed, *plain})
    if len(images := typed or plain[:1]) != 1:
        return None
    kinds = [_image_kind(leaves[images[0]])]
    for leaf in map(leaves.__getitem__, targets):
        usable = isinstance(leaf, torch.Tensor) and leaf.is_cpu and not leaf.requires_grad
        kinds.append(target_kind(type(leaf), leaf.dtype, leaf.ndim) if usable else None)
    members = tuple(filter(None, kinds))
    return (
        (JointSpec(members, images[0] == places[0]), images + targets) if len(members) == len(kinds) else None
    )


def _image_kind(value: Any) -> InputSpec | None:
    if isinstance(value, Image.Image):
        return pil_kind(value.mode)
    if type(value) in (np.ndarray, np.memmap):
        return array_kind(value.dtype, value.shape)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        return None if value.requires_grad else tensor_kind(type(value), value.dtype, value.shape)
    return None


def common_kind(values: list[Any]) -> InputSpec | None:
    kinds = set(map(_image_kind, values))
    return kinds.pop() if len(kinds) == 1 else None
