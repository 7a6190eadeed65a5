"""Datasets that are made of caches give the bare cache's batches, and the user's code runs as written."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachedata import CachedDataset, CacheError, stochastic
from cachedata.batching.pipeline import Pipeline
from cachedata.composition import reading
from cachedata.composition.composition import Composition
from tests.composition import shapes
from tests.composition.shapes import Calling, Forwarding
from tests.support import gpu_cases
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

pytestmark = pytest.mark.usefixtures("one_probe")
gpu = gpu_cases.gpu
COUNT = 24
BACKWARDS = list(range(COUNT))[::-1]


class Subclass(CachedDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label


def source(transform=None):
    return Listed(pictures(COUNT), transform or augmentation())


def subclassed(dataset):
    return Subclass(dataset, progress=False, num_workers=0)


def halves(dataset, **options):
    return [cache(data.Subset(dataset, span), **options) for span in (range(9), range(9, COUNT))]


def epochs(dataset, count=2, size=5, **options):
    batches = loader(dataset, size, **{"shuffle": True, "seed": 3, **options})
    return [list(batches) for _ in range(count)]


@pytest.fixture
def singles(monkeypatch):
    """The reads that were made one by one."""
    made, sample, batch = [], Pipeline.sample, reading.member_batch
    monkeypatch.setattr(Pipeline, "sample", lambda *given: made.append(given) or sample(*given))
    monkeypatch.setattr(reading, "member_batch", lambda *given: made.append(given) or batch(*given))
    return made


#: Each has the dataset's samples, in order.
SHAPES = {
    "concat": lambda d: data.ConcatDataset(halves(d)),
    "plus": lambda d: data.Subset(c := cache(d), range(7)) + data.Subset(c, torch.arange(7, COUNT)),
    "forwarding": lambda d: Forwarding(cache(d)),
    "delegating": lambda d: shapes.Delegating(cache(d)),
    "subclass": subclassed,
    "nested": lambda d: data.Subset(data.ConcatDataset(map(Forwarding, halves(d))), range(COUNT)),
    "around concat": lambda d: shapes.Copying(data.ConcatDataset(halves(d))),
    "table": lambda d: shapes.Picked(data.Subset(cache(d), BACKWARDS), np.array(BACKWARDS)),
    "own subset": lambda d: shapes.OwnSubset(cache(d), range(COUNT)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_batches_are_those_of_the_bare_cache(shape, singles):
    expected, composed = epochs(cache(source())), SHAPES[shape](source())
    singles.clear()
    assert_same(epochs(composed), expected)
    assert not singles


def turned(image):
    return image.rotate(random.uniform(0, 90))


TRANSFORMS = {
    "passes": lambda: [v1.RandomResizedCrop(9), v1.ColorJitter(0.5), v1.ToTensor(), v1.RandomErasing(0.7)],
    "planes": lambda: [v2.ToImage(), v2.RandomCrop(8), v2.RandomChannelPermutation()],
    "bytes": lambda: [v1.RandomCrop(8), v1.PILToTensor()],
    "python": lambda: [v1.RandomCrop(8), turned, v1.ToTensor()],
    "narrowed": lambda: [v1.ToTensor(), v1.RandomCrop(8), v1.ConvertImageDtype(torch.float16)],
    "bfloat16": lambda: [v1.RandomCrop(8), v1.ToTensor(), v1.ConvertImageDtype(torch.bfloat16)],
}


@pytest.mark.parametrize("steps", TRANSFORMS)
def test_each_kind_of_last_step(steps, kernels):
    dataset = source(v1.Compose(TRANSFORMS[steps]()))
    expected, joined = epochs(cache(dataset), 1), data.ConcatDataset(halves(dataset))
    for composed in (joined, Forwarding(joined)):
        assert_same(epochs(composed, 1), expected, 1e-6 if kernels == "torch" else 0)


@pytest.mark.parametrize("shape", ["concat", "nested"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16, "memory_format": torch.channels_last},
        {"collate_fn": list},
        {"collate_fn": list, "num_workers": 2},
        {"size": None},
        {"size": 1},
    ],
    ids=str,
)
def test_the_loaders_options(shape, options):
    batches, expected = (epochs(each, 1, **options) for each in (SHAPES[shape](source()), cache(source())))
    assert_same(batches, expected)
    if "dtype" in options:
        assert batches[0][0][0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", ["concat", "nested"])
@pytest.mark.parametrize("options", [{}, {"memory_format": torch.channels_last}])
def test_on_a_gpu(shape, options, gpu):
    gpu_cases.check(gpu, SHAPES[shape](source()), 3, shuffle=True, **options)


def test_members_on_disk_and_under_a_budget(tmp_path):
    first, second = (data.Subset(source(), span) for span in (range(9), range(9, COUNT)))
    joined = cache(first, path=tmp_path) + cache(second, max_bytes=3000)
    assert joined.datasets[1].explain().computed
    assert_same(epochs(joined), epochs(cache(source())))


def fixed():
    return source(v1.Compose([v1.CenterCrop(8), v1.ToTensor()]))


#: Each takes a function that caches a dataset, or one that does not.
ANY_WRAPPERS = {
    "index": lambda c: shapes.WithIndex(c(fixed())),
    "dict": lambda c: shapes.AsDict(c(fixed())),
    "backwards": lambda c: shapes.Backwards(c(fixed())),
    "one uncached": lambda c: c(fixed()) + fixed() + shapes.Backwards(c(fixed())),
    "stack": lambda c: data.StackDataset(a=c(fixed()), b=shapes.Backwards(c(fixed())), n=list(range(COUNT))),
    "other labels": lambda c: c(fixed()) + c(Listed(pictures(4), fixed().transform, float)),
    "edits": lambda c: Calling(c(fixed()), lambda self, i: self.dataset[i][0].mul_(i)),
    "transposes": lambda c: Calling(c(fixed()), lambda self, i: self.dataset[i][0].transpose_(1, 2)),
    "lands twice": lambda c: Calling(c(fixed()), lambda self, i: [self.dataset[np.int64(i)][0]] * 2),
}


@pytest.mark.parametrize("kind", ANY_WRAPPERS)
@pytest.mark.parametrize("make", [loader, data.DataLoader], ids=["ours", "stock"])
def test_the_plain_datasets_batches(kind, make):
    composed, plain = (ANY_WRAPPERS[kind](each) for each in (cache, lambda dataset: dataset))
    order = np.random.default_rng(0).permutation(len(plain)).tolist()
    batches, expected = make(composed, 5, sampler=order), list(data.DataLoader(plain, 5, sampler=order))
    for _ in range(2):
        assert_same(list(batches), expected)


def test_a_wrong_prediction_gives_the_same_batch_and_is_learnt_from(singles):
    cached = cache(source())
    batches = loader(shapes.Backwards(cached), 5, shuffle=True, seed=3)
    first, missed = list(batches), len(singles)
    assert_same([first, list(batches)], epochs(data.Subset(cached, BACKWARDS)))
    assert len(singles) == missed == COUNT


@pytest.mark.parametrize("make", [loader, data.DataLoader], ids=["ours", "stock"])
def test_two_reads_of_one_index_draw_apart(make):
    cached = cache(Listed(pictures(2, (60, 60)), augmentation()))
    for dataset in (shapes.Twice(cached), data.StackDataset(*[Calling(cached, first_part)] * 2)):
        seed_all(0)
        batches = make(dataset, 8, sampler=[1] * 8)
        images = torch.cat([part for _ in range(2) for batch in batches for part in batch])
        assert len(images.unique(dim=0)) >= 30


def first_part(self, index):
    return self.dataset[index][0]


@pytest.mark.parametrize("make", [loader, data.DataLoader], ids=["ours", "stock"])
def test_the_wrapper_runs_once_for_each_sample_and_what_it_keeps_is_its_own(make, singles):
    kept = []

    def keeping(self, index):
        image, _ = self.dataset[index]
        kept.append((index, image[1:].numpy(), image.clone()))
        return image

    dataset = Calling(cache(source()), keeping)
    singles.clear()
    batches = list(make(dataset, 5))
    assert [index for index, _, _ in kept] == list(range(COUNT)) and not singles
    assert_same(torch.cat(batches), torch.stack([copy for _, _, copy in kept]))
    batches[0].zero_()
    kept[-1][1][:] = 0
    assert all(np.array_equal(view, copy[1:]) for _, view, copy in kept[:-1])
    assert_same(batches[-1][-1], kept[-1][2])


def test_images_are_not_copied_and_each_has_a_storage_of_its_own():
    def noting(self, index):
        image, _ = self.dataset[index]
        return image, image, image.data_ptr(), image.untyped_storage().nbytes()

    for images, again, addresses, sizes in loader(
        Calling(data.ConcatDataset(halves(source())), noting), 6, True
    ):
        assert addresses.tolist() == [image.data_ptr() for image in images]
        assert set(sizes.tolist()) == {images[0].nbytes}
        assert torch.equal(images, again) and images.data_ptr() != again.data_ptr()


def test_large_images_that_a_wrapper_has_made():
    plain = Listed(pictures(4, (300, 300)), v1.ToTensor())
    ours, theirs = (
        Calling(each, lambda self, i: self.dataset[i][0].flip(2)) for each in (cache(plain), plain)
    )
    assert_same(list(loader(ours, 4)), list(data.DataLoader(theirs, 4)))


def seeded_pair(self, index):
    views = []
    for _ in range(2):
        torch.manual_seed(index)
        views.append(self.dataset[index][0])
    return views


@pytest.mark.parametrize("make", [loader, data.DataLoader], ids=["ours", "stock"])
def test_a_wrapper_that_seeds_gets_equal_draws(make):
    cached = cache(source())
    for dataset in (shapes.Paired(cached), Calling(cached, seeded_pair)):
        for first, second in make(dataset, 6):
            assert torch.equal(first, second)


def test_seeding_that_no_code_shows():
    def getitem(self, index):
        self.start(7)
        return self.dataset[0][0]

    dataset = Calling(cache(source()), getitem)
    dataset.start = torch.default_generator.manual_seed
    assert Composition.of(dataset) is not None
    assert len(torch.cat(list(loader(dataset, 6))).unique(dim=0)) == 1


class Scaled:
    def __init__(self):
        self.factor, self.settings = 1, {"offset": 0}

    def __call__(self, value):
        return value * self.factor + self.settings["offset"]

    def choose(self, factor):
        self.factor = factor


def sets_attribute(self, index):
    self.dataset.transform.__wrapped__.factor = index
    return self.dataset[index][0]


def calls_setter(self, index):
    self.dataset.transform.__wrapped__.choose(index)
    return self.dataset[index][0]


def sets_item(self, index):
    self.dataset.transform.__wrapped__.settings["offset"] = index - 1
    return self.dataset[index][0]


def sets_shared_item(self, index):
    self.shared["offset"] = index - 1
    return self.dataset[index][0]


@pytest.mark.parametrize("getitem", [sets_attribute, calls_setter, sets_item, sets_shared_item])
@pytest.mark.parametrize("make", [loader, data.DataLoader], ids=["ours", "stock"])
def test_a_wrapper_that_changes_a_step_before_each_read(getitem, make):
    dataset = Calling(cache(Listed([1] * 8, stochastic(step := Scaled()))), getitem)
    if getitem is sets_shared_item:
        dataset.shared = step.settings
    assert torch.cat(list(make(dataset, 4))).tolist() == list(range(8))


def test_a_wrapper_that_counts_is_batched(singles):
    def counting(self, index):
        self.count += 1
        sample = {}
        sample["image"], sample["label"] = self.dataset[index]
        return sample

    dataset = Calling(cache(source()), counting)
    dataset.count = 0
    singles.clear()
    assert len(list(loader(dataset, 6))) == 4 and dataset.count == COUNT and not singles


def refuse_five(value):
    if value == 5 and refuse_five.armed:
        raise ValueError("five")
    return value


def test_errors_arrive_where_they_would(monkeypatch):
    def careful(self, index):
        try:
            return self.dataset[index][0]
        except CacheError:
            return -1

    monkeypatch.setattr(refuse_five, "armed", False, raising=False)
    cached = cache(Listed(list(range(12)), stochastic(refuse_five)))
    refuse_five.armed = True
    assert torch.cat(list(loader(Calling(cached, careful), 4))).tolist() == [*range(5), -1, *range(6, 12)]
    for dataset, error, text in (
        (data.ConcatDataset([cached]), CacheError, "sample 5 failed in refuse_five"),
        (shapes.Picked(cached, [0, 1, 2, 3, 4, 99, 6, 7, 8]), IndexError, "99"),
        (
            Calling(cached, lambda self, i: (self.dataset[i % 4][0] + i // 4 * 4, 1 / (i - 6))),
            ZeroDivisionError,
            "",
        ),
    ):
        batches = iter(loader(dataset, 4))
        assert next(batches)[0].tolist() == [0, 1, 2, 3]
        with pytest.raises(error, match=text or None):
            next(batches)
        assert next(batches)[0][0] == 8


def mixing(self, index):
    other = random.randrange(len(self.dataset))
    return self.dataset[index][0] + self.dataset[other][0] * torch.rand(()), np.random.rand()


def test_a_wrappers_draws_follow_the_seed_and_not_the_workers():
    dataset = Calling(cache(source()), mixing)
    seed_all(1)
    expected, after = epochs(dataset), next_draws()
    seed_all(1)
    assert after == next_draws()
    assert not torch.equal(expected[0][0][1], expected[1][0][1])
    assert_same(epochs(dataset, num_workers=2, persistent_workers=True), expected)


def backwards(self, index):
    return self.dataset[index], self.dataset[BACKWARDS[index]]


@pytest.mark.parametrize(("getitem", "times"), [(mixing, 1), (backwards, 0)])
def test_it_says_once_that_reads_cannot_be_predicted(getitem, times, capsys):
    epochs(Calling(cache(source()), getitem), count=4, num_workers=0)
    assert capsys.readouterr().err.count("Calling reads other samples from its cache in each epoch") == times


@pytest.mark.slow
def test_workers_that_are_not_forked():
    dataset = Calling(subclassed(source()) + cache(source()), mixing)
    assert_same(epochs(dataset, 1, num_workers=1, multiprocessing_context="forkserver"), epochs(dataset, 1))


def test_workers_start_only_for_work_of_the_users():
    cached = cache(source())
    for dataset in (cached + cached, shapes.WithIndex(cached), shapes.AsDict(cached), subclassed(source())):
        assert not Composition.of(dataset).runs_python
    in_worker = Calling(cached, lambda self, i: data.get_worker_info() is not None)
    assert torch.cat(list(loader(in_worker, 12, num_workers=1))).all()
    assert Composition.of(cached + source()).runs_python


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("shape", ["concat", "mixing"])
def test_resuming(shape, seed):
    dataset = Calling(cache(source()), mixing) if shape == "mixing" else SHAPES[shape](source())
    first, second = (loader(dataset, 3, shuffle=True, seed=seed) for _ in range(2))
    list(first)
    batches = iter(first)
    next(batches), next(batches)
    state, expected = first.state_dict(), [*batches, *first]
    second.load_state_dict(state)
    assert_same([*second, *second], expected)


@pytest.mark.parametrize("seed", [None, 4])
def test_resuming_an_epoch_of_torchs_own_iterator(seed):
    first = loader(fixed() + fixed(), 5, shuffle=True, seed=seed)
    batches = iter(first)
    next(batches)
    second = loader(cache(fixed()) + cache(fixed()), 5, shuffle=True, seed=seed)
    second.load_state_dict(first.state_dict())
    expected = list(batches)
    assert_same(list(second), expected)


@pytest.mark.parametrize("shape", ["concat", "nested", "subclass"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True, "collate_fn": list}])
def test_changes_to_the_members(shape, options):
    dataset = fixed()
    batches = loader(SHAPES[shape](dataset), 5, **options)
    stock = data.DataLoader(dataset, 5, collate_fn=options.get("collate_fn"))
    assert_same(list(batches), list(stock))
    dataset.items[20] = dataset.items[0]
    assert_same(list(batches), list(stock))
    dataset.transform = v1.Compose([v1.CenterCrop(5), v1.ToTensor()])
    assert_same(list(batches), list(stock))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_stock_loader_gets_batches_too(shape, singles):
    composed = SHAPES[shape](source())
    singles.clear()
    runs = []
    for dataset in (composed, cache(source())):
        seed_all(2)
        runs.append(list(data.DataLoader(dataset, 6, shuffle=True)))
    assert_same(*runs)
    assert not singles
