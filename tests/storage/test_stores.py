"""The contract of every store."""

import collections
import copy
import dataclasses
import enum
import gc
import os
import pickle
import sys
import tempfile
from pathlib import Path, PurePosixPath
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1

from cachedata import CachedDataset, CacheError, CacheWarning
from tests.support.common import (
    Custom,
    Listed,
    assert_same,
    assert_same_samples,
    augmentation,
    cache,
    loader,
    pictures,
    pixels,
)
from tests.support.disk import (
    both_backends,
    builds,
    every_store,
    exit_code,
    folder_of,
    lasting,
    needs,
    on_disk,
    read_manifest,
    snapshot,
    write_manifest,
)

Pair = collections.namedtuple("Pair", "image label")
Colour = enum.Enum("Colour", {"RED": (1, 0), "BLUE": 2})
Access = enum.IntFlag("Access", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Meta:
    name: str
    weights: list


def palette_picture():
    picture = pictures(1)[0].quantize(7)
    picture.info.update(transparency=3, dpi=(72.0, 72.0), icc_profile=b"\x00\xff")
    return picture


SHARED = [1, "x"]
DTYPES = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 complex64"
VALUES = [
    *(None, True, -(2**63), 2**70, -0.0, float("nan"), 2j, "ünï\udc80", "", b"\0", b""),
    *(Path("a/b"), PurePosixPath("c"), Colour.RED, Access.READ | Access.WRITE, torch.float16),
    *(np.float16(1.5), np.bool_(True), np.str_("x"), np.arange(6).reshape(2, 3).T, np.empty((0, 4))),
    *(np.array(["ab", "c"]), np.array(3, ">i2"), np.zeros(2, [("a", "u1"), ("b", "f8", (2,))])),
    np.array(["2020-01-02"], "datetime64[D]"),
    *(torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in DTYPES.split()),
    *(torch.tensor(3), torch.empty(0, 4), torch.Size([1, 2]), torch.ones(3, 0, 2)),
    torch.from_numpy(pixels(4, 5, 3)).permute(2, 0, 1),
    tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(9, 8)),
    *(tv_tensors.Mask(torch.ones(3, 4, dtype=torch.uint8)), tv_tensors.Image(pixels(3, 4, 5))),
    *(pictures(1, (5, 7))[0].convert(mode) for mode in ("1", "L", "LA", "RGBA", "CMYK", "I", "F")),
    *(Image.fromarray(np.full((3, 5), 999, np.uint16)), palette_picture()),
    *([], (), {}, [1, 2], [1.5], [1, 2.0, True], Pair(1, ("a", {})), Meta("m", [1.0]), SimpleNamespace(a=1)),
    collections.OrderedDict(b=1, a={2: [None]}),
    {
        (1, "a"): 1,
        2.5: 2,
        b"k": 3,
        None: 4,
        Colour.BLUE: 5,
        np.int64(7): 6,
        "zarr.json": 7,
        "a/b": 8,
        "A_b": 9,
    },
    [SHARED, {"again": SHARED}],
]


@every_store
@pytest.mark.parametrize("together", [False, True])
def test_what_a_sample_may_hold(tmp_path, kind, together):
    """ExternalPayload, each sample has a schema of its own. Together, zarr makes arrays of the fields."""
    dataset = Listed([VALUES[:-1]] * 3 if together else VALUES)
    copies = [lasting(dataset, tmp_path, kind), lasting(dataset, tmp_path, kind)]
    if kind != "memory":
        assert len(builds(tmp_path)) == 1
        copies.append(CachedDataset.open(tmp_path))
    for cached in copies:
        assert len(cached) == len(dataset)
        batched = cached.__getitems__(list(range(len(dataset))))
        for index in range(len(dataset)):
            for value, label in (cached[index], batched[index]):
                assert label == index
                pairs = zip(value, VALUES, strict=False) if together else [(value, VALUES[index])]
                for actual, expected in pairs:
                    if type(expected) is Meta:  # It has slots, which assert_same does not read.
                        assert actual == expected
                    else:
                        assert_same(actual, expected)
                    assert not isinstance(expected, Image.Image) or actual.info == expected.info
    if not together:
        first, second = copies[1][len(VALUES) - 1][0]
        assert first is second["again"]


leaves = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=9),
    st.lists(st.integers(0, 3), max_size=3).map(
        lambda shape: torch.arange(np.prod(shape, dtype=int)).view(shape)
    ),
    st.builds(pixels, st.integers(1, 3), st.integers(1, 3), st.just(3)),
    st.builds(lambda size: pictures(1, size)[0], st.tuples(st.integers(1, 3), st.integers(1, 3))),
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 2), inner, max_size=3)
    ),
    max_leaves=6,
)


@on_disk
@settings(max_examples=15)
@given(st.lists(trees, min_size=1, max_size=3), st.integers(1, 9))
def test_any_samples(tmp_path_factory, kind, items, repeats):
    root, dataset = tmp_path_factory.mktemp("any"), Listed(items * repeats)
    assert_same_samples(lasting(dataset, root, kind), dataset)
    assert_same_samples(CachedDataset.open(root), dataset)


@on_disk
@pytest.mark.parametrize("first", [[], [v1.Resize((20, 24))]], ids=["ragged", "fixed"])
def test_batches_are_those_of_the_memory_store(tmp_path, folder, kind, first, kernels):
    dataset = datasets.ImageFolder(folder, v1.Compose([*first, augmentation()]))
    cached = lasting(dataset, tmp_path, kind, num_workers=2)
    assert_same_samples(cached, dataset)
    ours, truth = (loader(source, 5, shuffle=True, seed=3) for source in (cached, cache(dataset)))
    for _ in range(2):
        assert_same(list(ours), list(truth))


@every_store
def test_finished_batches_are_those_of_pytorchs_dataloader(tmp_path, kind):
    items = [
        {"x": image, "y": np.full(3, n, np.int16), "z": n / 2} for n, image in enumerate(pictures(kind="chw"))
    ]
    cached = lasting(items, tmp_path, kind)
    for _ in range(2):
        batches = list(loader(cached, 5))
        assert_same(batches, list(data.DataLoader(items, 5)))
        for batch in [*batches, cached[0]]:  # A batch belongs to its caller.
            batch["x"] *= 0
            batch["y"] *= 0


@every_store
def test_the_protocol(tmp_path, kind):
    items = [torch.full((n % 4,), n) if n % 3 else str(n) for n in range(30)]
    store = lasting(items, tmp_path, kind)._pipeline.store
    form_ids = store.schema_ids(np.arange(30))
    assert [store.schemas[n].children[0].tag for n in form_ids] == [
        "tensor" if n % 3 else "text" for n in range(30)
    ]
    rows = store.rows(np.array([29, 2, 29, 7]))
    assert rows.data is store.buffer if kind != "zstd" else store.buffer is None
    assert rows.words[1].tolist() == [1, 2, 1, 3]
    assert rows.data.view(np.int64)[(rows.starts + rows.words[0]) // 8].tolist() == [29, 2, 29, 7]


@every_store
def test_no_samples_and_empty_samples(tmp_path, kind):
    for _ in range(2):
        assert list(loader(lasting(Listed([], augmentation()), tmp_path, kind), 4)) == []
        assert list(lasting([None] * 20, tmp_path, kind)) == [None] * 20


@on_disk
@pytest.mark.parametrize(
    ("value", "message"),
    [({3}, r"\[0\]\['a'\] of the sample is a set"), ({frozenset(): 1}, "frozenset as a key")],
)
def test_an_unsupported_type_names_its_field(tmp_path, kind, value, message):
    items = [{"a": value if index == 37 else 1} for index in range(80)]
    with pytest.warns(CacheWarning, match=message):
        lasting(Listed(items), tmp_path, kind)
    assert not builds(tmp_path)


@both_backends
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_several_datasets_share_a_cache(tmp_path, kind, duplicate):
    dataset = Listed(pictures(), augmentation())
    first, second = lasting(dataset, tmp_path, kind), lasting(dataset, tmp_path, kind)
    third, batch = duplicate(first), next(iter(loader(first, 4, seed=0)))
    del first
    gc.collect()
    assert_same_samples(second, dataset)
    assert_same(next(iter(loader(third, 4, seed=0))), batch)


@pytest.mark.linux
@both_backends
def test_a_dropped_cache_leaves_no_descriptor_or_mapping(tmp_path, kind):
    lasting(range(5), tmp_path / "warm-up", kind)
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    cached = lasting(Listed(pictures(40)), tmp_path, kind)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    del cached
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@needs("lmdb")
@needs("numcodecs")
@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_start_methods(tmp_path, context):
    dataset = Listed(pictures(4), v1.PILToTensor())
    parts = [lasting(dataset, tmp_path, kind) for kind in ("lmdb", "zarr", "zstd")]
    parts.append(CachedDataset.open(folder_of(parts[0])))
    batches = data.DataLoader(data.ConcatDataset(parts), 4, num_workers=1, multiprocessing_context=context)
    assert_same(list(batches), list(data.DataLoader(dataset, 4)) * 4)


@both_backends
def test_a_read_only_folder(kind):
    dataset = Listed(pictures(), augmentation())

    def use():
        if os.geteuid() == 0:  # No permission stops root.
            os.setuid(65534)
        assert_same_samples(lasting(dataset, root, kind), dataset)
        assert_same_samples(CachedDataset.open(root, dataset.transform), dataset)
        with pytest.raises(CacheError, match="read-only"):
            lasting(range(3), root, kind)

    with tempfile.TemporaryDirectory() as name:  # Pytest's folders are closed to other users.
        root = Path(name)
        assert_same_samples(lasting(dataset, root, kind), dataset)
        before = snapshot(root)
        for path in (root, *root.rglob("*")):
            path.chmod(0o555)
        assert exit_code(use) == 0
        assert snapshot(root) == before


def test_opening_imports_nothing_and_substitutes_classes(tmp_path, monkeypatch):
    source = """
import collections, dataclasses, enum
Point = collections.namedtuple("Point", "x y")
Kind = enum.IntEnum("Kind", "CAT DOG")
@dataclasses.dataclass
class Box:
    corner: Point
    kind: Kind
"""
    (tmp_path / "shapes.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    shapes = sys.modules["shapes"] = ModuleType("shapes")
    exec(source, vars(shapes))
    dataset = [shapes.Box(shapes.Point(n, 2), shapes.Kind.DOG) for n in range(3)]
    lasting(dataset, tmp_path / "root")
    assert CachedDataset.open(tmp_path / "root")[1] == dataset[1]
    del sys.modules["shapes"]
    opened = CachedDataset.open(tmp_path / "root")
    for box in (opened[1], pickle.loads(pickle.dumps(opened))[1], pickle.loads(pickle.dumps(opened[1]))):
        assert repr(box) == "Box(corner=Point(x=1, y=2), kind=<Kind.DOG: 2>)"
        assert dataclasses.asdict(box) == {"corner": (1, 2), "kind": 2}
    assert "shapes" not in sys.modules


def test_a_manifest_cannot_name_something_to_call(tmp_path):
    folder = folder_of(lasting([Pair("a", "b")], tmp_path))
    manifest = read_manifest(folder)
    (description,) = manifest["forms"]["classes"].values()
    description.update(module="builtins", name="print")
    write_manifest(folder, manifest)
    assert CachedDataset.open(folder)[0]._asdict() == {"image": "a", "label": "b"}


def test_a_local_class_that_few_samples_hold(tmp_path):
    Local = collections.namedtuple("Local", "value")
    dataset = Custom(lambda self, i: Local(i) if i == 37 else i, range(80))
    for workers in (2, 0):
        assert_same_samples(lasting(dataset, tmp_path, num_workers=workers), dataset)
