"""An epoch's tasks, from its sampler."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from ..batching.batch import Task
from ..runtime import rng
from .samplers import Samplers

#: The indices of each Subset between the loader and the cache, outermost first.
Subsets = list[Sequence[int]]


def max_early(samplers: Samplers, lead: int) -> int:
    """Return how many batches can be taken from a sampler early without changing anyone's draws.

    The loader runs `lead` batches ahead in any case, and counts joined batches as one.
    """
    inner = samplers.torch_sampler
    if inner is None or _draws_as_it_goes(inner):
        return 0
    if getattr(inner, "generator", None) is None:
        return len(samplers.order)
    return len(samplers.order) - 1 - lead  # Reaching its end makes a RandomSampler draw once more.


def _draws_as_it_goes(sampler: Any) -> bool:
    """Return whether it draws in mid-epoch from a generator that others may be using."""
    if type(sampler) is not RandomSampler or sampler.generator is None:
        return False
    return sampler.replacement or sampler.num_samples > len(sampler.data_source)


def tasks(sampler: Iterable[Any], batched: bool, subsets: Subsets, key: int) -> Iterator[Task]:
    position = 0
    for indices in _batches(sampler) if batched else ([index] for index in sampler):
        for subset in subsets:
            items = indices.tolist() if isinstance(indices, np.ndarray) else indices
            indices = [[subset[i] for i in item] if type(item) is list else subset[item] for item in items]
        yield Task(indices, key, position)
        position += len(indices)


def _batches(sampler: Any) -> Iterator[Any]:
    inner = sampler.sampler if type(sampler) is BatchSampler else None
    if type(inner) is RandomSampler and not inner.replacement and inner.num_samples == len(inner.data_source):
        return _shuffled(sampler)
    return map(list, sampler)


def _shuffled(batches: Any) -> Iterator[np.ndarray]:
    """Yield what `shuffle=True` does, draw for draw, without a Python object for each index."""
    count, size, generator = len(batches.sampler), batches.batch_size, batches.sampler.generator
    order = _permutation(count, generator or torch.Generator().manual_seed(rng.draw_seed())).cpu().numpy()
    whole = count - count % size
    yield from order[:whole].reshape(-1, size)
    if generator is not None:  # RandomSampler ends by drawing a permutation, of which it uses nothing.
        _permutation(count, generator)
    if whole < count and not batches.drop_last:
        yield order[whole:]


def _permutation(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randperm(count, generator=generator, device=generator.device)
