"""Datasets, comparisons and strategies that the tests share."""

import dataclasses
import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
from collections import deque

import numpy as np
import torch
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import cachedata

#: Set for the run with bounds checks. Each kind of image compiles the loops again, from the same source.
FEW_KINDS = bool(os.environ.get("FEW_KINDS"))
C_LIBRARY = None if os.name == "posix" else "ucrtbase"
HAS_KEY_POINTS = hasattr(tv_tensors, "KeyPoints")


class Listed(Dataset):
    """A user's class at its plainest. `reads` counts trips to the source in this process."""

    def __init__(self, items, transform=None, target_transform=None):
        self.items = items
        self.transform = transform
        self.target_transform = target_transform
        self.reads = deque()  # A list would be copied along with the dataset.

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads.append(index)
        item, target = self.items[index], index
        if self.transform is not None:
            item = self.transform(item)
        if self.target_transform is not None:
            target = self.target_transform(target)
        return item, target


class Custom(Listed):
    """Its `__getitem__` is the function given."""

    def __init__(self, getitem, items, transform=None):
        super().__init__(items, transform)
        self.getitem = getitem

    def __getitem__(self, index):
        return self.getitem(self, index)


def cache(dataset, *args, **kwargs):
    return cachedata.CachedDataset(dataset, *args, **{"progress": False, "num_workers": 0, **kwargs})


def loader(dataset, *args, **kwargs):
    return cachedata.DataLoader(dataset, *args, **{"device": "cpu", **kwargs})


def forking(workers):
    """Return a loader's options for workers that inherit what a test has patched or defined."""
    context = multiprocessing.get_context("fork") if workers else None
    return {"num_workers": workers, "multiprocessing_context": context}


def pixels(height, width, channels, seed=0):
    """Noise in which many values are 0 or 255, so that bicubic overshoots."""
    values = np.random.default_rng(seed).integers(-100, 356, (height, width, channels))
    return values.clip(0, 255).astype(np.uint8)


def as_kind(array, kind):
    if kind == "pil":
        return Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array)
    if kind == "array":
        return array
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    return {"hwc": tensor, "chw": tensor.contiguous(), "float": tensor.contiguous() / 255}[kind]


def pictures(count=12, size=(12, 14), kind="pil", channels=3):
    return [as_kind(pixels(*size, channels, seed), kind) for seed in range(count)]


def key_points(data, size):
    """Before torchvision 0.23 there are none."""
    return tv_tensors.KeyPoints(data, canvas_size=size) if HAS_KEY_POINTS else "no key points"


def write_image_folder(root, count=24):
    for index in range(count):
        (root / f"class{index % 3}").mkdir(exist_ok=True)
        picture = as_kind(pixels(40 + index, 70 - index, 1 if index == 5 else 3, index), "pil")
        picture.save(root / f"class{index % 3}" / f"{index:03}.jpg")
    return root


def augmentation(module=v1):
    return module.Compose(
        [
            module.RandomCrop(10, padding=2),
            module.RandomHorizontalFlip(),
            module.ToTensor(),
            module.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
        ]
    )


def as_written(step):
    """A hook keeps a step from being batched."""
    step.register_forward_hook(_ignore)
    return step


def _ignore(*_):
    pass


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def next_draws():
    return torch.rand(1).item(), random.random(), np.random.standard_normal()


def assert_same(actual, expected, tolerance=0):
    """Equal in structure, types and values."""
    if isinstance(expected, Image.Image):
        assert (actual.mode, actual.size) == (expected.mode, expected.size)
        assert actual.getpalette() == expected.getpalette()
        np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), 0, tolerance)
        return
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        later = [] if HAS_KEY_POINTS else ["clamping_mode"]  # In boxes that a later torchvision has stored.
        assert {name: value for name, value in vars(actual).items() if name not in later} == vars(expected)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, tolerance)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected), tolerance)
    else:
        assert repr(actual) == repr(expected)


def assert_same_samples(cached, dataset, indices=None):
    """Promise 1."""
    assert len(cached) == len(dataset)
    for index in indices or range(len(dataset)):
        seed_all(1000 + index)
        expected = dataset[index], next_draws()
        seed_all(1000 + index)
        assert_same((cached[index], next_draws()), expected)


def run_python(*arguments, timeout=240, cwd=None, **environment):
    """It can import the tests' modules and this tree's package, since conftest sets PYTHONPATH."""
    environment = {**os.environ, **environment}
    command = [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout)


sides = st.integers(1, 24)
sizes = st.tuples(sides, sides)
modules = st.sampled_from([v1, v2])
margins = st.integers(0, 12)
paddings = margins | st.tuples(margins, margins) | st.tuples(margins, margins, margins, margins)
padding_modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
interpolations = st.sampled_from(
    [InterpolationMode(name) for name in ("bilinear", "bicubic", "nearest", "nearest-exact")]
)


def moves(module, fills=(0, 1)):
    """Steps that only move pixels."""
    fills = st.sampled_from(fills)
    return st.one_of(
        st.builds(module.RandomCrop, sizes, st.none() | paddings, st.just(True), fills, padding_modes),
        st.builds(module.RandomCrop, st.tuples(st.integers(1, 5), st.integers(1, 5)), st.none() | paddings),
        st.builds(module.CenterCrop, sizes),
        st.builds(module.Pad, paddings, fills, padding_modes),
        st.builds(module.RandomHorizontalFlip, st.sampled_from([0.5, 0.8])),
        st.builds(module.RandomVerticalFlip),
    )


def resizes(module):
    # Torch's antialiased resize is wrong for outputs one pixel wide: every row repeats the first.
    sides = st.integers(2, 24)
    sizes = st.tuples(st.integers(1, 24), sides)
    scales = st.sampled_from([(0.08, 1.0), (0.6, 0.9), (0.9, 2.0)])
    return st.one_of(
        st.builds(module.Resize, sides | sizes, interpolations),
        st.builds(module.Resize, st.integers(8, 15), interpolations, st.integers(16, 20)),
        st.builds(module.RandomResizedCrop, sizes, scales, interpolation=interpolations),
    )


def tail(module, kind, channels):
    """The steps from `kind` to a normalized float tensor."""
    normalize = module.Normalize(
        [0.485, 0.456, 0.406, 0.5, 0.1][:channels], [0.229, 0.224, 0.225, 1, 2][:channels]
    )
    if module is v2:
        return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalize]
    return [v1.ToTensor() if kind in ("pil", "array") else v1.ConvertImageDtype(torch.float32), normalize]
