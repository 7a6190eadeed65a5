"""What a practised user writes with torch alone: uint8 tensors in memory, and output buffers that are reused.

Images of many sizes cannot be resized in one call, so train and heavy loop over the batch, on ATen's fastest
path: uint8, channels last.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.nn.functional import pad
from torchvision.transforms import v2

from .common import CORES, MEAN, STD, Setting, random_resized_crop

DIFFERS = dict.fromkeys(("small", "eval", "train", "heavy"), "Later batches overwrite earlier ones.")
_SCALE, _SHIFT = (torch.from_numpy(each).view(3, 1, 1) for each in (1 / STD, -MEAN / STD))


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


def _normalize_into(out, levels):
    """Apply ToTensor and Normalize to uint8 CHW or NCHW, without allocating."""
    return out.copy_(levels).mul_(_SCALE).add_(_SHIFT)


def _small(data):
    padded = pad(torch.from_numpy(data.images).permute(0, 3, 1, 2), [4] * 4).contiguous()
    windows = torch.stack([padded, padded.flip(3)]).unfold(3, 32, 1).unfold(4, 32, 1)

    def fill(out, indices):
        flips, (tops, lefts) = torch.randint(2, indices.shape), torch.randint(9, (2, len(indices)))
        _normalize_into(out, windows[flips, indices, :, tops, lefts])

    return fill


def _eval(data):
    images = torch.from_numpy(np.stack(data.images)).permute(0, 3, 1, 2).contiguous()

    def fill(out, indices):
        # A few at a time, so that the second pass finds them in the processor's cache.
        for part, some in zip(out.split(2), indices.split(2), strict=True):
            _normalize_into(part, images.index_select(0, some))

    return fill


def _each(data):
    images = [torch.from_numpy(image).permute(2, 0, 1) for image in data.images]
    policy, erase = v2.TrivialAugmentWide(), v2.RandomErasing(1, inplace=True)
    heavy = data.name == "heavy"

    def fill(out, indices):
        draws = np.random.rand(len(out), 2)
        for row, index, (flip, erased) in zip(out, indices.tolist(), draws, strict=True):
            image = random_resized_crop(images[index])
            image = image.flip(2) if flip < 0.5 else image
            _normalize_into(row, policy(image.contiguous()) if heavy else image)
            if heavy and erased < 0.1:
                erase(row)

    return fill
