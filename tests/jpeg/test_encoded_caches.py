"""compression="jpeg": the samples are the dataset's, and the batches are the raw cache's."""

import json
import multiprocessing
import pickle
import threading
import zlib
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, JpegImagePlugin
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from cachedata import CachedDataset, CacheError, CacheWarning
from cachedata.cli import main
from cachedata.jpeg import codec, reading
from cachedata.storage.backends.zarr_reader import ZarrReader
from tests.golden.fixtures.make import Photos, Ramps
from tests.support import gpu_cases
from tests.support.common import Custom, Listed, as_written, assert_same, assert_same_samples, cache, pictures
from tests.support.disk import (
    both_backends,
    find_bytes,
    folder_of,
    lasting,
    overwrite,
    read_manifest,
    write_manifest,
)
from tests.support.jpegs import epoch, jpeg_of, photo, pixels_of, training

pytestmark = pytest.mark.usefixtures("one_probe")
gpu, late = gpu_cases.gpu, gpu_cases.late
FIXTURES = Path(__file__).parents[1] / "golden" / "fixtures"


@pytest.mark.parametrize("kind", ["memory", "lmdb", "zarr"])
def test_every_store(photos, tmp_path, kind):
    dataset = ImageFolder(photos, training())
    raw, cached = cache(dataset), lasting(dataset, tmp_path, kind, compression="jpeg", num_workers=2)
    explanation = cached.explain()
    assert (explanation.compression, explanation.encoded) == ("jpeg", len(dataset) - 2)
    assert explanation.nbytes < raw.explain().nbytes / 2
    assert_same_samples(cached, dataset)
    assert_same(epoch(cached), epoch(raw))
    assert_same(epoch(pickle.loads(pickle.dumps(cached))), epoch(raw))
    if kind != "memory":
        assert lasting(dataset, tmp_path, kind, compression="jpeg")._found
        assert not lasting(dataset, tmp_path, kind)._found
        assert_same_samples(CachedDataset.open(folder_of(cached), training()), dataset)
        assert read_manifest(folder_of(cached))["format"] == 3
        assert main(["verify", str(folder_of(cached))]) == 0


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomCrop(40), v1.RandomVerticalFlip()],
        [v1.RandomCrop(20, padding=90)],
        [v1.RandomCrop(60, padding=20, padding_mode="reflect")],
        [v1.RandomCrop(20, padding=90, padding_mode="edge")],
        [v1.RandomResizedCrop(24, interpolation=v1.InterpolationMode.BICUBIC)],
        [v1.RandomResizedCrop(24, interpolation=v1.InterpolationMode.NEAREST)],
        [v1.RandomHorizontalFlip(), v1.Resize(40), v1.CenterCrop(30)],
        [as_written(v1.RandomHorizontalFlip()), v1.RandomCrop(30)],
    ],
    ids=lambda steps: type(steps[-1]).__name__,
)
def test_every_kind_of_window(photos, steps, kernels):
    dataset = ImageFolder(photos, training(*steps))
    assert_same(epoch(cache(dataset, compression="jpeg")), epoch(cache(dataset)))


def test_other_loaders_and_workers(photos):
    dataset = ImageFolder(photos, training(v1.RandomCrop(30), as_written(v1.RandomVerticalFlip())))
    raw, cached = cache(dataset), cache(dataset, compression="jpeg")
    assert_same(epoch(cached, num_workers=1), epoch(raw))
    batches = []
    for each in (cached, raw):
        torch.manual_seed(0)
        batches.append(list(data.DataLoader(each, 6)))
    assert_same(*batches)


def test_on_a_gpu(photos, gpu):
    dataset = ImageFolder(photos, training(v1.RandomCrop(30)))
    gpu_cases.check(gpu, cache(dataset, compression="jpeg"), 6)


def test_it_cannot_be_resident(photos, late):
    cached = cache(ImageFolder(photos, training(v1.RandomCrop(30))), compression="jpeg")
    with pytest.warns(CacheWarning, match="encoded images cannot be kept on the GPU"):
        gpu_cases.check(late, cached, 6, resident=True)


READERS = {
    "bytes": lambda path: Image.open(BytesIO(path.with_suffix(".bin").read_bytes())),
    "numpy": lambda path: np.array(Image.open(path)),
    "grey": lambda path: Image.open(path.with_suffix(".grey")),
    "imread": lambda path: cv2.imread(str(path)),
    "imdecode": lambda path: cv2.imdecode(np.fromfile(path.with_suffix(".bin"), np.uint8), cv2.IMREAD_COLOR),
    "torchvision": lambda path: tv_tensors.Image(decode_image(str(path))),
    "planes": lambda path: torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1).contiguous(),
}


def write_files(folder, count=6):
    for index in range(count):
        for suffix, mode in ((".jpg", "RGB"), (".bin", "RGB"), (".grey", "L")):
            (folder / f"{index}{suffix}").write_bytes(jpeg_of(photo(48, 56, index).convert(mode)))
    return [folder / f"{index}.jpg" for index in range(count)]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("is_live", [False, True])
def test_other_readers(tmp_path, reader, is_live):
    read, before = (
        READERS[reader],
        (vars(JpegImagePlugin.JpegImageFile)["load_read"], cv2.imdecode, cv2.imread),
    )
    steps = v2.Compose([v2.ToImage(), v2.RandomCrop(20)]) if is_live else lambda image: image
    dataset = Custom(
        lambda self, index: self.transform(read(self.items[index])), write_files(tmp_path), steps
    )
    cached = cache(dataset, compression="jpeg")
    assert cached.explain().encoded == len(dataset)
    assert_same_samples(cached, dataset)
    if is_live or reader not in ("bytes", "grey"):
        assert_same(epoch(cached), epoch(cache(dataset)))
    assert before == (JpegImagePlugin.JpegImageFile.load_read, cv2.imdecode, cv2.imread)


@pytest.mark.parametrize("kind", ["memory", "zarr"])
def test_a_mask_stays_raw_beside_its_image(tmp_path, kind):
    def getitem(self, index):
        mask = tv_tensors.Mask(Image.open(self.items[index].with_suffix(".grey")))
        return self.transform(Image.open(self.items[index]), mask)

    dataset = Custom(getitem, write_files(tmp_path), v2.Compose([v2.RandomCrop(20), v2.ToImage()]))
    cached = lasting(dataset, tmp_path / "root", kind, compression="jpeg")
    assert cached.explain().encoded == len(dataset)
    assert_same_samples(cached, dataset)
    assert_same(epoch(cached), epoch(cache(dataset)))


def test_an_image_that_was_changed_stays_raw(tmp_path, capsys):
    def getitem(self, index):
        image = Image.open(self.items[index])
        if index % 3 == 1:
            image.putpixel((55, 47), tuple(level ^ 1 for level in image.getpixel((55, 47))))
        return self.transform(ImageOps.mirror(image) if index % 3 == 2 else image)

    dataset = Custom(getitem, write_files(tmp_path), training())
    cached = cache(dataset, compression="jpeg")
    assert cached.explain().encoded == 2
    assert "4 of 6 samples stay raw" in capsys.readouterr().err
    assert_same_samples(cached, dataset)


def test_on_an_executor(photos, tmp_path):
    dataset = ImageFolder(photos, training())
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        cached = cache(dataset, path=tmp_path, executor=pool, quality=80)
    assert cached.explain().encoded == len(dataset)
    assert_same(epoch(cached), epoch(cache(dataset, quality=80)))


@both_backends
def test_an_interrupted_build_resumes(tmp_path, kind, capsys):
    (tmp_path / "files").mkdir()
    files = write_files(tmp_path / "files", 40)
    dataset = Listed(files, v1.Compose([Image.open, training()]))
    whole = files[37].read_bytes()
    files[37].write_bytes(whole[:700])
    with pytest.raises(CacheError, match="sample 37"):
        lasting(dataset, tmp_path / "root", kind, compression="jpeg")
    files[37].write_bytes(whole)
    cached = lasting(dataset, tmp_path / "root", kind, compression="jpeg")
    assert "32 of 40 samples are done" in capsys.readouterr().err
    assert cached.explain().encoded == 40
    assert_same_samples(cached, dataset)


@pytest.mark.parametrize("compression", ["jpeg", "zstd"])
def test_decoding_is_left_to_the_kernel_threads(photos, tmp_path, compression, monkeypatch):
    items = pictures(4, (400, 500))
    dataset = ImageFolder(photos, training()) if compression == "jpeg" else Listed(items, training())
    cached, expected = cache(dataset, path=tmp_path, compression=compression), epoch(cache(dataset), 2)
    holder, name = (reading, "read_boxes") if compression == "jpeg" else (ZarrReader, "_unpack")
    function, helped = getattr(holder, name), threading.Event()

    def noting(*arguments):
        if threading.current_thread().name == "cachedata-kernels":
            helped.set()
        assert helped.wait(10)
        return function(*arguments)

    monkeypatch.setattr(holder, name, noting)
    assert_same(epoch(cached, 2), expected)


@both_backends
@pytest.mark.parametrize("is_verified", [False, True])
def test_damage_names_the_sample(photos, tmp_path, kind, is_verified):
    dataset = ImageFolder(photos, training(v1.RandomHorizontalFlip(), v1.Resize((20, 20))))
    opened = CachedDataset.open(
        folder_of(lasting(dataset, tmp_path, kind, compression="jpeg")), dataset.transform
    )
    if is_verified:  # Then its checksum is not looked at again.
        epoch(opened)
    file = Path(dataset.samples[5][0]).read_bytes()
    path, at = find_bytes(folder_of(opened), codec.encode(file, pixels_of(file)))
    overwrite(path, at + 100, b"\xff" * 300)
    for read in (epoch, lambda cached: cached[5]):
        with pytest.raises(CacheError, match="damaged: sample 5 "):
            read(opened)
    assert_same_samples(lasting(dataset, tmp_path, kind, compression="jpeg"), dataset, [5])


def test_forged_headers_are_refused(tmp_path):
    dataset = Listed(write_files(tmp_path, 1), v1.Compose([Image.open, training()]))
    folder = folder_of(lasting(dataset, tmp_path / "root", compression="jpeg"))
    records, manifest = folder / "records/0/c.0", read_manifest(folder)
    original, index = np.fromfile(records, np.int64), np.fromfile(folder / "index/c.0.0", np.int64)
    offset, height, width, *_ = original
    forgeries = [
        {0: offset - 8},
        {0: offset - (8 << 32)},
        {0: np.iinfo(np.int64).min},
        {1: width, 2: height},
        {1: 60_000, 2: 60_000, 3: 3 * 60_000**2},
        {4: ~(original[5] << 32 | original[4])},
    ]
    for forgery in forgeries:
        words = original.copy()
        words[list(forgery)] = list(forgery.values())
        words.tofile(records)
        index[3] = zlib.crc32(words)
        index.tofile(folder / "index/c.0.0")
        write_manifest(folder, {**manifest, "layout": {**manifest["layout"], "checksum": zlib.crc32(index)}})
        (folder / "stale.txt").unlink(missing_ok=True)
        with pytest.raises(CacheError, match=r"damaged: .*sample 0 "):
            CachedDataset.open(folder)


@pytest.mark.parametrize("name", ["3-jpeg-lmdb", "3-jpeg-zarr"])
def test_format_3_opens(name):
    opened = CachedDataset.open(FIXTURES / name)
    assert opened.explain().encoded == len(Photos()) - 1
    assert_same_samples(opened, Photos())
    assert main(["verify", str(FIXTURES / name)]) == 0


def test_a_lossy_cache_of_format_3_opens(capsys):
    opened = CachedDataset.open(FIXTURES / "3-quality")
    assert "quality=60" in capsys.readouterr().err
    for index in (0, 9):
        expected = Image.open(BytesIO(jpeg_of(Ramps()[index][0], quality=60)))
        assert_same(opened[index - (index > 8)], (expected, index))


def test_the_commands(photos, tmp_path, capsys):
    def run(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    for options in (["--compression", "jpeg"], ["--quality", "70", "--short-side", "64"]):
        foreseen = run("explain", str(photos), *options)
        built = run("build", str(photos), "--path", str(tmp_path), "--backend", "zarr", *options)
        assert (built["encoded"], built["quality"]) == (foreseen["encoded"], foreseen["quality"])
        assert 0 < built["nbytes"] - foreseen["nbytes"] < 12_000
    assert (built["compression"], built["quality"], built["encoded"]) == ("jpeg", 70, 24)
    assert main(["ls", str(tmp_path)]) == 0
    assert "quality=70" in capsys.readouterr().out
