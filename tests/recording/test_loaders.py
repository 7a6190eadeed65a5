"""The recorded route under each way of loading: workers, seeds, resuming, ranks and `only=`."""

import multiprocessing
import os
import random

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision.transforms import functional as F

from tests.support.common import assert_same, assert_same_samples, cache, forking, loader, seed_all
from tests.support.disk import OPTIONS, every_store, forked
from tests.support.recorded import Crops, assert_same_batches, recorded, write_photos

pytestmark = pytest.mark.usefixtures("one_thread")


class Resized(Crops):
    """The kernels may be a level off for its random resize, so what they start from shows in the batches."""

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((48, 48), Image.BICUBIC)
        left, top = random.randint(0, 20), int(torch.randint(20, ()))
        return F.to_tensor(image.crop((left, top, 48, 48)).resize((12, 12), Image.BILINEAR)), index


def stored(dataset, root, kind, **options):
    return recorded(dataset, **OPTIONS[kind], **({} if kind == "memory" else {"path": root}), **options)


def epochs(batches, count=2):
    return [list(batches) for _ in range(count)]


@every_store
@pytest.mark.parametrize("workers", [0, 2])
def test_the_stock_loader_gives_the_plain_datasets_batches(kind, workers, photos, root):
    def run(dataset):
        seed_all(5)
        return epochs(data.DataLoader(dataset, 4, shuffle=True, num_workers=workers))

    dataset = Crops(photos, resize=(30, 30))
    assert_same(run(stored(dataset, root, kind)), run(dataset))


@pytest.mark.parametrize("kind", ["memory", "zarr"])
def test_workers_that_are_not_forked(kind, tmp_path, root):
    """A fork server's children get everything by pickle, as spawned ones do."""

    def run(make, dataset, context="forkserver", **options):
        seed_all(5)
        return list(make(dataset, 4, shuffle=True, num_workers=1, multiprocessing_context=context, **options))

    photos = write_photos(tmp_path, 8, size=(110, 130))  # There, small ones are left to the libraries.
    dataset = Crops(photos, resize=(30, 30))
    assert_same(run(data.DataLoader, stored(dataset, root, kind)), run(data.DataLoader, dataset))
    cached = stored(Resized(photos), root, kind)
    assert_same(run(loader, cached, seed=3), list(loader(cached, 4, shuffle=True, seed=3, num_workers=0)))


@pytest.mark.linux
def test_a_seed_fixes_the_batches_whatever_the_workers_the_back_end_and_the_budget(tmp_path, root):
    dataset = Resized(write_photos(tmp_path, 12, size=(64, 80)))
    caches = [stored(dataset, root / kind, kind) for kind in ("memory", "zarr")]
    caches += [recorded(dataset, max_bytes=size) for size in (0, 30_000)]
    caches.append(stored(dataset, root / "partial", "zarr", max_bytes=45_000))
    expected = epochs(loader(caches[0], 4, shuffle=True, seed=3, num_workers=0))
    assert not torch.equal(expected[0][0][0], expected[1][0][0])
    for cached in caches:
        for workers in (0, 2):
            seed_all(workers)
            assert_same(epochs(loader(cached, 4, shuffle=True, seed=3, **forking(workers))), expected)


@pytest.mark.parametrize(("seed", "workers"), [(3, 0), (None, 2)])
def test_resuming(seed, workers, photos, root):
    def make():
        return loader(stored(Resized(photos), root, "zarr"), 3, shuffle=True, seed=seed, num_workers=workers)

    first = make()
    list(first)
    next(batches := iter(first))
    state = first.state_dict()
    expected = [list(batches), list(first)]
    seed_all(77)
    (second := make()).load_state_dict(state)
    assert_same(epochs(second), expected)


def test_work_recurs_after_python_has_specialized_the_calls(photos, decodes):
    class Wrapper:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return next(iter(list(map(lambda n: inner[n], [index]))))  # noqa: C417

    inner = Crops(photos, resize=(30, 30))
    cached = recorded(Wrapper())
    decodes.clear()
    for _ in range(10):
        cached.__getitems__(range(12))
    assert not decodes


def test_the_ranks_of_a_machine_share_one_store(photos, monkeypatch, decodes):
    context = multiprocessing.get_context("fork")
    findings, both = context.SimpleQueue(), context.Barrier(2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_PORT", str(os.getpid()))

    def rank(side):
        cached, other = recorded(Crops(photos, side)), recorded(Crops(photos[side // 8 :: 2]))
        decodes.clear()
        cached.__getitems__(range(12))
        inodes = [os.fstat(each._pipeline.recorder.results.store.fileno()).st_ino for each in (cached, other)]
        findings.put((*inodes, len(decodes), cached._found))
        assert_same_batches(cached, Crops(photos, side))
        both.wait(60)

    with forked(lambda: rank(8)) as first, forked(lambda: rank(16)) as second:
        first.join(60), second.join(60)
        assert (first.exitcode, second.exitcode) == (0, 0)
    shared, own, missed, found = zip(findings.get(), findings.get(), strict=True)
    assert (len(set(shared)), len(set(own)), missed, sorted(found)) == (1, 2, (0, 0), [False, True])


def test_a_budget_in_memory(photos, decodes):
    cached = recorded(dataset := Crops(photos, resize=(46, 46)), max_bytes=30_000)  # So none is encoded.
    decodes.clear()
    cached.__getitems__(range(12))
    assert 20_000 < cached.explain().nbytes <= 30_000 and len(decodes) == 8
    assert_same_samples(cached, dataset)


class Loading(Crops):
    def open(self, path):
        return Image.open(path).convert("RGB")


class LoadingAtRandom(Crops):
    def open(self, path):
        return Image.open(path).crop((random.randint(0, 3), 0, 30, 30))


@pytest.mark.parametrize("kind", ["memory", "zarr"])
@pytest.mark.parametrize(("cls", "route"), [(Loading, "split"), (LoadingAtRandom, "recorded")])
@pytest.mark.filterwarnings("ignore:.* is slower with")
def test_only(cls, route, kind, photos, root, decodes):
    cached = cache(cls(photos), only="open", **({} if kind == "memory" else {"path": root, "backend": kind}))
    decodes.clear()
    assert len(list(loader(cached, 4))) == 3 and not decodes
    assert (cached.explain().route, cached.explain().backend) == (route, kind)
    assert_same_samples(cached, cls(photos))
