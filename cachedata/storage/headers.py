"""Keeps the headers that have been looked up side by side.

In the store each lies on a page of its own, which makes the look-up a third of the Python time of a batch of
small images.
"""

import math
from collections.abc import Callable

import numpy as np

from ..records.layout import ALIGN, RecordBatch, Schema

_MOST_BYTES = 32 << 20


class Headers:
    """A table of headers, kept only if `alike`: all `count` records have one schema and one buffer."""

    def __init__(self, count: int, alike: bool) -> None:
        self._count, self._wanted = count, alike
        #: The schema and the buffer; for each sample its start and its words; and whether those are known.
        self._kept: tuple[Schema, np.ndarray, np.ndarray, np.ndarray] | None = None

    def rows(self, indices: np.ndarray, look_up: Callable[[np.ndarray], RecordBatch]) -> RecordBatch:
        if self._kept is None:
            rows = look_up(indices)
            shape = self._count, 1 + len(rows.words)
            if self._wanted and len(indices) > 1 and math.prod(shape) * ALIGN <= _MOST_BYTES:
                self._kept = rows.schema, rows.data, np.empty(shape, np.int64), np.zeros(self._count, bool)
            return rows
        schema, data, table, known = self._kept
        if not known.take(indices).all():
            rows = look_up(indices)
            table[indices] = np.vstack((rows.starts, rows.words)).T
            known[indices] = True
        columns = table.take(indices, axis=0).T.copy()
        return RecordBatch(schema, data, columns[0], columns[1:])
