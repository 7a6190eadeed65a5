"""`only=`: the loading method is cached, and the rest of `__getitem__` runs as written."""

import pickle
import random
from collections import deque

import numpy as np
import pytest
import torch
from torchvision import datasets

from cachedata import CacheError, CacheWarning
from tests.support.common import assert_same_samples, augmentation, cache, loader

LOADS = deque()


class Mosaic(torch.utils.data.Dataset):
    def __init__(self):
        self.epoch, self.side = 0, 4

    def __len__(self):
        return 20

    def load(self, index):
        LOADS.append(index)
        return np.full((self.side, self.side), float(index))

    def __getitem__(self, index):
        image = self.load(index)
        image[:2] = self.load(random.randrange(len(self)))[:2] + self.epoch
        return image + np.random.rand()


class Pairs(Mosaic):
    def load(self, path, *, mask=False):
        LOADS.append(path)
        return torch.full((3,), len(path) + mask)

    def __getitem__(self, index):
        return self.load("x" * index).add_(random.randrange(99)), self.load("y" * (index % 3), mask=True)


@pytest.mark.parametrize("backend", ["memory", "lmdb", "zarr"])
@pytest.mark.parametrize("cls", [Mosaic, Pairs])
def test_the_method_is_not_run_again_and_the_rest_always_is(cls, backend, tmp_path):
    dataset = cls()
    cached = cache(dataset, only="load", backend=backend, path=None if backend == "memory" else tmp_path)
    assert (cached.explain().cached, cached.explain().live) == (["load"], ["__getitem__"])
    dataset.epoch = 3
    assert_same_samples(cached, dataset)
    assert_same_samples(pickle.loads(pickle.dumps(cached)), dataset)
    LOADS.clear()
    first, second = (repr(list(loader(cached, 20))) for _ in range(2))
    assert first != second
    assert not LOADS


def test_what_the_method_reads_is_watched(capsys):
    cached = cache(dataset := Mosaic(), only="load")
    dataset.side = 5
    assert next(iter(loader(cached, 20, num_workers=1))).shape == (20, 5, 5)
    assert ": dataset.side has changed" in capsys.readouterr().err
    cached.epoch = 1
    assert cached._found
    dataset.side = 6
    assert next(iter(loader(cached, 20))).shape == (20, 6, 6)


def test_a_folders_loader_and_a_new_transform(folder):
    cached = cache(datasets.ImageFolder(folder), only="loader")
    cached.transform = transform = augmentation()
    assert cached._found
    assert_same_samples(cached, datasets.ImageFolder(folder, transform))


class Drawing(Mosaic):
    def load(self, index):
        return super().load(index) + random.random()


class Noting(Mosaic):
    def load(self, index):
        self.latest = index
        return index

    def __getitem__(self, index):
        return self.load(index), self.latest


@pytest.mark.parametrize(
    ("cls", "cause"), [(Drawing, "in `load`, its own code draws"), (Noting, "is not run")]
)
def test_a_method_that_does_more_than_load_runs_uncached(cls, cause):
    with pytest.warns(CacheWarning, match=cause):
        cached = cache(cls(), only="load")
    assert_same_samples(cached, cls())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "lode"}, "does not name a loading method of Mosaic"),
        ({"only": Mosaic.load}, "does not name"),
        ({"only": "__len__", "on_error": "skip"}, "cannot skip"),
        ({"only": "__add__"}, "nothing to cache"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(CacheError, match=message):
        cache(Mosaic(), **options)


def test_an_attribute_that_is_set_for_the_method():
    class MultiScale(Mosaic):
        def __getitem__(self, index):
            self.side = 8 if random.random() < 1e-6 else 4
            return self.load(index)

    with pytest.warns(CacheWarning, match="sets `side` for `load` to read"):
        cache(MultiScale(), only="load")


@pytest.mark.parametrize("by_update", [False, True])
def test_an_item_that_is_set_for_the_method(by_update):
    class Configured(Mosaic):
        def load(self, index):
            return np.zeros(self.config["side"])

        def __getitem__(self, index):
            self.config["side"] = 8 if random.random() < 1e-6 else 4
            return self.load(index)

    class Updated(Configured):
        def __getitem__(self, index):
            self.config.update(side=8 if random.random() < 1e-6 else 4)
            return self.load(index)

    if by_update:
        del Configured.__getitem__
    dataset = Updated() if by_update else Configured()
    dataset.config = {"side": 4}
    with pytest.warns(CacheWarning, match="sets `config` for `load` to read"):
        cache(dataset, only="load")


class Damaged(Mosaic):
    def load(self, name):
        if int(name) == 7:
            raise OSError("truncated")
        return super().load(int(name))


@pytest.mark.parametrize(("key", "on_disk"), [(int, False), (str, False), (int, True)])
def test_a_dataset_that_passes_over_broken_files_itself(key, on_disk, tmp_path):
    class Forgiving(Damaged):
        def __getitem__(self, index):
            try:
                return self.load(key(index)) + random.random()
            except OSError:
                return self[index + 1]

    cached = cache(Forgiving(), only="load", path=tmp_path if on_disk else None)
    assert_same_samples(cached, Forgiving())
    LOADS.clear()
    assert len(next(iter(loader(cached, 20)))) == 20
    assert not LOADS and not cached.explain().skipped


def test_a_broken_file_that_nothing_catches_stops_the_build():
    class Plain(Damaged):
        def __getitem__(self, index):
            return self.load(index)

    with pytest.raises(CacheError, match="sample 7 failed to load"):
        cache(Plain(), only="load")
