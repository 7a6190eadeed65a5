"""quality=: photographs have the pixels that PIL gives after saving them so, and all else is exact."""

from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata import CacheError
from tests.support.common import Custom, Listed, assert_same, assert_same_samples, cache
from tests.support.disk import lasting
from tests.support.jpegs import epoch, jpeg_of, photo, training

pytestmark = pytest.mark.usefixtures("one_probe")


def lossy(image, quality=90):
    return Image.open(BytesIO(jpeg_of(image, quality=quality)))


def labels(seed=0, classes=150):
    blocks = np.random.default_rng(seed).integers(0, classes, (16, 20), np.uint8)
    return blocks.repeat(3, 0).repeat(3, 1)


@pytest.mark.parametrize("kind", ["memory", "lmdb"])
def test_photographs_are_downscaled_and_then_encoded(photos, tmp_path, kind):
    dataset, options = ImageFolder(photos, training()), {"short_side": 64, "quality": 90}
    cached = lasting(dataset, tmp_path, kind, **options)
    assert_same_samples(cached, ImageFolder(photos, v1.Compose([v1.Resize(64), lossy, training()])))
    explanation = cached.explain()
    assert (explanation.quality, explanation.encoded) == (90, len(dataset))
    assert "quality=90: photographs are stored re-encoded" in str(explanation)
    partial = cache(dataset, max_bytes=30_000, **options)
    assert 0 < partial.explain().computed < len(dataset)
    assert_same(epoch(partial), epoch(cached))


def test_it_is_in_the_fingerprint(photos, tmp_path, capsys):
    dataset = ImageFolder(photos, training())
    assert [cache(dataset, path=tmp_path, quality=q)._found for q in (90, 90, 80)] == [False, True, False]
    assert ": quality" in capsys.readouterr().err
    assert_same_samples(cache(dataset, path=tmp_path), dataset)


MASKS = {
    "typed": lambda image, mask: (image, tv_tensors.Mask(mask[None])),
    "plain": lambda image, mask: (image, Image.fromarray(mask)),
    "array": lambda image, mask: (image, mask),
    "palette": lambda image, mask: (image, Image.fromarray(mask).convert("P")),
    "colours": lambda image, mask: (image, np.dstack([mask, 255 - mask, mask // 2])),
    "named": lambda image, mask: (image, {"panoptic_mask": np.array(photo(48, 60, 9))}),
    "depth": lambda image, mask: (image, {"depth": photo(48, 60, 9).convert("L")}),
    "tensor": lambda image, mask: (image, torch.from_numpy(mask)[None]),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("order", [1, -1])
def test_masks_are_never_lossy(kind, order):
    image, mask = MASKS[kind](photo(48, 60), labels())
    assert_same(cache([(image, mask)[::order]], quality=90)[0], (lossy(image), mask)[::order])


@pytest.mark.parametrize("channels", [1, 3])
def test_a_map_of_very_many_labels_is_exact(channels):
    mask = np.random.default_rng(0).integers(0, 256, (30, 40, channels), np.uint8).repeat(3, 0).repeat(3, 1)
    for sample in (mask, {"images": [np.zeros((90, 120), np.float32), mask]}):
        assert_same(cache([sample], quality=90)[0], sample)


def test_a_mask_is_known_by_its_transform_and_by_where_it_lands():
    def getitem(self, index):
        first, second, third = self.items[index]
        return self.transform(first), self.target_transform(second), {"mask": self.transform(third)}

    items = [photo(48, 60, seed) for seed in range(3)]
    dataset, truth = (
        Custom(getitem, [each], v1.RandomCrop(40)) for each in (items, [lossy(items[0]), *items[1:]])
    )
    dataset.target_transform = truth.target_transform = v1.RandomCrop(30)
    assert_same_samples(cache(dataset, quality=90), truth)


def test_a_joint_transform():
    def getitem(self, index):
        image, mask = self.transform(*self.items[index])
        return {"mask": mask, "image": image}

    mask, crop = tv_tensors.Mask(labels()), v2.RandomCrop(40)
    dataset, truth = (
        Custom(getitem, [(image, mask)], crop) for image in (photo(48, 60), lossy(photo(48, 60)))
    )
    assert_same_samples(cache(dataset, quality=90), truth)


def test_a_lone_picture_is_lossy_unless_it_looks_like_labels():
    grey, planes = photo(48, 60).convert("L"), v1.PILToTensor()(photo(48, 60)).contiguous()
    cached = cache([grey, planes, labels(classes=21)], quality=90)
    assert_same(list(cached), [lossy(grey), v1.PILToTensor()(lossy(photo(48, 60))), labels(classes=21)])
    assert cached.explain().encoded == 2


def test_uses_that_make_no_sense():
    for wrong in (0, 101, 0.9, "90", True):
        with pytest.raises(CacheError, match="from 1 to 100"):
            cache(range(3), quality=wrong)
    with pytest.raises(CacheError, match="that of JPEG"):
        cache(range(3), quality=90, compression="zstd")
    with pytest.raises(CacheError, match="cannot be used with only="):
        cache(Listed([1]), quality=90, only="load")
