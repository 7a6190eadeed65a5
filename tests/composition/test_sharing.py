"""A cache around a cache, or around a Subset of one, uses its store."""

import pickle

import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CachedDataset, CacheError, deterministic, stochastic
from cachedata.tracing.transformed_dataset import TransformedDataset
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
from tests.support.recorded import Crops, assert_same_batches, recorded, write_photos

FOLD = [7, 2, 9, 3, 11]


def validation():
    return v1.Compose([v1.CenterCrop(8), v1.ToTensor()])


def plain(dataset, transform, fold=FOLD):
    return TransformedDataset(data.Subset(dataset, fold), transform)


def shares(one, other):
    return one._pipeline.store is other._pipeline.store is not None


@pytest.mark.parametrize("where", ["memory", "disk", "opened", "budget"])
def test_folds_and_transforms_use_one_store(where, tmp_path):
    dataset = Listed(pictures())
    options = {"memory": {}, "budget": {"max_bytes": 4000}}.get(where, {"path": tmp_path})
    whole = cache(dataset, **options)
    whole = CachedDataset.open(tmp_path) if where == "opened" else whole
    train, test = (cache(data.Subset(whole, FOLD), each) for each in (augmentation(), validation()))
    assert shares(train, whole) and shares(test, whole)
    assert_same_samples(train, plain(dataset, augmentation()))
    for make in (loader, data.DataLoader):
        assert_same(list(make(test, 2)), list(data.DataLoader(plain(dataset, validation()), 2)))
    own = data.Subset(cache(dataset, augmentation()), FOLD)
    assert_same(*(list(loader(each, 2, shuffle=True, seed=1)) for each in (train, own)))
    assert test.explain().live == ["CenterCrop", "ToTensor"]
    assert (test.explain().computed > 0) == (where == "budget")


SAMPLES = {
    "image alone": lambda self, i: self.transform(self.items[i]),
    "list": lambda self, i: [self.transform(self.items[i]), i],
    "twice": lambda self, i: (self.transform(self.items[i]),) * 2,
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_live_steps_come_before_the_added_ones(kind):
    dataset = Custom(SAMPLES[kind], pictures(), v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor()]))
    added = v1.Compose([v1.RandomVerticalFlip(1), v1.CenterCrop(6)])
    middle = cache(data.Subset(whole := cache(dataset), FOLD), added)
    outer, expected = cache(middle, v1.Pad(1)), TransformedDataset(plain(dataset, added), v1.Pad(1))
    assert shares(outer, whole)
    assert_same_samples(outer, expected)
    assert_same(list(loader(outer, 2)), list(data.DataLoader(expected, 2)))


def test_a_live_step_that_returns_a_tuple():
    dataset = Custom(
        SAMPLES["image alone"], pictures(kind="chw"), stochastic(lambda image: (image, image + 1))
    )
    fold = cache(data.Subset(whole := cache(dataset), FOLD), v1.CenterCrop(4))
    assert shares(fold, whole)
    assert_same(list(loader(fold, 2)), list(data.DataLoader(plain(dataset, v1.CenterCrop(4)), 2)))


@pytest.mark.parametrize("first", [lambda image: image.convert("L"), deterministic(v1.Resize(9))])
def test_a_step_that_is_worth_storing_gets_a_cache_of_its_own(first):
    transform = v1.Compose([first, v1.RandomCrop(8), v1.ToTensor()])
    fold = cache(data.Subset(whole := cache(dataset := Listed(pictures())), FOLD), transform)
    assert not shares(fold, whole) and len(fold.explain().cached) == 1
    assert_same_samples(fold, plain(dataset, transform))


READERS = {
    "ours": lambda fold: loader(fold, 2),
    "our workers": lambda fold: loader(
        fold, 2, num_workers=1, persistent_workers=True, collate_fn=lambda batch: data.default_collate(batch)
    ),
    "stock": lambda fold: data.DataLoader(fold, 2),
    "stock workers": lambda fold: data.DataLoader(fold, 2, num_workers=1),
    "joined": lambda fold: loader(data.ConcatDataset([fold]), 2),
}


@pytest.mark.parametrize("reader", READERS)
def test_changes(reader):
    dataset, indices, transform = Listed(pictures()), list(FOLD), validation()
    fold = cache(data.Subset(whole := cache(dataset), indices), transform)
    batches, expected = READERS[reader](fold), data.DataLoader(plain(dataset, transform, indices), 2)
    for change in (
        lambda: None,
        lambda: dataset.items.reverse(),
        lambda: indices.reverse(),
        lambda: transform.transforms.insert(0, v1.RandomVerticalFlip(1)),
        lambda: setattr(transform.transforms[1], "size", (5, 5)),
    ):
        change()
        assert_same(list(batches), list(expected))
    assert len(fold) == len(FOLD) and shares(fold, whole)


def test_assigning_a_transform_leaves_the_others_alone():
    whole = cache(dataset := Listed(pictures()))
    one, other = (cache(data.Subset(whole, FOLD), validation()) for _ in range(2))
    one.transform = v1.PILToTensor()
    assert shares(one, whole)
    assert_same_samples(one, plain(dataset, v1.PILToTensor()))
    assert_same_samples(pickle.loads(pickle.dumps(other)), plain(dataset, validation()))


def test_errors():
    whole = cache(Listed(pictures()))
    with pytest.raises(CacheError, match="failed in RandomCrop"):
        cache(data.Subset(whole, FOLD), v1.RandomCrop(99))
    with pytest.raises(CacheError, match="sample 1"):
        cache(data.Subset(whole, [0, 99]), validation())
    with pytest.raises(IndexError):
        cache(data.Subset(whole, torch.tensor(FOLD)), validation())[len(FOLD)]


@pytest.fixture
def crops(tmp_path):
    (tmp_path / "data").mkdir()
    return Crops(write_photos(tmp_path / "data", 12, size=(110, 130)), side=100)


@pytest.mark.parametrize("on_disk", [False, True])
def test_folds_use_the_cache_of_the_recorded_route(crops, on_disk, tmp_path, decodes):
    whole = recorded(crops, **({"path": tmp_path / "root"} if on_disk else {}))
    indices, transform, nbytes = list(FOLD), v1.Compose([v1.RandomCrop(8)]), whole.explain().nbytes
    fold = recorded(data.Subset(whole, indices), transform=transform)
    inner = recorded(data.Subset(fold, [3, 1]))
    assert inner._pipeline.recorder.results is whole._pipeline.recorder.results
    assert (fold.explain().path, fold.explain().nbytes) == (whole.explain().path, nbytes)
    decodes.clear()
    ours = [list(loader(fold, 2, seed=1, num_workers=workers)) for workers in (0, 1)]
    inner[0], fold.__getitems__([0, 1])
    assert not decodes and torch.cat([labels for _, labels in ours[0]]).tolist() == FOLD
    assert_same(*ours)
    expected = plain(crops, transform, indices)
    for change in (lambda: None, indices.reverse, lambda: transform.transforms.append(v1.Pad(1))):
        change()
        assert_same_samples(fold, expected)
        assert_same_batches(inner, data.Subset(expected, [3, 1]))
    whole.side = 9
    assert_same_samples(pickle.loads(pickle.dumps(fold)), plain(Crops(crops.paths, 9), transform, indices))


def test_a_recorded_cache_inside_another_is_read_through_the_outer_one(crops, decodes):
    outer = recorded(data.ConcatDataset([recorded(crops, max_bytes=0)]))
    decodes.clear()
    list(loader(outer, 4)), outer[3]
    assert not decodes
    assert_same_batches(outer, crops)
