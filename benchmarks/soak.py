"""Runs hundreds of epochs, left in every way, with validation, and sees whether anything piles up."""

import argparse
import contextlib
import gc
import itertools
import sys
import tempfile
import time

import figures
import psutil
import workloads
from torchvision import transforms

from cachedata import CachedDataset, DataLoader
from cachedata.cli.bench.workloads import with_tail

#: By this epoch the kernels are loaded and the pools are full.
SETTLED = 50
WORKERS = {
    "none": {},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "new in each epoch": {"num_workers": 2},
}


def in_use():
    """Return what this process and its children use. Only the objects are counted after a collection."""
    readings = []
    for _ in range(3):  # A thread outlives its join() by a moment.
        time.sleep(0.02)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        readings.append(
            {
                "memory": sum(process.memory_info().rss for process in family),
                "threads": sum(process.num_threads() for process in family),
                "descriptors": sum(process.num_fds() for process in family),
                "children": len(family) - 1,
            }
        )
    gc.collect()
    least = {name: min(reading[name] for reading in readings) for name in readings[0]}
    return {**least, "objects": sys.getallocatedblocks()}


def run_epoch(epoch, train, validate):
    """Run one epoch. Of every five, four end early or without asking past their last batch."""
    way, stop = epoch % 5, epoch % len(train)
    if way == 4:  # As Lightning does it.
        batches = iter(train)
        for _ in range(len(train)):
            next(batches)
    else:
        with contextlib.suppress(ZeroDivisionError):
            for step, _ in enumerate(train):
                if step == stop and way == 1:
                    break
                if step == stop and way == 2:
                    raise ZeroDivisionError
                if step == stop and way == 3:
                    validate(epoch)
                    train.state_dict()
                    break
    validate(epoch)


def soak(train, validate, epochs=500):
    """Return what is in use once the run has settled, and at its end. `validate` is given the epoch."""
    readings = []
    for epoch in range(1, epochs + 1):
        run_epoch(epoch, train, validate)
        if epoch in (SETTLED, epochs):
            readings.append(in_use())
    return readings


def unbatched(image):
    """Do nothing. No rule covers this step, so it gives the workers something to run."""
    return image


def datasets(count, workers):
    steps = [transforms.Lambda(unbatched)] if workers else []
    crop, flip = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
    train, held_out = with_tail(crop, *steps, flip), with_tail(flip, *steps) if workers else with_tail()
    return workloads.Small(train, count), workloads.Small(held_out, count // 4)


def soak_with(backend, workers, options):
    with tempfile.TemporaryDirectory() as root:
        path = None if backend == "memory" else root
        train, held_out = (
            DataLoader(CachedDataset(each, backend=backend, path=path, progress=False), 64, True, **workers)
            for each in datasets(options.samples, workers)
        )
        return soak(train, lambda _: list(held_out), options.epochs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=500, help=f"a multiple of 5, over {SETTLED}")
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--backends", nargs="+", default=["memory", "lmdb", "zarr"])
    parser.add_argument("--workers", nargs="+", choices=list(WORKERS), default=list(WORKERS))
    parser.add_argument("--json", default="build/soak.json", help="where to save the figures")
    options = parser.parse_args()
    if options.epochs <= SETTLED or options.epochs % 5:
        parser.error(f"--epochs must be a multiple of 5, over {SETTLED}")
    results, rows = [], []
    for backend, workers in itertools.product(options.backends, options.workers):
        print(f"{backend}, workers: {workers}", file=sys.stderr)
        first, last = soak_with(backend, WORKERS[workers], options)
        results.append({"backend": backend, "workers": workers, "settled": first, "end": last})
        megabytes = f"{first['memory'] / 1e6:,.1f} → {last['memory'] / 1e6:,.1f}"
        counts = (f"{first[name]} → {last[name]}" for name in ("threads", "descriptors", "children"))
        objects = (last["objects"] - first["objects"]) / (options.epochs - SETTLED)
        rows.append([backend, workers, megabytes, *counts, f"{objects:.0f}"])
    figures.save(results, options.json)
    head = "Cache", "Workers", "Memory, MB", "Threads", "Descriptors", "Children", "Objects gained an epoch"
    print(f"After epoch {SETTLED} → after epoch {options.epochs}:\n\n{figures.table(head, rows)}")


if __name__ == "__main__":
    main()
