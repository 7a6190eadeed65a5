"""cachedata with its defaults. Unlike the others it runs real epochs, and so pays for each one's start."""

import random

from cachedata import CachedDataset, DataLoader

from .common import Setting

DIFFERS = {}


class Drawing:
    """It draws for itself, and so takes the recorded route."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        random.random()
        return self.dataset[index]


def settings(data, backend, options=None, route="split"):
    dataset = Drawing(data.dataset) if route == "recorded" else data.dataset
    path = None if backend == "memory" else data.folder / backend
    cached = CachedDataset(dataset, backend=backend, path=path, progress=False, **options or {})
    loader = DataLoader(cached, data.batch_size, shuffle=True, device="cpu")

    def epochs(batches):
        for _ in range(-(-batches // len(loader))):
            yield from loader

    yield Setting("defaults", epochs)
