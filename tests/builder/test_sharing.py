"""One memory cache for the ranks of a machine, with forked processes as the ranks."""

import gc
import multiprocessing
import os
import shutil
import signal
import threading
import time
import uuid
from dataclasses import make_dataclass

import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

from cachedata import CacheError, stochastic
from cachedata.builder import in_memory
from tests.support.common import Listed, as_kind, assert_same, augmentation, cache, loader, pictures, pixels

fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", uuid.uuid4().hex)


class Rank:
    """A process that runs `job` when it is told to, and keeps the result alive."""

    def __init__(self, job, report):
        self._pipe, theirs = fork.Pipe()

        def main():
            torch.set_num_threads(1)
            theirs.recv()
            try:
                theirs.send(report(result := job()))  # noqa: F841
            except CacheError as error:
                theirs.send(str(error))
            theirs.recv()

        self.process = fork.Process(target=main)
        self.process.start()

    def start(self):
        self._pipe.send(None)
        return self

    def result(self):
        assert self._pipe.poll(60)
        return self._pipe.recv()


def inode(cached):
    return os.fstat(cached._pipeline.store.fileno()).st_ino


def contents(cached):
    return inode(cached), [cached[n] for n in range(len(cached))]


@pytest.fixture
def rank():
    started = []

    def make(job, report=contents):
        started.append(Rank(job, report))
        return started[-1]

    yield make
    for each in started:
        each.process.kill()
        each.process.join()


def wait_for(condition):
    deadline = time.time() + 60
    while not condition():
        assert time.time() < deadline
        time.sleep(0.01)


def test_live_steps_may_differ_and_skipped_samples_are_shared(rank):
    def wrap(step):
        return cache(Listed([1, -2, "three", -4], v1.Compose([abs, stochastic(step)])), on_error="skip")

    other = rank(lambda: wrap(str), lambda cached: (contents(cached), len(cached.explain().skipped)))
    ours = wrap(float)
    assert other.start().result() == ((inode(ours), [("1", 0), ("2", 1), ("4", 3)]), 1)


def test_a_cut_that_moved_during_the_build_moves_for_all(rank):
    def rarely(number):
        return number + torch.rand(()).item() if number == 137 else number

    def wrap():
        return cache(Listed(list(range(300)), v1.Compose([abs, rarely])))

    other = rank(wrap, lambda cached: (inode(cached), cached.explain().live))
    ours = wrap()
    assert other.start().result() == (inode(ours), ["rarely"])


def test_a_file_that_changed_since_the_build_is_not_served(rank, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory, "_reads_the_same", lambda *_: True)
    dataset = datasets.ImageFolder(shutil.copytree(folder, tmp_path / "images"), lambda picture: picture.size)
    early, late = rank(lambda: cache(dataset)), rank(lambda: cache(dataset))
    ours = cache(dataset, num_workers=2)
    assert early.start().result() == (before := contents(ours))
    as_kind(pixels(9, 9, 3), "pil").save(dataset.samples[7][0])
    assert late.start().result()[1] == [dataset[n] for n in range(24)] != before[1]


def test_another_run_and_a_second_wrapping_build_their_own(rank):
    def in_another_run():
        os.environ["TORCHELASTIC_RUN_ID"] += "x"
        return cache(range(5))

    other = rank(in_another_run, inode)
    first, second = cache(range(5)), cache(range(5))
    assert len({inode(first), inode(second), other.start().result()}) == 3


def test_a_wrapping_that_one_rank_made_and_dropped_does_not_count(rank):
    other = rank(lambda: cache(range(5)), inode)
    cache(range(5))
    ours = cache(range(5))
    assert other.start().result() == inode(ours)


def test_samples_that_cannot_be_sent_are_built_by_each(rank):
    items = [make_dataclass("Local", ["number"])(3)]
    other = rank(lambda: cache(items), lambda cached: cached[0].number)
    ours = cache(items)
    assert other.start().result() == ours[0].number == 3


@pytest.mark.parametrize("fate", ["finishes", "fails", "is killed"])
def test_a_rank_that_waits_for_a_builder(rank, tmp_path, monkeypatch, fate):
    def fill(*arguments, real=in_memory.fill_memory):
        if not (tmp_path / "building").exists():
            (tmp_path / "building").touch()
            # As a build's workers do, it inherits the socket, and may outlive its parent for a while.
            if fate == "is killed" and os.fork() == 0:
                wait_for((tmp_path / "over").exists)
                os._exit(0)
            wait_for((tmp_path / "waiting").exists)
            if fate == "fails":
                raise CacheError("no")
            if fate == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    monkeypatch.setattr(in_memory, "fill_memory", fill)
    monkeypatch.setattr(in_memory, "say", lambda message: (tmp_path / message.split()[0]).touch())
    monkeypatch.setattr("cachedata.runtime.platform.rendezvous._QUIET_SECONDS", 0.01)
    builder = rank(lambda: cache(range(5))).start()
    wait_for((tmp_path / "building").exists)
    found = rank(lambda: cache(range(5))).start().result()
    (tmp_path / "over").touch()
    assert found[1] == list(range(5))
    if fate != "is killed":
        assert builder.result() == ("no" if fate == "fails" else found)


def test_an_offer_ends_with_its_cache():
    def in_use():
        gc.collect()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    before = in_use()
    cached = cache(range(5))
    assert in_use()[0] == before[0] + 1
    del cached
    assert in_use() == before


@pytest.mark.parametrize("collate", [None, lambda samples: (data.default_collate(samples), torch.empty(0))])
def test_workers_do_without_a_small_shared_memory(monkeypatch, collate):
    def refuse(*_):
        raise RuntimeError("No space left on device")

    cached = cache(Listed(pictures(), v1.Compose([stochastic(lambda picture: picture), augmentation()])))
    expected = list(loader(cached, 4, seed=1, collate_fn=collate))
    for name in ("_share_fd_cpu_", "_new_using_fd_cpu"):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    assert_same(list(loader(cached, 4, seed=1, collate_fn=collate, num_workers=1)), expected)
