"""CachedDataset's `transform=`, as a dataset that can be split like any other."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset


class Extended(Dataset[Any]):
    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.transform = transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        sample = self.dataset[index]
        # Not isinstance, which a placeholder would take for a use.
        if not issubclass(type(sample), tuple | list):
            return self.transform(sample)
        return getattr(sample, "_make", type(sample))([self.transform(sample[0]), *sample[1:]])


def unextended(dataset: Any) -> Any:
    return dataset.dataset if type(dataset) is Extended else dataset
