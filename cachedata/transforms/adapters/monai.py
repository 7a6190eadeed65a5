"""Takes a MONAI `Compose` apart, before its first random transform, and lets its crops read little.

Up to that transform, a `MetaTensor` passes from step to step as plain values, which every cache holds.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ...introspect.marks import Marked, mark_of
from ..plain_values import Rewrite, flattened, rewritten, unflattened
from ..rule import NoRule
from . import Adapter, PipelineStep, require_tested

monai: Any = sys.modules["monai"]
_ATTRIBUTES, _TRANSFORM, _COUNTS = "monai.MetaTensor", "monai.transform", "monai.locations"
_BY_LABEL = "RandCropByPosNegLabeld", "RandCropByLabelClassesd"
#: These never write to their input, and return views of it.
_CROPS = (
    *_BY_LABEL,
    "RandSpatialCropd",
    "RandSpatialCropSamplesd",
    "RandSpatialCrop",
    "RandSpatialCropSamples",
)
#: The functions in `monai.transforms` that this file follows, and their checksums in release 1.6.2.
_COMPOSING = ("Compose.__call__", "compose.execute_compose", "apply_transform"), (0x07F63C8D,)
_CROPPING = (
    (
        *(f"{name}.__call__" for name in (*_CROPS, "RandCropByPosNegLabel", "RandCropByLabelClasses")),
        *(f"{name}.randomize" for name in (*_BY_LABEL, "RandCropByPosNegLabel", "RandCropByLabelClasses")),
        *("SpatialCrop.__call__", "Crop.__call__", "croppad.functional.crop_func"),
        *("map_binary_to_indices", "generate_pos_neg_label_crop_centers"),
        *("map_classes_to_indices", "generate_label_classes_crop_centers"),
    ),
    (0x89B9BBFB,),
)


def _is_tested(names: Sequence[str], checksums: Sequence[int]) -> bool:
    try:
        require_tested(attrgetter(*names)(monai.transforms), checksums)
    except (NoRule, AttributeError):
        return False
    return True


def _steps(compose: Any) -> list[PipelineStep] | None:
    if not _is_compose(compose) or not _is_tested(*_COMPOSING):
        return None
    members = list(_members(compose))
    first = next((n for n, (_, step) in enumerate(members) if _is_random(step)), len(members))
    constant = [step for _, step in members[:first]]
    steps: list[PipelineStep] = [_Part(owner, step, constant, n) for n, (owner, step) in enumerate(members)]
    last: Any = steps[-1]
    last.is_last = True
    if first == len(members):
        return [*steps, _Restore(constant)]
    if first and steps[first].only_crops and _can_count(*members[first]):
        steps.insert(first, _Count(members[first][1], constant))
    return steps


def _is_compose(transform: Any) -> bool:
    return type(transform).__call__ is monai.transforms.Compose.__call__ and len(transform.transforms) > 0


def _members(compose: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each step with its Compose. An inner one is opened if it would call its steps in the same way."""
    for step in compose.transforms:
        if _is_compose(step) and compose.lazy is False and _settings(step) == _settings(compose):
            yield from _members(step)
        else:
            yield compose, step


def _settings(compose: Any) -> tuple[Any, ...]:
    return compose.map_items, compose.unpack_items, compose.log_stats, compose.lazy, compose.overrides


def _is_random(step: Any) -> bool:
    if type(step) is Marked:
        return _is_random(step.__wrapped__) or mark_of(step) == "stochastic"
    return isinstance(step, monai.transforms.RandomizableTrait) or mark_of(step) == "stochastic"


class _Part(PipelineStep):
    """One step of a Compose. `constant` are those before the first random one."""

    def __init__(self, compose: Any, transform: Any, constant: list[Any], position: int) -> None:
        super().__init__(transform, mark_of(transform))
        self.compose, self.constant, self.is_last = compose, constant, False
        self.unpacks, self.packs = 0 < position <= len(constant), position < len(constant)
        self.is_random = _is_random(transform)
        name = type(transform).__name__
        is_crop = name in _CROPS and type(transform) is getattr(monai.transforms, name)
        self.only_crops = is_crop and _is_tested(*_CROPPING)

    def __call__(self, data: Any) -> Any:
        data, step = _unpacked(data, self.constant) if self.unpacks else data, self.transform
        if self.unpacks and type(data) is dict and _COUNTS in data:
            data, step = _with_locations(data, step)
        *settings, lazy, overrides = _settings(self.compose)
        data = monai.transforms.apply_transform(step, data, *settings, lazy, overrides)
        if self.is_last:
            data = monai.transforms.compose.apply_pending_transforms(data, None, overrides, settings[-1])
        return _packed(data, self.constant) if self.packs else data

    def seed(self, seed: int) -> None:
        if isinstance(self.transform, monai.transforms.Randomizable):
            self.transform.set_random_state(seed=seed % monai.utils.MAX_SEED)

    def _cachedata_identity(self) -> Any:
        return self.transform, _settings(self.compose), self.is_last, self.packs, monai.data.get_track_meta()


class _Restore(PipelineStep):
    """The end of a Compose with no random step."""

    only_restores = True

    def __init__(self, constant: list[Any]) -> None:
        super().__init__(constant[-1], name="(to MetaTensor)")
        self.constant = constant

    def __call__(self, data: Any) -> Any:
        return _unpacked(data, self.constant)

    def _cachedata_identity(self) -> Any:
        return self.__name__


def _packed(data: Any, steps: list[Any]) -> Any:
    """Return plain values. An applied operation has its transform's address, for which a path stands in."""
    paths = {id(each): path for path, each in reversed(_traceable(steps).items())}

    def convert(value: Any, rewrite: Rewrite) -> Any:
        if type(value) is monai.data.MetaTensor:
            return {**flattened(value.as_tensor()), _ATTRIBUTES: rewrite(tuple(vars(value).items()))}
        if type(value) is dict and type(value.get("id")) is int and value["id"] in paths:
            path = {_TRANSFORM: paths[value["id"]]}
            return {key: path if key == "id" else rewrite(item) for key, item in value.items()}
        return None

    return rewritten(data, convert)


def _unpacked(data: Any, steps: list[Any]) -> Any:
    transforms = _traceable(steps)

    def convert(value: Any, rewrite: Rewrite) -> Any:
        if type(value) is dict and _ATTRIBUTES in value:
            tensor = unflattened(value).as_subclass(monai.data.MetaTensor)
            vars(tensor).update(rewrite(value[_ATTRIBUTES]))
            return tensor
        return id(transforms[value[_TRANSFORM]]) if type(value) is dict and _TRANSFORM in value else None

    return rewritten(data, convert)


def _traceable(steps: list[Any]) -> dict[str, Any]:
    """Return the steps and the transforms inside them, by a path that is the same in every process."""
    found, seen = [(str(position), step) for position, step in enumerate(steps)], set(map(id, steps))
    for path, step in found:
        for name, held in getattr(step, "__dict__", {}).items():
            if isinstance(held, monai.transforms.Transform) and id(held) not in seen:
                seen.add(id(held))
                found.append((f"{path}.{name}", held))
    return dict(found)


def _can_count(compose: Any, crop: Any) -> bool:
    """Return whether it is a crop that would search the whole label for its locations, in each epoch."""
    if type(crop).__name__ not in _BY_LABEL or compose.lazy is not False:
        return False
    given = [
        value for owner in (crop, crop.cropper) for name, value in vars(owner).items() if "indices" in name
    ]
    return all(value is None for value in given) and not getattr(crop.cropper, "max_samples_per_class", None)


class _Count(PipelineStep):
    """Counts a crop's locations in each slice, so that it can find the one that it draws in that slice."""

    def __init__(self, crop: Any, constant: list[Any]) -> None:
        super().__init__(crop, name="(counting locations)")
        self.constant = constant

    def __call__(self, packed: Any) -> Any:
        data, crop = _unpacked(packed, self.constant), self.transform
        if type(data) is not dict or not isinstance(label := data.get(crop.label_key), torch.Tensor):
            return packed
        image = data.get(crop.image_key)
        if label.ndim < 2 or (image is not None and np.shape(image)[1:] != label.shape[1:]):
            return packed
        edges = np.arange(label.shape[1] + 1) * label.shape[2:].numel()
        return {
            **packed,
            _COUNTS: tuple(each.searchsorted(edges) for each in _search(crop, data, slice(None))),
        }

    def _cachedata_identity(self) -> Any:
        crop, classes = self.transform, getattr(self.transform.cropper, "num_classes", None)
        return type(crop), crop.label_key, crop.image_key, crop.cropper.image_threshold, classes


def _search(crop: Any, data: dict[Any, Any], slices: slice) -> list[np.ndarray]:
    """Return, for each class, the flat indices that MONAI finds in some slices."""
    volumes = data[crop.label_key], data.get(crop.image_key)
    plain = (each.as_subclass(torch.Tensor) if isinstance(each, torch.Tensor) else each for each in volumes)
    label, image = (None if each is None else each[:, slices] for each in plain)
    if hasattr(crop, "indices_key"):
        search = partial(monai.transforms.map_classes_to_indices, label, crop.cropper.num_classes)
    else:
        search = partial(monai.transforms.map_binary_to_indices, label)
    return [np.asarray(indices) for indices in search(image, crop.cropper.image_threshold)]


class _Locations:
    """Stands for one class's array of flat indices. `before` has how many lie before each slice."""

    def __init__(self, crop: Any, data: dict[Any, Any], number: int, before: np.ndarray) -> None:
        self._crop, self._data, self._number, self._before = crop, data, number, before

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, position: int) -> int:
        at = int(self._before.searchsorted(position, "right")) - 1
        within = _search(self._crop, self._data, slice(at, at + 1))[self._number]
        return at * self._data[self._crop.label_key].shape[2:].numel() + int(
            within[position - self._before[at]]
        )


def _with_locations(data: dict[Any, Any], crop: Any) -> tuple[dict[Any, Any], Any]:
    """Return the data with locations in place of their counts, and a crop that takes those."""
    locations = [_Locations(crop, data, *each) for each in enumerate(data.pop(_COUNTS))]
    crop = copy.copy(crop)  # It shares the cropper, which draws and is named in applied operations.
    if hasattr(crop, "indices_key"):
        crop.indices_key = _COUNTS
        return {**data, _COUNTS: locations}, crop
    keys = crop.fg_indices_key, crop.bg_indices_key = (_COUNTS, 0), (_COUNTS, 1)
    return {**data, **dict(zip(keys, locations, strict=True))}, crop


def _collate(value: Any) -> Callable[[Any], Any] | None:
    is_own = isinstance(value, monai.data.Dataset | monai.transforms.MultiSampleTrait)
    return monai.data.list_data_collate if is_own else None


ADAPTER = Adapter(transform_modules=("monai.transforms.",), pipeline_steps=_steps, collate=_collate)
