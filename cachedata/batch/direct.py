"""The batched path for loaders other than ours, which ask the dataset for a list of samples."""

from collections.abc import Sequence
from typing import Any

from .. import machine, rng
from ..augment.draws import combine
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from .batch import Batch, Task
from .pipeline import Pipeline


class Direct:
    """Runs on the calling thread, keyed by one draw from torch's global generator, and by the rank."""

    def __init__(self) -> None:
        self._buffers = BufferPool()

    def samples(self, pipeline: Pipeline, indices: Sequence[Any]) -> list[Any]:
        if pipeline.store is None:
            return [pipeline.sample(index) for index in indices]
        # Ranks often share one torch seed, and accelerate has no sampler with a rank for us to see.
        drawn, rank = rng.draw_seed(), machine.rank()
        task = Task(indices, combine(drawn, rank) if rank else combine(drawn), 0)
        return Batch(pipeline, task, Runner(self._buffers)).launch().samples()
