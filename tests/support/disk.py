"""What the tests of caches on disk share."""

import ctypes
import importlib.util
import json
import multiprocessing
import os
import zlib
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import Dataset

from cachedata.builder import reuse
from cachedata.runtime.platform.files import changed_ns
from tests.support.common import C_LIBRARY, Listed, assert_same_samples, cache

open_in_c = getattr(ctypes.CDLL(C_LIBRARY), "open" if os.name == "posix" else "_open")


def read_in_c(path):
    """As cv2 does: Python never hears of the file."""
    fd = open_in_c(os.fsencode(path), os.O_RDONLY)
    try:
        return os.read(fd, 999)
    finally:
        os.close(fd)


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"{module} is not installed")


OPTIONS = {
    "memory": {},
    "lmdb": {"backend": "lmdb"},
    "zarr": {"backend": "zarr"},
    "zstd": {"backend": "zarr", "compression": "zstd"},
}
_BACKENDS = [pytest.param("lmdb", marks=needs("lmdb")), "zarr"]
_ON_DISK = [*_BACKENDS, pytest.param("zstd", marks=needs("numcodecs"))]
both_backends = pytest.mark.parametrize("kind", _BACKENDS)
on_disk = pytest.mark.parametrize("kind", _ON_DISK)
every_store = pytest.mark.parametrize("kind", ["memory", *_ON_DISK])


def lasting(dataset, root, kind="zarr", *args, **kwargs):
    place = {} if kind == "memory" else {"path": root}
    return cache(dataset, *args, **OPTIONS[kind], **place, **kwargs)


def folder_of(cached):
    return cached.explain().path


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files_in(folder)}


def builds(root):
    """The ids of the finished builds in a root. A rebuild shows here even if it takes the same folder."""
    return {json.loads(path.read_text())["id"] for path in root.glob("*/manifest.json")}


def write_manifest(folder, content):
    """With a checksum that fits, as docs/format.md defines it."""
    content = {key: value for key, value in content.items() if key != "checksum"}
    checksum = zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps({**content, "checksum": checksum}))


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def find_bytes(folder, data):
    """The one file that holds them, and where."""
    (place,) = [(path, at) for path in files_in(folder) if (at := path.read_bytes().find(data)) >= 0]
    return place


class Logged(Listed):
    """Appends each index that is read to a file, from any process. `HOOK` runs before the read."""

    def __init__(self, items, transform, log):
        super().__init__(items, transform)
        self.log = log
        self.reads = None

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        HOOK.run(index)
        item = self.items[index]
        return item if self.transform is None else self.transform(item), index

    def take_reads(self):
        reads = list(map(int, self.log.read_text().split())) if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return reads


class _Hook:
    """Stands for what happens to a process from outside. No fingerprint looks into a library's module."""

    @staticmethod
    def run(index):
        if hasattr(os, "action_on_read"):
            os.action_on_read(index)


HOOK = _Hook()


def unseen_variable(name):
    """Its value, or else its name after a dollar sign. No fingerprint has what a library reads."""
    return os.path.expandvars(f"${name.upper()}")


def on_read(action):
    return patch.object(os, "action_on_read", action, create=True)


class Files(Dataset):
    """A user's own class, which makes up its files' names as it goes."""

    def __init__(self, folder, count, transform=None):
        self.folder, self.count, self.transform = folder, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        value = torch.tensor([int((self.folder / f"{index}.txt").read_text())])
        return value if self.transform is None else self.transform(value)


def write_files(folder, count):
    folder.mkdir()
    for index in range(count):
        (folder / f"{index}.txt").write_text(f"{index:05}")
    return Files(folder, count)


def rewrite_unnoticed(path, data):
    """The same size and the same time of writing, as `cp -p` can leave them."""
    status = path.stat()
    assert len(data) == status.st_size
    changed = changed_ns(str(path), status)
    while changed_ns(str(path), path.stat()) == changed:  # The file system's clock is coarse.
        overwrite(path, 0, data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def forked(function):
    """A child that runs `function`. It is killed on the way out if it still runs."""

    def main():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        function()

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(function):
    with forked(function) as process:
        process.join(30)
        return process.exitcode


@pytest.fixture
def blind(monkeypatch):
    """Without the second line of defence, so that only the fingerprint can notice."""
    monkeypatch.setattr(reuse.Search, "_recheck", lambda self, store: None)


@pytest.fixture
def wrap(tmp_path, capsys):
    """Wraps a dataset, checks its samples, and returns what was said. None if a cache was reused."""

    def wrap(dataset, kind="zarr", *args, truth=None, **kwargs):
        before = builds(tmp_path / "root")
        capsys.readouterr()
        wrap.cached = lasting(dataset, tmp_path / "root", kind, *args, **kwargs)
        said = capsys.readouterr().err
        if truth is not False:
            assert_same_samples(wrap.cached, truth or dataset)
        assert said.count("\n") <= 1
        return None if builds(tmp_path / "root") == before else said

    return wrap
