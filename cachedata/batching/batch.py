"""One batch, from its indices to its samples or their collation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from ..errors import CacheError
from ..introspect.naming import name_samples
from ..kernels.runner import Runner
from ..records.layout import RecordBatch, Schema, Store
from ..runtime import rng
from ..transforms.batch_rng import BatchRNG, combine, sample_keys
from .collate import collate, joinable_bytes, separate
from .field_batch import Progress, StepFailed
from .joint_batch import JointFieldBatch
from .partial import NO_RECORD, Gathered, Made
from .pipeline import Pipeline

_WHOLE_SAMPLE = combine("sample")


class Task(NamedTuple):
    """All that a batch depends on."""

    #: A list, or an int64 array.
    indices: Any
    #: The epoch's key, and how many samples came before these.
    key: int
    position: int


class Joined(NamedTuple):
    """The collation of several batches as one: each of its tensors is to be split by `sizes`."""

    batch: Any
    sizes: list[int]


class Joining(NamedTuple):
    """The most that may be `Joined`."""

    nbytes: int
    batches: int


class _Group(NamedTuple):
    """The batch's samples of one form. `members` are their places in the batch."""

    members: np.ndarray
    rows: RecordBatch
    lanes: dict[int, JointFieldBatch]
    sample: Schema


class Batch:
    """Only `launch` is free of the user's code. Everything here runs on the calling thread, but kernels."""

    def __init__(self, pipeline: Pipeline, task: Task, runner: Runner, made: Made | None = None) -> None:
        """`made` is what a partial cache lacks for the task. Without it, that is computed here."""
        self._pipeline, self._task, self._runner = pipeline, task, runner
        places = pipeline.places(task.indices)
        count = len(task.indices)
        self._keys = sample_keys(task.key, task.position, np.zeros(count, int) if places is None else places)
        self._groups: list[_Group] = []
        #: Samples that run whole, as written.
        self._singles: dict[int, Any] = {}
        self._unmade: list[int] = []
        #: Those of them that a live step refused, each with its failure, or None if it gave None.
        self._refused: dict[int, StepFailed | None] = {}
        #: The sizes of the batches that this one stands for.
        self._sizes = [count]
        self._store = store = pipeline.store_for(places, made)
        if store is None or places is None:
            self._unmade += range(count)
            return
        for schema_id, members in _by_schema(store, places):
            routes, sample = ({}, None) if schema_id == NO_RECORD else pipeline.layout(schema_id)
            if sample is None:
                self._unmade += members.tolist()
            else:
                rows, keys = store.rows(places[members]), self._keys[members]
                self._groups.append(
                    _Group(
                        members, rows, {n: JointFieldBatch(r, rows, keys) for n, r in routes.items()}, sample
                    )
                )

    @classmethod
    def several(
        cls, pipeline: Pipeline, tasks: Sequence[Task], runner: Runner, join: Joining | None = None
    ) -> list["Batch"] | None:
        """Consecutive batches, looked up and drawn for in one go: with small images that is most of the work.

        None if they have to be made one by one, as when one of them has an error to report.
        As many as `join` allows become one batch, whose default collation is `Joined`.
        """
        if pipeline.store is not None and pipeline.store.buffer is None:
            return None  # Such a store copies what is looked up, and these may be thousands of images.
        parts = [task.indices for task in tasks]
        indices = (
            np.concatenate(parts) if isinstance(parts[0], np.ndarray) else list(chain.from_iterable(parts))
        )
        try:
            whole = cls(pipeline, tasks[0]._replace(indices=indices), runner)
            if whole._unmade or len(whole._groups) != 1:
                return None
            members, rows, lanes, sample = whole._groups[0]
            for lane in lanes.values():
                lane.lower(runner)
        except (IndexError, StepFailed, CacheError):
            return None
        sizes = list(map(len, parts))
        each = joinable_bytes(sample, rows, lanes) if join and all(sizes) else None
        most = max(1, min(join.batches, join.nbytes // (each * max(sizes)))) if join and each else 1
        together = math.ceil(len(tasks) / math.ceil(len(tasks) / most))  # Equal sizes can share buffers.
        batches = []
        for number in range(0, len(tasks), together):
            task, joined = tasks[number], sizes[number : number + together]
            first, count = task.position - tasks[0].position, sum(joined)
            part, batch = slice(first, first + count), cls.__new__(cls)
            group = _Group(
                members[:count], rows.part(part), {n: lane.part(part) for n, lane in lanes.items()}, sample
            )
            task = task._replace(indices=indices[part]) if len(joined) > 1 else task
            vars(batch).update(
                vars(whole), _task=task, _keys=whole._keys[part], _groups=[group], _sizes=joined
            )
            batch._singles, batch._unmade, batch._refused = {}, [], {}
            batches.append(batch)
        return batches

    def launch(self) -> "Batch":
        """Starts the kernels that can run now."""
        self._for_each_group(self._launch)
        return self

    def _launch(self, group: _Group) -> None:
        for lane in group.lanes.values():
            lane.launch(self._runner)

    def hand_over(self) -> list[list[Progress]] | None:
        """Runs all Python steps, and returns what `take_over` needs to run the last kernels elsewhere."""
        if self._unmade:
            return None
        self._for_each_group(partial(self._run_python, leave_last=True))
        if self._unmade or any(lane.members for group in self._groups for lane in group.lanes.values()):
            return None
        return [[lane.state for lane in group.lanes.values()] for group in self._groups]

    def take_over(self, states: list[list[Progress]]) -> "Batch":
        for group, progress in zip(self._groups, states, strict=True):
            for lane, state in zip(group.lanes.values(), progress, strict=True):
                lane.state = state
        return self

    def samples(self) -> list[Any]:
        if self._pipeline.reads_batches:
            with rng.fork_rng(BatchRNG(self._keys, _WHOLE_SAMPLE).seeds()[0] if len(self._keys) else 0):
                return self._pipeline.batch(self._indices())
        self._complete()
        samples = dict(self._singles)
        for members, rows, lanes, sample in self._groups:
            samples.update(zip(members.tolist(), separate(sample, rows, lanes), strict=True))
        return [samples[place] for place in range(len(samples))]

    def collated(self, collate_fn: Callable[[list[Any]], Any]) -> Any:
        samples = None
        if self._pipeline.reads_batches:
            samples = self.samples()
        else:
            self._complete()
        try:
            if samples is not None or collate_fn is not default_collate:
                samples = self.samples() if samples is None else samples
                with rng.fork_rng(combine(self._task.key, self._task.position)):
                    return collate_fn(samples)
            if self._singles or len(self._groups) != 1:
                return default_collate(self.samples())
            _, rows, lanes, sample = self._groups[0]
            if get_worker_info() is None:  # A worker's default_collate stacks straight into shared memory.
                for lane in lanes.values():
                    lane.stack(self._runner)
            batch = collate(sample, rows, lanes)
            return Joined(batch, self._sizes) if len(self._sizes) > 1 else batch
        except Exception as error:
            error.add_note(f"While collating {name_samples(self._pipeline.source, self._task.indices)}.")
            raise

    def _indices(self) -> Any:
        indices = self._task.indices
        return indices.tolist() if isinstance(indices, np.ndarray) else indices

    def _complete(self) -> None:
        if not all(lane.finished for group in self._groups for lane in group.lanes.values()):
            self._for_each_group(partial(self._run_python, leave_last=False))
        if self._unmade:
            seeds, indices = BatchRNG(self._keys, _WHOLE_SAMPLE).seeds(), self._indices()
            with rng.fork_rng():
                for place in self._unmade:
                    self._singles[place] = self._single(place, indices[place], seeds[place])
            self._unmade = []

    def _single(self, place: int, index: Any, seed: int) -> Any:
        if place not in self._refused:
            rng.seed_globals(seed)
            return self._pipeline.sample(index, self._store)
        try:
            return self._pipeline.retried(index, seed, self._store)
        except CacheError:
            if (failure := self._refused[place]) is None:
                raise
        self._report(place, failure)

    def _for_each_group(self, action: Callable[[_Group], list[int] | None]) -> None:
        """`action` returns the rows that gave None. A group starts over without the rows that are refused.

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
            self._unmade += (places := group.members[refused].tolist())
            self._refused.update(dict.fromkeys(places, failure))
            members = np.delete(group.members, refused)
            self._groups[number : number + 1] = [self._anew(group, members)] if len(members) else []

    def _anew(self, group: _Group, members: np.ndarray) -> _Group:
        store, places = self._store, self._pipeline.places(self._task.indices)
        assert store is not None and places is not None
        rows, keys = store.rows(places[members]), self._keys[members]
        lanes = {n: JointFieldBatch(lane.route, rows, keys) for n, lane in group.lanes.items()}
        return _Group(members, rows, lanes, group.sample)

    def _run_python(self, group: _Group, leave_last: bool) -> list[int]:
        """Stops early with the rows that gave None, if the source may have an answer to that."""
        while lanes := self._needing_python(group, leave_last):
            # Sample by sample across the fields, as in the dataset: their steps may share state.
            with rng.fork_rng():
                for _ in zip(*(lane.python_steps() for lane in lanes), strict=True):
                    pass
            empty = {row for lane in lanes for row, value in enumerate(lane.values()) if value is None}
            if empty and self._pipeline.may_retry:
                return sorted(empty)
        return []

    def _needing_python(self, group: _Group, leave_last: bool) -> list[JointFieldBatch]:
        lanes = [
            lane for lane in group.lanes.values() if not (leave_last and lane.only_kernels_left(self._runner))
        ]
        for lane in lanes:
            lane.launch(self._runner)
        return [lane for lane in lanes if not lane.finished]

    def _report(self, place: int, failure: StepFailed) -> NoReturn:
        cause, index = failure.__cause__ or failure, self._task.indices[place]
        raise self._pipeline.error(index, failure.step, cause) from cause


def _by_schema(store: Store, places: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """In the order in which they come: the forms' numbers depend on the store."""
    if len(store.schemas) == 1 and type(store) is not Gathered:
        return [(0, np.arange(len(places)))]
    schema_ids = store.schema_ids(places)
    return [
        (schema_id, np.flatnonzero(schema_ids == schema_id))
        for schema_id in dict.fromkeys(schema_ids.tolist())
    ]
