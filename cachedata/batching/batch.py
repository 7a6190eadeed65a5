"""One batch, from its indices to its samples or their collation."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from ..errors import CacheError
from ..introspect.naming import name_samples
from ..kernels.runner import Runner
from ..recording import sending
from ..recording.context import Recording
from ..recording.recorder import settle_sample
from ..records.layout import RecordBatch, Schema, Store
from ..runtime import rng, turns
from ..transforms.batch_rng import BatchRNG, combine, sample_keys
from .batched_steps import run_batched_step
from .collate import collate, joinable_bytes, separate
from .field_batch import FieldState, StepFailed
from .joint_batch import JointFieldBatch
from .keyword_batch import field_batch
from .partial import NO_RECORD, BatchStore, ComputedRecords
from .pipeline import Pipeline

_WHOLE_SAMPLE = combine("sample")


class Task(NamedTuple):
    """All that a batch depends on."""

    #: A list of whatever the sampler gave, or an int64 array.
    indices: Any
    #: The epoch's key, and how many samples came before these. A composition's member gets one for each.
    key: int
    position: int


class JoinedBatches(NamedTuple):
    """The collation of several batches as one: each of its tensors is to be split by `sizes`."""

    batch: Any
    sizes: list[int]


class JoinLimits(NamedTuple):
    """The limits on the batches that may be `JoinedBatches` into one."""

    nbytes: int
    batches: int


class Group(NamedTuple):
    """The batch's samples of one schema. `members` are their positions in the batch."""

    members: np.ndarray
    rows: RecordBatch
    fields: dict[int, JointFieldBatch]
    sample: Schema


class Batch:
    """One batch in the making. All but its kernels run on the calling thread; `launch` runs no user code."""

    def __init__(
        self,
        pipeline: Pipeline,
        task: Task,
        runner: Runner,
        made: ComputedRecords | None = None,
        store: Store | None = None,
    ) -> None:
        """`made` has the records that a partial cache lacks. Without it, they are computed here.

        `store` is the batch's own, if one was started ahead.
        """
        self._pipeline, self._task, self._runner = pipeline, task, runner
        indices, count = pipeline.normalize_indices(task.indices), len(task.indices)
        self._keys = sample_keys(
            task.key, task.position, np.zeros(count, int) if indices is None else indices
        )
        self._groups: list[Group] = []
        #: Samples that run whole, as written.
        self._singles: dict[int, Any] = {}
        #: The positions of those that have yet to run.
        self._pending: list[int] = []
        #: Those of them that a live step refused, each with its failure, or None if it gave None.
        self._refused: dict[int, StepFailed | None] = {}
        #: The sizes of the batches that this one stands for.
        self._sizes = [count]
        self._store = store = (
            store or pipeline.unpacking(indices, runner) or pipeline.store_for(indices, made)
        )
        if store is None or indices is None:
            self._pending += range(count)
            return
        for schema_id, members in _by_schema(store, indices):
            plans, sample = ({}, None) if schema_id == NO_RECORD else pipeline.batch_plan(schema_id)
            if sample is None:
                self._pending += members.tolist()
            else:
                rows, keys = store.rows(indices[members]), self._keys[members]
                fields = {n: field_batch(plan, rows, keys) for n, plan in plans.items()}
                self._groups.append(Group(members, rows, fields, sample))

    @classmethod
    def several(
        cls, pipeline: Pipeline, tasks: Sequence[Task], runner: Runner, join: JoinLimits | None = None
    ) -> list["Batch"] | None:
        """Look up and draw for consecutive batches in one go: with small images that is most of the work.

        Return None if they have to be made one by one, as when one of them has an error to report.
        As many as `join` allows become one batch, whose default collation is `JoinedBatches`.
        """
        if pipeline.store is None or pipeline.store.buffer is None:
            return (
                None  # A store without a buffer copies what is looked up, which may be thousands of images.
            )
        parts = [task.indices for task in tasks]
        is_array = isinstance(parts[0], np.ndarray)
        indices = np.concatenate(parts) if is_array else list(chain.from_iterable(parts))
        try:
            whole = cls(pipeline, tasks[0]._replace(indices=indices), runner)
            if whole._pending or len(whole._groups) != 1:
                return None
            members, rows, fields, sample = whole._groups[0]
            for field in fields.values():
                field.lower(runner)
        except (IndexError, StepFailed, CacheError):
            return None
        sizes = list(map(len, parts))
        each = joinable_bytes(sample, rows, fields) if join and all(sizes) else None
        most = max(1, min(join.batches, join.nbytes // (each * max(sizes)))) if join and each else 1
        together = math.ceil(len(tasks) / math.ceil(len(tasks) / most))  # Equal sizes can share buffers.
        batches = []
        for number in range(0, len(tasks), together):
            task, joined = tasks[number], sizes[number : number + together]
            first, count = task.position - tasks[0].position, sum(joined)
            part, batch = slice(first, first + count), cls.__new__(cls)
            own = {n: field.part(part) for n, field in fields.items()}
            group = Group(members[:count], rows.part(part), own, sample)
            task = task._replace(indices=indices[part]) if len(joined) > 1 else task
            vars(batch).update(
                vars(whole), _task=task, _keys=whole._keys[part], _groups=[group], _sizes=joined
            )
            batch._singles, batch._pending, batch._refused = {}, [], {}
            batches.append(batch)
        return batches

    @property
    def groups(self) -> list[Group]:
        """The samples that are made field by field."""
        return self._groups

    def launch(self) -> "Batch":
        """Start the kernels that can run now."""
        self._for_each_group(self._launch)
        return self

    def _launch(self, group: Group) -> None:
        for field in group.fields.values():
            field.launch(self._runner)

    def hand_over(self) -> list[list[FieldState]] | None:
        """Run all Python steps, and return what `take_over` needs to run the last kernels elsewhere."""
        if self._pending:
            return None
        self._for_each_group(partial(self._run_python, leave_last=True))
        fields = [field for group in self._groups for field in group.fields.values()]
        for field in fields:
            if self._pipeline.has_batched_steps and field.members:
                field.values()
        if self._pending or any(field.members for field in fields):
            return None
        return [[field.state for field in group.fields.values()] for group in self._groups]

    def take_over(self, states: list[list[FieldState]]) -> "Batch":
        for group, progress in zip(self._groups, states, strict=True):
            for field, state in zip(group.fields.values(), progress, strict=True):
                field.state = state
        return self

    def samples(self) -> list[Any]:
        if self._pipeline.reads_batches:
            with rng.fork_rng(BatchRNG(self._keys, _WHOLE_SAMPLE).seeds()[0] if len(self._keys) else 0):
                return self._pipeline.batch(self._indices())
        self._complete()
        samples = dict(self._singles)
        for members, rows, fields, sample in self._groups:
            samples.update(zip(members.tolist(), separate(sample, rows, fields), strict=True))
        return [samples[position] for position in range(len(samples))]

    def collated(self, collate_fn: Callable[[list[Any]], Any], sends: bool = False) -> Any:
        """Return the batch. In a worker that `sends`, it may be what arrives as `Sent` instead."""
        is_python_last = self._pending or not self._pipeline.ends_in_kernels
        if self._store is None or not is_python_last or self._pipeline.has_batched_steps:
            return self._collated(collate_fn)
        recorder = self._pipeline.batch_recorder
        with recorder.recording(self._runner) as recording:
            self._complete(recording)
            if any(state.ref() is not None for state in recording.tensors):  # The last step made stand-ins.
                if sends:  # No variable may hold a stand-in when the recording ends, or it is computed here.
                    return sending.send(self._collate_recorded(recording, collate_fn), recorder.buffers)
                return sending.with_pending(self._collate_recorded(recording, collate_fn), self._runner)
        return self._collated(collate_fn)

    def _collate_recorded(self, recording: Recording, collate_fn: Callable[[list[Any]], Any]) -> Any:
        samples, self._groups, self._singles = self.samples(), [], {}
        with self._collating(), rng.fork_rng(combine(self._task.key, self._task.position)):
            return self._pipeline.batch_recorder.collate(recording, collate_fn, samples)

    @contextmanager
    def _collating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"While collating {name_samples(self._pipeline.source, self._task.indices)}.")
            raise

    def _collated(self, collate_fn: Callable[[list[Any]], Any]) -> Any:
        samples = None
        if self._pipeline.reads_batches:
            samples = self.samples()
        else:
            self._complete()
        with self._collating():
            if samples is not None or collate_fn is not default_collate:
                samples = self.samples() if samples is None else samples
                with rng.fork_rng(combine(self._task.key, self._task.position)):
                    return collate_fn(samples)
            if self._singles or len(self._groups) != 1:
                return default_collate(self.samples())
            _, rows, fields, sample = self._groups[0]
            if get_worker_info() is None:  # A worker's default_collate stacks straight into shared memory.
                for field in fields.values():
                    field.stack(self._runner)
            batch = collate(sample, rows, fields, joined=len(self._sizes) > 1)
            return JoinedBatches(batch, self._sizes) if len(self._sizes) > 1 else batch

    def _indices(self) -> Any:
        indices = self._task.indices
        return indices.tolist() if isinstance(indices, np.ndarray) else indices

    def _complete(self, recording: Recording | None = None) -> None:
        if not all(field.finished for group in self._groups for field in group.fields.values()):
            self._for_each_group(partial(self._run_python, leave_last=False, outer=recording))
        if self._pending:
            seeds, indices = BatchRNG(self._keys, _WHOLE_SAMPLE).seeds(), self._indices()
            with self._recording(recording) as own, turns.EXCLUSIVE, rng.fork_rng():
                for position in self._pending:
                    self._singles[position] = self._single(position, indices[position], seeds[position], own)
            self._pending = []

    def _recording(self, outer: Recording | None) -> AbstractContextManager[Any]:
        if outer or self._store is None:
            return nullcontext(outer)
        return self._pipeline.batch_recorder.recording(self._runner)

    def _single(self, position: int, index: Any, seed: int, recording: Recording | None) -> Any:
        if position not in self._refused:
            rng.seed_globals(seed)
            return self._pipeline.sample(index, self._store, recording)
        try:
            return self._pipeline.retried(index, seed, self._store)
        except CacheError:
            if (failure := self._refused[position]) is None:
                raise
        self._report(position, failure)

    def _for_each_group(self, action: Callable[[Group], list[int] | None]) -> None:
        """Call `action`, which returns the rows that gave None. A group starts over without refused rows.

        A draw depends on its own row's key alone, so the other rows come out as they would have.
        """
        number = 0
        while number < len(self._groups):
            group, failure = self._groups[number], None
            try:
                refused = action(group)
            except StepFailed as error:
                if not self._pipeline.may_retry:
                    self._report(group.members[error.row], error)
                refused, failure = [error.row], error
            if not refused:
                number += 1
                continue
            self._pending += (positions := group.members[refused].tolist())
            self._refused.update(dict.fromkeys(positions, failure))
            members = np.delete(group.members, refused)
            self._groups[number : number + 1] = [self._regrouped(group, members)] if len(members) else []

    def _regrouped(self, group: Group, members: np.ndarray) -> Group:
        store, indices = self._store, self._pipeline.normalize_indices(self._task.indices)
        assert store is not None and indices is not None
        rows, keys = store.rows(indices[members]), self._keys[members]
        fields = {n: field_batch(field.plan, rows, keys) for n, field in group.fields.items()}
        return Group(members, rows, fields, group.sample)

    def _run_python(self, group: Group, leave_last: bool, outer: Recording | None = None) -> list[int]:
        """Run the Python steps. Return early with the rows that gave None, if the source may handle that."""
        if not (fields := self._needing_python(group, leave_last)):
            return []
        with self._recording(outer) as recording:
            while fields:
                # Sample by sample across the fields, as in the dataset: their steps may share state.
                with turns.EXCLUSIVE, rng.fork_rng():
                    steps = [field.batched_step(field.state.done) for field in fields]
                    fields, whole = [f for f, step in zip(fields, steps, strict=True) if not step], fields
                    for _ in zip(*(field.python_steps(recording) for field in fields), strict=True):
                        pass
                    for field, step in zip(whole, steps, strict=True):
                        if step and not leave_last:
                            run_batched_step(field, step, self._runner.device)
                empty = {row for field in fields for row, value in enumerate(field.values()) if value is None}
                if empty and self._pipeline.may_retry:
                    return sorted(empty)
                fields = self._needing_python(group, leave_last)
            settle_sample(recording)
        return []

    def _needing_python(self, group: Group, leave_last: bool) -> list[JointFieldBatch]:
        fields = list(group.fields.values())
        if leave_last:
            fields = [field for field in fields if not field.only_kernels_left(self._runner)]
        for field in fields:
            field.launch(self._runner)
        return [field for field in fields if not field.finished]

    def _report(self, position: int, failure: StepFailed) -> NoReturn:
        cause, index = failure.__cause__ or failure, self._task.indices[position]
        raise self._pipeline.error(index, failure.step, cause) from cause


def _by_schema(store: Store, indices: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Group a batch's positions by schema, in order of appearance: schemas' ids depend on the store."""
    if len(store.schemas) == 1 and type(store) is not BatchStore:
        return [(0, np.arange(len(indices)))]
    schema_ids = store.schema_ids(indices)
    return [(one, np.flatnonzero(schema_ids == one)) for one in dict.fromkeys(schema_ids.tolist())]
