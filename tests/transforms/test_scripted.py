"""Promise 2 for the steps with many draws: torchvision is given, one by one, those that a rule made."""

import sys
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import CacheError, stochastic
from cachedata.kernels.reference.noise import uniform
from cachedata.transforms.batch_rng import BatchRNG, sample_keys
from cachedata.transforms.registry import bind
from cachedata.transforms.rule import NoRule
from cachedata.transforms.rules import policies
from cachedata.transforms.rules.warps import _swaps_sides
from cachedata.transforms.specs import spec_of
from tests.support.catalogue import SCRIPTED
from tests.support.common import Custom, Listed, assert_same, cache, loader
from tests.transforms import test_contract
from tests.transforms.test_contract import RAGGED, UNLIKELY, least_likely, levels_of, make_items
from tests.transforms.test_targets import SIZES, annotated, jointly, pairs

pytestmark = pytest.mark.usefixtures("one_thread", "one_probe")
launch, sets = test_contract.launch, test_contract.sets

MIXES, ELASTICS = (
    [case for case in SCRIPTED if case.name == name] for name in ("AugMix", "ElasticTransform")
)
KINDS = [(v1, "pil", 1), (v1, "chw", 3), (v2, "pil", 3), (v2, "typed", 3), (v2, "float", 3)]


def assert_alike(case, ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (type(one), getattr(one, "dtype", None)) == (type(other), getattr(other, "dtype", None))
        levels = 255e-5 if torch.is_tensor(one) and one.is_floating_point() else case.levels
        assert (abs(levels_of(one) - levels_of(other)) > levels).any(axis=0).mean() <= case.strays


def mixed_by_torchvision(step, item, weights, chains):
    """`chains` has a list of (the operation's number, its bin, whether it is negated) for each."""
    draws = {}

    def script():
        for chain in chains:
            if step.chain_depth <= 0:
                yield len(chain)
            for operation, draws["bin"], draws["negated"] in chain:
                yield operation

    def randint(*arguments, **options):
        if arguments[:1] in ((2,), (step.severity,)) and len(arguments) == 2:
            is_bin = "dtype" in options or isinstance(step, v2.AugMix)
            if is_bin and sys._getframe(1).f_code.co_name == "forward":
                return torch.tensor(draws["bin"])
            if arguments[0] == 2:
                return torch.tensor(draws["negated"])
        return torch.tensor(next(numbers))

    numbers, shares = script(), iter(weights)
    with patch.multiple(
        torch,
        randint=randint,
        rand=lambda size: torch.tensor(1.0 - draws["negated"]),
        _sample_dirichlet=lambda alphas: torch.tensor(next(shares)[None], dtype=torch.float32),
    ):
        return step(item)


@pytest.mark.parametrize(("module", "kind", "channels"), KINDS)
@pytest.mark.parametrize("case", MIXES, ids=["default", "other"])
def test_aug_mix(launch, sets, case, module, kind, channels):
    step = case._replace(arguments={"severity": 7, **case.arguments}).make(module)
    items, turns, weights = make_items(kind, channels, RAGGED * 2), [], []
    apply, dirichlet = policies._Operations.__call__, BatchRNG.dirichlet

    def spy(self, batch, names, bins, rng):
        numbers = [[*self.names].index(name) if name else -1 for name in names]
        turns.append(np.column_stack((numbers, bins, rng.chance(0.5))))
        apply(self, batch, names, bins, rng)

    keys = sample_keys(3, 0, np.arange(len(items)))
    with (
        patch.object(policies._Operations, "__call__", spy),
        patch.object(BatchRNG, "dirichlet", lambda *given: weights.append(dirichlet(*given)) or weights[-1]),
    ):
        first = launch(step, items, keys, sets[0])
    drawn = np.stack(turns, axis=1).reshape(len(items), step.mixture_width + 1, -1, 3)[:, 1:].tolist()
    expected = [
        mixed_by_torchvision(
            step, item, [w[:, n] for w in weights], [[t for t in c if t[0] >= 0] for c in own]
        )
        for n, (item, own) in enumerate(zip(items, drawn, strict=True))
    ]
    for ours in (first, *(launch(step, items, keys, kernels) for kernels in sets[1:])):
        assert_alike(case, ours, expected)


@pytest.mark.parametrize("alpha", [0.05, 1, 7])
def test_the_weights_of_a_mix_follow_dirichlets_distribution(alpha):
    shares = BatchRNG(sample_keys(1, 0, np.arange(8000)), 0).dirichlet(alpha, 3)
    np.testing.assert_allclose(shares.sum(axis=0), 1)
    # Below 0.999, since float64 cannot tell those near 1 apart.
    beta = stats.beta(alpha, 2 * alpha)
    for share in shares:
        assert stats.kstest(beta.cdf(share[share < 0.999]) / beta.cdf(0.999), "uniform").pvalue > UNLIKELY


elastic_as_today = pytest.mark.skipif(_swaps_sides(True), reason="it is not batched on this torchvision")


@pytest.mark.parametrize("module", [v1, v2])
def test_elastic_transform_shifts_each_axis_as_far_as_torchvision(module):
    step, places = (
        module.ElasticTransform(6.0, 0.0),
        torch.meshgrid(torch.arange(20.0), torch.arange(80.0), indexing="ij"),
    )
    image = torch.stack([*places, places[0]])
    torch.manual_seed(0)
    ours = cache(Listed([image] * 2, step)).__getitems__([0, 1])[0][0]
    shifts = [(each - image)[:2, 8:12, 20:60].abs().median(1).values.mean(1) for each in (ours, step(image))]
    torch.testing.assert_close(*shifts, rtol=0.5, atol=0)


def displaced_by_torchvision(step, keys, *inputs):
    height, width = v2.functional.get_size(inputs[0])
    planes = iter(uniform(torch.arange(2 * height * width), *map(int, keys)).view(2, 1, 1, height, width))
    with patch.object(torch, "rand", lambda *size: (next(planes) + 1) / 2):
        return step(*inputs)


@pytest.mark.parametrize(("module", "kind", "channels"), KINDS)
@pytest.mark.parametrize("case", ELASTICS, ids=["nearest", "bilinear", "unblurred"])
@elastic_as_today
def test_elastic_transform(launch, sets, case, module, kind, channels):
    step, items = case.make(module, 1 if kind == "float" else 255), make_items(kind, channels, RAGGED)
    keys = sample_keys(3, 0, np.arange(len(items)))
    noise = BatchRNG(keys, 0).noise_keys().T
    expected = [displaced_by_torchvision(step, *pair) for pair in zip(noise, items, strict=True)]
    for kernels in sets:
        assert_alike(case, launch(step, items, keys, kernels), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@elastic_as_today
def test_elastic_transform_moves_a_mask_as_torchvision_does(dtype):
    step, items = (
        v2.ElasticTransform(30.0, 2.0, fill={tv_tensors.Mask: 255, "others": 0}),
        pairs("typed", dtype),
    )
    cached, noise = cache(Custom(jointly, items, step)), np.arange(16).reshape(2, 8)
    with patch.object(BatchRNG, "noise_keys", lambda self: noise):
        samples = cached.__getitems__(range(8))
    for ours, keys, item in zip(samples, noise.T, items, strict=True):
        image, mask = displaced_by_torchvision(step, keys, *item)
        assert_same(ours[0], image, 1)
        assert (ours[1] != mask).float().mean() <= 0.005


@pytest.mark.parametrize("case", [*MIXES, ELASTICS[1], ELASTICS[2]], ids=lambda case: case.name)
def test_distribution_and_independence(launch, case):
    if case.name == "ElasticTransform" and _swaps_sides(True):
        pytest.skip("it is not batched on this torchvision")
    assert min(least_likely(launch, case.make(v2), case.make(v2))) > UNLIKELY


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(v2.AugMix(10), v2.AugMix(10, 1)), (v2.ElasticTransform(9.0, 1.0), v2.ElasticTransform(4.0, 1.0))],
)
def test_the_distribution_test_can_fail(launch, right, wrong):
    assert least_likely(launch, wrong, right)[0] < UNLIKELY


def test_a_sample_does_not_depend_on_the_rest_of_its_batch():
    steps = [v2.RandomApply([v2.AugMix()], 0.7), v2.RandomApply([v2.ElasticTransform(9.0, 1.0)], 0.7)]
    cached = cache(Listed(make_items("pil", 3, RAGGED[:1] * 24), v2.Compose([*steps, v2.ToImage()])))
    assert "per sample" not in str(cached.explain())
    whole, *others = (torch.cat([x for x, _ in loader(cached, size, seed=0)]) for size in (24, 5, 1))
    assert all(torch.equal(other, whole) for other in others)


def test_samples_that_skip_a_mix_stay_as_they_are(launch):
    items = make_items("chw", 3, RAGGED * 50)
    results = launch(v2.RandomApply([v2.AugMix()], 0.3), items, sample_keys(3, 0, np.arange(200)))
    assert 115 < sum(map(torch.equal, results, items)) < 165


def detection_items(format="XYXY", dtype=torch.float32):
    items = [annotated(*pair) for pair in enumerate(SIZES * 2)]
    for _, target in items:
        boxes = v2.functional.convert_bounding_box_format(target["boxes"], new_format=format)
        target["boxes"] = tv_tensors.wrap((boxes * 2).to(dtype), like=boxes)
        del target["whole"]
    return items


def cropped_by_torchvision(step, rng, *inputs):
    now = {"turn": -1}

    def randint(low, high, size):
        now["turn"] += 1
        now["seen"] = Counter()
        return torch.tensor(rng.of(now["turn"]).of("option").below(high))

    def rand(count):
        trial = sys._getframe(1).f_locals["_"]
        now["seen"][trial] += 1
        numbers = rng.of(now["turn"]).uniform(4 * step.trials).reshape(2, 2, -1)
        return torch.tensor(numbers[now["seen"][trial] - 1, :, trial], dtype=torch.float32).flip(0)

    with patch.multiple(torch, randint=randint, rand=rand):
        return step(*inputs)


@pytest.mark.parametrize(
    ("step", "format", "dtype"),
    [
        (v2.RandomIoUCrop(), "XYXY", torch.float32),
        (v2.RandomIoUCrop(0.2, 0.8, 0.9, 3, [0, 0.23, 0.47, 0.47, 1], 3), "XYWH", torch.int64),
    ],
)
def test_iou_crop(step, format, dtype):
    torch.manual_seed(0)
    items, generators, make = detection_items(format, dtype), [], BatchRNG
    cached = cache(Custom(jointly, items, step))
    assert "per sample" not in str(cached.explain())
    with patch(
        "cachedata.batching.field_batch.BatchRNG",
        lambda *given: generators.append(make(*given)) or make(*given),
    ):
        ours = [cached.__getitems__([n])[0] for n in range(len(items))]
    own = {(int(each.keys[0]), each.stream): each for each in generators}.values()
    theirs = [cropped_by_torchvision(step, rng, *item) for rng, item in zip(own, items, strict=True)]
    assert_same(ours, theirs, 1e-4)
    assert sum(one[0].shape != item[0].shape for one, item in zip(ours, items, strict=True)) > 3


def test_the_distribution_of_iou_crops():
    def features(samples):
        rows = [(*image.shape[1:], *target["boxes"].flatten().tolist()) for image, target in samples]
        return np.round(rows, 3).T

    image, target = detection_items()[3]
    dataset = Custom(jointly, [(image, {"boxes": target["boxes"]})], v2.RandomIoUCrop(trials=4))
    ours = next(iter(loader(cache(dataset), 900, sampler=[0] * 900, collate_fn=list, seed=0)))
    torch.manual_seed(0)
    for one, other in zip(features(ours), features([dataset[0] for _ in range(300)]), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > UNLIKELY


def test_an_iou_crop_in_containers_keeps_its_members_together():
    """The mask is the first box, painted."""
    mask = torch.zeros(40, 50, dtype=torch.uint8)
    mask[8:30, 10:35] = 1
    boxes = tv_tensors.BoundingBoxes([[10, 8, 35, 30]], format="XYXY", canvas_size=(40, 50))
    steps = v2.RandomOrder([v2.RandomHorizontalFlip(), v2.RandomIoUCrop(), v2.RandomZoomOut(0, (1.0, 1.5))])
    cached = cache(Custom(jointly, [(tv_tensors.Image(mask), tv_tensors.Mask(mask), boxes)], steps))
    assert "per sample" not in str(cached.explain())
    whole, apart = ([*loader(cached, n, sampler=[0] * 40, collate_fn=list, seed=0)] for n in (40, 1))
    assert_same(whole[0], [batch[0] for batch in apart])
    for image, mask, boxes in whole[0]:
        left, top, right, bottom = boxes[0].tolist()
        assert torch.equal(image[0], mask)
        assert mask.sum() == mask[top:bottom, left:right].sum() == (right - left) * (bottom - top) > 0


@pytest.mark.parametrize("names", [(), ("boxes", "whole")])
def test_an_iou_crop_needs_one_set_of_boxes(names):
    image, target = annotated(1, (20, 20))
    for given in (image, (image, [target[name] for name in names])):
        with pytest.raises(NoRule, match="one set of boxes"):
            bind(v2.RandomApply([v2.RandomIoUCrop()]), spec_of(given))


def test_an_image_too_small_for_the_blur_is_an_error():
    items = make_items("chw", 3, [(30, 30)] * 7 + [(9, 30)])
    with pytest.raises(CacheError, match=r"(?s)7.*ElasticTransform"):
        next(iter(loader(cache(Listed(items, stochastic(v2.ElasticTransform(9.0, 3.0)))), 8)))
