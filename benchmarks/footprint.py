"""Memory against its allowance, and the wait for the first batch. Each figure has a fresh process.

Memory is the peak PSS of the process and its workers during three epochs, less that of the process once it
has loaded the kernels. The allowance is the cache plus the batches in flight.
"""

import multiprocessing
import tempfile
import time
import warnings

import torch
import workloads
from torch.utils.data import Subset

from cachedata import CachedDataset, DataLoader
from cachedata.cli.bench.measure import memory_in_use, peak_memory
from cachedata.loader.batch_splitter import ON_CPU


def first_batch(name, folder):
    cached = CachedDataset(workloads.dataset(name, folder), progress=False)
    start = time.perf_counter()
    next(iter(DataLoader(cached, workloads.BATCH_SIZES[name], device="cpu")))
    print(f"{name}: first batch {time.perf_counter() - start:.2f} s after the build", flush=True)


def memory(name, folder, workers):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_start_method(None, force=True)  # As in a user's script, which nobody spawned.
    dataset = workloads.dataset(name, folder)
    sample, _ = next(iter(DataLoader(CachedDataset(Subset(dataset, [0]), progress=False), device="cpu")))
    baseline = memory_in_use()
    cached = CachedDataset(dataset, progress=False)
    loader = DataLoader(cached, workloads.BATCH_SIZES[name], shuffle=True, num_workers=workers, device="cpu")
    used = max(peak_memory(loader, torch.device("cpu"), 60) for _ in range(3)) - baseline
    # Two ahead (for each worker, if any start), the one being handed over, and the one that the loop holds.
    in_flight = 2 * (max(workers, 1) if "per sample" in str(cached.explain()) else 1) + 2
    batch = loader.batch_size * sample.nbytes
    joined = max(1, min(ON_CPU.batches, ON_CPU.nbytes // batch))  # These count as one.
    needed = cached.explain().nbytes + in_flight * joined * batch
    print(
        f"{name}, {workers} workers: {used / 1e6:.0f} MB, {used / needed:.2f} of cache plus batches",
        flush=True,
    )


def in_fresh_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main():
    options = workloads.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        for name in options.workloads:
            for workers in (0, 2, 8):
                in_fresh_process(memory, name, folder, workers)
            in_fresh_process(first_batch, name, folder)


if __name__ == "__main__":
    main()
