"""An epoch's batches, made with the Python steps in worker processes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch.multiprocessing import get_sharing_strategy, set_sharing_strategy
from torch.utils.data import default_collate, get_worker_info

from ..batching.batch import Batch, Task
from ..batching.field_batch import FieldState
from ..batching.partial import ComputedRecords
from ..batching.pipeline import Pipeline
from ..batching.recorded_batch import RecordedBatch
from ..composition.composed_batch import batch_class
from ..composition.composition import Composition
from ..dataset.cached_dataset import CachedDataset
from ..errors import CacheError
from ..introspect.bytecode import code_names, sets_globals
from ..introspect.code_checks import running, stored
from ..introspect.naming import name_samples
from ..introspect.randomness import RNGMonitor
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..recording.sending import Sent, receive
from ..runtime.platform.memory import keep_freed_memory
from ..runtime.platform.signals import ignore_ctrl_c
from ..runtime.processes import Failure, Workers, WorkersLost
from .clock import Clock, timed_collate
from .default_workers import change_check, drawers, forbid_workers
from .epoch_state import EpochState
from .shared_buffers import Receiver
from .transport import SharedRecords, set_up_transport


def may_change_dataset(init: Callable[[int], None] | None) -> bool:
    """Return whether a `worker_init_fn` may do more than seed: then samples have to be made in workers."""
    codes = [] if init is None else running([init], ["__call__"])
    names = {name for code in codes for name in code_names(code)}
    return bool(stored(codes) or names & {"dataset", "environ", "setattr"}) or any(map(sets_globals, codes))


@dataclass
class WorkerJob:
    """What a worker does with a task."""

    dataset: Any
    pipeline: Pipeline
    collate: Callable[..., Any]
    user_init: Callable[[int], None] | None
    #: Whether it only makes the records that a partial cache lacks, and leaves all else to the loader.
    only_records: bool = False
    buffers: BufferPool = field(default_factory=BufferPool)
    receiver: Receiver = field(default_factory=Receiver)
    #: A worker that is not forked would not know it.
    sharing_strategy: str = field(default_factory=get_sharing_strategy)
    cached: CachedDataset | None = None
    #: Whether the user has not asked for workers.
    is_unasked: bool = False

    def init(self, worker: int) -> None:
        ignore_ctrl_c()
        set_sharing_strategy(self.sharing_strategy)
        info: Any = get_worker_info()
        # A worker_init_fn expects to find the loader's dataset there, not our job.
        object.__setattr__(info, "dataset", self.dataset)
        # Copies of a step's own generator would repeat one stream in every worker and every epoch.
        RNGMonitor(drawers(self.pipeline)).reseed(info.seed)
        if self.user_init is not None:
            before = None if self.cached is None else self.cached._pipeline
            self.user_init(worker)
            if isinstance(self.pipeline, Composition):
                self.pipeline.update()
            elif self.cached is not None and not self.only_records:
                self.cached._update(settings=True)
                if self.cached._pipeline is not before:
                    self.pipeline = self.cached._pipeline
        set_up_transport(self.receiver)  # Last, since that may have set the strategy.
        keep_freed_memory()

    def __call__(self, task: Task) -> tuple[bool, Any, float]:
        """Return whether the batch is finished, the batch or its progress, and `collate_fn`'s time share."""
        clock, collate = self._timed
        clock.start("steps")
        if self.pipeline.is_recorded:
            recorded = RecordedBatch(self.pipeline, *task, Runner(self.buffers))
            return True, recorded.sent(collate), _collating_share(clock)
        made = self.pipeline.make(task.indices)
        if self.only_records:
            return False, (SharedRecords(made), None), 0
        batch = batch_class(self.pipeline)(self.pipeline, task, Runner(self.buffers), made)
        # The last kernels usually widen uint8 to float, so stopping before them sends a quarter of the bytes.
        unfinished = self.collate is default_collate and self.pipeline.ends_in_kernels
        if (unfinished or self.pipeline.has_batched_steps) and (progress := batch.hand_over()) is not None:
            return False, (SharedRecords(made), progress), 0
        return True, batch.launch().collated(collate, sends=True), _collating_share(clock)

    @cached_property
    def _timed(self) -> tuple[Clock, Callable[..., Any]]:
        return (clock := Clock()), timed_collate(self.collate, clock)


def _collating_share(clock: Clock) -> float:
    clock.stop()
    return clock.seconds["collate_fn"] / sum(clock.seconds.values())


class WorkerProducer:
    """A producer with worker processes. `idle` holds persistent ones between epochs, and is else None."""

    def __init__(
        self,
        job: WorkerJob,
        tasks: Iterator[Task],
        runner: Runner,
        seed: int,
        options: dict[str, Any],
        idle: list[Workers] | None,
        epoch: EpochState,
    ) -> None:
        self._epoch = epoch
        if not options["in_order"]:
            epoch.allow_any_order()
        self._job, self._runner, self._seed, self._options, self._idle = job, runner, seed, options, idle
        self._queue = _TaskQueue(tasks)
        self._workers: Workers | None = None
        self._has_changed = change_check(job.pipeline) if job.is_unasked else bool
        #: Once the workers have been given up, the tasks that are left.
        self._left: Iterator[Task] | None = None

    @property
    def exhausted(self) -> bool:
        return self._queue.ended and not self._queue.sent and self._queue.error is None

    def next(self) -> Any:
        job, queue, clock = self._job, self._queue, self._epoch.clock
        try:
            if self._workers is None and self._left is None:
                self._workers = self._idle.pop() if self._idle else Workers(job, job.init, **self._options)
                clock.timed("start", self._workers.start, queue.restart(), self._seed)
            before = clock.seconds["steps"]
            number, result = clock.timed("dataset" if job.only_records else "steps", self._receive)
        except StopIteration:
            error, queue.error = queue.error, None
            if error is None:
                raise
            raise error from error.__cause__
        except WorkersLost as error:
            held = [index for task in queue.sent.values() for index in task.indices]
            both = " to the loader and to CachedDataset" if job.pipeline.partial else ""
            raise CacheError(
                *str(error).splitlines(),
                f"The workers held {name_samples(job.pipeline.source, held)}. "
                f"Pass num_workers=0{both} to run the steps in this process and see what goes wrong.",
            ) from error
        task = queue.sent.pop(number)
        self._epoch.mark_arrived(task)
        if result is None or (isinstance(result, Failure) and job.is_unasked):
            return self._make_here(task)
        if isinstance(result, Failure):
            raise result.to_exception()
        finished, content, share = result
        collating = (clock.seconds["steps"] - before) * share
        clock.seconds["steps"] -= collating
        clock.seconds["collate_fn"] += collating
        if type(content) is Sent:
            return clock.timed("kernels", receive, content, job.pipeline.batch_recorder.buffers, self._runner)
        stage = "steps" if job.only_records and job.pipeline.runs_python else "kernels"
        return content if finished else clock.timed(stage, self._finish, task, *content)

    def _receive(self) -> tuple[int, Any]:
        """Return a task's number with its result, or with None if it is left to this process."""
        if self._workers is not None:
            received = self._workers.receive()
            if not self._has_changed():
                return received
            self.pause()  # The program has not asked for them, and expects its change to show at once.
            self._left = self._queue.restart()
        assert self._left is not None
        list(itertools.islice(self._left, 2 - len(self._queue.sent)))  # The second shows if this is the last.
        return next(iter(self._queue.sent)), None

    def _make_here(self, task: Task) -> Any:
        """What fails in a worker, such as pickling or CUDA, may work in this process."""
        pipeline, runner = self._job.pipeline, self._runner
        batch = (
            RecordedBatch(pipeline, *task, runner) if pipeline.is_recorded else Batch(pipeline, task, runner)
        )
        made = batch.launch().collated(timed_collate(self._job.collate, self._epoch.clock))
        forbid_workers(pipeline)
        return made

    def _finish(
        self, task: Task, made: ComputedRecords | None, progress: list[list[FieldState]] | None
    ) -> Any:
        start = partial(Batch, self._job.pipeline, task, self._runner, made)
        batch = start() if made is None else self._epoch.clock.timed("dataset", start)
        if progress is not None:
            batch.take_over(progress)
        return batch.launch().collated(timed_collate(self._job.collate, self._epoch.clock))

    def pause(self) -> None:
        """End the workers. New ones take up their tasks if `next` is called again."""
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()
            self._job.receiver.maps.clear()
        self._runner.stop()

    def close(self) -> None:
        if self._workers is not None and self._idle == []:
            self._idle.append(self._workers)
            self._workers = None
        self.pause()


class _TaskQueue:
    """The tasks that workers hold, by the number that their results will bear."""

    def __init__(self, tasks: Iterator[Task]) -> None:
        self.sent: dict[int, Task] = {}
        self.ended = False
        #: The sampler's error, which waits for the batches before it.
        self.error: Exception | None = None
        self._tasks = tasks

    def restart(self) -> Iterator[Task]:
        self._tasks = itertools.chain(list(self.sent.values()), self._tasks)
        self.sent, self.ended = {}, False
        return self._numbered()

    def _numbered(self) -> Iterator[Task]:
        try:
            for number, task in enumerate(self._tasks):
                self.sent[number] = task
                yield task
        except Exception as error:
            self.error = error
        self.ended = True
