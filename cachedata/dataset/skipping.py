"""A dataset's per-sample attributes, kept in line with its samples after some were skipped."""

from typing import Any

import numpy as np
import torch

from ..errors import CacheError

_ALIGNED = ("targets", "labels", "samples", "imgs")
#: These may have as many entries as there are samples, by chance.
_PER_CLASS = ("classes", "class_to_idx")
#: A dict of up to this many entries may be a table, with a list for each column.
_MOST_COLUMNS = 256


class Misaligned(CacheError, AttributeError):
    """An attribute would not line up with the samples. As an AttributeError, it makes `hasattr` say no."""


def is_per_sample(name: str, value: Any, count: int) -> bool:
    if name in _PER_CLASS or isinstance(value, str | bytes) or callable(value):
        return False
    if type(value) is dict and len(value) <= _MOST_COLUMNS:
        columns = (column for column in value.values() if type(column) is not dict)
        return len(value) == count or any(is_per_sample("", column, count) for column in columns)
    try:
        return len(value) == count
    except TypeError:
        return False


def aligned(name: str, value: Any, kept: np.ndarray) -> Any:
    """Return the entries of a per-sample attribute for the samples that were kept."""
    if name in _ALIGNED and type(value) in (list, tuple):
        return type(value)(value[index] for index in kept.tolist())
    if name in _ALIGNED and isinstance(value, np.ndarray | torch.Tensor):
        return value[kept]
    raise Misaligned(
        f"{name!r} has an entry for each of the dataset's samples, and some of those were skipped, so its "
        "entries would not line up. Take it from the original dataset, less the indices in explain().skipped."
    )
