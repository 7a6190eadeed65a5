"""One batch of the recorded route, from its indices to its samples or their collation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..introspect.naming import name_samples
from ..kernels.runner import Runner
from ..recording import recorder, sending
from ..recording.context import Recording
from ..runtime import rng, turns
from ..transforms.batch_rng import BatchRNG, combine, sample_keys
from .pipeline import Pipeline

_WHOLE_SAMPLE = combine("sample")


class RecordedBatch:
    """It has the methods of `Batch`. The user's code runs only when the samples are asked for.

    Without a `key`, it draws from the global generators as they are, and can only give `samples`.
    """

    def __init__(
        self, pipeline: Pipeline, indices: Any, key: int | None, position: int, runner: Runner
    ) -> None:
        self._pipeline, self._recorder, self._runner = pipeline, pipeline.batch_recorder, runner
        normalized = pipeline.normalize_indices(indices) if len(indices) else None
        self._indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
        self._seeds, self._collating_seed = None, 0
        if key is not None:
            numbers = np.zeros(len(indices), int) if normalized is None else normalized
            self._seeds = BatchRNG(sample_keys(key, position, numbers), _WHOLE_SAMPLE).seeds()
            self._collating_seed = combine(key, position)

    def launch(self) -> "RecordedBatch":
        return self

    def samples(self) -> list[Any]:
        with self._recorder.recording(self._runner) as recording:
            return self._read(recording)

    def collated(self, collate_fn: Callable[[list[Any]], Any]) -> Any:
        with self._recorder.recording(self._runner) as recording:
            return sending.with_pending(self._collate(recording, collate_fn), self._runner)

    def sent(self, collate_fn: Callable[[list[Any]], Any]) -> Any:
        """Return what a worker sends. It arrives as `Sent`."""
        with self._recorder.recording(self._runner) as recording:
            return sending.send(self._collate(recording, collate_fn), self._recorder.buffers)

    def _read(self, recording: Recording) -> Any:
        pipeline, seeds = self._pipeline, self._seeds
        if pipeline.reads_batches:
            if seeds is not None:
                rng.seed_globals(seeds[0] if len(seeds) else 0)
            return pipeline.batch(self._indices, partial(recorder.read, recording))
        samples = []
        for number, index in enumerate(self._indices):
            if seeds is not None:
                rng.seed_globals(seeds[number])
            samples.append(pipeline.recorded(recording, index))
        return samples

    def _collate(self, recording: Recording, collate_fn: Callable[[list[Any]], Any]) -> Any:
        with turns.EXCLUSIVE, rng.fork_rng():
            samples = self._read(recording)
            try:
                rng.seed_globals(self._collating_seed)
                return self._recorder.collate(recording, collate_fn, samples)
            except Exception as error:
                error.add_note(f"While collating {name_samples(self._pipeline.source, self._indices)}.")
                raise
