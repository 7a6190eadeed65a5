"""FFCV on raw pixels, or on JPEGs of a given quality, with its own compiled steps.

Its tuning guide advises os_cache=True for data that fits in memory. The other choice is slower here, and is
not tried, since each loader takes up to half a minute to compile.
"""

import functools

import numpy as np
from ffcv import transforms
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import Loader
from ffcv.writer import DatasetWriter

from .common import CORES, MEAN, STD, Setting, Unsupported

_REUSED = "Later batches overwrite earlier ones."
DIFFERS = {"small": _REUSED, "eval": _REUSED, "train": f"It resizes with OpenCV's area filter. {_REUSED}"}


def settings(data, quality=None):
    if data.name == "heavy":
        raise Unsupported("It has no TrivialAugment.")
    file = data.folder / f"{data.name}{quality or ''}.beton"
    if not file.exists():
        image = RGBImageField("jpg", jpeg_quality=quality) if quality else RGBImageField("raw")
        fields = {"image": image, "label": IntField()}
        writer = DatasetWriter(str(partial := file.with_suffix(".partial")), fields, num_workers=CORES)
        writer.from_indexed_dataset([(image, index) for index, image in enumerate(data.images)])
        partial.rename(file)
    loader = _loader(data, file)
    for ahead in (1, 3):
        yield Setting(f"batches_ahead={ahead}", functools.partial(_epoch, loader, data, ahead))


def _loader(data, file):
    steps = {
        "small": [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4)],
        "eval": [decoders.SimpleRGBImageDecoder()],
        "train": [decoders.RandomResizedCropRGBImageDecoder((224, 224))],
    }[data.name]
    if data.name != "eval":
        steps.append(transforms.RandomHorizontalFlip())
    steps += [
        transforms.NormalizeImage(MEAN, STD, np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    pipelines = {
        "image": steps,
        "label": [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze()],
    }
    loader = Loader(str(file), data.batch_size, CORES, os_cache=True, pipelines=pipelines)
    # FFCV takes new buffers in each epoch. These epochs are too short to hide their page faults.
    loader.graph.allocate_memory = functools.cache(loader.graph.allocate_memory)
    for _ in loader:  # Compiles, and maps the whole file.
        pass
    return loader


def _epoch(loader, data, ahead, batches):
    loader.batches_ahead = ahead
    # The loader reads its indices in turn, and these are shuffled.
    order = data.order(batches).ravel().astype(np.uint64)
    loader.traversal_order.indices = loader.first_traversal_order = order
    return loader
