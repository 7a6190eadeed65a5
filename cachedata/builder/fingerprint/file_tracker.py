"""Learns a dataset's files while it is read: from Python's audit events, and a few calls that raise none."""

import os
import stat
import sys
import threading
from collections.abc import Collection
from functools import cache, partial
from typing import Any

import torch

from ...introspect.callers import CallFilter
from ...introspect.libraries import is_installed
from ...runtime.log import log_ignored
from ...runtime.platform.files import KERNEL_FOLDERS
from ...storage.sources import ABSENT, FOLDER, Entry, Stamp, content_hash, stamp_of

_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_listeners: list["FileTracker"] = []
#: The functions that `_patch` has replaced, and where.
_patched: list[tuple[Any, str, Any]] = []


class FileTracker:
    """The files that are read inside `with`. One that the dataset writes is its log or scratch space."""

    def __init__(self, absolute: bool) -> None:
        """Without `absolute`, a relative path stays so, and is checked from where the dataset runs then."""
        #: Who is opening files now: None for the dataset, or else a step.
        self.owner: Any = None
        self._absolute = absolute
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
        _hook().__setstate__((_on_audit_event, (), None, None))

    def __exit__(self, *_: object) -> None:
        _listeners.remove(self)
        if not _listeners:
            _hook().__setstate__((_IDLE, (), None, None))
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
            self._stamps[path] = stamp_of(path)  # Before the read, so that any later change shows.
            if self.owner is not None:
                self._owners[path] = {self.owner}
        elif path in self._owners:
            self._owners[path].add(self.owner)

    @property
    def paths(self) -> Collection[str]:
        return self._stamps.keys()

    def entries(self, ignoring: Collection[Any] = ()) -> list[Entry]:
        """Return the source files, without those that only the owners in `ignoring` have opened."""
        entries = []
        for path, stamp in self._stamps.items():
            if path in self._written or all(owner in ignoring for owner in self._owners.get(path, [None])):
                continue
            if stamp != ABSENT and not _is_data(path):
                continue
            content = content_hash(path, stamp)
            if stamp_of(path) == stamp:
                entries.append((path, *stamp, content))
            elif path not in self._writable:  # It changed under the build, so the cache starts out stale.
                entries.append((path, *stamp, None))
        return entries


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
        if not sys._getframe(1).f_code.co_filename.startswith(("<frozen importlib", "<frozen zipimport")):
            _report(os.fsdecode(arguments[0] or "."), arguments[2] if event == "open" else 0)
    except Exception:  # An error here would be raised from the dataset's own call.
        log_ignored("noting a source file")


def _report(path: str, flags: int = 0) -> None:
    if not (path.endswith(".py") or path.startswith(KERNEL_FOLDERS) or is_installed(path)):
        for listener in _listeners:
            if listener._calls.counts():
                listener.note(path, flags)


def _patch() -> None:
    """Wrap `os.stat`, which is behind every "if this file exists", and two C readers of images."""
    for holder, name in ((os, "stat"), (torch.ops.image, "read_file"), (sys.modules.get("cv2"), "imread")):
        if (function := getattr(holder, name, None)) is not None:
            _patched.append((holder, name, function))
            setattr(holder, name, _Reporting(function))


class _Reporting:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # That a folder exists says nothing of what is in it.
            if "dir_fd" not in kwargs and stamp_of(path := os.fsdecode(args[0]))[0] != FOLDER:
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
