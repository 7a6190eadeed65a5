"""Promise 2 for albumentations' steps: its results for equal draws, and its distribution."""

import os
import warnings
from functools import wraps
from types import SimpleNamespace
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import default_collate

from cachedata import CacheError, stochastic
from cachedata.kernels.runner import Runner
from cachedata.transforms.batch_rng import BatchRNG
from cachedata.transforms.rules.albumentations import arithmetic, binding, tested
from tests.support import gpus
from tests.support.catalogue import photo
from tests.support.common import Custom, assert_same, cache, forking, loader
from tests.transforms import test_contract
from tests.transforms.test_contract import SETS, UNLIKELY, least_likely

with patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):
    A = pytest.importorskip("albumentations")

pytestmark = pytest.mark.usefixtures("one_thread", "one_probe")
sets = test_contract.sets

NUMBERS = [0.0131, 0.2077, 0.3046, 0.4391, 0.5519, 0.6871, 0.8123, 0.9921]
SIZES = [(24, 31), (37, 20), (26, 26), (45, 52)] * 2
with warnings.catch_warnings(action="ignore"):  # It would rather have Affine used.
    SHIFT_SCALE_ROTATE = A.ShiftScaleRotate(border_mode=4, p=0.9)

#: Each step, with the levels by which its image may be off.
MOVES = [
    (A.NoOp(), 0),
    (A.HorizontalFlip(), 0),
    (A.VerticalFlip(p=0.7), 0),
    (A.Transpose(), 0),
    (A.RandomRotate90(p=0.95), 0),
    (A.D4(), 0),
    (A.RandomCrop(11, 15, p=0.8), 0),
    (A.RandomCrop(30, 27, True, "random", fill=(1, 2, 3), fill_mask=9), 0),
    (A.CenterCrop(29, 14, True, "top_right", 4), 0),
    (A.PadIfNeeded(40, 61, border_mode=2), 0),
    (A.PadIfNeeded(None, None, 16, 7, "bottom_left", 1), 0),
    (A.Resize(19, 40, 0), 0),
    (A.Resize(30, 25, 2, area_for_downscale="image"), 1),
    (A.RandomScale(0.5), 1),
    (A.LongestMaxSize([17, 50], interpolation=0), 0),
    (A.SmallestMaxSize(23, interpolation=3), 1),
    (A.RandomResizedCrop((16, 22)), 1),
    (A.RandomSizedCrop((9, 30), (16, 22), 1.3), 1),
    (A.Rotate(50, fill=77, fill_mask=3, p=0.9), 1),
    (SHIFT_SCALE_ROTATE, 1),
    (A.Affine({"x": (0.7, 1.3), "y": (1, 2)}, None, (-3, 5), (-9, 30), (-20, 10), border_mode=2, p=1), 1),
    (A.Affine((0.5, 1.4), (-0.2, 0.3), keep_ratio=True, balanced_scale=True, border_mode=1, p=1), 1),
    (A.CoarseDropout((1, 3), fill=(9, 8, 7), fill_mask=5, p=0.9), 0),
    (A.CoarseDropout((1, 2), (3, 8), (2, 60), p=1), 0),
    (A.OneOf([A.HorizontalFlip(p=0.2), A.Transpose(p=0.6), A.VerticalFlip(p=0)], 0.9), 0),
    (A.Sequential([A.RandomCrop(15, 17), A.Compose([A.VerticalFlip(p=0.3)], p=0.6)], 0.8), 0),
]
COLOURS = [
    (A.RandomBrightnessContrast(0.3, 0.5, p=0.9), 0),
    (A.RandomGamma(p=1), 0),
    (A.InvertImg(), 0),
    (A.Solarize((0.2, 0.9), p=1), 0),
    (A.RGBShift(10, 20, 50, p=1), 0),
    (A.HueSaturationValue(p=0.9), 1),
    (A.ToGray(), 0),
    (A.ColorJitter(0.5, 0, 0, 0, p=1), 0),
    (A.ColorJitter(0, 0.5, 0, 0, p=1), 1),
    (A.ColorJitter(0, 0, 0.5, 0, p=1), 1),
    (A.ColorJitter(0, 0, 0, 0.3, p=1), 1),
    (A.Blur(p=0.9), 1),
    (A.GaussianBlur(p=1), 1),
    (A.GaussianBlur((3, 7), p=1), 1),
    (A.Normalize(), 1e-5),
    # Under numpy 1, plain numbers give it float64, which is not batched.
    (A.Normalize(0.5, 0.25) if np.__version__ >= "2" else A.Normalize([0.5], [0.25]), 1e-5),
    (A.ToFloat(), 0),
    (A.ToTensorV2(), 0),
]
ONLY_DRAWN = [A.GaussNoise((0.02, 0.2), (-0.1, 0.1), p=0.8), A.ColorJitter(0.6, 0.6, 0.6, 0.2, p=0.9)]


def name(value):
    return type(value).__name__ if hasattr(value, "p") else ""


def call(self, index):
    return self.transform(**self.items[index])


def items_of(sizes=SIZES, **more):
    """Each of `more` is given a picture and its number."""
    pictures = [photo(*size, 3, n) for n, size in enumerate(sizes)]
    return [{"image": p} | {key: make(p, n) for key, make in more.items()} for n, p in enumerate(pictures)]


def classes(picture, number):
    return picture[..., 0] // 20


def by_library(compose, items):
    """Every draw for a sample is its one of NUMBERS."""
    for item, u in zip(items, NUMBERS, strict=False):

        def uniform(low, high, size=None, u=u):
            return low + (high - low) * (u if size is None else np.full(size, u))

        def choice(options, p=None, u=u):
            return options[int(len(options) * u)] if p is None else np.cumsum(p).searchsorted(u)

        def integers(low, high, size=None):
            return np.floor(uniform(low, high, size)).astype(int)

        draws = SimpleNamespace(uniform=uniform, choice=choice, integers=integers, shuffle=id)
        draws.random, draws.randint = lambda: uniform(0, 1), lambda low, high: int(integers(low, high + 1))
        compose.set_random_state(draws, draws)
        yield compose(**item)
    compose.set_random_seed(0)


def drawing_numbers():
    def uniform(self, count):
        return np.tile(np.take(NUMBERS, self.keys.astype(int)), (count, 1))

    return patch.object(BatchRNG, "uniform", uniform), patch(
        "cachedata.batching.batch.sample_keys", lambda key, position, indices: indices.astype(np.uint64)
    )


def compare(compose, items, levels=0, sets=("numba",), live=stochastic, python_steps=0):
    expected, cached = [*by_library(compose, items)], cache(Custom(call, items, live(compose)))
    assert str(cached.explain()).count("per sample") == python_steps, cached.explain()
    for variable, launch in map(SETS.get, sets):
        numbers, keys = drawing_numbers()
        with (
            patch.dict(os.environ, CACHEDATA_KERNELS=variable),
            patch.object(Runner, "launch", launch),
            numbers,
            keys,
        ):
            results = cached.__getitems__(range(len(items)))
        for ours, theirs in zip(results, expected, strict=True):
            assert_close(ours, theirs, levels)


def assert_close(ours, theirs, levels):
    assert [*ours] == [*theirs]
    for key, one in ours.items():
        other = theirs[key]
        assert type(one) is type(other)
        if key in ("bboxes", "keypoints"):
            assert np.shape(one) == np.shape(other)
            np.testing.assert_allclose(one, other, atol=1e-4)
        elif isinstance(one, np.ndarray | torch.Tensor):
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            errors = abs(np.asarray(one).astype(float) - np.asarray(other))
            # A mask follows a blended image by its nearest neighbours.
            assert (errors > 0).mean() <= 0.005 * (levels >= 1) if "mask" in key else errors.max() <= levels
        else:
            assert_same(one, other)


def test_every_rule_has_a_case_and_a_checksum():
    covered = {name(step) for step, _ in MOVES + COLOURS} | {*map(name, ONLY_DRAWN), "Compose"}
    assert covered == set(tested.CHECKSUMS) == {*binding._RULES, *binding._CONTAINERS}


@pytest.mark.parametrize(("step", "levels"), MOVES + COLOURS, ids=name)
def test_an_image_and_its_mask(sets, step, levels):
    compare(A.Compose([step]), items_of(mask=classes), levels, sets)


def annotated_items():
    def boxes(picture, number):
        return [[1.3 + 4 * n, 2 + n, 7.1 + 4 * n, 18] for n in range(number % 4)]

    return items_of(
        bboxes=boxes,
        names=lambda picture, number: [f"name {(number + n) % 7}" for n in range(number % 4)],
        keypoints=lambda picture, number: np.array([[3.0, 4.0, 30, 2], [12.5, 11.0, 200, 1]]),
    )


def annotated(steps):
    boxes = A.BboxParams("pascal_voc", ["names"], min_visibility=0.3)
    return A.Compose(steps, boxes, A.KeypointParams("xyas"))


@pytest.mark.parametrize(("step", "levels"), MOVES, ids=name)
def test_boxes_and_key_points(step, levels):
    compare(annotated([step]), annotated_items(), levels)


class Brighter(A.ImageOnlyTransform):
    def apply(self, img, **params):
        return img | 1


@pytest.mark.parametrize("python_steps", [0, 1])
def test_annotations_pass_from_cached_steps_to_batched_and_python_ones(python_steps):
    steps = [A.Resize(30, 40), A.RandomCrop(22, 33), *[Brighter(p=1)] * python_steps, A.D4(), A.ToTensorV2()]
    compare(annotated(steps), annotated_items(), live=lambda compose: compose, python_steps=python_steps)


def test_annotations_are_moved_in_workers():
    for compose, items in ((annotated([A.D4()]), annotated_items()), (A.Compose([A.D4()]), items_of())):
        assert cache(Custom(call, items, compose))._pipeline.runs_python == bool(compose.processors)


@pytest.mark.parametrize("transpose_mask", [False, True])
@pytest.mark.parametrize("python_steps", [0, 1])
def test_targets_of_every_kind(sets, transpose_mask, python_steps):
    items = items_of(
        second=lambda picture, number: picture[..., 1].copy(),
        third=lambda picture, number: picture[..., :1] / np.float32(255),
        mask=lambda picture, number: picture[..., :2] / np.float32(7),
        mask16=lambda picture, number: picture[..., 0].astype(np.int16) - 99,
        mask32=lambda picture, number: picture[..., :1].astype(np.int32) * 99999,
        no_mask=lambda picture, number: None,
        label=lambda picture, number: number,
    )
    roles = {key: "mask" if "mask" in key else "image" for key in [*items[0]][1:-1] if key != "mask"}
    steps = [A.D4(), A.PadIfNeeded(30, 30, fill=4, fill_mask=7), A.RandomCrop(20, 25)]
    steps += [A.Pad(1)] * python_steps + [A.Normalize(), A.ToTensorV2(transpose_mask)]
    compare(A.Compose(steps, additional_targets=roles), items, 1e-5, sets, python_steps=python_steps)


@pytest.mark.parametrize("whole", [A.HorizontalFlip(), A.Compose([A.Transpose()], p=0.8)], ids=name)
def test_a_transform_that_is_not_cut(whole):
    compare(whole, items_of(mask=classes))


@pytest.mark.parametrize("tail", [[], [A.Normalize(), A.ToTensorV2()]])
@pytest.mark.parametrize("returns", [lambda r: r, lambda r: (r["image"], r["mask"], r["image"])])
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_collated_as_torch_does_it(tail, returns, workers):
    assert_collated(tail, returns, workers)


@pytest.mark.parametrize(
    ("tail", "returns"),
    [
        ([], lambda r: (r["image"].transpose(2, 0, 1) / 255, r["mask"].astype(np.int64), r["mask"])),
        ([A.ToTensorV2()], lambda r: (r["image"].float() / 255.0, r["mask"].long(), r["mask"].unsqueeze(0))),
    ],
)
def test_results_that_the_dataset_converts(tail, returns):
    assert_collated(tail, returns, 0)


def assert_collated(tail, returns, workers):
    compose, items = A.Compose([A.RandomCrop(12, 17), A.VerticalFlip(), *tail]), items_of(mask=classes)
    expected = default_collate([*map(returns, by_library(compose, items))])
    cached = cache(Custom(lambda self, index: returns(call(self, index)), items, compose))
    numbers, keys = drawing_numbers()
    with numbers, keys:
        stock = torch.utils.data.DataLoader(cached, 8, **forking(workers))
        assert_same(next(iter(stock if workers else loader(cached, 8))), expected, 1e-5)


def recipe(side):
    steps = [A.RandomResizedCrop((side, side)), A.HorizontalFlip(), SHIFT_SCALE_ROTATE]
    steps += [A.RandomBrightnessContrast(), A.HueSaturationValue(), A.CoarseDropout(), A.ColorJitter()]
    return A.Compose([*steps, A.GaussNoise(), A.Normalize(), A.ToTensorV2()])


def test_a_sample_does_not_depend_on_the_rest_of_its_batch():
    cached = cache(Custom(call, items_of(SIZES * 2, mask=classes), recipe(16)))
    whole, apart = ([*loader(cached, size, seed=0)] for size in (16, 1))  # Those are drawn for in groups.
    for key in ("image", "mask"):
        assert torch.equal(whole[0][key], torch.cat([batch[key] for batch in apart]))


def with_long_mask(self, index):
    result = call(self, index)
    return {"image": result["image"].float(), "mask": result["mask"].long()}


@pytest.mark.parametrize("getitem", [call, with_long_mask])
def test_the_kernels_run_on_the_gpu(monkeypatch, getitem):
    cached = cache(Custom(getitem, items_of(mask=classes), recipe(16)))
    expected, gpu = next(iter(loader(cached, 8, seed=0))), gpus.Late(monkeypatch)
    monkeypatch.setattr(Runner, "launch", None)
    batch = gpu.read(next(iter(loader(cached, 8, seed=0, device=gpu.device))))
    gpu.synchronize()
    assert_same(batch["mask"], expected["mask"])
    assert ((batch["image"] - expected["image"]).abs() > 1e-5).float().mean() < 0.05


def test_the_torch_ops_suit_a_gpu(monkeypatch):
    compose = A.Compose([A.RandomScale(interpolation=2, p=1), A.RandomGamma(p=1), *recipe(16)])
    cached, gpu = cache(Custom(call, items_of(SIZES * 2, mask=classes), compose)), gpus.Fake(monkeypatch)
    assert next(iter(loader(cached, 16, seed=0, device=gpu.device)))["image"].is_cuda


def p_values(step, reference):
    def ours(step, images, keys):
        items = [{"image": images[0].permute(1, 2, 0).numpy()}] * len(images)
        batches = loader(cache(Custom(call, items, A.Compose([step]))), len(items), seed=0, collate_fn=list)
        return [torch.from_numpy(item["image"]).permute(2, 0, 1) for item in next(iter(batches))]

    reference.set_random_seed(0)
    return least_likely(
        ours,
        step,
        lambda image: torch.from_numpy(reference(image=image.permute(1, 2, 0).numpy())["image"]).permute(
            2, 0, 1
        ),
    )


DRAWN = [
    *ONLY_DRAWN,
    *(MOVES[n][0] for n in (4, 5, 6, 7, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)),
    *(COLOURS[n][0] for n in (0, 1, 3, 4, 5, 11, 12, 13)),
]


@pytest.mark.parametrize("step", DRAWN, ids=name)
def test_distribution_and_independence(step):
    assert min(p_values(step, step)) > UNLIKELY


def test_the_distribution_test_can_fail():
    assert p_values(A.Rotate(10, p=1), A.Rotate(30, p=1))[0] < UNLIKELY


@pytest.mark.parametrize("kernels", ["numba", "torch", "emulated"])
def test_each_samples_noise_has_its_own_mean_and_deviation(kernels):
    compose = A.Compose([A.GaussNoise((0.01, 0.3), (-0.2, 0.2), p=1)])
    items, (variable, launch) = [{"image": np.full((40, 40, 3), 120, np.uint8)}] * 8, SETS[kernels]
    cached, (numbers, keys) = cache(Custom(call, items, compose)), drawing_numbers()
    with (
        patch.dict(os.environ, CACHEDATA_KERNELS=variable),
        patch.object(Runner, "launch", launch),
        numbers,
        keys,
    ):
        results = cached.__getitems__(range(8))
    for ours, theirs in zip(results, by_library(compose, items), strict=True):
        assert (
            stats.ks_2samp(ours["image"].ravel(), theirs["image"].ravel(), method="asymp").pvalue > UNLIKELY
        )


class Mirror(A.HorizontalFlip):
    def __init__(self):
        super().__init__(p=0.7)


class NoMirror(A.HorizontalFlip):
    def apply_to_mask(self, mask, **params):
        return mask


def test_a_subclass_that_only_sets_arguments_is_batched():
    compare(A.Compose([Mirror()]), items_of(mask=classes))


def reason(step, **more):
    line = str(cache(Custom(call, items_of(**more), stochastic(A.Compose([step])))).explain()).splitlines()[2]
    assert "per sample" in line
    return line


@pytest.mark.parametrize(
    ("step", "more", "why"),
    [
        (NoMirror(), {}, "code of its own"),
        (A.OneOf([A.Blur(), A.MedianBlur()]), {}, "holds MedianBlur"),
        (A.Normalize(p=0.5), {}, "all samples"),
        (A.Normalize(normalization="image"), {}, "standard"),
        (A.Rotate(border_mode=3), {}, "border mode"),
        (A.Rotate((90, 90)), {"mask": classes}, "fixed angle"),
        (A.Resize(9, 9, mask_interpolation=1), {"mask": classes}, "blends"),
        (A.CoarseDropout(fill="random"), {}, "fill"),
        (A.HorizontalFlip(), {"mask": lambda *given: classes(*given).astype(np.int64)}, "`mask`"),
        (A.HorizontalFlip(), {"masks": lambda *given: [classes(*given)]}, "`masks`"),
    ],
)
def test_what_the_rules_do_not_cover_runs_as_written(step, more, why):
    assert why in reason(step, **more)


def test_a_list_of_masks_is_noticed_after_a_cached_step():
    items, steps = items_of(masks=lambda *given: [classes(*given)]), [A.Resize(9, 9), A.HorizontalFlip()]
    assert "`masks` has no batched rule" in str(cache(Custom(call, items, A.Compose(steps))).explain())


def test_patched_code_runs_as_written(monkeypatch):
    compare(A.Compose([A.Rotate()]), items_of(), 1)
    functions = A.augmentations.geometric.functional
    monkeypatch.setattr(functions, "center", wraps(functions.center)(lambda shape: (0, 0)))
    assert "not a version" in reason(A.Rotate())


def test_an_opencv_with_other_arithmetic_runs_as_written(monkeypatch):
    monkeypatch.setattr(arithmetic, "_resizes_alike", arithmetic._resizes_alike.__wrapped__)
    monkeypatch.setattr(cv2, "resize", lambda *args, resize=cv2.resize, **kwargs: resize(*args, **kwargs) | 3)
    assert "this OpenCV" in reason(A.Resize(9, 9))


def test_a_blur_of_images_too_small_for_the_kernels():
    compose = A.Compose([A.CenterCrop(3, 9), A.Blur((9, 9), p=1), A.HorizontalFlip()])
    compare(compose, items_of())


@pytest.mark.parametrize("odd", [{"image": photo(5, 40, 3, 0)}, {"mask": np.zeros((30, 30), np.uint8)}])
def test_a_sample_that_the_library_refuses_is_an_error(odd):
    items = items_of(mask=classes)
    items[3] |= {"mask": np.zeros((5, 40), np.uint8)} | odd
    cached = cache(Custom(call, items, A.Compose([A.RandomCrop(9, 9)])))
    with pytest.raises(CacheError, match=r"(?s)3.*RandomCrop"):
        next(iter(loader(cached, 8)))
