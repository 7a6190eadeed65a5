"""Learns a build's source files, those too that C code or another program opens for the dataset."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader, pil_loader

from ...introspect.objects import users_functions
from ...runtime.log import ignoring_errors
from ...runtime.platform import file_use
from ...storage.sources import ABSENT, FOLDER, Stamp, flush, stamp_of
from ...tracing.plan import Plan, Unsplittable
from ...tracing.sites import Sites
from ...tracing.transformed_dataset import without_added_transform
from ...transforms.registry import is_trusted
from ...transforms.steps import steps_of
from .file_tracker import FileTracker, is_database_lock, overhearing
from .map_trace import MapTrace
from .readers import Readers
from .source_search import SourceSearch, is_data, paths_in

_PAUSE = 0.02
_MOST_PROBED = 64
#: How many entries are listed in the search for folders: this many, and so many more for each sample.
_FEWEST_ENTRIES, _ENTRIES_EACH = 20_000, 20
#: Libraries ask the kernel small questions, such as how many cores there are.
_FEW_BYTES = 32
#: The read in which maps are traced. The first one imports libraries.
_TRACED_READ = 2


class SourceWatch(FileTracker):
    """The tracker of the process that drives a build. It hears from the system what any process reads.

    The system reports on the folders that the dataset's strings lead to, and on the files that are open.
    It does not say who the reader is, so a file counts unless the dataset's code cannot have read it.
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
        self._lock, self._done = threading.Lock(), threading.Event()
        #: Only its id. The proxies lead here, and a `Thread` has state in common with every other one.
        self._thread: int | None = None
        #: The files that were mapped when the watch began.
        self._maps: set[str] = set()
        self._folders: list[str] = []
        self._suffixes: tuple[str, ...] = ()
        #: The folders whose events may be missing.
        self._unwatched: list[str] = []
        #: What workers have told of since the last `take`, while there are such folders.
        self._told: set[str] = set()
        self._heard: dict[str, Stamp] = {}
        #: The files that were written before they were read, and those that were written after that too.
        self._fresh: set[str] = set()
        self._logs: set[str] = set()
        #: The files that were open when the watch began.
        self._open: set[str] = set()
        #: The files that the probes' files name.
        self._indexed: list[str] = []
        #: The files that were heard of during each of the first reads, and since the latest one began.
        self._in_reads: list[set[str]] = []
        self._lately: set[str] | None = None
        #: The files that a read has mapped only for its own length, and how many reads have begun.
        self._briefly_mapped: set[str] = set()
        self._reads = 0
        self._map_trace: MapTrace | None = None
        self._events = self._unexplained = self._explained = 0

    @property
    def is_watching(self) -> bool:
        return bool(self._folders or self.hidden)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self.is_needed:
            yield
            return
        search = SourceSearch([self._sites.dataset, *self._sites.transforms])
        self.named, self._suffixes = search.named(), search.suffixes
        with suppress(OSError):
            self._inotify = file_use.Inotify()
        try:
            self._follow(search)
            if inotify := self._inotify:
                for path in filter(os.path.islink, self.named):
                    inotify.add(path)
                # One without a name is no source, but it accounts for what is read.
                for file in file_use.open_files():
                    if file.readable and (is_data(file.path) or search.has_file_objects):
                        inotify.add(file.path, file.fd)
                        self._open.add(file.path)
            with overhearing(self):
                yield
        finally:
            threads = [thread for thread in threading.enumerate() if thread.ident == self._thread]
            self._done.set()
            with self._lock:
                if self._inotify:
                    self._inotify.close()
                self._inotify = None
            for thread in threads if self._thread else ():
                thread.join()

    def _follow(self, search: SourceSearch) -> None:
        """Watch the folders that `search` has. "" stands for the working one, for its suffixes only."""
        found = self._folders_of(search)
        known = set(self._folders)
        for folder in (
            *(map(os.path.abspath, found) if self._absolute else found),
            *[""] * bool(search.suffixes),
        ):
            if folder not in known:
                self._folders.append(folder)
                if not (self._inotify and self._inotify.add(folder or ".")):
                    self._unwatched.append(folder)
        if self._folders and self._inotify and not self._thread:
            self._maps = {path for _, path in file_use.mapped_files()}
            thread = threading.Thread(target=self._drain_until_done, name="cachedata-sources", daemon=True)
            thread.start()
            self._thread = thread.ident

    def _folders_of(self, search: SourceSearch) -> Iterator[str]:
        return search.folders(_FEWEST_ENTRIES + _ENTRIES_EACH * len(self._sites.dataset))

    def _drain_until_done(self) -> None:
        while not self._done.wait(_PAUSE):
            self._drain()

    def _drain(self) -> None:
        """Empty the system's queue, which is short, and stamp each file as soon as it is heard of."""
        with self._lock:
            for kind, path in self._inotify.events() if self._inotify else ():
                if kind & file_use.LOST:
                    self._unwatched = list(self._folders)
                elif kind & file_use.WRITTEN:
                    if path not in self._heard:
                        self._fresh.add(path)
                    elif path in self._fresh:
                        self._logs.add(path)
                elif kind & file_use.READ:
                    self._events += 1
                    if self._lately is not None:
                        self._lately.add(path)
                    if path not in self._heard:
                        self._heard[path] = stamp_of(path)

    def __enter__(self) -> None:
        self._before, self._reads = None, self._reads + 1
        if self._inotify and self._reads == _TRACED_READ:  # What that reads itself would be counted below.
            self._map_trace = MapTrace(lambda: self.owner is None)
        elif self._inotify:
            self._drain()
            self._lately = set() if len(self._in_reads) < _MOST_PROBED else None
            counts = file_use.size_of_asking(), *file_use.bytes_transferred()
            self._before = self._events + self.opens, *counts
        self._steps_ran = False
        super().__enter__()
        if self._map_trace:
            self._map_trace.start()

    def __exit__(self, *error: object) -> None:
        if self._map_trace:
            self._briefly_mapped, self._map_trace = set(filter(is_data, self._map_trace.stop())), None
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
        if self._lately is not None:
            self._drain()
            with self._lock:
                self._in_reads.append(self._lately)
                self._lately = None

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
        opened, self.mapped = SourceSearch([*sites.holders, sites.dataset, *steps]).held(
            self._folders, islice(self.paths, _MOST_PROBED)
        )
        self.mapped = [path for path in self.mapped if not is_database_lock(path) or path.endswith("-shm")]
        flush(self.mapped)
        if named := paths_in(islice(self.paths, _MOST_PROBED)):
            self._follow(SourceSearch(named))
            self._indexed += named
        known = set(self._stamps)
        held = self._sources({path: self._settled_stamp(path) for path in (*opened, *self.mapped)})
        self.add(held | self.take())
        self.hidden += self._stamps.keys() - known
        is_unexplained = self._unexplained > max(self._explained // 2, 1)
        if (is_unexplained and not self.hidden and not self._unwatched) or self._maps_unknown_files():
            raise Unsplittable(
                "C code reads files for it that cannot be found, so a change to them would go unseen",
                "Keep the path of their folder in an attribute of the dataset.",
            )

    def _maps_unknown_files(self) -> bool:
        if not self._briefly_mapped:
            return False
        known = {os.path.realpath(path) for path in (*self.paths, *self._written, *self.unrelated.copy())}
        return not all(map(is_database_lock, self._briefly_mapped - known))

    def forget(self, paths: Iterable[str]) -> None:
        """Drop the files that a worker has seen for itself."""
        if self.is_watching:
            self._drain()
            for path in paths:
                self._heard.pop(path, None)
                if self._unwatched:
                    self._told.add(os.path.abspath(path))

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
        told, self._told = self._told, set()
        for folder in unwatched:  # Any of its files may have been read.
            with suppress(OSError), os.scandir(folder or ".") as entries:
                untold = (entry.path for entry in entries if os.path.abspath(entry.path) not in told)
                heard = {path: stamp_of(path) for path in untold} | heard
        return self._without_foreign(self._sources(heard))

    def _without_foreign(self, found: dict[str, Stamp]) -> dict[str, Stamp]:
        """Leave out the files that only another program can have read, such as a log that it shows."""
        if not found or self._readers is None:
            return found
        held = self._open | {file.path for file in file_use.open_files() if file.readable}
        known = set(map(os.path.abspath, self.paths)) - set(map(os.path.abspath, self.hidden))
        unseen = [set(map(os.path.abspath, paths)) - known for paths in self._in_reads]
        if self._readers.are_python and not _is_usual(map(bool, unseen)):
            return {path: stamp for path, stamp in found.items() if os.path.realpath(path) in held}
        if not self._in_reads or not (unread := self._unread_folders):
            return found
        return {
            path: stamp
            for path, stamp in found.items()
            if os.path.realpath(os.path.dirname(path)) not in unread or os.path.realpath(path) in held
        }

    @cached_property
    def _readers(self) -> Readers | None:
        with ignoring_errors("finding out what a dataset's code reads"):
            return Readers(self._sites)
        return None

    @cached_property
    def _unread_folders(self) -> set[str]:
        """The folders that only unread settings lead to, and where the probes have found nothing."""
        assert self._readers
        search = self._readers.search()
        read = {
            *self._folders_of(search),
            *self._folders_of(SourceSearch(self._indexed)),
            *["."] * bool(search.suffixes),
        }
        used = set(map(os.path.realpath, (*read - {"."}, *search.named(), *islice(self.paths, _MOST_PROBED))))
        heard = [set(map(os.path.realpath, paths)) for paths in self._in_reads]
        unread: set[str] = set()
        for tree in filter(os.path.isdir, self.named):
            inside = os.path.join(os.path.realpath(tree), "")
            is_used = _has_any(used, inside) or _is_usual(_has_any(paths, inside) for paths in heard)
            (read if is_used else unread).update(self._folders_of(SourceSearch([tree])))
        return set(map(os.path.realpath, unread)) - set(map(os.path.realpath, read))

    def take_last(self) -> dict[str, Stamp]:
        """Like `take`, at the end of a build: a file that is only mapped is heard of when it is closed."""
        if self._thread and (maps := {path for _, path in file_use.mapped_files()} - self._maps):
            near = set(map(os.path.realpath, self._folders))
            with self._lock:
                for path in (path for path in maps if os.path.dirname(path) in near):
                    self._heard.setdefault(path, stamp_of(path))
        return self.take()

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
            elif stamp == ABSENT or stamp[0] == FOLDER or path in self._logs or is_database_lock(path):
                continue
            elif os.path.dirname(path) != "." or "." in self._folders or path.endswith(self._suffixes):
                found[path] = stamp
        # An empty file that is held open is a lock, which other processes open too.
        others.update(path for path in self._open if path in found and not found[path][0])
        return {p: stamp for p, stamp in found.items() if is_data(p) and os.path.abspath(p) not in others}


def _has_any(paths: Iterable[str], folder: str) -> bool:
    return any(os.path.join(path, "").startswith(folder) for path in paths)


def _is_usual(in_each_read: Iterable[bool]) -> bool:
    """Return whether something happened in so many reads that it is no coincidence."""
    happened = list(in_each_read)
    return sum(happened) > max(len(happened) // 3, 1)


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
