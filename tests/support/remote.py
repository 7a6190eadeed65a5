"""What the tests of executors and URLs share."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from cachedata.cli import main
from cachedata.storage import urls
from tests.support.common import augmentation, pictures
from tests.support.disk import Logged


def logged(tmp_path, count=24, size=(12, 14)):
    return Logged(pictures(count, size), augmentation(), tmp_path / "reads")


def first_time(flag):
    """True for one caller in all processes."""
    try:
        os.close(os.open(flag, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


class Exchange(NamedTuple):
    method: str
    path: str
    status: int
    nbytes: int


class Server:
    def __init__(self, folder, system):
        self.folder, self.system = folder, system

    def fail(self, *faults):
        (self.folder / "faults.json").write_text(json.dumps(faults))

    def take_log(self):
        rows = [line.split() for line in (self.folder / "log").read_text().splitlines()]
        (self.folder / "log").write_text("")
        return [Exchange(method, path, int(status), int(size)) for method, path, status, size in rows]

    def objects(self, url):
        return sorted(f"s3://{name}" for name in self.system.find(url))


@contextmanager
def s3_server(folder):
    """Every client of this process and its children is pointed at it, with dummy keys."""
    import fsspec

    (folder / "faults.json").write_text("[]")
    command = [sys.executable, str(Path(__file__).with_name("s3_server.py")), str(folder)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
        # Without botocore's own retries, only ours can get past a fault.
        for name, value in {**settings, "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}.items():
            patch.setenv(f"AWS_{name}", value)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
                patch.setenv("AWS_ENDPOINT_URL", endpoint)
                patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
                system = fsspec.filesystem("s3", use_listings_cache=False)
                system.mkdir("bucket")
                yield Server(folder, system)
            finally:
                process.kill()


@contextmanager
def dask_client(**options):
    from distributed import Client, LocalCluster

    options |= {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(memory_limit=0, protocol="tcp://", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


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
