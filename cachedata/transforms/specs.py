"""What a step would have been given. Torchvision's results depend on it, so the rules' results do too."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors

from .roles import KeyPoints, torchvision_image

PIL_CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
PIL_MODES = {channels: mode for mode, channels in PIL_CHANNELS.items()}
_ARRAY_DTYPES = {np.dtype(np.uint8): torch.uint8, np.dtype(np.float32): torch.float32}
_KEYWORD_DTYPES = {**_ARRAY_DTYPES, np.dtype(np.int16): torch.int16, np.dtype(np.int32): torch.int32}
TENSOR_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
MASK_DTYPES = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32)
#: By `InputSpec.type`. A target that ToPureTensor has unwrapped is "plain".
CLASSES = {
    "tensor": torch.Tensor,
    "image": tv_tensors.Image,
    "video": tv_tensors.Video,
    "mask": tv_tensors.Mask,
    "boxes": tv_tensors.BoundingBoxes,
    "keypoints": KeyPoints,
}
_VIDEO_TYPES: dict[type, Any] = {CLASSES[name]: name for name in ("tensor", "image", "video")}


class InputSpec(NamedTuple):
    #: "image" is tv_tensors.Image, and "array" is an HW or HWC numpy array.
    type: Literal["pil", "array", "tensor", "image", "video", "mask", "boxes", "keypoints", "plain"]
    dtype: torch.dtype
    channels: int

    @property
    def is_tensor(self) -> bool:
        return self.type in ("tensor", "image", "video")

    @property
    def is_target(self) -> bool:
        return self.type in ("mask", "boxes", "keypoints", "plain")


class JointSpec(NamedTuple):
    """An image or a video with its targets, anywhere in tuples, lists and dicts, as v2 takes them."""

    #: The image comes first.
    members: tuple[InputSpec, ...]
    #: Whether no other tensor precedes the image. Torchvision takes the first for one that has lost its type.
    image_leads: bool
    #: Whether the image is a tensor of four dimensions. Its spec is then that of a frame.
    frames: bool = False
    #: Whether it is in no container, so that v1 transforms take it too.
    alone: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.members[0].dtype


class ArraySpec(NamedTuple):
    """An HW or HWC numpy array that is not empty."""

    dtype: torch.dtype
    channels: int
    dimensions: int


class KeywordSpec(NamedTuple):
    """The arguments of a call by keywords. The step's adapter knows which are images and masks."""

    arrays: dict[str, ArraySpec]
    others: dict[str, Any]


class Keywords(dict[str, Any]):
    """A result that the next step is given as `**result`."""


Spec = InputSpec | JointSpec | KeywordSpec


def keyword_spec(keywords: dict[str, Any]) -> KeywordSpec:
    arrays = {
        key: ArraySpec(_KEYWORD_DTYPES[value.dtype], (*value.shape, 1)[2], value.ndim)
        for key, value in keywords.items()
        if type(value) is np.ndarray
        and value.dtype in _KEYWORD_DTYPES
        and value.ndim in (2, 3)
        and value.size
    }
    return KeywordSpec(arrays, {key: value for key, value in keywords.items() if key not in arrays})


def pil_spec(mode: str) -> InputSpec | None:
    return InputSpec("pil", torch.uint8, PIL_CHANNELS[mode]) if mode in PIL_CHANNELS else None


def array_spec(dtype: np.dtype[Any], shape: tuple[int, ...]) -> InputSpec | None:
    if dtype not in _ARRAY_DTYPES or len(shape) not in (2, 3):
        return None
    return InputSpec("array", _ARRAY_DTYPES[dtype], shape[2] if len(shape) == 3 else 1)


def tensor_spec(cls: type, dtype: torch.dtype, shape: tuple[int, ...]) -> InputSpec | None:
    if cls not in (torch.Tensor, tv_tensors.Image) or dtype not in TENSOR_DTYPES or len(shape) != 3:
        return None
    return InputSpec("tensor" if cls is torch.Tensor else "image", dtype, shape[0])


def target_spec(cls: type, dtype: torch.dtype, dimensions: int) -> InputSpec | None:
    if cls is tv_tensors.Mask:
        return InputSpec("mask", dtype, 1) if dtype in MASK_DTYPES and dimensions in (2, 3) else None
    if cls in (tv_tensors.BoundingBoxes, KeyPoints):
        return InputSpec("boxes" if cls is tv_tensors.BoundingBoxes else "keypoints", dtype, 1)
    return None


def spec_of(value: Any) -> Spec | None:
    """Describe a step's input. Return None for anything that the kernels do not take."""
    alone = not isinstance(value, tuple | list | dict)
    if alone and not frame_spec(value):
        return _image_spec(value)
    if type(value) is Keywords:
        return keyword_spec(value)
    found = joint_spec_in(tree_leaves(value), alone)
    return found and found[0]


def joint_spec_in(leaves: list[Any], alone: bool) -> tuple[JointSpec, list[int]] | None:
    """Return the spec of an image with its targets, and their indices among the leaves."""
    if (found := torchvision_image(leaves)) is None:
        return None
    image, targets, image_leads = found
    frame = frame_spec(leaves[image])
    specs = [frame or _image_spec(leaves[image])]
    for leaf in map(leaves.__getitem__, targets):
        usable = isinstance(leaf, torch.Tensor) and leaf.is_cpu and not leaf.requires_grad
        specs.append(target_spec(type(leaf), leaf.dtype, leaf.ndim) if usable else None)
    members = tuple(filter(None, specs))
    joint = JointSpec(members, image_leads, frame is not None, alone)
    return (joint, [image, *targets]) if len(members) == len(specs) else None


def frame_spec(value: Any) -> InputSpec | None:
    """Describe the frames of a video, or the slices of a volume: a tensor of four dimensions."""
    if type(value) not in _VIDEO_TYPES or value.ndim != 4 or value.dtype not in _ARRAY_DTYPES.values():
        return None
    usable = value.is_cpu and value.layout == torch.strided and value.numel() and not value.requires_grad
    return InputSpec(_VIDEO_TYPES[type(value)], value.dtype, value.shape[1]) if usable else None


def _image_spec(value: Any) -> InputSpec | None:
    if isinstance(value, Image.Image):
        return pil_spec(value.mode)
    if type(value) in (np.ndarray, np.memmap):
        return array_spec(value.dtype, value.shape)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        return None if value.requires_grad else tensor_spec(type(value), value.dtype, value.shape)
    return None


def common_spec(values: list[Any]) -> InputSpec | None:
    specs = set(map(_image_spec, values))
    return specs.pop() if len(specs) == 1 else None
