"""Promise 2 for the steps of lightly's and open_clip's own: pixels for equal parameters, and distribution."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision.transforms import v2

from cachedata import stochastic
from tests.support.catalogue import Numbers
from tests.support.common import Listed, assert_same, assert_same_samples, cache, loader
from tests.transforms import test_contract
from tests.transforms.test_contract import RAGGED, UNLIKELY, least_likely, levels_of, make_items

lightly, clip = pytest.importorskip("lightly.transforms"), pytest.importorskip("open_clip.transform")
ToTensor = lightly.torchvision_v2_compatibility.ToTensor
pytestmark = [
    pytest.mark.usefixtures("one_thread", "one_probe"),
    pytest.mark.filterwarnings("ignore:The function `to_tensor"),
]
launch, sets = test_contract.launch, test_contract.sets

#: Each with the kinds of input that its rule takes, and the share of pixels that may differ.
RANDOM = [
    (lightly.GaussianBlur(prob=0.7, sigmas=(0.1, 3)), ["pil"], 0),
    (lightly.RandomSolarization(0.7, 100), ["pil"], 0),
    (lightly.RandomRotate(0.7), ["pil", "chw"], 0.005),
    (lightly.RandomRotate(0.7, 33), ["pil", "chw"], 0.005),
    (lightly.rotation.RandomRotateDegrees(0.7, 40), ["pil", "chw"], 0.005),
    (clip.color_jitter(0.4, 0.5, 0.6, 0, 0.7), ["pil", "chw"], 0),
    (clip.gray_scale(0.7), ["pil", "chw"], 0),
]
CONSTANT = [
    (step, ["pil", "chw", "float"], 0)
    for step in (ToTensor(), lightly.RandomRotate(0), clip.MaybeConvertMode(), clip.MaybeToTensor())
]


def name(value):
    return type(value).__name__ if callable(value) else ""


def as_written(step, items):
    """The numbers of `Numbers(False)`, for Python's and numpy's generators too."""
    numbers = Numbers(False)
    with numbers.theirs(step) as call:
        for n, item in enumerate(items):
            u = float(numbers(n))
            draws = {"random_sample": lambda u=u: u, "uniform": lambda low, high, u=u: low + (high - low) * u}
            with patch.multiple(np.random, **draws), patch.object(random, "random", lambda u=u: u):
                yield call(n, item)


@pytest.mark.parametrize(("step", "kinds", "strays"), RANDOM + CONSTANT, ids=name)
def test_pixels(launch, sets, step, kinds, strays):
    for items in (make_items(kind, 3, RAGGED * 3) for kind in kinds):
        expected = [*as_written(step, items)]
        for kernels in sets:
            with Numbers(False).ours():
                results = launch(step, items, np.arange(len(items), dtype=np.uint64), kernels)
            for ours, theirs in zip(results, expected, strict=True):
                assert type(ours) is type(theirs)
                assert (levels_of(ours) != levels_of(theirs)).any(axis=0).mean() <= strays


@pytest.mark.parametrize("step", [step for step, *_ in RANDOM], ids=name)
def test_distribution_and_independence(launch, step):
    def on_pil(step, items, keys):
        return launch(step, [v2.functional.to_pil_image(items[0])] * len(items), keys)

    np.random.seed(0)
    assert min(least_likely(on_pil, step, lambda item: step(v2.functional.to_pil_image(item)))) > UNLIKELY


JITTER = {"color_jitter": (0.3, 0.3, 0.3, 0.1), "color_jitter_prob": 0.8, "gray_scale_prob": 0.2}


@pytest.mark.parametrize(
    "transform",
    [
        lightly.SimCLRTransform(16),
        lightly.DINOTransform(16, local_crop_size=8, n_local_views=2),
        lightly.MoCoV2Transform(16, rr_prob=0.5, rr_degrees=20),
        clip.image_transform(16, is_train=True, aug_cfg=JITTER),
        clip.image_transform(16, is_train=False),
    ],
    ids=name,
)
def test_a_recipe_is_batched_whole(transform):
    dataset = Listed(make_items("pil", 3, RAGGED * 2), transform)
    cached = cache(dataset)
    assert "per sample" not in str(cached.explain())
    assert cached.explain().nbytes < 4 * 3 * 16 * 16 * 8 or "draws" in str(cached.explain())
    assert_same_samples(cached, dataset)
    expected = default_collate([dataset[n] for n in range(8)])
    assert_same(next(iter(loader(cached, 8))), expected, np.inf)


def test_other_code_and_other_inputs_run_as_written(monkeypatch):
    def reason(step, kind="pil", channels=3):
        return str(cache(Listed(make_items(kind, channels, RAGGED), stochastic(step))).explain())

    swapped, conversion = clip.gray_scale(), ToTensor()
    swapped.transf, conversion.transform = torch.nn.Dropout(), v2.ToImage()
    assert "holds Dropout" in reason(swapped, "float")
    assert "other steps" in reason(conversion)
    assert "changes the image's mode" in reason(clip.MaybeConvertMode(), channels=1)
    assert "not a PIL image" in reason(lightly.GaussianBlur(), "chw")
    monkeypatch.setattr(lightly.GaussianBlur, "__call__", lambda self, image: image)
    assert "not a version" in reason(lightly.GaussianBlur())
