"""Each transform alone: batched, against torchvision's own, sample by sample. Both run on one thread.

The images are decoded and in memory, and both sides end in a collated uint8 batch.
"""

import argparse
import statistics
import time

import numpy as np
import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

import cachedata
from cachedata.cli.bench.workloads import clouds
from cachedata.runtime import machine


def steps(module, side):
    bilinear = {"interpolation": InterpolationMode.BILINEAR}
    some = [module.ColorJitter(0.4), module.RandomRotation(20), module.RandomSolarize(128, 1)]
    found = {
        "RandomRotation": module.RandomRotation(30),
        "RandomRotation, bilinear": module.RandomRotation(30, **bilinear),
        "RandomAffine": module.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10),
        "RandomPerspective": module.RandomPerspective(p=1),
        "ColorJitter": module.ColorJitter(0.4, 0.4, 0.4),
        "ColorJitter, with hue": module.ColorJitter(0.4, 0.4, 0.4, 0.1),
        "Grayscale": module.Grayscale(),
        "RandomGrayscale": module.RandomGrayscale(1),
        "RandomInvert": module.RandomInvert(1),
        "RandomPosterize": module.RandomPosterize(4, 1),
        "RandomSolarize": module.RandomSolarize(128, 1),
        "RandomAutocontrast": module.RandomAutocontrast(1),
        "RandomEqualize": module.RandomEqualize(1),
        "GaussianBlur": module.GaussianBlur(side // 20 * 2 + 1),
        "RandomAdjustSharpness": module.RandomAdjustSharpness(2, 1),
        "RandomErasing": v2.RandomErasing(1),
        "RandomErasing, random": v2.RandomErasing(1, value="random"),
        "RandomApply": module.RandomApply(some),
        "RandomChoice": module.RandomChoice(some),
        "RandomOrder": module.RandomOrder(some),
        "TrivialAugmentWide": module.TrivialAugmentWide(),
        "RandAugment": module.RandAugment(),
        "AutoAugment": module.AutoAugment(),
    }
    return {**found, "GaussianNoise": v2.GaussianNoise()} if module is v2 else found


class InMemory(data.Dataset):
    def __init__(self, images, count, transform):
        self.images, self.count, self.transform = images, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(self.images[index % len(self.images)]), index


def seconds_each(batches, least):
    samples, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < least:
        samples += len(next(batches)[1])
    return elapsed / samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[48, 224])
    parser.add_argument("--inputs", nargs="+", choices=["pil", "tensor"], default=["pil", "tensor"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine.cores = lambda: 0  # Kernels then run on the calling thread.
    for side in options.sides:
        pictures = [clouds(np.random.default_rng(n), (side, side)) for n in range(64)]
        for kind in options.inputs:
            print(f"{side}x{side}, {'v1 on PIL images' if kind == 'pil' else 'v2 on uint8 tensors'}")
            images = pictures if kind == "pil" else [v1.PILToTensor()(p).contiguous() for p in pictures]
            tail = [v1.PILToTensor()] if kind == "pil" else []
            for name, step in steps(v1 if kind == "pil" else v2, side).items():
                if any(part in name for part in options.only):
                    transform = v1.Compose([cachedata.stochastic(step), *tail])
                    measure(name, InMemory(images, max(512, 20_000_000 // side**2), transform), options)


def measure(name, dataset, options):
    cached = cachedata.CachedDataset(dataset, progress=False, num_workers=0)
    # One endless epoch, so that a run gains as many batches made ahead as it leaves behind.
    order = {"sampler": data.RandomSampler(dataset, num_samples=10**7)}
    loaders = [
        iter(data.DataLoader(dataset, 64, **order)),
        iter(cachedata.DataLoader(cached, 64, device="cpu", **order)),
    ]
    for _ in range(4):
        next(loaders[1])
    runs = [[seconds_each(batches, options.seconds) for batches in loaders] for _ in range(options.rounds)]
    theirs, ours = (1e6 * statistics.median(times) for times in zip(*runs, strict=True))
    ratios = sorted(a / b for a, b in runs)
    spread = f"{statistics.median(ratios):6.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    print(f"  {name:26} {theirs:7.0f} us {ours:7.1f} us {spread}", flush=True)


if __name__ == "__main__":
    main()
