"""A record that differs from what was written is never served, and checking that is done once."""

import errno
import mmap
import os
import zlib

import numpy as np
import pytest

from cachedata import CachedDataset, CacheError
from cachedata.runtime import machine
from cachedata.runtime.platform.memory import MAPS_FOLLOW_WRITES
from cachedata.storage import checksums, disk
from cachedata.storage.backends.lmdb_backend import LmdbWriter
from cachedata.storage.backends.protocol import Fetched
from tests.support.common import Listed, assert_same_samples, loader
from tests.support.disk import (
    blind,  # noqa: F401 (a fixture)
    both_backends,
    builds,
    exit_code,
    find_bytes,
    folder_of,
    lasting,
    on_disk,
    overwrite,
)

pytestmark = pytest.mark.usefixtures("one_probe", "blind")


def noisy(count=30):
    """Zarr moves two of the fields out of the record, one with padding. Noise is left as it is by zstd."""
    noise = np.random.default_rng(0).bytes
    sizes = {"first": lambda n: 3001, "ragged": lambda n: 900 + n, "last": lambda n: 512}
    return Listed([{k: np.frombuffer(noise(s(n)), np.uint8) for k, s in sizes.items()} for n in range(count)])


def flip(folder, array):
    path, at = find_bytes(folder, array[100:116].tobytes())
    overwrite(path, at, bytes([array[100] ^ 16]))


@on_disk
@pytest.mark.parametrize("field", ["first", "ragged", "last"])
def test_a_flipped_bit_is_an_error_and_then_a_rebuild(tmp_path, kind, field, capsys):
    dataset = noisy()
    cached = lasting(dataset, tmp_path, kind)
    flip(folder_of(cached), dataset.items[17][field])
    if not MAPS_FOLLOW_WRITES:
        cached = CachedDataset.open(folder_of(cached))
    # One piece of a compressed cache has several records.
    sample = r"sample \d+" if (kind, field) == ("zstd", "ragged") else "sample 17"
    for read in (lambda: list(loader(cached, 7, collate_fn=list)), lambda: cached[17]):
        with pytest.raises(CacheError, match=f"damaged: {sample} "):
            read()
    assert_same_samples(lasting(dataset, tmp_path, kind), dataset)
    assert "damaged" in capsys.readouterr().err


@pytest.mark.posix
@both_backends
def test_a_flipped_bit_in_a_partial_cache(tmp_path, kind):
    dataset = noisy(80)
    cached = lasting(dataset, tmp_path, kind, max_bytes=200_000)
    assert cached._pipeline.partial
    flip(folder_of(cached), dataset.items[5]["first"])
    with pytest.raises(CacheError, match="sample 5 "):
        list(loader(cached, 80, collate_fn=list))


@pytest.mark.posix
def test_damage_in_a_replaced_build_does_not_condemn_the_new_one(tmp_path):
    dataset = noisy()
    cached = lasting(dataset, tmp_path)
    other = CachedDataset.open(tmp_path)
    flip(folder_of(cached), dataset.items[9]["last"])
    with pytest.raises(CacheError):
        cached[9]
    assert folder_of(lasting(dataset, tmp_path)) == folder_of(cached)
    rebuilt = builds(tmp_path)
    with pytest.raises(CacheError):
        other[9]
    lasting(dataset, tmp_path)
    assert builds(tmp_path) == rebuilt


def test_what_a_forked_worker_has_checked_is_not_checked_again(tmp_path, monkeypatch):
    cached, counts = lasting(noisy(), tmp_path), []
    assert exit_code(lambda: cached.__getitems__(list(range(20)))) == 0

    def counted(fetched, lengths, rows):
        counts.append(len(rows))
        return checksums.checksums_of(fetched, lengths, rows)

    monkeypatch.setattr(disk, "checksums_of", counted)
    for _ in range(2):
        list(loader(cached, 4, collate_fn=list))
    assert sum(counts) == 10


@pytest.mark.parametrize("native", [True, False])
def test_checksums_on_threads(native, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 3)
    if not native:
        monkeypatch.setattr(checksums, "native_crc32", lambda: None)
    data = np.frombuffer(np.random.default_rng(0).bytes(8 << 20), np.uint8)
    starts, lengths = np.array([0, 64, 8, 4096, 800]), np.array([3 << 20, 0, 40, 5 << 20, 1 << 20])
    rows = np.array([4, 0, 1, 2, 3])
    expected = [zlib.crc32(data[starts[row] :][: lengths[row]]) for row in rows]
    assert checksums.checksums_of(Fetched(data, starts, {}), lengths, rows).tolist() == expected


def test_a_file_that_another_machine_removed(tmp_path, monkeypatch):
    cached, stat = lasting(range(5), tmp_path), os.stat

    def stale(path, **options):
        if str(path).startswith(str(tmp_path)):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return stat(path, **options)

    with monkeypatch.context() as patch, pytest.raises(CacheError, match="by another machine"):
        patch.setattr(os, "stat", stale)
        cached[2]


@pytest.mark.posix
def test_lmdb_pages_may_be_smaller_than_the_systems(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    writer = LmdbWriter(tmp_path, {})
    writer.create()
    monkeypatch.setattr(mmap, "PAGESIZE", 2 * mmap.PAGESIZE)
    assert writer.is_intact()
    os.truncate(tmp_path / "data.mdb", (tmp_path / "data.mdb").stat().st_size - 100)
    assert not writer.is_intact()
