"""Makes an epoch's batches in this process, with kernels running ahead on threads."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ..batching.batch import Batch, Joining, Task
from ..batching.pipeline import Pipeline
from ..kernels.runner import Runner
from .lookahead import Lookahead

#: The most samples to draw for at once.
_BUNDLE = 4096
#: The same when the kernels are left to a GPU, which runs dry if the host stops for long.
_DEFERRED_BUNDLE = 16_384


class Prefetcher:
    """Samplers, draws and Python steps all run inside `next()`. The threads run nothing but kernels.

    Kernels run `depth` batches ahead. The first `foresight` tasks may leave the sampler earlier still.
    With `join`, small batches come out `Joined`, and count as one.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        tasks: Iterator[Task],
        collate: Callable[..., Any],
        runner: Runner,
        depth: int,
        foresight: int,
        join: Joining | None = None,
    ) -> None:
        self._pipeline, self._tasks, self._collate = pipeline, Lookahead(pipeline, tasks, foresight), collate
        self._runner, self._depth, self._foresight = runner, depth, foresight
        self._join = join
        self._taken = 0
        self._bundle = 1
        self._planned: deque[Task | Batch] = deque()
        self._ahead: deque[Batch | Exception] = deque()

    @property
    def exhausted(self) -> bool:
        return not self._ahead

    def next(self) -> Any:
        while len(self._ahead) <= self._depth:
            try:
                if not self._planned and not self._plan():
                    break
                work = self._planned.popleft()
                batch = Batch(self._pipeline, work, self._runner) if isinstance(work, Task) else work
                self._ahead.append(batch.launch())
            except Exception as error:  # It waits its turn, as under the stock loader.
                self._ahead.append(error)
        if not self._ahead:
            raise StopIteration
        due = self._ahead.popleft()
        if isinstance(due, Exception):
            raise due
        return due.collated(self._collate)

    def _plan(self) -> bool:
        self._take(self._bundle)
        join = self._join if self._runner.defers else None
        if join and self._taken == 1 and self._planned and isinstance(first := self._planned[0], Task):
            self._bundle = max(1, min(join.batches, _DEFERRED_BUNDLE // max(1, len(first.indices))))
            self._take(self._bundle - 1)
        tasks = [task for task in self._planned if isinstance(task, Task)]
        # Bundles grow, so that the first batch does not wait for a large one.
        if not join and tasks and sum(len(task.indices) for task in tasks) * 2 <= _BUNDLE:
            self._bundle = 2 * len(tasks)
        if len(tasks) > 1 and (batches := Batch.several(self._pipeline, tasks, self._runner, self._join)):
            self._planned = deque(batches)
        return bool(tasks)

    def _take(self, count: int) -> None:
        """One by one, so that an error from the sampler loses none."""
        for task in islice(self._tasks, max(not self._planned, min(count, self._foresight - self._taken))):
            self._planned.append(task)
            self._taken += 1
            if self._tasks.streaming:
                break

    def pause(self) -> None:
        self._runner.stop()

    def close(self) -> None:
        self._runner.stop()
        self._ahead.clear()
