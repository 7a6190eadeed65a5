"""A ConcatDataset that has one dataset several times, which is stored once."""

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from ..records.layout import RecordBatch, Store


class Repeats(NamedTuple):
    #: The parts, once each.
    distinct: Any
    #: For each sample, its index in `distinct`.
    places: np.ndarray


def repeats_in(dataset: Any) -> Repeats | None:
    """Return None unless it is a concatenation with a part that comes again."""
    if type(dataset) is not ConcatDataset or (parts := _parts(dataset)) is None:
        return None
    distinct = list({id(part): part for part in parts}.values())
    if len(distinct) == len(parts):
        return None
    joined: Any = ConcatDataset(distinct)
    ends = dict(zip(map(id, distinct), joined.cumulative_sizes, strict=True))
    places = [np.arange(ends[id(part)] - len(part), ends[id(part)]) for part in parts]
    return Repeats(joined, np.concatenate(places))


def _parts(dataset: Any) -> list[Any] | None:
    """Return the datasets in nested concatenations, or None if one has changed its length since."""
    if type(dataset) is not ConcatDataset:
        return [dataset]
    nested = list(map(_parts, dataset.datasets))
    if None in nested or dataset.cumsum(dataset.datasets) != dataset.cumulative_sizes:
        return None
    return [part for parts in nested for part in parts or ()]


class RepeatingStore:
    """A store in which several samples have one record."""

    def __init__(self, store: Store, places: np.ndarray) -> None:
        self._store, self._places = store, places
        self.schemas, self.nbytes = store.schemas, store.nbytes

    @property
    def buffer(self) -> np.ndarray | None:
        return self._store.buffer

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._store.schema_ids(self._places[indices])

    def rows(self, indices: np.ndarray) -> RecordBatch:
        return self._store.rows(self._places[indices])
