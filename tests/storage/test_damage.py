"""A damaged or forged cache gives a CacheError or a rebuild: no crash, no zeros, and no wait."""

import json
import os
import pickle
import shutil
import struct
import zlib
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors

from cachedata import CachedDataset, CacheError
from cachedata.cli import main
from cachedata.records.decode import Decoder
from cachedata.records.encode import Encoder
from cachedata.records.extents import BadRow, Extents
from cachedata.storage import manifest as manifest_module
from tests.storage.test_stores import Colour, Meta, Pair
from tests.support.common import Custom, Listed, assert_same_samples, augmentation, loader, pictures, pixels
from tests.support.disk import (
    both_backends,
    builds,
    files_in,
    find_bytes,
    folder_of,
    lasting,
    on_disk,
    overwrite,
    read_manifest,
    write_manifest,
)

pytestmark = pytest.mark.usefixtures("one_probe")


def varied(self, index):
    shared = [index, "x"]
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, index]], format="XYXY", canvas_size=(9, 9))
    rest = {
        "a": Pair(np.arange(index), Colour.RED),
        (1, 2): Meta("m", [1.5]),
        "b": boxes,
        "c": (shared, shared),
    }
    return self.transform(self.items[index]), index, rest if index % 2 else None


def ragged(count=10):
    return [pictures(n + 1, (11 + n, 30 - n))[n] for n in range(count)]


def verified(folder, capsys):
    capsys.readouterr()
    code = main(["verify", str(folder), "--json"])
    (result,) = json.loads(capsys.readouterr().out)
    assert code == (not result["ok"])
    return result


@on_disk
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_any_file_missing_or_truncated(tmp_path, kind, harm, capsys):
    dataset = Listed(pictures(4), augmentation())
    folder = folder_of(lasting(dataset, tmp_path, kind))
    for path in files_in(folder):
        harm(path)
        with pytest.raises(CacheError, match=f"damaged: {path.relative_to(folder).as_posix()}"):
            CachedDataset.open(tmp_path)
        assert not verified(folder, capsys)["ok"]
        assert_same_samples(lasting(dataset, tmp_path, kind), dataset)
        assert "damaged" in capsys.readouterr().err
        assert os.listdir(tmp_path) == [folder.name]


@pytest.mark.posix
@on_disk
def test_a_file_that_is_truncated_while_in_use(tmp_path, kind):
    cached = lasting(Listed(pictures(8, (90, 90)), augmentation()), tmp_path, kind)
    os.truncate(max(files_in(tmp_path), key=os.path.getsize), 0)
    for read in (
        lambda: cached[7],
        lambda: list(loader(cached, 4)),
        lambda: pickle.loads(pickle.dumps(cached)),
    ):
        with pytest.raises(CacheError, match="damaged"):
            read()


@both_backends
@pytest.mark.parametrize("items", [pictures(40), ragged(20) * 2], ids=["fixed", "ragged"])
def test_verify_names_the_damaged_samples(tmp_path, kind, items, capsys):
    items = [picture.copy() for picture in items]
    for index in (7, 31):
        items[index].putdata([(index, n, 255 - n) for n in range(40)])
    folder = folder_of(lasting(Listed(items), tmp_path, kind))
    assert verified(folder, capsys)["ok"]
    for index in (7, 31):
        path, at = find_bytes(folder, items[index].tobytes())
        overwrite(path, at + 50, b"\x7f")
    assert verified(folder, capsys)["damaged_samples"] == [7, 31]
    assert main(["verify", str(tmp_path)]) == 1
    assert "samples 7, 31" in capsys.readouterr().out


@on_disk
def test_no_flipped_byte_changes_a_sample_unnoticed(tmp_path, kind, capsys):
    dataset = Custom(varied, pictures(4), lambda picture: picture)
    folder = folder_of(lasting(dataset, tmp_path, kind))
    random, noticed = np.random.default_rng(0), 0
    for path in files_in(folder):
        content = path.read_bytes()
        busy = np.flatnonzero(np.frombuffer(content, np.uint8))
        for at in random.choice(busy, 25 if path.name == "data.mdb" else 3):
            overwrite(path, at, bytes([content[at] ^ 4]))
            if verified(folder, capsys)["ok"]:
                assert_same_samples(CachedDataset.open(folder), dataset, [0, 2])
                assert path.name == "data.mdb" or kind == "zstd"  # LMDB's own pages, and unused bits.
            else:
                noticed += 1
                (folder / "stale.txt").unlink(missing_ok=True)
            path.write_bytes(content)
    assert noticed > 20


@pytest.mark.posix  # On Windows, an open cache has a copy of each file's end, and so of all of a small one.
@both_backends
@pytest.mark.parametrize("word", range(6))
@pytest.mark.parametrize("value", [-8, 2**40, 2**63 - 1])
def test_a_wrong_size_or_offset_reaches_no_kernel(tmp_path, kind, word, value):
    items = ragged()
    folder = folder_of(lasting(Listed(items), tmp_path, kind))
    path, at = find_bytes(folder, items[6].tobytes())
    cached = CachedDataset.open(folder, augmentation())
    overwrite(path, at - 8 * 7 + 8 * word, struct.pack("q", value))
    with pytest.raises(CacheError, match="damaged: the sizes and offsets of sample 6"):
        list(loader(cached, 5))
    with pytest.raises(CacheError, match="sample 6"):
        cached[6]


def test_a_damaged_sample_that_is_rechecked_means_a_rebuild(tmp_path, capsys):
    dataset = Listed(ragged())
    path, at = find_bytes(folder_of(lasting(dataset, tmp_path)), dataset.items[0].tobytes())
    overwrite(path, at, b"wrong")
    assert_same_samples(lasting(dataset, tmp_path), dataset)
    assert "damaged: sample 0" in capsys.readouterr().err


def test_a_newer_format_is_refused_and_left_alone(tmp_path, capsys):
    folder = folder_of(lasting(range(3), tmp_path))
    write_manifest(folder, {"format": 99, "cachedata": "9.0", "id": "later"})
    with pytest.raises(CacheError, match=r"has format 99.*Upgrade cachedata"):
        CachedDataset.open(tmp_path)
    assert list(lasting(range(3), tmp_path)) == [0, 1, 2]
    assert "has format 99" in capsys.readouterr().err
    assert main(["prune", str(tmp_path), "--all"]) == 0
    assert builds(tmp_path) == {"later"}


def doubling(levels, children=2):
    nodes = [["int", None, []], *(["sequence", "tuple", [n] * children] for n in range(levels))]
    return {"classes": {}, "nodes": [*nodes, ["record", None, [levels]]], "roots": [levels + 1]}


@both_backends
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 2**40}, "more samples than its files can hold"),
        ({"count": 2**80}, "over its limit"),
        ({"forms": doubling(60)}, "limit of 1,000,000 nodes"),
        ({"forms": doubling(5000, 1)}, "128 levels"),
        ({"layout": json.loads("[" * 70 + "]" * 70)}, "limit of 64 levels"),
        ({"files": {"../../etc/passwd": [1, None]}}, "a file that no cache has"),
        ("[" * 10**6, "limit of 64 levels"),
        (65 << 20, "limit of 64 MiB"),
    ],
    ids=["count", "huge", "wide", "deep", "nested", "path", "brackets", "size"],
)
def test_absurd_manifests(tmp_path, kind, change, message):
    folder = folder_of(lasting(range(3), tmp_path, kind))
    if isinstance(change, dict):
        write_manifest(folder, read_manifest(folder) | change)
    elif isinstance(change, str):
        (folder / "manifest.json").write_text(change)
    else:
        os.truncate(folder / "manifest.json", change)
    with pytest.raises(CacheError, match=message):
        CachedDataset.open(folder)


def test_a_manifest_over_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest_module, "MOST_BYTES", 5000)
    with pytest.raises(CacheError, match="same dict keys"):
        lasting([{str(n): n} for n in range(300)], tmp_path)
    assert not builds(tmp_path)


def paths_in(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from paths_in(value[key], (*path, key))


def use(folder):
    """May raise CacheError, and nothing else."""
    opened = CachedDataset.open(folder)
    for index in range(len(opened)):
        opened[index]
    list(loader(CachedDataset.open(folder, augmentation()), 3, collate_fn=list))


WORDS = (
    "tuple list dict int str record call hole again pil tensor array typed const RGB L P uint8 object torch"
)
junk = st.one_of(
    st.integers(-2, 40),
    st.sampled_from(
        [None, True, 2**31, 2**48, 2**64, 1.5, "", [], {}, [0], [[]], [0, 0], ["enum"], ["torch", "nn"]]
    ),
    st.sampled_from(WORDS.split()),
)


@on_disk
def test_fuzzed_manifests(tmp_path, kind, capsys):
    folder = folder_of(lasting(Custom(varied, pictures(10), augmentation()), tmp_path, kind))
    text = (folder / "manifest.json").read_text()
    paths = [path for path in paths_in(json.loads(text)) if path and path[:2] != ("recipe", "parts")]

    @settings(max_examples=120)
    @given(st.lists(st.tuples(st.sampled_from(paths), junk | st.just(...)), min_size=1, max_size=2))
    def check(changes):
        content = json.loads(text)
        for (*parents, key), value in changes:
            with suppress(LookupError, TypeError, AttributeError):
                container = content
                for parent in parents:
                    container = container[parent]
                container.__delitem__(key) if value is ... else container.__setitem__(key, value)
        write_manifest(folder, content)
        (folder / "stale.txt").unlink(missing_ok=True)
        with suppress(CacheError):
            use(folder)
        assert main(["ls", str(tmp_path)]) == 0

    use(folder)
    check()


@both_backends
def test_a_fuzzed_index_with_a_fitting_checksum(tmp_path, kind):
    original = folder_of(lasting(Listed(ragged()), tmp_path, kind))
    folder, manifest = shutil.copytree(original, tmp_path / "copy"), read_manifest(original)
    name, at = ("data.mdb", manifest["layout"]["index"]) if kind == "lmdb" else ("index/c.0.0", 0)
    index = np.fromfile(original / name, "<i8", 40, offset=at)

    @settings(max_examples=80)
    @given(st.integers(0, 39), st.sampled_from([-(2**63), -8, -1, 1, 8, 64, 4096, 2**20, 2**48, 2**62]))
    def check(offset, by):
        changed = index.copy()
        changed[offset : offset + 1] += by
        overwrite(folder / name, at, changed.tobytes())
        write_manifest(folder, manifest | {"layout": manifest["layout"] | {"checksum": zlib.crc32(changed)}})
        (folder / "stale.txt").unlink(missing_ok=True)
        unchanged = offset % 4 == 3 and by % 2**32 == 0  # A checksum has 32 bits.
        with nullcontext() if unchanged else pytest.raises(CacheError, match="damaged"):
            use(folder)

    check()


def a_record():
    picture = pictures(1, (3, 4))[0].quantize(3)
    picture.info["dpi"] = (72, 72)
    values = picture, pixels(2, 3, 1), torch.ones(2, 3), torch.empty(0, 2), "tëxt", 2**70, b"b", [1, 2]
    encoder = Encoder()
    return encoder.finish([encoder.add(values)])


@settings(max_examples=400)
@given(st.data())
def test_fuzzed_records(data):
    schema, original = a_record()
    content = np.frombuffer(original, np.uint8).copy()
    numbers = st.integers(-9, 300) | st.sampled_from([2**31, 2**32, 2**61, 2**62, -(2**63)])
    for word in data.draw(st.lists(st.integers(0, schema.meta - 1), max_size=2)):
        content.view(np.int64)[word] = data.draw(numbers)
    for at in data.draw(st.lists(st.integers(8 * schema.meta, len(content) - 1), max_size=3)):
        content[at] = data.draw(st.integers(0, 255))
    extents = Extents(schema)
    try:
        rows = extents.checked(content, np.array([0]), np.array([len(content)]), {})
    except BadRow:
        assert content[: 8 * schema.meta].tobytes() != original[: 8 * schema.meta]
        return
    assert len(next(extents.records(rows)).data) == len(content)
    with suppress(CacheError):
        assert len(Decoder.of_row(rows, 0).read(schema.children[0])) == 8
