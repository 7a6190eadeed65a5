"""The hooks are process-wide. Other threads and log handlers do not count, and a dataset's own threads do."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler

import pytest

from cachedata import CacheWarning
from tests.support import disk
from tests.support.common import Custom, augmentation, cache, pictures

blind, wrap = disk.blind, disk.wrap


@contextmanager
def meanwhile(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.0002):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def slow(self, index):
    time.sleep(0.003)
    return self.transform(self.items[index])


def test_another_threads_entropy_is_not_the_datasets():
    dataset = Custom(slow, pictures(20), augmentation())
    with meanwhile(lambda: os.urandom(4)):
        assert "RandomCrop" in cache(dataset).explain().live  # A CacheWarning would be an error.


def test_another_threads_files_are_no_sources(wrap, tmp_path):
    dataset, status = Custom(slow, pictures(20), augmentation()), tmp_path / "status"
    status.write_text("starting")
    with meanwhile(status.read_text):
        assert wrap(dataset) == ""
    status.write_text("at work now")
    assert wrap(dataset) is None


@contextmanager
def new_threads():
    def run(job):
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()

    yield run


@contextmanager
def running_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda job: pool.submit(job).result()


@contextmanager
def polling_thread():
    jobs = []

    def run(job):
        jobs.append(job)
        while jobs:
            time.sleep(0.0002)

    def poll():
        if jobs:
            jobs[0]()
            jobs.clear()

    with meanwhile(poll):
        yield run


@contextmanager
def thread_that_shares_a_variable():
    waiting = None

    def run(job):
        nonlocal waiting
        waiting = job
        while waiting:
            time.sleep(0.0002)

    def poll():
        nonlocal waiting
        if waiting:
            waiting()
            waiting = None

    with meanwhile(poll):
        yield run


OWN_THREADS = [new_threads, running_pool, polling_thread, thread_that_shares_a_variable]


@pytest.mark.parametrize("threads", OWN_THREADS)
def test_the_entropy_of_a_datasets_own_threads_counts(threads):
    with threads() as run, pytest.warns(CacheWarning, match="runs uncached"):
        cache(Custom(lambda self, index: run(lambda: os.urandom(4) and None) or index, range(8)))


@pytest.mark.parametrize("threads", OWN_THREADS)
def test_the_files_of_a_datasets_own_threads_are_sources(threads, tmp_path):
    file = tmp_path / "labels.txt"
    file.write_text("cat")
    with threads() as run:
        dataset = Custom(lambda self, index: run(file.read_text) and index, range(8))
        cache(dataset, path=tmp_path / "root")
    [sources] = (tmp_path / "root").glob("*/sources.jsonl")
    assert "labels.txt" in sources.read_text()


class Stamping(RotatingFileHandler):
    """It asks for entropy, and for the size of its file."""

    def emit(self, record):
        record.id = os.urandom(4)
        super().emit(record)


def stats_a_descriptor(self, index):
    os.stat(0)  # That is no path, and the file tracker logs so.
    return index


def test_debug_logging_disturbs_no_detector(wrap, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "cachedata")
    logger, handler = logging.getLogger("cachedata"), Stamping(tmp_path / "debug.log", maxBytes=1 << 30)
    dataset = Custom(stats_a_descriptor, range(8))
    logger.addHandler(handler)
    try:
        assert (wrap(dataset), wrap(dataset)) == ("", None)
    finally:
        logger.removeHandler(handler)
        handler.close()
    assert "noting a source file" in (tmp_path / "debug.log").read_text()
