"""Large caches: the cost of a sample as their number grows, and epochs that come from the disk.

The files are dropped from the page cache, and an epoch is compared with reading them in sequence. A virtual
disk's host may still cache them. Samples of a few kilobytes are bound by the disk's reads a second.
"""

import argparse
import ctypes
import mmap
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
from figures import spread
from on_disk import in_new_process
from PIL import Image
from torch.utils import data
from torchvision import transforms

from cachedata import CachedDataset, DataLoader, stochastic
from cachedata.cli.bench.workloads import clouds, train_transform, with_tail
from cachedata.runtime import machine
from cachedata.runtime.platform import limits
from cachedata.storage.read_ahead import ReadAhead

STORES = {
    "memory": {},
    "lmdb": {"backend": "lmdb"},
    "zarr": {"backend": "zarr"},
    "zstd": {"compression": "zstd"},
}


class Repeated:
    """A trivial source: a few images over and over, with a label."""

    def __init__(self, images, count, transform=None):
        self.images, self.count, self.transform = images, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = self.images[index % len(self.images)]
        return image if self.transform is None else self.transform(image), index % 10


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def cached(dataset, store, root):
    return CachedDataset(dataset, path=root if STORES[store] else None, progress=False, **STORES[store])


def epoch(loader):
    for _ in loader:
        pass


def counts(options, scratch):
    images = list(np.random.default_rng(0).integers(0, 256, (61, *options.shape), np.uint8))
    steps = transforms.ToTensor(), transforms.RandomCrop(options.shape[:2], 4)
    transform = transforms.Compose(steps) if options.transform else None
    epoch(DataLoader(cached(Repeated(images, 600, transform), "lmdb", scratch), 256, device="cpu"))
    for store in options.stores or ("memory", "lmdb", "zarr"):
        for count in options.counts:
            dataset = Repeated(images, count, transform)
            runs = [in_new_process(costs, dataset, store, scratch) for _ in range(options.rounds)]
            build, opening, epochs, held = np.array(runs).T
            each = {"build": build, "open": opening, "epoch": epochs}
            parts = [f"{name} {spread(times * 1e6 / count, '.2f')} us" for name, times in each.items()]
            print(
                f"{count:,} samples, {store}: built in {spread(build, '.1f')} s. For each: "
                f"{', '.join(parts)}, {statistics.median(held) / count:.0f} B of private memory",
                flush=True,
            )


def costs(dataset, store, scratch):
    """Return the seconds to build, to open and for an epoch, and the bytes that the opened cache holds."""
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        cache, build = timed(cached, dataset, store, root)
        before, opening = private_memory(), 0
        if store != "memory":
            _opened, opening = timed(CachedDataset.open, root, dataset.transform)
        held = private_memory() - before
        loader = DataLoader(cache, 256, shuffle=True, device="cpu")
        epoch(loader)
        return build, opening, timed(epoch, loader)[1], held


def private_memory():
    ctypes.CDLL(None).malloc_trim(0)
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def drop(files):
    """Take just these files out of the page cache. Nobody may have them mapped."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
                pages = (ctypes.c_uint8 * -(-len(view) // mmap.PAGESIZE))()
                start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
                assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(view)), pages) == 0
        assert not (np.frombuffer(pages, np.uint8) & 1).any(), f"{path} stays in memory. Is it on a disk?"


def sequential(files):
    drop(files)
    start, buffer = time.perf_counter(), bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def in_workers(dataset, size):
    # A `collate_fn` makes workers start. This one sends little back, so that the disk is the limit.
    return DataLoader(dataset, size, True, num_workers=machine.cores(), collate_fn=len, device="cpu")


def own_sampler(dataset, size):
    """Return a loader whose sampler may not be read ahead."""
    return DataLoader(dataset, size, sampler=np.random.permutation(len(dataset)).tolist(), device="cpu")


WAYS = {
    "ours": lambda dataset, size: DataLoader(dataset, size, True, device="cpu"),
    "sampler": own_sampler,
    "workers": in_workers,
    "stock": lambda dataset, size: data.DataLoader(dataset, size, True, collate_fn=len),
    "faults": lambda dataset, size: DataLoader(dataset, size, True, device="cpu"),
}


def cold_and_warm(root, files, transform, size, way, fits):
    """Return the seconds of two epochs. "faults" is our loader without reading ahead."""
    unaided = patch.object(ReadAhead, "is_wanted", lambda self: False) if way == "faults" else nullcontext()
    # Unless it `fits`, the cache is read as on a machine that has no room for it.
    with unaided, nullcontext() if fits else patch.object(limits, "free_memory", lambda: 0):
        drop(files)
        loader = WAYS[way](CachedDataset.open(root, transform), size)
        return timed(epoch, loader)[1], timed(epoch, loader)[1]


def streaming(options, scratch):
    random = np.random.default_rng(0)
    if options.workload == "small":
        images = [Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)) for _ in range(61)]
        transform, size = with_tail(transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()), 256
    else:
        images = [clouds(random, (450 + 7 * n, 420 - 6 * n)) for n in range(15)]
        crop = transforms.Compose([transforms.RandomCrop(224), transforms.PILToTensor()])
        transform, size = train_transform() if options.workload == "train" else crop, 64
    count = int(options.gigabytes * 1e9 / np.mean([np.asarray(image).nbytes for image in images]))
    warm_up = cached(Repeated(images, size, stochastic(transform)), "memory", None)
    epoch(DataLoader(warm_up, size, device="cpu"))
    for store in options.stores or ("lmdb", "zarr"):
        root = scratch / f"{store}-{count}"
        in_new_process(lambda *given: len(cached(*given)), Repeated(images, count), store, root)
        files = [path for path in sorted(root.rglob("*")) if path.is_file() and path.stat().st_size]
        nbytes = sum(path.stat().st_size for path in files)
        plain, runs = [], {way: [] for way in options.ways}
        for _ in range(options.rounds):
            plain.append(sequential(files))
            for way, times in runs.items():
                times.append(in_new_process(cold_and_warm, root, files, transform, size, way, options.fits))
        print(f"{store}, {nbytes / 1e9:.1f} GB in sequence: {spread(nbytes / 1e6 / np.array(plain))} MB/s")
        for way, times in runs.items():
            cold, warm = np.array(times).T
            print(
                f"  {way}: {spread(plain / cold, '.0%')} of that, {spread(count / cold, ',.0f')} samples/s; "
                f"warm {spread(count / warm, ',.0f')}",
                flush=True,
            )


def main():
    parts = {"counts": counts, "streaming": streaming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--stores", nargs="+", choices=list(STORES))
    parser.add_argument("--rounds", type=int, default=3)
    group = parser.add_argument_group("counts")
    group.add_argument("--counts", nargs="+", type=int, default=[100_000, 1_000_000])
    group.add_argument("--shape", nargs=3, type=int, default=[28, 28, 1], metavar=("H", "W", "C"))
    group.add_argument("--transform", action="store_true", help="give the source a live transform")
    group = parser.add_argument_group("streaming")
    group.add_argument("--workload", choices=["crop", "train", "small"], default="crop")
    group.add_argument("--gigabytes", type=float, default=2)
    group.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    group.add_argument("--fits", action="store_true", help="let the cache count on staying in memory")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Each run is forked, and OpenMP's threads do not survive that.
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](options, Path(scratch))


if __name__ == "__main__":
    main()
