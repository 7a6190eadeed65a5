"""Forking, and what a forked child has to put right."""

import ctypes
import gc
import os
import signal
import socket
import stat
from contextlib import suppress

from ..log import log_ignored
from . import IS_LINUX, system

#: macOS can fork too, but its system libraries then crash.
IS_SAFE = IS_LINUX
_PR_SET_PDEATHSIG = 1

register_at_fork = system.register_at_fork


def fork() -> int:
    """Fork a child that leaves signals to its parent and ends with it. Return what `os.fork` does."""
    parent, child = os.getpid(), os.fork()
    if not child:
        try:
            end_with_parent(parent, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            start_worker()
            _own_positions(os.O_RDWR)
        except BaseException:
            try:
                log_ignored("setting up a forked child")
            finally:  # The child must never return into its parent's code.
                os._exit(1)
    return child


def kill(child: int, wait: bool) -> None:
    os.kill(child, signal.SIGKILL)
    if wait:
        os.waitpid(child, 0)


def end_with_parent(parent: int, worker: int) -> None:
    """Make the kernel kill this process when the thread that started it ends, even by `kill -9`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def start_worker() -> None:
    """Keep sharing the parent's memory, and stop sharing the positions of its files."""
    # Frozen objects are never visited by the collector, so their pages stay shared with the parent.
    gc.freeze()
    if IS_SAFE:
        _own_positions(os.O_RDONLY)


def stop_sharing() -> None:
    """Stop sharing the positions of writable files too, and cut this process off the parent's connections.

    To use one then fails at once, where it would have taken an answer that was meant for another process.
    """
    _own_positions(os.O_RDWR)
    connections = []
    for fd in _descriptors(stat.S_IFSOCK):
        # A socket object could change the blocking mode, which the parent shares.
        kind, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
        ctypes.CDLL(None).getsockopt(fd, socket.SOL_SOCKET, socket.SO_TYPE, *map(ctypes.byref, (kind, size)))
        if kind.value == socket.SOCK_STREAM:
            connections.append(fd)
    dead, peer = socket.socketpair()
    peer.close()
    with dead:
        for fd in connections:
            os.dup2(dead.fileno(), fd, inheritable=False)


def _own_positions(access: int) -> None:
    import fcntl

    for fd in _descriptors(stat.S_IFREG):
        with suppress(OSError):
            path, flags = f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == access and not os.readlink(path).startswith("/memfd:cachedata"):
                own = os.open(path, flags & (os.O_ACCMODE | os.O_APPEND))
                try:
                    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(own, fd, inheritable=os.get_inheritable(fd))
                finally:
                    os.close(own)


def _descriptors(kind: int) -> list[int]:
    """Return the open descriptors of one type, but for those through which the standard outputs go."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_IFMT((status := os.fstat(fd)).st_mode) == kind:
                found[fd] = status.st_dev, status.st_ino
    return [fd for fd, file in found.items() if file not in (found.get(1), found.get(2))]
