"""Where a warm epoch's time goes: one core against two, each pass, and the Python that holds the GIL."""

import os
import statistics
import tempfile
import time
from collections import Counter
from unittest.mock import patch

import torch
import workloads
from figures import spread

from cachedata import CachedDataset, DataLoader
from cachedata.cli.bench.measure import samples_per_second
from cachedata.kernels import runner
from cachedata.kernels.primitives import Window


def speed(loader, seconds, cores):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        return samples_per_second(loader, torch.device("cpu"), seconds, 60)
    finally:
        os.sched_setaffinity(0, allowed)


def python_time(loader, seconds):
    """Return the microseconds for a batch whose kernels never run. Nearly all of that holds the GIL."""
    with patch.object(runner.Runner, "share", lambda *arguments: []):
        return loader.batch_size / speed(loader, seconds, 1) * 1e6


def pass_times(loader):
    """Return the microseconds for a sample in each pass, all on this thread."""
    times, run = Counter(), runner._run

    def timed(kernel, name):
        def call(first, last):
            start = time.perf_counter()
            kernel(first, last)
            times[name] += (time.perf_counter() - start) / len(loader.dataset) * 1e6

        return call

    def run_timed(decode, kernels, stages, *rest):
        kernels = [timed(k, _name(stage.work)) for k, stage in zip(kernels, stages, strict=True)]
        run(decode and timed(decode, "decode"), kernels, stages, *rest)

    def share(self, work, count, parts):
        work(0, count)
        return []

    with patch.object(runner, "_run", run_timed), patch.object(runner.Runner, "share", share):
        for _ in loader:
            pass
    return times


def _name(work):
    if isinstance(work, Window):
        return "resample" if work.filter else "copy and finish"
    return type(work).__name__.lower()


def row(name, loader, rounds, seconds):
    speed(loader, seconds, 2)
    runs = [
        (
            speed(loader, seconds, 1),
            speed(loader, seconds, 2),
            python_time(loader, seconds / 2),
            pass_times(loader),
        )
        for _ in range(rounds)
    ]
    one, two, python, passes = zip(*runs, strict=True)
    medians = {key: statistics.median(times[key] for times in passes) for key in passes[0]}
    cells = (
        name,
        spread(one, ",.0f"),
        spread([b / a for a, b in zip(one, two, strict=True)], ".2f"),
        spread(python, ",.0f"),
        f"{sum(medians.values()) * loader.batch_size / statistics.median(python):.0f}",
        ", ".join(f"{key} {value:.3g}" for key, value in medians.items()),
    )
    return "| " + " | ".join(cells) + " |"


def main():
    parser = workloads.parser(__doc__)
    parser.set_defaults(workloads=["small", "eval", "train", "heavy"], images=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5)
    options = parser.parse_args()
    print(
        "| | Samples a second, one core | Two cores against one | Python for a batch, µs "
        "| Threads that it can feed | Kernels for a sample, µs |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        for name in options.workloads:
            cached = CachedDataset(workloads.dataset(name, folder), progress=False)
            loader = DataLoader(cached, workloads.BATCH_SIZES[name], shuffle=True, device="cpu")
            print(row(name, loader, options.rounds, options.seconds), flush=True)


if __name__ == "__main__":
    main()
