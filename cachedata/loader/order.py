"""Turns a sampler into an epoch's tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data import BatchSampler

from .. import rng
from ..batch.batch import Task


def sampler_attribute(sampler: Any, name: str) -> Any:
    """An attribute of a sampler, or of one that it wraps. None if there is none."""
    while sampler is not None and not hasattr(sampler, name):
        sampler = (
            getattr(sampler, "sampler", None)
            if not hasattr(sampler, "batch_sampler")
            else sampler.batch_sampler
        )
    return getattr(sampler, name, None)


def shuffle_stream(sampler: Any, seed: int | None) -> AbstractContextManager[None]:
    """What a sampler draws from: a stream of its own when there is a seed, or else the global generators."""
    if seed is None:
        return nullcontext()
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return rng.Stream(seed, torch_only=type(inner).__module__.startswith("torch.utils.data."))


def tasks(
    sampler: Iterable[Any],
    batched: bool,
    subsets: Sequence[Sequence[int]],
    key: int,
    stream: AbstractContextManager[None],
) -> Iterator[Task]:
    """`subsets` are the indices of each Subset between the loader and the cache, outermost first."""
    with stream:
        order = iter(sampler)
    position = 0
    while True:
        with stream:
            try:
                indices = list(next(order)) if batched else [next(order)]
            except StopIteration:
                return
        for subset in subsets:
            indices = [[subset[i] for i in item] if type(item) is list else subset[item] for item in indices]
        yield Task(indices, key, position)
        position += len(indices)
