"""One batch, from its indices to its samples or their collation."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from .. import rng
from ..augment.draws import Draws, combine, sample_keys
from ..errors import CacheError
from ..kernels.runner import Runner
from ..naming import name_samples
from ..store.layout import Form, Rows, Store
from .collate import collate, joinable_bytes, separate
from .field import Field
from .lane import Progress, StepFailed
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


class _Group(NamedTuple):
    """The batch's samples of one form. `members` are their places in the batch."""

    members: np.ndarray
    rows: Rows
    lanes: dict[int, Field]
    sample: Form


class Batch:
    """Only `launch` is free of the user's code. Everything here runs on the calling thread, but kernels."""

    def __init__(self, pipeline: Pipeline, task: Task, runner: Runner) -> None:
        self._pipeline, self._task, self._runner = pipeline, task, runner
        places = pipeline.places(task.indices)
        count = len(task.indices)
        self._keys = sample_keys(task.key, task.position, np.zeros(count, int) if places is None else places)
        self._groups: list[_Group] = []
        #: Samples that run whole, as written.
        self._singles: dict[int, Any] = {}
        self._unmade: list[int] = []
        #: The sizes of the batches that this one stands for.
        self._sizes = [count]
        if pipeline.store is None or places is None:
            self._unmade += range(count)
            return
        for form_id, members in _by_form(pipeline.store, places):
            routes, sample = pipeline.layout(form_id)
            if sample is None:
                self._unmade += members.tolist()
            else:
                rows, keys = pipeline.store.rows(places[members]), self._keys[members]
                self._groups.append(
                    _Group(members, rows, {n: Field(r, rows, keys) for n, r in routes.items()}, sample)
                )

    @classmethod
    def several(
        cls, pipeline: Pipeline, tasks: Sequence[Task], runner: Runner, join: int = 0
    ) -> list["Batch"] | None:
        """Consecutive batches, looked up and drawn for in one go: with small images that is most of the work.

        None if they have to be made one by one, as when one of them has an error to report.
        As many as fit in `join` bytes become one batch, whose default collation is `Joined`.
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
        together = max(1, join // (each * max(sizes))) if each else 1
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
            batches.append(batch)
        return batches

    def launch(self) -> "Batch":
        """Starts the kernels that can run now."""
        for group in self._groups:
            try:
                for lane in group.lanes.values():
                    lane.launch(self._runner)
            except StepFailed as failure:
                self._report(group, failure)
        return self

    def hand_over(self) -> list[list[Progress]] | None:
        """Runs all Python steps, and returns what `take_over` needs to run the last kernels elsewhere."""
        if self._unmade:
            return None
        for group in self._groups:
            self._run_python(group, leave_last=True)
        if any(lane.members for group in self._groups for lane in group.lanes.values()):
            return None
        return [[lane.state for lane in group.lanes.values()] for group in self._groups]

    def take_over(self, states: list[list[Progress]]) -> "Batch":
        for group, progress in zip(self._groups, states, strict=True):
            for lane, state in zip(group.lanes.values(), progress, strict=True):
                lane.state = state
        return self

    def samples(self) -> list[Any]:
        self._complete()
        samples = dict(self._singles)
        for members, rows, lanes, sample in self._groups:
            samples.update(zip(members.tolist(), separate(sample, rows, lanes), strict=True))
        return [samples[place] for place in range(len(samples))]

    def collated(self, collate_fn: Callable[[list[Any]], Any]) -> Any:
        self._complete()
        try:
            if collate_fn is not default_collate:
                samples = self.samples()
                with rng.borrowed(combine(self._task.key, self._task.position)):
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

    def _complete(self) -> None:
        for group in self._groups:
            if not all(lane.finished for lane in group.lanes.values()):
                self._run_python(group, leave_last=False)
        if self._unmade:
            seeds, indices = Draws(self._keys, _WHOLE_SAMPLE).seeds(), self._task.indices
            indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
            with rng.borrowed():
                for place in self._unmade:
                    rng.seed_globals(seeds[place])
                    self._singles[place] = self._pipeline.sample(indices[place])
            self._unmade = []

    def _run_python(self, group: _Group, leave_last: bool) -> None:
        try:
            while lanes := self._needing_python(group, leave_last):
                # Sample by sample across the fields, as in the dataset: their steps may share state.
                with rng.borrowed():
                    for _ in zip(*(lane.python_steps() for lane in lanes), strict=True):
                        pass
        except StepFailed as failure:
            self._report(group, failure)

    def _needing_python(self, group: _Group, leave_last: bool) -> list[Field]:
        lanes = [
            lane for lane in group.lanes.values() if not (leave_last and lane.only_kernels_left(self._runner))
        ]
        for lane in lanes:
            lane.launch(self._runner)
        return [lane for lane in lanes if not lane.finished]

    def _report(self, group: _Group, failure: StepFailed) -> NoReturn:
        cause, index = failure.__cause__ or failure, self._task.indices[group.members[failure.row]]
        raise self._pipeline.error(index, failure.step, cause) from cause


def _by_form(store: Store, places: np.ndarray) -> list[tuple[int, np.ndarray]]:
    if len(store.forms) == 1:
        return [(0, np.arange(len(places)))]
    form_ids = store.form_ids(places)
    return [(form_id, np.flatnonzero(form_ids == form_id)) for form_id in np.unique(form_ids).tolist()]
