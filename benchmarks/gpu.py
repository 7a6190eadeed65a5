"""Checks a GPU, runs the CUDA tests, then measures loading and training. It downloads nothing.

PyTorch's DataLoader has persistent workers and pinned memory. In training, each loader takes turns, an epoch
at a time, with the same model fed one batch that is already on the GPU.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import workloads
from torch.utils import data
from torchvision import models

from cachedata import CachedDataset, DataLoader
from cachedata.cli.bench.measure import samples_per_second
from cachedata.loader import streams
from cachedata.runtime import machine

START = time.perf_counter()
DEVICE = torch.device("cuda", 0)
MODES = {"resident": True, "streamed": False}
#: Seconds for each batch size. Small batches keep the host busy and not the GPU, and that is noisier.
TRAINING = {64: 45, 256: 10}
KERNELS = {"fused": "numba", "torch ops": "torch"}


def torch_loader(dataset, batch_size):
    return data.DataLoader(
        dataset, batch_size, True, num_workers=machine.cores(), pin_memory=True, persistent_workers=True
    )


def our_loader(cached, batch_size, **more):
    workers = {"num_workers": machine.cores(), "persistent_workers": True}
    return DataLoader(cached, batch_size, True, device=DEVICE, **workers, **more)


def summary(values):
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def copy_rate():
    """Return the bytes a second from pinned memory to the GPU."""
    host, rates = torch.ones(1 << 28, dtype=torch.uint8).pin_memory(), []
    for _ in range(9):
        start = time.perf_counter()
        host.to(DEVICE, non_blocking=True)
        torch.cuda.synchronize()
        rates.append(host.nbytes / (time.perf_counter() - start))
    return statistics.median(rates)


def work_of(loader):
    """Return the mean for a batch of kernels and copies, the GPU's time in kernels, and bytes uploaded."""
    uploaded, upload = [], streams.upload

    def counted(tensor, device):
        uploaded.append(tensor.nbytes)
        return upload(tensor, device)

    with (
        patch.object(streams, "upload", counted),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
    ):
        samples_per_second(loader, DEVICE, 0, 10)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return {
        "operations": len(events) / len(loader),
        "kernel_us": sum(event.device_time for event in events if "HtoD" not in event.name) / len(loader),
        "uploaded_bytes": sum(uploaded) / len(loader),
    }


def loading(name, dataset, cached, options):
    """Yield a row for each loader, and the loader, whose work is counted once all timing is over."""
    batch_size = workloads.BATCH_SIZES[name]
    loaders = {("stock", None): torch_loader(dataset, batch_size)}
    for kernels in KERNELS:
        for mode, resident in MODES.items():
            loaders[mode, kernels] = our_loader(cached, batch_size, resident=resident)
    if options.dali:
        from contenders import dali_gpu

        loaders |= {(mode, None): loader for mode, loader in dali_gpu.loaders(name, dataset, DEVICE)}
    rates = {key: [] for key in loaders}
    for _ in range(1 + options.rounds):
        for (mode, kernels), loader in loaders.items():
            with patch.dict("os.environ", CACHEDATA_KERNELS=KERNELS.get(kernels, "")):
                rates[mode, kernels].append(samples_per_second(loader, DEVICE, 0.3, 2))
    baseline = statistics.median(rates["stock", None][1:])
    for (mode, kernels), (_, *warm) in rates.items():
        row = {"workload": name, "loader": mode, **summary(warm), "ratio": statistics.median(warm) / baseline}
        yield (row, None) if kernels is None else ({**row, "kernels": kernels}, loaders[mode, kernels])


def training(name, cached, batch_size, seconds):
    """Time whole epochs of SGD under bfloat16 autocast, channels last. Loaders take turns for `seconds`."""
    model = getattr(models, name)(num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9)
    format = {"memory_format": torch.channels_last}
    loaders = {mode: our_loader(cached, batch_size, resident=on, **format) for mode, on in MODES.items()}
    loaders = {"one batch": [next(iter(loaders["streamed"]))] * len(loaders["streamed"]), **loaders}

    def milliseconds_per_step(batches):
        """Return the time of a whole step, and the part of it inside the loader."""
        start = asked = time.perf_counter()
        waited = 0
        for images, labels in batches:
            waited += time.perf_counter() - asked
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            asked = time.perf_counter()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / len(batches) * 1000, waited / len(batches) * 1000

    for batches in loaders.values():
        milliseconds_per_step(batches)
    times, end = {mode: [] for mode in loaders}, time.perf_counter() + seconds
    while (rounds := len(times["streamed"])) < 3 or time.perf_counter() < end:
        for mode in list(loaders)[rounds % 3 :] + list(loaders)[: rounds % 3]:
            times[mode].append(milliseconds_per_step(loaders[mode]))
    for mode, runs in times.items():
        slower = [100 * (ours[0] / best[0] - 1) for ours, best in zip(runs, times["one batch"], strict=True)]
        step, in_loader = map(statistics.median, zip(*runs, strict=True))
        row = {"model": name, "batch": batch_size, "loader": mode, "rounds": rounds, "ms": step}
        yield {**row, "ms_in_loader": in_loader, "percent_slower": summary(slower)}


def _rounded(number):
    return round(number, 2 if number < 999 else None)


def report(row):
    rounded = json.loads(json.dumps(row), parse_float=lambda x: _rounded(float(x)))
    print(json.dumps({"at_seconds": round(time.perf_counter() - START), **rounded}), flush=True)


def main():
    parser = workloads.parser(__doc__)
    parser.set_defaults(workloads=["small", "eval", "train", "heavy", "timm", "simclr"], images=8192)
    parser.add_argument("--models", nargs="*", default=["resnet18", "resnet50"], help="trained on train")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dali", action="store_true", help="measure DALI's GPU pipelines too")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. Run speed.py to measure the CPU.")
    if not options.no_tests:
        tests = ["pytest", "-q", "-m", "cuda", "-n", str(min(8, machine.cores())), "--disable-warnings"]
        for command in (["cachedata", "check"], tests):
            root, variables = Path(__file__).parent.parent, {**os.environ, "OMP_NUM_THREADS": "1"}
            if subprocess.run([sys.executable, "-m", *command], cwd=root, env=variables).returncode:
                raise SystemExit(f"{command[0]} failed, so nothing was measured.")
    warnings.filterwarnings("ignore", module="torch.profiler")
    bus = copy_rate()
    card = torch.cuda.get_device_name(DEVICE)
    report({"gpu": card, "cores": machine.cores(), "torch": torch.__version__, "bus_GB_per_s": bus / 1e9})
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        for name in options.workloads:
            dataset = workloads.dataset(name, folder)
            cached = CachedDataset(dataset, progress=False)
            for row, loader in loading(name, dataset, cached, options):
                report(row)
                if loader is not None:
                    rows.append((row, loader))
            if name == "train":
                for model, (batch_size, seconds) in itertools.product(options.models, TRAINING.items()):
                    for row in training(model, cached, batch_size, seconds):
                        report(row)
        # Last, because the profiler leaves every later launch slower.
        for row, loader in rows:
            with patch.dict("os.environ", CACHEDATA_KERNELS=KERNELS[row["kernels"]]):
                work = work_of(loader)
            share = row["median"] / loader.batch_size * work["uploaded_bytes"] / bus
            names = {key: row[key] for key in ("workload", "loader", "kernels")}
            report({**names, **work, "share_of_bus": share})


if __name__ == "__main__":
    main()
