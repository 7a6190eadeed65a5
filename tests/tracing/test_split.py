"""Promise 3: what is deterministic is cached, and randomness is never frozen silently."""

import functools
import gc
import itertools
import os
import pickle
import random
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachedata import CacheWarning, deterministic, stochastic
from tests.support import common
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

SHARED_GENERATOR = np.random.default_rng(0)


def numbers(count=40):
    return [torch.tensor([float(n)], dtype=torch.float64) for n in range(count)]


def double(x):
    return x * 2


def from_shared_generator():
    return SHARED_GENERATOR.random()


class Shift:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, x):
        return x + self.draw()


def epoch(cached):
    return next(iter(loader(cached, len(cached))))[0]


def names(*steps, items=None):
    explanation = cache(Listed(items or pictures(), v1.Compose(steps))).explain()
    return explanation.cached, explanation.live


def test_the_usual_pipelines():
    finish = v1.ToTensor(), v1.Normalize([0.5], [0.5])
    assert names(v1.Resize(9), v1.CenterCrop(8), *finish) == (
        ["Resize", "CenterCrop"],
        ["ToTensor", "Normalize"],
    )
    assert names(v1.RandomResizedCrop(8), v1.Resize(9)) == ([], ["RandomResizedCrop", "Resize"])
    assert names(v2.ToImage(), v2.Resize(9), v2.ToDtype(torch.float32, True)) == (
        ["ToImage", "Resize"],
        ["ToDtype"],
    )
    assert names(v1.ToTensor(), v1.RandomErasing()) == ([], ["ToTensor", "RandomErasing"])
    assert names(v1.ToTensor(), v1.Resize(9)) == (["ToTensor", "Resize"], [])
    assert names(v1.PILToTensor(), torch.nn.Sequential(v1.Pad(1), v1.RandomCrop(4))) == (
        ["PILToTensor", "Pad"],
        ["RandomCrop"],
    )
    assert names(v1.RandomCrop((12, 14))) == ([], ["RandomCrop"])


def test_the_table():
    steps = [v1.Resize(20), v1.RandomCrop(8), v2.JPEG((20, 90)), v1.ToTensor()]
    explanation = cache(Listed(pictures(50, (20, 20)), v1.Compose(steps), double)).explain()
    assert [" ".join(line.split()) for line in str(explanation).splitlines()[2:]] == [
        "transform Resize cached deterministic",
        "transform RandomCrop batched draws random numbers",
        "transform JPEG per sample draws random numbers; it has no batched rule",
        "transform ToTensor batched follows a live step",
        "target_transform double cached deterministic",
        f"50 samples, {explanation.nbytes / 1000:.1f} kB in memory",
        "Route: split",
    ]
    assert 50 * 20 * 20 * 3 <= explanation.nbytes < 50 * 20 * 20 * 3 * 1.06


@pytest.mark.parametrize(
    "step",
    [
        double,
        v1.Lambda(double),
        Shift(lambda: 1),
        functools.partial(torch.add, other=1),
        Shift(lambda: np.random.default_rng(3).random()),
        Shift(lambda: np.random.RandomState(3).rand()),
        Shift(lambda seed=3: np.random.RandomState(seed=seed).rand()),
        Shift(lambda: random.Random(3).random()),
        Shift(lambda: torch.rand(1, generator=torch.Generator().manual_seed(3))),
        torch.nn.Dropout().eval(),
    ],
)
def test_a_users_deterministic_step_is_cached(step):
    dataset = Listed(numbers(), step)
    cached = cache(dataset)
    assert (len(cached.explain().cached), cached.explain().live) == (1, [])
    assert_same_samples(cached, dataset)


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "random": random.random,
    "numpy": np.random.rand,
    "own torch": functools.partial(torch.rand, (), generator=torch.Generator()),
    "own random": random.Random(0).random,
    "own numpy": np.random.default_rng(0).random,
    "own legacy numpy": np.random.RandomState(0).rand,
    "through a helper": lambda: from_shared_generator(),
    "fresh numpy": lambda: np.random.default_rng().random(),
    "fresh legacy numpy": lambda: np.random.RandomState().rand(),
    "fresh with seed=None": lambda seed=None: np.random.RandomState(seed=seed).rand(),
    "fresh random": lambda: random.Random().random(),
    "system": lambda: int.from_bytes(os.urandom(4)) / 2**32,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_a_random_step_stays_live_however_rarely_it_fires(draw):
    rare = Shift(lambda: float(draw() < 1e-6))
    assert names(double, rare, double, items=numbers()) == (["double"], ["Shift", "double"])
    cached = cache(Listed(numbers(), v1.Compose([double, Shift(draw)])))
    assert (epoch(cached) != epoch(cached)).all()


@pytest.mark.parametrize("draw", [name for name in DRAWS if name.startswith("own")])
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_steps_own_generator_does_not_repeat_across_workers_or_epochs(draw, method):
    cached = cache(Listed([torch.zeros(1)] * 8, Shift(DRAWS[draw])))
    batches = loader(cached, 2, num_workers=2, multiprocessing_context=method)
    assert len(torch.cat([values for _ in range(2) for values, _ in batches]).unique()) == 16


@settings(max_examples=15)
@given(
    st.integers(0, 299),
    st.sampled_from(["torch", "random", "numpy", "own numpy", "fresh numpy"]),
    st.sampled_from([0, 2]),
)
def test_a_step_that_draws_for_one_sample_only(special, source, workers):
    def sometimes(x):
        return x + DRAWS[source]() if x == 2 * special else x

    cached = cache(Listed(numbers(300), v1.Compose([double, sometimes])), num_workers=workers)
    assert (cached.explain().cached, cached.explain().live) == (["double"], ["sometimes"])
    assert (epoch(cached) != epoch(cached)).nonzero()[:, 0].tolist() == [special]


@pytest.mark.parametrize("period", [1, 100])
def test_a_step_that_counts_its_calls(period):
    calls = itertools.count()
    cached = cache(Listed(numbers(300), Shift(lambda: next(calls) // period)))
    assert (epoch(cached) != epoch(cached)).all()


@stochastic
def decorated(x):
    return x


@stochastic
class Decorated:
    def __call__(self, x):
        return x


class DecoratedMethod:
    @stochastic
    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    "step",
    [
        stochastic(double),
        stochastic(v1.Compose([double])),
        decorated,
        Decorated(),
        DecoratedMethod(),
        v1.Lambda(decorated),
        deterministic(v1.Compose([decorated])),
    ],
)
def test_stochastic_keeps_a_step_live(step):
    cached, live = names(double, step, items=numbers())
    assert (cached, len(live)) == (["double"], 1)
    assert pickle.loads(pickle.dumps(step))(3) == step(3)


def test_marking_leaves_the_step_itself_alone():
    stochastic(double)
    assert names(double, items=numbers()) == (["double"], [])


@pytest.mark.parametrize("draw", ["torch", "own numpy", "fresh numpy"])
def test_deterministic_freezes_a_step(draw):
    cached = cache(Listed(numbers(), v1.Compose([deterministic(Shift(DRAWS[draw])), double])), num_workers=2)
    assert cached.explain().cached == ["Shift", "double"]
    assert torch.equal(epoch(cached), epoch(cached))
    if draw != "own numpy":
        assert len((epoch(cached) % 2).unique()) == 40


def test_a_subclass_does_not_inherit_deterministic():
    @deterministic
    class Fixed(Shift):
        pass

    class Child(Fixed):
        pass

    assert names(Fixed(random.random), Child(random.random), items=numbers()) == (["Fixed"], ["Child"])


def test_a_result_that_cannot_be_stored_moves_the_cut_back():
    steps = double, lambda x: (n for n in x), lambda x: next(x) + random.random()
    with pytest.warns(CacheWarning, match="the result of `<lambda>` is a generator"):
        assert names(*steps, items=numbers())[0] == ["double"]


def test_a_dataset_may_use_a_deterministic_result():
    dataset = Custom(lambda self, i: self.transform(self.items[i]).flatten(), pictures(), v1.ToTensor())
    cached = cache(dataset)
    assert cached.explain().cached == ["ToTensor"]
    assert_same_samples(cached, dataset)


def retries(self, index):
    try:
        return self.transform(self.items[index]) * 2
    except BaseException:
        return self.items[index]


def pairs_by_state(self, index):
    state = torch.get_rng_state()
    image = self.transform(self.items[index])
    torch.set_rng_state(state)
    return image, self.transform(self.items[index] + 1)


def pairs_one_sample(self, index):
    return pairs_by_state(self, index) if index == 23 else (self.transform(self.items[index]),) * 2


def edits_afterwards(self, index):
    item = self.items[index].clone()
    return self.transform(item), item.neg_()


def sets_a_parameter(self, index):
    self.transform.angle = index
    return self.transform(self.items[index])


def hands_to_c(self, index):
    try:
        return round(struct.unpack("d", self.transform(self.items[index]).numpy().tobytes())[0], 9)
    except Exception:
        return self[index + 1]


@pytest.mark.parametrize(
    ("getitem", "cause"),
    [
        (lambda self, i: self.items[i] + random.random(), "own code draws"),
        (lambda self, i: self.items[i] + np.random.default_rng().random(), "own code draws"),
        (lambda self, i: self.items[i] + from_shared_generator(), "own code draws"),
        (lambda self, i: self.items[i] + (torch.rand(1) if i == 23 else 0), "own code draws.*sample 23"),
        (lambda self, i: decorated(self.transform(self.items[i])), "marked stochastic"),
        (
            lambda self, i: self.transform(self.items[i]) + 1,
            r"use the result of `transform` \(.*test_split.py, line",
        ),
        (lambda self, i: torch.cat([self.transform(self.items[i])]), "use the result"),
        (lambda self, i: np.asarray(self.transform(self.items[i])), "use the result"),
        (lambda self, i: (x := self.transform(self.items[i]), isinstance(x, torch.Tensor)), "use the result"),
        (
            lambda self, i: -self.transform(self.items[i]) if i == 23 else self.transform(self.items[i]),
            "use the",
        ),
        (lambda self, i: self.transform(self.items[i]) if type(self.transform) is Shift else 0, "differs"),
        (sets_a_parameter, "sets or reads the state of `transform`"),
        (lambda self, i: (self.transform(self.items[i]), self.transform.draw()), "own code draws"),
        (lambda self, i: (self.transform(self.items[i]), bool(self.transform.draw)), "reads the state"),
        (retries, "use the result"),
        (hands_to_c, "use the result"),
        (pairs_by_state, "reseeds"),
        (pairs_one_sample, "reseeds"),
        (edits_afterwards, "changes a Tensor"),
    ],
)
def test_what_cannot_be_split_runs_uncached_with_one_warning(getitem, cause):
    dataset = Custom(getitem, numbers(), Shift(DRAWS["torch"]))
    with pytest.warns(CacheWarning, match=cause) as caught:
        cached = cache(dataset)
    assert [warning.filename for warning in caught] == [common.__file__]
    assert (cached.explain().cached, cached.explain().nbytes) == ([], 0)
    assert "not cached" in str(cached.explain())
    if (
        "default_rng" not in getitem.__code__.co_names
        and "from_shared_generator" not in getitem.__code__.co_names
    ):
        assert_same_samples(cached, dataset)
    first, second = (repr(list(loader(cached, 40, collate_fn=list))) for _ in range(2))
    assert first != second


def test_a_dataset_whose_reads_are_not_repeatable():
    calls = itertools.count()
    with pytest.warns(CacheWarning, match="differs from one read to the next"):
        cache(Custom(lambda self, i: next(calls) // 100, numbers(300)))


def test_a_dataset_that_reads_its_epoch():
    dataset = Custom(lambda self, i: np.random.default_rng([self.epoch, i]).random(), numbers())
    dataset.epoch = 0
    with pytest.warns(CacheWarning, match="epoch counter"):
        cached = cache(torch.utils.data.Subset(dataset, range(9)))
    first, dataset.epoch = cached[0], 1
    assert first != cached[0] == dataset[0]
    dataset.getitem = lambda self, i: i
    assert cache(dataset).explain().nbytes > 0


def test_steps_that_share_state_run_sample_by_sample():
    drawn = []

    def draw(x):
        drawn[:] = [random.random()]
        return drawn[0]

    first, second = next(iter(loader(cache(Listed(numbers(), draw, stochastic(lambda _: drawn[0]))), 40)))
    assert torch.equal(first, second)


def test_a_copy_does_not_close_the_datasets_files(tmp_path):
    class Closing(Listed):
        def __del__(self):
            self.file.close()

    dataset = Closing(pictures(), augmentation())
    dataset.file = (tmp_path / "file").open("w")
    cached = cache(dataset)
    gc.collect()
    assert not dataset.file.closed
    assert_same(cached[0][1], 0)
