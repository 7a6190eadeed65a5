"""PyTorch's DataLoader on the dataset as it is, with persistent workers."""

from .common import CORES, through_loader

DIFFERS = {}


def settings(data):
    for workers in sorted({0, CORES // 2, CORES, 3 * CORES // 2} - {1}):
        yield through_loader(f"{workers} workers", data, data.dataset, workers)
