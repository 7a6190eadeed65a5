"""Wrappers as users write them."""

import copy

import torch
from torch.utils import data


class Forwarding(data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


class Delegating(Forwarding):
    def __getattr__(self, name):
        if name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class WithIndex(Forwarding):
    def __getitem__(self, index):
        image, label = self.dataset[index]
        return image, label, index


class AsDict(Forwarding):
    def __getitem__(self, index):
        image, label = self.dataset[index]
        return {"image": image, "label": label + 100, "name": f"sample {index}"}


class Picked(Forwarding):
    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.dataset[self.indices[index]]


class Backwards(Forwarding):
    def __getitem__(self, index):
        return self.dataset[len(self.dataset) - 1 - index]


class Twice(Forwarding):
    def __getitem__(self, index):
        return self.dataset[index][0], self.dataset[index][0]


class Copying(Forwarding):
    def __getitem__(self, index):
        return copy.deepcopy(self.dataset[index])


class OwnSubset(data.Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Paired(Forwarding):
    """It seeds, to give two reads the same draws."""

    def __getitem__(self, index):
        state = torch.get_rng_state()
        first = self.dataset[index][0]
        torch.set_rng_state(state)
        return first, self.dataset[index][0]


class Calling(Forwarding):
    """Its `__getitem__` is the function given."""

    def __init__(self, dataset, getitem):
        self.dataset, self.getitem = dataset, getitem

    def __getitem__(self, index):
        return self.getitem(self, index)
