"""The loader against PyTorch's DataLoader: arguments, structure, order and devices."""

import collections
import inspect
import threading
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import cachedata
from cachedata import CacheError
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

Pair = collections.namedtuple("Pair", "left right")


def fixed(count=23):
    return Listed(pictures(count), v1.Compose([v1.CenterCrop(10), *tail(v1, "pil", 3)]))


def two_epochs(make, dataset, arguments):
    seed_all(5)
    batches = make(dataset, **arguments())
    return len(batches), list(batches), list(batches), next_draws()


def test_the_signature_is_torchs_and_then_ours():
    ours, theirs = (inspect.signature(cls).parameters for cls in (cachedata.DataLoader, data.DataLoader))
    assert issubclass(cachedata.DataLoader, data.DataLoader)
    described = [[(p.name, p.kind, p.default) for p in parameters.values()] for parameters in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]
    assert {name for name in vars(loader([1])) if not name.startswith("_")} <= set(ours)


ARGUMENTS = {
    "defaults": dict,
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 5, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "list": lambda: {"batch_size": 2, "sampler": [3, 22, 3, np.int64(0), 7]},
    "tensor": lambda: {"batch_size": 2, "sampler": torch.tensor([4, 2, 9])},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(23), 50)},
    "replacement": lambda: {"batch_size": 4, "sampler": data.RandomSampler(range(23), True, 70)},
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(23), 2, 1)},
    "batch_sampler": lambda: {"batch_sampler": [[1], [5, 4, 3], (2, 2)]},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "unbatched collate": lambda: {"batch_size": None, "collate_fn": lambda sample: sample[::-1]},
    "collate": lambda: {"batch_size": 4, "collate_fn": lambda samples: {"all": samples}},
    "workers": lambda: {"batch_size": 4, "shuffle": True, "num_workers": 2, "prefetch_factor": 3},
    "collate in workers": lambda: {"batch_size": 4, "shuffle": True, "num_workers": 2, "collate_fn": list},
}


@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=list(ARGUMENTS))
def test_arguments_mean_what_they_do_for_torch(arguments):
    dataset = fixed()
    assert_same(
        two_epochs(loader, cache(dataset), arguments), two_epochs(data.DataLoader, dataset, arguments)
    )


@settings(max_examples=40)
@given(st.integers(1, 150), st.integers(1, 40), st.booleans(), st.booleans())
def test_the_shuffle_is_pytorchs(count, size, drop_last, own_generator):
    def arguments():
        generator = torch.Generator().manual_seed(2) if own_generator else None
        return {"batch_size": size, "shuffle": True, "drop_last": drop_last, "generator": generator}

    dataset = list(range(count))
    assert_same(
        two_epochs(loader, cache(dataset), arguments), two_epochs(data.DataLoader, dataset, arguments)
    )


@pytest.mark.parametrize("draws", [None, 800])
def test_an_epoch_broken_off_leaves_the_generator_as_pytorch_does(draws):
    def starts(make, dataset):
        generator = torch.Generator().manual_seed(0)
        sampler = draws and data.RandomSampler(dataset, num_samples=draws, generator=generator)
        batches = make(dataset, 2, not draws, sampler, generator=generator)
        return [[batch for _, batch in zip(range(35), batches, strict=False)] for _ in range(2)]

    assert_same(starts(loader, cache(range(80))), starts(data.DataLoader, range(80)))


def test_image_folder_batches_equal_pytorchs(folder, kernels):
    dataset = datasets.ImageFolder(
        folder, v1.Compose([v1.Resize(36), v1.CenterCrop(32), *tail(v1, "pil", 3)])
    )
    ours = list(loader(cache(dataset), 5))
    assert_same(ours, list(data.DataLoader(dataset, 5)))
    assert all(images.is_contiguous() for images, _ in ours)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("module", [v1, v2])
def test_structure_and_dtypes_are_default_collates(module, workers):
    def getitem(self, i):
        return {
            "image": self.transform(self.items[i]),
            "numbers": (i, i / 3, i % 2 == 0, np.int16(i), np.float32(i), np.bool_(i)),
            "names": Pair(f"n{i}", [b"x", "y"]),
            "name": str(i),
            "arrays": [np.full((2, 3), i, np.uint16), np.array(1.5), np.zeros(0), [i, 2], [0.5]],
            "tensors": collections.OrderedDict(
                scalar=torch.tensor(i),
                half=torch.full((3,), i, dtype=torch.bfloat16),
                raw=v1.PILToTensor()(self.items[i]),
                long=v1.PILToTensor()(self.items[i]).long(),
                float=torch.full((2, 3, 4), i / 7),
                mask=tv_tensors.Mask(torch.full((1, 2, 2), i, dtype=torch.uint8)),
                typed=tv_tensors.Image(torch.full((1, 2, 2), i, dtype=torch.uint8)),
                size=torch.Size([i, 1]),
            ),
        }

    steps = [cachedata.stochastic(lambda picture: picture), *tail(module, "pil", 3)]
    dataset = Custom(getitem, pictures(), module.Compose(steps))
    cached = cache(dataset)
    assert_same(list(loader(cached, 5, num_workers=workers)), list(data.DataLoader(dataset, 5)))
    assert_same(list(loader(cached, 5, collate_fn=list)), list(data.DataLoader(dataset, 5, collate_fn=list)))
    assert_same(list(loader(cached, None)), list(data.DataLoader(dataset, None)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_of_mixed_image_modes(workers):
    items = [picture.convert(("RGB", "L", "P")[n % 3]) for n, picture in enumerate(pictures())]
    steps = [cachedata.stochastic(v1.CenterCrop(8)), lambda picture: picture.convert("RGB"), v1.ToTensor()]
    dataset = Listed(items, v1.Compose(steps))
    assert_same(list(loader(cache(dataset), 5, num_workers=workers)), list(data.DataLoader(dataset, 5)))


def test_a_sampler_of_lists_without_batching():
    dataset = data.TensorDataset(torch.arange(10))
    arguments = {"batch_size": None, "sampler": data.BatchSampler(range(10), 4, False)}
    assert_same(list(loader(cache(dataset), **arguments)), list(data.DataLoader(dataset, **arguments)))


def test_splits_of_a_cache_are_batched_by_our_loader():
    dataset = fixed()
    splits = [
        data.Subset(data.Subset(d, range(20, 0, -1)), np.array([3, 9, 0, 5, 7]))
        for d in (cache(dataset), dataset)
    ]
    with patch.object(cachedata.CachedDataset, "_batched", side_effect=AssertionError):
        ours = two_epochs(loader, splits[0], ARGUMENTS["shuffle"])
    assert_same(ours, two_epochs(data.DataLoader, splits[1], ARGUMENTS["shuffle"]))


class Stream(data.IterableDataset):
    def __iter__(self):
        return ((n, torch.rand(2)) for n in range(7))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Stream(), Listed(pictures(), augmentation())])
def test_other_datasets_load_as_under_pytorchs_loader(dataset, workers):
    results = []
    for make in (loader, data.DataLoader):
        seed_all(0)
        results.append((list(iter(make(dataset, 3, num_workers=workers))), next_draws()))
    assert_same(*results)


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "forkserver"}]
)
def test_a_cache_under_pytorchs_loader(arguments):
    dataset = fixed()
    assert_same(list(data.DataLoader(cache(dataset), 5, **arguments)), list(data.DataLoader(dataset, 5)))


def test_getitems_is_keyed_by_one_draw():
    cached = cache(Listed(pictures(1), v1.Compose([augmentation(), as_written(v1.RandomErasing(1))])))
    seed_all(0)
    torch.empty((), dtype=torch.int64).random_()
    expected = next_draws()
    seed_all(0)
    first = cached.__getitems__([0] * 8)
    assert next_draws() == expected
    assert len({image.numpy().tobytes() for image, _ in first}) == 8
    assert not torch.equal(first[0][0], cached.__getitems__([0])[0][0])
    seed_all(0)
    assert_same(cached.__getitems__([0] * 8), first)
    assert cached.__getitems__([]) == []


class Relabelled(cachedata.CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], -1


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index][0], -1

    def __getattr__(self, name):
        return getattr(self.dataset, name)


@pytest.mark.parametrize("make", [loader, data.DataLoader])
def test_users_own_getitem_is_never_bypassed(make):
    subclass = Relabelled(fixed(), progress=False)
    for dataset in (
        subclass,
        data.Subset(subclass, range(4)),
        Forwarding(cache(fixed())),
        cache(Forwarding(fixed())),
    ):
        assert next(iter(make(dataset, 4)))[1].tolist() == [-1] * 4


def test_users_code_runs_on_the_calling_thread():
    threads = set()

    def note(value):
        threads.add(threading.current_thread())
        return value

    steps = v1.Compose([v1.RandomCrop(8), note, v1.ToTensor()])
    batches = loader(cache(Listed(pictures(), steps)), 2, sampler=map(note, range(12)), collate_fn=note)
    assert len(list(iter(batches))) == 6
    assert threads == {threading.current_thread()}


def test_kernels_run_ahead_while_the_caller_is_busy():
    from cachedata.kernels import runner

    ran, run = threading.Semaphore(0), runner._run
    with patch.object(runner, "_run", lambda *arguments: (run(*arguments), ran.release())):
        batches = iter(loader(cache(fixed()), 2))
        next(batches)
        assert all(ran.acquire(timeout=60) for _ in range(3))


def test_python_steps_run_in_the_workers():
    def mark(worker):
        data.get_worker_info().dataset.mark = worker + 1

    def which(_):
        info = data.get_worker_info()
        return getattr(info.dataset, "mark", 0) if info else 0

    cached = cache(Listed(pictures(), cachedata.stochastic(which)))
    assert [marks[0] for marks, _ in loader(cached, 3, num_workers=2, worker_init_fn=mark)] == [1, 2, 1, 2]
    unordered = loader(cached, 3, num_workers=2, in_order=False)
    assert sorted(torch.cat([indices for _, indices in unordered]).tolist()) == list(range(12))


def test_pin_memory_without_a_gpu_is_harmless():
    assert_same(list(loader(cache(fixed()), 5, pin_memory=True)), list(data.DataLoader(fixed(), 5)))


@pytest.mark.parametrize("wrap", [cache, lambda dataset: dataset])
def test_tensors_move_to_the_device_and_strings_stay(wrap):
    dataset = Custom(
        lambda self, i: {"x": Pair(self.transform(self.items[i]), i), "s": "a"}, pictures(), v1.ToTensor()
    )
    batches = loader(wrap(dataset), 5, device="meta")
    batch = next(iter(batches))
    assert (batch["x"].left.device.type, batch["x"].right.device.type, batch["s"]) == (
        "meta",
        "meta",
        ["a"] * 5,
    )
    assert len(iter(batches)) == len(list(batches)) == 3


def test_auto_is_the_current_gpu_if_there_is_one(monkeypatch):

    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert next(iter(cachedata.DataLoader(cache(fixed()))))[0].device.type == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda"}, "needs a GPU"),
        ({"device": "gpu"}, "not a device"),
        ({"seed": 0.5}, "whole number"),
    ],
)
def test_bad_arguments(arguments, message):
    with patch.object(torch.cuda, "is_available", lambda: False), pytest.raises(CacheError, match=message):
        loader([1], **arguments)
