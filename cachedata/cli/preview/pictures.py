"""Turns the images, masks, volumes and spectrograms of a sample into RGB pictures."""

from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.v2.functional import convert_bounding_box_format

from ...introspect import tree
from ...introspect.randomness import own_dict, reachable
from ...transforms.roles import channel_axis, role_of

Normalization = tuple[np.ndarray, np.ndarray]

_MOST_PICTURES = 4
#: Anything narrower is a table, such as boxes.
_NARROWEST = 6
_SLACK = 0.02


def normalizations(dataset: Any) -> list[Normalization]:
    """The mean and deviation of each step that has them: torchvision's, albumentations' or the user's."""
    found = []
    for thing in filter(callable, reachable(dataset)):
        own = own_dict(thing) or {}
        if not isinstance(thing, type) and own.get("mean") is not None and own.get("std") is not None:
            with suppress(TypeError, ValueError):
                mean, std = (np.asarray(np.asarray(own[n]).tolist(), float).ravel() for n in ("mean", "std"))
                found.append((mean, std))
    return found


def pictures_in(sample: Any, undoable: list[Normalization]) -> list[Image.Image]:
    """The first few. Boxes are drawn on the first."""
    leaves = {id(leaf): leaf for _, leaf in tree.leaves(sample)}.values()
    boxes = [leaf for leaf in leaves if role_of(leaf) == "boxes"]
    drawn = (_picture(leaf, undoable) for leaf in leaves if role_of(leaf) in ("image", "mask", "array"))
    pictures = list(islice(filter(None, drawn), _MOST_PICTURES))
    for group in boxes if pictures else ():
        if group.shape[-1] == 4:
            for x, y, other_x, other_y in convert_bounding_box_format(group, new_format="XYXY").tolist():
                corners = min(x, other_x), min(y, other_y), max(x, other_x), max(y, other_y)
                ImageDraw.Draw(pictures[0]).rectangle(
                    corners, outline="red", width=1 + pictures[0].width // 200
                )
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
    """A volume or a video is shown by its middle slice."""
    if array.ndim == 4:
        array = array[:, array.shape[1] // 2] if len(array) <= 4 < array.shape[1] else array[len(array) // 2]
    if array.ndim == 2:
        return array[:, :, None]
    axis = channel_axis(array.shape, planar, range(1, 5))
    if axis is None:
        return array[len(array) // 2, :, :, None]
    return np.moveaxis(array, axis, -1)


def _from_0_to_1(array: np.ndarray, undoable: list[Normalization]) -> np.ndarray:
    """Undoes a normalization if that explains the values. Otherwise they are stretched, if need be."""
    is_float = array.dtype.kind == "f"
    array = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
    fitting = [(m, s) for m, s in undoable if {len(m), len(s)} <= {1, array.shape[2]}] if is_float else []
    for restored in (*(array * std + mean for mean, std in fitting), *[array] * is_float):
        for top in (1, 255) if restored is not array else (1,):
            # Not all of them: an erased patch may be noise.
            if np.mean(abs(restored / top - 0.5) <= 0.5 + _SLACK) > (0.999 if restored is array else 0.9):
                return (restored / top).clip(0, 1)
    return (array - array.min()) / (np.ptp(array) or 1)
