"""Makes an epoch's batches in this process, with kernels running ahead on threads."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..batch.batch import Batch, Task
from ..batch.pipeline import Pipeline
from ..kernels.runner import Runner


class Prefetcher:
    """Samplers, draws and Python steps all run inside `next()`. The threads run nothing but kernels."""

    def __init__(
        self,
        pipeline: Pipeline,
        tasks: Iterator[Task],
        collate: Callable[..., Any],
        runner: Runner,
        depth: int,
    ) -> None:
        self._pipeline, self._tasks, self._collate = pipeline, tasks, collate
        self._runner, self._depth = runner, depth
        self._ahead: deque[Batch | Exception] = deque()

    @property
    def exhausted(self) -> bool:
        return not self._ahead

    def next(self) -> Any:
        while len(self._ahead) <= self._depth:
            try:
                if (task := next(self._tasks, None)) is None:
                    break
                self._ahead.append(Batch(self._pipeline, task, self._runner).launch())
            except Exception as error:  # It waits its turn, as under the stock loader.
                self._ahead.append(error)
        if not self._ahead:
            raise StopIteration
        if isinstance(self._ahead[0], Exception):
            raise self._ahead.popleft()  # type: ignore[misc]
        return self._ahead.popleft().collated(self._collate)  # type: ignore[union-attr]

    def pause(self) -> None:
        self._runner.stop(finish_work=True)

    def close(self) -> None:
        self._runner.stop(finish_work=False)
        self._ahead.clear()
