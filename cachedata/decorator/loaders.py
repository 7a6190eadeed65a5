"""Our loader with the settings of one of PyTorch's."""

import inspect
from typing import Any

from torch.utils import data

from ..errors import CacheError
from ..loader.dataloader import DataLoader
from ..runtime.processes import _Job

TorchLoader = data.DataLoader[Any]
_ORDER = ("dataset", "shuffle", "batch_size", "sampler", "batch_sampler", "drop_last")
_SETTINGS = [name for name in inspect.signature(data.DataLoader).parameters if name not in _ORDER]


def replacement(original: TorchLoader, dataset: Any, before: DataLoader | None, **options: Any) -> DataLoader:
    """Return our loader. It counts on from `before`, that of the last call, so seed= repeats no epoch."""
    settings = {name: getattr(original, name) for name in _SETTINGS} | _order(original, dataset)
    is_same = before is not None and all(_same(getattr(before, key), settings[key]) for key in settings)
    if before is not None and before.dataset is dataset and is_same:
        return before
    if not settings["num_workers"]:  # That is torch's default, and ours may be to start some.
        del settings["num_workers"]
    loader = DataLoader(dataset, **settings, **options, stats=before.stats if before is not None else None)
    if loader.sampler is original.sampler:
        # The caller may change its batch size or its sampler, which the loader's own attributes do not show.
        vars(loader)["batch_sampler"] = original.batch_sampler
    if before is None:
        return loader
    loader._loader_state = before._loader_state
    if before.dataset is not dataset:
        loader._loader_state.set_dataset(dataset)
        loader.stats.build_seconds += getattr(dataset, "_build_seconds", 0)
    return loader


def is_internal(loader: TorchLoader) -> bool:
    """Return whether it is a loader that only runs our own worker processes."""
    return type(loader.dataset) is _Job


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in (int, float, str) and one == other)


def _order(original: TorchLoader, dataset: Any) -> dict[str, Any]:
    """Return the order's arguments, with the same samplers, so that the caller's `set_epoch` still works."""
    batching = {"batch_size": original.batch_size, "drop_last": original.drop_last}
    if isinstance(dataset, data.IterableDataset):
        return batching
    own_batches = original.batch_size is None and original.batch_sampler is not None
    sampler = original.sampler
    if dataset is original.dataset or len(dataset) == len(original.dataset):  # type: ignore[arg-type]
        return {"batch_sampler": original.batch_sampler} if own_batches else {**batching, "sampler": sampler}
    if not own_batches and type(sampler) is data.SequentialSampler:
        return batching
    if not own_batches and type(sampler) is data.RandomSampler:
        count = None if sampler.num_samples == len(sampler.data_source) else sampler.num_samples
        shorter = data.RandomSampler(dataset, sampler.replacement, count, sampler.generator)
        return {**batching, "sampler": shorter}
    raise CacheError(
        "Some samples were skipped, so the loader's sampler no longer lines up with the dataset. Wrap the "
        'dataset with CachedDataset(dataset, on_error="skip") yourself, and make the sampler from that.'
    )
