"""The datasets of the workloads."""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata.cli.bench.workloads import clouds, train_transform, with_tail, write_jpegs
from cachedata.kernels.cpu import background

background.decline()

_FROM_JPEGS = "eval", "train", "jitter", "heavy", "timm", "simclr", "segmentation"
_FROM_JPEGS += "albumentations", "albumentations-mask"
BATCH_SIZES = {"small": 256, **dict.fromkeys(_FROM_JPEGS, 64)}
POLICY = "rand-m9-mstd0.5-inc1"


class Small(Dataset):
    """RGB images of 32x32, held and served as torchvision's CIFAR10 does it."""

    def __init__(self, transform, count=50_000):
        random = np.random.default_rng(0)
        self.data = random.integers(0, 256, (count, 32, 32, 3), np.uint8)
        self.targets = random.integers(0, 10, len(self.data)).tolist()
        self.transform = transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


class Segmentation(Dataset):
    """A JPEG and a PNG of class indices for each sample, as Pascal VOC has them."""

    def __init__(self, folder, transforms):
        self.files = sorted(Path(folder).glob("*/*.jpg"))
        self.transforms = transforms

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image, mask = Image.open(self.files[index]).convert("RGB"), Image.open(_mask_file(self.files[index]))
        return self.transforms(image, tv_tensors.Mask(np.array(mask)))


class ByKeywords(Dataset):
    """JPEGs that OpenCV reads, with or without their masks, for an albumentations pipeline."""

    def __init__(self, folder, transform, masks):
        self.samples, self.transform, self.masks = ImageFolder(folder).samples, transform, masks

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        import cv2

        file, label = self.samples[index]
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION  # The masks are not turned either.
        image = cv2.cvtColor(cv2.imread(file, flags), cv2.COLOR_BGR2RGB)
        if not self.masks:
            return self.transform(image=image)["image"], label
        result = self.transform(
            image=image, mask=cv2.imread(str(_mask_file(Path(file))), cv2.IMREAD_GRAYSCALE)
        )
        return result["image"], result["mask"]


def albumentations_transform():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)  # As its manual advises for a loader with workers.
    steps = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.ShiftScaleRotate()]
    steps += [A.RandomBrightnessContrast(), A.HueSaturationValue(), A.CoarseDropout()]
    return A.Compose([*steps, A.Normalize(), A.ToTensorV2()])


def _mask_file(image_file):
    return image_file.with_suffix(".mask")  # Not .png, which ImageFolder would take for a sample.


def write_masks(folder):
    for file in Path(folder).glob("*/*.jpg"):
        image = Image.open(file).convert("L")
        image.info.clear()  # A colour profile does not suit a grey PNG.
        blurred = image.reduce(32).resize(image.size, Image.Resampling.BILINEAR)
        blurred.point(lambda level: level // 13).save(_mask_file(file), "PNG")


def simclr_view():
    return with_tail(
        *train_transform().transforms[:2],
        transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([transforms.GaussianBlur(23, (0.1, 2.0))], p=0.5),
    )


def segmentation_transforms():
    normalize = with_tail().transforms[-1]
    return v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4, 0.4),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize(normalize.mean, normalize.std),
        ]
    )


def dataset(name, folder):
    if name == "simclr":
        return ImageFolder(folder, TwoViews(simclr_view()))
    if name == "timm":
        from timm.data import create_transform

        recipe = {"auto_augment": POLICY, "interpolation": "bicubic", "re_prob": 0.25}
        return ImageFolder(folder, create_transform(224, is_training=True, **recipe))
    if name.startswith("albumentations"):
        return ByKeywords(folder, albumentations_transform(), masks=name.endswith("mask"))
    if name == "segmentation":
        return Segmentation(folder, segmentation_transforms())
    if name == "small":
        return Small(with_tail(transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()))
    if name == "eval":
        return ImageFolder(folder, with_tail(transforms.Resize(256), transforms.CenterCrop(224)))
    transform = train_transform()
    if name == "jitter":
        transform.transforms.insert(2, transforms.ColorJitter(0.4, 0.4, 0.4))
    if name == "heavy":
        transform.transforms.insert(2, transforms.TrivialAugmentWide())
        transform.transforms.append(transforms.RandomErasing(0.1))
    return ImageFolder(folder, transform)


def parser(description, names=tuple(BATCH_SIZES)):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--workloads", nargs="+", choices=names, default=list(names))
    options.add_argument("--images", type=int, default=2000, help="how many JPEGs eval and train have")
    options.add_argument("--photos", type=Path, nargs="+", help="large photographs to cut the JPEGs from")
    return options


def write_folder(folder, options):
    if set(options.workloads) != {"small"}:
        write_jpegs(Path(folder), options.images, _cutter(options.photos) if options.photos else clouds)
    if {"segmentation", "albumentations-mask"} & set(options.workloads):
        write_masks(folder)


def _cutter(paths):
    photos = [Image.open(path).convert("RGB") for path in paths]

    def cut(random, size):
        photo = photos[random.integers(len(photos))]
        zoom = random.uniform(0.4, 1) * min(photo.width / size[0], photo.height / size[1])
        width, height = size[0] * zoom, size[1] * zoom
        left, top = random.uniform(0, photo.width - width), random.uniform(0, photo.height - height)
        return photo.resize(size, box=(left, top, left + width, top + height), reducing_gap=2)

    return cut
