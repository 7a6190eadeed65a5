"""Caches at URLs, against an S3 server process, and builds on a Dask cluster. Both are on loopback."""

import os
import shutil
import signal
import sys
from concurrent.futures import Future
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
import zarr
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.builder.executors import dispatch
from cachedata.storage import remote as roots
from cachedata.storage import urls
from tests.builder.test_executors import UNPROBED, Elsewhere, processes
from tests.support import remote
from tests.support.common import Listed, assert_same_samples, augmentation, cache, loader, pictures
from tests.support.disk import exit_code, files_in, folder_of, write_files
from tests.support.remote import dask_client, first_time, logged, s3_server

pytestmark = pytest.mark.slow

machine, plain, command = remote.machine, remote.plain, remote.command


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    """After the server, so that the workers inherit its address."""
    with dask_client(n_workers=2, threads_per_worker=2) as client:
        yield client


@pytest.fixture
def url(server, tmp_path):
    server.fail()
    server.take_log()
    return f"s3://bucket/{tmp_path.name}"


def pixels_read(log):
    return [entry for entry in log if entry.method == "GET" and "/fields/0/c" in entry.path]


def test_built_on_one_machine_and_fetched_once_on_another(server, url, machine, tmp_path):
    dataset = logged(tmp_path)
    assert cache(dataset, path=url, num_workers=2).explain().backend == "zarr"
    writes = [entry.path for entry in server.take_log() if entry.method == "PUT"]
    assert writes[0].endswith("/cachedata.txt") and writes[-1].endswith("/manifest.json")
    group = zarr.open_group(f"s3:/{writes[-1].removesuffix('/manifest.json')}", mode="r")
    np.testing.assert_array_equal(group["fields/0"][:], np.stack(dataset.items))
    local = machine("second")
    cached = cache(dataset, path=url)
    assert cached._found and list(local.iterdir()) == [folder_of(cached)]
    server.take_log()
    again, opened = cache(dataset, path=url), CachedDataset.open(url, augmentation())
    assert not pixels_read(server.take_log())
    assert_same_samples(again, dataset)
    assert_same_samples(opened, dataset)
    assert torch.cat([labels for _, labels in loader(again, 8, num_workers=1)]).tolist() == list(range(24))
    assert not server.take_log()
    # A forked child needs connections of its own, and must leave ours alone.
    machine("third")
    assert exit_code(lambda: assert_same_samples(CachedDataset.open(url, augmentation()), dataset)) == 0
    machine("second")
    server.fail(["*", "", 500, 99])
    assert_same_samples(cache(dataset, path=url), dataset, [3])
    assert len(CachedDataset.open(url)) == 24


def test_passing_errors_are_retried_and_lasting_ones_name_the_object(server, url, machine, tmp_path, capsys):
    dataset = logged(tmp_path)
    server.fail(["PUT", "fields/0/c.0", 500, 2], ["PUT", "fields/0/c.2", 403, 1])
    with pytest.raises(CacheError, match=rf"{url}/\S+/fields/0/c\.2\.0\.0\.0 could not be written: Perm"):
        cache(dataset, path=url)
    with pytest.raises(CacheError, match="has not finished"):
        CachedDataset.open(url)
    server.take_log()
    server.fail(["GET", "fields/1/c.0", 500, 2], ["GET", "fields/1/c.1", "garble", 1])
    assert_same_samples(cache(dataset, path=url), dataset)
    assert "16 of 24 samples are done" in capsys.readouterr().err
    assert not [e for e in server.take_log() if e.method == "PUT" and "/fields/0/c.0" in e.path]
    local = machine("second")
    server.fail(["GET", "fields/0/c.2", 500, 99])
    with pytest.raises(CacheError, match=r"fields/0/c\.2\.0\.0\.0 could not be read in 3 attempts"):
        CachedDataset.open(url)
    assert not list(local.glob("*/manifest.json"))
    server.fail()
    server.take_log()
    assert_same_samples(CachedDataset.open(url, augmentation()), dataset)
    assert [entry.path[-9:] for entry in pixels_read(server.take_log())] == ["c.2.0.0.0"]
    with pytest.raises(CacheError, match=r"s3://absent/root/\S+ could not be written.*bucket"):
        cache(dataset, path="s3://absent/root")


def test_a_bad_token_is_not_answered_with_the_local_copy(server, url, tmp_path):
    dataset = logged(tmp_path)
    cache(dataset, path=url)
    server.fail(["*", "", 400, 99])
    for attempt in (lambda: CachedDataset.open(url), lambda: cache(dataset, path=url)):
        with pytest.raises(CacheError, match="Check the URL, the credentials"):
            attempt()


def test_a_store_that_denies_what_is_missing(server, url, machine, tmp_path):
    dataset = logged(tmp_path)
    server.fail(["GET", "", "hide", 9999], ["HEAD", "", "hide", 9999])
    assert urls.Url.of(url).objects() == {}
    cache(dataset, path=url)
    machine("second")
    assert_same_samples(CachedDataset.open(url, augmentation()), dataset)
    assert 404 not in {entry.status for entry in server.take_log()}
    for denied in ("manifest.json", ""):
        server.fail(["GET", denied, 403, 99])
        with pytest.raises(CacheError, match="s3:ListBucket"):
            CachedDataset.open(url)


def test_a_late_task_changes_no_published_object(server, url, machine, tmp_path):
    dataset = write_files(tmp_path / "source", 24)
    with processes(1) as pool:
        executor = Elsewhere(pool, times=2)
        cache(dataset, path=url, executor=executor)
        (dataset.folder / f"{UNPROBED}.txt").write_text("77777")
        assert b"written twice" in executor.run(*executor.tasks[1])
    machine("second")
    assert [int(value) for value in CachedDataset.open(url)] == list(range(24))


def test_the_command_builds_on_dask_and_fetches_nothing(server, url, client, command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "only_here.py").write_text(
        "import torch\n"
        "class Squares(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 64\n"
        "    def __getitem__(self, index): return torch.full((50, 50), index * index), index\n"
    )
    arguments = f"{tmp_path}/only_here.py:Squares", "--path", url, "--scheduler", client.scheduler.address
    result = command("build", *arguments)
    assert result["built"] and f"{result['path']}/manifest.json" in server.objects(url)
    assert sum(entry.nbytes for entry in pixels_read(server.take_log())) <= 4 * 50 * 50 * 8
    assert not files_in(tmp_path / "first")
    assert not command("build", *arguments)["built"]
    assert [int(image[7, 7]) for image, _ in CachedDataset.open(result["path"])] == [n * n for n in range(64)]


def test_downscaled_on_dask_into_s3_and_trained_on_elsewhere(url, client, command, machine, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    command("build", source, "--path", url, "--scheduler", client.scheduler.address, "--short-side", 20)
    for file in files_in(source):
        os.utime(file, (1, 1))
    machine("second")
    cached = cache(ImageFolder(source, v1.RandomResizedCrop(12)), path=url, short_side=20)
    assert cached._found
    assert_same_samples(cached, ImageFolder(source, v1.Compose([v1.Resize(20), v1.RandomResizedCrop(12)])))


def test_dasks_scheduler_gets_a_large_dataset_once(client, tmp_path):
    from distributed import SchedulerPlugin

    class Sizes(SchedulerPlugin):
        def update_graph(self, scheduler, *, tasks, **_):
            sizes.update({key: len(cloudpickle.dumps(scheduler.tasks[key].run_spec)) for key in tasks})

    sizes, dataset = {}, Listed(pictures(48, (64, 64)), augmentation())
    client.cluster.scheduler.add_plugin(Sizes(), name="sizes")
    try:
        assert_same_samples(cache(dataset, path=tmp_path, executor=client.get_executor()), dataset)
    finally:
        client.cluster.scheduler.remove_plugin("sizes")
    assert sum(sizes.values()) // (48 * 64 * 64 * 3) == 1


def test_dask_equals_a_local_build_though_a_worker_is_killed(client, folder, tmp_path):
    driver, flag, workers = os.getpid(), str(tmp_path / "flag"), set(client.run(os.getpid).values())

    class Fatal(ImageFolder):
        def __getitem__(self, index):
            if index == UNPROBED and os.getpid() != driver and os.getppid() in workers and first_time(flag):
                os.kill(os.getppid(), signal.SIGKILL)
            return super().__getitem__(index)

    dataset = Fatal(folder, augmentation())
    cached = cache(dataset, path=tmp_path / "shared", executor=client.get_executor())
    assert os.path.exists(flag)
    local = cache(dataset, path=tmp_path / "local", backend="zarr")
    assert np.array_equal(cached._pipeline.store.checksums, local._pipeline.store.checksums)
    assert_same_samples(cached, dataset)
    with pytest.raises(CacheError, match=r"client\.get_executor\(\)"):
        cache(dataset, path=tmp_path, executor=client)


def test_a_lost_scheduler_ends_the_build(client, tmp_path, monkeypatch):
    """A task that is submitted while Dask tries to reconnect stays pending."""
    executor, waits = client.get_executor(), iter(range(3))

    def submit(*_):
        monkeypatch.setattr(client, "status", "connecting")
        return Future()

    monkeypatch.setattr(executor, "submit", submit)
    monkeypatch.setattr(dispatch, "wait", lambda *_: next(waits))
    with pytest.raises(CacheError, match="lost its scheduler"):
        cache(range(24), path=tmp_path, executor=executor)


def test_a_scheduler_that_is_not_one(command, folder, tmp_path, monkeypatch):
    assert "no Dask scheduler" in command("build", folder, "--scheduler", "", code=1)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "cachedata[dask]" in command("build", folder, "--scheduler", "tcp://127.0.0.1:1", code=1)


def test_builders_that_publish_at_one_moment(server, url, machine, command, tmp_path, monkeypatch):
    dataset, upload = logged(tmp_path), roots.RemoteRoot._upload

    def overtaken(*arguments):
        monkeypatch.setattr(roots.RemoteRoot, "_upload", upload)
        machine("second")
        assert_same_samples(cache(dataset, path=url), dataset)
        machine("first")
        return upload(*arguments)

    monkeypatch.setattr(roots.RemoteRoot, "_upload", overtaken)
    assert_same_samples(cache(dataset, path=url), dataset)
    assert [entry["state"] for entry in command("ls", url)] == ["ready", "replaced"]
    assert len(command("prune", url)["removed"]) == 1
    machine("third")
    assert_same_samples(CachedDataset.open(url, augmentation()), dataset)


def test_prune_spares_what_is_not_ours_or_being_built(server, url, command, tmp_path, monkeypatch):
    cache(range(3), path=url)
    ready = command("ls", url)[0]["path"]
    others = [f"{ready}/notes.txt", f"{ready}/records/9/c.0", f"{url}/{'a' * 16}-1/zarr.json", f"{url}/x"]
    server.system.pipe(dict.fromkeys(others, b"mine"))
    server.fail(["PUT", "manifest.json", 403, 1])
    with pytest.raises(CacheError, match=r"manifest\.json could not be written"):
        cache(range(4), path=url)
    assert [entry["state"] for entry in command("prune", url, "--all")["kept"]] == ["building"]
    monkeypatch.setattr(roots, "QUIET_SECONDS", -5)
    assert [entry["state"] for entry in command("prune", url)["removed"]] == ["unfinished"]
    assert server.objects(url) == sorted(others)
    assert list(cache(range(4), path=url)) == [0, 1, 2, 3]


def test_wrong_urls(plain, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache(range(3), path=plain[0])
    for path, message in [
        ("s3://key:s3c/ret@bucket/root", r"URL s3://bucket/root cannot carry keys"),
        ("s3://bucket/root?token=s3cret", r"URL s3://bucket/root cannot carry keys"),
        (Path("s3://bucket/root"), "lost a slash"),
        ("nonsense://root", "Protocol not known"),
        (f"file://{next(plain[1].iterdir())}", "is one cache's folder"),
    ]:
        with pytest.raises(CacheError, match=message):
            cache(range(3), path=path)
    with pytest.raises(CacheError, match="There is no cache in"):
        CachedDataset.open(url)
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(CacheError, match=r"cachedata\[s3\]"):
        cache(range(3), path=f"{url}/new")
