"""`loader.stats`, on a clock that only the tests move."""

import gc
import json
import weakref
from unittest.mock import patch

import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheError, stochastic
from cachedata.builder import build
from cachedata.kernels.runner import Runner
from cachedata.kernels.threads import Job
from cachedata.loader import clock
from cachedata.runtime.processes import Workers
from tests.support.common import Listed, augmentation, cache, forking, loader, pictures

pytestmark = pytest.mark.usefixtures("one_probe")


class Time:
    now = 0.0

    def taking(self, seconds, function=lambda value: value):
        def slow(*arguments):
            self.now += seconds
            return function(*arguments)

        return slow


@pytest.fixture
def time(monkeypatch):
    time = Time()
    monkeypatch.setattr(clock, "perf_counter", lambda: time.now)
    return time


def plain():
    return Listed(pictures(10), augmentation())


def train(batches, time, step=1):
    for _ in batches:
        time.now += step


def outline(stats):
    return [(record.epoch, record.samples, record.completed) for record in stats.epochs]


@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset], ids=["cached", "uncached"])
def test_records_and_their_mean(time, wrap):
    batches = loader(wrap(plain()), 4, collate_fn=time.taking(0.5))
    assert (batches.stats.epochs, batches.stats.mean_epoch_seconds) == ([], None)
    train(batches, time, 1)
    time.now += 100
    next(iter(batches))
    train(batches, time, 3)
    stats = batches.stats
    assert outline(stats) == [(0, 10, True), (1, 4, False), (2, 10, True)]
    assert [(r.seconds, r.wait_seconds) for r in stats.epochs] == [(4.5, 1.5), (0.5, 0.5), (10.5, 1.5)]
    assert stats.mean_epoch_seconds == 7.5
    numbers = stats.as_dict()
    assert all(type(value) in (int, float) for value in numbers.values())
    assert (numbers["samples"], numbers["completed_epochs"], numbers["wait_seconds"]) == (24, 2, 3.5)
    assert json.loads(json.dumps(stats.as_dict(epochs=True)))["records"][1]["completed"] is False
    assert "cut short" in str(stats)
    stats.epochs.clear()
    assert stats.as_dict() == numbers


@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset], ids=["cached", "uncached"])
def test_an_epoch_is_complete_at_its_last_batch_and_validation_is_no_part_of_it(time, wrap):
    batches = loader(wrap(plain()), 4)
    iterator = iter(batches)
    assert batches.stats.epochs == []
    for _ in range(3):
        next(iterator)
        time.now += 1
    assert outline(batches.stats) == [(0, 10, True)]
    time.now += 100
    assert list(iterator) == list(iterator) == []
    assert [record.seconds for record in batches.stats.epochs] == [3]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["loop", "loader"])
def test_an_epoch_cut_short_is_recorded_once(error, where):
    def fail(stage, labels):
        if stage == where and 4 in labels:
            raise error

    batches = loader(cache(range(10)), 4, collate_fn=lambda labels: fail("loader", labels) or labels)
    with pytest.raises(error) as kept:
        for labels in batches:
            fail("loop", labels)
    expected = [(0, 8 if where == "loop" else 4, False)]
    assert outline(batches.stats) == expected
    del kept
    gc.collect()
    assert (outline(batches.stats), batches.stats.mean_epoch_seconds) == (expected, None)


def test_samples_are_counted_however_they_are_batched():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(7))

    for batches in (
        loader(Stream(), 3),
        loader(Stream(), None),
        loader(cache(range(7)), None),
        loader(cache(range(9)), batch_sampler=[[1], [2, 3, 4, 5], [6, 7]], collate_fn=str),
        loader(range(8), 7, drop_last=True, num_workers=1),
    ):
        list(batches)
        assert outline(batches.stats) == [(0, 7, True)]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_verdict_names_the_slow_stage(time, workers):
    def verdict(dataset, step=1, **arguments):
        batches = loader(dataset, 5, **forking(workers), **arguments)
        with patch.object(Workers, "receive", time.taking(5, Workers.receive)):
            train(batches, time, step)
        return str(batches.stats)

    def blur(picture):
        time.now += 1
        return picture

    slow_steps = cache(Listed(pictures(10), v1.Compose([stochastic(blur), augmentation()])))
    assert "mostly on the per-sample steps (blur)" in verdict(slow_steps)
    assert "not waiting on data" in verdict(slow_steps, step=1000)
    assert "mostly on collate_fn" in verdict(slow_steps, collate_fn=time.taking(50))
    assert "mostly on the sampler" in verdict(cache(plain()), sampler=map(time.taking(1), range(10)))
    with patch.object(Runner, "launch", time.taking(1, Runner.launch)):
        assert "mostly on the batched kernels" in verdict(cache(plain()))
    budgeted = cache(Listed(pictures(10), v1.Compose([blur, augmentation()])), max_bytes=0)
    assert "mostly on the samples beyond max_bytes" in verdict(budgeted)
    if not workers:
        assert "mostly on the dataset" in verdict(Listed(range(10), blur))


def test_kernels_are_told_from_the_python_steps_beside_them(time):
    steps = v1.Compose([stochastic(time.taking(1)), augmentation()])
    batches = loader(cache(Listed(pictures(10), steps)), 10)
    with patch.object(Job, "wait", time.taking(30, Job.wait)):
        list(batches)
    stages = batches.stats.epochs[0].stages
    assert stages["steps"] == 10
    assert stages["kernels"] in (30, 60)


def test_the_build_is_counted_apart(time):
    with (
        patch("time.perf_counter", lambda: time.now),
        patch.object(build, "probe", time.taking(40, build.probe)),
    ):
        batches = loader(cache(plain()), 4)
    train(batches, time)
    assert (batches.stats.build_seconds, batches.stats.mean_epoch_seconds) == (40, 3)


def test_a_resumed_part_does_not_lower_the_mean(time):
    batches = loader(cache(plain()), 4)
    next(iter(batches))
    resumed = loader(batches.dataset, 4)
    resumed.load_state_dict(batches.state_dict())
    train(resumed, time)
    train(resumed, time)
    assert [(r.resumed, r.samples) for r in resumed.stats.epochs] == [(True, 6), (False, 10)]
    assert resumed.stats.mean_epoch_seconds == 3


def test_stats_do_not_keep_the_cache_alive():
    batches = loader(cache(plain()), 4, True)
    list(batches)
    stats, cached = batches.stats, weakref.ref(batches.dataset)
    del batches
    gc.collect()
    assert (cached(), len(stats.epochs)) == (None, 1)


def test_loaders_of_two_datasets_can_share_stats_but_not_their_position():
    first = loader(cache(plain()), 4)
    second = loader(torch.arange(3), stats=first.stats)
    next(iter(first))
    list(second)
    assert outline(first.stats) == [(0, 4, False), (0, 3, True)]
    assert first.state_dict()["batches"] == 1
    with pytest.raises(CacheError, match="another loader's stats"):
        loader([1], stats=True)
