"""The build's progress bar and messages."""

import sys
import threading

from tqdm import tqdm

from ..errors import printable


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread never ends.


# Its default lock comes from multiprocessing, and making one fixes the program's start method.
_Bar.set_lock(threading.RLock())


def say(*lines: str) -> None:
    """Print a message on stderr, such as the reason for a wait. It is shown even without the bar."""
    print(f"cachedata: {printable(*lines)}", file=sys.stderr, flush=True)


def progress_bar(
    total: int, shown: bool, done: int = 0, verb: str = "caching", in_bytes: bool = False
) -> _Bar:
    interactive = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return _Bar(
        total=total,
        initial=done,
        desc=verb,
        unit="B" if in_bytes else " samples",
        unit_scale=in_bytes,
        disable=not shown,
        mininterval=0.1 if interactive else 2,
    )
