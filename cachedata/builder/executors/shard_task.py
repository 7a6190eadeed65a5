"""The work of an executor's worker: it reaches the driver's plan by itself, and then writes shards."""

import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ... import __version__
from ...storage.backends.zarr_writer import ZarrWriter
from ...storage.sources import first_change
from ...tracing.planner import Planner
from ..destinations import ShardDestination
from ..record_reader import RecordReader
from ..replica import Replica, differs
from ..shards import Job, ShardJob, encodes
from .isolation import isolated

#: By process and key: the jobs of the builds that this process drives, for workers that are its threads.
local_jobs: dict[tuple[int, str], Callable[[int], Any]] = {}
#: The latest ShardTask that this worker was sent.
_latest: dict[str, bytes] = {}


class DestinationJob:
    """A job that writes a shard to a destination, and returns its note and the destination's receipt."""

    def __init__(
        self, planner: Planner, reader: RecordReader, job: Job, absolute: bool, destination: ShardDestination
    ) -> None:
        self.destination = destination
        self.shards = ShardJob(planner, reader, job, absolute, ZarrWriter(Path(), job, destination.new_file))

    def __call__(self, number: int) -> tuple[dict[str, Any], dict[str, str]]:
        self.destination.check()
        try:
            note = self.shards.write(number)
        finally:
            receipt = self.destination.receipt()
        self.destination.withdraw(note["files"])
        return note, receipt


class ShardTask(NamedTuple):
    """All that a worker needs for any shard of one build."""

    replica: Replica
    skip: bool
    job: Job
    destination: ShardDestination

    def prepare(self) -> DestinationJob:
        """Check that this process sees the dataset as the driver does, and return its job."""
        if self.job["release"][1] != __version__:
            raise differs(f"it has cachedata {__version__}")
        self.destination.check()
        self.replica.enter()
        if change := first_change(self.job["sources"]):
            raise differs(f"there, {change}")
        planner, fingerprint, plan = self.replica.planned()
        reader = RecordReader(planner.sites, planner.monitor, plan, 1, self.skip, encodes=encodes(self.job))
        return DestinationJob(planner, reader, self.job, fingerprint.is_folder, self.destination)


def write_shard(key: str, number: int, task: bytes | None, attempt: str) -> bytes | None:
    """Write a shard, or return None if `task` has to be sent along. Dask needs `attempt` to repeat one."""
    if (job := local_jobs.get((os.getpid(), key))) is not None:
        return isolated(key, lambda: job, number)
    if task is None and (task := _latest.get(key)) is None:
        return None
    if key not in _latest:
        _latest.clear()
        _latest[key] = task
    return isolated(key, partial(_prepared, task), number)


def _prepared(task: bytes) -> DestinationJob:
    return pickle.loads(task).prepare()
