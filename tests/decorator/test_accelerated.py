"""The decorator, against the same function without it."""

import collections
import gc
import inspect
import shutil
import weakref

import pytest
import torch
from torch import nn
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

import cachedata
from cachedata import CacheError, CacheWarning
from tests.loader.test_loader import ARGUMENTS, Stream, fixed
from tests.support.common import (
    Listed,
    as_kind,
    assert_same,
    augmentation,
    cache,
    loader,
    pictures,
    pixels,
    seed_all,
)

Pair = collections.namedtuple("Pair", "train test")
accelerated = cachedata.accelerated(progress=False, num_workers=0)


def given(*args, **kwargs):
    """Return what it was called with."""
    return args, kwargs


def batches_of(batches):
    return list(batches)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name != "collate in workers"])
def test_the_settings_are_the_original_loaders(name):
    results = []
    for function in (accelerated(batches_of), batches_of):
        seed_all(0)
        original = data.DataLoader(fixed(), **ARGUMENTS[name]())
        results.append([function(original), function(original)])
    assert_same(*results)


def test_loaders_are_found_wherever_they_are_and_the_callers_containers_stay():
    one, other = data.DataLoader(fixed(), 2, timeout=3, num_workers=1), data.DataLoader(fixed(), 3)
    listed, history, circle = [one, "x"], [], []
    circle.append(circle)
    named = {"inner": Pair(other, one), "history": history}
    args, kwargs = cachedata.accelerated(given)(one, listed, circle, named=named, last=other)
    assert type(args[0]) is cachedata.DataLoader
    assert (args[0].dataset.explain().backend, args[0].timeout) == ("memory", 3)
    assert args[1] == [args[0], "x"]
    assert kwargs["named"]["inner"] == Pair(kwargs["last"], args[0])
    assert kwargs["last"].batch_size == 3
    assert kwargs["named"]["history"] is history
    assert args[2] is circle
    assert (listed, named["inner"]) == ([one, "x"], (other, one))


def test_what_the_function_writes_into_a_container_reaches_the_caller():
    @accelerated
    def train(config, loaders):
        config["best"] = 1
        loaders.append("done")
        raise KeyboardInterrupt

    original = data.DataLoader(fixed())
    config, loaders = {"loader": original}, [original]
    with pytest.raises(KeyboardInterrupt):
        train(config, loaders)
    assert (config, loaders) == ({"loader": original, "best": 1}, [original, "done"])


@pytest.mark.parametrize("anew", [False, True])
def test_a_second_call_reuses_the_cache_and_draws_afresh(anew):
    dataset = Listed(pictures(), augmentation())
    original = data.DataLoader(dataset, 12)
    train = accelerated(lambda batches: (batches, next(iter(batches))[0]), seed=1)
    _, first = train(data.DataLoader(dataset, 12) if anew else original)
    dataset.reads.clear()
    ours, second = train(data.DataLoader(dataset, 12) if anew else original)
    assert not dataset.reads
    assert not torch.equal(first, second)
    assert [record.epoch for record in ours.stats.epochs] == [0, 1]


def test_what_changed_between_calls_is_noticed(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "images")
    dataset = datasets.ImageFolder(root, v1.Compose([v1.Resize((8, 8)), v1.ToTensor()]))
    original, train = data.DataLoader(dataset, 24), accelerated(batches_of)
    for change in (
        lambda: None,
        lambda: setattr(dataset.transform.transforms[0], "size", (6, 6)),
        lambda: dataset.transform.transforms.append(v1.RandomHorizontalFlip(1)),
        lambda: as_kind(pixels(9, 9, 3), "pil").save(dataset.samples[7][0]),
        lambda: dataset.samples.pop(),
        lambda: setattr(original, "collate_fn", len),
    ):
        change()
        assert_same(train(original), list(original))


def test_caches_that_are_of_no_more_use_are_freed():
    train = accelerated(lambda batches: weakref.ref(batches.dataset))
    original = data.DataLoader(fixed())
    kept, dropped = train(original), train(data.DataLoader(fixed()))
    train(data.DataLoader(fixed()))
    gc.collect()
    assert dropped() is None
    assert train(original)() is kept() is not None


def test_batches_follow_the_model():
    def device(batches, *_, **__):
        return next(iter(batches))[0].device.type

    def moving(model, batches):
        model.to("meta")
        return device(batches)

    original, loss = data.DataLoader(fixed()), nn.CrossEntropyLoss(torch.ones(2))
    assert accelerated(device)(original, loss, models=[nn.Linear(1, 1, device="meta")]) == "meta"
    assert accelerated(device)(original) == "cpu"
    assert accelerated(device, device="meta")(original, nn.Linear(1, 1)) == "meta"
    assert accelerated(moving)(nn.Linear(1, 1), original) == "meta"


def test_options_reach_the_cache_and_the_loader(tmp_path):
    (ours,), _ = accelerated(given, path=tmp_path, dtype=torch.float64)(data.DataLoader(fixed()))
    assert ours.dataset.explain().path.parent == tmp_path
    assert next(iter(ours))[0].dtype == torch.float64


def test_skipped_samples_leave_the_sampler():
    dataset, train = Listed([1, 2, "three", 4, 5], abs), accelerated(batches_of, on_error="skip")
    for shuffle in (False, True):
        assert sorted(train(data.DataLoader(dataset, 5, shuffle))[0][0].tolist()) == [1, 2, 4, 5]
    with pytest.raises(CacheError, match="no longer lines up"):
        train(data.DataLoader(dataset, sampler=[4, 0]))


def test_what_it_cannot_speed_up_still_runs_and_it_says_so():
    class Own(data.DataLoader):
        pass

    function, own = accelerated(given), Own(fixed())
    with pytest.warns(CacheWarning, match="given was given no DataLoader") as caught:
        assert function(1, rate=2) == ((1,), {"rate": 2})
    assert caught[0].filename == __file__
    with pytest.warns(CacheWarning, match="leaves the Own"):
        assert function(own)[0] == (own,)
    with pytest.warns(CacheWarning, match="Stream runs uncached"):
        assert len(list(iter(function(data.DataLoader(Stream(), 3))[0][0]))) == 3
    ours, cached = loader(fixed()), cache(fixed())
    (same, replaced), _ = function(ours, data.DataLoader(cached))
    assert (same, replaced.dataset) == (ours, cached)


def test_it_looks_like_the_function_and_refuses_bad_options():
    assert (accelerated(given).__doc__, inspect.signature(accelerated(given))) == (
        given.__doc__,
        inspect.signature(given),
    )
    for call, message in (
        (lambda: accelerated(batch_size=3), "no option 'batch_size'"),
        (lambda: accelerated("caches"), "by keyword"),
        (lambda: accelerated(device="gpu"), "not a device"),
    ):
        with pytest.raises(CacheError, match=message):
            call()


def test_alternating_calls_keep_the_caches_of_datasets_that_the_caller_holds():
    sets = [Listed(pictures(), augmentation()) for _ in range(2)]
    names = set(vars(sets[0]))
    run = accelerated(lambda batches: (batches.dataset, batches.state_dict()["epoch"], list(batches)), seed=1)
    first, _, again = (run(data.DataLoader(sets[number], 12)) for number in (0, 1, 0))
    assert again[:2] == (first[0], 1)
    assert set(vars(sets[0])) == names


def test_one_seed_gives_no_two_loaders_the_same_draws():
    dataset = Listed(pictures(), augmentation())
    run = accelerated(lambda *loaders: [next(iter(batches))[0] for batches in loaders], seed=1)
    made = run(data.DataLoader(dataset, 12), data.DataLoader(dataset, 12))
    made += run(data.DataLoader(data.Subset(dataset, range(12)), 12))
    assert len({images.numpy().tobytes() for images in made}) == 3
    assert_same(made[0], next(iter(loader(cache(dataset), 12, seed=1)))[0])


def test_what_the_function_assigns_to_the_dataset_reaches_the_callers():
    def train(batches):
        first = list(batches)
        batches.dataset.transform, batches.dataset.mode = abs, "eval"
        return first, batches.dataset[0], list(batches)

    results = []
    for function in (accelerated(train), train):
        dataset = Listed([-1, -2], float)
        original = data.DataLoader(dataset, 2)
        first = function(original)
        assert (dataset.transform, dataset.mode) == (abs, "eval")
        dataset.transform = float
        results.append([first, function(original)])
    assert_same(*results)
