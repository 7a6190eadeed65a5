"""How much memory or disk a cache may take, where the user has not said."""

import shutil
from pathlib import Path

from ..errors import CacheError
from ..runtime import machine
from ..runtime.platform import limits
from ..runtime.sizes import format_bytes
from ..storage import keyed, memory

#: Training keeps this many bytes for each rank, within these shares of the memory that caches could take.
_RANK_BYTES, _MARGIN = 2 << 30, (0.25, 0.5)
#: Of the free memory: what a cache gets at the least, and the most that `max_bytes` can ask for.
_LEAST, _MOST = 0.1, 0.9
#: Of the free disk space: what a cache takes if it cannot have all that it needs.
_DISK_FALLBACK = 0.8


def held_bytes() -> int:
    return memory.held_bytes() + keyed.held_bytes()


class DoesNotFit(Exception):
    """The build has to start over, with a budget of `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


class Budget:
    """Room that a cache needs in full. It is refused otherwise."""

    def __init__(self, limit: float, free: str, *options: str) -> None:
        self.limit = int(limit)
        self._free, self._options = free, options

    def require(self, nbytes: float, count: int, max_bytes: int | None = None) -> None:
        """Raise unless `count` samples fit, which are expected to take `nbytes` in all."""
        if nbytes > self.limit and (max_bytes is None or max_bytes > self.limit):
            raise self._refusal(nbytes, count)

    def _refusal(self, nbytes: float, count: int) -> Exception:
        return CacheError(
            f"The cache would take about {format_bytes(nbytes)} ({count:,} samples of "
            f"{format_bytes(nbytes / count)}), and only {self._free}. You can:",
            *(f"  - {option};" for option in self._options),
            f'  - or pass max_bytes="{format_bytes(0.9 * self.limit)}", which caches what fits and computes '
            "the rest in each epoch, with the same results.",
        )


class DiskBudget(Budget):
    def __init__(self, root: Path, is_begun: bool) -> None:
        """A build that `is_begun` is refused, since starting over would lose its finished shards."""
        free = shutil.disk_usage(root).free
        self._fallback = None if is_begun else int(_DISK_FALLBACK * free)
        super().__init__(
            machine.DISK_SHARE * free,
            f"{format_bytes(free)} of disk space is free in {root}",
            "choose a path on a larger disk",
            f"make room: `cachedata ls {root}` shows the caches there, and `cachedata prune` removes them",
        )

    def _refusal(self, nbytes: float, count: int) -> Exception:
        return super()._refusal(nbytes, count) if self._fallback is None else DoesNotFit(self._fallback)


class MemoryBudget:
    """The memory for one more cache. It leaves a margin for the model, the workers and the batches."""

    def __init__(self, shared_by_ranks: bool) -> None:
        free, ranks = limits.free_memory(), machine.local_ranks()
        # The margin does not shrink as this process makes caches.
        least, most = (share * (free + held_bytes()) for share in _MARGIN)
        room = max(free - min(max(ranks * _RANK_BYTES, least), most), _LEAST * free)
        self.limit = int(room if shared_by_ranks else room / ranks)
        self.most = int(_MOST * free)
        # The build's own workers need some of the margin.
        self.floor = int(0.75 * (free - room))

    def room_now(self) -> int:
        """Return what can still be taken. Other ranks may be building caches of their own meanwhile."""
        return limits.free_memory() - self.floor
