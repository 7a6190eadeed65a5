"""Every batched transform in several settings, and a way to give it and torchvision equal parameters."""

import random
import zlib
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2

from cachedata.transforms.batch_rng import BatchRNG

BILINEAR, NEAREST = InterpolationMode.BILINEAR, InterpolationMode.NEAREST
BICUBIC = InterpolationMode.BICUBIC


class Case(NamedTuple):
    name: str
    #: The arguments, or a function from the module and the value of white to them.
    arguments: object = {}
    #: How many grey levels a result may be off by, and what share of pixels may be off by more.
    levels: int = 0
    strays: float = 0

    def make(self, module, white=255):
        arguments = self.arguments(module, white) if callable(self.arguments) else self.arguments
        return getattr(module, self.name)(**arguments)

    @property
    def modules(self):
        return [module for module in (v1, v2) if hasattr(module, self.name)]


def warps(name, *settings):
    return [
        Case(
            name, lambda m, white, s=s, mode=mode: {"fill": white * 0.603, "interpolation": mode, **s}, *slack
        )
        for s in settings
        for mode, slack in ((NEAREST, (0, 0.005)), (BILINEAR, (1, 0.001)))
    ]


def children(module, white):
    return [
        module.RandomSolarize(white / 2, 0.7),
        module.Compose([module.RandomHorizontalFlip(0.8), module.ColorJitter(0.5)]),
        module.RandomRotation((10, 70)),
    ]


def movers(module, white):
    return [module.CenterCrop(9), module.Pad((1, 2)), module.Resize((11, 13), NEAREST)]


CASES = [
    Case("RandomHorizontalFlip", {"p": 0.3}),
    Case("RandomVerticalFlip", {"p": 0.8}),
    Case("CenterCrop", {"size": (9, 40)}),
    Case("Pad", {"padding": (1, 2, 3, 4), "fill": 1}),
    Case("RandomCrop", {"size": 12, "padding": 3, "padding_mode": "reflect"}),
    Case("RandomZoomOut", {"fill": 1, "side_range": (1.2, 2), "p": 0.7}),
    Case("Resize", {"size": 11}, 1),
    Case("RandomResizedCrop", {"size": 12}, 1),
    Case("RandomResize", {"min_size": 8, "max_size": 20}, 1),
    Case("RandomShortestSize", {"min_size": [8, 12, 20], "max_size": 22}, 1),
    Case("ScaleJitter", {"target_size": (20, 14), "scale_range": (0.5, 1.5)}, 1),
    *(
        Case(name)
        for name in ("ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToPILImage", "Identity")
    ),
    Case("ConvertImageDtype", {"dtype": torch.float32}),
    Case("ToDtype", {"dtype": torch.uint8, "scale": True}),
    Case("Normalize", {"mean": [0.4], "std": [0.3]}),
    Case("ColorJitter", {"brightness": 0.4, "contrast": 0.6, "saturation": (0, 2)}),
    Case("ColorJitter", {"hue": 0.5}, 1),
    # A rare last bit of a tensor's hue is a level, which the operations after it can magnify.
    Case(
        "ColorJitter", {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5, "hue": (-0.1, 0.2)}, 1, 0.002
    ),
    Case("RandomPhotometricDistort", {"p": 0.7, "saturation": (0.4, 1.4)}, 1, 0.002),
    Case("RandomChannelPermutation"),
    Case("Grayscale"),
    Case("Grayscale", {"num_output_channels": 3}),
    Case("RandomGrayscale", {"p": 0.3}),
    Case("RGB"),
    Case("RandomInvert", {"p": 0.7}),
    Case("RandomPosterize", {"bits": 3, "p": 0.6}),
    Case("RandomSolarize", lambda m, white: {"threshold": white * 0.55, "p": 0.8}),
    Case("RandomAutocontrast", {"p": 0.7}),
    Case("RandomEqualize", {"p": 0.7}),
    Case("RandomAdjustSharpness", {"sharpness_factor": 2.3, "p": 0.7}),
    Case("RandomAdjustSharpness", {"sharpness_factor": 0.2}),
    Case("GaussianBlur", {"kernel_size": (3, 9)}, 1),
    Case("GaussianBlur", {"kernel_size": 23, "sigma": (0.1, 5)}, 1),
    Case("GaussianNoise", {"mean": 0.3, "sigma": 0}),
    Case("GaussianNoise", {"mean": -0.2, "sigma": 0, "clip": False}),
    Case("RandomErasing", {"p": 0.7}),
    Case("RandomErasing", {"p": 0.9, "scale": (0.3, 0.9), "ratio": (0.2, 2), "value": 7.5}),
    Case("RandomErasing", {"value": (1, 2, 3)}),
    *warps("RandomRotation", {"degrees": 170}, {"degrees": (10, 80), "center": (3, 7), "expand": True}),
    *warps("RandomRotation", {"degrees": 180, "expand": True}, {"degrees": (90, 90), "expand": True}),
    *warps(
        "RandomAffine",
        {"degrees": 30, "translate": (0.1, 0.3), "scale": (0.7, 1.5), "shear": (-20, 5, 0, 15)},
    ),
    *warps("RandomAffine", {"degrees": 0, "shear": 25, "center": (2, 9), "fill": 0}),
    *warps("RandomAffine", {"degrees": 0, "translate": (0.3, 0.2), "scale": (0.5, 2)}),
    *warps("RandomPerspective", {"distortion_scale": 0.6, "p": 0.8}),
    Case("TrivialAugmentWide", {}, 0, 0.005),
    Case(
        "TrivialAugmentWide",
        lambda m, w: {"interpolation": BILINEAR, "num_magnitude_bins": 7, "fill": w},
        1,
        0.001,
    ),
    Case("TrivialAugmentWide", {"interpolation": BILINEAR}, 1, 0.001),
    Case("RandAugment", {}, 0, 0.005),
    Case("RandAugment", lambda m, white: {"num_ops": 3, "magnitude": 20, "fill": white / 5}, 0, 0.005),
    *(Case("AutoAugment", {"policy": policy}, 0, 0.005) for policy in AutoAugmentPolicy),
    Case("Compose", lambda *given: {"transforms": children(*given)}, 0, 0.005),
    Case("RandomApply", lambda *given: {"transforms": children(*given), "p": 0.9}, 0, 0.005),
    Case("RandomApply", lambda *given: {"transforms": movers(*given), "p": 0.4}),
    Case("RandomChoice", lambda *given: {"transforms": children(*given), "p": [3, 1, 2]}, 0, 0.005),
    Case("RandomChoice", lambda *given: {"transforms": movers(*given)}),
    Case("RandomOrder", lambda *given: {"transforms": children(*given)}, 0, 0.005),
    Case("RandomOrder", lambda *given: {"transforms": movers(*given)}),
]
#: These draw in ways that `Numbers` cannot match, so test_scripted.py compares their pixels.
SCRIPTED = [
    Case("AugMix", {}, 1, 0.01),
    Case(
        "AugMix",
        {"severity": 9, "mixture_width": 2, "chain_depth": 2, "alpha": 0.3, "all_ops": False},
        1,
        0.01,
    ),
    *warps("ElasticTransform", {"alpha": (20.0, 9.0), "sigma": (1.6, 0.8)}),
    Case("ElasticTransform", {"alpha": 3.0, "sigma": 0.0}, 1),
]
#: These need boxes or key points, and are in test_targets.py.
BY_POINTS = (
    "RandomIoUCrop",
    "ClampBoundingBoxes",
    "ClampKeyPoints",
    "ConvertBoundingBoxFormat",
    "SetClampingMode",
)


def photo(height, width, channels, seed):
    """Noise on slopes, short of the full range, with a grey patch: no colour operation leaves it as it is."""
    return _photo(height, width, channels, seed).copy()


@cache
def _photo(height, width, channels, seed):
    generator = np.random.default_rng(seed)
    slopes = np.stack(np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j], -1) @ generator.random((2, channels))
    values = 15 + 70 * slopes + generator.integers(0, 90, (height, width, channels))
    values[: height // 4, : width // 3] = values[: height // 4, : width // 3, :1]
    return values.astype(np.uint8)


@cache
def _number(key):
    return (np.random.default_rng(zlib.crc32(key.encode())).integers(4096) + 0.37) / 4096


class Numbers:
    """The number in [0, 1) behind a sample's draw. With `varied`, it depends on the draw's range too.

    Draws are matched by their range because the two sides make them in different orders.
    """

    def __init__(self, varied):
        self.varied = varied

    def __call__(self, sample, *range):
        key = [sample, *(round(float(end), 3) + 0.0 for end in range if self.varied)]
        return _number(repr(key))

    def order(self, sample, count):
        return np.random.default_rng(sample).permutation(count)

    def each(self, rng, *range):
        ends = np.broadcast_arrays(*range, rng.keys)[:-1]
        return np.array([self(*row) for row in zip(rng.keys.tolist(), *ends, strict=True)])

    def ours(self):
        """The key of a sample must be its number."""

        def between(rng, low, high):
            return np.float32(low + (high - low) * self.each(rng, low, high)).astype(float)

        return patch.multiple(
            BatchRNG,
            uniform=lambda rng, count: np.tile(self.each(rng), (count, 1)),
            between=between,
            below=lambda rng, count: (self.each(rng, count) * count).astype(np.int64),
            order=lambda rng, count: np.transpose([self.order(key, count) for key in rng.keys.tolist()]),
        )

    @contextmanager
    def theirs(self, step):
        """Gives a function that runs the step on a sample's number and its arguments."""
        now = 0

        def randint(*arguments, size=None, dtype=None):
            *ends, size = arguments if size is None else (*arguments, size)
            low, high = (0, *ends)[-2:]
            if high == 2 and "Augment" in type(step).__name__:  # The sign, which v2 draws with `rand`.
                return torch.full(size, int((self(now) < 0.5) != isinstance(step, v1.AutoAugment)))
            return torch.full(size, low + int(self(now, high - low) * (high - low)))

        def pick(weights):
            return int(np.searchsorted(np.cumsum(weights) / np.sum(weights), self(now)))

        def run(sample, *arguments):
            nonlocal now
            now = sample
            return step(*arguments)

        fakes = {
            (torch, "rand"): lambda size: torch.full((size,) if type(size) is int else size, self(now)),
            (torch, "randint"): randint,
            (torch, "randperm"): lambda count: torch.from_numpy(self.order(now, count)),
            (torch, "multinomial"): lambda weights, count: pick(weights.tolist()),
            (torch.Tensor, "uniform_"): lambda out, a, b: out.fill_(a + (b - a) * self(now, a, b)),
            (random, "shuffle"): lambda order: order.__init__(self.order(now, len(order))),
            (random, "choices"): lambda items, weights: [items[pick(weights or [1] * len(items))]],
        }
        with ExitStack() as stack:
            for (owner, name), fake in fakes.items():
                stack.enter_context(patch.object(owner, name, fake))
            yield run


def numbers_for(step):
    """Rules that make all their attempts in one draw cannot be matched by range."""
    return Numbers(
        not any(name in repr(step) for name in ("RandomCrop", "RandomResizedCrop", "RandomErasing"))
    )
