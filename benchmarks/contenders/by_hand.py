"""What a practised user writes with torch alone: uint8 tensors in memory, and output buffers that are reused.

Images of many sizes cannot be resized in one call, so train and heavy loop over the batch, on ATen's fastest
path: uint8, channels last.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad
from torchvision.transforms import v2

from .common import CORES, Setting, normalize_into

DIFFERS = dict.fromkeys(("small", "eval", "train", "heavy"), "Later batches overwrite earlier ones.")


def settings(data):
    fill = {"small": _small, "eval": _eval}.get(data.name, _each)(data)
    buffers = [torch.zeros(data.batch_size, 3, data.side, data.side) for _ in range(CORES + 2)]

    def make(number, indices):
        out, indices = buffers[number % len(buffers)], torch.from_numpy(indices)
        fill(out, indices)
        return out, indices

    def in_turn(batches):
        torch.set_num_threads(CORES)
        return map(make, range(batches), data.order(batches))

    def side_by_side(batches):
        torch.set_num_threads(1)
        with ThreadPoolExecutor(CORES) as pool:
            ahead = deque()
            for work in enumerate(data.order(batches)):
                ahead.append(pool.submit(make, *work))
                if len(ahead) > CORES:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    yield Setting("torch's threads", in_turn)
    yield Setting("a batch on each thread", side_by_side, CORES)


def _small(data):
    padded = pad(torch.from_numpy(data.images).permute(0, 3, 1, 2), [4] * 4).contiguous()
    windows = torch.stack([padded, padded.flip(3)]).unfold(3, 32, 1).unfold(4, 32, 1)

    def fill(out, indices):
        flips, (tops, lefts) = torch.randint(2, indices.shape), torch.randint(9, (2, len(indices)))
        normalize_into(out, windows[flips, indices, :, tops, lefts])

    return fill


def _eval(data):
    images = torch.from_numpy(np.stack(data.images)).permute(0, 3, 1, 2).contiguous()

    def fill(out, indices):
        # A few at a time, so that the second pass finds them in the processor's cache.
        for part, some in zip(out.split(2), indices.split(2), strict=True):
            normalize_into(part, images.index_select(0, some))

    return fill


def _each(data):
    images = [torch.from_numpy(image).permute(2, 0, 1) for image in data.images]
    crop, policy, erase = (
        v2.RandomResizedCrop(224),
        v2.TrivialAugmentWide(),
        v2.RandomErasing(1, inplace=True),
    )
    resize, heavy = partial(v2.functional.resized_crop_image, size=[224, 224]), data.name == "heavy"

    def fill(out, indices):
        for row, index, (flip, erased) in zip(
            out, indices.tolist(), np.random.rand(len(out), 2), strict=True
        ):
            image = resize(images[index], **crop.make_params([images[index]]))
            image = image.flip(2) if flip < 0.5 else image
            normalize_into(row, policy(image) if heavy else image)
            if heavy and erased < 0.1:
                erase(row)

    return fill
