"""Tells which leaf of a sample or a batch is the image, from its type, its shape and its name.

There are three rankings, because two are fixed from outside. `torchvision_image` is v2's own choice, and
`batch_image_signs` decides what `dtype=` changes. `sample_image_signs` decides what `short_side=` stores.
"""

import re
from collections.abc import Collection, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from ..introspect.tree import Path

#: Before torchvision 0.23, a class of which there are no instances.
KeyPoints: Any = getattr(tv_tensors, "KeyPoints", type("KeyPoints", (), {}))
Role = Literal["image", "mask", "boxes", "keypoints", "array", "other"]
TARGETS: tuple[Role, ...] = "mask", "boxes", "keypoints"
PHOTO_MODES = "RGB", "RGBA", "L", "LA", "CMYK", "YCbCr", "F"
#: A table of boxes or points is no wider than this.
TABLE_COLUMNS = 8
_ROLES: dict[Role, Any] = {
    "image": Image.Image | tv_tensors.Image | tv_tensors.Video,
    "mask": tv_tensors.Mask,
    "boxes": tv_tensors.BoundingBoxes,
    "keypoints": KeyPoints,
    "array": torch.Tensor | np.ndarray,
}
#: What v2 transforms pass through, beside tensors that are not the image.
_PASSED_THROUGH = str | bytes | int | float | np.generic | PurePath | Enum | None


def words(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that finds these words, or their plurals, in snake_case and camelCase names."""
    hump = "(?<=[a-z])(?=[A-Z])"
    return re.compile(rf"((?<![A-Za-z])|{hump})(?i:({pattern})(e?s)?)((?![A-Za-z])|{hump})")


IMAGE_NAMES = words("image|img|pixel|view|frame")
MASK_NAMES = words("mask|label|seg|segmentation|instance|trimap|depth")
_BATCH_IMAGE_NAMES = re.compile("image|img|pixel|rgb|photo", re.IGNORECASE)
#: What has a value for each pixel, and is no photograph.
MAP_NAMES = words("(depth|disp|disparity|flow|normal|seg|segmentation|density|weight)(map)?|heatmap|trimap")
TARGET_NAMES = re.compile("(?<![a-z])(label|target|mask|b?box|keypoint)(e?s)?(?![a-z])", re.IGNORECASE)


def role_of(value: Any) -> Role:
    """Return what a leaf's type says. An "array" is a tensor or an array that may be anything."""
    return next((role for role, classes in _ROLES.items() if isinstance(value, classes)), "other")


def is_named(path: Path, names: re.Pattern[str]) -> bool:
    """Whether any key on the way to a leaf is one of these names."""
    return any(isinstance(key, str) and names.search(key) for key in path)


def channel_axis(shape: Sequence[int], is_tensor: bool, channels: Collection[int] = (1, 3, 4)) -> int | None:
    """Return -3 or -1, if that axis has a number of `channels`. Where both have, a tensor is CHW."""
    last, first = shape[-1] in channels, shape[-3] in channels
    if last and not (is_tensor and first):
        return -1
    return -3 if first else None


def size_of(value: Any) -> tuple[int, int] | None:
    """Return the height and width of what looks like a picture, or of the canvas of boxes and key points."""
    if isinstance(value, Image.Image):
        return value.height, value.width
    role = role_of(value)
    if role in ("boxes", "keypoints"):
        return value.canvas_size[0], value.canvas_size[1]
    if role == "other" or value.ndim < 2:
        return None
    is_planar = isinstance(value, tv_tensors.TVTensor) or value.ndim == 2
    axis = -3 if is_planar else channel_axis(value.shape, isinstance(value, torch.Tensor))
    if axis is None:
        return None
    return (value.shape[-2], value.shape[-1]) if axis == -3 else (value.shape[-3], value.shape[-2])


def torchvision_image(leaves: Sequence[Any]) -> tuple[int, list[int], bool] | None:
    """Return the index of the one image that a v2 transform sees, and those of the other objects.

    The flag says whether no other tensor precedes the image. With several images or none, return None.
    """
    objects = [n for n, leaf in enumerate(leaves) if not isinstance(leaf, _PASSED_THROUGH)]
    typed = [n for n in objects if role_of(leaves[n]) == "image"]
    plain = [n for n in objects if type(leaves[n]) is torch.Tensor]
    if len(images := typed or plain[:1]) != 1:
        return None
    return images[0], sorted({*objects} - {*typed, *plain}), images[0] == objects[0]


def sample_image_signs(value: Any, name: str) -> tuple[bool, ...]:
    """Return the signs that a leaf is its sample's image, the strongest first. The first is required."""
    size = None if role_of(value) in TARGETS else size_of(value)
    if size is None:
        return (False,)
    if isinstance(value, Image.Image):
        has_colours = value.mode in PHOTO_MODES
    else:
        has_colours = value.ndim > 2
        if not has_colours and str(value.dtype).removeprefix("torch.") in ("bool", "int32", "int64"):
            return (False,)
    return (
        True,
        min(size) > TABLE_COLUMNS,
        not MASK_NAMES.search(name),
        bool(IMAGE_NAMES.search(name)),
        has_colours,
    )


def batch_image_signs(dimensions: int, path: Path, transformed: bool) -> tuple[bool, ...]:
    """Return the signs that a tensor holds its batch's images, the strongest first.

    Three dimensions may be an image that was not stacked, but are often boxes.
    """
    return (
        transformed,
        is_named(path, _BATCH_IMAGE_NAMES),
        dimensions > 3 or is_listed(path),
        path in ((), (0,)),
    )


def is_listed(path: Path) -> bool:
    """Whether a leaf is in a list inside the batch, as views and unstacked images are."""
    return len(path) > 1 and isinstance(path[-1], int)
