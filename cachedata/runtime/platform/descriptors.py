"""How many descriptors a process may hold, and pass on."""

import resource
import sys
from typing import Any

#: A fork server refuses to start a process with over 256 descriptors. The rest are left to others.
_MOST_FOR_FORK_SERVER = 128


def most_open() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def can_pass_another(popen: Any) -> bool:
    """Return whether a process that `multiprocessing` is starting can be given one more descriptor."""
    is_served = getattr(popen, "method", None) == "forkserver"
    return not is_served or len(getattr(popen, "_fds", ())) < _MOST_FOR_FORK_SERVER
