"""A loader given a state yields what the uninterrupted one went on to yield."""

import io
import pickle
import random
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheError, CacheWarning, stochastic
from tests.support.common import (
    Listed,
    assert_same,
    augmentation,
    cache,
    loader,
    next_draws,
    pictures,
    seed_all,
)
from tests.support.frameworks import copies, images_of

pytestmark = pytest.mark.usefixtures("one_probe")

COUNT = 11


def plain(count=COUNT):
    return Listed(pictures(count), augmentation())


def with_python(step=lambda picture: picture.rotate(360 * random.random())):
    return Listed(pictures(COUNT), v1.Compose([stochastic(step), augmentation()]))


class Shuffler:
    """A user's sampler, with the generators that it is given, or else the global ones."""

    def __init__(self, python=random, numpy=np.random):
        self.python, self.numpy = python, numpy

    def __iter__(self):
        return iter(self.numpy.permutation(self.python.sample(range(COUNT), COUNT)).tolist())


class Rotating:
    def __init__(self):
        self.turns = 0

    def __iter__(self):
        self.turns += 1
        return iter(np.roll(range(COUNT), self.turns).tolist())

    def state_dict(self):
        return {"turns": self.turns}

    def load_state_dict(self, state):
        self.turns = state["turns"]


ORDERS = {
    "in order": dict,
    "shuffle": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, COUNT + 1), 10)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(COUNT), 2, 1)},
    "global generators": lambda: {"sampler": Shuffler()},
    "own generators": lambda: {"sampler": Shuffler(random.Random(1), np.random.default_rng(2))},
    "own state": lambda: {"sampler": Rotating()},
    "batch_sampler": lambda: {"batch_size": 1, "batch_sampler": [[1], [5, 4, 3], [2, 2]]},
    "unbatched": lambda: {"batch_size": None, "sampler": data.SubsetRandomSampler([7, 1, 3])},
}


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def run(batches, epochs, first=0):
    """Return each epoch's batches, and the state before each batch."""
    made, states = [], []
    for epoch in range(first, epochs):
        if isinstance(batches.sampler, data.DistributedSampler):
            batches.sampler.set_epoch(epoch)
        iterator = iter(batches)
        made.append([])
        states.append([batches.state_dict()])
        for batch in iterator:
            made[-1].append(batch)
            states[-1].append(batches.state_dict())
        states[-1].pop()
    return made, states


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset], ids=["cached", "uncached"])
def test_from_every_step(wrap, order, seed):
    dataset = wrap(plain())

    def make():
        return loader(dataset, **{"batch_size": 4, "seed": seed, **ORDERS[order]()})

    seed_all(0)
    expected, states = run(make(), 3)
    for epoch in (0, 1):
        for step, state in enumerate(states[epoch]):
            seed_all(99)
            resumed = make()
            resumed.load_state_dict(saved(state))
            assert_same(resumed.state_dict(), state)
            assert_same(run(resumed, 3, epoch)[0], [expected[epoch][step:], *expected[epoch + 1 :]])


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset], ids=["cached", "uncached"])
def test_a_chain_of_restarts_one_batch_apart(wrap, seed):
    dataset = wrap(plain())
    seed_all(0)
    batches = loader(dataset, 4, True, seed=seed)
    state = batches.state_dict()
    for number, expected in enumerate([batch for _ in range(3) for batch in batches]):
        seed_all(number + 1)
        resumed = loader(dataset, 4, True, seed=seed)
        resumed.load_state_dict(state)
        assert_same(next(iter(resumed)), expected)
        state = saved(resumed.state_dict())


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2)])
def test_under_any_worker_count(before, after, seed):
    cached = cache(with_python())
    (expected,), (states,) = run(loader(cached, 4, True, seed=seed, num_workers=before), 1)
    resumed = loader(cached, 4, True, seed=seed, num_workers=after, persistent_workers=after > 0)
    for step, state in enumerate(states):
        resumed.load_state_dict(state)
        assert_same(list(resumed), expected[step:])


def test_an_uncached_dataset_with_workers_goes_on_with_the_same_samples():
    dataset = Listed(list(range(COUNT)))
    expected, states = run(loader(dataset, 4, True, num_workers=2), 2)
    resumed = loader(dataset, 4, True, num_workers=1, persistent_workers=True)
    resumed.load_state_dict(states[0][1])
    assert_same(list(resumed), expected[0][1:])
    assert sorted(torch.cat([labels for _, labels in resumed]).tolist()) == list(range(COUNT))
    with pytest.warns(CacheWarning, match="in_order"):
        loader(dataset, 4, True, num_workers=2, in_order=False).load_state_dict(states[0][1])


def test_batches_that_come_in_any_order(tmp_path):
    def hold_up(item):
        while item == 0 and data.get_worker_info() and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return item

    cached = cache(Listed(list(range(6)), stochastic(hold_up)))
    batches = loader(cached, 1, num_workers=2, in_order=False)
    iterator = iter(batches)
    seen = [int(labels) for _, labels in islice(iterator, 2)]
    state = batches.state_dict()
    (tmp_path / "go").touch()
    resumed = loader(cached, 1)
    resumed.load_state_dict(saved(state))
    assert seen == [1, 3]
    assert [int(labels) for _, labels in resumed] == [0, 2, 4, 5]


@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset], ids=["cached", "uncached"])
def test_skipped_batches_are_not_made(wrap):
    calls = []
    dataset = wrap(Listed(list(range(COUNT)), stochastic(lambda item: calls.append(item) or item)))
    (expected,), (states,) = run(loader(dataset, 2, True), 1)
    resumed = loader(dataset, 2, True)
    resumed.load_state_dict(states[4])
    calls.clear()
    list(resumed)
    assert calls == torch.cat([labels for _, labels in expected[4:]]).tolist()


def test_the_state_is_small_whatever_the_dataset():
    batches = loader(cache(data.TensorDataset(torch.arange(20_000))), 500, True)
    next(iter(batches))
    assert len(pickle.dumps(batches.state_dict())) < 10_000


def test_a_trainer_that_restores_its_own_generators_goes_on_exactly():
    def train(batches, epochs):
        for _ in range(epochs):
            for batch in batches:
                yield (batch, torch.rand(1)), batches.state_dict(), torch.get_rng_state()

    cached = cache(plain())
    steps = list(train(loader(cached, 4, True), 3))
    for number, (_, state, generator) in enumerate(steps[:6], 1):
        resumed = loader(cached, 4, True)
        resumed.load_state_dict(state)
        torch.set_rng_state(generator)
        assert_same(
            [step[0] for step in train(resumed, 3 - number // 3)], [step[0] for step in steps[number:]]
        )


def test_a_trainer_that_reseeds_in_each_epoch_goes_on_exactly():
    cached = cache(plain())
    batches, expected, states = loader(cached, 4, True), [], []
    for epoch in range(2):
        seed_all(epoch)
        made, state = run(batches, 1)
        expected, states = expected + made[0], states + state[0]
        next_draws()
    resumed = loader(cached, 4, True)
    resumed.load_state_dict(states[1])
    seed_all(0)
    rest = list(resumed)
    seed_all(1)
    assert_same(rest + list(resumed), expected[1:])


def test_set_epoch_keeps_the_position_in_the_same_epoch_only():
    cached = cache(plain())
    expected, states = run(loader(cached, 4, True, seed=1), 3)
    for epoch, remaining in ((1, expected[1][2:]), (2, expected[2]), (0, expected[0])):
        resumed = loader(cached, 4, True, seed=1)
        resumed.load_state_dict(states[1][2])
        resumed.set_epoch(epoch)
        assert_same(list(resumed), remaining)


def test_a_sampler_that_is_told_the_epoch_is_enough():
    def make():
        return loader(cache(plain()), 4, seed=1, **ORDERS["distributed"]())

    assert_same(run(make(), 3, 2)[0], run(make(), 3)[0][2:])


def test_a_sampler_that_is_always_told_the_same_freezes_nothing_and_set_epoch_beats_it():
    expected = run(loader(cache(plain()), 4, seed=1), 5)[0]
    batches = loader(cache(plain()), 4, seed=1, sampler=data.DistributedSampler(range(COUNT), 1, 0, False))
    made = [(batches.sampler.set_epoch(3), list(batches))[1] for _ in range(2)]
    batches.set_epoch(1)
    batches.sampler.set_epoch(3)
    assert_same([*made, list(batches)], [*expected[3:], expected[1]])


def test_one_ranks_state_serves_another():
    cached = cache(plain())
    ranks = [
        loader(cached, 2, sampler=data.DistributedSampler(cached, 2, rank), seed=1) for rank in (0, 1, 1)
    ]
    ranks[2].load_state_dict(run(ranks[0], 2)[1][1][1])
    assert_same(list(ranks[2]), run(ranks[1], 2)[0][1][1:])


def test_draws_that_lead_through_the_saved_generator_repeat_no_epoch():
    cached, made = cache(copies()), []
    seed_all(0)
    batches = loader(cached, 12, True)
    made += [list(batches), list(batches)]
    state = batches.state_dict()
    seed_all(0)
    resumed = loader(cached, 12, True)
    resumed.load_state_dict(state)
    for _ in range(6):
        made.append(list(resumed))
        list(data.DataLoader(range(1)))
    assert len(set(images_of(made))) == 8 * 12


@pytest.mark.parametrize("other", ["shuffle", "global generators"])
def test_loaders_that_were_saved_together_take_turns_at_the_generator(other):
    def make():
        return [loader(cached, 4, **ORDERS[order]()) for order in ("shuffle", other)]

    cached = cache(plain())
    pair, resumed = make(), make()
    states = [batches.state_dict() for batches in pair]
    expected = [list(batches) for batches in pair * 2]
    for batches, state in zip(resumed, states, strict=True):
        batches.load_state_dict(state)
    assert_same([list(batches) for batches in resumed * 2], expected)


def test_a_rank_that_is_seeded_apart_repeats_no_epoch_from_the_first_ranks_state(monkeypatch):
    def on(rank):
        monkeypatch.setenv("RANK", str(rank))
        seed_all(rank)
        return loader(cached, 3, sampler=data.DistributedSampler(cached, 2, rank, False))

    cached = cache(copies())
    state, before, resumed = run(on(0), 2)[1][1][1], run(on(1), 1)[0], on(1)
    resumed.load_state_dict(state)
    assert len(set(images_of(before + run(resumed, 3, 1)[0]))) == 6 + 3 + 6


def test_ranks_with_one_seed_draw_differently_in_an_uncached_dataset():
    def on(rank, cls=data.DistributedSampler):
        return loader(copies(), 3, sampler=cls(range(12), 2, rank), seed=1)

    (first, (states,)), (second, _), resumed = run(on(0), 1), run(on(1), 1), on(1)
    resumed.load_state_dict(states[1])
    assert len(set(images_of(first + second))) == 12
    assert len(set(images_of([*first, second[0][:1], resumed]))) == 12
    with pytest.warns(CacheWarning, match="all ranks make the same random draws"):
        list(on(1, type("Own", (data.DistributedSampler,), {})))


def test_naming_the_epoch_that_the_state_has_finished_warns():
    batches = loader(cache(plain()), 4)
    list(batches)
    batches.load_state_dict(batches.state_dict())
    with pytest.warns(CacheWarning, match="repeats that epoch"):
        batches.set_epoch(0)


def test_a_look_at_one_batch_leaves_the_state_with_the_epoch_around_it():
    batches, resumed = (loader(cache(plain()), 4, True, seed=1) for _ in range(2))
    iterator = iter(batches)
    next(iterator)
    next(iter(batches))
    resumed.load_state_dict(batches.state_dict())
    assert_same([list(resumed), list(resumed)], [list(iterator), list(batches)])


def test_an_uncached_loaders_state_at_the_last_batch_has_the_sampler_at_its_end():
    batches, resumed = (loader(range(COUNT + 1), 4, **ORDERS["generator"]()) for _ in range(2))
    resumed.load_state_dict([batches.state_dict() for _ in batches][-1])
    assert_same(list(resumed), list(batches))


def test_a_batch_that_failed_is_tried_again_unless_the_caller_went_on():
    broken = set()
    cached = cache(Listed(list(range(4)), stochastic(lambda item: 1 // (item not in broken))))
    broken.add(1)
    batches = loader(cached)
    iterator = iter(batches)
    next(iterator)
    with pytest.raises(CacheError):
        next(iterator)
    states = batches.state_dict(), (next(iterator), batches.state_dict())[1]
    broken.clear()
    for state, remaining in zip(states, ([1, 2, 3], [3]), strict=True):
        batches.load_state_dict(state)
        assert [int(labels) for _, labels in batches] == remaining


def test_an_iterable_dataset_is_read_past(capsys):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(COUNT))

    (expected,), (states,) = run(loader(Stream(), 4), 1)
    resumed = loader(Stream(), 4)
    resumed.load_state_dict(saved(states[2]))
    assert_same(list(resumed), expected[2:])
    assert "read again" in capsys.readouterr().err


def test_a_pickled_loader_keeps_its_position_and_its_stats():
    batches = loader(cache(plain()), 4, True, seed=1)
    next(iter(batches))
    twin = pickle.loads(pickle.dumps(batches))
    assert_same(list(twin), list(batches))
    assert [record.completed for record in twin.stats.epochs] == [False, True]


def test_states_that_do_not_fit():
    cached = cache(plain())
    state = run(loader(cached, 4, True), 1)[1][0][1]
    for batches, given, message in (
        (loader(cached, 3, True), state, "batch size was 4"),
        (loader(cache(plain(12)), 4, True), state, "number of samples was 11"),
        (loader(cached, 4, **ORDERS["generator"]()), state, "another sampler or generator"),
        (loader(cached, 4, True), {"epoch": 1}, "not the state"),
        (loader(cached, 4, True), {**state, "version": 2}, "newer"),
    ):
        with pytest.raises(CacheError, match=message):
            batches.load_state_dict(given)
    other = loader(cached, 4)
    other.load_state_dict(state)
    with pytest.raises(CacheError, match="does not repeat"):
        next(iter(other))
    assert len(list(other)) == 3
