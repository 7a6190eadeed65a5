"""A batch of a zstd cache, which the kernel threads decompress."""

import numpy as np

from ..kernels.runner import Runner
from ..records.layout import RecordBatch, Store
from ..storage.disk import DiskStore

#: The bytes below which one more thread costs more than it saves. Small pieces mostly hold the GIL.
_SMALLEST_PART = 1 << 20


def is_packed(store: Store | None) -> bool:
    return isinstance(store, DiskStore) and store.buffer is None


class UnpackingStore:
    """The store of one batch. The work starts at once, and `rows` waits for it."""

    buffer = None

    def __init__(self, store: Store, indices: np.ndarray, runner: Runner) -> None:
        assert isinstance(store, DiskStore)
        self.schemas, self.nbytes = store.schemas, store.nbytes
        self._store, self._indices = store, np.unique(indices)
        self._fetched = fetched = store.fetch(self._indices)
        assert fetched.fill is not None
        self._jobs = runner.share(fetched.fill, len(self._indices), fetched.data.nbytes // _SMALLEST_PART)

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._store.schema_ids(indices)

    def rows(self, indices: np.ndarray) -> RecordBatch:
        for job in self._jobs:
            job.wait()
        return self._store.checked(indices, self._fetched.part(self._indices.searchsorted(indices)))
