"""Hands a build's shards to an executor, and again if a worker is lost."""

import os
import pickle
import secrets
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from typing import Any

from ...errors import CacheError
from ...runtime.log import ignoring_errors, logger
from ...runtime.platform import forks
from ...storage.sources import first_change
from ...storage.urls import Conflict
from ...tracing.plan import Plan
from ...tracing.planner import Planner
from ..destinations import ShardDestination
from ..fingerprint.recipe import Fingerprint
from ..options import Options
from ..record_reader import RecordReader
from ..replica import SAME_EVERYWHERE, Replica, load
from ..shards import Job, encodes, files_of_shard
from .isolation import Crashed, dismiss, isolated, unpacked
from .shard_task import DestinationJob, ShardTask, local_jobs, write_shard

_ATTEMPTS = 3
#: A larger ShardTask goes only to workers that turn out to lack it.
_SMALL_BYTES = 256 << 10
#: The workers that an executor is taken to have, if it does not tell.
_UNKNOWN = 32
#: The most seconds between looks at a Dask cluster, which may have grown, or gone.
_PATIENCE = 1
_RESUMES = "The finished shards are kept, and the next build resumes from them."


def workers_of(executor: Executor, asked: int | None) -> int:
    """Return how many tasks the executor can run at once. `asked` counts only if it does not say."""
    told = getattr(executor, "_max_workers", 0)
    if (client := _dask_client(executor)) and client.status == "running":
        with ignoring_errors("counting Dask's threads"):  # It may stop at this moment.
            told = sum(client.nthreads().values())
    return told or asked or _UNKNOWN


def _dask_client(executor: Executor) -> Any:
    is_dask = type(executor).__module__.startswith("distributed.")
    return getattr(executor, "_client", None) if is_dask else None


class Dispatch:
    def __init__(
        self,
        planner: Planner,
        fingerprint: Fingerprint,
        plan: Plan,
        options: Options,
        job: Job,
        destination: ShardDestination,
    ) -> None:
        assert options.executor is not None
        self._executor, self._options = options.executor, options
        self._job, self._destination = job, destination
        self._key = secrets.token_hex(8)
        self._failures: Counter[int] = Counter()
        self._pickled_task = b""
        #: A large ShardTask, as a future of Dask's.
        self._shared: Any = None
        if not isinstance(options.executor, ThreadPoolExecutor):
            self._pickled_task = pickle.dumps(self._task(planner, fingerprint, plan))
        reader = RecordReader(planner.sites, planner.monitor, plan, 1, options.skip, encodes=encodes(job))
        self._local_job = DestinationJob(planner, reader, job, fingerprint.is_folder, destination)
        planner.sites.release()

    def run(
        self, numbers: Iterable[int], keep: Callable[[int, dict[str, Any]], int]
    ) -> Generator[int, None, None]:
        """Write the shards. Call `keep` with each one's number and note, once its files are in place."""
        todo = deque((number, len(self._pickled_task) <= _SMALL_BYTES) for number in numbers)
        running: dict[Future[bytes | None], int] = {}
        local_jobs[os.getpid(), self._key] = self._local_job
        try:
            while todo or running:
                most = 2 * workers_of(self._executor, self._options.num_workers)
                while todo and len(running) < most:
                    number, whole = todo.popleft()
                    running[self._submit(number, whole)] = number
                for future in self._finished(running):
                    number = running.pop(future)
                    if (note := self._note(number, future)) is None:
                        todo.appendleft((number, True))
                    else:
                        yield keep(number, note)
        finally:
            del local_jobs[os.getpid(), self._key]
            for future in running:
                future.cancel()
            self._shared = None
            dismiss(self._key)

    def _finished(self, running: Iterable[Future[bytes | None]]) -> list[Future[bytes | None]]:
        """Wait briefly, and return the finished tasks. Dask never ends them if it loses its scheduler."""
        wait(running, _PATIENCE, FIRST_COMPLETED)
        if (client := _dask_client(self._executor)) and client.status != "running":
            raise _stopped(ConnectionError("the Dask client has lost its scheduler"))
        return [future for future in running if future.done()]

    def _task(self, planner: Planner, fingerprint: Fingerprint, plan: Plan) -> ShardTask:
        replica = Replica.of(planner, fingerprint, plan, self._options.short_side)
        replica = replica._replace(parts=self._parts_on_arrival(planner.sites.dataset, replica))
        return ShardTask(replica, self._options.skip, self._job, self._destination)

    def _parts_on_arrival(self, dataset: Any, replica: Replica) -> dict[str, str]:
        """Return the recipe of a copy that has been through pickle, which may drop handles.

        It runs in a child: here, loading a class that was pickled by value would change the original.
        """

        def copied(labels: list[str]) -> dict[str, str]:
            try:  # Where there is no child, classes go by their names.
                packed = replica.dataset if forks.IS_SAFE else pickle.dumps(dataset)
            except (pickle.PicklingError, AttributeError):
                return replica.parts
            return Fingerprint(Planner(load(packed)).sites).current(labels)

        try:
            return unpacked(isolated(self._key, lambda: copied, list(replica.parts)))
        finally:
            dismiss(self._key)

    def _submit(self, number: int, whole: bool) -> Future[bytes | None]:
        try:
            task = self._sendable() if whole else None
            return self._executor.submit(write_shard, self._key, number, task, secrets.token_hex(8))
        except Exception as error:
            raise _stopped(error) from error

    def _sendable(self) -> Any:
        """Return the task to send. Dask's scheduler would keep a copy for each shard, so it gets a future."""
        if len(self._pickled_task) <= _SMALL_BYTES or not (client := _dask_client(self._executor)):
            return self._pickled_task or None
        if self._shared is None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self._shared = client.submit(bytes, self._pickled_task, key=f"cachedata-{self._key}")
        return self._shared

    def _note(self, number: int, future: Future[bytes | None]) -> dict[str, Any] | None:
        """Accept a finished shard and return its note, or return None if it is to be tried again."""
        try:
            answer = future.result()
        except BrokenExecutor as error:
            raise _stopped(error) from error
        except Exception as error:  # The task itself returns its errors, so this is the executor's.
            return self._again(number, error)
        if answer is None and not self._pickled_task:
            return self._again(number, CacheError("it ran outside this interpreter"))
        if answer is None:
            return None
        try:
            note, receipt = unpacked(answer)
        except Crashed as error:
            return self._again(number, error)
        except Conflict as error:
            self._destination.clear(files_of_shard(self._job, number))
            return self._again(number, error)
        if change := first_change(note["sources"]):
            raise CacheError(
                f"A worker read other source files than this process sees: here, {change}.", SAME_EVERYWHERE
            )
        self._destination.accept(receipt)
        return note

    def _again(self, number: int, error: Exception) -> Any:
        logger.debug("Shard %d failed", number, exc_info=error)
        # Dask raises KilledWorker only once it has tried the task on several workers itself.
        self._failures[number] += 1 + getattr(error, "allowed_failures", 0)
        if self._failures[number] >= _ATTEMPTS:
            first = number * self._job["shard_size"]
            raise CacheError(
                f"The shard that starts at sample {first} failed {self._failures[number]} times: "
                f"{type(error).__name__}: {error}",
                f"Check the workers, and that they have cachedata. {_RESUMES}",
            ) from error


def _stopped(error: Exception) -> CacheError:
    return CacheError(
        f"The executor takes no more tasks: {type(error).__name__}: {error}", f"Pass a new one. {_RESUMES}"
    )
