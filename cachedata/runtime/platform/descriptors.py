"""How many descriptors a process may hold, and pass on."""

from typing import Any

from . import system

#: A fork server refuses to start a process with over 256 descriptors. The rest are left to others.
_MOST_FOR_FORK_SERVER = 128

most_open, sendable = system.most_open, system.sendable


def can_pass_another(popen: Any) -> bool:
    """Return whether a process that `multiprocessing` is starting can be given one more descriptor."""
    is_served = getattr(popen, "method", None) == "forkserver"
    return not is_served or len(getattr(popen, "_fds", ())) < _MOST_FOR_FORK_SERVER
