"""TurboLoader on a TAR of the JPEG files, with its fused crop and flip."""

import functools
import tarfile

import torch
import turboloader

from .common import CORES, Setting

DIFFERS = {"train": "Its fastest resize is not antialiased."}


def settings(data):
    file = data.folder / "jpegs.tar"
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT, dereference=True) as archive:
        for index, (path, _) in enumerate(data.dataset.samples):
            archive.add(path, f"{index:08}.jpg")
    for ahead in (0, 4):
        loader = turboloader.DataLoader(
            str(file),
            batch_size=data.batch_size,
            num_workers=CORES,
            image_size=data.side,
            output_format="pytorch",
            transform=turboloader.ImageNetNormalize(),
            shuffle=True,
            train_aug=True,
            prefetch_batches=ahead,
        )
        yield Setting(f"prefetch_batches={ahead}", functools.partial(_epochs, loader))


def _epochs(loader, batches):
    for epoch in range(-(-batches // len(loader))):
        loader.set_epoch(epoch)
        for images, meta in loader:
            yield torch.from_numpy(images), meta["indices"]
