"""An epoch's batches, made in this process with kernels running ahead on threads."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..batching.batch import Batch, JoinLimits, Task
from ..batching.pipeline import Pipeline
from ..batching.recorded_batch import RecordedBatch
from ..batching.unpacking import is_packed
from ..composition.composed_batch import batch_class
from ..kernels.runner import Runner
from ..records.layout import Store
from .lookahead import Lookahead

#: The most samples to draw for at once.
_CHUNK = 4096
#: The same when the kernels are left to a GPU, which runs dry if the host stops for long.
_DEFERRED_CHUNK = 16_384


class _Unpacking(NamedTuple):
    """A batch whose records are being decompressed."""

    task: Task
    store: Store


class Prefetcher:
    """A producer that runs samplers, draws and Python steps inside `next()`, and only kernels on threads.

    Kernels run `depth` batches ahead. The first `max_early` tasks may leave the sampler earlier still.
    With `join`, small batches come out `JoinedBatches`, and count as one.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        tasks: Iterator[Task],
        collate: Callable[..., Any],
        runner: Runner,
        depth: int,
        max_early: int,
        join: JoinLimits | None = None,
    ) -> None:
        self._pipeline, self._tasks, self._collate = pipeline, Lookahead(pipeline, tasks, max_early), collate
        self._runner, self._depth, self._max_early, self._join = runner, depth, max_early, join
        self._batch, self._taken, self._chunk = batch_class(pipeline), 0, 1
        self._planned: deque[Task | Batch] = deque()
        self._ahead: deque[Batch | RecordedBatch | _Unpacking | Exception] = deque()

    @property
    def exhausted(self) -> bool:
        return not self._ahead

    def next(self) -> Any:
        while len(self._ahead) <= self._depth:
            try:
                if not self._planned and not self._plan():
                    break
                self._ahead.append(self._started(self._planned.popleft()))
            except Exception as error:  # It waits its turn, as with PyTorch's DataLoader.
                self._ahead.append(error)
        if not self._ahead:
            raise StopIteration
        for position in range(max(1, len(self._ahead) - 1)):  # The latest is left to the threads for now.
            if isinstance(work := self._ahead[position], _Unpacking):
                try:
                    self._ahead[position] = Batch(
                        self._pipeline, work.task, self._runner, store=work.store
                    ).launch()
                except Exception as error:
                    self._ahead[position] = error
        due = self._ahead.popleft()
        if isinstance(due, Exception):
            raise due
        assert not isinstance(due, _Unpacking)
        return due.collated(self._collate)

    def _started(self, work: Task | Batch) -> Batch | RecordedBatch | _Unpacking:
        pipeline, runner = self._pipeline, self._runner
        if not isinstance(work, Task):
            return work.launch()
        if pipeline.is_recorded:
            return RecordedBatch(pipeline, *work, runner).launch()
        if is_packed(pipeline.store) and (
            store := pipeline.unpacking(pipeline.normalize_indices(work.indices), runner)
        ):
            return _Unpacking(work, store)
        return self._batch(pipeline, work, runner).launch()

    def _plan(self) -> bool:
        self._take(self._chunk)
        join = self._join if self._runner.defers else None
        if join and self._taken == 1 and self._planned and isinstance(first := self._planned[0], Task):
            self._chunk = max(1, min(join.batches, _DEFERRED_CHUNK // max(1, len(first.indices))))
            self._take(self._chunk - 1)
        tasks = [task for task in self._planned if isinstance(task, Task)]
        # Chunks grow, so that the first batch does not wait for a large one.
        if not join and tasks and sum(len(task.indices) for task in tasks) * 2 <= _CHUNK:
            self._chunk = 2 * len(tasks)
        if len(tasks) > 1 and (
            batches := self._batch.several(self._pipeline, tasks, self._runner, self._join)
        ):
            self._planned = deque(batches)
        return bool(tasks)

    def _take(self, count: int) -> None:
        """Take tasks one by one, so that an error from the sampler loses none."""
        least = 0 if self._planned else 1
        for task in islice(self._tasks, max(least, min(count, self._max_early - self._taken))):
            self._planned.append(task)
            self._taken += 1
            if self._tasks.streaming:
                break

    def pause(self) -> None:
        self._runner.stop()

    def close(self) -> None:
        self._runner.stop()
        self._ahead.clear()
