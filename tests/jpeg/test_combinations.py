"""Encoded and mixed caches under everything else that reads a store. The batches are the raw cache's."""

import gc
import os
import random
import tracemalloc
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import batched, stochastic
from tests.composition.shapes import AsDict
from tests.support import gpu_cases
from tests.support.common import Custom, assert_same, assert_same_samples, cache, loader
from tests.support.jpegs import epoch, jpeg_of, photo, training

pytestmark = pytest.mark.usefixtures("one_probe")
late = gpu_cases.late


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for index in range(10):
        (folder / f"{index}.jpg").write_bytes(jpeg_of(photo(150 + index, 170 - index, index)))
    return sorted(map(str, folder.iterdir()))


def kinds(dataset):
    """Return the raw cache, an encoded one and a mixed one."""
    raw = cache(dataset)
    encoded = cache(dataset, compression="jpeg")
    mixed = cache(dataset, max_bytes=(raw.explain().nbytes + encoded.explain().nbytes) // 2)
    assert 0 < mixed.explain().encoded < encoded.explain().encoded
    return raw, encoded, mixed


def assert_same_epochs(raw, *others):
    for other in others:
        assert_same(epoch(other), epoch(raw))


def opened(self, index):
    return self.transform(Image.open(self.items[index])), index


def test_albumentations(files, late):
    with patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):
        A = pytest.importorskip("albumentations")

    def getitem(self, index):
        image = cv2.cvtColor(cv2.imread(self.items[index]), cv2.COLOR_BGR2RGB)
        return self.transform(image=image, mask=image[..., 0] // 64)

    steps = A.Compose([A.RandomResizedCrop((24, 24)), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()])
    raw, encoded, mixed = kinds(Custom(getitem, files, steps))
    assert "per sample" not in str(encoded.explain())
    assert_same_epochs(raw, encoded, mixed)
    gpu_cases.check(late, mixed, 5, tolerance=gpu_cases.LEVEL)


def test_a_step_whose_pil_calls_are_recorded(files):
    def crop(image):
        left = random.randrange(60)
        return ImageOps.mirror(image.crop((left, 9, left + 70, 90)).resize((24, 24), Image.BILINEAR))

    assert_same_epochs(*kinds(Custom(opened, files, training(stochastic(crop)))))


def test_a_concatenation_and_a_wrapper(photos, late):
    raw, encoded, mixed = kinds(dataset := ImageFolder(photos, training()))
    pairs = [raw, cache(dataset)], [encoded, mixed]
    for wrap in (lambda dataset: dataset, AsDict):
        assert_same_epochs(*(wrap(data.ConcatDataset(each)) for each in pairs))
    gpu_cases.check(late, data.ConcatDataset([encoded, raw]), 6, tolerance=gpu_cases.LEVEL)


def test_a_shared_store(photos):
    assert_same_epochs(
        *(cache(data.Subset(each, [9, 2, 4]), training()) for each in kinds(ImageFolder(photos)))
    )


def test_quality_does_not_share_an_exact_store(files):
    dataset = Custom(opened, files, lambda image: image)
    assert_same_samples(cache(cache(dataset), quality=50), cache(dataset, quality=50))


def test_batched_steps(files):
    def getitem(self, index):
        image = Image.open(self.items[index])
        return self.transform(image), self.features(torch.tensor([index + 0.5]))

    dataset = Custom(getitem, files, training())
    dataset.transform.transforms.append(batched(torch.neg))
    assert_same_epochs(*kinds(Custom(opened, files, dataset.transform)))
    dataset.features = v1.Compose([batched(torch.sqrt)])
    raw, encoded, _ = kinds(dataset)
    assert encoded.explain().encoded == len(files)
    assert_same_epochs(raw, encoded)


def test_monais_crops(files):
    T = pytest.importorskip("monai").transforms

    def getitem(self, index):
        planes = np.array(Image.open(self.items[index])).transpose(2, 0, 1).copy()
        return self.transform({"image": torch.from_numpy(planes)})

    dataset = Custom(getitem, files, T.Compose([T.RandSpatialCropd("image", (16, 16))]))
    raw, encoded, _ = (epoch(each) for each in kinds(dataset))
    assert all(torch.equal(a["image"], b["image"]) for a, b in zip(raw, encoded, strict=True))


def test_at_a_url(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path))
    dataset = ImageFolder(photos, training())
    encoded = cache(dataset, path=f"memory://{tmp_path.name}", compression="jpeg")
    assert encoded.explain().encoded == len(dataset) - 2
    assert_same_epochs(cache(dataset), encoded)


class Loading:
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def load(self, index):
        return Image.open(self.files[index]).convert("RGB")

    def __getitem__(self, index):
        return np.array(self.load(index).rotate(random.randrange(90)))


def test_with_only(files):
    cached = cache(Loading(files), only="load", compression="jpeg")
    assert cached.explain().encoded == len(files)
    assert_same_samples(cached, Loading(files))


def test_epochs_leave_nothing_behind(photos):
    batches = loader(cache(ImageFolder(photos, training()), compression="jpeg"), 6, True)

    def held_after(epochs):
        for _ in range(epochs):
            list(batches)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(2)
    tracemalloc.start()
    try:
        settled = held_after(8)
        assert held_after(16) - settled < 500_000  # An epoch decodes more than that.
    finally:
        tracemalloc.stop()
