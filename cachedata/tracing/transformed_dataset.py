"""CachedDataset's `transform=`, as a dataset that can be split like any other."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Dataset

from ..errors import CacheError
from .batches import reads_batches


class TransformedDataset(Dataset[Any]):
    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.transform = transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._transformed(self.dataset[index])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not reads_batches(self.dataset):
            return [self[index] for index in indices]
        samples = self.dataset.__getitems__(indices)
        if type(samples) is not list or len(samples) != len(indices):
            raise CacheError(
                "transform= takes one sample at a time, and the dataset's __getitems__ does not return a "
                "list of samples. Make it return one, or call the transform in it."
            )
        return list(map(self._transformed, samples))

    def _transformed(self, sample: Any) -> Any:
        return on_first_element(self.transform, sample)


def on_first_element(transform: Callable[[Any], Any], sample: Any) -> Any:
    """Transform the first element of a tuple or list, and any other sample whole."""
    # Not isinstance, which a placeholder would take for a use.
    if not issubclass(type(sample), tuple | list):
        return transform(sample)
    return getattr(sample, "_make", type(sample))([transform(sample[0]), *sample[1:]])


def without_added_transform(dataset: Any) -> Any:
    return dataset.dataset if type(dataset) is TransformedDataset else dataset
