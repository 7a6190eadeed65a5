"""What the platform layer promises on every system, and what the rest does to suit Windows."""

import ast
import gc
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from torchvision.transforms import v2

from cachedata import CachedDataset
from cachedata.builder.fingerprint.source_search import is_data
from cachedata.runtime import platform
from cachedata.runtime.platform import file_use, files, memory
from cachedata.storage import local, lock
from tests.support.common import Listed, assert_same_samples, augmentation, pictures, run_python
from tests.support.disk import blind as blind
from tests.support.disk import files_in, folder_of, lasting, on_disk, rewrite_unnoticed, write_files

GRANULE = mmap.ALLOCATIONGRANULARITY


def public(module):
    tree = ast.parse((Path(platform.__file__).parent / f"{module}.py").read_text())
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    assigned = {getattr(t, "id", "_") for n in tree.body if isinstance(n, ast.Assign) for t in n.targets}
    return {name for name in functions | assigned if not name.startswith("_")}


def test_both_systems_have_the_same_names():
    assert public("windows") == public("posix") - {"libc"}


def test_files_are_mapped_side_by_side_and_all_between_them_can_be_read(tmp_path):
    sizes = [1, GRANULE, 3 * GRANULE + 5, 2 * GRANULE - 1]
    offsets = np.cumsum([0, 1, 2, 4]) * GRANULE
    expected = np.zeros(9 * GRANULE + mmap.PAGESIZE, np.uint8)
    for size, offset in zip(sizes, offsets, strict=True):
        expected[offset : offset + size] = np.random.default_rng(size).integers(1, 256, size)
        expected[offset : offset + size].tofile(tmp_path / str(size))

    def opened():
        for size, offset in zip(sizes, offsets.tolist(), strict=True):
            with open(tmp_path / str(size), "rb") as file:
                yield file.fileno(), size, offset

    view = np.frombuffer(memory.map_files(len(expected), opened), np.uint8)[1:]
    gc.collect()
    assert np.array_equal(view, expected[1:])
    del view
    for size in sizes:  # Windows would refuse if it were still mapped.
        (tmp_path / str(size)).unlink()


def test_a_nameless_file_is_read_and_written_by_offset(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Pythons.
    with files.anonymous_file("cachedata") as file:
        fd, text = file.fileno(), b"a\r\n\x1a\nb"
        files.set_size(fd, 1 << 33, sparse=True)
        files.write_at(fd, memoryview(text), (1 << 33) - len(text))
        file.seek(3)
        assert files.read_at(fd, 99, (1 << 33) - 8) == bytes(2) + text
        assert (file.tell(), files.read_at(fd, 1, 1 << 33)) == (3, b"")
        assert bytes(memory.map_writable(fd)[-len(text) :]) == text
        if platform.IS_LINUX:
            assert os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:cachedata")


def test_the_files_that_are_open_or_mapped_are_known(tmp_path):
    for name in "rwm":
        (tmp_path / name).write_bytes(bytes(100))
    view = np.memmap(tmp_path / "m", mode="r")
    with (
        open(tmp_path / "r") as read,
        open(tmp_path / "w", "a") as log,
        files.anonymous_file("cachedata") as own,
    ):
        found = {file.fd: file[1:] for file in file_use.open_files()}
        assert found[read.fileno()] == (str(tmp_path / "r"), True, False)
        assert found[log.fileno()] == (str(tmp_path / "w"), False, True)
        assert own.fileno() not in found or not is_data(found[own.fileno()][0])
    assert any(
        view.ctypes.data in span and path == str(tmp_path / "m") for span, path in file_use.mapped_files()
    )


def test_a_folder_stays_locked_against_another_process_until_its_holder_is_killed(tmp_path):
    folder = tmp_path / "root" / f"{'0' * 16}.partial"
    script = (
        "import sys, pathlib; from cachedata.storage.lock import holding\n"
        "with holding(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, folder], **pipes) as holder:
        assert holder.stdout.readline()
        assert lock.is_held(folder)
        with pytest.raises(lock.Busy), lock.holding(folder):
            pass
        for process in [*psutil.Process(holder.pid).children(), holder]:  # A venv's launcher has a child.
            process.kill()
            process.wait()
    assert not lock.is_held(folder)
    with lock.holding(folder):
        assert lock.is_held(folder)


@pytest.fixture
def as_on_windows(monkeypatch):
    """Renaming and removing fail on whatever this process has open or mapped."""

    def refusing(action):
        def act(path, *arguments, **options):
            process = psutil.Process()
            used = [each.path for each in (*process.open_files(), *process.memory_maps())]
            assert [each for each in used if Path(each).is_relative_to(path)] == []
            return action(path, *arguments, **options)

        return act

    monkeypatch.setattr(lock, "MOVES_OPEN_FILES", False)
    monkeypatch.setattr(Path, "rename", refusing(Path.rename))
    monkeypatch.setattr(local, "remove", refusing(local.remove))


@pytest.mark.linux
@pytest.mark.parametrize("kind", ["lmdb", "zarr"])
def test_a_build_moves_and_removes_nothing_that_it_has_open(tmp_path, kind, as_on_windows):
    dataset = Listed(pictures(), augmentation())
    assert_same_samples(lasting(dataset, tmp_path, kind), dataset)
    assert [path.suffix for path in tmp_path.iterdir()] == [""]


@on_disk
def test_a_long_path_with_other_alphabets(tmp_path, kind):
    """The root is within the 260 characters of Windows, and the cache's files are not."""
    root, dataset = tmp_path / "données 数据 Δ", Listed(pictures(), v2.PILToTensor())
    root /= "x" * (222 - len(str(root)))
    assert_same_samples(lasting(dataset, root, kind), dataset)
    assert lasting(dataset, root, kind)._found
    assert_same_samples(CachedDataset.open(root), dataset)


def test_lmdb_takes_little_more_room_than_its_records(tmp_path):
    dataset = [bytes([index]) * 50_000 for index in range(64)]
    size = sum(path.stat().st_size for path in files_in(folder_of(lasting(dataset, tmp_path, "lmdb"))))
    assert 64 * 50_000 < size < 64 * 60_000


def test_a_write_is_seen_though_its_time_was_set_back(tmp_path, blind):
    dataset = write_files(tmp_path / "files", 4)
    lasting(dataset, tmp_path / "root")
    rewrite_unnoticed(tmp_path / "files" / "2.txt", b"77777")
    assert lasting(dataset, tmp_path / "root")[2].item() == 77777


def test_a_console_that_lacks_a_names_characters(tmp_path):
    root = tmp_path / "数据"
    lasting([1, 2], root)
    listed = run_python("-m", "cachedata", "ls", root, PYTHONIOENCODING="cp437")
    assert listed.returncode == 0, listed.stderr
    assert r"\u6570\u636e" in listed.stdout
