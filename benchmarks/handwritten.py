"""Handwritten datasets, unmodified: under PyTorch's loader, and under cachedata's with no options.

The loaders take turns within one long epoch each, so that starting workers counts for neither.
"""

import argparse
import tempfile
import time
from pathlib import Path

import handwritten_datasets
import handwritten_files
import torch
from figures import spread, table
from torch.utils import data

import cachedata
from cachedata.cli.bench.workloads import write_jpegs
from cachedata.runtime import machine

SHAPES = {cls.__name__: cls for cls in handwritten_datasets.Files.__subclasses__()}
#: More batches than any loader makes ahead while another has its turn.
_AHEAD = 2 * machine.cores() + 2
#: Files that a dataset picks at random are cached as they come.
_WARMING_EPOCHS = 2


def rate(batches, batch_size, seconds, device):
    for _ in range(_AHEAD):
        next(batches)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or count % machine.cores():
        next(batches)
        count += 1
    if device != "cpu":
        torch.cuda.synchronize(device)
        elapsed = time.perf_counter() - start
    time.sleep(_AHEAD * elapsed / count)  # Its workers fill their queues.
    return count * batch_size / elapsed


def compare(dataset, batch_size, collate_fn, rounds, seconds, device="cpu"):
    """Return the route, the samples a second of both loaders, and their ratio."""
    cached = cachedata.CachedDataset(dataset, progress=False)
    for _ in range(_WARMING_EPOCHS):
        for _ in cachedata.DataLoader(cached, batch_size, collate_fn=collate_fn, device=device):
            pass
    sampler = data.RandomSampler(dataset, num_samples=10**8)
    options = {"batch_size": batch_size, "sampler": sampler, "collate_fn": collate_fn}
    stock = iter(data.DataLoader(dataset, num_workers=machine.cores(), pin_memory=device != "cpu", **options))
    ours = iter(cachedata.DataLoader(cached, device=device, **options))
    rates = [[rate(each, batch_size, seconds, device) for each in (stock, ours)] for _ in range(rounds)]
    ratios = spread([after / before for before, after in rates], ".1f")
    return cached.explain().route, *map(spread, zip(*rates, strict=True)), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; left out, synthetic ones")
    parser.add_argument("--files", type=Path, help="where to keep the datasets' files for the next run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least for one turn")
    parser.add_argument("--device", default="cpu", help="for cachedata; the other loader then pins memory")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        root, rows = options.files or Path(scratch), []
        if options.photos is None:
            write_jpegs(Path(scratch, "synthetic"), 500)
        photos = sorted((options.photos or Path(scratch, "synthetic")).rglob("*.[jJ][pP]*[gG]"))
        root.mkdir(parents=True, exist_ok=True)
        for name in options.only:
            shape = SHAPES[name]
            handwritten_files.write(root, shape.folder, photos)
            figures = compare(
                shape(root),
                shape.batch_size,
                shape.collate_fn,
                options.rounds,
                options.seconds,
                options.device,
            )
            rows.append((name, *figures))
    print(table(("Dataset", "Route", "PyTorch's loader", "cachedata", "Ratio"), rows))


if __name__ == "__main__":
    main()
