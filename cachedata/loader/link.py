"""The host's link to a GPU: its side stream, pinned memory and uploads."""

from functools import cache

import torch


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, because torch's allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


@cache
def joined_bytes(device: torch.device) -> int:
    """Batches are made several at a time, up to this size, since their cost is all in Python and launches."""
    return torch.cuda.get_device_properties(device).total_memory // 256


def pinned(nbytes: int) -> torch.Tensor:
    """Fill it once. Torch's allocator then holds it back until its upload has ended."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True, copy=True)
