"""The comparison of both loaders on one dataset. They take turns, so that noise affects them alike."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pickle import PicklingError
from typing import Any

import torch
from torch.utils import data

from ... import __version__
from ...dataset.cached_dataset import CachedDataset
from ...errors import CacheError
from ...loader.dataloader import DataLoader
from ...loader.device import pick_device
from ...runtime import machine
from ...runtime.log import ignoring_errors
from .advice import advice, shares
from .measure import peak_memory, samples_per_second

#: The shortest and longest timed run, in seconds. A run that tries one worker count takes half of that.
_LEAST, _MOST = 1.0, 10.0
#: Between runs, for workers that were broken off to finish the batches that they had begun.
_PAUSE = 0.3


def compare(
    dataset: Any,
    name: str,
    batch_size: int,
    device: str = "auto",
    rounds: int = 3,
    cache: Callable[[Any], CachedDataset] = CachedDataset,
    skip: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Return the figures, as `cachedata bench --json` prints them. Both loaders get `settings`.

    With `skip`, `cache` leaves out the samples that fail, and PyTorch's DataLoader reads others for them.
    """
    if len(dataset) == 0:
        raise CacheError(f"{name} has no samples, so there is nothing to measure.")
    target = pick_device(device)

    def loader(cls: type[data.DataLoader], source: Any, workers: int, **more: Any) -> data.DataLoader:
        more |= settings
        return cls(source, batch_size, True, num_workers=workers, persistent_workers=workers > 0, **more)

    def torch_loader(workers: int) -> data.DataLoader:
        source = _Readable(dataset) if skip else dataset
        return loader(data.DataLoader, source, workers, pin_memory=target.type == "cuda")

    # First, so that neither the cache nor the kernels count toward the memory of PyTorch's DataLoader.
    _say("Finding the best worker count for PyTorch's DataLoader...")
    try:
        torch_workers = _best_workers(torch_loader, target)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise CacheError(f"PyTorch's DataLoader cannot load {name}: {problem}") from error
    torch_memory = peak_memory(torch_loader(torch_workers), target, _MOST / 2)

    start = time.perf_counter()
    cached = cache(dataset)
    build_seconds = time.perf_counter() - start

    def our_loader(workers: int) -> data.DataLoader:
        return loader(DataLoader, cached, workers, device=target)

    _say("Timing both loaders...")
    has_collate = settings.get("collate_fn", data.default_collate) is not data.default_collate
    our_workers = _best_workers(our_loader, target) if cached._pipeline.runs_python or has_collate else 0
    ours: Any = our_loader(our_workers)
    next(iter(ours))  # Compiles the kernels, on the first run ever.
    our_memory = peak_memory(ours, target, _MOST / 2)
    theirs = torch_loader(torch_workers)
    samples_per_second(theirs, target, 0, _LEAST)

    warm_from = len(ours.stats.epochs)
    torch_rates: list[float] = []
    our_rates: list[float] = []
    for _ in range(rounds):
        for timed, rates in ((theirs, torch_rates), (ours, our_rates)):
            time.sleep(_PAUSE)
            rates.append(samples_per_second(timed, target, _LEAST, _MOST))
    torch_epoch, our_epoch = (len(dataset) / statistics.median(rates) for rates in (torch_rates, our_rates))
    explanation, stages = cached.explain(), shares(ours.stats.epochs[warm_from:])
    return {
        "source": name,
        "samples": len(dataset),
        "batch_size": batch_size,
        "device": str(target),
        **{
            key: getattr(explanation, key)
            for key in ("route", "backend", "compression", "max_bytes", "short_side", "quality")
        },
        "cores": machine.cores(),
        "versions": {"cachedata": __version__, "torch": str(torch.__version__)},
        "stock": _figures(torch_rates, torch_workers, torch_memory),
        "cachedata": _figures(our_rates, our_workers, our_memory),
        "ratio": torch_epoch / our_epoch,
        "built": not cached._found,
        "build_seconds": build_seconds,
        "build_in_stock_epochs": build_seconds / torch_epoch,
        "cache_bytes": explanation.nbytes,
        "break_even_epoch": break_even(build_seconds, torch_epoch, our_epoch),
        "stages": stages,
        "advice": advice(stages, explanation),
    }


class _Readable(data.Dataset[Any]):
    """A dataset that answers for a sample that fails with the next one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        for step in range(len(self) - 1):
            with ignoring_errors("reading a sample that the cache skips"):
                return self._dataset[(index + step) % len(self)]
        return self._dataset[(index - 1) % len(self)]


def break_even(build: float, torch_epoch: float, our_epoch: float) -> int | None:
    """Return the first epoch by whose end the build and our epochs have taken no longer than PyTorch's."""
    return max(1, math.ceil(build / (torch_epoch - our_epoch))) if our_epoch < torch_epoch else None


def _best_workers(make: Callable[[int], data.DataLoader], device: torch.device) -> int:
    def rate(workers: int) -> float:
        loader = make(workers)
        # A whole epoch if there is time, since the next one must wait for batches that were left half made.
        samples_per_second(loader, device, 0, _MOST / 2)
        # Long enough to use up what the workers fetched ahead.
        return samples_per_second(loader, device, _LEAST / 2, _MOST / 2)

    cores, rates = machine.cores(), {0: rate(0)}
    with suppress(PicklingError, AttributeError):  # Spawned workers cannot be sent a lambda or a local class.
        rates.update((workers, rate(workers)) for workers in sorted({cores // 4, cores // 2, cores} - {0}))
    return max(rates, key=rates.__getitem__)


def _figures(rates: list[float], workers: int, memory: int) -> dict[str, Any]:
    return {
        "samples_per_second": statistics.median(rates),
        "runs": rates,
        "num_workers": workers,
        "peak_memory_bytes": memory,
    }


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
