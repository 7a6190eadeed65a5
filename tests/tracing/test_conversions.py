"""A dataset that casts a random transform's result, or moves its axes, is split all the same."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1

from cachedata import CachedDataset, CacheWarning
from cachedata.records.conversions import is_allowed
from tests.support.common import Custom, assert_same, assert_same_samples, cache, loader, pictures

pytestmark = pytest.mark.usefixtures("one_probe")


def converting(convert, last=None):
    steps = v1.Compose([v1.RandomHorizontalFlip(1), last or v1.PILToTensor()])
    return Custom(lambda self, index: convert(self.transform(self.items[index])), pictures(6), steps)


@pytest.mark.parametrize(
    ("convert", "last"),
    [
        (lambda x: (x.long(), x.bool(), x.byte(), x), None),
        (lambda x: (x.to(torch.float16), x.type(torch.int32)), None),
        (lambda x: x.permute((1, 2, 0)).contiguous().double() / 255, None),
        (lambda x: x.unsqueeze(0).transpose(-1, 1).squeeze()[2], None),
        (lambda x: (x.astype(np.float32) / 255.0, x.astype("int64"), x.astype(np.dtype("bool"))), np.array),
        (lambda x: torch.tensor(x.astype(np.uint8).transpose(2, 0, 1)).float(), np.array),
        (lambda x: (torch.from_numpy(x).long(), torch.tensor(x), x, torch.tensor(3)), np.array),
        (lambda x: torch.as_tensor(np.transpose(x, (2, 0, 1)), dtype=torch.float32) / 255, np.array),
    ],
)
def test_samples_and_batches(convert, last):
    dataset = converting(convert, last)
    cached = cache(dataset)
    assert cached.explain().route == "split"
    assert_same_samples(cached, dataset)
    assert_same(next(iter(loader(cached, 6))), default_collate([dataset[n] for n in range(6)]))


def test_a_cast_shares_no_memory_with_its_source():
    cast, plain = next(iter(loader(cache(converting(lambda x: (x.byte(), x))), 6)))
    assert cast.data_ptr() != plain.data_ptr()


def test_on_disk(tmp_path):
    dataset = converting(lambda x: x.to(torch.float32).unsqueeze(0) / 255)
    cache(dataset, path=tmp_path)
    cached = cache(dataset, path=tmp_path)
    assert cached._found
    assert_same_samples(cached, dataset)
    assert json.loads(next(tmp_path.rglob("manifest.json")).read_text())["format"] == 3
    assert_same(CachedDataset.open(cached.explain().path)[0], dataset.items[0])


def test_a_cache_can_name_no_other_call():
    assert is_allowed("to", ["int64"])
    calls = ("tofile", ["name"]), ("to", ["cuda"]), ("long", [1]), ("permute", [[0]]), ("__truediv__", [2])
    assert not any(is_allowed(*call) for call in calls)


def divides_in_place(x):
    same = x
    x /= 255
    return same


@pytest.mark.parametrize(
    "convert",
    [
        divides_in_place,
        lambda x: (x, hasattr(x, "astype")),
        lambda x: x / 2,
        lambda x: torch.as_tensor(x, device="cpu"),
        lambda x: x.to("cpu"),
        lambda x: x.squeeze(dim=0),
    ],
)
def test_other_uses_are_not_put_off(convert):
    dataset = converting(convert, v1.ToTensor())
    with pytest.warns(CacheWarning, match="use the result"):
        assert_same_samples(cache(dataset), dataset)


def test_a_later_call_may_edit_what_was_converted():
    def getitem(self, index):
        image = self.transform(self.items[index])
        return image.double(), self.target_transform(image)

    dataset = converting(None, v1.ToTensor())
    dataset = Custom(getitem, dataset.items, dataset.transform)
    dataset.target_transform = v1.RandomErasing(1, inplace=True)
    with pytest.warns(CacheWarning, match="use the result"):
        assert_same_samples(cache(dataset), dataset)
