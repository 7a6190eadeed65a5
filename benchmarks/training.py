"""Whole training runs on Fashion-MNIST: time to finish, accuracy, and whether the loader slows the model.

PyTorch's DataLoader gets its best counts of workers and of the model's threads. The time runs from having the
dataset to having the model, with the kernels compiled. It needs Debian's dataset-fashion-mnist.
"""

import argparse
import gzip
import itertools
import random
import statistics
import sys
import time
import warnings
from pathlib import Path

import figures
import numpy as np
import torch
import workloads
from PIL import Image
from torch import nn
from torch.utils import data
from torchvision import transforms

import cachedata
from cachedata.runtime import machine

BATCH_SIZE = 128
TAIL = [transforms.ToTensor(), transforms.Normalize([0.286], [0.353])]
AUGMENT = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip(), *TAIL])


class Fashion(data.Dataset):
    """Fashion-MNIST, held and served as torchvision does it, but read from the gzipped files."""

    def __init__(self, folder, part, count, transform):
        def read(kind, header):
            content = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
            return np.frombuffer(content, np.uint8, offset=header)

        self.data = read("images-idx3", 16).reshape(-1, 28, 28)[:count].copy()
        self.targets = read("labels-idx1", 8)[:count].tolist()
        self.transform = transform

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


class Learner:
    """A CNN with two strided convolutions of `width` and twice that many channels, and its optimizer."""

    def __init__(self, width, steps):
        self.model = nn.Sequential(
            *(nn.Conv2d(1, width, 5, 2, 2), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(2 * width * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, steps)

    def step(self, images, labels):
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(images), labels).backward()
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def accuracy(self, batches):
        correct = [self.model(images).argmax(1) == labels for images, labels in batches]
        return torch.cat(correct).float().mean()


def our_loader(dataset):
    cached = cachedata.CachedDataset(dataset, progress=False)
    return cachedata.DataLoader(cached, BATCH_SIZE, shuffle=True, device="cpu")


def torch_loader(workers):
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    return lambda dataset: data.DataLoader(dataset, BATCH_SIZE, **options)


def train(make_loader, dataset, width, epochs, threads, seed=0):
    """Return the seconds from having the dataset to having the trained model, and that model."""
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    learner = Learner(width, epochs * -(-len(dataset) // BATCH_SIZE))
    start = time.perf_counter()
    loader = make_loader(dataset)
    for _ in range(epochs):
        for batch in loader:
            learner.step(*batch)
    return time.perf_counter() - start, learner


def best_counts(dataset, width, samples):
    """Return the fastest counts of workers and of the model's threads, which compete for the cores."""
    cores, part = machine.cores(), data.Subset(dataset, range(min(samples, len(dataset))))
    fewer = max(1, cores // 2)
    choices = sorted({(0, cores), (fewer, fewer), (fewer, cores), (cores, fewer), (cores, cores)})
    return min(choices, key=lambda choice: train(torch_loader(choice[0]), part, width, 1, choice[1])[0])


def compare(dataset, held_out, width, epochs, seeds, tuning_samples):
    warm_up = data.Subset(dataset, range(2 * BATCH_SIZE))
    train(our_loader, warm_up, width, 1, machine.cores())  # Loads torch's kernels and ours, or compiles them.
    workers, threads = best_counts(dataset, width, tuning_samples)
    sides = {
        f"PyTorch's DataLoader (workers: {workers}, model's threads: {threads})": (
            torch_loader(workers),
            threads,
        ),
        f"cachedata (model's threads: {machine.cores()})": (our_loader, machine.cores()),
    }
    results = {name: {"seconds": [], "accuracy": []} for name in sides}
    for seed, (name, (make_loader, threads)) in itertools.product(range(seeds), sides.items()):
        seconds, learner = train(make_loader, dataset, width, epochs, threads, seed)
        results[name]["seconds"].append(seconds)
        if held_out:
            results[name]["accuracy"].append(100 * float(learner.accuracy(held_out)))
        print(f"{name}, seed {seed}: {seconds:.1f} s", file=sys.stderr)
    return results


def interference(dataset, width, pairs):
    """Time a step in ms, in the model and in all, in epochs that take turns with ones of ready batches."""
    torch.set_num_threads(machine.cores())
    loader = our_loader(dataset)
    sources = {"Ready batches": list(loader), "cachedata": loader}
    learner = Learner(width, 2 * (pairs + 1) * len(loader))
    results = {name: {"model": [], "all": []} for name in sources}
    for turn in range(pairs + 1):
        for name in list(sources)[:: -1 if turn % 2 else 1]:
            start, in_model = time.perf_counter(), 0.0
            for batch in sources[name]:
                before = time.perf_counter()
                learner.step(*batch)
                in_model += time.perf_counter() - before
            if turn:
                results[name]["all"].append(1000 * (time.perf_counter() - start) / len(loader))
                results[name]["model"].append(1000 * in_model / len(loader))
    return results


def runs_table(results):
    baseline = statistics.median(next(iter(results.values()))["seconds"])
    rows = []
    for name, each in results.items():
        ratio = figures.times(baseline / statistics.median(each["seconds"]))
        rows.append([name, figures.spread(each["seconds"], ".1f"), ratio])
        if each["accuracy"]:
            rows[-1].append(figures.spread(each["accuracy"], ".2f", statistics.fmean))
    return figures.table(["Loader", "Seconds", "Ratio", "Accuracy, %"][: len(rows[0])], rows)


def steps_table(results):
    rows = []
    for model, sources in results.items():
        ready, fed = sources.values()
        paired = (np.divide(fed[part], ready[part]).tolist() for part in ("model", "all"))
        ratios = (figures.spread(values, ".2f") for values in paired)
        rows.append([model, figures.spread(ready["model"], ".1f"), *ratios])
    head = "Model", "Step on ready batches, ms", "Under our loader, times that", "With the time in `next()`"
    return figures.table(head, rows)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", default="build/training.json", help="where to save the figures")
    options = parser.parse_args()
    if not (options.folder / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"Fashion-MNIST is not in {options.folder}: apt-get install dataset-fashion-mnist")
    return options


def whole(options):
    dataset = Fashion(options.folder, "train", options.samples, AUGMENT)
    tests = Fashion(options.folder, "t10k", options.samples, transforms.Compose(TAIL))
    results = compare(dataset, list(data.DataLoader(tests, 500)), 16, options.epochs, options.seeds, 4096)
    title = f"{options.epochs} epochs of {len(dataset):,} images with {options.seeds} seeds, build included."
    return results, f"{title}\n\n{runs_table(results)}"


def threads(options):
    results = {
        f"{width} and {2 * width} channels": interference(
            Fashion(options.folder, "train", steps * BATCH_SIZE, AUGMENT), width, 15
        )
        for width, steps in ((16, 40), (64, 12))
    }
    return results, f"The model's step, over 15 pairs of epochs.\n\n{steps_table(results)}"


def no_gain(options):
    """Time one pass, so that nothing is read twice, over samples that need no decoding or augmentation."""
    images = Fashion(options.folder, "train", options.samples // 4, None)
    tensors = data.TensorDataset(torch.from_numpy(images.data)[:, None] / 255, torch.tensor(images.targets))
    results = compare(tensors, None, 16, 1, options.seeds, 4096)
    return results, f"One epoch of {len(tensors):,} ready tensors, build included.\n\n{runs_table(results)}"


def timm_recipe(options):
    """Compare only what is learnt, under timm's crop, flip, RandAugment and erasing."""
    from timm.data import create_transform

    settings = {"interpolation": "bicubic", "re_prob": 0.25, "mean": (0.286,), "std": (0.353,)}
    recipe = create_transform(28, is_training=True, auto_augment=workloads.POLICY, **settings)
    dataset = Fashion(options.folder, "train", options.samples, recipe)
    held_out = list(data.DataLoader(Fashion(options.folder, "t10k", None, transforms.Compose(TAIL)), 500))
    sides = {"PyTorch's DataLoader": torch_loader(0), "cachedata": our_loader}
    results = {name: [] for name in sides}
    for seed, (name, make_loader) in itertools.product(range(options.seeds), sides.items()):
        random.seed(seed)
        np.random.seed(seed)
        _, learner = train(make_loader, dataset, 16, options.epochs, 1, seed)
        results[name].append(100 * float(learner.accuracy(held_out)))
    rows = [[name, figures.spread(each, ".1f", statistics.fmean)] for name, each in results.items()]
    return results, figures.table(["Loader, with timm's recipe", "Accuracy, %"], rows)


PARTS = {"whole": whole, "timm": timm_recipe, "threads": threads, "no-gain": no_gain}


def main():
    options, results = parse(), {}
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for part in options.parts:
        results[part], text = PARTS[part](options)
        print(text + "\n", flush=True)
        figures.save(results, options.json)


if __name__ == "__main__":
    main()
