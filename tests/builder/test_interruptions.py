"""Promise 4: a cache is whole or absent, whatever happens to its build."""

import copy
import errno
import itertools
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from torch.utils.data import get_worker_info

from cachedata import CachedDataset, CacheError
from cachedata.cli import main
from tests.support.common import Listed, assert_same_samples, augmentation, pictures
from tests.support.disk import (
    Logged,
    both_backends,
    builds,
    exit_code,
    files_in,
    folder_of,
    forked,
    lasting,
    on_disk,
    on_read,
    read_manifest,
    rewrite_unnoticed,
    unseen_variable,
    write_files,
)

resource = pytest.importorskip("resource")

#: No probe of 160 samples reads this one, which is in the seventh of eight shards.
LATE = 127


@pytest.fixture
def dataset(tmp_path):
    return Logged(pictures(160), augmentation(), tmp_path / "log")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def wait_until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_only_a_cache(root, cached):
    folder = folder_of(cached)
    assert list(root.iterdir()) == [folder]
    names = {str(path.relative_to(folder)) for path in files_in(folder)}
    assert names == {"manifest.json", *read_manifest(folder)["files"]}
    assert main(["verify", str(root)]) == 0


def assert_resumes(dataset, root, kind, capsys, kept=range(80), **options):
    with pytest.raises(CacheError, match="has not finished"):
        CachedDataset.open(root)
    dataset.take_reads()
    cached = lasting(dataset, root, kind, **options)
    assert len(set(dataset.take_reads()) & set(kept)) < len(kept) / 3  # Probes and spot checks.
    said = capsys.readouterr().err
    assert "resuming" in said
    assert "waiting" not in said
    assert_same_samples(cached, dataset)
    assert_only_a_cache(root, cached)


def interrupt(dataset, root, kind, at=LATE):
    def action(index):
        if index == at:
            raise KeyboardInterrupt

    with on_read(action), pytest.raises(KeyboardInterrupt):
        lasting(dataset, root, kind)


@on_disk
def test_ctrl_c(dataset, root, kind, capsys):
    interrupt(dataset, root, kind)
    assert_resumes(dataset, root, kind, capsys, range(120), num_workers=2)


@both_backends
@pytest.mark.parametrize(
    ("workers", "how"), [(0, 9), (2, 9), (2, signal.SIGINT)]
)  # 9 is SIGKILL, which Windows lacks.
@pytest.mark.slow
def test_a_signal(dataset, root, tmp_path, kind, workers, how, capsys):
    def build():
        def action(index):
            if index == LATE:
                wait_until(lambda: all(any(root.glob(f"*/work/{shard}.json")) for shard in range(6)))
                (tmp_path / "victim").write_text(str(os.getpid()))
                os.kill(driver, how)
                time.sleep(60 if how == signal.SIGKILL else 0.2)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        driver, sys.stderr = os.getpid(), None
        with on_read(action):
            lasting(dataset, root, kind, num_workers=workers)

    def has_ended():
        try:
            return psutil.Process(int((tmp_path / "victim").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert exit_code(build) == (-how if how == signal.SIGKILL else 1)
    wait_until(has_ended)
    assert_resumes(dataset, root, kind, capsys)


@both_backends
@pytest.mark.slow
def test_a_kill_at_any_step_of_writing(tmp_path, kind):
    """Steps are calls to fsync, which stand between all that has to happen in order."""
    items = [np.full(3, n) for n in range(16)]
    for step in itertools.count(0, 1 if kind == "lmdb" else 3):
        root = tmp_path / str(step)

        def build(step=step, root=root):
            calls, fsync = itertools.count(), os.fsync
            os.fsync = lambda fd: os._exit(9) if next(calls) == step else fsync(fd)
            lasting(items, root, kind)

        if exit_code(build) == 0:
            break
        try:
            assert_same_samples(CachedDataset.open(root), items)
        except CacheError as error:
            assert "has not finished" in str(error)
        assert_same_samples(lasting(items, root, kind), items)
        assert len(os.listdir(root)) == 1
    assert step > 10


@both_backends
def test_all_is_flushed_before_it_is_published(root, kind, monkeypatch):
    def fsync(fd):
        flushed[os.fstat(fd).st_ino] = any(not path.name.endswith(".partial") for path in root.iterdir())

    flushed = {}
    monkeypatch.setattr(os, "fsync", fsync)
    folder = folder_of(lasting([np.full(3, n) for n in range(16)], root, kind))
    for path in (folder, *folder.rglob("*")):
        assert path.name == "data.mdb" or flushed[path.stat().st_ino] is False  # LMDB flushes its own.
    assert flushed[root.stat().st_ino] is True


@both_backends
@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_disk(tmp_path, root, kind, workers, capsys):
    dataset = Logged([bytes([n]) * (50_000 if n >= 120 else 9) for n in range(160)], None, tmp_path / "log")

    def after_the_first_shards(index):
        if index >= 120 and get_worker_info():
            wait_until(lambda: all(any(root.glob(f"*/work/{shard}.json")) for shard in range(3)))

    def build():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        shutil.disk_usage = lambda path: SimpleNamespace(free=10**7)
        with on_read(after_the_first_shards), pytest.raises(CacheError, match="disk is full"):
            lasting(dataset, root, kind, num_workers=workers)

    assert exit_code(build) == 0
    assert_resumes(dataset, root, kind, capsys, range(60))


def test_a_disk_that_fills_as_the_manifest_is_written(dataset, root, capsys, monkeypatch):
    def replace(path, target):
        if target.name == "manifest.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return os.replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(CacheError, match="disk is full"):
        patch.setattr(Path, "replace", replace)
        lasting(dataset, root)
    assert_resumes(dataset, root, "zarr", capsys, range(160))


@both_backends
def test_free_space_is_checked_first(dataset, root, kind, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10_000))
    cached = lasting(dataset, root, kind)
    assert (cached.explain().computed, cached.explain().path) == (len(dataset), None)
    assert os.listdir(root) == []


@both_backends
@pytest.mark.parametrize("repair", [False, True])
def test_a_broken_sample_costs_no_finished_shard(dataset, root, kind, repair, capsys):
    with on_read(lambda index: 1 / (index != LATE)):
        with pytest.raises(CacheError, match=rf'(?s)sample {LATE} .*on_error="skip"'):
            lasting(dataset, root, kind)
        if not repair:
            assert len(lasting(dataset, root, kind, on_error="skip")) == 159
            assert "resuming an interrupted build: 120 of 160" in capsys.readouterr().err
    if repair:
        assert_resumes(dataset, root, kind, capsys)


def test_shards_that_skipped_are_not_taken_up_without_skipping(dataset, root):
    def action(index):
        if index in (33, LATE):
            raise OSError if index == 33 else KeyboardInterrupt

    with on_read(action), pytest.raises(KeyboardInterrupt):
        lasting(dataset, root, on_error="skip")
    assert_same_samples(lasting(dataset, root), dataset)


@both_backends
def test_a_file_that_changes_between_two_attempts(tmp_path, root, kind):
    dataset = write_files(tmp_path / "files", 160)
    (dataset.folder / f"{LATE}.txt").write_text("no number")
    with pytest.raises(CacheError):
        lasting(dataset, root, kind)
    (dataset.folder / f"{LATE}.txt").write_text("1")
    rewrite_unnoticed(dataset.folder / "33.txt", b"99999")
    assert_same_samples(lasting(dataset, root, kind), dataset)


def test_an_unseen_change_between_two_attempts(dataset, root, monkeypatch):
    dataset.transform = lambda picture: picture.rotate(int(unseen_variable("angle")))
    monkeypatch.setenv("ANGLE", "10")
    interrupt(dataset, root, "zarr")
    monkeypatch.setenv("ANGLE", "20")
    cached = lasting(dataset, root)
    assert_same_samples(cached, dataset)
    assert cached.explain().live == []


@both_backends
def test_what_an_interrupted_build_left_is_damaged(dataset, tmp_path, kind):
    interrupt(dataset, tmp_path / "left", kind)
    names = [path.relative_to(tmp_path / "left") for path in files_in(tmp_path / "left")]
    for number, name in enumerate(n for n in names if not set("123456") & set("".join(n.parts[1:]))):
        root = shutil.copytree(tmp_path / "left", tmp_path / str(number))
        os.truncate(root / name, (root / name).stat().st_size // 2)
        assert_same_samples(lasting(dataset, root, kind), dataset)


def test_a_cut_that_moved_is_kept_on_resuming(root, tmp_path, capsys):
    dataset = Logged(range(160), lambda n: n + np.random.rand() if n == 33 else n, tmp_path / "log")
    interrupt(dataset, root, "zarr")
    assert_resumes(dataset, root, "zarr", capsys)


@both_backends
@pytest.mark.parametrize("first_dies", [False, True])
@pytest.mark.slow
def test_racing_processes_build_once(dataset, root, tmp_path, kind, first_dies):
    def racer(number):
        def action(index):
            if index == LATE and number == 0:
                (tmp_path / "building").touch()
                wait_until(lambda: all(map(has_spoken, (1, 2))))
                if first_dies:
                    os.kill(os.getpid(), signal.SIGKILL)

        def run():
            with (tmp_path / f"said{number}").open("w") as sys.stderr, on_read(action):
                cached = lasting(dataset, root, kind)
            unlogged = copy.copy(dataset)
            unlogged.log = os.devnull
            assert_same_samples(cached, unlogged)

        return forked(run)

    def said(number):
        return (tmp_path / f"said{number}").read_text()

    def has_spoken(number):  # `open` or `stat` would make the file one of the dataset's.
        return os.path.lexists(path := tmp_path / f"said{number}") and os.lstat(path).st_size

    with ExitStack() as stack:
        processes = [stack.enter_context(racer(0))]
        wait_until((tmp_path / "building").exists)
        processes += [stack.enter_context(racer(number)) for number in (1, 2)]
        for process in processes:
            process.join(30)
        assert [process.exitcode for process in processes] == [-9 * first_dies, 0, 0]
    assert [said(number).count("waiting for another process") for number in range(3)] == [0, 1, 1]
    assert len(dataset.take_reads()) < 3 * 160  # One build reads each sample twice.
    assert_only_a_cache(root, lasting(dataset, root, kind))


def test_processes_that_start_together(root):
    def run():
        sys.stderr = None
        assert list(lasting(range(50), root)) == list(range(50))

    with ExitStack() as stack:
        for process in [stack.enter_context(forked(run)) for _ in range(6)]:
            process.join(30)
            assert process.exitcode == 0
    assert len(builds(root)) == len(os.listdir(root)) == 1


def test_prune_spares_a_build_in_this_process_or_another(dataset, root, capsys):
    def action(index):
        if index == LATE and not states:
            capsys.readouterr()
            thread = threading.Thread(target=main, args=(["prune", str(root), "--all"],))
            thread.start()
            thread.join()
            states.append(capsys.readouterr().out)
            assert exit_code(lambda: sys.exit(main(["prune", str(root), "--all"]))) == 0

    states = []
    with on_read(action):
        cached = lasting(dataset, root)
    assert "(building)" in states[0]
    assert_only_a_cache(root, cached)


@pytest.mark.linux
@both_backends
def test_a_worker_that_dies(dataset, root, kind, capsys):
    def action(index):
        if index == LATE and get_worker_info():
            wait_until(lambda: all(any(root.glob(f"*/work/{shard}.json")) for shard in range(6)))
            os._exit(1)

    with on_read(action), pytest.raises(CacheError, match="worker was lost"):
        lasting(dataset, root, kind, num_workers=2)
    assert_resumes(dataset, root, kind, capsys)


@both_backends
def test_a_cache_that_is_removed_while_in_use(root, kind):
    dataset = Listed(pictures(), augmentation())
    cached = lasting(dataset, root, kind)
    shutil.rmtree(root)
    assert_same_samples(cached, dataset)
    with pytest.raises(CacheError, match="removed or rebuilt"):
        pickle.loads(pickle.dumps(cached))
