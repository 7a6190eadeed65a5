"""Has the system read records before they are needed, for as long as they turn out not to be in memory.

Left to page faults, a shuffled epoch waits for one read at a time, and each brings a few hundred kilobytes of
neighbours that are gone again before their turn.
"""

from collections.abc import Callable

import numpy as np

from ..runtime.platform.memory import blocks_read, major_faults

#: Starts to read some samples, and does not wait.
Request = Callable[[np.ndarray], None]

#: After so many samples in a row that were in memory, the rest are taken to be there too.
_PATIENCE = 1024
#: The samples that are asked for at first, to see whether that starts any reading.
_FIRST_REQUEST = 16


class ReadAhead:
    """The policy for reading ahead. While samples are in memory, it costs one system call a batch.

    It goes by the process's counts of faults and reads. `mincore` would say that all of a file is in memory
    to a user who may not write to it, as with a cache that a group shares.
    """

    def __init__(self) -> None:
        self._faults: int | None = None
        self._patience = 0

    @property
    def streaming(self) -> bool:
        """Whether samples have lately come from the disk."""
        return self._patience > 0

    def is_wanted(self) -> bool:
        """Return whether to call `expect` for the samples that come next."""
        before, self._faults = self._faults, major_faults()
        if before not in (None, self._faults):
            self._patience = _PATIENCE
        return before is None or self.streaming

    def expect(self, indices: np.ndarray, request: Request) -> None:
        if not self.streaming:
            self._ask(indices[:_FIRST_REQUEST], request)
            indices = indices[_FIRST_REQUEST:]
        if self.streaming and len(indices):
            self._ask(indices, request)

    def _ask(self, indices: np.ndarray, request: Request) -> None:
        before = blocks_read()
        request(indices)
        self._patience = _PATIENCE if blocks_read() != before else self._patience - len(indices)
