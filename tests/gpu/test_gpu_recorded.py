"""Recorded work on the GPU, against the same on the CPU."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional as F

from cachedata.kernels.runner import Runner
from tests.support import gpu_cases
from tests.support.common import loader
from tests.support.gpu_cases import LEVEL, check, fetch
from tests.support.recorded import Program, recorded, write_photos

gpu = gpu_cases.gpu


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), size=(110, 130))


def window(path):
    left = random.randrange(20)
    return Image.open(path).convert("RGB").crop((left, 3, left + 100, 103))


def finished(image):
    return F.normalize(F.to_tensor(image), (0.5, 0.4, 0.3), (0.3, 0.25, 0.224))


def views(path):
    images = (window(path).resize((32, 24), Image.BILINEAR) for _ in range(2))
    return [finished(ImageOps.mirror(image) if random.random() < 0.5 else image) for image in images]


def coloured(path):
    image = ImageEnhance.Color(window(path)).enhance(random.random())
    return finished(image.filter(ImageFilter.GaussianBlur(1.5)) if random.random() < 0.5 else image)


def with_mask(path):
    image = window(path)
    mask = image.getchannel(1).resize((97, 99), Image.NEAREST)
    return {"image": F.to_tensor(image) * 2 - 1, "mask": torch.as_tensor(np.array(mask), dtype=torch.int64)}


def clip(path):
    return torch.stack([finished(window(path)) for _ in range(3)])


def ragged(path):
    return finished(Image.open(path).convert("RGB"))


def padded(images):
    batch = torch.zeros(len(images), 3, 120, 130)
    for image, place in zip(images, batch, strict=True):
        place[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


PROGRAMS = [(views, None), (coloured, None), (with_mask, None), (clip, None), (ragged, padded)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("function", "collate"), PROGRAMS)
def test_one_seed_gives_the_cpus_batches(gpu, photos, function, collate, workers):
    cached = recorded(Program(photos, function))
    check(gpu, cached, 4, True, collate_fn=collate, num_workers=workers, tolerance=LEVEL)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("function", [views, clip])
def test_the_cpu_computes_no_pixel(gpu, photos, monkeypatch, function, workers):
    batches = loader(recorded(Program(photos, function)), 3, device=gpu.device, num_workers=workers)
    monkeypatch.setattr(Runner, "launch", lambda *_: pytest.fail("the CPU's kernels ran"))
    assert len(fetch(gpu, batches)) == 2
