"""Small batches that the CPU made together, delivered one by one."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch

from ..batching.batch import JoinedBatches, JoinLimits
from .iterator import Producer
from .movable import movable_parts

#: A small batch costs more in Python than in its kernels. These also bound what a kept batch holds on to.
ON_CPU = JoinLimits(nbytes=32 << 20, batches=16)
#: A tensor of fewer bytes for each batch is copied: labels are often kept.
_COPIED = 32 << 10


class BatchSplitter:
    """A producer that splits joined batches. Each is made when due, so it has no earlier inference mode."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._batches: Iterator[Any] = iter(())
        self._left = 0

    @property
    def exhausted(self) -> bool:
        return not self._left and self._producer.exhausted

    def next(self) -> Any:
        if not self._left:
            self._batches = iter(())
            if type(made := self._producer.next()) is not JoinedBatches:
                return made
            tree = movable_parts(made.batch, unfinished=True)
            spans = list(pairwise(accumulate(made.sizes, initial=0)))
            parts = zip(*(_parts(leaf, spans) for leaf in tree.leaves), strict=True)
            self._batches, self._left = map(tree.unflatten, parts), len(spans)
        self._left -= 1
        return next(self._batches)

    def pause(self) -> None:
        self._producer.pause()

    def close(self) -> None:
        self._producer.close()
        self._batches, self._left = iter(()), 0


def _parts(tensor: torch.Tensor, spans: list[tuple[int, int]]) -> Iterator[torch.Tensor]:
    """Split through numpy, so that each part has a storage of its own, which reaches none of the others."""
    try:
        array = tensor.numpy()
    except TypeError:  # Numpy lacks the dtype.
        return (tensor[start:end].clone() for start, end in spans)
    if array.nbytes < _COPIED * len(spans):
        return (torch.from_numpy(array[start:end].copy("K")) for start, end in spans)
    return (torch.from_numpy(array[start:end]) for start, end in spans)
