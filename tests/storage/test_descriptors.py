"""Many caches in memory need few descriptors."""

import multiprocessing
import os
import pickle
from contextlib import closing

import numpy as np
import psutil
import pytest

from cachedata.runtime.platform import rendezvous
from cachedata.storage.memory import MemoryWriter

resource = pytest.importorskip("resource")


@pytest.fixture
def few_descriptors(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (96, 96))


def store_of(data):
    with closing(MemoryWriter()) as writer:
        return writer.publish([], np.array([writer.append(data)]), np.zeros(1))


def first_bytes(stores):
    return [int(store.buffer[0]) for store in stores]


def test_only_the_largest_stores_keep_a_descriptor(few_descriptors):
    before, large = psutil.Process().num_fds(), store_of(bytes(1 << 22))
    file = os.fstat(large.fileno()).st_ino
    stores = [store_of(bytes([number])) for number in range(200)]
    assert psutil.Process().num_fds() - before <= 12
    assert os.fstat(large.fileno()).st_ino == file
    assert first_bytes(stores) == first_bytes(pickle.loads(pickle.dumps(stores))) == list(range(200))


def expect_their_numbers(stores):
    assert first_bytes(stores) == [number % 256 for number in range(300)]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "limit"), [("spawn", 96), ("forkserver", 4096)])
def test_a_new_process_gets_them_all(method, limit, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    stores = [store_of(bytes([number % 256])) for number in range(300)]
    process = multiprocessing.get_context(method).Process(target=expect_their_numbers, args=(stores,))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.skipif(not rendezvous.IS_AVAILABLE, reason="ranks share caches only on Linux")
def test_the_latest_caches_wait_for_other_ranks(few_descriptors):
    before, store, hosts = psutil.Process().num_fds(), store_of(b"shared"), []
    names = [f"test-{os.getpid()}-{number}" for number in range(40)]
    try:
        for name in names:
            hosts.append(rendezvous.claim(name))
            hosts[-1].serve([os.dup(store.fileno()), os.dup(store.fileno())])
        assert psutil.Process().num_fds() - before <= 25
        for file in (files := rendezvous.meet(names[-5], print)):
            assert os.pread(file, 6, 0) == b"shared"
            os.close(file)
        assert len(files) == 2
    finally:
        for host in hosts:
            host.close()
