"""Concatenations, wrappers, subclasses and folds around a cache, against the bare cache."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import workloads
from figures import spread, table
from torch.utils import data
from torchvision import transforms

import cachedata


class Forwarding(data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


class WithIndex(Forwarding):
    def __getitem__(self, index):
        image, label = self.dataset[index]
        return {"image": image, "label": label % 2, "index": index}


class Backwards(Forwarding):
    def __getitem__(self, index):
        return self.dataset[len(self.dataset) - 1 - index]


class Anywhere(Forwarding):
    """No index can be predicted."""

    def __getitem__(self, index):
        return self.dataset[int(torch.randint(len(self.dataset), ()))]


class Subclass(cachedata.CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def compositions(dataset):
    def cache(*arguments, cls=cachedata.CachedDataset):
        return cls(*arguments, progress=False)

    transform, dataset.transform = dataset.transform, transforms.Compose([])
    count, whole = len(dataset), cache(dataset)
    cached = cache(dataset, transform)
    first, second = (cache(data.Subset(dataset, range(n, count, 2)), transform) for n in range(2))
    return {
        "bare": cached,
        "a + b": first + second,
        "random_split": data.random_split(first + second, [0.9, 0.1])[0],
        "wrapper": Forwarding(cached),
        "wrapper that makes a dict": WithIndex(cached),
        "wrapper that computes the index": Backwards(cached),
        "wrapper that draws the index": Anywhere(cached),
        "subclass": cache(whole, transform, cls=Subclass),
        "Subset of ConcatDataset of wrappers": data.Subset(
            Forwarding(first) + Forwarding(second), range(count)
        ),
        "fold with its own transform": cache(data.Subset(whole, range(count * 4 // 5)), transform),
    }


def seconds_per_sample(loader, least, clock):
    samples, start = 0, clock()
    while clock() - start < least:
        samples += len(loader.dataset)
        for _ in loader:
            pass
    return (clock() - start) / samples


def main():
    parser = workloads.parser(__doc__, ("small", "eval", "train", "heavy"))
    parser.set_defaults(workloads=["small", "train"], images=1000)
    parser.add_argument("--folder", type=Path, help="an image folder to use instead of generated JPEGs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stock", action="store_true", help="use PyTorch's DataLoader")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    make = data.DataLoader if options.stock else partial(cachedata.DataLoader, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        if not options.folder:
            workloads.write_folder(folder, options)
        for name in options.workloads:
            each = compositions(workloads.dataset(name, options.folder or folder))
            loaders = {label: make(one, workloads.BATCH_SIZES[name], True) for label, one in each.items()}
            times = {label: [] for label in loaders}
            for _ in range(options.rounds + 1):  # In turns, so that a busy spell slows all alike.
                for label, loader in loaders.items():
                    times[label].append(seconds_per_sample(loader, 0.2, clock))
            bare = statistics.median(times["bare"][1:])
            rows = [
                (label, spread([1 / t for t in warm]), spread([t / bare for t in warm], ".2f"))
                for label, (_, *warm) in times.items()
            ]
            print(table((name, "Samples a second", "Time against the bare cache"), rows), "\n", flush=True)


if __name__ == "__main__":
    main()
