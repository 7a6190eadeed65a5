"""The lock on a folder, where the file system is shared among machines."""

import errno
import multiprocessing
import os
import signal
from types import SimpleNamespace

import psutil
import pytest

from cachedata import CacheError
from cachedata.runtime.platform import mounts
from cachedata.storage import lock
from cachedata.storage.files import OWNER, WORK
from cachedata.storage.local import LocalRoot
from tests.builder.test_executors import UNPROBED
from tests.support.common import assert_same_samples, cache
from tests.support.disk import exit_code, files_in, forked, on_read
from tests.support.remote import logged

fcntl = pytest.importorskip("fcntl")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PAUSE", 0.01)
    return tmp_path / "root" / f"{'0' * 16}.partial"


@pytest.fixture
def node(monkeypatch):
    """Calling it moves to another machine, which has mounted everything in the given way."""

    def move(name, options="nolock", kind="nfs"):
        table = [("/", "ext4", "rw"), ("/", kind, f"rw,{options}"), ("/elsewhere", "ext4", "rw")]
        rows = [SimpleNamespace(mountpoint=path, fstype=fstype, opts=opts) for path, fstype, opts in table]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: rows)
        monkeypatch.setattr(mounts, "machine_id", lambda: name)
        monkeypatch.setattr(fcntl, "lockf", lambda *_: None)

    return move


def die_holding(folder):
    def die():
        with lock.holding(folder):
            os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(die) == -signal.SIGKILL


@pytest.mark.parametrize("other", ["first", "second"])
def test_one_builds_and_the_other_waits_though_both_get_the_lock(folder, node, tmp_path, monkeypatch, other):
    context = multiprocessing.get_context("fork")
    dataset, building, waiting = logged(tmp_path), context.Event(), context.Event()

    def pause(index):
        if index == UNPROBED:
            building.set()
            assert waiting.wait(60)

    def build():
        with on_read(pause):
            cache(dataset, path=folder.parent)

    node("first")
    with forked(build) as builder:
        assert building.wait(60)
        node(other)
        assert [entry.state for entry in LocalRoot(folder.parent).list()] == ["building"]
        monkeypatch.setattr("cachedata.builder.on_disk.say", lambda text: waiting.set())
        cached = cache(dataset, path=folder.parent)
        builder.join(60)
        assert builder.exitcode == 0
    assert cached._found
    assert_same_samples(cached, dataset)
    assert len(list(folder.parent.iterdir())) == 1


@pytest.mark.parametrize(
    ("first", "second", "takes_over"),
    [
        (["a"], ["a"], True),
        (["a", "local_lock=none"], ["b", "local_lock=flock"], True),
        (["a"], ["b"], False),
        (["a", "local_lock=posix"], ["b", "local_lock=none"], False),
        (["a", "relatime", "ext4"], ["b", "local_lock=all"], False),
        (["a", "localflock", "lustre"], ["b", "localflock", "lustre"], False),
        (["a", "nodev", "fuse.sshfs"], ["b", "nodev", "fuse.sshfs"], False),
    ],
)
def test_a_folder_is_taken_over_only_from_an_owner_known_to_be_dead(folder, node, first, second, takes_over):
    node(*first)
    die_holding(folder)
    node(*second)
    if not takes_over:
        before = files_in(folder)
        assert lock.is_held(folder)
        os.utime(folder / WORK, (1, 1))
        with pytest.raises(CacheError, match=f"remove {folder / OWNER} and"), lock.holding(folder, int):
            pass
        assert files_in(folder) == before
        (folder / OWNER).unlink()
    assert not lock.is_held(folder)
    with lock.holding(folder):
        assert (folder / OWNER).exists()
    assert not (folder / OWNER).exists()


@pytest.mark.parametrize(("module", "name"), [(fcntl, "lockf"), (os, "fstat"), (os, "open")])
def test_a_stale_handle_is_opened_again_but_not_for_ever(folder, monkeypatch, module, name):
    real, left = getattr(module, name), 2

    def stale(*arguments, **options):
        nonlocal left
        if (left := left - 1) >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(module, name, stale)
        with lock.holding(folder):
            assert left < 0
        left = 1000
        with pytest.raises(OSError, match="Stale"), lock.holding(folder):
            pass
