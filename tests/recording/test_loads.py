"""Each library's loads and pure calls, against the plain dataset: as they are, damaged and rewritten."""

import gzip
import io
import os
import random
from functools import partial
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from cv2 import imread as read_with_opencv
from numpy import load as load_array
from PIL import ExifTags, Image, ImageOps
from torchvision import io as tv
from torchvision.transforms.functional import to_tensor

from cachedata.recording import loads, pure_calls, sources
from tests.support.common import assert_same, assert_same_samples
from tests.support.recorded import Program, assert_same_batches, recorded, smooth


def library(name):
    return pytest.importorskip(name)


def write_image(path, seed):
    Image.fromarray(smooth(20, 24, 3, seed)).save(path)


def write_depth(path, seed):
    Image.fromarray(smooth(20, 24, 1, seed)[..., 0].astype(np.uint16) * 200).save(path)


def numbers(seed):
    return np.random.default_rng(seed).random((6, 5, 4), np.float32)


def write_sound(path, seed):
    library("soundfile").write(path, np.random.default_rng(seed).uniform(-1, 1, (4000, 2)), 8000)


def write_volume(path, seed):
    nibabel = library("nibabel")
    nibabel.save(nibabel.Nifti1Image(numbers(seed), np.eye(4), dtype=np.int16), path)


WRITERS = {
    **dict.fromkeys((".jpg", ".png", ".bmp", ".webp", ".tif", ".ppm"), write_image),
    ".16.png": write_depth,
    ".npy": lambda path, seed: np.save(path, np.asfortranarray(numbers(seed))),
    ".npz": lambda path, seed: np.savez(path, x=numbers(seed), name=np.array("a"), other=np.array([{}])),
    ".txt": lambda path, seed: np.savetxt(path, numbers(seed)[0]),
    ".pt": lambda path, seed: torch.save({"x": torch.tensor(numbers(seed)).mT, "y": [seed, "a"]}, path),
    ".flac": write_sound,
    ".nii.gz": write_volume,
}


def write(folder, suffix):
    paths = [str(folder / f"{index}{suffix}") for index in range(3)]
    for index, path in enumerate(paths):
        WRITERS[suffix](path, index)
    return paths


def data(path):
    return Path(path).read_bytes()


def in_memory(path):
    return io.BytesIO(data(path))


def from_open_file(read):
    def function(path):
        with open(path, "rb") as file:
            return read(file), file.closed

    return function


def member(file):
    with np.load(file) as archive:
        return archive["x"], archive["name"]


def with_pil(file):
    with Image.open(file) as image:
        return np.array(image), image.format, image.info


def nifti(path):
    return library("nibabel").load(path)


LOADS = {
    **{f"PIL {suffix}": (suffix, with_pil) for suffix, writer in WRITERS.items() if writer is write_image},
    "PIL, 16 bits": (".16.png", with_pil),
    "PIL, bytes": (".jpg", lambda path: with_pil(in_memory(path))),
    "PIL, open file": (".png", from_open_file(with_pil)),
    "OpenCV": (".jpg", lambda path: (cv2.imread(path), cv2.imread(path, cv2.IMREAD_GRAYSCALE))),
    "OpenCV, renamed": (".16.png", lambda path: read_with_opencv(filename=path, flags=-1)),
    "OpenCV, partial": (".png", partial(cv2.imread, flags=0)),
    "OpenCV, bytes": (".png", lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1)),
    "torchvision": (".jpg", lambda path: (tv.read_image(path), tv.decode_image(Path(path), "GRAY"))),
    "torchvision, bytes": (".png", lambda path: tv.decode_png(tv.read_file(path))),
    "torchvision, 16 bits": (".16.png", lambda path: tv.decode_image(path).int()),
    "imageio": (".png", lambda path: library("imageio.v3").imread(path)),
    "imageio, bytes": (".png", lambda path: library("imageio.v3").imread(data(path))),
    "imageio v2": (".jpg", lambda path: (image := library("imageio.v2").imread(path), type(image))),
    "scikit-image": (".png", lambda path: library("skimage.io").imread(path, as_gray=True)),
    "tifffile": (".tif", lambda path: library("tifffile").imread(path)),
    "np.load": (".npy", lambda path: (array := load_array(Path(path)), array.strides, array.flags.writeable)),
    "np.load, bytes": (".npy", lambda path: (np.load(file := in_memory(path)), file.tell())),
    "np.load, open file": (".npy", from_open_file(lambda file: (np.load(file), file.tell()))),
    "np.load, path in bytes": (".npy", lambda path: np.load(os.fsencode(path))),
    "npz": (".npz", member),
    "npz, bytes": (".npz", lambda path: member(in_memory(path))),
    "npz, open file": (".npz", from_open_file(member)),
    "np.loadtxt": (".txt", lambda path: np.loadtxt(path, np.float32, usecols=(0, 2), unpack=True)),
    "np.loadtxt, bytes": (".txt", lambda path: np.loadtxt(in_memory(path))),
    "np.genfromtxt": (".txt", np.genfromtxt),
    "torch.load": (".pt", lambda path: (held := torch.load(path, "cpu"), held["x"].stride())),
    "torch.load, bytes": (".pt", lambda path: torch.load(in_memory(path))),
    "soundfile": (".flac", lambda path: library("soundfile").read(path, dtype="float32")),
    "soundfile, bytes": (".flac", lambda path: library("soundfile").read(in_memory(path), start=9)),
    "librosa": (".flac", lambda path: library("librosa").load(path, sr=4000)),
    "NIfTI": (".nii.gz", lambda path: ((volume := nifti(path)).get_fdata(), volume.affine)),
    "NIfTI, a slice": (".nii.gz", lambda path: nifti(path).dataobj[..., 2]),
}


def outcome(function, path):
    """What a dataset's own `try` sees. A call of `type` would keep its tensors from being put off."""
    try:
        return function(path)
    except Exception as error:
        return repr(error).partition("(")[0]


@pytest.fixture
def misses(monkeypatch):
    """A list that gets an item for each load or pure call that its library had to make."""
    calls, real = [], loads.unrecorded

    def counted(call):
        if type(result := real(call)) is not np.lib.npyio.NpzFile:  # That only opens an archive.
            calls.append(call)
        return result

    for module in (loads, pure_calls):
        monkeypatch.setattr(module, "unrecorded", counted)
    return calls


@pytest.fixture(autouse=True)
def files_are_old(monkeypatch):
    """Their hashes are remembered, as those of real data are."""
    monkeypatch.setattr(sources, "_YOUNG_NS", 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOADS)
def test_a_load_is_cached_and_follows_its_file(name, tmp_path, misses, decodes):
    suffix, function = LOADS[name]
    paths = write(tmp_path, suffix)
    function(paths[0])
    dataset = Program(paths, partial(outcome, function))
    cached = recorded(dataset)
    misses.clear(), decodes.clear()
    cached.__getitems__(range(3))
    assert cached.explain().nbytes > 3 * 20 and not misses and not decodes
    assert_same_samples(cached, dataset)
    assert_same_batches(cached, dataset, collate=list)

    before = os.stat(paths[0])
    WRITERS[suffix](paths[0], 7)
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    os.truncate(paths[1], os.path.getsize(paths[1]) * 2 // 3)
    os.remove(paths[2])
    assert_same_batches(cached, dataset, collate=list)
    assert_same_samples(cached, dataset)


def loaded(path):
    (image := Image.open(path)).load()
    return image


def second_frame(path):
    (image := loaded(path)).seek(1)
    return np.array(image)


def drafted(path):
    (image := Image.open(path)).draft("L", (8, 8))
    return np.array(image)


def saved_again(path):
    (image := loaded(path)).save(file := io.BytesIO(), image.format)
    return file.getvalue()


WITH_PIL = [
    lambda path: (image := loaded(path), image.info, image.readonly, dict(image.getexif())),
    lambda path: ImageOps.exif_transpose(Image.open(path)).convert("RGBA"),
    lambda path: to_tensor(ImageOps.expand(Image.open(path), 3).convert("RGB")),
    second_frame,
    drafted,
    saved_again,
]


def test_pil_on_unusual_files(tmp_path):
    image, turned = Image.fromarray(smooth(20, 24, 3)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for suffix in ("jpg", "png", "tif", "webp"):
        image.save(tmp_path / f"turned.{suffix}", exif=turned)
    for suffix in ("mpo", "png", "tif", "webp"):
        image.save(tmp_path / f"frames.{suffix}", save_all=True, append_images=[image.rotate(9)])
    for mode, suffix in (("CMYK", "jpg"), ("1", "png"), ("F", "tif"), ("P", "bmp"), ("L", "pgm")):
        image.convert(mode).save(tmp_path / f"{mode}.{suffix}")
    image.quantize(4).save(tmp_path / "clear.png", bits=2, transparency=b"\0\x80")
    dataset = Program(sorted(tmp_path.iterdir()), lambda path: [outcome(each, path) for each in WITH_PIL])
    cached = recorded(dataset)
    assert_same_samples(cached, dataset)
    assert_same_batches(cached, dataset, collate=list)


def test_a_function_that_the_dataset_holds(tmp_path, misses):
    cached = recorded(dataset := Program(write(tmp_path, ".png"), cv2.imread))
    misses.clear()
    assert_same_batches(cached, dataset)
    assert not misses and dataset.function is read_with_opencv


def test_torchaudio(tmp_path, misses, monkeypatch):
    def decode(path, **options):
        samples, rate = library("soundfile").read(path, start=options["frame_offset"], dtype="float32")
        return torch.from_numpy(samples).T, rate

    torchaudio = library("torchaudio")
    monkeypatch.setattr(torchaudio, "load_with_torchcodec", decode, raising=False)  # That needs FFmpeg.
    dataset = Program(paths := write(tmp_path, ".flac"), lambda path: torchaudio.load(path, frame_offset=5))
    cached = recorded(dataset)
    misses.clear()
    write_sound(paths[0], 7)
    assert_same_batches(cached, dataset)
    assert 0 < len(misses) <= 2


def test_a_result_belongs_to_its_caller(tmp_path):
    def spoil(path):
        held = torch.load(path)
        held["y"].append(held["x"].add_(1).sum().item())
        return held

    dataset = Program(write(tmp_path, ".pt"), spoil)
    assert_same_batches(recorded(dataset), dataset, collate=list)


def with_attribute():
    (tensor := torch.ones(3)).unit = "m"
    return tensor


UNUSUAL = {
    "views": (lambda: (whole := torch.zeros(4), whole[:2]), lambda pair: pair[0].add_(1)),
    "one list twice": (lambda: [[1]] * 2, lambda pair: pair[0].append(2)),
    "one list twice, with a tensor": (lambda: ([[1]] * 2, torch.ones(1)), lambda both: both[0][0].append(2)),
    "an attribute": (with_attribute, id),
    "a gradient": (lambda: torch.ones(2, requires_grad=True), id),
    "sparse": (lambda: torch.eye(2).to_sparse(), id),
    "objects": (lambda: np.array([{"a": 1}, None]), lambda array: array[0].update(b=2)),
    "nothing": (lambda: (torch.ones(0, 2), np.ones((2, 0)), np.array(2), None), id),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_results_cost_neither_their_meaning_nor_the_other_loads(name, tmp_path):
    make, edit = UNUSUAL[name]
    torch.save(make(), tmp_path / "unusual.pt")

    def function(path):
        edit(held := torch.load(tmp_path / "unusual.pt", weights_only=False))
        return np.load(path), repr(held), getattr(held, "unit", None)

    dataset = Program(write(tmp_path, ".npy"), function)
    assert_same_batches(recorded(dataset), dataset, collate=list)


def test_arrays_that_follow_each_other_in_a_file(tmp_path):
    def function(path):
        with gzip.open(path) as file:
            return np.load(file), np.load(file), file.read()

    with gzip.open(path := tmp_path / "both.gz", "wb") as file:
        np.save(file, numbers(0)), np.save(file, numbers(1)), file.write(b"rest")
    dataset = Program([path] * 2, function)
    assert_same_batches(recorded(dataset), dataset, collate=list)


def test_other_samples_files_are_hits(tmp_path, misses):
    paths = write(tmp_path, ".png")
    dataset = Program(paths, lambda path: np.hstack([cv2.imread(path), cv2.imread(random.choice(paths))]))
    cached = recorded(dataset)
    misses.clear()
    assert_same_batches(cached, dataset)
    assert not misses


def test_a_scratch_file_is_read_as_it_is_now(tmp_path, monkeypatch):
    def function(path):
        np.save(tmp_path / "scratch.npy", np.load(path) + random.random())
        return np.load(tmp_path / "scratch.npy")

    monkeypatch.undo()
    dataset = Program(write(tmp_path, ".npy"), function)
    assert_same_batches(recorded(dataset), dataset)


def wave(array):
    return np.tile(array.ravel(), 20)


def into_output(array):
    import_module("scipy.ndimage").distance_transform_edt(
        array > 0.2,
        return_distances=False,
        return_indices=True,
        indices=(found := np.zeros((3, 6, 5, 4), "i4")),
    )
    return found


def mel(array):
    return library("torchaudio.transforms").MelSpectrogram(n_mels=8)(torch.from_numpy(wave(array)))


PURE = {
    "resize": lambda array: cv2.resize(array, (9, 7), interpolation=cv2.INTER_CUBIC),
    "two in a row": lambda array: cv2.GaussianBlur(cv2.cvtColor(array, cv2.COLOR_RGBA2BGR), (3, 3), 1),
    "zoom": lambda array: library("scipy.ndimage").zoom(array.T, 2),
    "scikit-image": lambda array: library("skimage.transform").resize(array, (9, 7)),
    "librosa": lambda array: library("librosa").stft(wave(array), n_fft=64),
    "torchaudio": mel,
}
NOT_PURE = {
    "an output": lambda array: (cv2.resize(array, (9, 7), out := np.zeros((7, 9, 4), np.float32)), out)[1],
    "an output alone": into_output,
    "in place": lambda array: (cv2.GaussianBlur(array, (3, 3), 1, array), array)[1],
    "drawn arguments": lambda array: cv2.GaussianBlur(array, (3, 3), random.uniform(0.5, 2)),
    "a rare edit": lambda array: cv2.resize(np.add(array, random.random() < 0.1, out=array), (9, 7)),
}


@pytest.mark.parametrize("name", [*PURE, *NOT_PURE])
def test_pure_calls(name, tmp_path, misses, monkeypatch):
    def function(path):
        result = call(np.ascontiguousarray(np.load(path)))
        result[..., random.randrange(3)] *= 2
        return result

    monkeypatch.setattr(pure_calls, "_WORTHWHILE", 0)
    call, paths = {**PURE, **NOT_PURE}[name], write(tmp_path, ".npy")
    function(paths[0])
    cached = recorded(dataset := Program(paths * 5, function))
    misses.clear()
    assert_same_batches(cached, dataset, collate=list)
    assert name in NOT_PURE or (len(cached.explain().cached) > 1 and not misses)
    assert_same_samples(cached, dataset)


def test_a_changed_transform_is_another_call(tmp_path, monkeypatch):
    monkeypatch.setattr(pure_calls, "_WORTHWHILE", 0)
    transform, paths = library("torchaudio.transforms").MelSpectrogram(n_mels=8), write(tmp_path, ".npy")
    dataset = Program(paths, lambda path: transform(torch.from_numpy(wave(np.load(path)))))
    cached = recorded(dataset)
    transform.spectrogram.hop_length = 50
    transform.mel_scale.fb.mul_(2)
    assert_same(cached[0], dataset[0])
