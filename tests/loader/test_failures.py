"""Errors reach the training loop and name their sample; nothing is left running afterwards."""

import copyreg
import gc
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from types import TracebackType

import psutil
import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1

from cachedata import CacheError, stochastic
from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    forking,
    loader,
    pictures,
    write_image_folder,
)


def resources():
    """Return what is running or open. A descriptor counts with its file, since numbers are used again."""
    descriptors = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # That of the listing itself.
            descriptors.add((int(name), os.fstat(int(name)).st_ino))
    return {*threading.enumerate(), *psutil.Process().children(), *descriptors}


@contextmanager
def nothing_left():
    if os.name == "posix":  # The first spawned process would start it, and it stays.
        resource_tracker.ensure_running()
    gc.collect()
    before = resources()
    gc.disable()  # Cleaning up must not wait for the collector.
    try:
        yield
        # Only what is new: the clients that other tests have used close their connections when they like.
        assert resources() - before == set()
    finally:
        gc.enable()


def armed(action, when=lambda picture: picture.height == 57):
    """A step that acts on one image of the shared folder, once the cache has been built."""

    def step(picture):
        return action() if step.armed and when(picture) else picture

    step.armed = False
    return step


def failing(folder, action):
    step = armed(action)
    cached = cache(datasets.ImageFolder(folder, v1.Compose([stochastic(step), augmentation()])))
    step.armed = True
    return cached


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("broken", [0, 37])
def test_a_broken_file_stops_the_build(tmp_path, broken, workers):
    dataset = datasets.ImageFolder(write_image_folder(tmp_path, 48), augmentation())
    path = Path(dataset.samples[broken][0])
    path.write_bytes(path.read_bytes()[:700])
    with (
        nothing_left(),
        pytest.raises(CacheError, match=re.escape(f"sample {broken} ({path}) failed to load")) as caught,
    ):
        cache(data.Subset(dataset, range(48)), num_workers=workers)
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.linux
def test_an_error_that_is_pickled_with_its_traceback_keeps_nothing_open(folder, monkeypatch):
    """Dask has every error pickled so, once it has been imported."""
    support = pytest.importorskip("tblib.pickling_support")
    monkeypatch.setitem(copyreg.dispatch_table, TracebackType, support.pickle_traceback)
    for kind in (CacheError, ZeroDivisionError):
        monkeypatch.setitem(copyreg.dispatch_table, kind, support.pickle_exception)
    cached = failing(folder, lambda: 1 / 0)
    with nothing_left(), pytest.raises(CacheError, match="failed in step") as caught:
        list(loader(cached, 8, num_workers=1))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_cached_step_that_fails_is_named(folder):
    def picky(picture):
        return picture if picture.height != 57 else 1 / 0

    with pytest.raises(CacheError, match=r"017\.jpg\) failed in picky: ZeroDivisionError"):
        cache(datasets.ImageFolder(folder, picky), num_workers=2)


def test_a_dataset_that_fails_only_in_workers_is_built_here():
    cached = cache(Custom(lambda self, i: 1 / (data.get_worker_info() is None), range(50)), num_workers=2)
    assert (cached.explain().backend, list(cached)) == ("memory", [1] * 50)


@pytest.mark.linux
def test_a_worker_that_dies_in_the_build():
    def getitem(self, index):
        return os.kill(os.getpid(), signal.SIGKILL) if data.get_worker_info() and index == 30 else index

    with nothing_left(), pytest.raises(CacheError, match="num_workers=0"):
        cache(Custom(getitem, range(50)), num_workers=2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError("why"), StopIteration("why")])
def test_a_live_step_fails_in_its_turn_and_the_epoch_can_go_on(folder, workers, error):
    def fail():
        raise error

    cached = failing(folder, fail)
    batches, seen = iter(loader(cached, 1, **forking(workers))), 0
    with (
        nothing_left(),
        pytest.raises(CacheError, match=r"sample 21 \(.*017\.jpg\) failed in step: .*why") as caught,
    ):
        for _ in batches:
            seen += 1
    assert type(caught.value.__cause__) is type(error)
    assert (seen, len(list(batches))) == (21, 2)
    for fetch in (lambda: cached[21], lambda: cached.__getitems__([3, 21])):
        with pytest.raises(CacheError, match=r"017\.jpg\) failed in step"):
            fetch()


@pytest.mark.parametrize(
    ("kind", "step", "message"),
    [
        ("pil", v1.RandomCrop(10), r"RandomCrop: .*\(10x10\) is larger than the image \(4x14\)"),
        ("chw", stochastic(v1.Pad(4, padding_mode="reflect")), "Pad: .*too wide"),
    ],
)
def test_a_batched_step_refuses_what_torchvision_would(kind, step, message):
    items = pictures(60, kind=kind)
    items[41] = pictures(1, (4, 14), kind)[0]
    with pytest.raises((ValueError, RuntimeError)):
        step(items[41])
    seen = []
    with pytest.raises(CacheError, match=f"sample 41 failed in {message}"):
        seen.extend(loader(cache(Listed(items, step)), 2, collate_fn=list))
    assert len(seen) == 20


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_in_collation_and_samplers_keep_their_type(folder, workers):
    cached = cache(datasets.ImageFolder(folder, v1.Compose([stochastic(lambda x: x), v1.ToTensor()])))
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*000\.jpg"):
        next(iter(loader(cached, 2, num_workers=workers)))
    with pytest.raises(ZeroDivisionError, match=r"000\.jpg"):
        next(iter(loader(cached, 2, num_workers=workers, collate_fn=lambda samples: 1 / 0)))
    for sampler, error in (((1 // n for n in (1, 1, 0)), ZeroDivisionError), ([1, 1, 99], IndexError)):
        seen = []
        with pytest.raises(error):
            seen.extend(iter(loader(cached, 1, sampler=sampler, num_workers=workers)))
        assert len(seen) == 2


@pytest.mark.linux
def test_a_result_that_cannot_leave_its_worker():
    with pytest.raises((AttributeError, pickle.PicklingError), match=r"(?i)pickle|local object"):
        next(iter(loader(cache(range(4)), num_workers=1, collate_fn=lambda samples: lambda: 0)))


def test_a_failing_worker_init_fn():
    cached = cache(range(4))
    with nothing_left(), pytest.raises(ZeroDivisionError):
        next(iter(loader(cached, num_workers=1, collate_fn=list, worker_init_fn=lambda _: 1 / 0)))


@pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: os._exit(0)])
def test_a_dead_worker_is_an_error(folder, die, monkeypatch):
    # Torch looks for a worker that has ended quietly only every five seconds.
    monkeypatch.setattr(data.dataloader._MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.1,))
    batches = loader(failing(folder, die), 1, sampler=[21, 0], num_workers=2)
    with nothing_left(), pytest.raises(CacheError, match=r"(?s)worker.*017\.jpg"):
        list(batches)


def test_timeout(folder):
    batches = loader(failing(folder, lambda: time.sleep(2)), 1, sampler=[21], num_workers=1, timeout=0.2)
    with nothing_left(), pytest.raises(CacheError, match=r"(?s)timed out.*017\.jpg"):
        list(batches)


@pytest.mark.linux
@pytest.mark.parametrize("workers", [0, 2])
def test_every_way_out_of_an_epoch_cleans_up(folder, workers):
    batches = loader(failing(folder, None), 2, sampler=range(20), num_workers=workers)
    list(batches)
    with nothing_left():
        for _ in batches:
            assert threading.active_count() > 1
            break
    with nothing_left():
        assert len([None for _ in batches]) == 10
    unexhausted = iter(batches)
    with nothing_left():
        for _ in range(10):
            next(unexhausted)
    with nothing_left(), pytest.raises(KeyboardInterrupt):
        for _ in batches:
            raise KeyboardInterrupt


def test_ctrl_c_inside_next(folder):
    batches = iter(loader(failing(folder, lambda: signal.default_int_handler(signal.SIGINT, None)), 2))
    with nothing_left(), pytest.raises(KeyboardInterrupt):
        list(batches)


@pytest.mark.linux
def test_persistent_workers_last_as_long_as_their_loader():
    cached = cache(Listed(pictures(), stochastic(lambda _: os.getpid())))
    with nothing_left():
        batches = loader(cached, 1, num_workers=2, persistent_workers=True)
        first = int(next(iter(batches))[0])
        pids = [[int(pid) for pid, _ in batches] for _ in range(2)]
        assert_same(*pids)
        assert first == pids[0][0] != os.getpid()
        del batches


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dropped_cache_gives_its_memory_back(workers):
    with nothing_left():
        cached = cache(Listed(pictures(), augmentation()), num_workers=workers, progress=True)
        assert len(list(loader(cached, 4))) == 3
        del cached


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "ctrl-c"])
def test_a_script_without_a_main_guard_ends_in_mid_epoch(ending):
    script = f"""
        import signal, sys, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        from torchvision import transforms as T
        from cachedata import CachedDataset, DataLoader
        images = [(torch.zeros(3, 32, 32), 0)] * 200
        loaders = [
            DataLoader(CachedDataset(images, step, num_workers=2, progress=False), 2, num_workers=2)
            for step in (T.RandomCrop(9), lambda image: image + torch.rand(()))
        ]
        held = [iter(loader) for loader in loaders]
        batches = [next(iterator) for iterator in held]
        print(flush=True)
        sys.stdin.readline()
        while {ending == "ctrl-c"}:
            batches = [list(loader) for loader in loaders]
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            children = psutil.Process(process.pid).children()
            if ending == "ctrl-c":
                process.send_signal(signal.SIGINT)
            errors = process.communicate("\n", timeout=60)[1]
        finally:
            process.kill()
    assert len(children) == 2
    assert not any(child.is_running() for child in children)
    if ending == "exit":
        assert (process.returncode, errors) == (0, "")
    else:
        assert errors.endswith("KeyboardInterrupt\n")


def or_the_next(self, index):
    try:
        item = self.transform(self.items[index])
    except ValueError:
        item = None
    return self[index + 1] if item is None else (item, index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_answers_a_failing_step_with_another_sample(workers):
    items = pictures(30)
    items[21] = pictures(1, (4, 4))[0]
    dataset = Custom(
        or_the_next, items, v1.Compose([stochastic(lambda x: x), v1.RandomCrop(9), v1.ToTensor()])
    )
    cached = cache(dataset)
    assert_same_samples(cached, dataset, [20, 21])
    images, labels = map(torch.cat, zip(*loader(cached, 4, num_workers=workers), strict=True))
    assert (images.shape, labels.tolist()) == ((30, 3, 9, 9), [*range(21), 22, *range(22, 30)])
    dataset.items[22:] = [items[21]] * 8
    with pytest.raises(CacheError, match="sample 21 failed"):
        cached.__getitems__([20, 21])


def test_a_step_that_gives_none_is_answered_as_often_as_in_the_dataset():
    def reject(x):
        return None if random.random() < 0.5 and x == 21 else x

    dataset = Custom(or_the_next, range(30), reject)
    cached = cache(dataset)
    assert_same_samples(cached, dataset, [20, 21])
    _, labels = next(iter(loader(cached, 200, sampler=[21] * 200, seed=0)))
    assert 75 < (labels == 22).sum() < 125
