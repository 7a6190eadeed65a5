"""Caches that are too large for memory, or have very many samples."""

import gc
import os
import sys

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.loader import lookahead
from cachedata.runtime.platform import limits, system
from cachedata.storage import read_ahead
from cachedata.storage.disk import DiskStore
from tests.support.common import Listed, assert_same, loader, pictures
from tests.support.disk import both_backends, every_store, files_in, folder_of, lasting, on_disk, overwrite
from tests.support.jpegs import training, write_photos

resource = pytest.importorskip("resource")

pytestmark = pytest.mark.usefixtures("one_probe")
COUNT, SIDES = 40, (250, 260)


def usage():
    return resource.getrusage(resource.RUSAGE_SELF)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """Builds a cache, and opens it with its files out of the page cache and no room for them."""

    def cold(items, kind):
        folder = folder_of(lasting(Listed(items, v1.PILToTensor()), tmp_path, kind))
        gc.collect()  # Pages that are mapped would stay.
        opened = CachedDataset.open(folder)
        for path in files_in(folder):
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        monkeypatch.setattr(limits, "free_memory", lambda: 0)
        return opened

    (probe := tmp_path / "probe").write_bytes(b"1" * 9000)
    with probe.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = usage().ru_inblock
        if file.read() and usage().ru_inblock == before:
            pytest.skip("the temporary folder is not on a disk")
    return cold


@pytest.fixture
def requests(monkeypatch):
    """The indices of each request. Each counts as having started to read, as with a cache beyond memory."""
    asked, request = [], DiskStore.request
    monkeypatch.setattr(DiskStore, "request", lambda self, at: (asked.append(at.tolist()), request(self, at)))
    monkeypatch.setattr(read_ahead, "blocks_read", lambda: len(asked))
    return asked


def stacked(dataset, indices):
    return data.default_collate([dataset[index] for index in indices])


@both_backends
@pytest.mark.parametrize("ragged", [False, True])
def test_a_cold_batch_is_read_without_its_neighbours(cold, kind, ragged):
    items = [p.crop((0, 0, 260, 250 - n * ragged)) for n, p in enumerate(pictures(COUNT, SIDES))]
    store, wanted = cold(items, kind)._pipeline.store, np.arange(1, COUNT, 4)
    store._read_ahead = read_ahead.ReadAhead()  # The last one saw the cache while it was in memory.
    before = usage()
    records = list(store.extents(0).records(store.rows(wanted)))
    after = usage()
    assert (after.ru_inblock - before.ru_inblock) * 512 < 1.3 * sum(len(record.data) for record in records)


@on_disk
@pytest.mark.parametrize("ragged", [False, True])
def test_requests_cover_all_that_a_sample_needs(tmp_path, kind, ragged, monkeypatch):
    """With all else wiped from the files, the samples must still be right."""
    items = [p.crop((0, 0, 90, 99 - n * ragged)) for n, p in enumerate(pictures(COUNT, (99, 90)))]
    dataset, asked = Listed(items, v1.PILToTensor()), []
    cached = lasting(dataset, tmp_path, kind)
    store, files = cached._pipeline.store, cached._pipeline.store._reader._files
    vars(store)["_grain"], wanted = 4096, [3, 17, 18, 39]
    with monkeypatch.context() as patch:
        patch.setattr(system.libc, "madvise", lambda start, size, _: asked.append((start, size)))
        store.request(np.array(wanted))
    kept = np.zeros_like(files.data)
    for start, size in asked:
        part = slice(start - files.data.ctypes.data, start - files.data.ctypes.data + min(size, 128 << 10))
        kept[part] = files.data[part]
    assert np.count_nonzero(kept) < np.count_nonzero(files.data) / 2
    tables = 1024 * (kind == "zstd")  # They end each file, and are read by the request itself.
    for name, base, size in zip(files._names, files.bases, files.sizes, strict=True):
        overwrite(store.folder / name, 0, kept[base : base + max(0, size - tables)].tobytes())
    assert_same([cached[index] for index in wanted], [dataset[index] for index in wanted])


def test_small_samples_that_fit_are_asked_for_in_blocks_once(tmp_path, monkeypatch):
    store, asked = lasting([bytes(3000)] * 400, tmp_path)._pipeline.store, []
    vars(store)["_grain"], store._reader._files._asked = 128 << 10, None
    monkeypatch.setattr(system.libc, "madvise", lambda start, size, _: asked.append(start))
    for index in np.random.default_rng(0).permutation(400):
        store.request(np.array([index]))
    blocks = -(-len(store.buffer) // (128 << 10))
    assert blocks - 1 <= len(set(asked)) <= len(asked) <= 2 * blocks


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_are_requested_before_their_turn(tmp_path, requests, workers, monkeypatch):
    monkeypatch.setattr(lookahead, "_BYTES", 4096 * 12)
    dataset = Listed(pictures(COUNT), v1.PILToTensor())
    options = {"num_workers": workers, "collate_fn": list if workers else None}
    batches = loader(cached := lasting(dataset, tmp_path), 2, True, seed=0, **options)
    monkeypatch.setattr(cached._pipeline.store._read_ahead, "is_wanted", lambda: False)
    requests.clear()
    leads = []
    for number, batch in enumerate(batches):
        assert_same(data.default_collate(batch) if workers else batch, stacked(dataset, requests[number]))
        leads.append(len(requests) - number - 1)
    assert len(requests) == COUNT / 2
    assert set(leads[:10]) == {2 if workers else 2 + 6}


@both_backends
def test_encoded_records_are_requested_before_their_turn_too(tmp_path, requests, kind):
    dataset = ImageFolder(write_photos(tmp_path / "photos"), training())
    batches = loader(lasting(dataset, tmp_path / "root", kind, compression="jpeg"), 2, True)
    requests.clear()
    next(iter(batches))
    assert {index for request in requests for index in request} == set(range(len(dataset)))


def test_a_sampler_of_the_users_is_not_read_earlier(tmp_path, requests):
    def leads(kind):
        taken, cached = [], lasting(Listed(pictures(), v1.PILToTensor()), tmp_path, kind)
        return [len(taken) for _ in loader(cached, sampler=(taken.append(n) or n for n in range(12)))]

    assert leads("zarr") == leads("memory")
    assert [11] in requests


def test_a_generator_is_not_drawn_from_earlier(tmp_path, requests):
    def states(kind):
        generator, cached = torch.Generator().manual_seed(0), lasting(range(12), tmp_path, kind)
        return [(batch, generator.get_state()) for batch in loader(cached, 1, True, generator=generator)]

    assert_same(states("zarr"), states("memory"))


def test_errors_wait_their_turn(tmp_path, requests):
    subset = data.Subset(lasting(range(6), tmp_path), [0, 1, 2, 3, 4, 99, 5])
    batches = iter(loader(subset, sampler=data.SequentialSampler(range(9))))
    assert [next(batches).item() for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(IndexError, match="99"):
        next(batches)
    assert next(batches).item() == 5
    with pytest.raises(IndexError, match="list index"):
        next(batches)


@on_disk
def test_a_file_cut_short_under_a_streaming_epoch(tmp_path, requests, kind):
    cached = lasting(Listed(pictures(), v1.PILToTensor()), tmp_path, kind)
    for path in files_in(folder_of(cached)):
        os.truncate(path, 0)
    with pytest.raises(CacheError, match="cut short"):
        list(loader(cached, 2))


@pytest.mark.parametrize("ours", [True, False])
def test_a_warm_cache_makes_no_call_for_each_sample(tmp_path, requests, monkeypatch, ours):
    cached = lasting(range(3000), tmp_path)
    batches = (loader if ours else data.DataLoader)(cached, 100, True)
    still = usage()
    monkeypatch.setattr(read_ahead, "blocks_read", lambda: 0)
    monkeypatch.setattr(resource, "getrusage", lambda who: still)
    list(batches)
    requests.clear()
    list(batches)
    assert sum(map(len, requests)) <= 16


def test_faults_start_the_reading_again(tmp_path, requests, monkeypatch):
    cached, still = lasting(range(3000), tmp_path), usage()
    monkeypatch.setattr(read_ahead, "blocks_read", lambda: 0)
    monkeypatch.setattr(resource, "getrusage", lambda who: still)
    cached.__getitems__(range(3000))
    requests.clear()
    cached.__getitems__([1, 2])
    still = resource.struct_rusage([*still[:7], still.ru_majflt + 1, *still[8:]])
    cached.__getitems__([3, 4])
    assert requests == [[3, 4]]


class Counted:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(2, index), 1000 + index


@every_store
def test_no_python_object_is_kept_for_each_sample(tmp_path, kind):
    def use(count):
        cached = lasting(Counted(count), tmp_path / str(count), kind)
        opened = cached if kind == "memory" else CachedDataset.open(folder_of(cached))
        batches = iter(loader(opened, 50, True))
        assert_same(stacked(Counted(count), (first := next(batches))[0][:, 0].tolist()), first)
        return cached, batches

    def blocks():
        gc.collect()
        return sys.getallocatedblocks()

    use(100)
    before, held = blocks(), use(10_000)
    assert blocks() - before < len(held[0]) / 3
