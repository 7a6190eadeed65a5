"""A dataset after its split: the plan, the store, and single samples from them."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..errors import CacheError, Damaged, catchable_as
from ..introspect.code_checks import READING, asks_for_none, catches, running
from ..introspect.naming import name_samples, sample_error
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..recording import recorder
from ..recording.context import Recording
from ..recording.recorder import BatchRecorder, Recorder, StepRecorder
from ..records.decode import Decoder
from ..records.layout import RecordBatch, Schema, Store
from ..runtime import rng
from ..runtime.log import ignoring_errors
from ..tracing.batches import reads_batches
from ..tracing.plan import UNSTORED, Plan, replay
from ..transforms.adapters import WrappedStep
from ..transforms.batch_rng import combine
from ..transforms.batched import as_batched
from ..transforms.steps import Arguments, Chain, Step
from .batch_plan import BatchPlan, plan_batch
from .partial import NO_RECORD, ComputedRecords, PartialStore
from .patches import pipeline_steps, replay_pipeline
from .recorded_steps import RecordingDecoder
from .unpacking import UnpackingStore, is_packed

_MOST_REDRAWS = 100


class Pipeline:
    """A dataset's plan and store. With no store it is not split, and samples come from the source.

    With a `recorder`, they take the recorded route.
    """

    def __init__(
        self, source: Any, plan: Plan, store: Store | None, recorder: Recorder | None = None
    ) -> None:
        self.source, self.recorder = source, recorder
        self.plan = plan
        self.store = store
        self.partial = store if isinstance(store, PartialStore) else None
        self.length = len(source)
        #: Whether batches come from the source's own `__getitems__`.
        self.reads_batches = store is None and reads_batches(source)
        self._batch_plans: dict[int, BatchPlan] = {}
        self._volumes = BufferPool()

    @cached_property
    def unbatched(self) -> "Pipeline":
        """This pipeline for a loader with no batch size, which never asks `__getitems__`."""
        single = Pipeline(self.source, self.plan, self.store, self.recorder)
        single.reads_batches = False
        return single

    @property
    def unrecorded(self) -> "Pipeline":
        return self if self.recorder is None else self._without_recorder

    @cached_property
    def _without_recorder(self) -> "Pipeline":
        return Pipeline(self.source, self.plan, self.store)

    @property
    def is_recorded(self) -> bool:
        """Whether its batches are `RecordedBatch`es."""
        return self.recorder is not None

    @cached_property
    def batch_recorder(self) -> BatchRecorder:
        """What records the user's code while a batch is made."""
        steps = [step.function for step in self.plan.live]
        return self.recorder or StepRecorder(steps, partial(getattr, self.store, "buffer", None))

    @cached_property
    def may_retry(self) -> bool:
        """Whether the source may have an answer of its own to a live step that raises or gives None."""
        if not self.plan.live:
            return False
        steps = [step.function for step in self.plan.steps]
        codes = running([self.source], READING, steps)
        return catches(codes) or asks_for_none(codes)

    def batch_plan(self, schema_id: int) -> BatchPlan:
        assert self.store is not None
        if schema_id not in self._batch_plans:
            schema = self.read_as(self.store.schemas[schema_id])
            self._batch_plans[schema_id] = plan_batch(schema, self.plan) if schema else BatchPlan({}, None)
        return self._batch_plans[schema_id]

    def read_as(self, stored: Schema) -> Schema | None:
        """Return the schema by which batches read such records, or None if each sample runs whole."""
        return None if stored == UNSTORED.schema else stored

    @property
    def runs_python(self) -> bool:
        """Whether an epoch runs any of the user's code, other than for the samples beyond a budget."""
        if any(
            isinstance(step.function, WrappedStep) and step.function.runs_python for step in self.plan.live
        ):
            return True
        return self.store is None or any(any(cut.fallback_reasons[cut.at :]) for cut in self.plan.values())

    @cached_property
    def has_batched_steps(self) -> bool:
        """Whether a live step is marked `batched`. It runs in the loader's process, which has the device."""
        return any(as_batched(step.function) for step in self.plan.live)

    @property
    def computed(self) -> int:
        """How many of its samples are beyond a budget."""
        if (
            not self.partial
            or not self.length
            or (stored := self.normalize_indices(np.arange(self.length))) is None
        ):
            return 0
        return int((stored >= self.partial.count).sum())

    def make(self, indices: Any) -> ComputedRecords | None:
        """Compute the records that a partial cache lacks for a batch."""
        if self.partial is None or (normalized := self.normalize_indices(indices)) is None:
            return None
        return self.partial.make(normalized)

    def store_for(self, normalized: np.ndarray | None, made: ComputedRecords | None = None) -> Store | None:
        """Return a store with these samples. Only a partial cache's can give the schema id NO_RECORD."""
        if normalized is None:
            return None
        return self.partial.gather(normalized, made) if self.partial else self.store

    def unpacking(self, normalized: np.ndarray | None, runner: Runner) -> Store | None:
        """Start to decompress these samples on the runner's threads, if the cache is compressed with zstd."""
        if normalized is None or self.store is None or not is_packed(self.store):
            return None
        return UnpackingStore(self.store, normalized, runner)

    @property
    def ends_in_kernels(self) -> bool:
        return self.store is not None and not any(
            cut.live and cut.fallback_reasons[-1] for cut in self.plan.values()
        )

    def normalize_indices(self, indices: Any) -> np.ndarray | None:
        """Return indices as int64 from 0, or None for other keys, which only the source understands."""
        try:
            normalized = np.array(indices)
        except ValueError:
            return None
        if normalized.ndim != 1 or normalized.dtype.kind not in "iu":
            return None
        normalized = normalized.astype(np.int64, copy=False)
        low, high = normalized.min(), normalized.max()
        if low < -self.length or high >= self.length:
            wrong = high if high >= self.length else low
            raise IndexError(f"index {wrong} is out of range for a dataset of {self.length} samples")
        return normalized % self.length if low < 0 else normalized

    def sample(self, index: Any, store: Store | None = None, recording: Recording | None = None) -> Any:
        """Return the sample as the source gives it, drawing from the global generators as it would.

        `store` is that of its batch, which has computed it already if it is beyond a budget. With a
        `recording`, its tensors may be stand-ins until that ends.
        """
        return self._sample(index, store, recording)[0]

    def retried(self, index: Any, seed: int, store: Store | None) -> Any:
        """Return the source's answer to a sample that a live step has just refused in a batch.

        The source cannot repeat a batch's draws, and one new draw would turn a chance p of that answer into
        p squared. So this draws until the step refuses again.
        """
        for attempt in range(_MOST_REDRAWS):
            rng.seed_globals(combine(seed, attempt))
            sample, refused = self._sample(index, store)
            if refused:
                break
        return sample

    def _sample(
        self, index: Any, store: Store | None, recording: Recording | None = None
    ) -> tuple[Any, bool]:
        """Return the sample, and whether a live step refused it."""
        normalized, chain = self.normalize_indices([index]), _NoneTrackingChain()
        rows = self._rows(normalized, store)
        start = rng.get_globals() if rows is not None and self.may_retry else None
        try:
            if rows is None:
                read = self.source.__getitem__
                return read(index) if self.recorder is None else self.recorder.exactly(read, index), False
            if pipeline_steps(rows.schema, self.plan):
                sample = replay_pipeline(rows, self.plan, chain, self._volumes, seeded=store is not None)
            elif recording:
                decoder = partial(RecordingDecoder.within, recording, rows, 0)
                sample = recorder.read(recording, partial(replay, rows.schema, decoder, self.plan), chain)
            else:
                sample = replay(rows.schema, partial(Decoder.of_row, rows, 0), self.plan, chain)
        except Exception as error:
            if normalized is None or isinstance(error, Damaged):
                raise
            if start is not None:
                with ignoring_errors("asking the dataset itself for a sample that a live step refused"):
                    return self._from_source(index, start), True
            raise self.error(index, chain.blame(error), error) from error
        if start is None or not chain.gave_none:
            return sample, False
        try:
            return self._from_source(index, start), True
        except Exception as error:
            raise self.error(index, None, error) from error

    def _rows(self, normalized: np.ndarray | None, store: Store | None) -> RecordBatch | None:
        if normalized is None:
            return None
        store = self.store_for(normalized) if store is None else store
        if store is None or (self.partial and store.schema_ids(normalized)[0] == NO_RECORD):
            return None
        rows = store.rows(normalized)
        return None if rows.schema == UNSTORED.schema else rows

    def _from_source(self, index: Any, start: tuple[Any, ...]) -> Any:
        rng.set_globals(start)
        return self.source[index]

    def recorded(self, recording: Recording, index: Any) -> Any:
        """Return a sample whose tensors may be stand-ins until the recording ends."""
        try:
            return recorder.read(recording, self.source.__getitem__, index)
        except Exception as error:
            if self.normalize_indices([index]) is None or isinstance(error, Damaged):
                raise
            raise self.error(index, None, error) from error

    def batch(self, indices: Sequence[Any], call: Callable[..., Any] = operator.call) -> Any:
        """Return what the source's `__getitems__` gives, which need not be a list."""
        try:
            return call(self.source.__getitems__, indices)
        except Exception as error:
            error.add_note(f"While reading {name_samples(self.source, indices)}.")
            raise

    def error(self, index: Any, step: str | None, cause: BaseException) -> CacheError:
        return catchable_as(cause, sample_error(self.source, int(index), step, cause))


class _NoneTrackingChain(Chain):
    gave_none = False

    def run(self, steps: Sequence[Step], arguments: Arguments) -> Any:
        result = super().run(steps, arguments)
        given = [*arguments.args, *arguments.kwargs.values()]
        self.gave_none |= result is None or _nones(result) > sum(map(_nones, given))
        return result


def _nones(value: Any) -> int:
    """Count None as the value itself, or as one of its items."""
    items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
    return sum(item is None for item in items)
