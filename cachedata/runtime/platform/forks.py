"""Forking, and what a forked child has to put right."""

import ctypes
import fcntl
import gc
import os
import signal
import stat
import sys
from contextlib import suppress

from ..log import log_ignored
from .files import reopen

#: macOS can fork too, but its system libraries then crash.
IS_SAFE = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1

register_at_fork = os.register_at_fork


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
    if sys.platform != "linux":
        return
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(fd).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                with reopen(fd) as own:
                    os.lseek(own.fileno(), os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(own.fileno(), fd, inheritable=os.get_inheritable(fd))
