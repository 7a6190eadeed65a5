"""Promise 2 for timm's steps: its pixels for equal parameters, and its distribution."""

import random
from functools import wraps
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment, create_transform, random_erasing, transforms
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import stochastic
from cachedata.transforms.batch_rng import BatchRNG
from tests.support.catalogue import photo
from tests.support.common import (
    Custom,
    Listed,
    as_kind,
    assert_same,
    assert_same_samples,
    cache,
    loader,
    pictures,
)
from tests.transforms import test_contract
from tests.transforms.test_contract import RAGGED, UNLIKELY, least_likely, levels_of, make_items

pytestmark = pytest.mark.usefixtures("one_thread")
launch, sets = test_contract.launch, test_contract.sets

UNBATCHED = {"Desaturate", "GaussianBlur", "GaussianBlurRand"}
WARPS = "Rotate", "Shear", "Translate"
RECIPE = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25}


def only(name, magnitude, channels=3, **hparams):
    hparams = {"img_mean": (124, 116, 104)[:channels], "translate_const": 11, "magnitude_max": 15, **hparams}
    return auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, magnitude, hparams)], 1)


def compare(launch, sets, step, items, number, levels, strays=0):
    """Every draw on both sides is `number`."""
    with patch.object(BatchRNG, "uniform", lambda self, count: np.full((count, len(self.keys)), number)):
        results = [launch(step, items, np.arange(len(items), dtype=np.uint64), name) for name in sets]
    draws = {
        "random": lambda: number,
        "uniform": lambda low, high: low + (high - low) * number,
        "randint": lambda low, high: low + int((high - low + 1) * number),
        "choice": lambda options: options[int(len(options) * number)],
    }
    with patch.multiple(random, **draws):
        expected = [step(item.clone() if torch.is_tensor(item) else item) for item in items]
    for ours in results:
        for one, other in zip(ours, expected, strict=True):
            assert type(one) is type(other)
            assert (abs(levels_of(one) - levels_of(other)) > levels).any(axis=0).mean() <= strays


@pytest.mark.parametrize("name", sorted(set(auto_augment.NAME_TO_OP) - UNBATCHED))
def test_an_operations_pixels(launch, sets, name):
    warps = name.startswith(WARPS)
    for channels, magnitude, number in (
        (3, 0, 0.2),
        (3, 3.3, 0.2),
        (3, 9.1, 0.8),
        (1, 10, 0.3),
        (3, 14, 0.7),
    ):
        items = make_items("pil", channels, [*RAGGED, (1, 1), (2, 3)])
        compare(launch, sets, only(name, magnitude, channels), items, number, levels=warps)
        if warps:
            nearest = only(name, magnitude, channels, interpolation=Image.NEAREST)
            compare(launch, sets, nearest, items[:4], number, levels=0, strays=0.005)


@pytest.mark.parametrize("number", [0.01, 0.37, 0.62, 0.99])
def test_the_other_steps_pixels(launch, sets, number):
    items = make_items("pil", 3, [*RAGGED, (90, 9), (375, 500)])
    for mode, levels in (("nearest", 0), ("bilinear", 1), ("bicubic", 2), ("lanczos", 2), ("random", 2)):
        compare(
            launch,
            sets,
            transforms.RandomResizedCropAndInterpolation(19, interpolation=mode),
            items,
            number,
            levels,
        )
    for policy in ("v0", "original"):
        step = auto_augment.auto_augment_transform(
            policy, {"interpolation": Image.NEAREST, "translate_const": 9}
        )
        compare(launch, sets, step, items[:4], number, levels=0, strays=0.005)
    erasing = random_erasing.RandomErasing(0.7, max_count=3, device="cpu")
    compare(launch, sets, erasing, make_items("float", 3, RAGGED), number, levels=0)


class OnPictures:
    """The contract's distribution test gives a step byte tensors."""

    def __init__(self, step, kind):
        self.step, self.convert = (
            step,
            v1.ToPILImage() if kind == "pil" else v1.ConvertImageDtype(torch.float32),
        )

    def p_values(self, launch, reference=None):
        np.random.seed(0)
        ours = lambda step, items, keys: launch(step, [self.convert(items[0])] * len(items), keys)  # noqa: E731
        return least_likely(ours, self.step, lambda image: (reference or self.step)(self.convert(image)))


def rand(config):
    return auto_augment.rand_augment_transform(config, {"img_mean": (124, 116, 104)})


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (transforms.RandomResizedCropAndInterpolation(12, interpolation="random"), "pil"),
        (rand("rand-m9-mstd0.5-inc1"), "pil"),
        (rand("rand-m7-n3-p0.9-mstd101"), "pil"),
        (rand("rand-m5-mstd4-tweights"), "pil"),
        (only("Brightness", 5, magnitude_std=2), "pil"),
        (only("Brightness", 9, magnitude_std=float("inf")), "pil"),
        (auto_augment.auto_augment_transform("originalr-mstd0.5", {"translate_const": 5}), "pil"),
        (random_erasing.RandomErasing(0.6, device="cpu"), "float"),
        (random_erasing.RandomErasing(0.9, mode="pixel", max_count=3, device="cpu"), "float"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_distribution_and_independence(launch, step, kind):
    assert min(OnPictures(step, kind).p_values(launch)) > UNLIKELY


def test_the_distribution_test_can_fail(launch):
    narrow, wide = (only("Brightness", 5, magnitude_std=deviation) for deviation in (1, 2))
    assert OnPictures(narrow, "pil").p_values(launch, wide)[0] < UNLIKELY


def test_weighted_operations_are_drawn_without_replacement(launch):
    ops = [auto_augment.AugmentOp(name, 1, 0) for name in ("Invert", "ShearX", "ShearY")]
    step, picture = (
        auto_augment.RandAugment(ops, 2, np.array([0.6, 0.3, 0.1])),
        as_kind(photo(4, 4, 3, 0), "pil"),
    )
    results = launch(step, [picture] * 4000, np.arange(4000, dtype=np.uint64) * 0x9E3779B97F4A7C15)
    unchanged = np.mean([result.tobytes() == picture.tobytes() for result in results])
    assert unchanged == pytest.approx(0.3 * 0.1 / 0.7 + 0.1 * 0.3 / 0.9, abs=0.015)


@pytest.mark.parametrize("settings", [RECIPE, {"interpolation": "random", "use_prefetcher": True}])
def test_a_recipe_is_batched_whole(settings):
    dataset = Listed(pictures(12, (40, 50)), create_transform(16, is_training=True, **settings))
    cached = cache(dataset)
    assert "per sample" not in str(cached.explain())
    assert_same_samples(cached, dataset)
    batches = loader(cached, 12)
    (first, _), (second, _) = *batches, *batches
    assert (first.shape[1:], first.dtype) == (dataset[0][0].shape, dataset[0][0].dtype)
    assert not any(map(torch.equal, first, second))


def test_a_change_of_magnitude_between_epochs_takes_effect():
    step, items = only("Posterize", 10), pictures()
    batches = loader(cache(Listed(items, v1.Compose([step, v1.PILToTensor()]))), 12)
    for magnitude in (10, 3):
        step.ops[0].magnitude = magnitude
        assert_same(next(iter(batches))[0], torch.stack([v1.PILToTensor()(step(item)) for item in items]))


def reason(step, items):
    line = str(cache(Listed(items, stochastic(step))).explain()).splitlines()[2]
    assert "per sample" in line
    return line


def test_what_the_rules_do_not_cover_runs_as_written():
    assert "GaussianBlur" in reason(only("GaussianBlur", 5), pictures())
    assert "channels" in reason(only("SolarizeAdd", 5), pictures(channels=4))
    assert "mode='rand'" in reason(
        random_erasing.RandomErasing(mode="rand", device="cpu"), pictures(kind="float")
    )
    own = only("Invert", 5)
    own.ops[0].aug_fn = lambda image, **_: image
    assert "Invert" in reason(own, pictures())


def test_patched_code_runs_as_written(monkeypatch):
    monkeypatch.setattr(auto_augment, "_randomly_negate", wraps(auto_augment._randomly_negate)(lambda v: v))
    assert "not a version" in reason(only("Rotate", 5), pictures())


def test_a_step_is_never_given_an_image_with_its_mask():
    items = [(image, tv_tensors.Mask(torch.ones(12, 14))) for image in pictures()]
    steps = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomApply([transforms.MaybePILToTensor()], 0)])
    cached = cache(Custom(lambda self, index: self.transform(*self.items[index]), items, steps))
    assert "more than an image" in str(cached.explain())
