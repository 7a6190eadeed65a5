"""What the real lmdb and zarr libraries make of our caches, and how a back end is chosen."""

import os
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from cachedata import CacheError
from cachedata.storage.backends import lmdb_backend
from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    pictures,
)
from tests.support.disk import files_in, folder_of, lasting, needs

pytestmark = pytest.mark.durable


@needs("lmdb")
def test_lmdb_reads_it(tmp_path, monkeypatch):
    import lmdb

    monkeypatch.setattr(lmdb_backend, "_BLOCK_BYTES", 3 << 20)
    items = [
        bytes([n]) * (1 << 20) for n in range(40)
    ]  # More than lmdb's default map, and than our spare room.
    cached = cache(items, path=tmp_path, num_workers=2)
    assert cached.explain().backend == "lmdb"
    with (
        lmdb.open(str(folder_of(cached)), readonly=True, lock=False) as environment,
        environment.begin() as txn,
    ):
        stored = b"".join(value for key, value in txn.cursor() if key.startswith(b"records/"))
        index = np.frombuffer(txn.get(b"index"), "<i8")[: 4 * 40].reshape(40, 4)
        assert list(cached) == items
    records = [struct.pack("<2q", 16, len(item)) + item for item in items]
    assert stored == b"".join(records)
    assert index[:, 3].tolist() == list(map(zlib.crc32, records))


@needs("zarr")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["zarr", "zstd"])
def test_zarr_reads_it(tmp_path, kind):
    import zarr

    def getitem(self, index):
        half = torch.full((2,), index / 8, dtype=torch.bfloat16)
        extra = {"half": half, "even": index % 2 == 0, "zeros": np.zeros(3), "name": "n" * index}
        return self.transform(self.items[index]), index, extra

    dataset = Custom(getitem, pictures(203, (11, 13)), augmentation())
    folder = folder_of(lasting(dataset, tmp_path, kind, num_workers=2))
    group = zarr.open(folder, mode="r")
    assert group.metadata.zarr_format == 3
    fields = {name: array[:] for name, array in group["fields"].arrays()}
    assert sorted(fields) == ["0", "1", "2.even", "2.half", "2.zeros"]
    assert_same(fields["0"], np.stack(dataset.items))
    assert_same(fields["1"], np.arange(203))
    assert_same(fields["2.even"], np.arange(203) % 2 == 0)
    assert_same(
        torch.from_numpy(fields["2.half"]).view(torch.bfloat16)[:, 0], (torch.arange(203) / 8).bfloat16()
    )
    start, length = group["index"][202, :2]
    last_shard = zarr.open_array(folder / "records" / str(len(list(group["records"].keys())) - 1), mode="r")
    assert b"n" * 202 in last_shard[start : start + length].tobytes()
    assert len(files_in(folder)) < 80


@needs("zarr")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_field_that_varies_for_one_sample_is_no_array(tmp_path, workers):
    import zarr

    items = [(np.full((2, 3), n), np.full(4, n)) for n in range(100)]
    items[71] = np.full((3, 2), 71), items[71][1]
    cached = lasting(items, tmp_path, num_workers=workers)
    assert_same_samples(cached, items)
    assert list(zarr.open(folder_of(cached), mode="r")["fields"].keys()) == ["1"]


@pytest.mark.parametrize("kind", ["zarr", "zstd"])
@pytest.mark.parametrize("make", [np.int64, np.array, torch.tensor, lambda n: [n]])
def test_a_field_that_lies_elsewhere_in_records_of_one_size(tmp_path, kind, make):
    items = [("question" * (n % 3), make(n), "response" * (2 - n % 3)) for n in range(12)]
    assert_same_samples(lasting(items, tmp_path, kind), items)


@pytest.mark.posix
@needs("numcodecs")
def test_compression_saves_room_and_is_a_cache_of_its_own(tmp_path):
    dataset = Listed([Image.new("RGB", (90 + n, 100), (n, 2, 3)) for n in range(30)], augmentation())
    plain, packed = lasting(dataset, tmp_path), cache(dataset, path=tmp_path, compression="zstd")
    assert packed.explain().nbytes < plain.explain().nbytes / 10
    assert_same_samples(packed, dataset)
    assert folder_of(cache(dataset, path=tmp_path)) == folder_of(plain)
    shutil.rmtree(folder_of(plain))
    assert folder_of(cache(dataset, path=tmp_path)) == folder_of(packed)


def test_without_lmdb(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(CacheError, match="pip install lmdb"):
        cache(range(3), path=tmp_path)
    assert list(lasting(range(3), tmp_path, "zarr")) == [0, 1, 2]


@pytest.mark.linux
def test_the_default_root(tmp_path, monkeypatch):
    monkeypatch.delenv("CACHEDATA_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    roots = {"HOME": ".cache/cachedata", "XDG_CACHE_HOME": "cachedata", "CACHEDATA_DIR": ""}
    for variable, below in roots.items():
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert folder_of(cache(range(3), backend="zarr")).parent == tmp_path / variable / below


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "memory", "path": "root"}, "has no path"),
        ({"path": "memory://root", "backend": "lmdb"}, "only zarr"),
        ({"path": 3}, "Pass a folder"),
        ({"path": "file"}, "is a file"),
        ({"path": "file/below", "backend": "zarr"}, "cannot be written"),
        ({"path": "root", "compression": "lz4"}, "'jpeg' or 'zstd'"),
        ({"path": "root", "backend": "lmdb", "compression": "zstd"}, "backend='zarr'"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(CacheError, match=message):
        cache(range(3), **arguments)
    assert os.listdir(tmp_path) == ["file"]
