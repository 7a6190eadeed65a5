"""Which datasets are split, and which take the recorded route: from the start, or once they have changed."""

import functools
import random
import warnings
from collections import deque
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CacheWarning
from cachedata.dataset import spot_check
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
from tests.support.recorded import write_photos


@pytest.fixture
def paths(tmp_path):
    return write_photos(tmp_path, 12, ".png")


def ordinary(self, index):
    with open(self.items[index], "rb") as file:
        image = Image.open(file).convert("RGB")
    return self.transform(image), index


def forgiving_of_files(self, index):
    try:
        image = Image.open(self.items[index]).convert("RGB")
    except OSError:
        image = None
    if image is None:
        return self[index + 1]
    with open(self.items[index], "rb"):
        return self.transform(image), index


def remembering(self, index):
    if index not in self.memo:
        self.memo[index] = Image.open(self.items[index]).convert("RGB")
    return self.transform(self.memo[index]), index


def forgiving_of_steps(self, index):
    try:
        with open(self.items[index], "rb") as file:
            return self.transform(Image.open(file).convert("RGB")), index
    except ValueError:
        return self[index + 1]


def parsing(self, index):
    return ordinary(self, index)[0], eval("[1, 2]")


def turn(image):
    return image.rotate(180 * (random.random() < 0.5))


@pytest.mark.parametrize(
    ("getitem", "own_step", "route"),
    [
        (ordinary, True, "split"),
        (forgiving_of_files, True, "split"),
        (remembering, True, "split"),
        (forgiving_of_steps, False, "split"),
        (forgiving_of_steps, True, "recorded"),
        (parsing, False, "recorded"),
    ],
)
def test_handwritten_datasets(paths, getitem, own_step, route):
    dataset = Custom(getitem, paths, v1.Compose([turn] * own_step + [augmentation()]))
    dataset.memo = {}
    cached = cache(dataset)
    assert len(list(loader(cached, 4))) == 3
    assert cached.explain().route == route
    assert route == "recorded" or "ToTensor batched" in " ".join(str(cached.explain()).split())
    assert_same_samples(cached, dataset, [1, 0])


@pytest.mark.parametrize("by_file", [False, True])
def test_reading_the_dataset_itself_fills_its_memo_and_costs_no_rebuild(paths, by_file):
    def getitem(self, index):
        key = self.items[index] if by_file else index
        return self.transform(self.memo.setdefault(key, Image.open(self.items[index]).convert("RGB")))

    dataset = Custom(getitem, paths, augmentation())
    dataset.memo = {}
    pipeline = (cached := cache(dataset))._for_epoch()
    for index in (7, 2, 9):
        dataset[index]
        assert cached._for_epoch() is pipeline
    dataset.memo[paths[2] if by_file else 2].paste(0, (0, 0, 99, 99))
    cached._for_epoch()
    assert_same_samples(cached, dataset, [2])


@pytest.mark.parametrize("by_path", [True, False])
def test_a_split_that_would_store_only_names(paths, by_path):
    def load(name):
        return turn(Image.open(name if by_path else f"{paths[0].parent}/{name}.png").convert("RGB"))

    dataset = Listed(paths if by_path else range(12), v1.Compose([load, augmentation()]))
    cached = cache(dataset)
    assert cached.explain().route == "recorded" and "its files are read by `load`" in str(cached.explain())
    assert_same_samples(cached, dataset)


@pytest.mark.parametrize("computes", [False, True])
def test_a_split_that_would_only_copy_large_arrays(computes):
    def getitem(self, index):
        return self.transform(np.sqrt(self.items[index]) if computes else self.items[index])

    dataset = Custom(getitem, np.ones((2, 1 << 19)), lambda volume: volume[random.randrange(9) :][:4] * 2)
    with nullcontext() if computes else pytest.warns(CacheWarning, match="in memory already"):
        assert cache(dataset).explain().route == ("split" if computes else "plain")


def scaled(self, index):
    return self.transform(Image.open(self.items[index]).convert("RGB")), self.scale


def test_a_setting_that_changes_in_each_epoch_ends_the_rebuilds(paths, capsys):
    dataset = Custom(scaled, paths, augmentation())
    dataset.scale = 0
    batches = loader(cached := cache(dataset), 12)
    for dataset.scale in range(7):
        assert next(iter(batches))[1].tolist() == [dataset.scale] * 12
    cached.transform = v1.Compose([v1.CenterCrop(4), v1.ToTensor()])
    assert next(iter(batches))[0].shape == (12, 3, 4, 4) and cached.explain().route == "recorded"
    assert capsys.readouterr().err.count("keeps changing") == 1


@pytest.mark.parametrize("through_wrapper", [False, True])
def test_switching_between_a_training_and_a_validation_transform(folder, through_wrapper):
    transforms = augmentation(), v1.Compose([v1.Resize(9), v1.CenterCrop(8), v1.ToTensor()])
    cached = cache(dataset := ImageFolder(folder, transforms[0]))
    for epoch in range(6):
        (cached if through_wrapper else dataset).transform = transforms[epoch % 2]
        assert next(iter(loader(cached, 24)))[0].shape[-1] == (10, 8)[epoch % 2]
    assert cached.explain().route == "recorded"
    assert_same_samples(cached, ImageFolder(folder, transforms[1]))


def in_a_dict():
    memo = {}
    return lambda path: memo.setdefault(path, np.array(Image.open(path)))


def in_an_lru_cache(size):
    return functools.lru_cache(size)(lambda path: np.array(Image.open(path)))


@pytest.mark.parametrize("make", [in_a_dict, lambda: in_an_lru_cache(None), lambda: in_an_lru_cache(99)])
def test_a_memo_outside_the_dataset(paths, make, monkeypatch):
    """Our own reads for either dataset fill it, which is no change. An edit is one."""
    monkeypatch.setattr(spot_check, "_SHARE", 1000)
    monkeypatch.setattr(spot_check, "_ONE_IN", 2)
    load = make()
    parts = [Custom(lambda self, i: int(load(self.items[i])[0, 0, 0]), part) for part in (paths, paths[::-1])]
    caches = [cache(part, num_workers=1) for part in parts]
    for cached in caches * 2:
        list(loader(cached, 12))
    assert [cached.explain().route for cached in caches] == ["split"] * 2
    load(paths[7])[0, 0, 0] ^= 1
    with warnings.catch_warnings(action="ignore", category=CacheWarning):
        for cached, part in zip(caches, parts, strict=True):
            assert next(iter(loader(cached, 12))).tolist() == list(part)


def test_two_datasets_with_one_lru_cache_add_no_cache_in_a_second_run(paths, tmp_path_factory):
    root = tmp_path_factory.mktemp("caches")

    def run():
        load = functools.cache(lambda path: Image.open(path).convert("RGB"))
        parts = [Custom(lambda self, i: load(self.items[i]), part) for part in (paths[:6], paths[6:])]
        caches = [cache(part, path=root, num_workers=0) for part in parts]
        assert_same([caches[0][0], caches[1][0]], [Image.open(path).convert("RGB") for path in paths[::6]])
        return [(cached.explain().route, cached.explain().path) for cached in caches]

    assert (first := run()) == run() and [route for route, _ in first] == ["split"] * 2


def test_a_none_inside_a_result_is_answered_by_the_dataset():
    def reject(value):
        return {"x": None if value == 21 and random.random() < 0.5 else value}

    def getitem(self, index):
        result = self.transform(index)
        return -1 if result["x"] is None else result["x"]

    cached = cache(
        dataset := Custom(getitem, range(30), v1.Compose([lambda x: x + 0 * random.randrange(2), reject]))
    )
    assert_same_samples(cached, dataset, [20, 21, 21])
    assert set(next(iter(loader(cached, 40, sampler=[21] * 40, seed=0))).tolist()) == {21, -1}


def test_a_rare_refusal_gets_the_datasets_answer_every_time():
    refusals = deque()

    def refuse(value):
        if (draw := random.random()) < 0.002:
            refusals.append(draw)
            raise ValueError
        return value

    def getitem(self, index):
        try:
            return self.transform(index)
        except ValueError:
            return -1

    cached = cache(Custom(getitem, range(4), refuse))
    refusals.clear()
    (values,) = loader(cached, 4000, sampler=[1] * 4000, seed=0)
    assert (values == -1).sum() == len(set(refusals)) > 2


def test_two_steps_that_pass_each_other_state_around_a_batched_one():
    state = {}

    def shift(image):
        state["by"] = random.randrange(1, 99)
        return image + state["by"]

    def undo(image):
        return image - state["by"]

    dataset = Listed(pictures(kind="chw"), v1.Compose([shift, v1.RandomHorizontalFlip(1), undo]))
    assert_same(next(iter(loader(cache(dataset), 12)))[0], torch.stack(dataset.items).flip(3))
    apart = Listed(pictures(), v1.Compose([turn, v1.RandomHorizontalFlip(), lambda image: turn(image)]))
    assert "RandomHorizontalFlip batched" in " ".join(str(cache(apart).explain()).split())
