"""The train workload under `max_bytes` and `short_side`, against PyTorch's DataLoader at its best."""

import statistics
import tempfile

import torch
import workloads
from figures import spread, table, times
from torch.utils import data

import cachedata
from cachedata.cli.bench.measure import samples_per_second
from cachedata.runtime import machine
from cachedata.runtime.sizes import format_bytes

_BATCH = workloads.BATCH_SIZES["train"]
_CPU = torch.device("cpu")


def best_torch_loader(dataset):
    loaders = [
        data.DataLoader(dataset, _BATCH, True, num_workers=workers, persistent_workers=workers > 0)
        for workers in sorted({0, machine.cores() // 2, machine.cores()})
    ]
    return max(loaders, key=lambda loader: samples_per_second(loader, _CPU, 0, 10))


def caches(dataset):
    def cached(**options):
        return cachedata.CachedDataset(dataset, progress=False, **options)

    whole = cached()
    return {
        "Budget of 0": cached(max_bytes=0),
        "Budget of a half": cached(max_bytes=whole.explain().nbytes // 2),
        "All cached": whole,
        "`short_side=256`": cached(short_side=256),
    }


def main():
    parser = workloads.parser(__doc__, ["train"])
    parser.set_defaults(images=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        dataset = workloads.dataset("train", folder)
        theirs = best_torch_loader(dataset)
        base = f"PyTorch's DataLoader, {theirs.num_workers} workers"
        loaders, sizes = {base: theirs}, {base: ""}
        for name, cached in caches(dataset).items():
            loaders[name] = cachedata.DataLoader(cached, _BATCH, True, device=_CPU)
            sizes[name] = format_bytes(cached.explain().nbytes)
            samples_per_second(loaders[name], _CPU, 0, 10)  # Compiles the kernels, and fills the buffers.
        rates = {name: [] for name in loaders}
        for _ in range(options.rounds):  # In turns, so that a busy spell slows all alike.
            for name, loader in loaders.items():
                rates[name].append(samples_per_second(loader, _CPU, 0.5, 10))
    usual = statistics.median(rates[base])
    rows = [
        (name, sizes[name], spread(each), times(statistics.median(each) / usual))
        for name, each in rates.items()
    ]
    print(table(("", "Cache", "Samples a second", "Against PyTorch's DataLoader"), rows))


if __name__ == "__main__":
    main()
