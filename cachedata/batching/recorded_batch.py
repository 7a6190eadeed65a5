"""One batch of the recorded route, from its indices to its samples or their collation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from ..introspect.naming import name_samples
from ..introspect.tree import Tree
from ..kernels.runner import Runner
from ..recording import recorder, sending
from ..recording.context import Recording
from ..recording.tensors import DeferredTensor, settle
from ..runtime import rng, turns
from ..runtime.processes import Pickled
from ..transforms.batch_rng import BatchRNG, combine, sample_keys
from .pipeline import Pipeline

_WHOLE_SAMPLE = combine("sample")


class RecordedBatch:
    """It has the methods of `Batch`. The user's code runs only when the samples are asked for.

    Without a `key`, it draws from the global generators as they are.
    """

    def __init__(
        self, pipeline: Pipeline, indices: Any, key: int | None, position: int, runner: Runner
    ) -> None:
        assert pipeline.recorder is not None
        self._pipeline, self._recorder, self._runner = pipeline, pipeline.recorder, runner
        normalized = pipeline.normalize_indices(indices) if len(indices) else None
        self._indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
        self._seeds = self._collating_seed = None
        if key is not None:
            keys = sample_keys(
                key, position, np.zeros(len(indices), int) if normalized is None else normalized
            )
            self._seeds, self._collating_seed = BatchRNG(keys, _WHOLE_SAMPLE).seeds(), combine(key, position)

    def launch(self) -> "RecordedBatch":
        return self

    def samples(self) -> list[Any]:
        with self._recorder.recording(self._runner) as recording:
            return self._read(recording)

    def collated(self, collate_fn: Callable[[list[Any]], Any]) -> Any:
        with self._recorder.recording(self._runner) as recording:
            return _with_pending(self._collate(recording, collate_fn), self._runner)

    def sent(self, collate_fn: Callable[[list[Any]], Any]) -> Pickled:
        """Return what a worker sends. `received` makes the batch of it."""
        with self._recorder.recording(self._runner) as recording:
            return sending.send(recording, self._collate(recording, collate_fn))

    def _read(self, recording: Recording) -> Any:
        pipeline, seeds = self._pipeline, self._seeds
        if seeds is None:
            if pipeline.reads_batches:
                return pipeline.batch(self._indices, partial(recorder.read, recording))
            return [pipeline.recorded(recording, index) for index in self._indices]
        samples = []
        with turns.EXCLUSIVE, rng.fork_rng():
            if pipeline.reads_batches:
                rng.seed_globals(seeds[0] if len(seeds) else 0)
                return pipeline.batch(self._indices, partial(recorder.read, recording))
            for index, seed in zip(self._indices, seeds, strict=True):
                rng.seed_globals(seed)
                samples.append(pipeline.recorded(recording, index))
        return samples

    def _collate(self, recording: Recording, collate_fn: Callable[[list[Any]], Any]) -> Any:
        samples = self._read(recording)
        try:
            with rng.fork_rng(None if collate_fn is default_collate else self._collating_seed):
                return recorder.collate(recording, collate_fn, samples, _takes_stand_ins(collate_fn))
        except Exception as error:
            error.add_note(f"While collating {name_samples(self._pipeline.source, self._indices)}.")
            raise


def received(pipeline: Pipeline, sent: tuple[Any, list[Any]], runner: Runner) -> Any:
    assert pipeline.recorder is not None
    batch, tensors = sent
    states = sending.receive(tensors, pipeline.recorder.results.buffers, runner)
    tensors.clear()
    if runner.defers_recorded:
        batch = _with_pending(batch, runner)
        left = {id(leaf) for leaf in Tree(batch, _is_leaf).leaves}
        states = [state for state in states if not state.is_pending or id(state.ref()) in left]
    settle(states, runner)
    return batch


def _is_leaf(value: Any) -> bool:
    """An object that moves itself to a device must have real tensors for that."""
    return type(value) not in (list, tuple, dict) and hasattr(type(value), "to")


def _with_pending(batch: Any, runner: Runner) -> Any:
    """Leave the kernels of a batch's tensors to whoever decides on their device and their format."""
    if not runner.defers_recorded:
        return batch
    tree = Tree(batch, _is_leaf)
    if DeferredTensor not in map(type, tree.leaves):
        return batch
    return tree.unflatten(
        sending.pending(each, runner) if type(each) is DeferredTensor else each for each in tree.leaves
    )


def _takes_stand_ins(collate_fn: Any) -> bool:
    return collate_fn is default_collate or not recorder.tells_classes_apart(collate_fn, ("__call__",))
