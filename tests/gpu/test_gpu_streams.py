"""What the GPU path does ahead of the caller: its waits, its errors, and who owns a batch."""

import threading

import pytest
import torch
from torchvision import transforms as v1

from cachedata import CacheError, stochastic
from cachedata.kernels import threads
from cachedata.loader import streams
from tests.support import gpu_cases, gpus
from tests.support.common import Listed, assert_same, augmentation, cache, loader, pictures
from tests.support.gpu_cases import PIPELINES, big_cache, fetch, same_every_time

pytestmark = pytest.mark.usefixtures("one_probe")
gpu, late = gpu_cases.gpu, gpu_cases.late


def test_joined_batches_share_nothing(gpu):
    batches = iter(loader(cache([(n, []) for n in range(8)]), 2, device=gpu.device))
    labels, empty = next(batches)
    empty.append(1)
    assert labels.untyped_storage().nbytes() <= 24
    assert_same(fetch(gpu, batches)[0], [torch.tensor([2, 3]), []])


@pytest.mark.parametrize("wrap", [cache, list])
@pytest.mark.parametrize("size", [5, 500_000])
def test_a_collate_fn_that_refills_its_buffer(gpu, wrap, size):
    buffer = torch.empty(size, pin_memory=isinstance(gpu, gpus.Real))
    batches = loader(wrap(range(9)), collate_fn=lambda samples: buffer.fill_(samples[0]), device=gpu.device)
    assert [batch.unique().tolist() for batch in fetch(gpu, batches)] == [[n] for n in range(9)]


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("order", [{"batch_size": 2}, same_every_time(60, 2)], ids=["joined", "apart"])
def test_kept_batches_under_a_busy_consumer(gpu, kernels, resident, order):
    cached = cache(Listed(pictures(60), augmentation()))
    ours, theirs = (loader(cached, **order, seed=0, device=d, resident=resident) for d in (gpu.device, "cpu"))
    kept, copies = [], []
    for _ in range(2):
        for number, batch in enumerate(ours):
            copies.append(gpu.read(batch))
            if number % 3 == 0:
                kept.append(batch)
    expected = [*theirs, *theirs]
    assert_same(fetch(gpu, kept), expected[::3])
    assert_same(copies, expected)


def test_changing_a_batch_leaves_its_neighbours_graph_alone(gpu):
    batches = list(loader(cache(Listed(pictures(20), augmentation())), 2, device=gpu.device))
    weight = torch.ones(1, device=gpu.device, requires_grad=True)
    loss = (batches[3][0] * weight).sum()
    batches[4][0].zero_()
    loss.backward()
    assert weight.grad is not None


def test_batches_made_ahead_in_inference_mode_can_be_trained_on(gpu):
    batches = iter(loader(cache(Listed(pictures(20), augmentation())), 2, device=gpu.device))
    with torch.inference_mode():
        next(batches)
    assert [any(map(torch.is_inference, batch)) for batch in batches] == [False] * 9


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_waits_its_turn(gpu, workers):
    def shrink(picture):
        return picture.resize((4, 4)) if picture.tobytes() in spoiled else picture

    items, spoiled = pictures(20), set()
    cached = cache(Listed(items, v1.Compose([stochastic(shrink), v1.RandomCrop(10), v1.ToTensor()])))
    spoiled.add(items[9].tobytes())
    batches = iter(loader(cached, 2, device=gpu.device, num_workers=workers))
    labels = [gpu.read(next(batches)[1]) for _ in range(4)]
    with pytest.raises(CacheError, match="sample 9 failed in RandomCrop"):
        next(batches)
    labels += [labels for _, labels in fetch(gpu, batches)]
    assert torch.cat(labels).tolist() == [*range(8), *range(10, 20)]


def no_wait(*_):
    pass


@pytest.mark.parametrize(
    ("eager", "removed"),
    [
        (False, None),
        (True, None),
        (True, (threads.Job, "wait")),
        (False, (gpus.Stream, "wait_event")),
        (True, (torch.Tensor, "record_stream")),
        (True, (gpus.Event, "synchronize")),
    ],
    ids=["late copies", "late consumer", "no gather wait", "no event wait", "no record_stream", "no pacing"],
)
def test_every_wait_is_needed(monkeypatch, eager, removed):
    cached = cache(Listed(pictures(160, (12, 12)), augmentation()))
    expected = list(loader(cached, **same_every_time(160, 4), seed=0))
    late = gpus.Late(monkeypatch, eager)
    if removed:
        monkeypatch.setattr(*removed, no_wait)
    batches = fetch(
        late, loader(cached, **same_every_time(160, 4), seed=0, device=late.device, resident=False)
    )
    right = all(
        torch.equal(a, b) for pair in zip(batches, expected, strict=True) for a, b in zip(*pair, strict=True)
    )
    bounded = late.peak < 15 * expected[0][0].nbytes
    assert (right and bounded) == (removed is None)


@pytest.mark.parametrize("depth", [1, 4])
def test_prefetch_factor_batches_are_on_their_way(late, depth):
    batches = loader(
        cache(range(20)), **same_every_time(20, 1), device=late.device, num_workers=1, prefetch_factor=depth
    )
    next(iter(batches))
    assert len(late.uploads) == 1 + depth


def test_no_thread_outlives_an_epoch_that_is_broken_off(monkeypatch):
    submit, before = threads.ThreadPool.submit, threading.active_count()
    late = gpus.Late(monkeypatch)
    monkeypatch.setattr(threads.ThreadPool, "submit", submit)
    for _ in loader(big_cache(), **same_every_time(40, 2), device=late.device, resident=False):
        assert threading.active_count() > before
        break
    assert threading.active_count() == before


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("name", PIPELINES)
def test_nothing_synchronizes(kernels, name, resident):
    batches = loader(cache(PIPELINES[name][0]()), 4, device="cuda", resident=resident)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(batches)) == len(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_a_late_side_stream_and_a_consumer_that_changes_stream():
    real, cached = gpus.Real(), cache(Listed(pictures(60), augmentation()))
    batches, copies = iter(loader(cached, 2, seed=0, device="cuda")), []
    for _ in range(30):
        with torch.cuda.stream(streams.side_stream(real.device)):
            torch.cuda._sleep(20_000_000)
        with torch.cuda.stream(torch.cuda.Stream()):
            copies.append(real.read(next(batches)))
    real.synchronize()
    assert_same(copies, list(loader(cached, 2, seed=0)))
