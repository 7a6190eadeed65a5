"""`dtype=` and `memory_format=`: finding the images in a batch, and converting them."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torchvision import tv_tensors

from ..batching.pipeline import Pipeline
from ..composition.composition import Composition
from ..errors import CacheError, CacheWarning
from ..introspect.tree import Path, Tree
from ..kernels.interleaved import InterleavedImages
from ..kernels.primitives import Convert, PendingImages, Window
from ..recording.sending import PendingPlanes
from ..records.layout import Schema
from ..transforms import roles
from .lookalikes import Field, may_be_confused

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_FORMATS = torch.channels_last, torch.contiguous_format
_IMAGE_TYPES = (
    PendingImages,
    PendingPlanes,
    InterleavedImages,
    torch.Tensor,
    tv_tensors.Image,
    tv_tensors.Video,
)
_SCHEMAS_SEARCHED = 64


def check_format(dtype: Any, memory_format: Any) -> None:
    for name, value, choices in (("dtype", dtype, _DTYPES), ("memory_format", memory_format, _FORMATS)):
        if value is not None and not any(value is choice for choice in choices):
            listed = ", ".join(map(str, choices))
            raise CacheError(f"{name} is {value!r}. Pass one of {listed}, or leave it out.")


class Format(NamedTuple):
    dtype: torch.dtype | None
    memory_format: torch.memory_format | None
    #: The paths of the images and of another field, once they have been told apart. Later batches go by that.
    told_apart: set[tuple[Path, Path]]
    #: Where the results of transforms lie in a batch, as `transform_results` finds them.
    results: Mapping[Path, Any] = {}

    @property
    def changes_anything(self) -> bool:
        return self.dtype is not None or self.memory_format is not None

    def images(self, batch: Tree) -> list[int]:
        """Return the indices of the leaves to change: the likeliest image, and other views like it.

        Raises:
            CacheError: Another leaf may as well be the image.
        """
        if not self.changes_anything:
            return []
        leaves, paths = batch.leaves, batch.paths
        signs = {
            n: self._signs(leaves[n], path)
            for n, path in enumerate(paths)
            if _may_be_images(leaves[n], path) and self.results.get(path) is not tv_tensors.Mask
        }
        others = {n: sign for n, sign in signs.items() if not roles.is_named(paths[n], roles.MAP_NAMES)}
        if any(
            any(sign[:3]) for sign in others.values()
        ):  # A depth map is the image only if nothing else is.
            signs = others
        best = max(signs, key=signs.__getitem__, default=None)
        if best is None or not any(signs[best]):
            message = "dtype= and memory_format= have no effect: the batch holds no images. Leave them out."
            warnings.warn(message, CacheWarning, stacklevel=2)
            return []
        # A grey image cannot be told from a mask that went through the same transform.
        transform = self.results.get(paths[best]) if leaves[best].shape[-3] > 1 else None

        def is_view(path: Path) -> bool:
            beside = roles.is_listed(path) and path[:-1] == paths[best][:-1]
            same_transform = transform is not None and self.results.get(path) == transform
            return path == paths[best] or beside or same_transform

        views = [n for n in signs if is_view(paths[n]) and _traits(leaves[n]) == _traits(leaves[best])]
        image = Field(leaves[best], *signs[best][:2])
        for n in signs:
            if n != best and (pair := (paths[best], paths[n])) not in self.told_apart:
                if may_be_confused(
                    image, Field(leaves[n], *signs[n][:2]), n in views, self.dtype is not None
                ):
                    raise _ambiguity(batch, best, n)
                self.told_apart.add(pair)
        return views

    def _signs(self, leaf: Any, path: Path) -> tuple[bool, ...]:
        transformed = any(path[:length] in self.results for length in range(len(path) + 1))
        return roles.batch_image_signs(len(leaf.shape), path, transformed)

    def of_pending(self, pending: PendingImages) -> PendingImages:
        *passes, last = pending.passes
        planar = self.memory_format is not torch.channels_last or pending.leading is not None
        if not isinstance(last, Window):
            if planar and self.dtype in (None, pending.dtype):
                return pending
            passes, last = pending.passes, Window.copy_of(pending.last_window.size, pending.dtype)
        if self.dtype not in (None, last.dtype):
            last = last.then(Convert(self.dtype, "none"))
        return pending._replace(passes=[*passes, last._replace(planar=planar)])

    def of_interleaved(self, images: InterleavedImages) -> InterleavedImages:
        return InterleavedImages([(rows, self.of_pending(part)) for rows, part in images.parts], images.count)

    def of_tensor(self, images: torch.Tensor) -> torch.Tensor:
        layout = self.memory_format if self.memory_format and images.ndim == 4 else torch.preserve_format
        changed = images.to(self.dtype or images.dtype, memory_format=layout)
        # `to` leaves alone a tensor whose strides only resemble the format.
        fits = layout is torch.preserve_format or changed.is_contiguous(memory_format=layout)
        return changed if fits else changed.contiguous(memory_format=layout)


def transform_results(pipeline: Pipeline) -> dict[Path, Any]:
    """Map each path where a live transform's result lands to that transform and the part of its result.

    Where a transform was given a Mask, the path of that part of its result maps to the class instead.
    """
    if isinstance(pipeline, Composition) and pipeline.only_selects:
        return transform_results(pipeline.pipelines[0])
    results: dict[Path, Any] = {}
    # Detection data can have a schema for each sample, and they differ in their targets alone.
    stored = islice(pipeline.store.schemas if pipeline.store else (), _SCHEMAS_SEARCHED)
    for schema in filter(None, map(pipeline.read_as, stored)):
        *calls, sample = schema.children
        for path, node in _leaves(sample, ()):
            if node.tag != "hole":
                continue
            _, site, (given,), _ = calls[node.meta.call]
            name = pipeline.plan[site].name
            if not (roles.TARGET_NAMES.search(name) or roles.MAP_NAMES.search(name)):
                results[path] = site, node.meta.path
            keys = tuple(pick.key for pick in node.meta.path if pick.arguments is None)
            for inner, leaf in _leaves(given.children[0] if pipeline.plan[site].joint else given, ()):
                if leaf.tag == "typed" and leaf.meta[0] is tv_tensors.Mask and inner[: len(keys)] == keys:
                    results[path + inner[len(keys) :]] = tv_tensors.Mask
    return results


def _ambiguity(batch: Tree, *indices: int) -> CacheError:
    first, second = (
        f"batch{''.join(f'[{key!r}]' for key in batch.paths[n])} of shape {tuple(batch.leaves[n].shape)}"
        for n in indices
    )
    return CacheError(
        f"dtype= and memory_format= cannot tell which holds the images: {first}, or {second}.",
        'Return a dict, with the image under "image" and the other under a key such as "depth", "mask" or '
        '"target". Or leave them out, and convert the images in the training loop.',
    )


def _leaves(schema: Schema, path: Path) -> Iterator[tuple[Path, Schema]]:
    tag, meta, children, _ = schema
    if tag in ("mapping", "sequence"):
        keys = meta[1] if tag == "mapping" else getattr(meta, "_fields", range(len(children)))
        for key, child in zip(keys, children, strict=True):
            yield from _leaves(child, (*path, key))
    else:
        yield path, schema


def _may_be_images(leaf: Any, path: Path) -> bool:
    if type(leaf) not in _IMAGE_TYPES or len(leaf.shape) < 3:
        return False
    if type(leaf) is PendingImages and leaf.leading:
        return False
    holds_pixels = leaf.dtype.is_floating_point or leaf.dtype == torch.uint8
    return holds_pixels and not roles.is_named(path, roles.TARGET_NAMES)


def _traits(images: Any) -> tuple[Any, ...]:
    return images.dtype, len(images.shape), images.shape[-3]
