"""This process's rank, and its share of the machine."""

import os
import sys
from contextlib import suppress

from .platform import limits

#: How much of a disk's free space a cache may take.
DISK_SHARE = 0.97
#: Set by torchrun, Open MPI, MVAPICH, MPICH or Intel MPI, and SLURM. Each may be started by those after it.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def cores() -> int:
    """Return this rank's share of the cores."""
    own = shared = limits.all_cores()
    if (ranks := local_ranks()) > 1:
        # A launcher that binds each rank to some of its cores has done the dividing.
        with suppress(OSError):
            shared = max(own, limits.all_cores(os.getppid()))
    return max(1, min(own, shared // ranks))


def local_ranks() -> int:
    """Return the number of training processes on this machine, as torchrun announces it."""
    return _from_environment("LOCAL_WORLD_SIZE") or 1


def rank() -> int:
    """Return this process's global rank."""
    return _from_group("get_rank", "RANK") or 0


def local_rank(spawned: bool) -> int | None:
    """Return this process's rank on this machine, if its launcher says."""
    # The children of `mp.spawn` inherit what MPI or SLURM told their parent.
    return _from_environment("LOCAL_RANK") if spawned else _from_environment(*_LOCAL_RANKS)


def may_have_neighbours() -> bool:
    """Return whether other ranks of this run may be on this machine."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return local_ranks() > 1
    variables = "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_LOCAL_SIZE"
    return any((_from_group("get_world_size", variable) or 1) > 1 for variable in variables)


def _from_group(function: str, variable: str) -> int | None:
    """Ask the process group for a number or, before there is a group, read the launcher's variable."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return getattr(distributed, function)()
    return _from_environment(variable)


def _from_environment(*variables: str) -> int | None:
    texts = (os.environ.get(variable, "") for variable in variables)
    return next((int(text) for text in texts if text.isdigit()), None)
