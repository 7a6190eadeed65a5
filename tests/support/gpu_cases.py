"""The fixtures, pipelines and comparisons that the tests of the GPU path share."""

import pytest
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support import gpus
from tests.support.common import (
    Listed,
    as_kind,
    as_written,
    assert_same,
    augmentation,
    cache,
    loader,
    pictures,
    pixels,
    tail,
)

LEVEL = 1.01 / 255 / 0.224


@pytest.fixture(params=["late", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    return gpus.Late(monkeypatch) if request.param == "late" else gpus.Real()


@pytest.fixture
def late(monkeypatch):
    return gpus.Late(monkeypatch)


def fetch(gpu, batches):
    """Copy the batches to the host, dropping each while the consumer's stream has yet to read it."""
    copies = [gpu.read(batch) for batch in batches]
    gpu.synchronize()
    return copies


def check(gpu, dataset, *args, tolerance=0, **kwargs):
    ours, theirs = (loader(dataset, *args, seed=3, device=device, **kwargs) for device in (gpu.device, "cpu"))
    assert_same(fetch(gpu, ours), list(theirs), tolerance)


def ragged(count=14, kind="pil"):
    return [as_kind(pixels(30 + 3 * n, 70 - 2 * n, 3, n), kind) for n in range(count)]


def with_tail(*steps):
    return v1.Compose([*steps, *tail(v1, "pil", 3)])


def same_every_time(count, batch_size):
    """Return a sampler that is not torch's own, so that batches are made one by one."""
    return {"batch_sampler": [range(n, n + batch_size) for n in range(0, count, batch_size)]}


PIPELINES = {
    "small": (lambda: Listed(pictures(45), augmentation()), 0),
    "eval": (lambda: Listed(ragged(), with_tail(v1.Resize(20), v1.CenterCrop(16))), 0),
    "train": (
        lambda: Listed(ragged(), with_tail(v1.RandomResizedCrop(16), v1.RandomHorizontalFlip())),
        LEVEL,
    ),
    "bicubic": (lambda: Listed(ragged(), with_tail(v1.RandomResizedCrop(16, interpolation=3))), 2 * LEVEL),
    "nearest": (lambda: Listed(ragged(), with_tail(v1.RandomResizedCrop(16, interpolation=0))), 0),
    "float": (lambda: Listed(ragged(kind="float"), v2.RandomResizedCrop(16)), 1e-5),
    "stored": (lambda: Listed(pictures(kind="float")), 0),
    "python first": (
        lambda: Listed(ragged(), with_tail(as_written(v1.RandomRotation(30)), v1.RandomCrop(16))),
        0,
    ),
    "python last": (
        lambda: Listed(pictures(), v1.Compose([augmentation(), as_written(v1.RandomErasing(1))])),
        0,
    ),
    "no images": (lambda: [(n, float(n)) for n in range(40)], 0),
}


def big_cache():
    return cache(Listed(pictures(40, (100, 100)), with_tail(v1.RandomCrop(10))))
