"""The choice of device, and plain copies of finished batches to it."""

import multiprocessing
from typing import Any

import torch

from ..errors import CacheError
from ..runtime import machine
from .movable import movable_parts

Device = torch.device | str | int | None


def check_device(device: Device) -> None:
    if device is None or device == "auto":
        return
    try:
        parsed = _parsed(device)
    except (RuntimeError, TypeError) as error:
        raise CacheError(f"{device!r} is not a device. Pass 'auto', 'cpu', 'cuda' or 'cuda:1'.") from error
    if parsed.type != "cuda":
        return
    if not torch.cuda.is_available():
        raise CacheError(f"device={device!r} needs a GPU, and torch sees none. Pass device='auto' or 'cpu'.")
    if (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise CacheError(f"There is no device {parsed}. Pass 'auto', or a GPU from 0 to {count - 1}.")


def pick_device(device: Device) -> torch.device:
    """Resolve the loader's `device`. Call this on the consumer's thread, when iteration starts."""
    if device is not None and device != "auto":
        chosen = _parsed(device)
        return torch.device("cuda", torch.cuda.current_device()) if chosen == torch.device("cuda") else chosen
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() or _own_gpu())


def _own_gpu() -> int:
    """Return the GPU that this rank is using, and the one of its own number if that leaves a choice.

    GPU 0 is current too for a rank that only ever names its GPU, as in `model.to(rank)`.
    """
    spawned, count = multiprocessing.parent_process() is not None, torch.cuda.device_count()
    rank = machine.local_rank(spawned)
    if rank is None:
        rank = machine.rank()
    if count == 1 or not (rank or spawned or machine.may_have_neighbours()):
        return 0
    used = [torch.cuda.memory_allocated(gpu) for gpu in range(count)]
    return rank % count if used[rank % count] or not any(used) else used.index(max(used))


def _parsed(device: torch.device | str | int) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def deliver(batch: Any, device: torch.device, pin: bool) -> Any:
    """Move a batch's tensors to `device`. With `pin`, they go through pinned memory, or stay in it."""
    tree = movable_parts(batch)
    return tree.unflatten(move(leaf, device, pin) for leaf in tree.leaves)


def move(leaf: Any, device: torch.device, pin: bool) -> Any:
    if isinstance(leaf, torch.Tensor):
        # Without pinning the copy blocks, so a recycled buffer is never still being read.
        return leaf.pin_memory().to(device, non_blocking=True) if pin and leaf.is_cpu else leaf.to(device)
    if pin and hasattr(leaf, "pin_memory"):
        leaf = leaf.pin_memory()
    return leaf.to(device) if hasattr(leaf, "to") else leaf
