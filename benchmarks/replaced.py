"""A cache under PyTorch's DataLoader, as accelerate and Hugging Face's Trainer run it, against none."""

import statistics
import tempfile

import torch
import workloads
from figures import spread
from torch.utils import data

import cachedata
from cachedata.cli.bench.measure import samples_per_second
from cachedata.runtime import machine


class AsDicts(data.Dataset):
    """The samples that the Hugging Face Trainer takes."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return dict(zip(("pixel_values", "labels"), self.dataset[index], strict=True))


def loaders(dataset, size):
    workers = {"num_workers": machine.cores(), "persistent_workers": True}
    cached, dicts = (cachedata.CachedDataset(each, progress=False) for each in (dataset, AsDicts(dataset)))
    return {
        "no cache": data.DataLoader(dataset, size, True),
        "no cache, workers": data.DataLoader(dataset, size, True, **workers),
        "cache": data.DataLoader(cached, size, True),
        "cache, dicts": data.DataLoader(dicts, size, True),
        "cache, workers": data.DataLoader(cached, size, True, **workers),
        "our loader": cachedata.DataLoader(cached, size, True, device="cpu"),
    }


def main():
    parser = workloads.parser(__doc__)
    parser.set_defaults(workloads=["small", "train"], images=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        for name in options.workloads:
            each = loaders(workloads.dataset(name, folder), workloads.BATCH_SIZES[name])
            rates = {label: [] for label in each}
            for _ in range(options.rounds + 1):  # In turns, so that a busy spell slows all alike.
                for label, loader in each.items():
                    rates[label].append(samples_per_second(loader, torch.device("cpu"), 0.5, 1.5))
            best = max(statistics.median(rates[label][1:]) for label in each if label.startswith("no cache"))
            print(f"{name}: samples a second, and times the best without a cache")
            for label, (_, *warm) in rates.items():
                print(f"  {label:18} {spread(warm):32} {spread([rate / best for rate in warm], '.1f')}")


if __name__ == "__main__":
    main()
