"""A transform for each primitive, and made-up data for it.

Ranges are of one value, so that the batched step and torchvision's get equal parameters.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from ...introspect.marks import stochastic
from ..bench.workloads import clouds, train_transform, with_tail
from .opencv_steps import Resized, Turned, Warped
from .pil_steps import Filtered, LookedUp
from .tensor_steps import Displaced, Mixed

_NEAREST, _BILINEAR, _BICUBIC = map(InterpolationMode, ("nearest", "bilinear", "bicubic"))
_COUNT, _HEIGHT, _WIDTH = 6, 61, 75


class Samples(Dataset[Any]):
    """A dataset whose items, each the arguments of the transform, repeat until there are `count`."""

    def __init__(self, items: list[tuple[Any, ...]], transform: Any, count: int) -> None:
        self.items, self.transform, self.count = items, transform, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(*self.items[index % len(self.items)]), index


def _pictures(count: int, height: int, width: int) -> list[Image.Image]:
    return [clouds(np.random.default_rng(seed), (width, height)) for seed in range(count)]


class Primitive(NamedTuple):
    name: str
    #: "PIL", "uint8", "float32", or "mask" for a uint8 tensor with its mask.
    input: str
    steps: list[Any]
    #: How many grey levels it may be off by, and what share of its values by more.
    levels: int = 0
    outliers: float = 0
    #: For a step that cannot be given equal parameters: torchvision's result, from the inputs and ours.
    expected: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None

    @property
    def library(self) -> str:
        """The library that it is compared with."""
        own = {"cachedata.cli.check.pil_steps": "Pillow", "cachedata.cli.check.opencv_steps": "OpenCV"}
        return own.get(type(self.steps[0]).__module__, "torchvision")

    def items(self) -> list[tuple[Any, ...]]:
        pictures = _pictures(_COUNT, _HEIGHT, _WIDTH)
        if self.input == "PIL":
            return [(picture,) for picture in pictures]
        tensors = [v2.functional.pil_to_tensor(picture).contiguous() for picture in pictures]
        if self.input == "mask":
            return [(tv_tensors.Image(tensor), tv_tensors.Mask(tensor[0] // 12)) for tensor in tensors]
        return [(tensor / 255 if self.input == "float32" else tensor,) for tensor in tensors]

    def dataset(self) -> Samples:
        last = [v2.PILToTensor()] if self.input == "PIL" else []
        return Samples(self.items(), stochastic(v2.Compose([*self.steps, *last])), _COUNT)


def _erased_alike(inputs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    def erased(image: torch.Tensor, changed: torch.Tensor) -> torch.Tensor:
        positions = changed.any(0).nonzero()
        (top, left), (bottom, right) = positions.amin(0).tolist(), (positions.amax(0) + 1).tolist()
        return v2.functional.erase(image, top, left, bottom - top, right - left, torch.tensor(2.0))

    return torch.stack([*map(erased, inputs, ours != inputs)])


def _noise_of_equal_rank(inputs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    """Add torchvision's noise in the order of ours. The two then agree if their distributions do."""
    noise = (v2.functional.gaussian_noise(inputs, 0.1, 0.03, clip=False) - inputs).flatten().sort().values
    return inputs + noise[(ours - inputs).flatten().argsort().argsort()].view_as(inputs)


def primitives() -> list[Primitive]:
    tail = [v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))]
    flips = [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)]
    colours = [
        ("brightness", v2.ColorJitter(brightness=(1.3, 1.3)), 1),
        ("contrast", v2.ColorJitter(contrast=(1.4, 1.4)), 1),
        ("saturation", v2.ColorJitter(saturation=(0.6, 0.6)), 1),
        ("grey", v2.Grayscale(), 0),
        ("posterize", v2.RandomPosterize(3, 1), 0),
        ("autocontrast", v2.RandomAutocontrast(1), 0),
        ("equalize", v2.RandomEqualize(1), 0),
        ("sharpen", v2.RandomAdjustSharpness(1.7, 1), 1),
        ("blur", v2.GaussianBlur(9, (1.3, 1.3)), 1),
    ]
    affine = v2.RandomAffine((10, 10), shear=(8, 8), interpolation=_BILINEAR, fill=0.5)
    to_long = v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None})
    return [
        Primitive("crop, flip, normalize", "uint8", [v2.CenterCrop((40, 50)), *flips, *tail]),
        Primitive("pad", "PIL", [v2.Pad((1, 2, 3, 4), (9, 8, 7))]),
        Primitive("mirrored pad", "uint8", [v2.Pad(5, padding_mode="reflect")]),
        Primitive("nearest resize", "PIL", [v2.Resize((37, 90), _NEAREST)]),
        Primitive("bilinear resize", "PIL", [v2.Resize((37, 90))], 1),
        Primitive("bicubic resize", "PIL", [v2.Resize((37, 90), _BICUBIC)], 2),
        *(
            Primitive(f"{name} resize", "PIL", [v2.Resize((37, 90), InterpolationMode(name))], levels)
            for name, levels in (("lanczos", 2), ("box", 1), ("hamming", 1))
        ),
        Primitive("bilinear resize", "float32", [v2.Resize((37, 90))]),
        *(
            Primitive(name, input, [step], levels)
            for input in ("PIL", "float32")
            for name, step, levels in colours
        ),
        Primitive("box blur", "PIL", [Filtered()]),
        Primitive("table", "PIL", [LookedUp()]),
        Primitive("solarize", "PIL", [v2.RandomSolarize(120, 1)]),
        Primitive("hue", "PIL", [v2.ColorJitter(hue=(0.2, 0.2))], 1),
        Primitive("hue", "uint8", [v2.ColorJitter(hue=(0.2, 0.2))], 1),
        Primitive("nearest warp", "PIL", [v2.RandomRotation((25, 25), fill=99)], 0, 0.005),
        Primitive("bilinear warp", "PIL", [v2.RandomRotation((25, 25), _BILINEAR)], 1, 0.001),
        Primitive("bicubic warp", "PIL", [v2.RandomRotation((25, 25), _BICUBIC)], 2, 0.001),
        Primitive("bilinear warp", "float32", [affine]),
        Primitive("elastic warp", "uint8", [Displaced()], 1),
        Primitive("blend", "uint8", [Mixed()], 1),
        Primitive("erase", "float32", [v2.RandomErasing(1, value=2.0)], expected=_erased_alike),
        Primitive("noise", "float32", [v2.GaussianNoise(0.1, 0.03, False)], 1, 0.005, _noise_of_equal_rank),
        Primitive("nearest resize", "mask", [v2.Resize((37, 90), _NEAREST), to_long]),
        Primitive("nearest warp", "mask", [v2.RandomRotation((25, 25)), to_long], 0, 0.005),
        *(_opencvs() if find_spec("cv2") else ()),
    ]


def _opencvs() -> list[Primitive]:
    resizes = [
        Primitive(f"OpenCV's {name} resize", "PIL", [Resized(number)], min(number, 1))
        for number, name in enumerate(("nearest", "linear", "cubic", "area"))
    ]
    return [
        *resizes,
        Primitive("OpenCV's warp", "PIL", [Warped()], 1),
        Primitive("OpenCV's hue", "PIL", [Turned()], 1),
    ]


def workloads() -> dict[str, tuple[Samples, int]]:
    """Return smaller versions of the benchmarks' workloads, each with its batch size."""
    small = with_tail(v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip())
    heavy = train_transform()
    heavy.transforms.insert(2, v1.TrivialAugmentWide())
    heavy.transforms.append(v1.RandomErasing(0.1))
    photos = [(picture,) for picture in _pictures(8, 375, 500)]
    return {
        "small": (Samples([(picture,) for picture in _pictures(64, 32, 32)], small, 8192), 256),
        "eval": (Samples(photos, with_tail(v1.Resize(256), v1.CenterCrop(224)), 256), 64),
        "train": (Samples(photos, train_transform(), 256), 64),
        "heavy": (Samples(photos, heavy, 256), 64),
    }
