"""Learns a dataset's files while it is read: from Python's audit events, and a few calls that raise none."""

import os
import re
import stat
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from inspect import isbuiltin
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

import torch

from ...introspect.callers import CallFilter
from ...introspect.libraries import is_installed
from ...runtime.log import log_ignored
from ...runtime.platform.file_use import locked_inodes
from ...runtime.platform.files import KERNEL_FOLDERS
from ...storage.files import UNFINISHED
from ...storage.sources import FOLDER, Entry, Stamp, content_hash, stamp_of
from ...tracing.plan import Plan

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
#: The steps of a file system's clock in nanoseconds, if it has fractions of a second and if it has not.
_TICK, _COARSE_TICK = 10**7, 2 * 10**9
#: On Windows, from Python 3.12, these look for a file without calling `os.stat`.
_PAST_STAT = [(os.path, name) for name in ("exists", "isfile") if isbuiltin(getattr(os.path, name))]
#: A cache that is being built. The thread that gathers its shards looks at it while others read samples.
_BEING_BUILT = re.compile(rf"[0-9a-f]{{16}}{re.escape(UNFINISHED)}(?![^/\\])")
_listeners: list["FileTracker"] = []
#: Those that note what other threads open between the reads.
_overhearing: list["FileTracker"] = []
#: The functions that `_patch` has replaced, and where.
_patched: list[tuple[Any, str, Any]] = []


class FileTracker:
    """The files that are read inside `with`. One that the dataset writes is its log or scratch space."""

    def __init__(self, absolute: bool) -> None:
        """Without `absolute`, a relative path stays so, and is checked from where the dataset runs then."""
        #: Who is opening files now: None for the dataset, or else a step.
        self.owner: Any = None
        #: How often any file was opened for reading, and the files that others than the dataset have opened.
        self.opens = 0
        self.unrelated: set[str] = set()
        self._absolute, self._created = absolute, time.time_ns()
        self._stamps: dict[str, Stamp] = {}
        #: The files that only steps have opened, and which steps.
        self._owners: dict[str, set[Any]] = {}
        self._written: set[str] = set()
        self._writable: set[str] = set()
        self._calls = CallFilter()

    def __enter__(self) -> None:
        self._calls.reader = threading.get_ident()
        if not _listeners:
            _patch()
        _listeners.append(self)
        _switch_hook()

    def __exit__(self, *_: object) -> None:
        _listeners.remove(self)
        if not _listeners:
            _switch_hook()
            while _patched:
                setattr(*_patched.pop())

    def note(self, file: Any, flags: int = 0) -> None:
        path = os.path.abspath(os.fsdecode(file)) if self._absolute else os.fsdecode(file)
        if flags & _WRITING:
            self._written.add(path)
            return
        if flags & os.O_RDWR:
            self._writable.add(path)
        if path not in self._stamps:
            self._stamps[path] = self._settled_stamp(path)  # Before the read, so that any later change shows.
            if self.owner is not None:
                self._owners[path] = {self.owner}
        elif path in self._owners:
            self._owners[path].add(self.owner)

    def _settled_stamp(self, path: str) -> Stamp:
        """Stamp a file. If it is so new that another write could get the same time, wait until none can."""
        stamp = stamp_of(path)
        tick = _TICK if stamp[2] % 10**9 else _COARSE_TICK
        if self._created - tick < stamp[2] <= self._created:
            time.sleep(max(stamp[2] + tick - time.time_ns(), 0) / 1e9)
            return stamp_of(path)
        return stamp

    def add(self, stamps: dict[str, Stamp]) -> None:
        self._stamps = stamps | self._stamps

    def merge(self, stamps: dict[str, Stamp], written: set[str]) -> None:
        """Take over what a tracker in another process has noted, with its paths as they were given."""
        name: Any = os.path.abspath if self._absolute else str
        self._written.update(map(name, written))
        for path, stamp in stamps.items():
            self._stamps.setdefault(name(path), stamp)

    @property
    def paths(self) -> Collection[str]:
        return self._stamps.keys()

    def latest(self, count: int) -> Iterator[str]:
        return islice(reversed(self._stamps), count)

    @property
    def written(self) -> set[str]:
        return self._written

    def stamps(self, ignoring: Collection[Any] = ()) -> dict[str, Stamp]:
        """Return the source files, without those that only the owners in `ignoring` have opened."""
        unread = {path for path, owners in self._owners.items() if all(each in ignoring for each in owners)}
        changed = {path for path in self._writable if stamp_of(path) != self._stamps[path]}
        others = unread | changed | self._written
        return {
            path: stamp
            for path, stamp in self._stamps.items()
            if path not in others and (stamp[0] or _is_data(path))
        }

    def entries(self, ignoring: Collection[Any] = ()) -> list[Entry]:
        return entries_of(self.stamps(ignoring))


def entries_of(stamps: dict[str, Stamp]) -> list[Entry]:
    """Add each file's hash. One that has changed under the build gets none, so the cache starts out stale."""
    locked = locked_inodes() if stamps else set()
    hashed = ((path, stamp, content_hash(path, stamp, locked)) for path, stamp in stamps.items())
    return [(path, *stamp, content if stamp_of(path) == stamp else None) for path, stamp, content in hashed]


def live_steps(plan: Plan) -> set[tuple[int, int]]:
    """Return the owners whose files are no sources."""
    return {(site, position) for site, cut in plan.items() for position in range(cut.at, len(cut.steps))}


@contextmanager
def overhearing(tracker: FileTracker) -> Iterator[None]:
    """Have the tracker's `unrelated` filled between its reads too."""
    _overhearing.append(tracker)
    _switch_hook()
    try:
        yield
    finally:
        _overhearing.remove(tracker)
        _switch_hook()


def _switch_hook() -> None:
    _hook().__setstate__((_on_audit_event if _listeners or _overhearing else _IDLE, (), None, None))


def _is_data(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return True
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or isinstance(arguments[0], int):
        return
    try:
        path, flags = os.fsdecode(arguments[0] or "."), arguments[2] if event == "open" else 0
        for listener in _listeners:
            listener.opens += not flags & _WRITING
        for tracker in _overhearing:
            if not _listeners and threading.get_ident() != tracker._calls.reader:
                tracker.unrelated.add(path)
        if event == "sqlite3.connect":
            path = unquote(urlsplit(path).path) if path.startswith("file:") else path
            if os.path.isfile(path):
                _report(path)
                _report(f"{path}-wal")
        elif not sys._getframe(1).f_code.co_filename.startswith(("<frozen importlib", "<frozen zipimport")):
            _report(path, flags)
    except Exception:  # An error here would be raised from the dataset's own call.
        log_ignored("noting a source file")


def is_database_lock(path: str) -> bool:
    """Return whether it is a file that a database writes to even when it is only read."""
    if os.path.basename(path) == "lock.mdb":
        return True
    database, _, suffix = path.rpartition("-")
    return suffix in ("lock", "shm", "journal") and stamp_of(database)[0] >= 0


def _report(path: str, flags: int = 0) -> None:
    if is_database_lock(path) or _BEING_BUILT.search(path):
        return
    if not (path.endswith(".py") or path.startswith(KERNEL_FOLDERS) or is_installed(path)):
        for listener in _listeners:
            if listener._calls.counts():
                listener.note(path, flags)
            else:
                listener.unrelated.add(path)


def _patch() -> None:
    """Wrap `os.stat`, which is behind every "if this file exists", and two C readers of images.

    No system tells of a look for a file that is absent, and only Linux of what C code reads.
    """
    readers = (torch.ops.image, "read_file"), (sys.modules.get("cv2"), "imread")
    for holder, name in ((os, "stat"), *_PAST_STAT, *readers):
        if (function := getattr(holder, name, None)) is not None:
            _patched.append((holder, name, function))
            setattr(holder, name, _Reporting(function))


class _Reporting:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # That a folder exists says nothing of what is in it.
            path = os.fsdecode(args[0] if args else kwargs.get("filename") or kwargs["path"])
            if "dir_fd" not in kwargs and stamp_of(path)[0] != FOLDER:
                _report(path)
        except Exception:  # The call itself will say what is wrong with its arguments.
            log_ignored("noting a source file")
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Forward to the function, since torch looks an operator's overloads up by its name."""
        return getattr(self._function, name)


_IDLE = {}.get  # type: ignore[var-annotated]


@cache
def _hook() -> Any:
    """Install the audit hook. It cannot be removed, so it runs no Python code while nobody listens."""
    hook = partial(_IDLE)
    sys.addaudithook(hook)
    return hook
