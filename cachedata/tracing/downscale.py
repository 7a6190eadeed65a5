"""`short_side=`: makes a record's pictures smaller, with their masks and boxes, or refuses to."""

import re
from collections.abc import Iterator
from datetime import date, time, timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from ..errors import CacheError
from ..introspect import tree
from ..records.decode import Decoder
from ..records.encode import Encoder
from ..records.layout import Record, ResultRef, Schema
from ..transforms import roles
from .plan import Plan

_BLENDABLE = ("uint8", "float16", "float32", "float64")
#: Among several pictures, a map of labels may have so many values: any of them, and the likely image.
_LABEL_COLOURS, _LABEL_LEVELS = 256, 32
_PIXELS_COUNTED = 1 << 14
#: How many numbers a point and a box have.
_POINT_AND_BOX = 2, 4
_COORDINATES = roles.words(
    "b?box|bndbox|keypoint|kpt|landmark|point|joint|polygon|segmentation|coord|coordinate|cent(er|re)|roi"
    "|x|c[xy]|[xy](min|max|\\d)|width|height|left|top|right|bottom|corner|rect|col"  # A lone y is a label.
)
_NO_COORDINATES = roles.words(
    "class|category|categorie|id|index|indice|token|attention|caption|attr|attribute|embedding|weight"
    "|iscrowd|difficult|area|orig|original"
)
#: A single number under one of these keys is no position either.
_NO_COORDINATE = roles.words(
    "label|target|y|idx|[cp]?id|camid|cls|score|age|year|time|timestamp|frame|count|num|length|angle|fold|domain"
)
_ORIGINAL = roles.words("orig|original")
_PER_PIXEL = roles.words("flow|disp|disparity|disparitie|density")
_NUMBERS = re.compile(r"[-\d\s.,;()\[\]]+")
_POINT_AS_TEXT = re.compile(r"[\s(\[]*[\d.]+([\s,;()\[\]]+[\d.]+)+[\s)\]]*")
#: Any other object that is no array may hold positions where they cannot be seen.
_PLAIN = bytes | int | PurePath | Enum | date | time | timedelta | UUID | None
_Size = tuple[int, int]


class Unscalable(CacheError):
    """Something in a sample would no longer line up with its image."""


class _Leaf(NamedTuple):
    value: Any
    #: The keys that lead to it. For a call's input, the first is the transform's name.
    path: tuple[Any, ...]
    #: The site that is called with this alone.
    site: int | None

    @property
    def name(self) -> str:
        return f"{self.path[0]}{''.join(f'[{key!r}]' for key in self.path[1:])}"

    @property
    def key(self) -> str:
        """Its own name, or else that of its transform."""
        return next(key for key in reversed(self.path) if isinstance(key, str))

    def is_named(self, words: re.Pattern[str]) -> bool:
        return bool(words.search(self.key))

    def is_under(self, words: re.Pattern[str]) -> bool:
        return roles.is_named(self.path[1:], words)


def downscaled(record: Record, plan: Plan, short_side: int, index: int | None = None) -> Record:
    """Return a smaller record, or the same if no image in it is too large. Raises Unscalable.

    `index` is the sample's. A number that equals it is taken for it.
    """
    refs: dict[int, ResultRef] = {}
    values, leaves = _decoded(record, plan, refs)
    if not (smaller := _Scaling(leaves, short_side, index).replacements()):
        return record
    encoder, calls = Encoder(refs), record.schema.children[:-1]
    *inputs, sample = (encoder.add(_replaced(value, smaller)) for value in values)
    scaled = [Schema("call", call.meta, (given,)) for call, given in zip(calls, inputs, strict=True)]
    return encoder.finish([*scaled, sample])


def has_image(record: Record, plan: Plan) -> bool:
    return any(_image_signs(leaf)[0] for leaf in _decoded(record, plan, {})[1])


def labels_or_point(record: Record, plan: Plan) -> str | None:
    """Name numbers that pass for a label for each box, though they are as many as a point or a box has."""
    leaves = _decoded(record, plan, {})[1]
    shapes = {(count,) for count in _object_counts(leaves).intersection(_POINT_AND_BOX)}
    for leaf in leaves if shapes else ():
        array, is_named = (
            _as_numbers(leaf.value),
            isinstance(leaf.path[-1], str) or leaf.is_named(_NO_COORDINATES),
        )
        if array is not None and array.shape in shapes and not is_named and (np.abs(array) > 1).any():
            return leaf.name
    return None


def _decoded(record: Record, plan: Plan, refs: dict[int, ResultRef]) -> tuple[list[Any], list[_Leaf]]:
    """Return each call's input and the sample, and their leaves. Fill `refs`, by the `id` of markers."""

    def proxy(ref: ResultRef) -> object:
        refs[id(marker := object())] = ref
        return marker

    decoder = Decoder.of_record(record, proxy)
    *calls, sample = record.schema.children
    values = [decoder.read(schema) for schema in (*(call.children[0] for call in calls), sample)]
    leaves = [
        _Leaf(leaf, path, call.meta if leaf is value else None)
        for call, value in zip(calls, values, strict=False)
        for path, leaf in _leaves(value, f"the input of {plan[call.meta].name}")
    ]
    return values, leaves + [_Leaf(leaf, path, None) for path, leaf in _leaves(values[-1], "sample")]


class _Scaling:
    def __init__(self, leaves: list[_Leaf], short_side: int, index: int | None) -> None:
        self._leaves, self._short_side, self._index = leaves, short_side, index
        self._main = max(leaves, key=_image_signs, default=None)
        self._counts = _object_counts(leaves)

    def replacements(self) -> dict[int, Any]:
        """Return the smaller values, by the `id` of those that they replace."""
        main = self._main
        if main is None or not _image_signs(main)[0]:
            return {}
        size = roles.size_of(main.value)
        assert size is not None
        # Pictures that each go through the same transform, as those of a pair do, have nothing to line up.
        sizes = [
            roles.size_of(leaf.value) if leaf.site is not None and leaf.site == main.site else size
            for leaf in self._leaves
        ]
        if all(min(own or size) <= self._short_side for own in sizes):
            return {}
        pictures: dict[int, tuple[_Leaf, _Size, int]] = {}
        others = []
        for leaf, own in zip(self._leaves, sizes, strict=True):
            if own and (axis := self._rows_axis(leaf, own)) is not None:
                pictures.setdefault(id(leaf.value), (leaf, own, axis))
            else:
                others.append(leaf)
        self._check_unscaled([leaf for leaf in others if id(leaf.value) not in pictures], size)
        unmarked = [leaf for leaf, *_ in pictures.values() if roles.role_of(leaf.value) not in roles.TARGETS]
        return {key: self._scaled(*picture, unmarked) for key, picture in pictures.items()}

    def _check_unscaled(self, leaves: list[_Leaf], size: _Size) -> None:
        loose = []
        for leaf in leaves:
            array = _as_numbers(leaf.value)
            if self._may_be_coordinates(leaf, array):
                raise refusal(
                    self._short_side,
                    f"{leaf.name} may hold positions in the image, and would not scale with it",
                )
            has_own_key = isinstance(leaf.path[-1], str)
            is_known = leaf.is_named(_NO_COORDINATES) or (has_own_key and leaf.is_named(_NO_COORDINATE))
            if array is not None and array.size == 1 and not is_known and 1 < array.item() <= max(size):
                loose.append((leaf.name, array.item()))
        if index := next(
            (entry for entry in loose if type(entry[1]) is int and entry[1] == self._index), None
        ):
            loose.remove(index)
        if len(loose) > 1:
            raise refusal(
                self._short_side,
                f"the loose numbers {loose[0][0]} and {loose[1][0]} may be a position in the image, and "
                "would not scale with it",
            )

    def _rows_axis(self, leaf: _Leaf, size: _Size) -> int | None:
        """Return the axis that runs down a picture of this size, or None if it is no picture."""
        value = leaf.value
        if isinstance(value, (Image.Image, tv_tensors.TVTensor)):
            if (own := roles.size_of(value)) != size:
                sides = "{}x{}, beside an image of {}x{}".format(*own or "??", *size)
                raise refusal(self._short_side, f"{leaf.name} is of {sides}, and the two may have to line up")
            return -2
        if not isinstance(value, np.ndarray | torch.Tensor) or _is_opaque(value):
            return None
        axes = (-3, -2) if isinstance(value, np.ndarray) else (-2, -3)
        return next((a for a in axes if value.ndim >= -a and tuple(value.shape[a:][:2]) == size), None)

    def _scaled(self, leaf: _Leaf, size: _Size, axis: int, unmarked: list[_Leaf]) -> Any:
        value, short, long = leaf.value, min(size), max(size)
        if short <= self._short_side:
            return value
        sides = self._short_side, int(self._short_side * long / short)  # As `Resize` has them.
        height, width = sides if size[0] <= size[1] else sides[::-1]
        if isinstance(value, tv_tensors.TVTensor):
            return F.resize(value, [height, width])
        smooth = self._is_photo(leaf, axis, unmarked)
        if isinstance(value, Image.Image):
            filter = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
            return value.resize((width, height), filter)
        if smooth:
            return _resampled(value, axis, [height, width])
        rows, columns = (
            (2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip((height, width), size, strict=True)
        )
        return value[..., rows[:, None], columns, :] if axis == -3 else value[..., rows[:, None], columns]

    def _is_photo(self, leaf: _Leaf, axis: int, unmarked: list[_Leaf]) -> bool:
        """Return whether to blend its pixels. In doubt not: that costs a photo little, and ruins a mask."""
        value = leaf.value
        if leaf.is_named(roles.MASK_NAMES) or leaf.is_under(roles.MASK_NAMES):
            return False
        if leaf.is_under(_PER_PIXEL):
            raise refusal(self._short_side, f"the values of {leaf.name} depend on the size of a pixel")
        is_pil = isinstance(value, Image.Image)
        if not (value.mode in roles.PHOTO_MODES if is_pil else _is_blendable(value)):
            return False
        if len(unmarked) == 1:
            return True
        array = np.atleast_3d(np.asarray(value))
        array = array if is_pil or axis == -3 or value.ndim == 2 else np.moveaxis(array, -3, -1)
        pixels = array.reshape(-1, array.shape[-1])
        pixels = pixels[:: len(pixels) // _PIXELS_COUNTED | 1, :3].astype(np.float64)
        colours = len(np.unique(pixels @ 1024.0 ** np.arange(pixels.shape[1])))
        not_masks = (each for each in unmarked if not each.is_named(roles.MASK_NAMES))
        if leaf.is_named(roles.IMAGE_NAMES) or leaf is next(not_masks):
            return colours > _LABEL_LEVELS
        if array.shape[-1] < 3 and ((np.abs(pixels) > 1) & (pixels != pixels.round())).any():
            raise refusal(
                self._short_side, f"the values of {leaf.name} may be in pixels, as those of optical flow are"
            )
        return array.shape[-1] == 3 and colours > _LABEL_COLOURS

    def _may_be_coordinates(self, leaf: _Leaf, array: np.ndarray | None) -> bool:
        if isinstance(leaf.value, str):  # VOC's annotations are text.
            if leaf.is_under(_COORDINATES):
                return bool(_NUMBERS.fullmatch(leaf.value))
            return bool(_POINT_AS_TEXT.fullmatch(leaf.value)) and not leaf.is_named(_NO_COORDINATES)
        if array is None:
            return _is_opaque(leaf.value) and not leaf.is_named(_NO_COORDINATES)
        is_map = array.ndim > 1 and sorted(array.shape)[-2] > roles.TABLE_COLUMNS
        is_no_table = leaf.is_named(roles.MASK_NAMES) or not leaf.is_under(_COORDINATES)
        if is_map and is_no_table and not leaf.is_named(_NO_COORDINATES):
            return True
        # Shares of the image's size, and one-hot labels, hold at any scale.
        if not (np.abs(array) > 1).any():
            return False
        if leaf.is_under(_COORDINATES) or array.size == 1:
            return leaf.is_under(_COORDINATES) and not leaf.is_named(_ORIGINAL)
        labels = array.ndim == 1 and len(array) in self._counts and array.dtype.kind != "f"
        if (
            labels and isinstance(leaf.path[-1], str) and len(array) in _POINT_AND_BOX
        ):  # It has a name to go by.
            labels = leaf.is_named(_NO_COORDINATE)
        return not (labels or leaf.is_named(_NO_COORDINATES))


def refusal(short_side: int, cause: str) -> Unscalable:
    return Unscalable(
        f"short_side={short_side} cannot be used with this dataset: {cause}.",
        "Return boxes, key points and masks as tv_tensors of the image's size, which scale along "
        "(torchvision's wrap_dataset_for_transforms_v2 does so for COCO and VOC), and other numbers in a "
        'dict, under keys such as "class" or "id". Or put a Resize before the first random step, and '
        "leave short_side out.",
    )


def _object_counts(leaves: list[_Leaf]) -> set[int]:
    """Return how many objects have typed boxes or key points, and so may have a label each."""
    return {len(leaf.value) for leaf in leaves if roles.role_of(leaf.value) in ("boxes", "keypoints")}


def _image_signs(leaf: _Leaf) -> tuple[bool, ...]:
    return roles.sample_image_signs(leaf.value, leaf.key)


def _is_blendable(array: np.ndarray | torch.Tensor) -> bool:
    return str(array.dtype).removeprefix("torch.") in _BLENDABLE and all(array.shape)


def _is_opaque(value: Any) -> bool:
    """Return whether a leaf may hold numbers that `_as_numbers` does not find."""
    if isinstance(value, torch.Tensor):
        return value.layout != torch.strided or value.is_quantized or value.is_complex()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "OVc"
    return not (isinstance(value, _PLAIN) or type(value) is object)  # The last stands for a step's result.


def _as_numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor) and not _is_opaque(value):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if not isinstance(value, int | float | list | tuple | np.ndarray | np.number):
        return None
    return array if (array := np.asarray(value)).dtype.kind in "biuf" else None


def _resampled(value: Any, axis: int, size: list[int]) -> Any:
    tensor = torch.as_tensor(value, device="cpu")
    planes = tensor[None] if tensor.ndim == 2 else tensor.movedim(-1, -3) if axis == -3 else tensor
    planes = F.resize(planes, size)
    result = planes[0] if tensor.ndim == 2 else planes.movedim(-3, -1) if axis == -3 else planes
    return result.numpy() if isinstance(value, np.ndarray) else result


def _is_run_of_numbers(value: Any) -> bool:
    is_plain = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    return is_plain and all(isinstance(item, int | float | np.number) for item in value)


def _leaves(value: Any, name: str) -> Iterator[tuple[tree.Path, Any]]:
    return (((name, *path), leaf) for path, leaf in tree.leaves(value, _is_run_of_numbers))


def _replaced(value: Any, smaller: dict[int, Any]) -> Any:
    """Swap in the smaller values. Mutable containers are edited, so that one which occurs twice stays one."""
    if _is_run_of_numbers(value) or (items := tree.children(value)) is None:
        return smaller.get(id(value), value)
    replaced = {key: _replaced(item, smaller) for key, item in items}
    if isinstance(value, tuple):
        return tree.rebuilder(value, list(replaced))(list(replaced.values()))
    for key, item in replaced.items():
        tree.put(value, key, item)
    return value
