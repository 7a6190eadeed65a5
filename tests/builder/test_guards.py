"""What the probes cannot show: hidden randomness, shared handles, and errors that the dataset catches."""

import ctypes
import errno
import functools
import os
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset, get_worker_info
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CacheWarning
from cachedata.builder import record_reader
from cachedata.builder.probing import spread
from cachedata.tracing.sites import Sites
from tests.support.common import C_LIBRARY, Custom, Listed, assert_same_samples, augmentation, cache

UNPROBED = 37


@functools.cache
def libc():
    return ctypes.CDLL(C_LIBRARY)


def rand():
    return libc().rand()


@pytest.fixture(autouse=True)
def seeded_c_generator():
    assert UNPROBED not in {index for count in (60, 100) for index in spread(count, 4)}
    libc().srand(1)


def double(x):
    return 2 * x


@pytest.mark.parametrize("draw", [rand, time.perf_counter_ns])
@pytest.mark.parametrize("workers", [0, 2])
def test_hidden_noise_in_one_sample_makes_its_step_live(draw, workers):
    def noisy(x):
        return x + draw() if x == 2 * UNPROBED else x

    cached = cache(Listed(range(100), v1.Compose([double, noisy])), num_workers=workers)
    assert (cached.explain().cached, cached.explain().live) == (["double"], ["noisy"])
    assert [index for index in range(100) if cached[index] != cached[index]] == [UNPROBED]


@pytest.mark.parametrize("budget", [None, 4000])
def test_hidden_noise_that_strikes_once_in_a_hundred_calls(budget):
    cached = cache(Listed(range(3000), lambda x: x + (rand() % 100 == 0)), max_bytes=budget)
    assert cached.explain().live == ["<lambda>"]


@pytest.mark.parametrize("transform", [None, double])
def test_rare_hidden_noise_in_the_datasets_own_code(transform):
    def getitem(self, index):
        value = index + (rand() % 100 == 0)
        return self.transform(value) if self.transform else value

    with pytest.warns(CacheWarning, match="runs uncached.*differs from one read to the next"):
        cache(Custom(getitem, range(500), transform))


def test_a_cache_on_disk_remembers_hidden_noise(tmp_path):
    dataset = Listed(range(60), lambda x: x + rand() if x == UNPROBED else x)
    first, second = (cache(dataset, path=tmp_path) for _ in range(2))
    assert (first.explain().live, second.explain().live, second._found) == (["<lambda>"], ["<lambda>"], True)


def test_only_the_users_work_is_read_twice_and_only_a_share_of_it(folder, monkeypatch):
    reads, read = [], Sites.read
    monkeypatch.setattr(Sites, "read", lambda self, i, *rest: reads.append(i) or read(self, i, *rest))

    def reads_of(dataset):
        reads.clear()
        cache(dataset)
        return len(reads)

    indices = list(range(24)) * 4
    assert reads_of(Subset(ImageFolder(folder, augmentation()), indices)) < 96 + 24
    assert reads_of(Subset(ImageFolder(folder, loader=lambda path: len(path)), indices)) > 2 * 96
    assert 3600 <= reads_of(Listed(range(3000))) < 3700


def test_a_step_that_works_in_place_is_not_taken_for_noise():
    dataset = Listed([np.full(2, n) for n in range(60)], lambda x: np.add(x, 1, out=x))
    cached = cache(dataset, num_workers=2)
    assert cached.explain().cached == ["<lambda>"]
    assert [cached[n][0][0] for n in range(60)] == list(range(1, 61))


@pytest.mark.linux
def test_workers_have_their_own_position_in_a_writable_descriptor(tmp_path):
    def getitem(self, index):
        os.lseek(fd, index, os.SEEK_SET)
        time.sleep(0.001)
        if get_worker_info() is not None:
            (tmp_path / "worker").touch()
        return os.read(fd, 1)[0]

    (tmp_path / "data").write_bytes(bytes(range(60)))
    fd = os.open(tmp_path / "data", os.O_RDWR)
    try:
        assert list(cache(Custom(getitem, range(60)), num_workers=2)) == list(range(60))
        assert (tmp_path / "worker").exists()
    finally:
        os.close(fd)


def video(path):
    return pytest.importorskip("cv2").VideoCapture()


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.open("w+"),
        sqlite3.connect,
        lambda _: socket.socket(),
        lambda _: ThreadPoolExecutor(),
        video,
    ],
)
def test_a_dataset_that_holds_a_handle_is_built_here(make, tmp_path):
    dataset = Custom(lambda self, i: i == UNPROBED and get_worker_info() is not None, range(60))
    dataset.handle = make(tmp_path / "file")
    assert not any(cache(dataset, num_workers=2))
    getattr(dataset.handle, "close", int)()


@pytest.mark.posix
@pytest.mark.parametrize("on_failure", ["raise", "skip", "zero"])
def test_workers_do_not_talk_over_a_connection_that_is_out_of_sight(on_failure):
    ours, theirs = socket.socketpair()
    fd = ours.fileno()

    def serve():
        while question := theirs.recv(1):
            theirs.send(bytes([question[0] + 100]))

    def getitem(self, index):
        try:
            os.write(fd, bytes([index]))
        except OSError:
            if on_failure == "zero":
                return 0
            raise
        return os.read(fd, 1)[0]

    server = threading.Thread(target=serve)
    server.start()
    try:
        options = {"on_error": "skip"} if on_failure == "skip" else {}
        assert list(cache(Custom(getitem, range(20)), num_workers=2, **options)) == list(range(100, 120))
    finally:
        ours.close()
        server.join()
        theirs.close()


def test_workers_that_hang_are_given_up(monkeypatch):
    @functools.cache
    def pool():  # Its thread does not come along into a fork.
        return ThreadPoolExecutor(1)

    monkeypatch.setattr(record_reader, "_PATIENCE", 0.2)
    monkeypatch.setattr(record_reader, "_TIMES_SLOWEST", 0)
    cached = cache(Custom(lambda self, i: pool().submit(double, i).result(), range(20)), num_workers=2)
    pool().shutdown()
    assert list(cached) == list(range(0, 40, 2))


@pytest.mark.linux
def test_a_connection_that_is_made_on_first_use_keeps_the_workers(tmp_path):
    def getitem(self, index):
        self.base = self.base or sqlite3.connect(tmp_path / "base")
        if get_worker_info() is not None:
            (tmp_path / "worker").touch()
        return self.base.execute("select ? + 1", [index]).fetchone()[0]

    dataset = Custom(getitem, range(60))
    dataset.base = None
    assert list(cache(dataset, num_workers=2)) == list(range(1, 61))
    assert (tmp_path / "worker").exists()


def test_an_lmdb_that_is_opened_on_first_use(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    with closing(lmdb.open(str(tmp_path))) as base, base.begin(write=True) as writing:
        writing.put(b"key", b"0123456789")

    def getitem(self, index):
        if not self.bases:
            self.bases["main"], self.bases["opened"] = lmdb.open(str(tmp_path), readonly=True), 1
        with self.bases["main"].begin() as reading:
            return reading.get(b"key")[index + self.offset]

    dataset = Custom(getitem, range(8))
    dataset.bases, dataset.offset = {}, 2
    for workers in (0, 2):
        assert bytes(cache(dataset, num_workers=workers)) == b"23456789"


def outage(folder, sample, times, error):
    """A loader that fails so many times for one sample, in whichever process."""
    for number in range(times):
        (folder / str(number)).touch()

    def load(index):
        if index == sample and (left := os.listdir(folder)):
            (folder / left[0]).unlink()
            raise error
        return index + 1

    return load


def with_zero(load, self, index):
    try:
        return load(index)
    except Exception:
        return 0


def with_suppress(load, self, index):
    with suppress(OSError):
        return load(index)


def with_a_blacklist(load, self, index):
    if index not in self.bad:
        try:
            return load(index)
        except OSError:
            self.bad.add(index)
    return self[index + 1]


@pytest.mark.parametrize(
    ("getitem", "error", "times", "workers"),
    [
        (with_zero, OSError(errno.ESTALE, "Stale file handle"), 3, 0),
        (with_zero, RuntimeError("the decoder is busy"), 1, 2),
        (with_suppress, TimeoutError(), 1, 0),
        (with_a_blacklist, OSError("try again"), 2, 0),
    ],
)
def test_a_stand_in_for_a_passing_error_is_not_stored(getitem, error, times, workers, tmp_path):
    sample = min(set(range(2000)) - set(spread(2000, 600)) - set(spread(2000, 4)))
    dataset = Custom(functools.partial(getitem, outage(tmp_path, sample, times, error)), range(2000))
    dataset.bad = set()
    cached = cache(dataset, num_workers=workers)
    assert not os.listdir(tmp_path)
    assert cached[sample] == sample + 1


def test_an_outage_that_outlasts_the_build(tmp_path):
    load = outage(tmp_path, UNPROBED, 50, OSError(errno.EIO, "Input/output error"))
    with pytest.warns(CacheWarning, match=f"sample {UNPROBED} it catches OSError .*test_guards.py, line"):
        cached = cache(Custom(functools.partial(with_zero, load), range(60)))
    for file in tmp_path.iterdir():
        file.unlink()
    assert list(cached) == list(range(1, 61))


def test_the_answer_to_a_missing_or_broken_file_is_cached(tmp_path):
    Image.new("L", (2, 2), 7).save(tmp_path / "0.png")
    (tmp_path / "1.png").write_bytes(b"no picture")

    def load(index):
        with Image.open(tmp_path / f"{index % 3}.png") as image:
            return image.getpixel((0, 0))

    dataset = Custom(functools.partial(with_zero, load), range(30))
    cached = cache(dataset)
    assert cached.explain().nbytes
    assert_same_samples(cached, dataset)
