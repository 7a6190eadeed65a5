"""RGB pictures of the images, masks, volumes and spectrograms of a sample."""

from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.v2.functional import convert_bounding_box_format

from ...introspect import tree
from ...introspect.objects import own_dict, reachable
from ...transforms.roles import channel_axis, role_of

Normalization = tuple[np.ndarray, np.ndarray]

_MOST_PICTURES = 4
#: Anything narrower is a table, such as boxes.
_NARROWEST = 6
_SLACK = 0.02


def normalizations(dataset: Any) -> list[Normalization]:
    """Return the mean and std of each step that has them: torchvision's, albumentations' or the user's."""
    found = []
    for step in filter(callable, reachable(dataset)):
        own = own_dict(step) or {}
        if not isinstance(step, type) and own.get("mean") is not None and own.get("std") is not None:
            with suppress(TypeError, ValueError):
                mean, std = (np.asarray(np.asarray(own[n]).tolist(), float).ravel() for n in ("mean", "std"))
                found.append((mean, std))
    return found


def pictures_in(sample: Any, undoable: list[Normalization]) -> list[Image.Image]:
    """Return a sample's first few pictures, with its boxes drawn on the first."""
    leaves = {id(leaf): leaf for _, leaf in tree.leaves(sample)}.values()
    boxes = [leaf for leaf in leaves if role_of(leaf) == "boxes"]
    drawn = (_picture(leaf, undoable) for leaf in leaves if role_of(leaf) in ("image", "mask", "array"))
    pictures = list(islice(filter(None, drawn), _MOST_PICTURES))
    for group in boxes:
        if pictures and group.shape[-1] == 4:
            pen, width = ImageDraw.Draw(pictures[0]), 1 + pictures[0].width // 200
            for x, y, other_x, other_y in convert_bounding_box_format(group, new_format="XYXY").tolist():
                corners = min(x, other_x), min(y, other_y), max(x, other_x), max(y, other_y)
                pen.rectangle(corners, outline="red", width=width)
    return pictures


def _picture(value: Any, undoable: list[Normalization]) -> Image.Image | None:
    if isinstance(value, Image.Image):
        if value.mode not in ("I", "F", "I;16"):
            return value.convert("RGB")
        value = np.asarray(value)
    is_mask, planar = role_of(value) == "mask", isinstance(value, torch.Tensor)
    if planar:
        value = value.detach().cpu().as_subclass(torch.Tensor)
        value = (value.float() if value.is_floating_point() else value).numpy()
    if not 2 <= value.ndim <= 4 or value.dtype.kind not in "biuf" or not value.size:
        return None
    array = _as_hwc(value.max(0) if is_mask and value.ndim == 3 else value, planar)
    if min(array.shape[:2]) < _NARROWEST:
        return None
    if is_mask or array.dtype != np.uint8:
        array = (255 * _from_0_to_1(array, [] if is_mask else undoable)).round().astype(np.uint8)
    return Image.fromarray(array[:, :, 0] if array.shape[2] < 3 else array[:, :, :3]).convert("RGB")


def _as_hwc(array: np.ndarray, planar: bool) -> np.ndarray:
    """Put the channels last. A volume or a video is reduced to its middle slice."""
    if array.ndim == 4:
        array = array[:, array.shape[1] // 2] if len(array) <= 4 < array.shape[1] else array[len(array) // 2]
    if array.ndim == 2:
        return array[:, :, None]
    axis = channel_axis(array.shape, planar, range(1, 5))
    if axis is None:
        return array[len(array) // 2, :, :, None]
    return np.moveaxis(array, axis, -1)


def _from_0_to_1(array: np.ndarray, undoable: list[Normalization]) -> np.ndarray:
    """Scale to [0, 1]: undo a normalization if that explains the values, or else stretch them if need be."""
    is_float = array.dtype.kind == "f"
    array = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
    if is_float:
        fitting = [(m, s) for m, s in undoable if {len(m), len(s)} <= {1, array.shape[2]}]
        # Only a share of the values has to be in range, since an erased patch may be noise.
        candidates = [((array * std + mean) / top, 0.9) for mean, std in fitting for top in (1, 255)]
        for candidate, share in (*candidates, (array, 0.999)):
            if np.mean(abs(candidate - 0.5) <= 0.5 + _SLACK) > share:
                return candidate.clip(0, 1)
    return (array - array.min()) / (np.ptp(array) or 1)
