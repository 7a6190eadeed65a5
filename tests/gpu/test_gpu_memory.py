"""What the GPU path uploads and keeps on the device, and what it does when that is full."""

import collections
import gc
import pickle

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1

from cachedata import CacheWarning, stochastic
from cachedata.loader import streams
from tests.support import gpu_cases, gpus
from tests.support.common import Listed, as_kind, augmentation, cache, loader, pictures, pixels
from tests.support.gpu_cases import LEVEL, PIPELINES, big_cache, check, fetch, with_tail

pytestmark = pytest.mark.usefixtures("one_probe")
gpu, late = gpu_cases.gpu, gpu_cases.late


@pytest.mark.parametrize("epochs", [1, 40])
def test_joined_batches_take_bounded_memory_under_a_stalled_consumer(monkeypatch, epochs):
    late, budget = gpus.Late(monkeypatch, eager=True), 500_000
    monkeypatch.setattr(streams, "joined_bytes", lambda device: budget)
    steps = with_tail(stochastic(v1.Resize(100)), v1.RandomCrop(40, padding=2))
    batches = loader(cache(Listed(pictures(400 // epochs), steps)), 2, device=late.device, resident=False)
    for _ in range(epochs):
        collections.deque(batches, 0)
    assert late.peak < 8 * budget


def test_a_kept_batch_does_not_keep_those_that_were_made_with_it(gpu, kernels):
    cached = cache(Listed(pictures(60, (100, 100)), with_tail(v1.RandomCrop(96))))
    check(gpu, cached, 2)
    batches = loader(cached, 2, device=gpu.device, memory_format=torch.channels_last)
    for images, _ in batches:
        assert images.untyped_storage().nbytes() <= images.nbytes + 8
        assert images.is_contiguous(memory_format=torch.channels_last)


def test_a_batch_is_two_uploads_and_only_its_windows(late):
    items = [as_kind(pixels(200 + n, 300, 3), "pil") for n in range(8)]
    steps = with_tail(v1.RandomCrop(20), v1.RandomHorizontalFlip())
    check(late, cache(Listed(items, steps)), 8, resident=False)
    numbers, windows = late.uploads
    assert (windows, late.pageable) == (8 * 20 * 20 * 3, [])
    assert numbers < 5000


def test_one_huge_photograph_costs_only_its_own_share(late, monkeypatch):
    monkeypatch.setenv("CACHEDATA_KERNELS", "torch")
    items = [Image.new("RGB", (4000, 3000), "red"), *pictures(63, (40, 50))]
    check(late, cache(Listed(items, with_tail(stochastic(v1.Resize((32, 32)))))), 64, tolerance=LEVEL)
    assert late.peak < 8 * 4000 * 3000 * 3


@pytest.mark.parametrize(
    ("resident", "free", "lives_there"),
    [(None, 21, True), (None, 19, False), (True, 2, True), (False, 99, False)],
)
def test_a_small_cache_lives_on_the_gpu(late, resident, free, lives_there):
    cached = big_cache()
    late.free_memory = free * cached.explain().nbytes
    batches = loader(cached, 40, device=late.device, resident=resident)
    for _ in range(3):
        fetch(late, batches)
    assert late.pageable == ([cached.explain().nbytes] if lives_there else [])
    assert len(late.uploads) == 3 * (1 if lives_there else 2)


def test_loaders_share_a_resident_cache_and_free_it(late):
    cached = big_cache()
    loaders = [loader(data.Subset(cached, part), 4, device=late.device) for part in (range(9), range(9, 40))]
    for batches in loaders:
        fetch(late, batches)
    assert len(late.pageable) == 1
    assert len(pickle.loads(pickle.dumps(batches))) == 8
    del loaders, batches
    gc.collect()
    late.synchronize()
    assert late.used == 0


def test_a_cache_that_no_kernel_reads_takes_no_gpu_memory(late):
    check(late, cache(PIPELINES["python first"][0]()), 4, resident=True)
    assert late.pageable == []


@pytest.mark.parametrize(("spare", "message"), [(-1, "does not fit"), (5000, "ran out of memory")])
def test_running_out_of_memory_falls_back_to_streaming(late, spare, message):
    cached = big_cache()
    late.limit = cached.explain().nbytes + spare
    with pytest.warns(CacheWarning, match=message) as warned:
        check(late, cached, 8, resident=True)
    assert len(warned) == 1


def test_eviction_frees_the_cache_while_other_batches_wait(late):
    items = pictures(24, (600, 600))
    cached = cache(
        Listed(items, with_tail(v1.RandomCrop(10)), stochastic(lambda n: torch.full((70_000,), n)))
    )
    late.limit = cached.explain().nbytes + 500_000
    with pytest.warns(CacheWarning, match="ran out of memory"):
        check(late, cached, 2, resident=True)


@pytest.mark.parametrize("limit", [20_000, 125_000])
def test_with_no_room_to_join_batches_come_one_by_one(late, limit):
    late.limit = limit
    check(late, cache(Listed(pictures(100), augmentation())), 2, resident=False)


def test_no_room_even_for_a_batch_is_torchs_error(late):
    late.limit = 100
    with pytest.raises(torch.OutOfMemoryError):
        next(iter(loader(big_cache(), 8, device=late.device, resident=False)))


@pytest.mark.cuda
def test_really_running_out_of_memory():
    cached = cache(
        Listed([Image.new("RGB", (2000, 2000), (n, 0, 0)) for n in range(24)], with_tail(v1.RandomCrop(8)))
    )
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 1e8) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.warns(CacheWarning, match="does not fit"):
            check(gpus.Real(), cached, 4, resident=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
