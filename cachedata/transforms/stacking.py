"""Puts samples together for a step that takes a whole batch, and takes its result apart again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from ..introspect import tree

_NUMBERS = np.number, np.bool_, int, float


class WrongLength(Exception):
    """A result does not have one part for each sample. The message says what it has."""


def stack(values: Sequence[Any], device: torch.device) -> Any:
    """Return tensors on `device` for tensors, arrays and numbers, and a list for what else samples hold."""
    first = values[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(list(values)).to(device)
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        return torch.from_numpy(np.stack(values)).to(device)
    if isinstance(first, _NUMBERS):
        return default_collate(list(values)).to(device)
    if isinstance(first, Mapping):
        return {key: stack([value[key] for value in values], device) for key in first}
    if isinstance(first, tuple | list):
        return getattr(first, "_make", tuple)(stack(field, device) for field in zip(*values, strict=True))
    return list(values)


def unstack(batch: Any, count: int) -> list[Any]:
    """Return each sample's own copy of its part, on the CPU. A list has an item for each sample."""
    if batch is None:
        return [None] * count
    if isinstance(batch, torch.Tensor | np.ndarray | list):
        check_length(batch, count)
        return list(map(copied, batch.detach().cpu() if isinstance(batch, torch.Tensor) else batch))
    if (items := tree.children(batch)) is None:
        raise WrongLength(f"a {type(batch).__name__}")
    fields = {key: unstack(item, count) for key, item in items}
    rebuild = tree.rebuilder(dict(fields) if isinstance(batch, Mapping) else batch, list(fields))
    return [rebuild([field[row] for field in fields.values()]) for row in range(count)]


def check_length(batch: Any, count: int) -> None:
    if not isinstance(batch, list) and not batch.ndim:
        raise WrongLength("a single number")
    if len(batch) != count:
        raise WrongLength(f"a {type(batch).__name__} of length {len(batch)}")


def copied(value: Any) -> Any:
    """Copy a sample to the CPU. Unlike `deepcopy`, this takes no more of a view than it shows."""
    parts = tree.Tree(value, lambda leaf: isinstance(leaf, torch.Tensor | np.ndarray | Image.Image))
    return parts.unflatten(
        leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf.copy()
        for leaf in parts.leaves
    )


def stackable_rows(values: Sequence[Any]) -> list[list[int]]:
    """Group the positions of the samples that have the same structure, types and shapes."""
    groups: dict[Any, list[int]] = {}
    for row, value in enumerate(values):
        groups.setdefault(tuple(_outline(*leaf) for leaf in tree.leaves(value)), []).append(row)
    return list(groups.values())


def _outline(path: tree.Path, leaf: Any) -> tuple[Any, ...]:
    is_array = isinstance(leaf, torch.Tensor | np.ndarray)
    return path, type(leaf), is_array and (leaf.dtype, leaf.shape)
