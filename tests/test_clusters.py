"""Caches at URLs, against an S3 server process, and builds on a Dask cluster. Both are on loopback."""

import functools
import http.server
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zarr
from disk import exit_code, files_in, folder_of, forked, on_read, overwrite, write_files
from remote import first_time, logged, s3_server
from support import Custom, Listed, assert_same_samples, augmentation, cache, loader, pictures
from test_executors import UNPROBED, Elsewhere, processes
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.build.remote import staging
from cachedata.caches import fetching, remote
from cachedata.cli import main
from cachedata.store import urls


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    """After the server, so that the workers inherit its address."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, memory_limit=0, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def url(server, tmp_path):
    server.fail()
    server.take_log()
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Calling it moves to a machine with another local root."""

    def move(name):
        monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path / name))
        return tmp_path / name

    monkeypatch.setattr(urls, "PAUSES", (0, 0))
    move("first")
    return move


@pytest.fixture
def plain(tmp_path):
    """A URL that needs no server, and its folder."""
    return f"file://{tmp_path}/store", tmp_path / "store"


@pytest.fixture
def command(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    return run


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


def test_a_scheduler_that_is_not_one(command, folder, tmp_path, monkeypatch):
    assert "no Dask scheduler" in command("build", folder, "--scheduler", "", code=1)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "cachedata[dask]" in command("build", folder, "--scheduler", "tcp://127.0.0.1:1", code=1)


def test_builders_that_publish_at_one_moment(server, url, machine, command, tmp_path, monkeypatch):
    dataset, upload = logged(tmp_path), staging.RemoteStaging._upload

    def overtaken(self, manifest):
        monkeypatch.setattr(staging.RemoteStaging, "_upload", upload)
        machine("second")
        assert_same_samples(cache(dataset, path=url), dataset)
        machine("first")
        return upload(self, manifest)

    monkeypatch.setattr(staging.RemoteStaging, "_upload", overtaken)
    assert_same_samples(cache(dataset, path=url), dataset)
    assert [entry["state"] for entry in command("ls", url)] == ["ready", "replaced"]
    assert len(command("prune", url)["removed"]) == 1
    machine("third")
    assert_same_samples(CachedDataset.open(url, augmentation()), dataset)


def test_a_builder_that_is_overtaken_takes_its_objects_away(plain, machine, tmp_path):
    dataset, (url, store) = logged(tmp_path), plain

    def overtake(index):
        if index == UNPROBED and first_time(tmp_path / "flag"):
            assert exit_code(lambda: (machine("second"), cache(dataset, path=url))) == 0

    with on_read(overtake):
        assert_same_samples(cache(dataset, path=url), dataset)
    assert len({path.relative_to(store).parts[0] for path in files_in(store)}) == 1


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_staleness_is_noticed_before_anything_is_fetched(plain, machine, command, tmp_path, compression):
    dataset, options = write_files(tmp_path / "source", 24), {"path": plain[0], "compression": compression}
    cache(dataset, **options)
    (dataset.folder / f"{UNPROBED}.txt").write_text("77777")
    local = machine("second")
    assert_same_samples(cache(dataset, **options), dataset)
    assert len(list(local.iterdir())) == 1
    assert sorted(entry["state"] for entry in command("ls", plain[0])) == ["ready", "replaced"]


@pytest.mark.parametrize("fetched", [True, False])
def test_a_sample_that_differs_refutes_the_cache_for_all(plain, machine, monkeypatch, capsys, fetched):
    dataset = Custom(lambda self, index: torch.full((9,), index + int(os.environ["SHIFT"])), list(range(24)))
    monkeypatch.setenv("SHIFT", "0")
    cache(dataset, path=plain[0])
    monkeypatch.setenv("SHIFT", "1")
    machine("first" if fetched else "second")
    assert_same_samples(cache(dataset, path=plain[0]), dataset)
    assert "differs from what is stored" in capsys.readouterr().err
    (stale,) = plain[1].glob("*/stale.txt")
    with pytest.raises(CacheError, match="known to be wrong"):
        CachedDataset.open(f"file://{stale.parent}")
    assert_same_samples(CachedDataset.open(plain[0]), dataset)


def test_ranks_fetch_once_and_in_blocks(plain, machine, tmp_path, monkeypatch):
    dataset, download = logged(tmp_path), fetching.download
    cache(dataset, path=plain[0])
    machine("second")

    def once(url, manifest, folder, name):
        assert first_time(tmp_path / name.replace("/", "_"))
        return download(url, manifest, folder, name)

    def rank():
        assert_same_samples(CachedDataset.open(plain[0], augmentation()), dataset)

    monkeypatch.setattr(fetching, "download", once)
    monkeypatch.setattr(fetching, "_BLOCK_BYTES", 1000)
    with forked(rank) as one, forked(rank) as other:
        for process in (one, other):
            process.join(60)
            assert process.exitcode == 0


def test_damage_in_the_copy_and_in_the_original(plain, machine, command, tmp_path):
    dataset, (url, store) = logged(tmp_path), plain
    overwrite(folder_of(cache(dataset, path=url)) / "fields/0/c.0.0.0.0", 5, b"damage")
    cached = cache(dataset, path=url)
    assert cached._found
    assert_same_samples(cached, dataset)
    assert command("verify", url)[0]["ok"]
    overwrite(next(store.glob("*/fields/0/c.1.0.0.0")), 5, b"damage")
    machine("second")
    with pytest.raises(CacheError, match=r"c\.1\.0\.0\.0 is missing, or does not match its checksum"):
        CachedDataset.open(url)
    assert command("verify", url, code=1)[0]["damaged_files"] == ["fields/0/c.1.0.0.0"]
    assert_same_samples(cache(dataset, path=url), dataset)
    assert sorted(entry["state"] for entry in command("ls", url)) == ["ready", "stale"]


def test_prune_spares_what_is_not_ours_or_being_built(server, url, command, tmp_path, monkeypatch):
    cache(range(3), path=url)
    ready = command("ls", url)[0]["path"]
    others = [f"{ready}/notes.txt", f"{ready}/records/9/c.0", f"{url}/{'a' * 16}-1/zarr.json", f"{url}/x"]
    server.system.pipe(dict.fromkeys(others, b"mine"))
    server.fail(["PUT", "manifest.json", 403, 1])
    with pytest.raises(CacheError, match=r"manifest\.json could not be written"):
        cache(range(4), path=url)
    assert [entry["state"] for entry in command("prune", url, "--all")["kept"]] == ["building"]
    monkeypatch.setattr(remote, "QUIET_SECONDS", -5)
    assert [entry["state"] for entry in command("prune", url)["removed"]] == ["unfinished"]
    assert server.objects(url) == sorted(others)
    assert list(cache(range(4), path=url)) == [0, 1, 2, 3]


def test_a_web_server_and_its_password(tmp_path, capsys):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    dataset = Listed(pictures(24), augmentation())
    shutil.copytree(folder_of(cache(dataset, path=tmp_path / "built")), tmp_path / "www" / "digits")
    handler = functools.partial(Quiet, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://user:s3cret@127.0.0.1:{web.server_port}"
        try:
            assert_same_samples(CachedDataset.open(f"{url}/digits", augmentation()), dataset)
            with pytest.raises(CacheError, match=r"http://127\.0\.0\.1:\d+/root/") as caught:
                cache(range(3), path=f"{url}/root")
        finally:
            web.shutdown()
    assert "s3cret" not in str(caught.getrepr(style="native")).replace("user:s3cret@127.0.0.1:{", "")
    assert "s3cret" not in capsys.readouterr().err
    assert not any(b"s3cret" in file.read_bytes() or "s3cret" in str(file) for file in files_in(tmp_path))


def test_wrong_urls(plain, url, monkeypatch):
    cache(range(3), path=plain[0])
    for path, message in [
        ("s3://key:s3c/ret@bucket/root", r"URL s3://bucket/root cannot carry keys"),
        ("s3://bucket/root?token=s3cret", r"URL s3://bucket/root cannot carry keys"),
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


def test_a_store_that_only_this_process_sees(tmp_path):
    dataset = logged(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        cache(dataset, path=f"memory://{tmp_path.name}", executor=pool, num_workers=2)
    assert_same_samples(CachedDataset.open(f"memory://{tmp_path.name}", augmentation()), dataset)
