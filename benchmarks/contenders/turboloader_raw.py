"""TurboLoader on raw pixels in a mapped file, which is its fastest way on a CPU. It runs real epochs."""

import functools

import numpy as np
import torch
import turboloader
from PIL import Image
from turboloader.tbl import TblRawImageLoader

from .common import Setting, Unsupported

DIFFERS = {"train": "It needs one size, so images are stored at 256x256. Crops are not antialiased."}


def settings(data):
    if data.name not in ("eval", "train"):
        raise Unsupported("On raw pixels it has no padded crop and no TrivialAugment.")
    file, is_train = data.folder / f"{data.name}.tbl", data.name == "train"
    side = 256 if is_train else data.side
    writer = turboloader.TblWriterV2(str(file), enable_compression=False)
    for image in data.images:
        pixels = np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))
        writer.add_sample(pixels.tobytes(), turboloader.SampleFormat.RAW_U8, width=side, height=side)
    writer.finalize()
    steps = {"image_size": data.side, "train_aug": is_train, "hflip_prob": is_train / 2}
    for ahead, last in ((0, False), (2, False), (0, True), (2, True)):
        loader = TblRawImageLoader(file, data.batch_size, prefetch_batches=ahead, channels_last=last, **steps)
        yield Setting(f"prefetch_batches={ahead}, channels_last={last}", functools.partial(_epochs, loader))


def _epochs(loader, batches):
    for epoch in range(-(-batches // len(loader))):
        loader.set_epoch(epoch)
        for images, meta in loader:
            images = torch.from_numpy(images)
            yield images.permute(0, 3, 1, 2) if loader.channels_last else images, meta["indices"]
