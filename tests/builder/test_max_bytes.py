"""`max_bytes=`: what is cached, and that nothing else depends on it."""

import collections
import copy
import multiprocessing
import os
import pickle
import random
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata import CacheError, CacheWarning, accelerated, deterministic
from cachedata.builder import build
from cachedata.builder.probing import spread
from cachedata.runtime import machine
from cachedata.storage.disk import DiskStore
from tests.support import gpus
from tests.support.common import (
    Custom,
    Listed,
    as_kind,
    as_written,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
    pixels,
    tail,
)
from tests.support.disk import every_store, files_in, lasting, needs

pytestmark = pytest.mark.filterwarnings("error::cachedata.CacheWarning")

#: Among 300 samples, one that no build reads unless it has room for it.
UNSEEN = max(set(range(300)).difference(*(spread(300, count) for count in (2, 4, 64))))


def ragged(count=24):
    return [as_kind(pixels(50 + n, 90 - n, 3, n), "pil") for n in range(count)]


def train(*steps):
    return v1.Compose([v1.RandomResizedCrop(12), *steps, v1.RandomHorizontalFlip(), *tail(v1, "pil", 3)])


def epochs(dataset, batch_size=7, count=2, **options):
    batches = loader(dataset, batch_size, shuffle=True, seed=5, **options)
    return [batch for _ in range(count) for batch in batches]


def with_mask(self, index):
    image = self.items[index]
    return self.transform(image, tv_tensors.Mask(np.asarray(image)[:, :, 0] // 64))


def two_forms(self, index):
    image = self.items[index].convert("L" if index % 3 else "RGB")
    return {"image": self.transform(image), "name": f"n{index}"}


DATASETS = {
    "train": lambda: Listed(ragged(), train()),
    "eval": lambda: Listed(ragged(), v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor()])),
    "python step": lambda: Listed(ragged(), train(as_written(v1.RandomRotation(30)))),
    "mask": lambda: Custom(with_mask, ragged(), v2.Compose([v2.RandomResizedCrop(9), *tail(v2, "pil", 3)])),
    "two schemas": lambda: Custom(
        two_forms, ragged(), v1.Compose([v1.RandomResizedCrop(9), v1.Grayscale(), v1.ToTensor()])
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_batches_are_identical_for_any_budget(name, kernels):
    dataset = DATASETS[name]()
    whole = cache(dataset)
    expected, size = epochs(whole), whole.explain().nbytes
    for budget in (0, size // 2, size - 1, size):
        cached = cache(dataset, max_bytes=budget)
        assert cached.explain().nbytes <= budget
        assert_same(epochs(cached), expected)
        assert (cached.explain().computed == 0) == (budget == size)


@pytest.mark.parametrize("name", ["train", "python step", "mask", "two schemas"])
def test_batches_are_identical_in_workers(name):
    dataset = DATASETS[name]()
    whole = cache(dataset)
    expected, half = epochs(whole), whole.explain().nbytes // 2
    assert_same(epochs(cache(dataset, max_bytes=half), num_workers=2, persistent_workers=True), expected)
    assert_same(epochs(cache(dataset, max_bytes=half, num_workers=2), count=1), expected[:4])


@every_store
def test_every_back_end_keeps_the_budget_and_computes_just_the_rest(tmp_path, kind):
    dataset = Listed(ragged(), train())
    cached = lasting(dataset, tmp_path, kind, max_bytes="200 kB")
    explanation = cached.explain()
    assert 160_000 < explanation.nbytes <= 200_000
    assert sum(file.stat().st_size for file in files_in(tmp_path)) <= 200_000
    assert f"{explanation.computed} samples are computed in each epoch" in str(explanation)
    dataset.reads.clear()
    batches = epochs(cached)
    assert collections.Counter(dataset.reads) == dict.fromkeys(range(24 - explanation.computed, 24), 2)
    assert_same(batches, epochs(cache(dataset)))
    assert_same_samples(cached, dataset, [0, 23])
    assert cached[-1][1] == 23


def test_exactly_the_first_samples_that_fit_are_cached_by_any_number_of_workers():
    sizes = [8 * random.Random(n).randrange(1, 300) for n in range(200)]
    dataset = [bytes([n]) * size for n, size in enumerate(sizes)]
    for budget, workers in ((50_000, 0), (50_000, 3), (111_111, 2)):
        cached = cache(dataset, max_bytes=budget, num_workers=workers)
        count = 200 - cached.explain().computed
        assert cached.explain().nbytes == cache(dataset[:count]).explain().nbytes <= budget
        assert cache(dataset[: count + 1]).explain().nbytes > budget
        assert list(cached) == dataset


@pytest.mark.linux
def test_with_default_arguments_only_the_cached_stage_leaves_the_process(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(build, "_WORTH_FORKING", 0)
    parent, seen = os.getpid(), []

    def read(self, index):
        worker = data.get_worker_info()
        return self.transform(index), worker is not None

    def step(number):
        seen.append(os.getpid())
        return number + random.random()

    cached = cache(Custom(read, range(12), step), max_bytes=0, num_workers=None)
    seen.clear()
    batches = list(loader(cached, 4, collate_fn=lambda samples: (os.getpid(), samples), worker_init_fn=exit))
    assert all(pid == parent and all(remote for _, remote in samples) for pid, samples in batches)
    assert seen == [parent] * 12
    assert not multiprocessing.active_children()


def test_other_loaders_copies_and_resumed_epochs_agree():
    dataset = Listed(ragged(), train())
    whole, half = cache(dataset), cache(dataset, max_bytes=150_000)

    def plain_loader(cached, **options):
        torch.manual_seed(1)
        return list(data.DataLoader(cached, 7, shuffle=True, **options))

    assert_same(plain_loader(half), plain_loader(whole))
    assert_same(plain_loader(half, num_workers=1), plain_loader(whole, num_workers=1))
    expected = epochs(whole, count=1)
    for clone in (pickle.loads(pickle.dumps(half)), copy.deepcopy(half)):
        assert clone.explain().computed
        assert_same(epochs(clone, count=1), expected)
    first = loader(cache(dataset, max_bytes=0, num_workers=2), 7, shuffle=True, seed=5)
    batches = iter(first)
    next(batches)
    second = loader(half, 7, shuffle=True, seed=5)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), expected[1:])


def test_a_sample_that_is_replayed_whole_is_read_once():
    def read(self, index):
        self.reads.append(index)
        return self.transform(image=index)

    dataset = Custom(read, range(12), lambda image: image + random.random())
    cached = cache(dataset, max_bytes=0)
    dataset.reads.clear()
    batches = epochs(cached, count=1)
    assert sorted(dataset.reads) == list(range(12))
    assert_same(batches, epochs(cache(dataset), count=1))


def test_threads_get_their_own_samples():
    def read(self, index):
        result = self.transform(Image.new("L", (2, 2), index))
        time.sleep(0.001)
        return result, index

    dataset = Custom(read, range(30), v1.ToTensor())
    with ThreadPoolExecutor(4) as pool:
        assert_same(
            list(pool.map(cache(dataset, max_bytes=0).__getitem__, range(30))),
            [dataset[n] for n in range(30)],
        )


@needs("lmdb")
def test_caches_take_turns_at_a_file_that_can_be_open_only_once(tmp_path):
    import lmdb

    with lmdb.open(str(tmp_path)) as base, base.begin(write=True) as writing:
        for n in range(12):
            writing.put(bytes([n]), bytes([n]))

    class Lazy(Listed):
        base = None

        def __getitem__(self, index):
            self.base = self.base or lmdb.open(str(tmp_path), readonly=True, lock=False)
            with self.base.begin() as reading:
                return reading.get(bytes([index]))[0]

    dataset = Lazy(range(12))
    first = cache(dataset, max_bytes=0)
    assert first[11] == 11
    second = cache(dataset, max_bytes=0, num_workers=1)
    assert [first[3], second[4], first[5]] == [3, 4, 5]
    assert next(iter(loader(second, 12))).tolist() == list(range(12))
    del first
    assert next(iter(loader(second, 12))).tolist() == list(range(12))


def test_the_stored_part_of_a_batch_is_requested_before_the_rest_is_computed(tmp_path, monkeypatch):
    dataset = Listed(ragged())
    cached = lasting(dataset, tmp_path, max_bytes=200_000)
    monkeypatch.setattr(DiskStore, "request", lambda _, indices: dataset.reads.append(indices.tolist()))
    dataset.reads.clear()
    cached.__getitems__([23, 0, 1])
    assert list(dataset.reads)[:2] == [[0, 1], 23]


def test_on_a_gpu_a_partial_cache_is_streamed(monkeypatch):
    gpu, dataset = gpus.Late(monkeypatch), Listed(ragged(), train())

    def fetched(cached, **options):
        copies = [gpu.read(batch) for batch in loader(cached, 5, seed=1, device=gpu.device, **options)]
        gpu.synchronize()
        return copies

    expected = fetched(cache(dataset), resident=False)
    assert_same(fetched(cache(dataset, max_bytes=150_000)), expected)
    with pytest.warns(CacheWarning, match="partial or compressed cache cannot be kept on the GPU"):
        assert_same(fetched(cache(dataset, max_bytes=150_000), resident=True), expected)


def test_a_new_transform_keeps_the_cached_part():
    dataset = Listed(ragged(), train())
    cached = cache(dataset, max_bytes=150_000)
    before = cached._pipeline.partial.stored
    cached.transform = steps = train(v1.RandomVerticalFlip())
    assert cached._pipeline.partial.stored is before
    assert_same(epochs(cached), epochs(cache(Listed(ragged(), steps))))


@pytest.mark.parametrize("source", ["global", "private", "fresh"])
@pytest.mark.parametrize("workers", [0, 2])
def test_randomness_that_shows_only_beyond_the_budget_is_not_frozen(source, workers):
    own = random.Random(0)
    draw = {"global": random.random, "private": own.random, "fresh": lambda: random.Random().random()}[source]
    dataset = Listed(list(range(300)), lambda n: n + draw() if n == UNSEEN else float(n))
    cached = cache(dataset, max_bytes=500, num_workers=workers)
    batches = loader(cached, 300, seed=0)
    with pytest.warns(CacheWarning, match=f"sample {UNSEEN} is beyond max_bytes") as caught:
        values = torch.stack([next(iter(batches))[0] for _ in range(3)])
    assert [each.category for each in caught].count(CacheWarning) == 1
    assert len(set(values[:, UNSEEN].tolist())) == 3
    assert torch.equal(values.floor(), torch.arange(300.0, dtype=torch.float64).expand(3, -1))


def test_the_plan_is_tried_on_samples_beyond_the_budget():
    parts = [Listed(pictures(n), augmentation()) for n in (60, 6, 60)]
    dataset = data.ConcatDataset(parts)
    assert_same(epochs(cache(dataset, max_bytes=2000), 32), epochs(cache(dataset), 32))


def test_frozen_steps_and_in_place_steps_give_the_same_in_every_epoch():
    items = [torch.full((3,), float(n)) for n in range(20)]
    steps = v1.Compose([lambda x: x.add_(1), deterministic(lambda x: x + torch.rand(3))])
    expected = epochs(cache(Listed(items, steps)))
    assert_same(epochs(cache(Listed(items, steps), max_bytes=200)), expected)
    assert items[19].tolist() == [19] * 3


def test_an_unreadable_sample_beyond_the_budget_fails_in_its_turn():
    cached = cache(Custom(lambda _, n: 1 // (n != UNSEEN), range(300)), max_bytes=100, num_workers=2)
    with pytest.raises(CacheError, match=f"sample {UNSEEN} failed to load: ZeroDivisionError"):
        list(loader(cached, 50))


def test_a_sample_that_fails_only_in_a_worker_gets_the_same_draws():
    def read(self, index):
        if index == 23 and data.get_worker_info():
            raise OSError("try again")
        return self.transform(self.items[index])

    dataset = Custom(read, ragged(), train())
    assert_same(epochs(cache(dataset, max_bytes=0, num_workers=1), count=1), epochs(cache(dataset), count=1))


def test_a_sample_that_cannot_be_stored_runs_as_written_with_a_warning():
    unstorable = object()
    cached = cache([unstorable if n == UNSEEN else n for n in range(300)], max_bytes=0)
    with pytest.warns(CacheWarning, match=f"sample {UNSEEN} is beyond max_bytes.*object"):
        assert cached[UNSEEN] is unstorable


@pytest.mark.parametrize("kind", ["memory", "zarr"])
def test_skipping_leaves_out_the_same_samples_under_any_budget(tmp_path, folder, kind):
    source = shutil.copytree(folder, tmp_path / "images")
    files = [Path(path) for path, _ in ImageFolder(source).samples]
    for index in (1, 20, 21):
        files[index].write_bytes(b"broken")

    def wrap(budget):
        dataset = ImageFolder(source, train())
        return lasting(dataset, tmp_path / "root", kind, max_bytes=budget, on_error="skip")

    whole = cache(ImageFolder(source, train()), on_error="skip")
    for cached in map(wrap, (0, 80_000, 80_000)):
        assert [entry.index for entry in cached.explain().skipped] == [1, 20, 21]
        assert cached.targets == whole.targets
        assert_same(epochs(cached), epochs(whole))
    assert cached._found == (kind == "zarr")
    shutil.copy(files[0], files[21])
    assert len(wrap(80_000)) == 22


def test_only_caches_the_calls_that_fit():
    class Noisy:
        __init__, __len__ = Listed.__init__, Listed.__len__

        def load(self, index):
            self.reads.append(index)
            return self.items[index]

        def __getitem__(self, index):
            return self.load(index).rotate(random.uniform(0, 90))

    dataset = Noisy(ragged())
    cached = cache(dataset, only="load", max_bytes=150_000)
    assert 0 < cached.explain().nbytes <= 150_000
    assert_same_samples(cached, dataset)
    dataset.reads.clear()
    cached[0], cached[23]
    assert list(dataset.reads) == [23]


def test_accelerated_takes_a_budget():
    @accelerated(max_bytes="0.15MB", progress=False, num_workers=0)
    def run(batches):
        return batches.dataset.explain(), sum(len(labels) for _, labels in batches)

    explanation, count = run(data.DataLoader(Listed(ragged(), train()), 5))
    assert (count, explanation.max_bytes) == (24, 150_000)
    assert 0 < explanation.computed < 24


def test_ranks_share_a_partial_cache(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", uuid.uuid4().hex)
    fork, dataset = multiprocessing.get_context("fork"), Listed(list(range(100)), float)
    ours, theirs = fork.Pipe()

    def described(cached):
        return os.fstat(cached._pipeline.partial.stored.fileno()).st_ino, list(cached)

    def other():
        theirs.recv()
        theirs.send([described(cache(dataset, max_bytes=budget)) for budget in (1000, 500)])

    (process := fork.Process(target=other)).start()
    cached = cache(dataset, max_bytes=1000)
    ours.send(None)
    assert ours.poll(60)
    same, smaller = ours.recv()
    process.join()
    assert same == described(cached) != smaller
    assert same[1] == smaller[1] == [(float(n), n) for n in range(100)]
