"""A GPU's side stream, pinned memory and uploads."""

from functools import cache

import torch

from ..kernels.cuda.kernel_set import KernelSet


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all loaders share, because torch's allocator keeps a pool for each stream."""
    return torch.cuda.Stream(device)


@cache
def kernel_set(device: torch.device) -> KernelSet:
    return KernelSet(side_stream(device))


@cache
def joined_bytes(device: torch.device) -> int:
    """Return the size up to which batches are made together, as their cost is in Python and launches.

    It is a power of two because torch rounds pinned memory up to one.
    """
    return 1 << (torch.cuda.get_device_properties(device).total_memory // 256).bit_length() - 1


def pinned(nbytes: int, device: torch.device) -> torch.Tensor:
    """Return memory for an upload to `device`. Fill it once: torch holds it back until the upload ends."""
    with torch.cuda.device(device):  # Pinning makes a context on the current GPU, if there is none yet.
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=True, copy=True)
