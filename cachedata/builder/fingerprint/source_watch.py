"""Learns a build's source files, those too that C code or another program opens for the dataset."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from ...introspect.objects import users_functions
from ...runtime.platform import file_use
from ...storage.sources import ABSENT, FOLDER, Stamp, flush, stamp_of
from ...tracing.plan import Plan, Unsplittable
from ...tracing.sites import Sites
from ...tracing.transformed_dataset import without_added_transform
from ...transforms.registry import is_trusted
from ...transforms.steps import steps_of
from .file_tracker import FileTracker, overhearing
from .leads import Leads, is_data

_PAUSE = 0.02
_MOST_PROBED = 256
#: Libraries ask the kernel small questions, such as how many cores there are.
_FEW_BYTES = 32
#: Databases write to these files when they are only read.
_LOCKS = ("lock.mdb", "-lock", "-shm", "-journal")


class SourceWatch(FileTracker):
    """The tracker of the process that drives a build. It hears from the system what any process reads.

    The system reports on the folders that the dataset's strings lead to, and on the files that are open.
    It does not say who the reader is, so a file that another program reads there meanwhile counts too.
    """

    def __init__(self, sites: Sites, absolute: bool) -> None:
        super().__init__(absolute)
        self._sites = sites
        #: False for a dataset that is known to open its files in Python.
        self.is_needed = not _is_plain_folder(sites)
        #: The files and folders that the dataset's strings name, and the files that it maps.
        self.named: list[str] = []
        self.mapped: list[str] = []
        #: The files that only the system has told of, in the probes.
        self.hidden: list[str] = []
        self._inotify: file_use.Inotify | None = None
        self._lock = threading.Lock()
        self._folders: list[str] = []
        self._suffixes: tuple[str, ...] = ()
        #: The folders whose events may be missing.
        self._unwatched: list[str] = []
        self._heard: dict[str, Stamp] = {}
        #: The files that were written before they were read, and those that were written after that too.
        self._fresh: set[str] = set()
        self._logs: set[str] = set()
        self._events = self._unexplained = self._explained = 0

    @property
    def is_watching(self) -> bool:
        return bool(self._folders or self.hidden)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self.is_needed:
            yield
            return
        leads = Leads([self._sites.dataset, *self._sites.transforms])
        self.named, self._suffixes = leads.named(), leads.suffixes
        self._folders = [
            *leads.folders(20_000 + 20 * len(self._sites.dataset)),
            *([""] * bool(self._suffixes)),
        ]
        if self._absolute:
            self._folders = [folder and os.path.abspath(folder) for folder in self._folders]
        files = [file for file in file_use.open_files() if file.readable]
        try:
            self._inotify = inotify = file_use.Inotify()
        except OSError:
            self._unwatched = self._folders
        if self._inotify is None:
            yield
            return
        done = threading.Event()
        thread = threading.Thread(
            target=self._drain_until, args=(done,), name="cachedata-sources", daemon=True
        )
        try:
            self._unwatched = [folder for folder in self._folders if not inotify.add(folder or ".")]
            for path in filter(os.path.islink, self.named):
                inotify.add(path)
            for file in files:  # One without a name is no source, but it accounts for what is read.
                if is_data(file.path) or leads.has_file_objects:
                    inotify.add(file.path, file.fd)
            if self._folders:
                thread.start()
            with overhearing(self):
                yield
        finally:
            done.set()
            with self._lock:
                self._inotify = None
                inotify.close()
            if thread.ident:
                thread.join()

    def _drain_until(self, done: threading.Event) -> None:
        while not done.wait(_PAUSE):
            self._drain()

    def _drain(self) -> None:
        """Empty the system's queue, which is short, and stamp each file as soon as it is heard of."""
        with self._lock:
            for kind, path in self._inotify.events() if self._inotify else ():
                if kind & file_use.LOST:
                    self._unwatched = self._folders
                elif kind & file_use.WRITTEN:
                    if path not in self._heard:
                        self._fresh.add(path)
                    elif path in self._fresh:
                        self._logs.add(path)
                elif kind & file_use.READ:
                    self._events += 1
                    if path not in self._heard:
                        self._heard[path] = stamp_of(path)

    def __enter__(self) -> None:
        self._before = None
        if self._inotify:
            self._drain()
            counts = file_use.size_of_asking(), *file_use.bytes_transferred()
            self._before = self._events + self.opens, *counts
        self._steps_ran = False
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._before is not None and not self._steps_ran:
            opens, (events, asking, read, written) = self.opens, self._before
            now = file_use.bytes_transferred()
            self._drain()
            # What answers a request is a pipe or a socket, and no file.
            if now[0] - read - asking > _FEW_BYTES and now[1] == written and self._events + opens == events:
                self._unexplained += 1
            else:
                self._explained += 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "owner" and value is not None:  # It may be a live step, whose files do not matter.
            self._steps_ran = True
        super().__setattr__(name, value)

    def after_probes(self, plan: Plan) -> None:
        """Note the files that the probes have read or left open. Raises Unsplittable if some are unknown."""
        if not self.is_needed:
            return
        sites = self._sites
        steps = [step.function for cut in plan.values() for step in cut.cached]
        opened, self.mapped = Leads([*sites.holders, sites.dataset, *steps]).held(
            self._folders, islice(self.paths, _MOST_PROBED)
        )
        self.mapped = [path for path in self.mapped if not path.endswith(_LOCKS) or path.endswith("-shm")]
        flush(self.mapped)
        known = set(self._stamps)
        held = self._sources({path: self._settled_stamp(path) for path in (*opened, *self.mapped)})
        self.add(held | self.take())
        self.hidden += self._stamps.keys() - known
        if self._unexplained > max(self._explained // 2, 1) and not self.hidden and not self._unwatched:
            raise Unsplittable(
                "C code reads files for it that cannot be found, so a change to them would go unseen",
                "Keep the path of their folder in an attribute of the dataset.",
            )

    def forget(self, paths: Iterable[str]) -> None:
        """Drop the files that a worker has seen for itself."""
        if self.is_watching:
            self._drain()
            for path in paths:
                self._heard.pop(path, None)

    def disregard(self) -> None:
        """Drop what was heard of since the last `take`, which was read for no record."""
        self._drain()
        with self._lock:
            self._heard = {}

    def take(self) -> dict[str, Stamp]:
        """Return the files that were heard of since the last call, and that this tracker does not have."""
        self._drain()
        with self._lock:
            heard, self._heard = self._heard, {}
            unwatched, self._unwatched = self._unwatched, []
        for folder in unwatched:  # Any of its files may have been read.
            with suppress(OSError), os.scandir(folder or ".") as entries:
                heard = {entry.path: stamp_of(entry.path) for entry in entries} | heard
        return self._sources(heard)

    def _sources(self, heard: dict[str, Stamp]) -> dict[str, Stamp]:
        if not heard:
            return {}
        files = file_use.open_files()
        logs = {file.path for file in files} - {file.path for file in files if file.readable}
        others = set(map(os.path.abspath, (*self.paths, *self._written, *self.unrelated.copy(), *logs)))
        found: dict[str, Stamp] = {}
        for path, stamp in heard.items():
            if path.endswith(("-wal", "-shm")):  # SQLite's latest rows are in a file beside the database.
                found |= {name: stamp_of(name) for name in (path[:-4], f"{path[:-4]}-wal")}
            elif stamp == ABSENT or stamp[0] == FOLDER or path in self._logs or path.endswith(_LOCKS):
                continue
            elif os.path.dirname(path) != "." or "." in self._folders or path.endswith(self._suffixes):
                found[path] = stamp
        return {p: stamp for p, stamp in found.items() if is_data(p) and os.path.abspath(p) not in others}


def _is_plain_folder(sites: Sites) -> bool:
    folder = without_added_transform(sites.dataset)
    return (
        isinstance(folder, DatasetFolder)
        and type(folder).__module__.startswith("torchvision.")
        and folder.loader in (default_loader, pil_loader)
        and all(
            is_trusted(step.function)
            for each in sites.transforms
            if each is not folder.loader
            for step in steps_of(each)
        )
        and not any(users_functions([sites.dataset]))
    )
