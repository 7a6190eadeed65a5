"""How workers start and send their batches, and what needs none."""

import multiprocessing
import os
import sys

import psutil
import pytest
import torch
from torch.utils import data

from cachedata.loader import shared_buffers
from cachedata.runtime.platform.files import HAS_MEMORY_FILES
from tests.support.common import assert_same, cache, forking, loader

SAMPLES = [torch.full((2000,), float(n)) for n in range(12)]


@pytest.mark.posix
@pytest.mark.parametrize("collate", [torch.stack, lambda samples: samples[0][:3].clone()])
def test_kept_batches_hold_no_descriptors(collate):
    cached = cache(SAMPLES)
    before = psutil.Process().num_fds()  # A spawned worker would add one for each of the source's tensors.
    kept = list(loader(cached, collate_fn=collate, **forking(1)))
    assert psutil.Process().num_fds() < before + len(kept) // 2
    assert_same([batch.add_(1) - 1 for batch in kept], list(data.DataLoader(SAMPLES, collate_fn=collate)))


def stacked_by_torch(samples):
    return data.default_collate(samples)


@pytest.mark.skipif(not HAS_MEMORY_FILES, reason="elsewhere torch sends the batches")
@pytest.mark.parametrize("collate", [torch.stack, stacked_by_torch])
def test_only_the_memory_of_dropped_batches_is_filled_again(collate):
    order = list(range(12)) * 8
    batches = loader(cache(SAMPLES), sampler=order, num_workers=1, collate_fn=collate)
    kept, addresses = {}, []
    for position, batch in enumerate(batches):
        assert_same(batch[0], SAMPLES[order[position]])
        addresses.append(batch.data_ptr())
        if position % 16 == 0:
            kept[position] = batch.numpy()[0, 5:]
    assert len(set(addresses)) < 16
    assert [set(part) for part in kept.values()] == [{order[position]} for position in kept]


@pytest.mark.skipif(not HAS_MEMORY_FILES, reason="elsewhere torch sends the batches")
def test_a_forked_process_keeps_its_batch():
    batches = iter(loader(cache(SAMPLES), num_workers=1, collate_fn=torch.stack))
    context, held = multiprocessing.get_context("fork"), [next(batches)]
    go = context.Event()
    child = context.Process(target=lambda: go.wait() and sys.exit(int(held[0].numpy().any())))
    child.start()
    held.clear()
    assert sum(1 for _ in batches) == 11
    go.set()
    child.join()
    assert child.exitcode == 0


def test_a_sharing_strategy_that_is_set_in_the_worker_holds(monkeypatch):
    def refuse(*_):
        raise AssertionError("a descriptor was sent")

    def init(_):
        torch.multiprocessing.set_sharing_strategy("file_system")

    monkeypatch.setattr(shared_buffers, "sendable", refuse)
    batches = loader(cache(SAMPLES), 6, num_workers=1, collate_fn=torch.stack, worker_init_fn=init)
    assert_same(list(batches), list(data.DataLoader(SAMPLES, 6)))


def parent(_):
    return os.getppid()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "is_our_child"), [(None, True), ("forkserver", False)])
def test_workers_start_by_the_programs_method(method, is_our_child):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        (pid,) = loader(cache(range(1)), num_workers=1, collate_fn=parent)
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert (pid == os.getpid()) == is_our_child


def test_prefetch_factor_without_workers_sets_the_lead_and_survives_a_rebuild():
    taken = []

    class Sampler:
        def __iter__(self):
            return (taken.append(n) or n for n in range(12))

    first = loader(cache(range(12)), sampler=Sampler(), prefetch_factor=5)
    settings = {name: getattr(first, name) for name in ("sampler", "num_workers", "prefetch_factor")}
    data.DataLoader(first.dataset, **settings)  # As accelerate does.
    for batches in (first, loader(first.dataset, **settings, stats=first.stats)):
        taken.clear()
        assert next(iter(batches)) == 0
        assert len(taken) == 6
