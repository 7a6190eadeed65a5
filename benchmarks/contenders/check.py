"""The check that a contender really does the workload. A label is its sample's index."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from .common import MEAN, STD


class Wrong(Exception):
    pass


def check(data, images, labels):
    shape = data.batch_size, 3, data.side, data.side
    if type(images) is not torch.Tensor or (images.dtype, images.shape) != (torch.float32, shape):
        raise Wrong(f"it gave {images.dtype} {tuple(images.shape)}, not a float32 tensor of {shape}")
    indices = np.asarray(labels)
    if indices.shape != shape[:1] or not 0.25 < np.mean(np.diff(indices) > 0) < 0.75:
        raise Wrong("its samples are not shuffled")
    step = 1 if data.name == "small" else 4
    levels = images.numpy()[:64, :, ::step, ::step].transpose(0, 2, 3, 1) * STD + MEAN
    sources = [data.images[index] for index in indices[:64]]
    if not -1 < levels.min() < levels.max() < 256:
        raise Wrong("its pixels are not normalized images")
    if data.name == "small":
        _check_crops(levels[:16], sources[:16])
    elif data.name == "eval":
        if np.abs(levels - np.stack(sources)[:, ::step, ::step]).max() > 1.01:
            raise Wrong("its pixels are not torchvision's")
    else:
        _check_colours(levels, sources)


def _check_crops(levels, sources):
    draws = []
    for image, source in zip(np.rint(levels).astype(np.uint8), sources, strict=True):
        windows = sliding_window_view(np.pad(source, [(4, 4), (4, 4), (0, 0)]), image.shape)
        found = np.argwhere([(windows == view).all((2, 3, 4, 5)) for view in (image, image[:, ::-1])])
        if not len(found):
            raise Wrong("an image is not a padded crop of its sample")
        draws.append(found[0])
    if np.ptp(draws, axis=0).min() == 0:
        raise Wrong("its crops or flips do not vary within a batch")


def _check_colours(levels, sources):
    # A random crop has much the colour of its whole image, even after most of a policy's operations.
    ours, theirs = levels.mean((1, 2)), np.array([source[::8, ::8].mean((0, 1)) for source in sources])
    if np.corrcoef((ours - ours.mean(0)).ravel(), (theirs - theirs.mean(0)).ravel())[0, 1] < 0.3:
        raise Wrong("its images do not resemble their samples")
