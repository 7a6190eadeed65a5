"""How many cores and how much memory this process may really use."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

#: How much of a disk's free space a cache may take.
DISK_SHARE = 0.97
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_LIST = Path("/proc/self/cgroup")
#: Of torchrun, Open MPI, MVAPICH, MPICH and Intel MPI, and SLURM. Each may be started by those after it.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def cores() -> int:
    """This rank's share of the cores."""
    return max(1, all_cores() // local_ranks())


def all_cores() -> int:
    """The cores that affinity and cgroup quotas allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def local_ranks() -> int:
    """The number of training processes on this machine, as torchrun announces it."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdigit() else 1


def rank() -> int:
    """This process's place among all the ranks of a run."""
    return _of_group("get_rank", "RANK") or 0


def local_rank() -> int | None:
    """This process's place among the ranks on this machine, if its launcher says."""
    texts = (os.environ.get(variable, "") for variable in _LOCAL_RANKS)
    return next((int(text) for text in texts if text.isdigit()), None)


def may_have_neighbours() -> bool:
    """Whether other ranks of this run may be on this machine."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return local_ranks() > 1
    variables = "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_LOCAL_SIZE"
    return any((_of_group("get_world_size", variable) or 1) > 1 for variable in variables)


def _of_group(function: str, variable: str) -> int | None:
    """From the process group or, before there is one, from the launcher."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return getattr(distributed, function)()
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else None


def free_memory() -> int:
    """The bytes that can still be taken without swapping or meeting a cgroup limit."""
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        if limit:
            used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes") or [0]
            free = min(free, limit[0] - max(0, used[0] - _page_cache(group)))
    return max(0, free)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders (v1 and v2) and their parents, whose limits bind it too."""
    for line in _text(CGROUP_LIST).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _page_cache(group: Path) -> int:
    """File pages count as used, but the kernel gives them up on demand."""
    words = _text(group / "memory.stat").split()
    stat = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file; none if it is absent or says "no limit" (max, or -1)."""
    words = _text(file).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
