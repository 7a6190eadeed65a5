"""The work of an executor's worker: it reaches the driver's plan by itself, and then writes shards."""

import os
import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import __version__
from ...errors import CacheError
from ...storage.backends.zarr_writer import ZarrWriter
from ...storage.sources import first_change
from ...tracing.plan import Unsplittable
from ...tracing.planner import Planner
from ..destinations import ShardDestination
from ..fingerprint.recipe import Fingerprint
from ..options import Options
from ..probing import probe_these
from ..record_reader import RecordReader
from ..shards import Job, ShardJob, encodes
from .isolation import isolated

SAME_EVERYWHERE = "Give every worker the same files, code and library versions as this process."
#: By process and key: the jobs of the builds that this process drives, for workers that are its threads.
local_jobs: dict[tuple[int, str], Callable[[int], Any]] = {}
#: The latest ShardTask that this worker was sent.
_latest: dict[str, bytes] = {}
#: By module: the variables through which a program tells PIL what to accept, and how to decode it.
_PIL_SETTINGS = {
    "PIL.Image": ("MAX_IMAGE_PIXELS",),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES",),
    "PIL.BmpImagePlugin": ("USE_RAW_ALPHA",),
    "PIL.GifImagePlugin": ("LOADING_STRATEGY",),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "PIL.TiffImagePlugin": ("READ_LIBTIFF",),
}


class Settings(NamedTuple):
    """What a program sets for its whole process, and a worker that was not forked from it would lack."""

    #: By module and name.
    pil: dict[tuple[str, str], Any]
    default_dtype: torch.dtype

    @classmethod
    def current(cls) -> "Settings":
        pil = {
            (module, name): getattr(sys.modules[module], name)
            for module, names in _PIL_SETTINGS.items()
            for name in names
            if hasattr(sys.modules.get(module), name)
        }
        return cls(pil, torch.get_default_dtype())

    def apply(self) -> None:
        for (module, name), value in self.pil.items():
            setattr(import_module(module), name, value)
        torch.set_default_dtype(self.default_dtype)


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
    """All that a worker needs for any shard of one build, and to tell that it would make the same records."""

    #: Pickled on its own, since it may open files as it loads.
    dataset: bytes
    options: Options
    job: Job
    destination: ShardDestination
    directory: str
    settings: Settings
    hints: dict[str, Any]
    cuts: dict[str, str]
    parts: dict[str, str]
    #: For each probe, the checksums that its record may have.
    checksums: dict[int, set[int]]

    def prepare(self) -> DestinationJob:
        """Check that this process sees the dataset as the driver does, and return its job."""
        if self.job["release"][1] != __version__:
            raise _differs(f"it has cachedata {__version__}")
        self.destination.check()
        sys.path[:] = map(os.path.abspath, sys.path)
        with suppress(OSError):  # For relative paths. If it is needed, the checks below say so.
            os.chdir(self.directory)
        self.settings.apply()
        if change := first_change(self.job["sources"]):
            raise _differs(f"there, {change}")
        planner = Planner(load(self.dataset), self.options.short_side, quality=self.options.quality)
        fingerprint = Fingerprint(planner.sites)
        if labels := fingerprint.differences(self.parts):
            raise _differs(f"it differs in {'; '.join(labels[:3])}")
        planner.adopt(self.hints)
        try:
            probe_these(planner, self.hints["probes"], skip=False)
            plan = planner.plan()
        except (CacheError, Unsplittable) as error:
            raise _differs(f"there, {str(error).splitlines()[0]}") from error
        if fingerprint.cuts(plan) != self.cuts:
            raise _differs("it would cache other steps")
        for index, checksums in self.checksums.items():
            if zlib.crc32(planner.records[index].data) not in checksums:
                raise _differs(f"it gets other values for sample {index}")
        planner.sites.release()
        reader = RecordReader(
            planner.sites, planner.monitor, plan, 1, self.options.skip, encodes=encodes(self.job)
        )
        return DestinationJob(planner, reader, self.job, fingerprint.is_folder, self.destination)


def load(dataset: bytes) -> Any:
    try:
        return pickle.loads(dataset)
    except Exception as error:
        raise CacheError(
            f"A worker cannot load the dataset: {type(error).__name__}: {error}",
            "Install its modules on every worker, or name them to cloudpickle.register_pickle_by_value.",
        ) from error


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


def _differs(how: str) -> CacheError:
    return CacheError(f"A worker does not see the dataset as this process does: {how}.", SAME_EVERYWHERE)
