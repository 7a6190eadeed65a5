"""Datasets and steps that keep state: handles, memos, counters and generators made on first use."""

import weakref
from contextlib import nullcontext
from functools import reduce

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheWarning, stochastic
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

ZEROS = [torch.zeros(1)] * 40


class Noise:
    def __init__(self, seed=None, p=1.0, generator=None):
        self.seed, self.p, self.generator = seed, p, generator

    def __call__(self, x):
        self.generator = self.generator or np.random.default_rng(self.seed)
        return x + self.generator.random() * (self.generator.random() < self.p)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_generator_made_on_first_use(seed):
    step = Noise(seed, p=1e-6)
    assert cache(Listed(ZEROS, step)).explain().live == ["Noise"]
    assert step.generator is None
    dataset = Custom(lambda self, i: vars(self).setdefault("noise", Noise(seed, 1e-6))(0), ZEROS)
    with pytest.warns(CacheWarning, match="draws random"):
        cache(dataset)


def test_generators_that_are_in_step_stay_so_in_workers():
    first, second = (Noise(generator=np.random.default_rng(5)) for _ in range(2))
    dataset = Listed(ZEROS, first, lambda _: second(torch.zeros(1)))
    images, masks = map(torch.cat, zip(*loader(cache(dataset), 4, num_workers=2), strict=True))
    assert torch.equal(images, masks)
    assert len(images.unique()) == 40


class Counting:
    calls = 0

    def __init__(self, warm_up):
        self.warm_up = warm_up

    def __call__(self, x):
        self.calls += 1
        return x + torch.rand(1) if self.warm_up and self.calls > self.warm_up else x


@pytest.mark.parametrize(("warm_up", "live"), [(1000, ["Counting"]), (None, [])])
def test_a_counter_keeps_a_step_live_only_if_it_matters(warm_up, live):
    step = Counting(warm_up)
    assert cache(Listed(ZEROS, step)).explain().live == live
    assert step.calls < 1000


@pytest.mark.parametrize("steps", [augmentation(), v1.ToTensor()])
def test_a_memo_in_the_original_stays_empty(steps):
    def getitem(self, index):
        if index not in self.memo:
            self.memo[index] = self.transform(self.items[index])
        return self.memo[index]

    dataset = Custom(getitem, pictures(), steps)
    dataset.memo = {}
    with pytest.warns(CacheWarning):
        cached = cache(dataset)
    assert dataset.memo == {}
    assert_same(cached[3], dataset[3])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_handle_that_can_be_open_only_once(workers):
    class Handle:
        def __init__(self):
            assert not handles
            handles.add(self)

    def getitem(self, index):
        self.handle = self.handle or Handle()
        return self.transform(self.items[index])

    handles = weakref.WeakSet()
    dataset = Custom(getitem, pictures(), augmentation())
    dataset.handle = None
    assert_same_samples(cache(dataset, num_workers=workers), dataset)


@pytest.mark.parametrize("reads_again", [False, True])
def test_a_step_that_edits_its_dict(reads_again):
    def flip(sample):
        if torch.rand(()) < 0.5:
            sample.update(image=-sample["image"], steer=-sample["steer"])
        return sample

    def getitem(self, index):
        sample = {"image": torch.ones(1), "steer": int(index == 23)}
        result = self.transform(sample)
        return result["image"], (sample if reads_again else result)["steer"], index

    dataset = Custom(getitem, ZEROS, flip)
    with pytest.warns(CacheWarning, match="reads an argument again") if reads_again else nullcontext():
        assert_same_samples(cache(dataset), dataset)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_that_decodes_less_of_an_opened_file(folder, workers):
    def shrink(picture):
        picture.thumbnail((8, 8))
        return picture

    steps = v1.Compose([shrink, v1.RandomHorizontalFlip()])
    dataset = Custom(
        lambda self, i: self.transform(Image.open(self.items[i])), sorted(folder.glob("*/*")), steps
    )
    assert_same_samples(cache(dataset, num_workers=workers), dataset)


def sums(x):
    return x - x.mean(), x.square().sum(), x.sqrt().sum()


@pytest.mark.linux  # Elsewhere a build this short stays in one process, with all its threads.
def test_a_sum_whose_last_bit_depends_on_the_thread_count():
    items = list(torch.rand(4, 3, 300, 300, generator=torch.Generator().manual_seed(0)))
    dataset = Listed(items, sums)
    cached = cache(dataset, num_workers=2)
    assert cached.explain().live == []
    assert_same(list(loader(cached, 2)), list(data.DataLoader(dataset, 2, num_workers=1)))
    assert_same_samples(cache(dataset, num_workers=0), dataset)


@pytest.mark.parametrize("parity", [0, 1])
def test_augmentation_for_some_samples_only(parity):
    def getitem(self, index):
        return self.transform(self.augment(self.items[index]) if index % 2 == parity else self.items[index])

    dataset = Custom(getitem, pictures(), v1.Compose([v1.Resize(8), v1.ToTensor()]))
    dataset.augment = v1.RandomVerticalFlip()
    assert_same_samples(cache(dataset), dataset)


@pytest.mark.parametrize(
    ("steps", "live"),
    [
        ([v1.Resize(11), v1.RandomCrop(9), v1.Normalize([1], [2])], ["RandomCrop", "Normalize"]),
        (torch.nn.Sequential(v1.Resize(11), v1.CenterCrop(9)), []),
    ],
)
def test_a_dataset_that_loops_over_its_steps(steps, live):
    def getitem(self, index):
        return reduce(lambda image, step: step(image), self.transform, self.items[index])

    dataset = Custom(getitem, pictures(kind="float"), steps)
    cached = cache(dataset)
    assert cached.explain().live == live
    assert_same_samples(cached, dataset)


def test_a_dataset_that_refuses_a_proxy():
    dataset = Custom(lambda self, i: {v1.ToTensor: 1}[type(self.transform)], ZEROS, v1.ToTensor())
    with pytest.warns(CacheWarning, match="proxy"):
        assert cache(dataset)[0] == 1


def test_a_worker_init_fn_that_sets_an_attribute():
    def init(worker):
        data.get_worker_info().dataset.transform = worker + 10

    with pytest.warns(CacheWarning):
        uncached = cache(Custom(lambda self, i: (self.transform, torch.rand(1)), range(4)))
    assert [int(worker) for worker, _ in loader(uncached, num_workers=2, worker_init_fn=init)] == [10, 11] * 2

    def replace(worker):
        data.get_worker_info().dataset.transform = abs

    cached = cache(Listed([-1], stochastic(float)))
    assert next(iter(loader(cached, num_workers=1, worker_init_fn=replace)))[0] == 1


def test_a_step_that_holds_an_object_whose_attributes_all_raise():
    class Touchy:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise RuntimeError(name)

    step = Counting(None)
    step.held = Touchy()
    assert cache(Listed(ZEROS, step)).explain().cached == ["Counting"]


class Defect:
    applied = False

    def __call__(self, x):
        self.applied = bool(torch.rand(()) < 1e-6)
        return x + self.applied


def reads_its_step(self, index):
    return self.transform(self.items[index]), self.step.applied


def sets_its_step(self, index):
    if index == 23:
        self.step.p = 0.5
    return self.transform(self.items[index])


@pytest.mark.parametrize(
    ("getitem", "step", "contained"),
    [
        (reads_its_step, Defect(), False),
        (sets_its_step, v1.RandomHorizontalFlip(), False),
        (sets_its_step, v1.RandomHorizontalFlip(), True),
    ],
)
def test_a_step_that_is_also_an_attribute(getitem, step, contained):
    steps = v1.Compose([v1.RandomApply([step]) if contained else step])
    dataset = Custom(getitem, pictures(30, kind="float"), steps)
    dataset.step = step
    with pytest.warns(CacheWarning, match="the state of `step`"):
        cache(dataset)


class Bound(Listed):
    def __init__(self):
        super().__init__(ZEROS, v1.Compose([self.corrupt]))
        self.corrupted = False

    def corrupt(self, x):
        self.corrupted = bool(torch.rand(()) < 1e-6)
        return x + self.corrupted


def test_a_bound_method_that_leaves_a_label_behind():
    class Labelled(Bound):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.corrupted

    with pytest.warns(CacheWarning, match="`corrupted`, which the step `corrupt` sets"):
        cache(Labelled())
    assert cache(Bound()).explain().live == ["corrupt"]
