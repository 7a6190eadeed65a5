"""DALI's GPU operators, from JPEG files and from decoded images. Its output is taken without a copy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.pipeline import do_not_convert

from .common import CORES
from .dali import augmented

BATCH_SIZE, SIDE = 64, 224


def loaders(name, dataset, device):
    """Yield DALI's loaders for an ImageFolder, if the workload has a random resized crop."""
    if name not in ("train", "heavy", "timm"):
        return
    files = [file for file, _ in dataset.samples]
    with ThreadPoolExecutor(CORES) as pool:
        decoded = list(pool.map(lambda file: torch.from_numpy(np.array(dataset.loader(file))), files))

    def from_files():
        jpegs, _ = fn.readers.file(files=files, random_shuffle=True)
        return fn.decoders.image_random_crop(jpegs, device="mixed", random_area=(0.08, 1.0), num_attempts=10)

    def from_memory(images, location):
        @do_not_convert
        def source():
            return [images[index] for index in np.random.randint(len(images), size=BATCH_SIZE).tolist()]

        options = {"no_copy": True, "layout": "HWC", "dtype": types.UINT8, "device": location}
        return lambda: fn.external_source(source, batch=True, **options).gpu()

    host = from_memory([image.numpy() for image in decoded], "cpu")
    resident = from_memory([image.to(device) for image in decoded], "gpu")
    yield "DALI, decoded on the GPU", Loader(dataset, resident, name, device, cropped=False)
    yield "DALI, decoded on the host", Loader(dataset, host, name, device, cropped=False)
    yield "DALI, from JPEGs", Loader(dataset, from_files, name, device, cropped=True)


class Loader:
    """A loader for `samples_per_second`. The pipeline never ends, so an epoch has no start to pay for."""

    batch_size, pin_memory = BATCH_SIZE, False

    def __init__(self, dataset, read, name, device, cropped):
        @pipeline_def(enable_conditionals=name != "train")
        def graph():
            return augmented(read(), name, SIDE, "CHW", cropped)

        self.dataset = dataset
        self.pipeline = graph(batch_size=BATCH_SIZE, num_threads=CORES, device_id=device.index)
        self.pipeline.build()

    def __iter__(self):
        for _ in range(len(self.dataset) // BATCH_SIZE):
            yield self.pipeline.run()
