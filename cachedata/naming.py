"""Names a sample, and its file if it has one, for error messages."""

import bisect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from .errors import CacheError


def file_of(dataset: Any, index: Any) -> str | None:
    try:
        return _file_of(dataset, index)
    except Exception:  # A guess about someone else's class must not hide the error being reported.
        return None


def name_sample(dataset: Any, index: Any) -> str:
    file = file_of(dataset, index)
    return f"sample {index} ({file})" if file else f"sample {index}"


def name_samples(dataset: Any, indices: Sequence[Any], most: int = 4) -> str:
    names = ", ".join(name_sample(dataset, index) for index in indices[:most])
    return f"{names} and {len(indices) - most} more" if len(indices) > most else names


def sample_error(
    dataset: Any, index: Any, step: str | None, cause: BaseException, skippable: bool = False
) -> CacheError:
    where = f"failed in {step}" if step else "failed to load"
    fix = "Repair or remove that sample, or correct the step" if step else "Repair or remove that sample"
    fix += ', or pass on_error="skip".' if skippable else "."
    return CacheError(f"{name_sample(dataset, index)} {where}: {type(cause).__name__}: {cause}\n{fix}")


def _file_of(dataset: Any, index: int) -> str | None:
    if isinstance(dataset, Subset):
        return _file_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _file_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    for value in vars(dataset).values():
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            entry = value[index] if len(value) == len(dataset) else None
            entry = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(entry, str | os.PathLike) and os.path.splitext(entry)[1][1:2].isalpha():
                return os.fspath(entry)
    inner = getattr(dataset, "dataset", None)
    return _file_of(inner, index) if inner is not None and len(inner) == len(dataset) else None
