"""The cores and the memory that affinity and cgroups leave to this process."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from . import IS_LINUX

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_LIST = Path("/proc/self/cgroup")
#: Windows counts a thread's own time in steps of 16 ms.
thread_time = time.perf_counter if os.name == "nt" else time.thread_time


def all_cores(pid: int = 0) -> int:
    """Return the number of cores that cgroup quotas and the affinity of `pid`, or of this process, allow."""
    count = len(os.sched_getaffinity(pid)) if IS_LINUX else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def free_memory() -> int:
    """Return the bytes that can still be taken without swapping or reaching a cgroup limit."""
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        # Beyond memory.high nothing is killed, but the kernel slows the group to a crawl.
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        if limits := [limit for name in names for limit in _numbers(group / name)]:
            used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes") or [0]
            free = min(free, min(limits) - max(0, used[0] - _page_cache(group)))
    return max(0, free)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders (v1 and v2) and their parents, whose limits bind it too."""
    for line in _text(CGROUP_LIST).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _page_cache(group: Path) -> int:
    """Return the bytes of file pages, which count as used although the kernel gives them up on demand."""
    words = _text(group / "memory.stat").split()
    stat = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _numbers(file: Path) -> list[int]:
    """Return the numbers in a cgroup file; none if it is absent or says "no limit" (max, or -1)."""
    words = _text(file).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
