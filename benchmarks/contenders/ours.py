"""cachedata with its defaults. Unlike the others it runs real epochs, and so pays for each one's start."""

from cachedata import CachedDataset, DataLoader

from .common import Setting

DIFFERS = {}


def settings(data, backend, options=None):
    path = None if backend == "memory" else data.folder / backend
    cached = CachedDataset(data.dataset, backend=backend, path=path, progress=False, **options or {})
    loader = DataLoader(cached, data.batch_size, shuffle=True, device="cpu")

    def epochs(batches):
        for _ in range(-(-batches // len(loader))):
            yield from loader

    yield Setting("defaults", epochs)
