"""Our loader in the place of a stock one."""

import inspect
from typing import Any

from torch.utils import data

from ..errors import CacheError
from ..loader.dataloader import DataLoader

_ORDER = ("dataset", "shuffle", "batch_size", "sampler", "batch_sampler", "drop_last")
_SETTINGS = [name for name in inspect.signature(data.DataLoader).parameters if name not in _ORDER]


def like(stock: data.DataLoader[Any], dataset: Any, before: DataLoader | None, **options: Any) -> DataLoader:
    """`before` stood in its place in the last call. The new one counts on, so that seed= repeats no epoch."""
    settings = {name: getattr(stock, name) for name in _SETTINGS} | _order(stock, dataset)
    if before is None:
        return DataLoader(dataset, **settings, **options)
    if before.dataset is dataset and all(
        _same(getattr(before, name), value) for name, value in settings.items()
    ):
        return before
    loader = DataLoader(dataset, **settings, **options, stats=before.stats)
    loader._loader_state = before._loader_state
    if before.dataset is not dataset:
        loader._loader_state.set_dataset(dataset)
        loader.stats.build_seconds += getattr(dataset, "_build_seconds", 0)
    return loader


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in (int, float, str) and one == other)


def _order(stock: data.DataLoader[Any], dataset: Any) -> dict[str, Any]:
    """The same sampler objects, so that the caller's `sampler.set_epoch` still reaches the loader."""
    batching = {"batch_size": stock.batch_size, "drop_last": stock.drop_last}
    if isinstance(dataset, data.IterableDataset):
        return batching
    own_batches = stock.batch_size is None and stock.batch_sampler is not None
    if dataset is stock.dataset or len(dataset) == len(stock.dataset):  # type: ignore[arg-type]
        return (
            {"batch_sampler": stock.batch_sampler} if own_batches else {**batching, "sampler": stock.sampler}
        )
    sampler = stock.sampler
    if not own_batches and type(sampler) is data.SequentialSampler:
        return batching
    if not own_batches and type(sampler) is data.RandomSampler:
        count = None if sampler.num_samples == len(sampler.data_source) else sampler.num_samples
        return {
            **batching,
            "sampler": data.RandomSampler(dataset, sampler.replacement, count, sampler.generator),
        }
    raise CacheError(
        "Some samples were skipped, so the loader's sampler no longer lines up with the dataset. Wrap the "
        'dataset with CachedDataset(dataset, on_error="skip") yourself, and make the sampler from that.'
    )
