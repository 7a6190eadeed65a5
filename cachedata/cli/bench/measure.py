"""The speed of one loader, and the memory of all its processes."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.utils import data

from ...loader.dataloader import DataLoader
from ...loader.device import deliver


def samples_per_second(loader: data.DataLoader, device: torch.device, least: float, most: float) -> float:
    """Time whole epochs until `least` seconds have passed, but break off after `most`."""
    samples, start = 0, time.perf_counter()
    while (elapsed := _clock(device) - start) < least or not samples:
        samples += _epoch(loader, device, start + most)
    return samples / elapsed


def peak_memory(loader: data.DataLoader, device: torch.device, most: float) -> int:
    """Return the most that this process and its workers held during an epoch, sampled between batches."""
    peak, due = memory_in_use(), 0.0

    def sample_memory() -> None:
        nonlocal peak, due
        if (start := time.perf_counter()) >= due:
            peak = max(peak, memory_in_use())
            due = start + 4 * (time.perf_counter() - start)

    _epoch(loader, device, time.perf_counter() + most, sample_memory)
    return max(peak, memory_in_use())


def memory_in_use() -> int:
    """Return the bytes of this process and its children. Where PSS is known, a shared page counts once."""
    total, us = 0, psutil.Process()
    for process in (us, *us.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total


def _epoch(loader: Any, device: torch.device, deadline: float, each: Callable[[], None] | None = None) -> int:
    samples = 0
    for batch in loader:
        if device.type != "cpu" and not isinstance(loader, DataLoader):
            deliver(batch, device, pin=loader.pin_memory)
        if each:
            each()
        samples += loader.batch_size
        if time.perf_counter() > deadline:
            break
    return min(samples, len(loader.dataset))


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
