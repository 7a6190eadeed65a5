"""Workers that the loader starts unasked change nothing that a program without workers would see."""

import itertools
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from tests.support.common import assert_same, loader
from tests.support.recorded import recorded

pytestmark = pytest.mark.usefixtures("eager_workers")


class Stateful:
    """Its label is what `function` makes of it and the index. It says which process has read it."""

    def __init__(self, paths, function, state):
        self.paths, self.function, self.state = paths, function, state

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        width = Image.open(self.paths[index]).convert("L").width + random.randrange(1)
        return width, self.function(self, index), os.getpid()


def labels(batches):
    return [batch[1] for batch in batches]


def processes(batches):
    return {pid for batch in batches for pid in batch[2].tolist()}


def rarely_counting(self, index):
    if index == 5:
        self.state += 1
    return self.state


def summing(self, index):
    self.state[index % 2] += 1
    return float(self.state.sum())


KEEPING = {
    "a rare count": (rarely_counting, lambda: 0),
    "an array": (summing, lambda: np.zeros(2)),
    "a cycle": (lambda self, _: next(self.state), lambda: itertools.cycle([0] * 40 + [1])),
    "a default": (lambda self, index: self.state.setdefault(index % 4, index), dict),
    "a shrinking set": (lambda self, i: self.state.discard(i + 100) or len(self.state), lambda: {105, 106}),
    "its own generator": (lambda self, _: self.state.random(), lambda: np.random.default_rng(0)),
    "torch's generator": (lambda self, _: torch.rand(1, generator=self.state), torch.Generator),
    "the worker": (lambda self, _: data.get_worker_info() is None, int),
}


@pytest.mark.parametrize("name", KEEPING)
def test_a_dataset_that_keeps_state_has_none(photos, name):
    function, state = KEEPING[name]
    cached = recorded(dataset := Stateful(photos, function, state()))
    dataset.state = state()
    ours, stock = loader(cached, 2), data.DataLoader(Stateful(photos, function, state()), 2)
    for _ in range(2):
        assert_same(labels(batches := list(ours)), labels(stock))
        assert processes(batches) == {os.getpid()}


def test_they_follow_changes_between_epochs(photos):
    batches = loader(recorded(dataset := Stateful(photos, lambda self, _: self.state, 0)), 4)
    for dataset.state in range(2):
        assert torch.cat(labels(epoch := list(batches))).tolist() == [dataset.state] * 12
        assert os.getpid() not in processes(epoch)
    dataset.function = rarely_counting
    assert labels(batches)[-1][-1] == dataset.state == 2


@pytest.mark.parametrize("composed", [False, True])
def test_a_change_within_an_epoch_shows_in_the_next_batch(photos, composed):
    settings = SimpleNamespace(scale=0, step=0)
    cached = recorded(Stateful(photos, lambda self, index: 100 * self.state.scale + index, settings))
    batches, seen = loader(data.ConcatDataset([cached]) if composed else cached, 2), []
    for batch in itertools.islice(batches, 6):
        seen.append(batch)
        settings.step += 1  # The dataset does not read this one.
        settings.scale = settings.step // 2
    assert torch.cat(labels(seen)).tolist() == [100 * (index // 4) + index for index in range(12)]
    assert os.getpid() not in processes(seen[:2]) and processes(seen[2:]) == {os.getpid()}
    assert len(list(batches)) == 6


def opening(self, index):
    if self.state is None:
        self.state = {"first": index}
    return self.state["first"]


def reopening(self, index):
    if index == 5 or self.state is None:
        self.state = (self.state or 0) + 1
    return self.state


def tallying(self, index):
    tally = np.zeros(2)
    tally[self.state[index % 2]] += 1
    return tally


@pytest.mark.parametrize(("function", "starts"), [(opening, True), (reopening, False)])
def test_they_start_once_what_is_set_up_at_first_use_is_there(photos, function, starts):
    cached = recorded(dataset := Stateful(photos, function, None))
    dataset.state, order = None, {"batch_size": 2, "sampler": [3, 1, 5, 0, 2, 4]}
    ours, stock = loader(cached, **order), data.DataLoader(Stateful(photos, function, None), **order)
    for epoch in range(3):
        assert_same(labels(batches := list(ours)), labels(stock))
        assert (os.getpid() not in processes(batches)) == (starts and epoch > 0)


def opening_and_remembering(self, index):
    previous = vars(self).get("last", -1)
    vars(self).update(last=index)
    return opening(self, 0) + (previous if index == 6 else 0)


def test_setting_up_at_first_use_hides_no_other_state(photos):
    cached = recorded(Stateful(photos, opening_and_remembering, None))
    ours, stock = loader(cached, 2), data.DataLoader(Stateful(photos, opening_and_remembering, None), 2)
    for _ in range(2):
        assert_same(labels(list(ours)), labels(stock))


def test_a_count_in_a_local_array_is_no_state(photos):
    assert os.getpid() not in processes(loader(recorded(Stateful(photos, tallying, [1, 0])), 2))


@pytest.mark.parametrize("seed", [None, 3])
def test_albumentations_has_them_unless_it_is_seeded(photos, seed):
    library = pytest.importorskip("albumentations")
    steps = library.Compose([library.RandomCrop(1, 1)], seed=seed)
    numbers = np.arange(250_000, dtype=np.float32).reshape(500, 500)
    cached = recorded(Stateful(photos, lambda self, _: self.state(image=numbers)["image"].item(), steps))
    batches = loader(cached, 2)
    drawn = [*batches, *batches]
    assert len(torch.cat(labels(drawn)).unique()) > 20
    assert (os.getpid() in processes(drawn)) == (seed is not None)


@pytest.mark.parametrize("draw", [random.randint, np.random.randint])
def test_a_function_that_is_imported_by_name_is_no_private_generator(photos, draw):
    dataset = Stateful(photos, lambda self, _: self.state(0, 9), draw)
    assert os.getpid() not in processes(loader(recorded(dataset), 2))
