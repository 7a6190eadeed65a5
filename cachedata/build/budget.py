"""Refuses a cache that will not fit, before it is built."""

from .. import machine
from ..errors import CacheError
from ..machine import format_bytes

#: The rest is left for the model, the workers and the batches in flight.
_SHARE = 0.9


class Budget:
    def __init__(self) -> None:
        self._free = machine.free_memory()
        self.limit = int(_SHARE * self._free)

    def require(self, nbytes: float, count: int) -> None:
        """`nbytes` is the expected size of all `count` samples."""
        if nbytes > self.limit:
            raise CacheError(
                f"The cache would take about {format_bytes(nbytes)} ({count:,} samples of "
                f"{format_bytes(nbytes / count)}), and only {format_bytes(self._free)} of memory is free, "
                "cgroup limits included. You can:\n"
                "  - put a Resize before the first random step, so that smaller images are stored;\n"
                f"  - cache a Subset of up to about {int(count * self.limit / nbytes):,} samples;\n"
                "  - give this process more memory;\n"
                "  - or pass the dataset to the loader without CachedDataset."
            )
