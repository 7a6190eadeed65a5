"""Promise 2, parameters: what the batched steps draw, against what torchvision draws.

Each pixel of the test image holds its own coordinates, so an output's corners give its parameters away.
"""

import random

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from tests.support.common import Listed, cache, loader

pytestmark = pytest.mark.usefixtures("one_probe", "one_thread")

COUNT = 3000
UNLIKELY = 1e-4


def coordinates(height, width):
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([y + 1, x + 1]).to(torch.uint8)


def features(images):
    images = images.long()
    first, last = images[:, :, 0, 0], images[:, :, -1, -1]
    span = (last - first).abs() + 1
    filled = (images == 0).sum(dim=(1, 2, 3))
    return torch.column_stack(
        [first, last, span, span.prod(1), span[:, 0] / span[:, 1], first.diff(), filled]
    )


def ours(transform, image, epochs=1):
    batches = loader(cache(Listed([image], transform)), 500, sampler=[0] * COUNT, seed=0)
    return torch.cat([images for _ in range(epochs) for images, _ in batches])


def least_likely(transform, reference, image):
    torch.manual_seed(0)
    theirs = torch.stack([reference(image) for _ in range(COUNT // 3)])
    pairs = zip(features(ours(transform, image)).T, features(theirs).T, strict=True)
    return min(stats.ks_2samp(a, b, method="asymp").pvalue for a, b in pairs)


def resized_crop(module, **settings):
    return module.RandomResizedCrop(64, interpolation=InterpolationMode.NEAREST_EXACT, **settings)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda m: m.RandomCrop((8, 9)), (12, 20)),
        (lambda m: m.RandomCrop(8, padding=(1, 2, 3, 4)), (8, 8)),
        (lambda m: m.RandomCrop(10, pad_if_needed=True), (7, 14)),
        (lambda m: m.RandomHorizontalFlip(0.3), (4, 4)),
        (lambda m: m.RandomVerticalFlip(0.8), (4, 4)),
        (resized_crop, (45, 60)),
        (lambda m: resized_crop(m, scale=(0.5, 0.9), ratio=(0.3, 2)), (60, 40)),
        (lambda m: resized_crop(m, scale=(0.2, 1)), (9, 60)),  # Often falls back to the central box.
        (lambda m: resized_crop(m, scale=(0.9, 1)), (60, 9)),  # Always does.
    ],
)
def test_parameters_follow_torchvision(module, make, size):
    assert least_likely(make(module), make(module), coordinates(*size)) > UNLIKELY


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (v1.RandomHorizontalFlip(0.5), v1.RandomHorizontalFlip(0.6)),
        (v1.RandomCrop(38, padding=1), v1.RandomCrop(38, padding=2)),
        (resized_crop(v1), resized_crop(v1, scale=(0.2, 1))),
        (resized_crop(v1), resized_crop(v1, ratio=(0.6, 1.66))),
    ],
)
def test_the_comparison_notices_a_wrong_setting(one, other):
    assert least_likely(one, other, coordinates(40, 40)) < UNLIKELY


def test_draws_are_independent_across_steps_samples_and_epochs():
    steps = v1.Compose([v1.RandomCrop(2), v1.RandomHorizontalFlip(), v1.RandomVerticalFlip()])
    images = ours(steps, coordinates(5, 5), epochs=2).long()
    corner, flips = images.amin(dim=(2, 3)), images[:, :, 0, 0] > images[:, :, 1, 1]
    draws = torch.column_stack([corner, flips]).numpy()
    first = draws[:COUNT]
    columns = np.column_stack([first, draws[COUNT:], np.roll(first, 1, 0), np.roll(first, 500, 0)]).T
    for index, one in enumerate(columns[:4]):
        for other in columns[index + 1 :]:
            assert stats.chi2_contingency(stats.contingency.crosstab(one, other).count).pvalue > UNLIKELY


def test_python_steps_draw_for_each_sample_from_each_generator():
    def draw(_):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])

    draws = ours(draw, torch.zeros(1))
    assert all(stats.kstest(column, "uniform").pvalue > UNLIKELY for column in draws.T)
    assert (torch.corrcoef(draws.T) - torch.eye(3)).abs().max() < 0.08
