"""Picks the device, and moves finished batches to it."""

import copy
import dataclasses
import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from .. import machine
from ..errors import CacheError

Device = torch.device | str | int | None


def check_device(device: Device) -> None:
    if device is None or device == "auto":
        return
    try:
        wants_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    except (RuntimeError, TypeError) as error:
        raise CacheError(f"{device!r} is not a device. Pass 'auto', 'cpu', 'cuda' or 'cuda:1'.") from error
    if wants_cuda and not torch.cuda.is_available():
        raise CacheError(f"device={device!r} needs a GPU, and torch sees none. Pass device='auto' or 'cpu'.")


def pick_device(device: Device) -> torch.device:
    """Call this on the consumer's thread, when iteration starts."""
    if device is not None and device != "auto":
        return torch.device(device)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    current = torch.cuda.current_device()
    rank = os.environ.get("LOCAL_RANK", "0")
    if current == 0 and rank != "0" and machine.local_ranks() > 1 and torch.cuda.device_count() > 1:
        raise CacheError(
            f"Local rank {rank} would load onto GPU 0, as would every other rank on this machine. "
            "Call torch.cuda.set_device(local_rank) before iterating, or pass device= to the loader."
        )
    return torch.device("cuda", current)


def deliver(batch: Any, device: torch.device, pin: bool) -> Any:
    """The batch with its tensors on `device`. With `pin`, they go through pinned memory, or stay in it."""
    if isinstance(batch, torch.Tensor):
        # Without pinning the copy blocks, so a recycled buffer is never still being read.
        return batch.pin_memory().to(device, non_blocking=True) if pin and batch.is_cpu else batch.to(device)
    if isinstance(batch, Mapping):
        moved = {key: deliver(value, device, pin) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return moved
        batch = copy.copy(batch)
        batch.update(moved)
        return batch
    if isinstance(batch, tuple | list) and (hasattr(batch, "_make") or type(batch) in (tuple, list)):
        return getattr(batch, "_make", type(batch))([deliver(item, device, pin) for item in batch])
    if pin and hasattr(batch, "pin_memory"):
        batch = batch.pin_memory()
    if hasattr(batch, "to"):
        return batch.to(device)
    if dataclasses.is_dataclass(type(batch)):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, deliver(getattr(batch, field.name), device, pin))
    return batch
