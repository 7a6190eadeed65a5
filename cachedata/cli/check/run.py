"""The checks: each case runs on each device, through the public loader, and is compared with its library."""

import os
import platform
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any
from unittest import mock

import torch
from llvmlite.binding import get_host_cpu_name
from torch.utils import data
from torch.utils._pytree import tree_leaves

from ... import __version__
from ...dataset.cached_dataset import CachedDataset
from ...kernels.runner import wants_fused
from ...loader import streams
from ...loader.dataloader import DataLoader
from ...runtime import machine, rng
from ...runtime.progress import progress_bar
from ..bench.measure import samples_per_second
from .cases import Primitive, Samples, primitives, workloads

_PACKAGES = "torch", "torchvision", "pillow", "numpy", "numba", "cuda-bindings"
_FLOAT_TOLERANCE = 1e-5
#: One grey level after the workloads' `Normalize`.
_NORMALIZED_LEVEL = 1.01 / 255 / 0.224
#: Equalizing or solarizing magnifies a level that resampling has rounded the other way.
_WORKLOAD_OUTLIERS = 0.005
_SECONDS = 0.3


class Mismatch(Exception):
    """A result is not what it should be."""


def found_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus, *([torch.device("mps")] if torch.backends.mps.is_available() else [])]


def check(devices: list[torch.device], progress: bool) -> dict[str, Any]:
    """Run the checks, and return a report that is ready for JSON. It names no path and no host."""
    fused = wants_fused()
    pending: list[tuple[torch.device, str, Callable[[], float | None]]] = []
    for case in primitives():
        cached = cache(partial(_cached, dataset := case.dataset()))
        name = f"{case.name} ({case.input})"
        for device in devices:
            pending.append((device, name, partial(_try_primitive, case, dataset, cached, device)))
    for name, (dataset, batch_size) in workloads().items():
        cached = cache(partial(_cached, dataset))
        for device in devices:
            modes = {", resident": True, ", streamed": False} if streams.serves(device) else {"": False}
            for mode, resident in modes.items():
                loader_check = partial(_try_loader, dataset, cached, batch_size, device, resident)
                pending.append((device, f"loader: {name}{mode}", loader_check))
    if fused and torch.version.hip is None:
        for gpu in filter(streams.serves, devices):
            pending.append((gpu, "fused kernels", partial(_require_fused, gpu)))
    checks: dict[torch.device, list[dict[str, Any]]] = {device: [] for device in devices}
    with progress_bar(len(pending), progress, verb="checking") as bar, rng.fork_rng(0):
        bar.unit = " checks"
        for device, name, run in pending:
            checks[device].append(_outcome(name, run))
            bar.update()
    return {
        "passed": all(one["passed"] for own in checks.values() for one in own),
        "versions": _versions(),
        "devices": [
            {"device": str(device), "name": _name(device), "kernels": _kernels(device, fused), "checks": own}
            for device, own in checks.items()
        ],
    }


def _outcome(name: str, run: Callable[[], float | None]) -> dict[str, Any]:
    rate, problem = None, None
    try:
        rate = run()
    except Mismatch as mismatch:
        problem = str(mismatch)
    except Exception as error:  # It belongs in the report, and the other checks may yet pass.
        problem = f"{type(error).__name__}: {error}"
    return {"name": name, "passed": problem is None, "problem": problem, "samples_per_second": rate}


def _cached(dataset: Samples) -> CachedDataset:
    cached = CachedDataset(dataset, progress=False, num_workers=0)
    explanation = cached.explain()
    if explanation.backend is None or any(s["runs"] == "per sample" for s in explanation.as_dict()["steps"]):
        raise Mismatch("it is not batched")
    return cached


def _try_primitive(
    case: Primitive, dataset: Samples, cached: Callable[[], CachedDataset], device: torch.device
) -> None:
    [(ours, _)] = DataLoader(cached(), len(dataset), device=device)
    [(theirs, _)] = data.DataLoader(dataset, len(dataset))
    if case.expected:
        theirs = case.expected(torch.stack([image for (image,) in dataset.items]), ours.cpu())
    tolerance: float = case.levels
    if case.input == "float32":
        tolerance = case.levels / 255 if case.expected else _FLOAT_TOLERANCE
    _compare(ours, theirs, device, tolerance, case.outliers, f"{case.library}'s")


def _try_loader(
    dataset: Samples,
    cached: Callable[[], CachedDataset],
    batch_size: int,
    device: torch.device,
    resident: bool,
) -> float:
    """Compare the order and pixels with PyTorch's (random steps: the torch ops'), and return the speed."""

    def shuffled(make: type[data.DataLoader], source: Any, **options: Any) -> data.DataLoader:
        return make(source, batch_size, True, generator=torch.Generator().manual_seed(0), **options)

    ours = shuffled(DataLoader, cached(), device=device, resident=resident)
    batches, order = list(ours), list(shuffled(data.DataLoader, range(len(dataset))))
    _compare([indices for _, indices in batches], order, device, 0, 0, "the order of PyTorch's DataLoader")
    if any(step.startswith("Random") for step in cached().explain().live):
        with mock.patch.dict(os.environ, CACHEDATA_KERNELS="torch"):
            expected, whose = next(iter(shuffled(DataLoader, cached(), device="cpu"))), "the torch ops'"
    else:
        expected, whose = next(iter(shuffled(data.DataLoader, dataset))), "those of PyTorch's DataLoader"
    _compare(batches[0], expected, device, _NORMALIZED_LEVEL, _WORKLOAD_OUTLIERS, whose)
    del batches
    return samples_per_second(ours, device, _SECONDS, 10 * _SECONDS)


def _compare(
    ours: Any, theirs: Any, device: torch.device, tolerance: float, outliers: float, whose: str
) -> None:
    for one, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if one.device.type != device.type or (one.shape, one.dtype) != (other.shape, other.dtype):
            raise Mismatch(
                f"got {one.dtype} {list(one.shape)} on {one.device}, "
                f"in place of {other.dtype} {list(other.shape)} on {device}"
            )
        errors = (one.cpu().double() - other.double()).abs()
        if (share := float((~(errors <= tolerance)).double().mean())) > outliers:
            raise Mismatch(f"{share:.1%} of the values differ from {whose}, by up to {errors.max():.3g}")


def _require_fused(device: torch.device) -> None:
    if failure := streams.kernel_set(device).failure:
        raise Mismatch(f"torch ops took over: {failure}")


def _kernels(device: torch.device, fused: bool) -> str:
    if streams.serves(device):
        return "fused CUDA" if fused and not streams.kernel_set(device).failure else "torch ops"
    return ("numba" if fused else "torch ops") + ("" if device.type == "cpu" else " on the CPU")


def _name(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
    return f"{get_host_cpu_name()}, {machine.cores()} cores" if device.type == "cpu" else device.type


def _versions() -> dict[str, str | None]:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    basics = {"cachedata": __version__, "Python": platform.python_version(), "system": system}
    found = {name: next((d.version for d in metadata.distributions(name=name)), None) for name in _PACKAGES}
    runtime = {"CUDA": torch.version.cuda} if torch.version.hip is None else {"ROCm": torch.version.hip}
    return {**basics, **found, **runtime}
