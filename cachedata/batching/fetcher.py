"""The batched path for loaders other than ours, which ask the dataset for a list of samples."""

from collections.abc import Sequence
from typing import Any

from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..runtime import rng
from ..transforms.batch_rng import combine
from .batch import Batch, Task
from .pipeline import Pipeline
from .recorded_batch import RecordedBatch


class BatchFetcher:
    """A maker of samples on the calling thread, keyed by one draw from torch's global generator."""

    def __init__(self) -> None:
        self._buffers = BufferPool()

    def samples(self, pipeline: Pipeline, indices: Sequence[Any]) -> list[Any]:
        if pipeline.is_recorded:
            return RecordedBatch(pipeline, indices, None, 0, Runner(self._buffers)).samples()
        if pipeline.reads_batches:
            return pipeline.batch(indices)
        if pipeline.store is None:
            return [pipeline.sample(index) for index in indices]
        task = Task(indices, combine(rng.draw_seed()), 0)
        return Batch(pipeline, task, Runner(self._buffers)).launch().samples()
