"""The build's progress bar."""

import sys
import threading

from tqdm import tqdm


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread never ends.


# Its default lock comes from multiprocessing, and making one fixes the program's start method.
_Bar.set_lock(threading.RLock())


def progress_bar(total: int, shown: bool) -> _Bar:
    live = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return _Bar(
        total=total, desc="caching", unit=" samples", disable=not shown, mininterval=0.1 if live else 2
    )
