"""The datasets of the golden tests, and what is measured of them. Their bytecode is in the fingerprints."""

import contextlib
import functools
import hashlib
import io
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import PIL
import torch
import torchvision
from PIL import Image, features
from torch.utils import data
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata import CachedDataset, DataLoader, deterministic, stochastic
from cachedata.cli import main

RECORDED = Path(__file__).parent / "recorded"


def picture(index, width=14, height=12):
    rows, columns = np.mgrid[:height, :width]
    planes = [rows * 9 + columns * 5 + index * 3, columns * 13 + index * 29, (rows - columns) ** 2 + index]
    return Image.fromarray(np.stack(planes, -1).clip(0, 255).astype(np.uint8))


class Pictures:
    def __init__(self, transform=None, count=8, growth=0):
        self.transform, self.count, self.growth = transform, count, growth

    def __len__(self):
        return self.count

    def load(self, index):
        return picture(index, 14 + self.growth * index)

    def __getitem__(self, index):
        image = self.load(index)
        return self.transform(image) if self.transform else image, index


class Joint(Pictures):
    def __getitem__(self, index):
        mask = tv_tensors.Mask(np.array(self.load(index))[..., 0] // 40)
        return self.transform(self.load(index), mask)


class Keywords(Pictures):
    def __getitem__(self, index):
        return self.transform(image=np.array(self.load(index)))["image"], index


class Drawing(Pictures):
    def __getitem__(self, index):
        return self.load(index).rotate(torch.rand(()).item()), index


class TwoViews:
    def __init__(self, base):
        self.base = base

    def __call__(self, image):
        return [self.base(image), self.base(image)]

    def first(self, image):
        return self.base(image.convert("L"))


class Slots:
    __slots__ = ("angle", "settings")

    def __init__(self):
        self.angle, self.settings = 90, {"expand": True, "table": np.arange(5), "names": {"a", "b"}}

    def __call__(self, image):
        return image.rotate(self.angle, expand=self.settings["expand"])


def turned(image, angle=180):
    return image.rotate(angle)


def scaled(factor):
    return lambda image: image.point(lambda level: level * factor)


def tail(*steps, last=()):
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]), *last])


def flipped(*steps):
    return v1.Compose([*steps, v1.RandomHorizontalFlip()])


def image_folder(root):
    for index in range(4):
        (root / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        picture(index).save(root / "images" / str(index % 2) / f"{index}.png")
    return ImageFolder(root / "images", flipped(v1.CenterCrop(8)))


def with_albumentations():
    import albumentations as A

    return Keywords(A.Compose([A.CenterCrop(8, 8), A.HorizontalFlip()]))


#: Each gives CachedDataset's arguments. Between them, they hash every class of ours that a fingerprint holds.
FINGERPRINTS = {
    "plain": lambda _: (Pictures(tail(v1.Resize(8), v1.RandomCrop(6))), {}),
    "folder": lambda root: (image_folder(root), {}),
    "added transform": lambda _: (Pictures(), {"transform": flipped(v1.Resize(8))}),
    "added to a loading method": lambda _: (Drawing(), {"transform": v1.ToTensor(), "only": "load"}),
    "only": lambda _: (Drawing(), {"only": "load"}),
    "joint": lambda _: (Joint(v2.Compose([v2.Resize(8), v2.RandomCrop(6)])), {}),
    "preset": lambda _: (
        Pictures(models.ResNet18_Weights.DEFAULT.transforms(crop_size=6, resize_size=8)),
        {},
    ),
    "two views": lambda _: (Pictures(TwoViews(flipped(v1.Resize(8)))), {}),
    "method": lambda _: (Pictures(TwoViews(flipped(v1.Resize(8))).first), {}),
    "marks": lambda _: (Pictures(v1.Compose([deterministic(turned), stochastic(turned)])), {}),
    "functions": lambda _: (Pictures(flipped(functools.partial(turned, angle=90), scaled(2), Slots())), {}),
    "subsets": lambda _: (
        data.Subset(data.ConcatDataset([Pictures(flipped()), Pictures(flipped(turned))]), [1, 9, 4]),
        {},
    ),
    "cached again": lambda _: (data.Subset(cached(Pictures(v1.Resize(8))), [2, 3]), {}),
    "albumentations": lambda _: (with_albumentations(), {}),
}

KINDS = {
    "lmdb": {"backend": "lmdb"},
    "zarr": {"backend": "zarr"},
    "zstd": {"compression": "zstd"},
    "partial": {"backend": "zarr", "max_bytes": 30_000},
    "short side": {"backend": "zarr", "short_side": 6},
}


def cached(dataset, **options):
    return CachedDataset(dataset, progress=False, num_workers=0, **options)


@contextlib.contextmanager
def fixed_versions():
    """Fingerprints hold the libraries' versions."""
    with contextlib.ExitStack() as stack:
        for library in (PIL, np, torch, torchvision):
            stack.enter_context(patch.object(library, "__version__", type(library.__version__)("99.0.0")))
        stack.enter_context(patch.object(features, "version", lambda name: "99.0.0"))
        yield


def manifest_of(dataset):
    manifest = json.loads((Path(dataset.explain().path) / "manifest.json").read_text())
    return {key: manifest[key] for key in manifest if key not in ("id", "created", "checksum", "cachedata")}


def fingerprint(name, root):
    dataset, options = FINGERPRINTS[name](root)
    with fixed_versions():
        built = cached(dataset, path=root / "caches", **options)
    found = {key: manifest_of(built)[key] for key in ("recipe", "hints", "transforms", "forms")}
    # The cache's name follows from all parts, and so from where the images are.
    if found["recipe"]["parts"].pop("the folder's path", None) is None:
        found["name"] = Path(built.explain().path).name
    return found


def cache_of_kind(kind, root):
    with fixed_versions():
        return cached(Pictures(flipped(), 40), path=root, **KINDS[kind])


def files_of(dataset):
    folder = Path(dataset.explain().path)
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    del files["manifest.json"]
    hashes = {name: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for name, file in files.items()}
    return {"manifest": manifest_of(dataset), "files": hashes}


def _steps(module):
    crop, flip, bilinear = module.RandomCrop(10), module.RandomHorizontalFlip(), v1.InterpolationMode.BILINEAR
    colours = [module.RandomInvert(), module.RandomSolarize(90), module.RandomGrayscale(0.5)]
    steps = [
        module.RandomCrop(11, 3, padding_mode="reflect"),
        flip,
        module.RandomVerticalFlip(),
        module.RandomResizedCrop(9),
        module.RandomRotation(50, bilinear),
        module.RandomAffine(30, (0.2, 0.2), (0.7, 1.3), 20, bilinear),
        module.RandomPerspective(0.6, 0.7),
        module.ColorJitter(0.6, 0.6, 0.6, 0.3),
        *colours,
        module.RandomPosterize(2),
        module.RandomAutocontrast(),
        module.RandomEqualize(),
        module.RandomAdjustSharpness(9),
        module.GaussianBlur(5, (0.1, 4)),
        module.TrivialAugmentWide(interpolation=bilinear),
        module.RandAugment(interpolation=bilinear),
        module.AutoAugment(interpolation=bilinear),
        module.RandomApply([colours[1], module.RandomVerticalFlip()]),
        module.RandomChoice(colours),
        module.RandomOrder([crop, colours[1], colours[0]]),
    ]
    if module is v2:
        steps += [
            v2.RandomZoomOut(9, (1, 1.5)),
            v2.RandomResize(6, 16),
            v2.RandomShortestSize([6, 9, 15]),
            v2.ScaleJitter((14, 14), (0.5, 1.2)),
            v2.RandomPhotometricDistort(),
            v2.RandomChannelPermutation(),
        ]
    prefix = "v2." if module is v2 else "v1."
    found = {
        prefix + type(step).__name__: [step, module.CenterCrop(12), module.PILToTensor()] for step in steps
    }
    return found | {prefix + "RandomErasing": [module.PILToTensor(), module.RandomErasing(0.8)]}


def _batches():
    crop = v1.RandomResizedCrop(8), v1.RandomHorizontalFlip()
    heavy = tail(*crop, v1.TrivialAugmentWide(), last=[v1.RandomErasing(0.5)])
    joint = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ToImage()])
    noise = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.GaussianNoise(), v2.CenterCrop(6)])
    found = {
        "small": Pictures(tail(v1.RandomCrop(8, padding=2), crop[1])),
        "eval": Pictures(tail(v1.Resize(9), v1.CenterCrop(8)), growth=1),
        "train": Pictures(tail(*crop), growth=1),
        "heavy": Pictures(heavy, growth=1),
        "two views": Pictures(TwoViews(tail(*crop))),
        "as written": Pictures(tail(v1.Lambda(lambda im: im.rotate(torch.rand(()).item() * 90)), *crop)),
        "joint": Joint(joint),
        "v2.GaussianNoise": Pictures(noise),
    }
    return found | {name: Pictures(v1.Compose(steps)) for name, steps in (_steps(v1) | _steps(v2)).items()}


BATCHES = _batches()


def _tensors(batch):
    return [batch] if isinstance(batch, torch.Tensor) else [leaf for part in batch for leaf in _tensors(part)]


def fields(batches):
    """An array for each field, with all the batches' samples."""
    return [torch.cat(parts).numpy() for parts in zip(*map(_tensors, batches), strict=True)]


def seeded_batches(name):
    loader = DataLoader(cached(BATCHES[name]), 4, shuffle=True, seed=7, device="cpu")
    loader.set_epoch(3)
    return fields(loader)


#: Each gives the loader's options.
RESUMED = {
    "seed": lambda dataset: {"shuffle": True, "seed": 5},
    "global generator": lambda dataset: {"shuffle": True},
    "own generator": lambda dataset: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "distributed": lambda dataset: {"sampler": data.DistributedSampler(dataset, 2, 1), "seed": 5},
}


def resumable(name):
    dataset = cached(Pictures(v1.Compose([v1.RandomCrop(4), v1.PILToTensor()]), 24))
    return DataLoader(dataset, 3, device="cpu", **RESUMED[name](dataset))


def interrupted(name):
    """The state after two batches of the second epoch, and the batches of the rest and of the third epoch."""
    torch.manual_seed(11)
    loader = resumable(name)
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    return loader.state_dict(), fields([*batches, *loader])


def _keys(value):
    if isinstance(value, dict):
        return {key: _keys(item) for key, item in value.items()}
    return [_keys(item) for item in value[:1]] if isinstance(value, list) else None


def json_keys(root):
    """Those of each command's `--json`, and of `explain()`."""
    dataset, caches, found = image_folder(root), root / "caches", {}
    commands = {
        "build": [dataset.root, "--path", caches],
        "explain": [dataset.root],
        "preview": [dataset.root, "-o", root / "grid.png"],
        "ls": [caches],
        "verify": [caches],
        "prune": [caches, "--all"],
    }
    for command, arguments in commands.items():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([command, *map(str, arguments), "--json"])
        found[command] = _keys(json.loads(output.getvalue()))
    return found | {"explain()": _keys(cached(dataset).explain().as_dict())}
