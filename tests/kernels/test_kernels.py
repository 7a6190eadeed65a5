"""Promise 2, pixels: both kernel sets against torchvision itself, for equal parameters.

Both sides are made to draw one given number for each sample, so that torchvision's own classes work out the
parameters and the pixels.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from cachedata import CacheError, stochastic
from cachedata.kernels.cpu import gather, kernel_set
from cachedata.kernels.primitives import Images
from cachedata.kernels.runner import Runner
from cachedata.transforms.batch_rng import BatchRNG
from tests.support import gpus
from tests.support.common import (
    FEW_KINDS,
    Listed,
    as_kind,
    assert_same,
    cache,
    loader,
    modules,
    moves,
    pictures,
    pixels,
    resizes,
    run_python,
    tail,
)

pytestmark = pytest.mark.usefixtures("one_probe")

NUMBERS = [0.0078125, 0.3046875, 0.6171875, 0.9921875]
BICUBIC = InterpolationMode.BICUBIC


#: Beside the CPU's two sets: the CUDA kernel as C++, and both of the GPU's ways.
ON_CPU = [("numba", Runner.launch), ("torch", Runner.launch), ("numba", gpus.launch_emulated)]
ON_GPU = [("numba", gpus.launch_on_gpu), ("torch", gpus.launch_on_gpu)]
WAYS = ON_CPU[:1]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def kernels(request, monkeypatch):
    """Make `by_kernels` take every way. They share a build, which costs more than they do."""
    if not os.environ.get("NUMBA_BOUNDSCHECK"):
        monkeypatch.setitem(globals(), "WAYS", ON_CPU if request.param == "cpu" else ON_GPU)


def by_torchvision(steps, items):
    results = []
    for item, number in zip(items, NUMBERS, strict=False):
        with ExitStack() as stack:
            for name, fake in {
                "torch.rand": lambda *size, u=number: torch.full(size, u),
                "torch.randint": lambda low, high, size, u=number: torch.full(
                    size, low + int(u * (high - low))
                ),
                "torch.Tensor.uniform_": lambda self, a, b, u=number: self.fill_(a + (b - a) * u),
            }.items():
                stack.enter_context(patch(name, fake))
            results.append(v1.Compose(steps)(item))
    return results


def build(steps, items):
    return cache(Listed(items, stochastic(v1.Compose(steps))))


def by_kernels(cached, all_batched=True):
    """The samples, for each way."""
    assert not all_batched or "per sample" not in str(cached.explain())
    for name, launch in WAYS:
        with (
            patch.dict(os.environ, CACHEDATA_KERNELS=name),
            patch.object(Runner, "launch", launch),
            patch(
                "cachedata.batching.batch.sample_keys",
                lambda key, position, indices: indices.astype(np.uint64),
            ),
            patch.object(
                BatchRNG,
                "uniform",
                lambda self, count: np.tile(np.take(NUMBERS, self.keys.astype(int)), (count, 1)),
            ),
        ):
            yield [item for item, _ in cached.__getitems__(range(len(cached)))]


def check(steps, items, tolerance=0, all_batched=True):
    expected = by_torchvision(steps, items)
    for ours in by_kernels(build(steps, items), all_batched):
        assert_same(ours, expected, tolerance)


def check_if_valid(steps, items, tolerance=0):
    """Some generated pipelines are ones that torchvision refuses: for our numbers, or for a probe's."""
    try:
        expected, cached = by_torchvision(steps, items), build(steps, items)
    except (ValueError, RuntimeError, IndexError):
        reject()
    for ours in by_kernels(cached):
        assert_same(ours, expected, tolerance)


@st.composite
def batches(draw, kinds=("pil", "chw", "hwc", "float"), alpha=True):
    kind = draw(st.sampled_from(kinds))
    more = [2, 4, 5] if kind != "pil" else [2, 4] if alpha else []
    channels = draw(st.sampled_from([1, 3, 3, *more]))
    if FEW_KINDS:
        kind, channels = {"hwc": "pil", "float": "chw"}.get(kind, kind), 3
    side = st.integers(5, 40)
    shapes = draw(st.lists(st.tuples(side, side), min_size=4, max_size=4))
    shapes = shapes[:1] * 4 if draw(st.booleans()) else shapes
    return kind, channels, [as_kind(pixels(*shape, channels, n), kind) for n, shape in enumerate(shapes)]


@settings(max_examples=40 if FEW_KINDS else 120)
@given(st.data(), modules, batches())
def test_moves_and_the_float_tail_are_exact(kernels, data, module, batch):
    kind, channels, items = batch
    steps = data.draw(st.lists(moves(module), min_size=1, max_size=4))
    if data.draw(st.booleans()):  # Anywhere, so that some borders are filled after Normalize.
        index = data.draw(st.integers(0, len(steps)))
        steps[index:index] = tail(module, kind, channels)
    check_if_valid(steps, items)


@settings(max_examples=40 if FEW_KINDS else 150)
@given(st.data(), modules, batches(alpha=False))
def test_resampling_among_moves(kernels, data, module, batch):
    kind, channels, items = batch
    resize = data.draw(resizes(module))
    steps = [
        *data.draw(st.lists(moves(module), max_size=2)),
        resize,
        *data.draw(st.lists(moves(module), max_size=2)),
    ]
    levels = {"bilinear": 1, "bicubic": 2}.get(resize.interpolation.value, 0)
    tolerance = 1e-5 * levels if kind == "float" else levels
    where = data.draw(st.sampled_from(["nowhere", "first", "last"]))
    if where == "first":
        steps, tolerance = tail(module, kind, channels) + steps, 5e-5 * levels
    elif where == "last":
        steps, tolerance = (
            steps + tail(module, kind, channels),
            levels * (5e-5 if kind == "float" else 1.01 / 255 / 0.224),
        )
    check_if_valid(steps, items, tolerance)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("kind", ["pil", "chw"])
@pytest.mark.parametrize(
    ("name", "levels"), [("bilinear", 1), ("bicubic", 2), ("nearest", 0), ("nearest-exact", 0)]
)
def test_resampling_at_real_sizes(kernels, module, kind, name, levels):
    """The shapes include ones for which each version of Pillow runs its vertical pass first."""
    shapes = [(375, 500), (900, 230), (100, 160), (1300, 12)]
    items = [as_kind(pixels(*shape, 3), kind) for shape in shapes]
    check([module.Resize((224, 192), InterpolationMode(name))], items, levels)
    check([module.RandomResizedCrop(224, interpolation=InterpolationMode(name))], items, levels)


@pytest.mark.parametrize("side", [20_000, 70_000])
def test_sides_whose_product_overflows_32_bits(kernels, side):
    check([v1.Resize((2, side - 7))], pictures(1, (3, side)), 1)


def test_resampling_is_not_biased(kernels):
    items = pictures(4, (97, 131))
    steps = [v1.Resize(64), v1.PILToTensor()]
    theirs = torch.stack(by_torchvision(steps, items)).float()
    for ours in by_kernels(build(steps, items)):
        assert abs((torch.stack(ours) - theirs).mean()) < 0.02


def test_two_resamplings(kernels):
    check([v1.RandomResizedCrop(30), v1.RandomVerticalFlip(), v1.Resize(17)], pictures(4, (40, 50)), 2)


@pytest.mark.parametrize("side", [512, 510])
@pytest.mark.parametrize("streams", [False, True])
def test_outputs_too_large_for_the_cpu_caches(kernels, monkeypatch, streams, side):
    monkeypatch.setattr(kernel_set, "STREAMS", streams)
    items, finish = pictures(4, (520, 530)), tail(v1, "pil", 3)
    check([v1.RandomCrop(side), v1.RandomHorizontalFlip(), *finish], items)
    check([v1.RandomResizedCrop(side), v1.RandomHorizontalFlip(), *finish], items, 1.01 / 255 / 0.224)


@pytest.mark.parametrize("kind", ["pil", "chw"])
@pytest.mark.parametrize("size", [(32, 32), (9, 16), (20, 48)])
def test_padded_moves_that_bypass_the_cpu_caches(kernels, monkeypatch, kind, size):
    monkeypatch.setattr(kernel_set, "STREAMS", True)
    monkeypatch.setattr(kernel_set, "_STREAMED", 0)
    monkeypatch.setattr(gather, "gather", None)  # So that only the loop for padding can do these.
    items = [as_kind(pixels(30 + n, 40 - 8 * n, 3, n), kind) for n in range(4)]
    flips, finish = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(0.7)], tail(v2, kind, 3)
    for padding in (16, 70):  # With the second, some crops miss the image.
        crop = v2.RandomCrop(size, padding, fill=(1, 90, 200))
        check([crop, *flips, *finish], items)
        check([*flips, crop, *finish], items)


@pytest.mark.parametrize("width", [4, 256])
@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor()],
        [v2.ToTensor(), v2.Normalize([0.5], [0.003])],
        [v1.ToTensor(), v1.Normalize(0.1307, 0.3081), v1.Normalize(torch.ones(3), np.array([1.0, 2, 3]))],
        [v1.ToTensor(), v1.Normalize([0.5], [1e-39])],  # Its inverse is too large for a float.
        [v1.PILToTensor()],
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float64), v1.Normalize([0.5], [0.3])],
        [v2.PILToTensor(), v2.ConvertImageDtype(torch.float16), v2.Normalize([0.5], [0.3]), v2.Pad(2, 0.7)],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True), v2.Normalize([0.5], [0.3])],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([127.0], [60.0]), v2.ToPureTensor()],
        [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)],
        [v1.ToTensor(), v2.ToDtype(torch.uint8, scale=True)],
        [v1.Pad(3, (1, 2, 3)), v1.ToTensor(), v2.Pad(2, (0.1, 0.2, 0.3)), v1.Normalize([0.5], [0.3], True)],
    ],
)
def test_conversions_are_exact_for_every_level(kernels, steps, width):
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, width, 3)
    check(steps, [as_kind(levels, "pil")] * 2)


@pytest.mark.parametrize("convert", [v1.ToTensor(), v2.ToImage()])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 3), (9, 11, 7)])
def test_numpy_images(kernels, convert, dtype, shape):
    items = [np.random.default_rng(n).integers(0, 256, shape).astype(dtype) for n in range(4)]
    check([convert, v2.RandomHorizontalFlip()], items)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_float_sources(kernels, dtype):
    items = [item.to(dtype) for item in pictures(4, (20, 30), "float")]
    check([v2.RandomResizedCrop(12), v2.RandomVerticalFlip()], items, 1e-3)


def test_nan_spreads_no_further_than_in_torchvision(kernels):
    item = torch.rand(1, 40, 40, generator=torch.Generator().manual_seed(0))
    item[0, 20, 20] = torch.nan
    theirs = v1.Resize(17)(item)
    for (ours,) in by_kernels(build([v1.Resize(17)], [item])):
        assert ours.isnan().any()
        assert not (ours.isnan() & ~theirs.isnan()).any()


class BiggerCrop(v1.CenterCrop):
    def forward(self, image):
        return super().forward(image).resize((9, 9))


def hooked():
    step = v1.CenterCrop(6)
    step.register_forward_hook(lambda module, inputs, output: output.rotate(90))
    return step


@pytest.mark.parametrize(
    ("step", "items", "reason"),
    [
        (BiggerCrop(6), pictures(4), "subclass"),
        (hooked(), pictures(4), "hooks"),
        (v1.Resize(7, InterpolationMode.LANCZOS), pictures(4, channels=2), "alpha"),
        (v1.Resize(7, antialias=False), pictures(4, kind="chw"), "antialias"),
        (v1.Resize(7), pictures(4, channels=4), "alpha"),
        (v1.Resize(7), [picture.convert("P") for picture in pictures(4)], "input"),
        (v1.Pad(2), [picture.convert("CMYK") for picture in pictures(4)], "input"),
        (v1.Pad((-1, 2), padding_mode="edge"), pictures(4), "negative"),
        (v2.Pad(2, fill={Image.Image: 9}), pictures(4), "fill"),
        (v1.RandomRotation((20, 20), BICUBIC), pictures(4, channels=4), "alpha"),
        (v1.RandomAffine(0, scale=(1.5, 1.5)), pictures(4), "fixed scale"),
        (v2.RandomInvert(1), [item.half() for item in pictures(4, kind="float")], "float32"),
        (v1.RandomApply([v1.Pad(1), BiggerCrop(6)], 1), pictures(4), "holds BiggerCrop: it is a subclass"),
        (v1.RandomApply([v1.Grayscale()], 1), pictures(4), "holds Grayscale"),
        (v2.CenterCrop(6), pictures(4, kind="array"), "numpy"),
        (torch.nn.Identity(), pictures(4, kind="array"), "numpy"),
        (v1.RandomApply([]), pictures(4, kind="array"), "numpy"),
        (v2.Resize(7), [tv_tensors.Mask(item) for item in pictures(4, kind="chw")], "input"),
    ],
)
def test_what_no_rule_covers_runs_as_written(step, items, reason):
    check([step], items, all_batched=False)
    line = str(cache(Listed(items, stochastic(step))).explain()).splitlines()[2]
    assert "per sample" in line
    assert reason in line


def test_kernels_and_python_steps_alternate(kernels):
    steps = [v1.RandomCrop(9), lambda p: p.rotate(90), v1.RandomHorizontalFlip(), v1.ToTensor(), torch.neg]
    check([*steps, v1.Pad(1), v1.Normalize([0.5], [0.2])], pictures(4), all_batched=False)


def test_pil_info_reaches_a_python_step_after_kernels():
    items = pictures(4)
    for number, item in enumerate(items):
        item.info["angle"] = 90 * number

    def turn(picture):
        return picture.rotate(picture.info.get("angle", 45))

    check([v1.CenterCrop(8), turn, v1.CenterCrop(6), turn, v1.Pad(1), turn], items, all_batched=False)


@pytest.mark.parametrize("step", [v1.Pad(2), v1.Pad(2, padding_mode="edge"), v1.CenterCrop(13)])
def test_transparency_survives_a_pad_as_in_torchvision(step):
    items = pictures(2) + pictures(2, (20, 20))
    for item in items:
        item.info.update(transparency=(255, 255, 255), dpi=(1, 1))
    check([step, lambda picture: picture.info], items, all_batched=False)


@pytest.mark.parametrize("name", ["numba", "torch"])
def test_the_variable_picks_the_kernel_set(monkeypatch, name):
    monkeypatch.setenv("CACHEDATA_KERNELS", name)
    dataset = Listed(pictures(), v1.ToTensor())
    with patch("cachedata.kernels.cpu.gather.gather", side_effect=ZeroDivisionError):
        batches = iter(loader(cache(dataset), 12))
        if name == "torch":
            assert_same(next(batches), default_collate(list(map(dataset.__getitem__, range(12)))))
        else:
            with pytest.raises(ZeroDivisionError):
                next(batches)


def test_an_unknown_kernel_set_is_an_error(monkeypatch):
    monkeypatch.setenv("CACHEDATA_KERNELS", "fast")
    with pytest.raises(CacheError, match="'numba' or 'torch'"):
        next(iter(loader(cache(Listed(pictures(), v1.ToTensor())))))


@pytest.mark.slow
def test_loops_with_bounds_checks(tmp_path):
    """In a cache folder of its own, since numba would reuse loops that were compiled without checks."""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": str(tmp_path), "FEW_KINDS": "1"}
    tests = Path(__file__).parents[1]
    files = __file__, tests / "loader" / "test_formats.py", tests / "transforms" / "test_contract.py"
    chosen = "moves or 512 or overflows or boxes_hold or overrun or (pixels and v2 and not AutoA)"
    options = "-qx", "-p", "no:cacheprovider", "-k", chosen, "-m", "not cuda"
    result = run_python("-m", "pytest", *options, *files, timeout=600, **checked)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="the test above runs it")
def test_the_checks_notice_an_overrun():
    def too_far(data, offsets, *rest):
        return Images(data, offsets + len(data) - 100, *rest)

    with patch("cachedata.batching.packing.Images", too_far), pytest.raises(IndexError):
        build([v1.ToTensor()], pictures(1)).__getitems__([0])
