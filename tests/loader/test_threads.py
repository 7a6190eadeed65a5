"""Loaders on several threads, against each of them alone."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cachedata import CacheWarning, stochastic
from cachedata.runtime import turns
from tests.support.common import Custom, Listed, assert_same, cache, loader

pytestmark = pytest.mark.usefixtures("one_probe")


def noisy(value):
    first = random.random()
    time.sleep(0.0005)  # Lets the other thread in.
    return value + first + np.random.rand() + torch.rand(1)


def dataset():
    return Listed(torch.zeros(24, 1), stochastic(noisy))


def together(*loaders):
    with ThreadPoolExecutor(len(loaders)) as pool:
        return list(pool.map(list, loaders))


def test_each_gets_what_it_would_alone_and_the_generators_are_put_back():
    cached = cache(dataset())

    def loaders():
        yield loader(cached, 4, shuffle=True, seed=0)
        yield loader(cached, 3, seed=1, collate_fn=lambda samples: noisy(samples[0][0]))
        yield loader(dataset(), 4, shuffle=True, seed=2)

    alone, state = list(map(list, loaders())), random.getstate()
    assert_same(together(*loaders()), alone)
    assert random.getstate() == state


def test_a_loader_without_a_seed_draws_from_the_programs_generators():
    cached = cache(dataset())

    def run(how):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return how(loader(cached, 4, seed=0), loader(dataset(), 4, shuffle=True))

    assert_same(run(together), run(lambda *loaders: list(map(list, loaders))))


@pytest.mark.filterwarnings("ignore:Custom runs uncached")
def test_a_dataset_may_run_its_transform_on_a_thread(monkeypatch):
    def read(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.transform, self.items[index]).result()

    monkeypatch.setattr(turns, "_PATIENCE", 1)
    monkeypatch.setattr(turns, "_ignored", set())
    for step in (torch.neg, noisy):
        assert len(list(loader(cache(Custom(read, torch.ones(4, 1), step)), 2, seed=0))) == 2
    assert not turns._ignored
    assert (torch._C._len_torch_dispatch_stack(), sys.getprofile()) == (0, None), "a detector was left on"


def test_a_step_that_waits_for_another_threads_loader_does_not_hang(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 0.05)
    monkeypatch.setattr(turns, "_ignored", set())
    inner = loader(cache(dataset()), 12, seed=0)
    with ThreadPoolExecutor(1) as pool, pytest.warns(CacheWarning, match="Another thread") as caught:
        outer = loader(cache(range(2)), collate_fn=lambda _: len(pool.submit(list, inner).result(30)))
        assert list(outer) == [2, 2]
    assert len(caught) == 1
