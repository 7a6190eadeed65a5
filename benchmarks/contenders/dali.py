"""DALI's CPU operators, fed decoded images without a copy. Its output is taken without a copy too."""

from functools import partial

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug.rand_augment import rand_augment
from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

from .common import CORES, MEAN, STD, Setting

DIFFERS = {
    "heavy": "Its own TrivialAugment Wide. Erased boxes are drawn side by side, not by area and ratio."
}


def settings(data):
    images = data.images
    if data.name == "small":
        images = np.pad(images, [(0, 0), (4, 4), (4, 4), (0, 0)])
    for layout, depth in (("CHW", 1), ("CHW", 2), ("HWC", 2)):
        yield Setting(f"{layout} output, queue of {depth}", Epochs(data, images, layout, depth))


class Epochs:
    def __init__(self, data, images, layout, depth):
        self.data, self.images, self.layout, self.order = data, images, layout, None
        define = pipeline_def(enable_conditionals=data.name == "heavy")(_graph)
        options = {"batch_size": data.batch_size, "num_threads": CORES, "prefetch_queue_depth": depth}
        self.pipeline = define(self._source, data.name, data.side, layout, device_id=None, **options)
        self.pipeline.build()

    def _source(self, step):
        if step >= len(self.order):
            raise StopIteration  # So that nothing is fetched ahead for the next epoch.
        indices = self.order[step]
        return self.images[indices] if self.data.name == "small" else [self.images[i] for i in indices]

    def __call__(self, batches):
        self.order = self.data.order(batches)
        for indices in self.order:
            images = torch.from_dlpack(self.pipeline.run()[0].as_tensor())
            yield images if self.layout == "CHW" else images.permute(0, 3, 1, 2), torch.from_numpy(indices)
        try:
            self.pipeline.run()
        except StopIteration:
            self.pipeline.reset()


def _graph(source, name, side, layout):
    images = fn.external_source(source, batch=True, no_copy=True, layout="HWC", dtype=types.UINT8)
    return augmented(images, name, side, layout)


def augmented(images, name, side, layout, cropped=False):
    """Add a workload's steps, on the images' device. `cropped` says that the decoder has drawn the box."""
    interpolation = types.INTERP_CUBIC if name == "timm" else types.INTERP_LINEAR
    window = {} if name == "eval" else {"mirror": fn.random.coin_flip()}
    if name == "small":
        offset = partial(fn.random.uniform, values=[step / 8 for step in range(9)])
        window.update(crop=(side, side), crop_pos_x=offset(), crop_pos_y=offset())
    elif cropped:
        images = fn.resize(images, size=(side, side), interp_type=interpolation, antialias=True)
    elif name != "eval":
        images = fn.random_resized_crop(
            images, size=side, random_area=(0.08, 1.0), interp_type=interpolation, antialias=True
        )
    if name == "heavy":
        images = trivial_augment_wide(images, fill_value=0, interp_type=types.INTERP_NN)
    if name == "timm":  # timm skips half of its two operations. DALI has no bicubic warp.
        images = rand_augment(images, n=1, m=27, shape=(side, side), interp_type=types.INTERP_LINEAR)
    if name in ("heavy", "timm"):  # noqa: SIM102, since DALI traces the inner one
        if fn.random.coin_flip(probability=0.1 if name == "heavy" else 0.25, dtype=types.BOOL):
            size = fn.random.uniform(range=(0.14, 0.57), shape=2)
            corner = fn.random.uniform(range=(0, 1), shape=2) * (1 - size)
            images = fn.erase(images, anchor=corner, shape=size, normalized=True, fill_value=MEAN.tolist())
    return fn.crop_mirror_normalize(
        images, mean=MEAN.tolist(), std=STD.tolist(), dtype=types.FLOAT, output_layout=layout, **window
    )
