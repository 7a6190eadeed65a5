"""Caches at URLs that need no S3 server: file://, http:// and memory://."""

import errno
import functools
import http.server
import random
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.storage import fetching, urls
from cachedata.storage.remote import RemoteRoot
from tests.builder.test_executors import UNPROBED, processes
from tests.support import remote
from tests.support.common import Custom, Listed, assert_same_samples, augmentation, cache, pictures
from tests.support.disk import (
    exit_code,
    files_in,
    folder_of,
    forked,
    on_read,
    overwrite,
    unseen_variable,
    write_files,
)
from tests.support.remote import first_time, logged

machine, plain, command = remote.machine, remote.plain, remote.command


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


def test_a_source_that_is_put_back_is_what_open_gives(plain, machine, command, folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "images")
    file, other = (path for path, _ in ImageFolder(source).samples[:2])
    shutil.copy(file, tmp_path / "kept")
    for content in (tmp_path / "kept", other, tmp_path / "kept"):
        shutil.copy(content, file)
        assert command("build", str(source), "--path", plain[0], "--num-workers", "0")["built"]
    assert_same_samples(CachedDataset.open(plain[0]), ImageFolder(source), [0, 1])


def test_offline_the_latest_copy_is_opened(plain, machine, tmp_path, monkeypatch):
    dataset = write_files(tmp_path / "source", 24)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e9)
        cache(dataset, path=plain[0])
    shutil.rmtree(plain[1])
    (dataset.folder / "3.txt").write_text("77777")
    cache(dataset, path=plain[0])
    monkeypatch.setattr(urls.Url, "_tried", mock.Mock(side_effect=urls.Unreachable("no network")))
    assert_same_samples(CachedDataset.open(plain[0]), dataset)


@pytest.mark.parametrize("fetched", [True, False])
def test_a_sample_that_differs_refutes_the_cache_for_all(plain, machine, monkeypatch, capsys, fetched):
    dataset = Custom(
        lambda self, index: torch.full((9,), index + int(unseen_variable("shift"))), list(range(24))
    )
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


@pytest.mark.parametrize(("at_url", "pool"), [(True, nullcontext), (True, processes), (False, processes)])
def test_both_limits_at_a_url_or_on_an_executor(plain, machine, folder, at_url, pool):
    dataset = ImageFolder(folder, v1.RandomResizedCrop(12))
    truth = ImageFolder(folder, v1.Compose([v1.Resize(20), dataset.transform]))
    options = {"path": plain[0] if at_url else plain[1], "max_bytes": 40_000, "short_side": 20}
    with pool() as executor:
        built = cache(dataset, executor=executor, **options)
    assert 8 < 24 - built.explain().computed < 24
    assert sum(file.stat().st_size for file in files_in(plain[1])) <= 40_000
    machine("second")
    found = cache(dataset, **options)
    assert found._found
    for cached in (built, found):
        assert_same_samples(cached, truth)


def test_open_takes_the_whole_cache_and_fetches_no_partial_one(plain, machine, command, folder):
    url, local = plain[0], machine("first")
    assert command("build", folder, "--path", url, "--max-bytes", "80kB")["computed"]
    with pytest.raises(CacheError, match=r"\S+ was built with max_bytes"):
        CachedDataset.open(url)
    assert not files_in(local)
    assert command("explain", url)["computed"]
    assert command("build", folder, "--path", url)["built"]
    assert_same_samples(CachedDataset.open(url), ImageFolder(folder))


def test_a_shard_that_lands_after_its_build_was_given_up_is_taken_away(plain, tmp_path):
    url, store = plain

    def give_up(index):
        if index == UNPROBED:
            root = RemoteRoot(urls.Url.of(url))
            for unfinished in root.list():  # None, if the sample is read a second time.
                root.remove(unfinished)

    with on_read(give_up), pytest.raises(CacheError, match="does not see the build"):
        cache(logged(tmp_path), path=url)
    assert not files_in(store)


def test_a_cache_that_lost_an_object_gives_way_to_its_rebuild(plain, machine, tmp_path):
    dataset, (url, store) = logged(tmp_path), plain
    cache(dataset, path=url)
    next(store.glob("*/fields/0/c.1.0.0.0")).unlink()
    machine("second")
    assert not cache(dataset, path=url)._found
    assert_same_samples(CachedDataset.open(url, augmentation()), dataset)


def test_a_cache_that_could_not_be_fetched_is_not_built(plain, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CacheError, match="set CACHEDATA_DIR"):
        cache(range(24), path=plain[0])
    assert not plain[1].exists()


def test_a_clients_draws_do_not_reach_the_trainer(plain, monkeypatch):
    cache(range(3), path=plain[0])
    read, state = urls.Url.read, random.getstate()
    monkeypatch.setattr(urls.Url, "read", lambda *given: (random.random(), read(*given))[1])
    assert list(CachedDataset.open(plain[0])) == [0, 1, 2]
    assert random.getstate() == state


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


def test_a_web_server_and_its_password(tmp_path, command, capsys):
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
            assert "s3cret" not in capsys.readouterr().err
            (entry,) = command("ls", f"{url}/digits")
            assert entry["nbytes"] > 24 * 12 * 14 * 3 and "s3cret" not in str(entry)
            with pytest.raises(CacheError, match=r"http://127\.0\.0\.1:\d+/root/") as caught:
                cache(range(3), path=f"{url}/root")
        finally:
            web.shutdown()
    assert "s3cret" not in str(caught.getrepr(style="native")).replace("user:s3cret@127.0.0.1:{", "")
    assert "s3cret" not in capsys.readouterr().err
    assert not any(b"s3cret" in file.read_bytes() or "s3cret" in str(file) for file in files_in(tmp_path))


def test_a_store_that_only_this_process_sees(tmp_path):
    dataset = logged(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        cache(dataset, path=f"memory://{tmp_path.name}", executor=pool, num_workers=2)
    assert_same_samples(CachedDataset.open(f"memory://{tmp_path.name}", augmentation()), dataset)


def client_errors():
    """Each with whether it shows that the store cannot be reached."""
    from aiohttp import ClientResponseError, ServerDisconnectedError
    from botocore import exceptions as boto
    from s3fs.errors import translate_boto_error

    def s3(code, status):
        answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        return translate_boto_error(boto.ClientError(answer, "GetObject"))

    def web(status):
        return ClientResponseError(mock.Mock(), (), status=status)

    refusals = [
        boto.CredentialRetrievalError(provider="process", error_msg="failed"),
        boto.UnauthorizedSSOTokenError(),
        boto.ProfileNotFound(profile="absent"),
        boto.ConfigParseError(path="config"),
        *(s3(code, 400) for code in ("InvalidToken", "TokenRefreshRequired", "NeverHeardOf")),
        *(s3("AccessDenied", 403), web(401), web(403), RuntimeError("of an unknown client")),
    ]
    outages = [
        boto.EndpointConnectionError(endpoint_url="store"),
        boto.ReadTimeoutError(endpoint_url="store"),
        *(s3("SlowDown", 503), web(502), web(429), ServerDisconnectedError(), ConnectionRefusedError()),
        *(socket.gaierror(-2, "unknown name"), OSError(errno.ENETUNREACH, "no network"), TimeoutError()),
    ]
    return [(error, error in outages) for error in refusals + outages]


def test_a_local_copy_stands_in_only_for_a_store_that_is_down(plain, monkeypatch, capsys):
    cache(range(3), path=plain[0])
    for error, is_down in client_errors():
        monkeypatch.setattr(urls.Url, "_system", mock.Mock(side_effect=error))
        for attempt in (lambda: CachedDataset.open(plain[0]), lambda: cache(range(3), path=plain[0])):
            with nullcontext() if is_down else pytest.raises(CacheError, match="the credentials"):
                assert list(attempt()) == [0, 1, 2]
            assert ("cannot be reached" in capsys.readouterr().err) == is_down, repr(error)
