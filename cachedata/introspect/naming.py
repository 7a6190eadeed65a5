"""Names a sample, and its file if it has one, for error messages."""

import bisect
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..errors import CacheError, printable
from ..runtime.log import log_ignored

_MOST_FILES = 16


def files_of(dataset: Any, index: Any) -> list[str]:
    """Return what looks like a file's name in the sample's entry of each list that the dataset keeps."""
    try:
        return list(_files_of(dataset, index))
    except Exception:  # A guess about someone else's class must not hide the error being reported.
        log_ignored("looking for a sample's files")
        return []


def file_of(dataset: Any, index: Any) -> str | None:
    return next(iter(files_of(dataset, index)), None)


def name_sample(dataset: Any, index: Any) -> str:
    file = file_of(dataset, index)
    return f"sample {index} ({printable(file)})" if file else f"sample {index}"


def name_samples(dataset: Any, indices: Sequence[Any], most: int = 4) -> str:
    names = ", ".join(name_sample(dataset, index) for index in indices[:most])
    return f"{names} and {len(indices) - most} more" if len(indices) > most else names


def sample_error(
    dataset: Any, index: Any, step: str | None, cause: BaseException, skippable: bool = False
) -> CacheError:
    where = f"failed in {step}" if step else "failed to load"
    fix = "Repair or remove that sample, or correct the step" if step else "Repair or remove that sample"
    fix += ', or pass on_error="skip".' if skippable else "."
    return CacheError(f"{name_sample(dataset, index)} {where}: {type(cause).__name__}: {cause}", fix)


def _files_of(dataset: Any, index: int) -> Iterator[str]:
    if isinstance(dataset, Subset):
        yield from _files_of(dataset.dataset, int(dataset.indices[index]))
        return
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        yield from _files_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
        return
    for value in vars(dataset).values():
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            entry = value[index] if len(value) == len(dataset) else None
            entry = list(entry.values()) if type(entry) is dict else entry
            for item in entry[:_MOST_FILES] if isinstance(entry, list | tuple) else [entry]:
                if isinstance(item, str | os.PathLike) and os.path.splitext(item)[1][1:2].isalpha():
                    yield os.fspath(item)
    inner = getattr(dataset, "dataset", None)
    if hasattr(inner, "__len__") and len(inner) == len(dataset):  # type: ignore[arg-type]
        yield from files_of(inner, index)
