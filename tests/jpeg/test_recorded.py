"""Encoded loads on the recorded route. Samples are the dataset's, and batches those of the raw cache."""

import random
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision import io
from torchvision.transforms import functional as F

from cachedata.cli import main
from cachedata.jpeg import codec
from cachedata.recording import context
from cachedata.recording.results import Results
from cachedata.runtime.platform import limits
from cachedata.storage.keyed import KeyedStore
from cachedata.storage.loads import StoredLoads
from cachedata.storage.manifest import Manifest
from tests.golden.fixtures import make
from tests.support.common import assert_same, assert_same_samples
from tests.support.disk import both_backends, builds, files_in, find_bytes, overwrite
from tests.support.jpegs import epoch, write_photos
from tests.support.recorded import Crops, Program, assert_same_batches, recorded


@pytest.fixture(autouse=True)
def small_images_are_recorded(monkeypatch):
    monkeypatch.setattr(context, "FEWEST_PIXELS", 1)


@pytest.fixture
def files(photos):
    return sorted(photos.rglob("0*"), key=lambda file: file.name)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return sorted(write_photos(tmp_path_factory.mktemp("many"), 48).rglob("0*"), key=lambda file: file.name)


def resized_crop(path):
    image = Image.open(path).convert("RGB")
    box = [random.randrange(40) for _ in range(2)] + [random.randrange(9, 50) for _ in range(2)]
    return F.to_tensor(F.resized_crop(image, *box, [24, 24]))


def stored(dataset, root, kind, **options):
    return recorded(dataset, backend=kind, path=None if kind == "memory" else root, **options)


@pytest.mark.parametrize(("kind", "workers"), [("memory", 0), ("memory", 2), ("lmdb", 2), ("zarr", 0)])
def test_every_store(files, tmp_path, kind, workers, monkeypatch):
    dataset = Program(files, resized_crop)
    raw, cached = recorded(dataset), stored(dataset, tmp_path, kind, compression="jpeg", num_workers=workers)
    explanation = cached.explain()
    assert (explanation.compression, explanation.encoded) == ("jpeg", len(files) - 2)
    assert "22 loaded images are kept as JPEG" in str(explanation)
    assert kind == "memory" or main(["verify", str(explanation.path)]) == 0
    assert_same_samples(cached, dataset)
    expected = epoch(raw, num_workers=0)
    # Nothing is decoded whole, by PIL or by us. The CMYK file's and the PNG's pixels are there raw.
    monkeypatch.delattr(Image.core, "jpeg_decoder")
    monkeypatch.delattr(codec, "decode")
    assert_same(epoch(cached, num_workers=workers), expected)


def _cut(array):
    return array[(top := random.randrange(40)) : top + 16, :16].copy()


def _tensor(image):
    return F.crop(image, random.randrange(40), random.randrange(40), 16, 16)


READERS = {
    "imread": lambda path: _cut(cv2.imread(str(path))),
    "imdecode": lambda path: _cut(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)),
    "numpy": lambda path: _cut(np.array(Image.open(path).convert("RGB"))),
    "patches": lambda path: np.array(Image.open(path).convert("RGB").crop((random.randrange(9), 3, 20, 19)))[
        :, :9
    ],
    "an unknown call": lambda path: np.array(
        Image.open(path).convert("RGB").getpixel((random.randrange(9), 3))
    ),
    "torchvision": lambda path: _tensor(io.decode_image(str(path), io.ImageReadMode.RGB)),
}


@pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")
@pytest.mark.parametrize("reader", READERS)
def test_other_readers(files, reader):
    dataset = Program(files[:3], READERS[reader])
    cached = recorded(dataset, compression="jpeg")
    assert cached.explain().encoded == 3
    assert cached.explain().nbytes < 0.4 * recorded(dataset).explain().nbytes
    assert_same_samples(cached, dataset)
    assert_same_batches(cached, dataset)


def test_recurring_work_stays_raw(files, capsys):
    cached = recorded(dataset := Crops(files[:3], resize=(30, 30)), compression="jpeg")
    assert "nothing is kept encoded" in capsys.readouterr().err
    assert_same_batches(cached, dataset)


@pytest.mark.parametrize(("kind", "workers"), [("memory", 0), ("lmdb", 0), ("zarr", 2)])
def test_each_budget_gets_the_fastest_mix(many, tmp_path, kind, workers, capsys):
    dataset, found = Program(many, resized_crop), []
    raw = recorded(dataset)
    expected = epoch(raw, num_workers=0)
    for share in (1.1, 0.6, 0.12):
        limit = int(share * raw.explain().nbytes)
        wrap = partial(stored, dataset, tmp_path, kind, max_bytes=limit, num_workers=workers)
        found.append(explanation := (cached := wrap()).explain())
        assert_same(epoch(cached, num_workers=0), expected)
        assert explanation.nbytes <= limit
        assert sum(file.stat().st_size for file in files_in(explanation.path or tmp_path)) <= limit
        said = capsys.readouterr().err
        assert said.count("Faster: a larger max_bytes") == (share < 1)
        assert ("from the source" in said) == ("Not all fits" in str(explanation)) == (share < 0.2)
        assert kind == "memory" or wrap().explain().path == explanation.path
    whole, mixed, little = found
    assert whole.encoded == 0 and 15 < mixed.encoded < 35 and little.encoded >= 8
    assert mixed.nbytes > 0.5 * raw.explain().nbytes
    assert kind == "memory" or recorded(dataset, path=tmp_path).explain().path == whole.path


@pytest.mark.parametrize("kind", ["memory", "lmdb"])
def test_a_dataset_that_is_longer_than_its_data_stays_raw(files, tmp_path, kind, capsys):
    dataset = Crops(10 * files[:6])
    cached = stored(dataset, tmp_path, kind, max_bytes=400_000)
    assert cached.explain().encoded == 0 and "to fit" not in capsys.readouterr().err
    assert cached.explain().nbytes >= recorded(dataset).explain().nbytes
    assert_same_batches(cached, dataset)


@pytest.mark.parametrize("where", ["memory", "disk space"])
def test_too_little_room_is_no_refusal(many, tmp_path, where, monkeypatch, capsys):
    dataset = Crops(many)
    free = recorded(dataset).explain().nbytes
    if where == "memory":
        monkeypatch.setattr(limits, "free_memory", lambda: free)
        monkeypatch.setattr("cachedata.builder.budget.held_bytes", lambda: 0)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    cached = stored(dataset, tmp_path, "memory" if where == "memory" else "zarr")
    said = capsys.readouterr().err
    assert f"the {where} that can be spared" in said and "from the source" not in said
    assert cached.explain().encoded and cached.explain().nbytes < 0.8 * free
    assert_same_batches(cached, dataset)


def test_caches_of_either_kind_take_nothing_from_each_other(files, tmp_path):
    def encoded(count, **options):
        return (
            recorded(Crops(files[8 : 8 + count]), path=tmp_path, backend="zarr", **options).explain().encoded
        )

    assert [encoded(4, compression="jpeg"), encoded(5), encoded(6, compression="jpeg")] == [4, 0, 6]
    assert len(builds(tmp_path)) >= 2


@both_backends
def test_a_damaged_payload_is_read_from_the_source(files, tmp_path, kind, capsys):
    dataset = Crops(files[:3])
    stored(dataset, tmp_path, kind, compression="jpeg")
    payload = codec.encode(files[1].read_bytes(), np.asarray(Image.open(files[1])))
    file, at = find_bytes(tmp_path, payload[:200])
    overwrite(file, at + 100, bytes(50))
    assert_same_batches(stored(dataset, tmp_path, kind, compression="jpeg"), dataset)
    assert "does not match its checksum" in capsys.readouterr().err


def test_the_fixture_of_format_3():
    """Its keys depend on the libraries' versions, so what is checked is what it holds."""
    folder = Path(make.__file__).parent / "3-loads-jpeg"
    loads = StoredLoads(folder, Manifest.read(folder))
    results = Results(KeyedStore.create(0, 0), loads)
    found = filter(None, (results.pixels(halves.tobytes()) for halves in loads.keys.columns[:2].T))
    decoded = {pixels.raw().data.tobytes() for pixels in found if pixels.is_encoded}
    assert decoded == {Image.open(file).tobytes() for file in make.Photos().files if file[-3:] != "png"}
    assert main(["verify", str(folder)]) == 0
