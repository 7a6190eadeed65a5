"""Finds the `collate_fn` that the loader of a dataset's own library would use."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..dataset.cached_dataset import CachedDataset
from ..transforms.adapters import adapters_for, unwrapped


def library_collate(cached: CachedDataset | None) -> Callable[[Any], Any] | None:
    """Return None if PyTorch's will do. A sample that `transform=` has changed is no longer the library's."""
    if cached is None:
        return None
    steps = [unwrapped(step.function) for step in cached._pipeline.plan.steps]
    datasets = _innermost(cached._wrapped) if cached._added is None else ()
    found = (adapter.collate(each) for each in (*datasets, *steps) for adapter in adapters_for(type(each)))
    return next(filter(None, found), None)


def _innermost(dataset: Any) -> Iterator[Any]:
    if type(dataset) is Subset:
        yield from _innermost(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        yield from _innermost(dataset.datasets[0])
    else:
        yield dataset
