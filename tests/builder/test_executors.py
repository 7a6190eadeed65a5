"""executor=, with the standard library's pools and with ones that misbehave."""

import copy
import io
import multiprocessing
import os
import pickle
import random
import signal
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, PngImagePlugin
from torchvision.datasets import ImageFolder

from cachedata import CacheError, CacheWarning
from cachedata.builder.executors import dispatch
from cachedata.builder.fingerprint.file_tracker import FileTracker
from cachedata.runtime import pickling
from tests.support.common import Custom, Listed, assert_same_samples, augmentation, cache, pictures
from tests.support.disk import (
    Files,
    builds,
    files_in,
    folder_of,
    on_read,
    read_manifest,
    snapshot,
    unseen_variable,
    write_files,
)
from tests.support.remote import first_time, logged

SCALE = 1
#: No probe of 24 samples reads this one, which is in the second of three shards.
UNPROBED = 10


def processes(count=2, **options):
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), **options)


class Inline(Executor):
    """Runs each task at once, `times` times, and remembers it."""

    _max_workers = 1

    def __init__(self, times=1):
        self.times, self.tasks, self.answers = times, [], []

    def submit(self, function, *arguments):
        self.tasks.append(arguments)
        future = Future()
        self.answers += [function(*arguments) for _ in range(self.times)]
        future.set_result(self.answers[-1])
        return future


class Elsewhere(Inline):
    """Has a pool run the tasks, and can have it run them again."""

    def __init__(self, pool, times=1):
        super().__init__(times)
        self.pool = pool

    def submit(self, function, *arguments):
        self.function = function
        return super().submit(self.run, *arguments)

    def run(self, *arguments):
        return self.pool.submit(self.function, *arguments).result()


def stored(cached):
    folder = folder_of(cached)
    return {path.relative_to(folder): path.read_bytes() for path in files_in(folder) if path.name[0] in "cz"}


@pytest.mark.parametrize(("pool", "compression"), [(ThreadPoolExecutor, None), (processes, "zstd")])
def test_the_cache_equals_a_local_one(tmp_path, folder, pool, compression):
    dataset, options = ImageFolder(folder, augmentation()), {"compression": compression}
    local = cache(dataset, path=tmp_path / "local", backend="zarr", **options)
    with pool(2) as executor:
        cached = cache(dataset, path=tmp_path / "shared", executor=executor, **options)
        assert cache(dataset, path=tmp_path / "shared", executor=executor, **options)._found
    assert stored(cached) == stored(local)
    assert folder_of(cached).name == folder_of(local).name
    assert not (folder_of(cached) / "work").exists()
    for clone in (cached, copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        assert_same_samples(clone, dataset, [0, 9, 23])


def test_threads_leave_the_generators_alone_and_need_no_pickle(tmp_path):
    dataset, before = logged(tmp_path), psutil.Process().children()
    dataset.lock = threading.Lock()
    states = random.getstate(), torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        cached = cache(dataset, path=tmp_path / "root", executor=pool)
    assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])
    assert set(psutil.Process().children()) <= set(before)
    assert_same_samples(cached, dataset)
    with processes() as pool, pytest.raises(CacheError, match=r"cannot be sent.*lock"):
        cache(dataset, path=tmp_path / "other", executor=pool)


def test_the_cache_that_is_being_built_is_no_source(tmp_path):
    building, source = tmp_path / "0123456789abcdef.partial", tmp_path / "data.partial"
    tracker = FileTracker(absolute=True)
    with tracker:
        for path in (building, building / "shard", source):
            path.exists()
    assert list(tracker.paths) == [str(source)]


@pytest.mark.linux
def test_another_threads_draws_are_not_taken_for_the_datasets(tmp_path):
    class Noisy(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            future = super().submit(function, *arguments)
            while not future.done():
                random.random()
            return future

    with Noisy(1) as pool:
        assert cache(logged(tmp_path), path=tmp_path / "root", executor=pool).explain().backend == "zarr"


def test_randomness_that_no_probe_sees_is_not_frozen(tmp_path):
    dataset = Custom(lambda self, i: i + (random.random() if i == UNPROBED else 0.0), list(range(24)))
    with processes() as pool, pytest.warns(CacheWarning, match="runs uncached"):
        cached = cache(dataset, path=tmp_path, executor=pool)
    assert cached[UNPROBED] != cached[UNPROBED]
    assert not builds(tmp_path)


def test_tasks_run_twice_and_late_do_no_harm(tmp_path):
    dataset, root = write_files(tmp_path / "source", 24), tmp_path / "root"
    with processes(1) as pool:
        executor = Elsewhere(pool, times=2)
        cached = cache(dataset, path=root, executor=executor)
        before = snapshot(root)
        assert_same_samples(cached, dataset)
        (dataset.folder / f"{UNPROBED}.txt").write_text("77777")
        for task in executor.tasks:
            executor.run(*task)
    assert snapshot(root) == before and list(root.iterdir()) == [folder_of(cached)]


def test_a_task_of_an_abandoned_layout_cannot_reach_the_new_one(tmp_path):
    class Lagging(Elsewhere):
        def submit(self, function, *arguments):
            future = super().submit(function, *arguments)
            self.run(*self.tasks[0])
            return future

    items = pictures(24)
    items[UNPROBED] = pictures(1, (11, 11))[0]  # The images cannot be one array after all.
    dataset = Listed(items, augmentation())
    with processes(1) as pool:
        cached = cache(dataset, path=tmp_path, executor=Lagging(pool))
    assert [field[0] for field in read_manifest(folder_of(cached))["layout"]["fields"]] == ["1"]
    assert_same_samples(cached, dataset)


def test_no_pixels_come_back_and_a_large_dataset_is_sent_once(tmp_path):
    dataset = logged(tmp_path, 48, (64, 64))
    with processes(1) as pool:
        executor = Elsewhere(pool)
        cached = cache(dataset, path=tmp_path / "root", executor=executor)
    assert sum(len(answer or b"") for answer in executor.answers) < cached.explain().nbytes / 50
    assert 1 <= sum(task[2] is not None for task in executor.tasks) <= 2 < len(executor.tasks) - 4


@pytest.mark.linux
def test_a_crash_is_tried_again_but_not_for_ever(tmp_path):
    dataset, driver = logged(tmp_path), os.getpid()

    def crash(when):
        return on_read(lambda i: i == UNPROBED and os.getpid() != driver and when() and os._exit(1))

    with crash(lambda: True), pytest.raises(CacheError, match=r"sample 8 failed 3 times.*crashed"):
        cache(dataset, path=tmp_path / "root", executor=Inline())
    with crash(lambda: first_time(tmp_path / "flag")), ThreadPoolExecutor(2) as pool:
        assert_same_samples(cache(dataset, path=tmp_path / "root", executor=pool), dataset)
    assert (tmp_path / "flag").exists()


def test_a_pool_that_loses_a_worker_leaves_a_build_that_resumes(tmp_path, capsys):
    dataset, root = logged(tmp_path), tmp_path / "root"
    with (
        on_read(
            lambda index: index == UNPROBED and os.kill(os.getppid(), signal.SIGKILL) if in_pool() else 0
        ),
        processes(1, initializer=enter_pool) as pool,
        pytest.raises(CacheError, match="takes no more tasks"),
    ):
        cache(dataset, path=root, executor=pool)
    assert not builds(root)
    assert_same_samples(cache(dataset, path=root, backend="zarr"), dataset)
    assert "8 of 24 samples are done" in capsys.readouterr().err


def in_pool():
    return unseen_variable("in_pool") == "1"


def test_a_broken_sample_is_named_or_skipped(tmp_path):
    dataset = write_files(tmp_path / "source", 24)
    (dataset.folder / f"{UNPROBED}.txt").write_text("words")
    with processes(1) as pool:
        with pytest.raises(CacheError, match=f"sample {UNPROBED} failed to load: ValueError"):
            cache(dataset, path=tmp_path / "root", executor=pool)
        cached = cache(dataset, path=tmp_path / "root", executor=pool, on_error="skip")
    assert [int(value) for value in cached] == [n for n in range(24) if n != UNPROBED]


@pytest.mark.parametrize(
    ("index", "text", "message"),
    [(UNPROBED, "99999", "other source files"), (UNPROBED, None, "is new"), (0, "99999", "there, .*0.txt")],
)
def test_a_worker_with_other_files_is_an_error(tmp_path, monkeypatch, index, text, message):
    for machine in ("driver", "worker"):
        (tmp_path / machine).mkdir()
        write_files(tmp_path / machine / "source", 24)
    file = tmp_path / "worker" / "source" / f"{index}.txt"
    file.write_text(text) if text else file.unlink()
    # The same path leads to another folder there.
    monkeypatch.chdir(tmp_path / "driver")
    chdir = os.chdir
    with monkeypatch.context() as patch, processes(1) as pool, pytest.raises(CacheError, match=message):
        patch.setattr(os, "chdir", lambda _: chdir(tmp_path / "worker"))
        cache(Files(Path("source"), 24), path=tmp_path / "root", executor=pool, on_error="skip")
    assert not builds(tmp_path / "root")


def scaled(self, index):
    return index * (SCALE if index == UNPROBED else 1)


def test_a_worker_with_other_code_is_an_error(tmp_path, monkeypatch):
    with processes(1) as pool:
        pool.submit(int).result()
        monkeypatch.setitem(globals(), "SCALE", 2)
        with pytest.raises(CacheError, match=r"it differs in .*SCALE"):
            cache(Custom(scaled, list(range(24))), path=tmp_path, executor=pool)


def test_a_worker_that_computes_other_values_is_an_error(tmp_path):
    dataset = Custom(lambda self, index: index + in_pool(), list(range(24)))
    with (
        processes(1, initializer=enter_pool) as pool,
        pytest.raises(CacheError, match="other values for sample 0"),
    ):
        cache(dataset, path=tmp_path, executor=pool)


def enter_pool():
    os.environ["IN_POOL"] = "1"


def test_a_worker_with_another_folder_is_an_error(tmp_path, monkeypatch):
    make_task = dispatch.Dispatch._task

    def moved(*arguments):
        task = make_task(*arguments)
        return task._replace(destination=type(task.destination)(tmp_path / "unshared", task.job["id"]))

    (tmp_path / "unshared").mkdir()
    monkeypatch.setattr(dispatch.Dispatch, "_task", moved)
    with processes(1) as pool, pytest.raises(CacheError, match="does not see the build in"):
        cache(logged(tmp_path), path=tmp_path / "root", executor=pool)
    assert not files_in(tmp_path / "unshared") and not builds(tmp_path / "root")


class Lazy(Listed):
    """Its handle stays behind, as that of an HDF5 file would."""

    def __getstate__(self):
        return {**vars(self), "handle": None}


def test_a_dataset_may_drop_a_handle_when_it_is_pickled(tmp_path):
    dataset = Lazy(pictures(24), augmentation())
    dataset.handle = threading.Lock()
    with processes(1) as pool:
        assert_same_samples(cache(dataset, path=tmp_path, executor=pool), dataset)


def test_a_mapped_array_travels_as_its_name(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(24 * 4096).reshape(24, 4096))
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r")
    for view in (mapped, mapped[::-2, 5:], np.asarray(mapped).T):
        data = pickling.dumps_for_cluster(view)
        assert len(data) < 2000
        np.testing.assert_array_equal(pickle.loads(data), view, strict=True)
    dataset = Custom(lambda self, index: np.array(self.items[index]), mapped)
    with processes(1) as pool:
        assert_same_samples(cache(dataset, path=tmp_path / "root", executor=pool), dataset)


def test_what_an_executor_cannot_do(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        for options, message in [
            ({"executor": 4, "path": tmp_path}, "Pass a concurrent.futures.Executor"),
            ({"executor": pool}, "Pass path="),
            ({"executor": pool, "path": tmp_path, "backend": "lmdb"}, "only zarr"),
            ({"executor": Inline(), "path": "memory://root"}, "No other process sees"),
        ]:
            with pytest.raises(CacheError, match=message):
                cache(range(3), **options)
    with pytest.raises(CacheError, match="takes no more tasks"):
        cache(range(3), path=tmp_path, executor=pool)


def strict_pil():
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = 1, 1
    torch.set_default_dtype(torch.float64)


def read_png(self, index):
    return torch.ones(1) * Image.open(io.BytesIO(self.items[index])).getpixel((0, 0))


def test_workers_get_the_drivers_settings(tmp_path):
    text, files = PngImagePlugin.PngInfo(), [io.BytesIO() for _ in range(24)]
    text.add_text("comment", "long" * 9, zip=True)
    for shade, file in enumerate(files):
        Image.new("L", (4, 4), shade).save(file, "PNG", pnginfo=text)
    dataset = Custom(read_png, [file.getvalue() for file in files])
    with processes(1, initializer=strict_pil) as pool:
        assert_same_samples(cache(dataset, path=tmp_path, executor=pool), dataset)


def test_the_attempts_that_dask_made_itself_count(tmp_path):
    from distributed import KilledWorker

    class Deadly(Inline):
        def submit(self, function, *arguments):
            self.tasks.append(arguments)
            (future := Future()).set_exception(KilledWorker("task", SimpleNamespace(address="worker"), 3))
            return future

    with pytest.raises(CacheError, match="sample 0 failed 4 times: KilledWorker"):
        cache(range(24), path=tmp_path, executor=(executor := Deadly()))
    assert [number for _, number, *_ in executor.tasks].count(0) == 1
