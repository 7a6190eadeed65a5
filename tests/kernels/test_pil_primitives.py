"""The primitives that follow PIL's own calls, against Pillow, and finishes of any kind, against torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from cachedata.batching.packing import pack, unpack
from cachedata.kernels.buffers import BufferPool
from cachedata.kernels.inplace_ops import Backend, Grid, Interpolation, Lookup, Warp
from cachedata.kernels.primitives import Border, Convert, Filter, Images, Normalize, Window
from cachedata.kernels.runner import Runner
from cachedata.transforms.lowering import BadSample, Lowering
from cachedata.transforms.rules.resizes import pil_resize
from cachedata.transforms.rules.stencils import pil_blur
from cachedata.transforms.specs import InputSpec, common_spec
from tests.support.common import as_kind, pixels
from tests.transforms import test_contract
from tests.transforms.test_contract import SETS

pytestmark = pytest.mark.usefixtures("one_thread")
launch, sets = test_contract.launch, test_contract.sets

FILTERS = [("BICUBIC", 2), ("LANCZOS", 2), ("BOX", 1), ("HAMMING", 1)]


@pytest.fixture
def lowered(monkeypatch, sets):
    """Yields the results of each kernel set."""

    def run(items, lower):
        spec, runner = common_spec(items), Runner(BufferPool())
        images = pack(items, spec, runner)
        batch = Lowering(spec, images.sizes, images.planar)
        lower(batch)
        for variable, launch in map(SETS.get, sets):
            monkeypatch.setenv("CACHEDATA_KERNELS", variable)
            yield unpack(launch(runner, images, batch.passes())[0], batch.spec, ())

    return run


def noise(sizes, channels=3):
    return [as_kind(pixels(*size, channels, n), "pil") for n, size in enumerate(sizes)]


def off_by(ours, theirs):
    assert [one.size for one in ours] == [one.size for one in theirs]
    return max(abs(np.array(a, int) - np.array(b, int)).max() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("name", "levels"), FILTERS)
def test_resizing_between_flips(lowered, name, levels):
    """Among so many small sizes, many put a pixel right on the edge of a box."""
    before, after = np.random.default_rng(0).integers(1, 40, (2, 150, 2))
    items, flips = noise(before), np.arange(150) % 3

    def lower(batch):
        batch.flip(1, flips == 1)
        pil_resize(batch, after.T, Filter[name])
        batch.flip(0, flips == 2)

    def by_pil(item, size, flip):
        item = item.transpose(Image.FLIP_LEFT_RIGHT) if flip == 1 else item
        item = item.resize(size[::-1], Image.Resampling[name])
        return item.transpose(Image.FLIP_TOP_BOTTOM) if flip == 2 else item

    for ours in lowered(items, lower):
        assert off_by(ours, [*map(by_pil, items, after.tolist(), flips)]) <= levels


def test_bicubic_rounding_does_not_depend_on_the_batch_or_the_layout(lowered):
    """The first image is scaled along one axis, which takes another loop than the second does."""

    def first(items):
        results = next(lowered(items, lambda batch: batch.resample(np.array([[60], [47]]), Filter.BICUBIC)))
        return results[0]

    images = noise([(60, 83), (71, 90)])
    planes = [as_kind(np.array(image), "chw") for image in images]
    alone = np.array(first(images[:1]))
    assert np.array_equal(first(images), alone)
    assert np.array_equal(first(planes).permute(1, 2, 0), alone)


def test_halving_with_a_box_is_exact(lowered):
    items = noise([(64, 96), (20, 12)])
    for ours in lowered(items, lambda batch: [pil_resize(batch, batch.size // 2, Filter.BOX) for _ in "12"]):
        expected = items
        for _ in "12":
            expected = [one.resize((one.width // 2, one.height // 2), Image.BOX) for one in expected]
        assert off_by(ours, expected) == 0


@pytest.mark.parametrize(("name", "levels"), FILTERS)
@pytest.mark.parametrize("module", [v1, v2])
def test_torchvision_resizes_with_pils_filters(launch, sets, module, name, levels):
    items, step = noise([(375, 500), (900, 30), (50, 70)]), module.Resize((96, 80), InterpolationMode[name])
    for kernels in sets:
        assert (
            off_by(launch(step, items, np.arange(3, dtype=np.uint64), kernels), [*map(step, items)]) <= levels
        )


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("kind", [ImageFilter.GaussianBlur, ImageFilter.BoxBlur])
def test_blurs_are_exact(lowered, kind, channels):
    generator = np.random.default_rng(channels)
    items = noise([(1, 1), (1, 30), (30, 1), (70, 90), *generator.integers(2, 30, (76, 2))], channels)
    radii = generator.uniform(0, 1, (2, 80)) * generator.choice([0, 1, 2, 5, 5, 60, 1e5], (2, 80))
    radii[:, ::7], chosen = radii[:, ::7].round(), np.arange(80) % 9 != 8

    def lower(batch):
        with batch.only(chosen):
            pil_blur(batch, np.where(chosen, radii, np.nan), kind is ImageFilter.GaussianBlur)

    expected = [
        item.filter(kind((x, y))) for item, (y, x) in zip(items, (radii * chosen).T.tolist(), strict=True)
    ]
    for ours in lowered(items, lower):
        assert off_by(ours, expected) == 0


def test_a_negative_box_is_refused(lowered):
    with pytest.raises(BadSample, match="negative"):
        next(lowered(noise([(4, 4)]), lambda batch: pil_blur(batch, np.array([[1], [-1]]), False)))


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.float64), (3, np.uint8)])
@pytest.mark.parametrize("sizes", [[(9, 31), (40, 7), (20, 20)], [(8, 8)] * 3])
def test_tables_are_exact(lowered, sizes, channels, dtype):
    items, tables = noise(sizes, channels), np.random.default_rng(0).integers(0, 256, (3, channels, 256))
    expected = [item.point(table.ravel().tolist()) for item, table in zip(items, tables, strict=True)]
    op = Lookup(np.array([True, False, True]), tables.astype(dtype))
    for ours in lowered(items, lambda batch: batch.add_inplace(op)):
        assert off_by(ours, [expected[0], items[1], expected[2]]) == 0


@dataclass(frozen=True)
class Call:
    function: Callable
    dtype: torch.dtype

    def __call__(self, batch):
        return self.function(batch).to(self.dtype)


def halved(batch):
    return batch * 0.5


FINISHES = [
    *([Call(halved, dtype)] for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)),
    *([Call(halved, dtype)] for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)),
    [Call(lambda batch: batch > 0.5, torch.bool)],
    [Call(lambda batch: batch + batch, torch.int64)],
    [Call(halved, torch.float64), Convert(torch.float16, "none")],
    [Convert(torch.float32, "none"), Call(halved, torch.float32), Normalize((1, 2, 3), (4, 5, 6))],
]


@pytest.mark.parametrize("source", [torch.uint8, torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("finish", FINISHES)
def test_any_pointwise_finish(monkeypatch, sets, source, finish):
    values = torch.arange(2 * 3 * 8 * 20).view(2, 3, 8, 20) % (2 if source == torch.bool else 256)
    values, sizes = values.to(source), np.array([(8, 8), (20, 20)])
    images = Images(values.flatten(), np.array([0, 480]), sizes, 3, True)
    batch, window = Lowering(InputSpec("tensor", source, 3), sizes, True), Window.copy_of(sizes, source)
    batch.pad(0 * sizes + 1, 0 * sizes + 1, Border.CONSTANT, (1, 1, 1))
    expected = torch.nn.functional.pad(values, (1,) * 4, value=1)
    for operation in finish:
        batch.apply(operation)
        window, expected = window.then(operation), operation(expected)
    assert batch.spec.dtype == window.dtype == expected.dtype
    for variable, launch in map(SETS.get, sets):
        monkeypatch.setenv("CACHEDATA_KERNELS", variable)
        out = launch(Runner(BufferPool()), images, batch.passes())[0]
        torch.testing.assert_close(out.stacked(out.data), expected, rtol=0, atol=0)


def test_warps_that_only_shift_rows(lowered):
    """Some rows leave the image on each side. Sixteenths are exact in PIL's fixed point."""
    random, fill = np.random.default_rng(0), (9, 99, 200)
    items = noise(sizes := random.integers(1, 40, (200, 2)))
    shear, right, down, zoom = random.integers(-16, 17, (4, 200)) * [[1 / 8], [2.75], [1.25], [1 / 8]]
    rows = [(1, s, r + 1 / 32, 0, z, d + 1 / 32) for s, r, d, z in zip(shear, right, down, zoom, strict=True)]
    expected = [
        item.transform(item.size, Image.Transform.AFFINE, row, fillcolor=fill)
        for item, row in zip(items, rows, strict=True)
    ]
    # PIL's matrices take a pixel's centre, and ours its number.
    centred = [(a, b, c + (a + b) / 2, d, e, f + e / 2, 0, 0, 1) for a, b, c, d, e, f in rows]
    numbers = np.hstack([centred, sizes, sizes])
    op = Warp(np.ones(200, bool), numbers, Interpolation.NEAREST, Grid.NONE, Backend.PIL, fill, False)
    for ours in lowered(items, lambda batch: batch.add_inplace(op)):
        assert off_by(ours, expected) == 0
