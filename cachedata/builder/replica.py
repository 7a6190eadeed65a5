"""A dataset and its plan, for a process that is not forked. It has to show that it makes the same records."""

import os
import pickle
import sys
import zlib
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, Self

import torch

from ..errors import CacheError
from ..runtime import pickling
from ..tracing.plan import Plan, Unsplittable
from ..tracing.planner import Planner
from .fingerprint.recipe import Fingerprint
from .probing import on_one_thread, probe_these

SAME_EVERYWHERE = "Give every worker the same files, code and library versions as this process."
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


class Replica(NamedTuple):
    #: Pickled on its own, since it may open files as it loads.
    dataset: bytes
    #: The other arguments of the `Planner`.
    planning: tuple[int | None, bool, int | None]
    directory: str
    settings: Settings
    hints: dict[str, Any]
    cuts: dict[str, str]
    parts: dict[str, str]
    #: For each probe, the checksums that its record may have.
    checksums: dict[int, set[int]]

    @classmethod
    def of(cls, planner: Planner, fingerprint: Fingerprint, plan: Plan, short_side: int | None) -> Self:
        # What is marked deterministic in spite of its draws need not repeat.
        records = {} if plan.freezes_randomness else planner.records
        return cls(
            dataset=_packed(planner.sites.dataset),
            planning=(short_side, planner.sites.in_memory, planner.sites.quality),
            directory=os.getcwd(),
            settings=Settings.current(),
            hints=planner.hints(planner.probes),
            cuts=fingerprint.cuts(plan),
            parts=fingerprint.parts(plan, planner.wary),
            checksums={
                index: {zlib.crc32(r.data) for r in (record, on_one_thread(planner, plan, index)) if r}
                for index, record in records.items()
            },
        )

    def enter(self) -> None:
        """Give this process the driver's working folder and settings."""
        sys.path[:] = map(os.path.abspath, sys.path)
        with suppress(OSError):  # For relative paths. If it is needed, the checks say so.
            os.chdir(self.directory)
        self.settings.apply()

    def planned(self) -> tuple[Planner, Fingerprint, Plan]:
        """Reach the driver's plan. Raises CacheError if this process sees the dataset in another way."""
        planner = Planner(load(self.dataset), *self.planning)
        fingerprint = Fingerprint(planner.sites)
        if labels := fingerprint.differences(self.parts):
            raise differs(f"it differs in {'; '.join(labels[:3])}")
        planner.adopt(self.hints)
        try:
            probe_these(planner, self.hints["probes"], skip=False)
            plan = planner.plan()
        except (CacheError, Unsplittable) as error:
            raise differs(f"there, {str(error).splitlines()[0]}") from error
        if fingerprint.cuts(plan) != self.cuts:
            raise differs("it would cache other steps")
        for index, checksums in self.checksums.items():
            if zlib.crc32(planner.records[index].data) not in checksums:
                raise differs(f"it gets other values for sample {index}")
        planner.sites.release()
        return planner, fingerprint, plan


def _packed(dataset: Any) -> bytes:
    try:
        return pickling.dumps_for_cluster(dataset)
    except Exception as error:
        raise CacheError(
            f"The dataset cannot be sent to the executor's workers: {type(error).__name__}: {error}",
            "Open files and connections on first use, or leave executor out.",
        ) from error


def load(dataset: bytes) -> Any:
    try:
        return pickle.loads(dataset)
    except Exception as error:
        raise CacheError(
            f"A worker cannot load the dataset: {type(error).__name__}: {error}",
            "Install its modules on every worker, or name them to cloudpickle.register_pickle_by_value.",
        ) from error


def differs(how: str) -> CacheError:
    return CacheError(f"A worker does not see the dataset as this process does: {how}.", SAME_EVERYWHERE)
