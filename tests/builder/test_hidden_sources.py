"""Source files that Python does not open, the check of them during a run, and who may read their cache."""

import math
import mmap
import os
import pickle
import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from cachedata import CacheWarning
from cachedata.builder.build import planning
from cachedata.builder.in_memory import build_in_memory
from cachedata.builder.on_disk import find_or_build
from cachedata.builder.options import Options
from cachedata.runtime.platform import file_use
from cachedata.storage import sources
from tests.support import disk
from tests.support.common import Custom, write_image_folder
from tests.support.disk import (
    Files,
    folder_of,
    lasting,
    on_read,
    open_in_c,
    read_in_c,
    rewrite_unnoticed,
    write_files,
)

blind, wrap = disk.blind, disk.wrap

READERS = {
    "below": lambda root: lambda self, i: read_in_c(f"{root}/masks/{i}.txt"),
    "beside": lambda root: (
        lambda self, i, images=f"{root}/images": read_in_c(f"{images}/{i}.txt".replace("images", "masks"))
    ),
    "pattern": lambda root: lambda self, i, pattern=f"{root}/masks/{{}}.txt": read_in_c(pattern.format(i)),
    "one sample": lambda root: lambda self, i: i == 21 and read_in_c(f"{root}/masks/{i}.txt"),
    "program": lambda root: (
        lambda self, i: i == 21 and subprocess.check_output(["cat", f"{root}/masks/21.txt"])
    ),
}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data" / "images").mkdir(parents=True)
    write_files(tmp_path / "data" / "masks", 30)
    return tmp_path / "data"


@pytest.mark.parametrize(("reader", "workers"), [*((name, 0) for name in READERS), ("below", 2)])
def test_a_file_that_c_code_reads(wrap, blind, data, reader, workers):
    if reader == "program" and not shutil.which("cat"):
        pytest.skip("needs cat")
    dataset = Custom(READERS[reader](data), range(30))
    assert wrap(dataset, num_workers=workers) == ""
    (data / "masks" / "notes.log").write_text("no sample reads this")
    assert wrap(dataset) is None
    rewrite_unnoticed(data / "masks" / "21.txt", b"99999")
    assert "21.txt has changed" in wrap(dataset)


def test_a_file_that_only_another_file_names(wrap, blind, data, tmp_path):
    notes = write_files(tmp_path / "data" / "images" / "notes", 30).folder
    for index in range(30):
        (notes / f"{index}.txt").write_text(f"{data}/masks/{index}.txt")
    dataset = Custom(lambda self, i: read_in_c((notes / f"{i}.txt").read_text()), range(30))
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    rewrite_unnoticed(data / "masks" / "21.txt", b"99999")
    assert f"masks{os.sep}21.txt has changed" in wrap(dataset)


@pytest.mark.posix
def test_a_file_that_c_code_maps_for_one_sample_and_keeps(wrap, blind, data):
    def get(self, index):
        if index == 21:
            fd = open_in_c(os.fsencode(data / "masks" / "21.txt"), os.O_RDONLY)
            self.kept = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
            os.close(fd)
        return index == 21 and self.kept[:]

    wrap(Custom(get, range(30)))
    rewrite_unnoticed(data / "masks" / "21.txt", b"99999")
    assert "21.txt has changed" in wrap(Custom(get, range(30)))


def test_without_inotify_all_files_in_the_folders_count(wrap, blind, data, monkeypatch):
    monkeypatch.setattr(file_use.Inotify, "__init__", lambda self: os.stat(""))
    dataset = Custom(READERS["below"](data), range(30))
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    rewrite_unnoticed(data / "masks" / "21.txt", b"99999")
    assert "21.txt has changed" in wrap(dataset)


@pytest.mark.linux
def test_reads_that_no_file_accounts_for_are_not_cached(tmp_path):
    (tmp_path / "table").write_bytes(bytes(200))
    letters = list(os.fsencode(tmp_path / "table"))
    with pytest.warns(CacheWarning, match="files for it that cannot be found"):
        cached = lasting(Custom(lambda self, i: read_in_c(bytes(letters))[i], range(30)), tmp_path / "root")
    (tmp_path / "table").write_bytes(bytes(range(200)))
    assert cached[21] == 21


@pytest.mark.linux
def test_a_file_that_c_code_maps_where_no_string_leads(tmp_path):
    def get(self, index):
        fd = open_in_c(bytes(letters), os.O_RDONLY)
        with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as view:
            os.close(fd)
            return view[index]

    (tmp_path / "table").write_bytes(bytes(200))
    letters = list(os.fsencode(tmp_path / "table"))
    with pytest.warns(CacheWarning, match="files for it that cannot be found"):
        cached = lasting(Custom(get, range(30)), tmp_path / "root")
    (tmp_path / "table").write_bytes(bytes(range(200)))
    assert cached[21] == 21


def test_rows_that_are_still_in_sqlites_log(wrap, blind, tmp_path):
    with closing(sqlite3.connect(tmp_path / "rows.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; pragma synchronous=off; create table t (x)")
        database.executemany("insert into t values (?)", [[n] for n in range(30)])
        dataset = Custom(lambda self, i: database.execute("select x from t").fetchall()[i][0], range(30))
        assert (wrap(dataset), wrap(dataset)) == ("", None)
        assert (tmp_path / "rows.db").stat().st_ino in file_use.locked_inodes() or os.name == "nt"
        database.execute("update t set x = 0 where x = 21")
        assert "rows.db-wal has changed" in wrap(dataset)


def test_an_lmdb_that_is_held_open(wrap, blind, tmp_path):
    with pytest.importorskip("lmdb").open(str(tmp_path / "rows"), sync=False) as rows:

        def get(self, index):
            with rows.begin() as reading:
                return reading.get(b"%d" % index)

        assert (wrap(Custom(get, range(30))), wrap(Custom(get, range(30)))) == ("", None)
        with rows.begin(write=True) as writing:
            writing.put(b"21", b"new")
        assert "data.mdb has changed" in wrap(Custom(get, range(30)))


def built(dataset, root=None, workers=0, max_bytes=None):
    options = Options.checked(None, root, None, "raise", workers, False).limited(max_bytes, None)
    with planning(dataset) as planner:
        return find_or_build(planner, options, root) if root else build_in_memory(planner, options)


@pytest.mark.parametrize("way", ["memory", "workers", "in C", "partial", "disk", "found", "touched"])
def test_every_build_knows_its_sources(data, tmp_path, way):
    dataset = Custom(READERS["below"](data), range(30)) if way == "in C" else Files(data / "masks", 30)
    root = tmp_path / "root" if way in ("disk", "found", "touched") else None
    result = built(dataset, root, 2 * (way == "workers"), 400 if way == "partial" else None)
    if way == "touched":
        rewrite_unnoticed(data / "masks" / "7.txt", b"00007")
    if way in ("found", "touched"):
        result = built(dataset, root)
        assert result.found
    files = pickle.loads(pickle.dumps(result.sources))
    assert files.first_changed(math.inf) is None
    rewrite_unnoticed(data / "masks" / "3.txt", b"99999")
    assert Path(files.first_changed(math.inf)) == data / "masks" / "3.txt"


@pytest.mark.durable
@pytest.mark.parametrize("size", [100, 3 << 20])
def test_a_write_through_a_map_to_a_page_that_is_dirty(tmp_path, size):
    writer = np.memmap(tmp_path / "labels", np.uint8, "w+", shape=size)
    writer[21] = 1
    labels = np.asarray(np.memmap(tmp_path / "labels", mode="r"))
    files = built(Custom(lambda self, index: int(labels[index]), range(30))).sources
    assert files.first_changed(math.inf) is None
    writer[21] = 2
    assert files.first_changed(math.inf) == str(tmp_path / "labels")


def test_the_check_goes_round_and_is_compact(monkeypatch):
    paths, asked, files = [f"/data/images/{n:07}.jpg" for n in range(600)], [], sources.SourceFiles()
    for path in paths:
        files.add(path, (1, 2, 3))
    monkeypatch.setattr(sources, "stamp_of", lambda path: asked.append(path) or (1, 2, 3))
    assert not any(files.first_changed(-1) for _ in range(700))
    assert files.first_changed(math.inf) is None
    assert asked == paths * 2 + paths[:100]
    assert len(pickle.dumps(files)) < 15 * len(paths)


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
@pytest.mark.parametrize("kind", ["folder", "root", "list"])
def test_data_that_has_moved(wrap, blind, tmp_path, move, kind):
    def dataset(folder):
        if kind == "list":
            listed = Custom(lambda self, i: Path(self.paths[i]).read_text(), range(9))
            listed.paths = [f"{folder}/{n}.txt" for n in range(9)]
            return listed
        return ImageFolder(folder) if kind == "folder" else Files(folder, 9)

    write_image_folder(write_files(tmp_path / "old", 9).folder, 6)
    wrap(dataset(tmp_path / "old"))
    move(tmp_path / "old", new := tmp_path / "new")
    assert wrap(dataset(new)) is None
    shutil.copy(new / "class0" / "000.jpg", new / "class0" / "003.jpg")
    (new / "4.txt").write_text("99999")
    assert wrap(dataset(new))


def test_samples_that_hold_their_path_are_built_again_after_a_move(wrap, tmp_path):
    def dataset(folder):
        return Custom(lambda self, i: (self.items[i], self.items[i].read_text()), sorted(folder.iterdir()))

    wrap(dataset(write_files(tmp_path / "old", 9).folder))
    assert wrap(dataset(shutil.copytree(tmp_path / "old", tmp_path / "new")))
    assert wrap(dataset(tmp_path / "old")) is None


@pytest.fixture
def for_a_group():
    before = os.umask(0o002)
    yield
    os.umask(before)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("masks/21.txt", 0o644, 0o775),
        ("masks/21.txt", 0o640, 0o770),
        ("masks/21.txt", 0o600, 0o700),
        (".", 0o700, 0o700),
    ],
)
def test_a_cache_is_as_private_as_its_sources(for_a_group, data, tmp_path, name, mode, expected):
    os.chmod(data, 0o755)
    dataset = Files(data / "masks", 30)
    earlier = folder_of(lasting(dataset, tmp_path / "earlier"))
    (data / name).chmod(mode)
    assert folder_of(lasting(dataset, tmp_path / "earlier")) == earlier
    for folder in (earlier, folder_of(lasting(dataset, tmp_path / "root"))):
        assert stat.S_IMODE(folder.stat().st_mode) == expected


@pytest.mark.posix
def test_a_build_is_private_from_its_first_private_file(for_a_group, data, tmp_path):
    def look(index):
        modes[index] = [stat.S_IMODE(entry.stat().st_mode) for entry in os.scandir(root)]

    modes, root = {}, tmp_path / "root"
    root.mkdir()
    (data / "masks" / "21.txt").chmod(0o600)
    files = Files(data / "masks", 30)
    with on_read(look):
        lasting(Custom(lambda self, i: disk.HOOK.run(i) or files[i], range(30)), root)
    assert modes[22] == [0o700]
