"""Randomness that hides from a few probes: it is rare, counted, out of reach, or in one sample only."""

import dataclasses
import functools
import inspect
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torchvision import transforms as v1

from cachedata import CacheWarning
from tests.support.common import Custom, Listed, assert_same_samples, cache, next_draws, seed_all
from tests.tracing.test_split import double, epoch, names, numbers

CALLS = 0


class Every:
    def __call__(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return -x if self.calls % 1000 == 0 else x


def in_a_global(x):
    global CALLS
    CALLS += 1
    return x if CALLS % 100_000 else -x


def in_a_closure():
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return -x if calls == 5000 else x

    return step


def in_a_list(x, calls=[0]):  # noqa: B006
    calls[0] += 1
    return x + calls[0] // 100_000


def in_an_iterator(x, calls=itertools.count(1)):  # noqa: B008
    return -x if next(calls) % 100_000 == 0 else x


class Logging:
    def __init__(self):
        self.seen = []

    def __call__(self, x):
        self.seen.append(x)
        return x if len(self.seen) % 1000 else -x


@pytest.mark.parametrize("step", [Every(), Logging(), in_a_global, in_a_closure(), in_a_list, in_an_iterator])
def test_a_step_that_fires_on_every_nth_call_stays_live_and_those_before_it_do_not(step):
    cached, live = names(double, step, items=numbers())
    assert (cached, len(live)) == (["double"], 1)


def test_a_generator_that_is_seeded_from_the_clock():
    assert names(lambda x: x + random.Random(int(time.time())).random(), items=numbers())[1] == ["<lambda>"]
    assert names(lambda x: x + (time.time() < 0), items=numbers())[1] == []


def test_a_dataset_that_keeps_the_number_of_its_open_shard_is_cached():
    def getitem(self, index):
        if self.shard != index // 10:
            self.shard, self.loaded = index // 10, self.items[index // 10 * 10 :][:10]
        return self.loaded[index % 10]

    dataset = Custom(getitem, list(range(40)))
    dataset.shard = -1
    assert list(cache(dataset)) == list(range(40))


@functools.cache
def out_of_reach():
    return torch.Generator()


def newly_seeded():
    generator = torch.Generator()
    generator.seed()
    return torch.rand((), generator=generator)


def put_back():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(())


HIDDEN = {
    "fresh random": lambda: random.Random().random(),
    "system": lambda: int.from_bytes(os.urandom(4)) / 2**32,
    "fresh torch": newly_seeded,
    "out of reach": lambda: torch.rand((), generator=out_of_reach()),
    "put back": put_back,
}


@pytest.mark.parametrize("draw", HIDDEN.values(), ids=list(HIDDEN))
def test_a_hidden_draw_that_almost_never_fires(draw):
    assert names(double, lambda x: x + (draw() < 1e-6), items=numbers()) == (["double"], ["<lambda>"])


@pytest.mark.parametrize("draw", HIDDEN.values(), ids=list(HIDDEN))
def test_a_hidden_draw_in_one_sample_moves_the_cut_and_is_remembered(draw, tmp_path):
    def sometimes(x):
        return x + draw() if x == 2 * 37 else x

    dataset = Listed(numbers(100), v1.Compose([double, sometimes]))
    seed_all(0)
    expected = next_draws()
    seed_all(0)
    cached = cache(dataset, path=tmp_path)
    assert next_draws() == expected
    assert cached.explain().live == ["sometimes"]
    assert (epoch(cached) != epoch(cached)).nonzero()[:, 0].tolist() == [37]
    again = cache(dataset, path=tmp_path)
    assert (again._found, again.explain().live, len(list(tmp_path.iterdir()))) == (True, ["sometimes"], 1)


def test_a_dataset_that_passes_state_to_its_own_method_runs_uncached():
    class Passing(Listed):
        current = 0

        def __init__(self):
            super().__init__(numbers())
            self.noise = self.add_noise

        def add_noise(self, x):
            return x + self.current + torch.rand(1)

        def __getitem__(self, index):
            self.current = index
            return self.noise(self.items[index])

    with pytest.warns(CacheWarning, match="runs uncached"):
        assert_same_samples(cache(Passing()), Passing())


def test_the_warning_gives_the_line_that_draws_and_the_fix():
    def getitem(self, index):
        item = self.transform(self.items[index])
        flipped = random.random() < 0.5
        return item, flipped

    line = inspect.getsourcelines(getitem)[1] + 2
    with pytest.warns(
        CacheWarning, match=rf'test_detectors.py, line {line}, for sample 0\).*only="'
    ) as caught:
        cache(Custom(getitem, numbers(), lambda x: x + torch.rand(1)))
    assert len(caught) == 1


class Ramp:
    def __init__(self, start, step):
        self.count, self.step = start, step

    def __call__(self, x):
        self.count = self.count + self.step
        return x if self.count < 5000 * self.step else -x


@pytest.mark.parametrize(("start", "step"), [(0.0, 0.001), (np.int64(0), 1), (torch.tensor(0), 1)])
def test_a_count_of_another_type(start, step):
    assert names(double, Ramp(start, step), items=numbers()) == (["double"], ["Ramp"])


def test_a_step_that_times_itself_is_cached():
    def timed(x, spent=[0.0]):  # noqa: B006
        spent[0] += time.perf_counter()
        return x

    assert names(timed, items=numbers()) == (["timed"], [])


def worker_noise(x):
    info = torch.utils.data.get_worker_info()
    return x + random.Random(info.seed if info else 0).random()


def test_the_workers_seed():
    class Seeding(Listed):
        def init_worker(self):
            random.seed(torch.utils.data.get_worker_info().seed)

    assert names(double, worker_noise, items=numbers()) == (["double"], ["worker_noise"])
    with pytest.warns(CacheWarning, match="worker's seed"):
        cache(Custom(lambda self, i: worker_noise(i), numbers()))
    assert cache(Seeding(numbers(), double)).explain().cached == ["double"]


@dataclasses.dataclass(slots=True)
class Slotted(torch.utils.data.Dataset):
    generator: object = None
    transform: object = float

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.transform(index + (self.generator is not None and self.generator.random() < 1e-6))


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_generator_in_a_slot(make):
    with pytest.warns(CacheWarning, match="draws random numbers"):
        cache(Slotted(make(0)))


def test_a_transform_in_a_slot_is_cut():
    dataset = Slotted(transform=v1.Compose([double, lambda x: x + torch.rand(1)]))
    cached = cache(dataset)
    assert (cached.explain().cached, cached.explain().live) == (["double"], ["<lambda>"])
    assert_same_samples(cached, dataset)


def test_a_counter_in_a_slot():
    @dataclasses.dataclass(slots=True)
    class Rarely:
        calls: int = 0

        def __call__(self, x):
            self.calls += 1
            return -x if self.calls % 1000 == 0 else x

    assert names(double, Rarely(), items=numbers()) == (["double"], ["Rarely"])
