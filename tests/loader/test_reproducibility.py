"""Promise 6: augmentation depends on seed, epoch, position, index and rank, and on nothing else."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheWarning
from tests.support.common import (
    Custom,
    Listed,
    as_written,
    assert_same,
    augmentation,
    cache,
    loader,
    next_draws,
    pictures,
    seed_all,
    tail,
)

pytestmark = pytest.mark.usefixtures("one_probe")


def noise(picture):
    return picture.rotate(360 * (random.random() + np.random.rand() + torch.rand(()).item()))


def mixed():
    return cache(Listed(pictures(20), v1.Compose([v1.RandomCrop(11), noise, augmentation()])))


def epochs(dataset, count=2, size=3, **arguments):
    batches = loader(dataset, size, **{"shuffle": "sampler" not in arguments, **arguments})
    return [[torch.cat(field) for field in zip(*batches, strict=True)] for _ in range(count)]


@settings(max_examples=20)
@given(
    st.data(), st.sampled_from([1, 3]), st.integers(0, 2), st.integers(1, 8), st.integers(1, 9), st.booleans()
)
def test_workers_threads_and_batch_size_do_not_matter(data, channels, workers, cores, size, persistent):
    choices = [v1.RandomResizedCrop(40), v1.RandomCrop(30, 5, True), v1.RandomVerticalFlip(), noise]
    steps = data.draw(st.lists(st.sampled_from(choices), min_size=1, max_size=3)) + tail(v1, "pil", channels)
    steps += data.draw(st.sampled_from([[], [v1.RandomErasing()], [as_written(v1.RandomErasing())]]))
    dataset = Listed(pictures(20, (35, 45), channels=channels), v1.Compose(steps))
    expected = epochs(cache(dataset), seed=7)
    with (
        patch("cachedata.runtime.machine.cores", lambda: cores),
        patch("cachedata.kernels.runner._SMALLEST_PART", 1),
    ):
        arguments = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
        assert_same(epochs(cache(dataset, num_workers=workers), size=size, seed=7, **arguments), expected)


def test_workers_that_get_a_pickle_give_the_same():
    cached = mixed()
    assert_same(
        epochs(cached, 1, seed=1, num_workers=1, multiprocessing_context="forkserver"),
        epochs(cached, 1, seed=1),
    )


def test_both_kernel_sets_draw_the_same(monkeypatch):
    expected = epochs(mixed(), seed=1)
    monkeypatch.setenv("CACHEDATA_KERNELS", "torch")
    assert_same(epochs(mixed(), seed=1), expected)


def test_an_uncached_dataset_is_reproducible_too():
    with pytest.warns(CacheWarning):
        cached = cache(Custom(lambda self, i: (random.random(), torch.rand(1)), range(9)))
    assert_same(epochs(cached, seed=1, num_workers=2), epochs(cached, seed=1))


@pytest.mark.parametrize("make", [mixed, lambda: Listed(pictures(20), augmentation())])
def test_a_seed_fixes_everything_and_leaves_the_global_generators_alone(make):
    seed_all(0)
    untouched = next_draws()
    seed_all(0)
    first, second = epochs(make(), seed=3)
    assert next_draws() == untouched
    assert_same(epochs(make(), seed=3), [first, second])
    for other in (second, epochs(make(), seed=4)[0]):
        assert not torch.equal(first[1], other[1])
        assert not torch.equal(first[0][first[1].argsort()], other[0][other[1].argsort()])


def test_a_seed_fixes_a_users_own_sampler():
    class Shuffler:
        def __iter__(self):
            return (random.randrange(10) + np.random.randint(10) for _ in range(30))

    first, second = epochs(mixed(), seed=3, sampler=Shuffler())
    assert_same(epochs(mixed(), seed=3, sampler=Shuffler()), [first, second])
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_seed_torchs_generator_decides(workers):
    batches = loader(mixed(), 20, num_workers=workers, persistent_workers=workers > 0)
    torch.manual_seed(0)
    first, second = list(batches), list(batches)
    assert not torch.equal(first[0][0], second[0][0])
    torch.manual_seed(0)
    assert_same([list(batches), list(batches)], [first, second])


def test_the_trainers_draws_and_the_loaders_do_not_disturb_each_other():
    def run(between):
        seed_all(0)
        batches = loader(mixed(), 3, True, collate_fn=lambda samples: (samples, next_draws()))
        return list(zip(*((batch, between()) for batch in batches), strict=True))

    batches, draws = run(next_draws)
    assert_same(batches, run(int)[0])
    seed_all(0)
    assert list(draws) == [next_draws() for _ in data.DataLoader(range(20), 3, True)]
    assert len({drawn for _, drawn in batches}) == len(batches)


def test_set_epoch_and_when_an_epoch_starts():
    expected = epochs(mixed(), 4, size=20, seed=3)
    batches = loader(mixed(), 20, True, seed=3)
    iter(batches)
    assert_same(next(iter(batches)), expected[0])
    early = iter(batches)
    batches.set_epoch(2)
    assert_same([next(early), next(iter(batches))], expected[2:])


def test_ranks_draw_differently_and_set_epoch_reaches_the_sampler():
    cached = cache(Listed(pictures(1), augmentation()))
    images = []
    for rank in (0, 1):
        sampler = data.DistributedSampler(range(1), 2, rank)
        batches = loader(cached, 1, sampler=sampler, seed=0)
        images.append(torch.cat([next(iter(batches))[0] for _ in range(5)]))
        batches.set_epoch(4)
        assert sampler.epoch == 4
    assert not torch.equal(*images)


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_of_one_loader(workers):
    batches = loader(mixed(), 3, True, seed=3, num_workers=workers, persistent_workers=workers > 0)
    next(iter(batches))
    side_by_side = zip(*zip(batches, batches, strict=True), strict=True)
    together = [[torch.cat(field) for field in zip(*epoch, strict=True)] for epoch in side_by_side]
    assert_same(together, epochs(mixed(), 3, seed=3)[1:])
