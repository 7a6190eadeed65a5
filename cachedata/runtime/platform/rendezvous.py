"""The rendezvous at which the ranks of one run on one machine pass each other open files.

It is a socket in Linux's abstract namespace. It has no file, only one process can hold its name, and
the kernel frees the name when that process ends, however that happens. No collective is involved.
"""

import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from . import IS_LINUX, system
from .descriptors import most_open

#: What launchers give to all ranks of a run, and to no other run at the same time.
_RUN_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
IS_AVAILABLE = IS_LINUX
_MOST_FILES = 2
_ATTEMPTS = 100
_QUIET_SECONDS = 1.0
#: A host holds three descriptors. For every so many that a process may have open, one serves at a time.
_DESCRIPTORS_FOR_A_HOST = 12
_hosts: "weakref.WeakSet[Host]" = weakref.WeakSet()


def run_id() -> list[object]:
    """Return what identifies this run. Without a launcher, its ranks are the children of one process."""
    names = [os.environ.get(name) for name in _RUN_VARIABLES]
    return [os.getuid(), names if any(names[1:]) else os.getppid()]


class Host:
    """The process that holds a name. Clients wait until it has served or refused them, or is gone."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._pid = listener, os.getpid()
        self._files: list[int] = []
        self._thread: threading.Thread | None = None
        self._since = time.monotonic()
        _hosts.add(self)

    def serve(self, files: list[int]) -> None:
        """Take over the descriptors, and give them to every client until `close`.

        Where descriptors are few, the oldest host is closed. A rank that is so far behind builds for itself.
        """
        serving = [host for host in _hosts if host._files]
        if serving and len(serving) >= most_open() // _DESCRIPTORS_FOR_A_HOST:
            min(serving, key=lambda host: host._since).close()
        self._files = files
        # Those who wait already do not depend on this process living any longer.
        self._answer(wait=False)
        # A late client must not need this process's main thread, which may be in a barrier waiting for it.
        self._thread = threading.Thread(target=self._keep_answering, name="cachedata-sharing", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Give up the name. Clients that still wait get no files."""
        if os.getpid() != self._pid:
            return
        if self._thread is None:
            self._answer(wait=False)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
        self._release()

    def _release(self) -> None:
        self._listener.close()
        files, self._files = self._files, []
        for file in files:
            os.close(file)

    def _keep_answering(self) -> None:
        self._answer(wait=True)
        self._listener.close()  # After an error, nobody may be left waiting.

    def _answer(self, wait: bool) -> None:
        with suppress(OSError):
            self._listener.setblocking(wait)
            while True:
                client, _ = self._listener.accept()
                with client, suppress(OSError):
                    if _is_same_user(client):
                        socket.send_fds(client, [b"."], self._files)


def claim(name: str) -> Host | None:
    """Take a name, or return None if another process has it."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address(name))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        return None
    return Host(listener)


def meet(name: str, before_waiting: Callable[[], None]) -> Host | list[int]:
    """Become the host if the name is free. Otherwise return the host's files, or none if it gives none."""
    for _ in range(_ATTEMPTS):
        if host := claim(name):
            return host
        # If the host has died, one of its clients takes over.
        with socket.socket(socket.AF_UNIX) as client, suppress(OSError):
            client.settimeout(_QUIET_SECONDS)
            client.connect(_address(name))
            if not _is_same_user(client):
                break
            try:
                client.recv(1, socket.MSG_PEEK)
            except TimeoutError:
                before_waiting()
            client.settimeout(None)
            answer, files, *_ = socket.recv_fds(client, 1, _MOST_FILES)
            for file in files:
                os.set_inheritable(file, False)
            if answer:
                return files
        time.sleep(0.01)
    return []


def _address(name: str) -> str:
    return f"\0cachedata-{name}"


def _is_same_user(connection: socket.socket) -> bool:
    """Return whether the other side is the same user. An abstract socket has no permissions to ensure it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def _forget_hosts() -> None:
    """Close a forked child's copies of the sockets, which would keep clients waiting if its parent died."""
    for host in list(_hosts):
        host._release()


system.register_at_fork(after_in_child=_forget_hosts)
