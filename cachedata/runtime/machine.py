"""This process's rank, and its share of the machine."""

import os
import sys
from typing import Any

from .platform import limits

#: How much of a disk's free space a cache may take.
DISK_SHARE = 0.97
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
    return max(1, limits.all_cores() // local_ranks())


def local_ranks() -> int:
    """The number of training processes on this machine, as torchrun announces it."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdigit() else 1


def rank() -> int:
    """This process's place among all the ranks of a run."""
    return _of_group("get_rank", "RANK") or 0


def local_rank(spawned: bool) -> int | None:
    """This process's place among the ranks on this machine, if its launcher says."""
    # The children of `mp.spawn` inherit what MPI or SLURM told their parent.
    texts = (os.environ.get(variable, "") for variable in (_LOCAL_RANKS[:1] if spawned else _LOCAL_RANKS))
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
