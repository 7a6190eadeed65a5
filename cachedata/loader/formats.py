"""`dtype=` and `memory_format=`: finds the images in a batch, and gives them that form."""

import re
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torchvision import tv_tensors

from ..batch.pipeline import Pipeline
from ..errors import CacheError, CacheWarning
from ..kernels.primitives import Convert, Recipe
from .structure import Structure

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_FORMATS = torch.channels_last, torch.contiguous_format
_NOT_IMAGES = re.compile("label|target|mask|box|keypoint", re.IGNORECASE)


def check_format(dtype: Any, memory_format: Any) -> None:
    for name, value, choices in (("dtype", dtype, _DTYPES), ("memory_format", memory_format, _FORMATS)):
        if value is not None and not any(value is choice for choice in choices):
            raise CacheError(
                f"{name} is {value!r}. Pass one of {', '.join(map(str, choices))}, or leave it out."
            )


class Format(NamedTuple):
    dtype: torch.dtype | None
    memory_format: torch.memory_format | None
    #: Sets of a batch's fields that are results of one transform, as `sibling_fields` finds them.
    siblings: Collection[Collection[Any]] = ()

    @property
    def changes_anything(self) -> bool:
        return self.dtype is not None or self.memory_format is not None

    def images(self, batch: Structure) -> list[int]:
        """The leaves to change: those of the first field with images, and of the same transform's others."""
        if not self.changes_anything:
            return []
        leaves, fields = batch.leaves, [path[:1] for path in batch.paths]
        able = [n for n, path in enumerate(batch.paths) if _may_be_images(leaves[n], path)]
        # Three dimensions may be an image that was not stacked, but are more often boxes.
        stacked = [n for n in able if len(leaves[n].shape) > 3 or batch.paths[n][:1] in ((), (0,))]
        if not stacked:
            message = "dtype= and memory_format= have no effect: the batch holds no images. Leave them out."
            warnings.warn(message, CacheWarning, stacklevel=2)
            return []
        field, first = fields[stacked[0]], leaves[stacked[0]]
        wanted = next((group for group in self.siblings if field in group), [field])
        return [n for n in able if fields[n] in wanted and _traits(leaves[n]) == _traits(first)]

    def of_recipe(self, recipe: Recipe) -> Recipe:
        last = recipe.windows[-1]
        if self.dtype not in (None, last.dtype):
            last = last.then(Convert(self.dtype, "none"))
        last = last._replace(planar=self.memory_format is not torch.channels_last)
        return Recipe(recipe.source, [*recipe.windows[:-1], last])

    def of_tensor(self, images: torch.Tensor) -> torch.Tensor:
        layout = self.memory_format if self.memory_format and images.ndim == 4 else torch.preserve_format
        changed = images.to(self.dtype or images.dtype, memory_format=layout)
        # `to` leaves alone a tensor whose strides only resemble the format.
        return changed if layout is torch.preserve_format else changed.contiguous(memory_format=layout)


def sibling_fields(pipeline: Pipeline) -> list[set[Any]]:
    """For each transform, the fields of a sample that hold its whole result: the views of an image."""
    fields: dict[int, set[Any]] = {}
    for form in pipeline.store.forms if pipeline.store else ():
        *calls, (tag, meta, children, _) = form.children
        keys = meta[1] if tag == "mapping" else getattr(meta, "_fields", range(len(children)))
        for key, child in zip(keys, children, strict=False):
            if child.tag == "hole" and not child.meta.path:
                fields.setdefault(calls[child.meta.call].meta, set()).add((key,))
    return list(fields.values())


def _may_be_images(leaf: Any, path: tuple[Any, ...]) -> bool:
    if type(leaf) not in (Recipe, torch.Tensor, tv_tensors.Image, tv_tensors.Video) or len(leaf.shape) < 3:
        return False
    named_otherwise = any(isinstance(key, str) and _NOT_IMAGES.search(key) for key in path)
    return (leaf.dtype.is_floating_point or leaf.dtype == torch.uint8) and not named_otherwise


def _traits(images: Any) -> tuple[Any, ...]:
    return images.dtype, len(images.shape), images.shape[-3]
