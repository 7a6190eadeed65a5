"""Other libraries' own pipelines, unmodified: under their own loaders, and under cachedata's.

Each loader takes a turn at a warm epoch in every round. Needs the libraries of the rows that are asked for.
"""

import argparse
import copy
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import workloads
from figures import spread, table
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import cachedata
from cachedata.cli.bench.workloads import write_jpegs
from cachedata.runtime import machine

KEYS = "image", "label"


def write_scans(root, count, shape):
    """Write compressed NIfTI files like abdominal CT: a noisy body in air, and the label of one organ."""
    import nibabel

    x, y, z = np.ogrid[tuple(slice(-1, 1, side * 1j) for side in shape)]
    body, cases = (x / 0.9) ** 2 + (y / 0.8) ** 2 + 0 * z < 1, []
    for index in range(count):
        random = np.random.default_rng(index)
        organ = (x - random.uniform(-0.4, 0.4)) ** 2 + y**2 + z**2 < 0.05
        image = np.where(body, random.normal(40, 25, shape) + 60 * organ, -1000).astype(np.int16)
        cases.append({key: str(root / f"{key}{index}.nii.gz") for key in KEYS})
        for key, array in zip(KEYS, (image, organ.astype(np.uint8)), strict=True):
            nibabel.save(nibabel.Nifti1Image(array, np.diag([-1, -1, 4, 1])), cases[-1][key])
    return cases


def monai_ct(options):
    from monai import data as theirs
    from monai import transforms as T

    def steps():
        return T.Compose(
            [
                T.LoadImaged(KEYS),
                T.EnsureChannelFirstd(KEYS),
                T.Orientationd(KEYS, "RAS", labels=None),
                T.Spacingd(KEYS, (1.5, 1.5, 2), mode=("bilinear", "nearest")),
                T.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
                T.RandCropByPosNegLabeld(KEYS, "label", (96, 96, 96), num_samples=4, image_key="image"),
                T.RandFlipd(KEYS, 0.5, 0),
            ]
        )

    cases = write_scans(options.scratch, options.scans, (320, 320, 80))
    dataset, kept = theirs.Dataset(cases, steps()), theirs.CacheDataset(cases, steps(), progress=False)
    uncopied = copy.copy(kept)
    uncopied.copy_cache = False
    peers = {"CacheDataset": kept, "CacheDataset, copy_cache=False": uncopied}
    return dataset, 2, theirs.DataLoader, peers


def torchio_ct(options):
    import torchio as tio

    cases = write_scans(options.scratch, options.scans, (320, 320, 80))
    subjects = [tio.Subject(ct=tio.ScalarImage(c["image"]), organ=tio.LabelMap(c["label"])) for c in cases]
    constant = tio.ToCanonical(), tio.Resample(2), tio.RescaleIntensity(percentiles=(0.5, 99.5))
    steps = tio.Compose([*constant, tio.CropOrPad(128), tio.RandomFlip(), tio.RandomNoise(std=0.05, p=0.5)])
    return tio.SubjectsDataset(subjects, steps), 2, tio.SubjectsLoader, {}


def photos(options, transform):
    return ImageFolder(options.images, transform), 32, data.DataLoader, {}


def timm_recipe(options, **settings):
    from timm.data import create_transform

    return photos(options, create_transform(224, interpolation="bicubic", **settings))


class Touching(workloads.ByKeywords):
    """As much segmentation code does, it converts the mask itself."""

    def __getitem__(self, index):
        image, mask = super().__getitem__(index)
        return image, mask.long()


def albumentations(options, cls=workloads.ByKeywords, masks=False):
    if masks:
        workloads.write_masks(options.images)
    return cls(options.images, workloads.albumentations_transform(), masks), 32, data.DataLoader, {}


def ultralytics(options):
    """Its default recipe for detection, with seven boxes in each image, as COCO has."""
    (options.scratch / "settings").mkdir()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = str(options.scratch / "settings")
    from ultralytics.cfg import get_cfg
    from ultralytics.data import YOLODataset, build_yolo_dataset

    random = np.random.default_rng(0)
    for file in options.images.glob("*/*.jpg"):
        labels = options.scratch / "labels" / file.parent.name / f"{file.stem}.txt"
        labels.parent.mkdir(parents=True, exist_ok=True)
        boxes = random.uniform((0, 0.2, 0.2, 0.05, 0.05), (0, 0.8, 0.8, 0.4, 0.4), (7, 5))
        np.savetxt(labels, boxes, "%.4g")
    plain, kept = (
        build_yolo_dataset(get_cfg(overrides={"cache": cache}), str(options.images), 16, {"names": {0: "a"}})
        for cache in (False, "ram")
    )
    return plain, 16, partial(data.DataLoader, collate_fn=YOLODataset.collate_fn), {'cache="ram"': kept}


def features(options):
    """The weights are random, which takes no download and as much time."""
    import timm

    backbone = timm.create_model("resnet18", num_classes=0).eval()
    return photos(options, v1.Compose([timm.data.create_transform(224), cachedata.batched(backbone)]))


def hugging_face(options):
    import datasets

    steps = v1.Compose(
        [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.25)]
    )

    def transform(batch):
        return {"pixels": [steps(image.convert("RGB")) for image in batch["image"]], "label": batch["label"]}

    files, labels = zip(*ImageFolder(options.images).samples, strict=True)
    rows = datasets.Dataset.from_dict({"image": files, "label": labels}).cast_column(
        "image", datasets.Image()
    )
    return rows.with_transform(transform), 32, data.DataLoader, {}


def lightly_views(name, options):
    from lightly import transforms

    return photos(options, getattr(transforms, name)())


def open_clip(options):
    from open_clip import image_transform

    return photos(options, image_transform(224, is_train=True))


ROWS = {
    "timm-randaugment": partial(timm_recipe, is_training=True, auto_augment=workloads.POLICY, re_prob=0.25),
    "timm-train": partial(timm_recipe, is_training=True, re_prob=0.25),
    "timm-eval": timm_recipe,
    "albumentations": albumentations,
    "albumentations-mask": partial(albumentations, masks=True),
    "albumentations-long": partial(albumentations, cls=Touching, masks=True),
    "simclr": partial(lightly_views, "SimCLRTransform"),
    "dino": partial(lightly_views, "DINOTransform"),
    "open_clip": open_clip,
    "huggingface": hugging_face,
    "monai": monai_ct,
    "torchio": torchio_ct,
    "ultralytics": ultralytics,
    "features": features,
}


def rate(loader, least):
    start, epochs = time.perf_counter(), 0
    while not epochs or time.perf_counter() - start < least:
        for _ in loader:
            pass
        epochs += 1
    return epochs * len(loader.dataset) / (time.perf_counter() - start)


def measure(name, options):
    dataset, size, stock, peers = ROWS[name](options)
    start = time.perf_counter()
    cached = cachedata.CachedDataset(dataset, progress=False)
    build = time.perf_counter() - start

    def made(make, source, workers):
        return make(
            source, batch_size=size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )

    def best(make, source):
        """Return the loader with no workers or with one for each core, whichever a trial finds faster."""
        loaders = [made(make, source, workers) for workers in (0, machine.cores())]
        for loader in loaders:
            rate(loader, 0)
        return max(loaders, key=lambda loader: rate(loader, options.seconds))

    loaders = {"its own loader": made(stock, dataset, machine.cores())}
    next(iter(loaders["its own loader"]))
    loaders |= {label: best(stock, source) for label, source in peers.items()}
    ours = partial(cachedata.DataLoader, device="cpu", **getattr(stock, "keywords", {}))
    loaders[f"cachedata, built in {build:.0f} s"] = best(ours, cached)
    rounds = [[rate(loader, options.seconds) for loader in loaders.values()] for _ in range(options.rounds)]
    for column, (label, loader) in enumerate(loaders.items()):
        rates = [each[column] for each in rounds]
        ratios = [each[column] / each[0] for each in rounds]
        yield (
            name,
            label,
            loader.num_workers,
            spread(rates, ",.0f" if min(rates) > 20 else ".1f"),
            spread(ratios, ".1f"),
        )


def write_images(options):
    """Fill a folder of our own, since some rows write masks or labels beside the images."""
    options.images = options.scratch / "images"
    if options.photos is None:
        return write_jpegs(options.images, options.count)
    (options.images / "all").mkdir(parents=True)
    files = sorted(file for file in options.photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    for number, file in enumerate(files[: options.count]):
        shutil.copyfile(file, options.images / "all" / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--photos", type=Path, help="a folder with JPEGs in it; left out, synthetic ones")
    parser.add_argument("--count", type=int, default=512, help="how many images")
    parser.add_argument("--scans", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least for one turn")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        if set(options.only) - {"monai", "torchio"}:
            write_images(options)
        for name in options.only:
            head = "Pipeline", "Loader", "Workers", "Samples a second", "Ratio"
            print(table(head, list(measure(name, options))), flush=True)


if __name__ == "__main__":
    main()
