"""Caches on disk: warm epochs against the memory store, reopening, and how a build scales."""

import io
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import workloads
from figures import spread
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, DataLoader
from cachedata.cli.bench.measure import samples_per_second
from cachedata.cli.bench.workloads import train_transform
from cachedata.runtime import machine
from cachedata.runtime.sizes import format_bytes

STORES = {"lmdb": {"backend": "lmdb"}, "zarr": {"backend": "zarr"}, "zarr+zstd": {"compression": "zstd"}}


def epochs(options, scratch):
    workloads.write_folder(scratch / "images", options)
    for name in options.workloads:
        dataset, size = workloads.dataset(name, scratch / "images"), workloads.BATCH_SIZES[name]
        loaders, notes = {}, {}
        for store, settings in {"memory": {}, **STORES}.items():
            start = time.perf_counter()
            path = scratch / name / store if settings else None
            cached = CachedDataset(dataset, path=path, progress=False, **settings)
            seconds = time.perf_counter() - start
            notes[store] = f", built in {seconds:.1f} s, {format_bytes(cached.explain().nbytes)}"
            loaders[store] = DataLoader(cached, size, shuffle=True, device="cpu")
        workers = {"num_workers": machine.cores(), "persistent_workers": True}
        loaders["stock"] = data.DataLoader(dataset, size, shuffle=True, **workers)
        rates = {store: [] for store in loaders}
        for _ in range(1 + options.rounds):  # The first round warms up.
            for store, loader in loaders.items():
                time.sleep(0.3)
                rates[store].append(samples_per_second(loader, torch.device("cpu"), 1, 2))
        medians = {store: statistics.median(runs[1:]) for store, runs in rates.items()}
        for store, runs in rates.items():
            share, gain = (medians[store] / medians[other] for other in ("memory", "stock"))
            ratios = f"{share:.0%} of memory, {gain:.1f}x PyTorch's DataLoader"
            note = notes.get(store, "")
            print(f"{name}, {store}: {spread(runs[1:])} samples/s, {ratios}{note}", flush=True)


def reopening(options, scratch):
    for number in range(options.files):
        folder = scratch / "many" / f"class{number % 100}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), number).save(file := io.BytesIO(), "JPEG")
        (folder / f"{number:07}.jpg").write_bytes(file.getvalue())
    for backend in ("lmdb", "zarr"):
        runs = [
            in_new_process(wrap_folder, scratch / "many", scratch / backend, backend)
            for _ in range(1 + options.rounds)
        ]
        print(
            f"{options.files:,} files, {backend}: built in {runs[0]:.1f} s, "
            f"reopened in {spread(runs[1:], '.2f')} s"
        )


def wrap_folder(folder, root, backend):
    dataset = ImageFolder(folder, train_transform())
    start = time.perf_counter()
    CachedDataset(dataset, backend=backend, path=root, progress=False)
    return time.perf_counter() - start


class Generated:
    """A dataset that holds nothing for each sample, so any growth in memory is the builder's."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full((64, 64, 3), index % 251, np.uint8), index % 10


def scaling(options, scratch):
    for backend in ("lmdb", "zarr"):
        for count in (options.samples, 10 * options.samples):
            runs = [in_new_process(build, count, scratch, backend) for _ in range(options.rounds)]
            seconds, main, worker = zip(*runs, strict=True)
            print(
                f"{count:,} samples, {backend}: {spread(seconds, '.2f')} s, peak memory of the main process "
                f"{spread(main, '.0f')} MB, of a worker {spread(worker, '.0f')} MB",
                flush=True,
            )


def build(count, scratch, backend):
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        start = time.perf_counter()
        CachedDataset(
            Generated(count), backend=backend, path=root, num_workers=machine.cores(), progress=False
        )
        seconds = time.perf_counter() - start
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, *(kilobytes * 1024 / 1e6 for kilobytes in peaks)


def in_new_process(function, *arguments):
    """Call a function in a fork. Nothing is cached here, so it starts as a script does after its imports."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*arguments)))
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    os.sync()
    return result


def main():
    parts = {"scaling": scaling, "reopening": reopening, "epochs": epochs}
    parser = workloads.parser(__doc__)
    parser.set_defaults(workloads=["small", "eval", "train"])
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--files", type=int, default=100_000, help="for reopening")
    parser.add_argument("--samples", type=int, default=20_000, help="for scaling, with ten times that too")
    options = parser.parse_args()
    for name, part in parts.items():
        if name in options.parts:
            with tempfile.TemporaryDirectory() as scratch:
                part(options, Path(scratch))


if __name__ == "__main__":
    main()
