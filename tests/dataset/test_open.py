"""CachedDataset.open, and the caches that earlier releases wrote."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata import CachedDataset, CacheError
from cachedata.cli import main
from tests.golden.fixtures.make import Samples
from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
)
from tests.support.disk import both_backends, folder_of, lasting, needs, snapshot

FIXTURES = Path(__file__).parents[1] / "golden" / "fixtures"


@both_backends
def test_training_from_a_cache_whose_source_is_gone(tmp_path, folder, kind, capsys):
    stored = [v1.Resize(20), v1.PILToTensor()]
    rest = [v1.RandomCrop(9), v1.ConvertImageDtype(torch.float32)]
    copy = shutil.copytree(folder, tmp_path / "images")
    cached = lasting(ImageFolder(copy, v1.Compose([*stored, *rest])), tmp_path / "root", kind)
    shutil.rmtree(copy)

    opened = CachedDataset.open(tmp_path / "root")
    assert "belong in transform=: RandomCrop, ConvertImageDtype" in capsys.readouterr().err
    assert_same_samples(opened, ImageFolder(folder, v1.Compose(stored)))
    explanation = opened.explain()
    assert (explanation.cached, explanation.live) == (["Resize", "PILToTensor"], [])
    assert explanation.not_stored == ["RandomCrop", "ConvertImageDtype"]
    assert opened.classes == ["class0", "class1", "class2"]
    assert not hasattr(opened, "samples")

    opened = CachedDataset.open(str(folder_of(cached)), v1.Compose(rest))
    assert capsys.readouterr().err == ""
    assert_same_samples(opened, ImageFolder(folder, v1.Compose([*stored, *rest])))
    assert "per sample" not in str(opened.explain())
    first, second = (next(iter(loader(opened, 24)))[0] for _ in range(2))
    assert first.shape == (24, 3, 9, 9)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("workers", [0, 2])
def test_any_transform_runs_live_and_can_be_replaced(tmp_path, workers):
    lasting(Listed(pictures(), augmentation()), tmp_path)
    before = snapshot(tmp_path)
    opened = CachedDataset.open(tmp_path)
    opened.transform = steps = v1.Compose([v1.Grayscale(), v1.CenterCrop(5), v1.ToTensor()])
    assert opened.transform is steps
    assert opened.explain().live == ["Grayscale", "CenterCrop", "ToTensor"]
    assert_same(
        list(loader(opened, 5, num_workers=workers)), list(data.DataLoader(Listed(pictures(), steps), 5))
    )
    assert snapshot(tmp_path) == before


def by_keyword(self, index):
    result = self.transform(image=self.items[index], mask=index)
    return result["image"], result["mask"]


def unpacks(self, index):
    image, target = self.transform(self.items[index], shared := {"n": index})
    return image, target, shared


def draws(result):
    return lambda *args, **kwargs: (torch.rand(1), result(*args, **kwargs))[1]


@pytest.mark.parametrize(
    ("getitem", "nothing"),
    [
        (by_keyword, lambda **kwargs: kwargs),
        (unpacks, lambda *args: args),
        (lambda self, i: self.transform(self.items[i], i), lambda *args: args),
        (lambda self, i: (self.transform(self.items[i], strength=2), i), lambda image, strength: image),
        (lambda self, i: self.transform({"x": self.items[i]})["x"], lambda sample: sample),
        (lambda self, i: [self.transform(self.items[i]) for _ in "ab"], lambda image: image),
        (lambda self, i: self.transform(self.transform(self.items[i])), lambda image: image),
    ],
)
def test_a_live_steps_input_stands_for_its_result(tmp_path, getitem, nothing):
    lasting(Custom(getitem, pictures(), draws(nothing)), tmp_path)
    truth = Custom(getitem, pictures(), nothing)
    assert_same_samples(CachedDataset.open(tmp_path), truth)
    assert_same_samples(CachedDataset.open(tmp_path, v2.RandomInvert()), cache(truth, v2.RandomInvert()))


def test_a_sample_made_of_a_live_steps_parts(tmp_path):
    steps = v1.Compose([v1.RandomInvert(), v1.FiveCrop(4)])
    lasting(Custom(lambda self, i: self.transform(self.items[i])[4], pictures(), steps), tmp_path)
    with pytest.raises(CacheError, match="cannot be read without its source"):
        CachedDataset.open(tmp_path)


def test_mistakes(tmp_path):
    for place, message in ((tmp_path / "absent", "no folder"), (tmp_path, "no cache in")):
        with pytest.raises(CacheError, match=message):
            CachedDataset.open(place)
    lasting(range(3), tmp_path)
    with pytest.raises(CacheError, match="Compose"):
        CachedDataset.open(tmp_path, [abs])
    with pytest.raises(CacheError, match="failed in len"):
        CachedDataset.open(tmp_path, len)
    with pytest.raises(TypeError, match="whole numbers"):
        CachedDataset.open(tmp_path)[1:]
    with pytest.raises(CacheError, match="one cache's folder"):
        lasting(range(3), next(tmp_path.iterdir()))
    lasting(range(4), tmp_path)
    with pytest.raises(CacheError, match="holds 2 caches"):
        CachedDataset.open(tmp_path)


@pytest.mark.parametrize("name", ["1-lmdb", "1-zarr", pytest.param("1-zstd", marks=needs("numcodecs"))])
def test_every_released_format_opens(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "fixtures.make", sys.modules[Samples.__module__])  # Its name then.
    before = snapshot(FIXTURES / name)
    opened = CachedDataset.open(FIXTURES / name)
    assert_same_samples(opened, data.Subset(Samples(), [0, 1, 2, *range(4, 10)]))
    assert [entry.index for entry in opened.explain().skipped] == [3]
    assert (opened.classes, opened.explain().not_stored) == (["even", "odd"], ["RandomHorizontalFlip"])
    assert main(["verify", str(FIXTURES / name)]) == 0
    assert snapshot(FIXTURES / name) == before


@pytest.mark.parametrize(
    "labels",
    [
        {"targets": [2, 0, 1], "class_to_idx": {"b": 0, "ä": 1}, "classes": [3, 8]},
        {"targets": torch.tensor([1.5, 0, 1]), "class_to_idx": {7: 0}, "classes": np.arange(2, dtype="u1")},
        {"targets": [[0, 1], [1, 1], [0, 0]], "classes": np.array(["x", "yz"])},
        {"targets": ("a", "bc", "")},
    ],
)
def test_an_opened_cache_has_the_labels(tmp_path, labels):
    dataset = Listed([1, 2, 3])
    vars(dataset).update(labels)
    lasting(dataset, tmp_path)
    opened = CachedDataset.open(tmp_path)
    names = "targets", "class_to_idx", "classes"
    assert_same({name: getattr(opened, name) for name in names if hasattr(opened, name)}, labels)


@pytest.mark.parametrize("targets", [[1, 2], [1, "a", 2], [[1], [2, 3], []], [{}, {}, {}], [1, None, 2]])
def test_targets_that_would_come_back_changed_are_left_out(tmp_path, targets):
    dataset = Listed([1, 2, 3])
    dataset.targets = targets
    lasting(dataset, tmp_path)
    assert not hasattr(CachedDataset.open(tmp_path), "targets")


def test_the_targets_of_skipped_samples_are_left_out(tmp_path):
    dataset = Listed(["5", "broken", "7"], int)
    dataset.targets = [50, 60, 70]
    lasting(dataset, tmp_path, on_error="skip")
    assert CachedDataset.open(tmp_path).targets == [50, 70]
