"""Promise 2, for every rule: torchvision's pixels, torchvision's distribution, and a draw for each sample."""

import random
import re
from collections import defaultdict
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch.utils.data import BatchSampler, SequentialSampler
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata.batching.packing import pack, unpack
from cachedata.kernels.buffers import BufferPool
from cachedata.kernels.runner import Runner
from cachedata.transforms.batch_rng import BatchRNG, sample_keys
from cachedata.transforms.lowering import Lowering
from cachedata.transforms.registry import RULES, bind
from cachedata.transforms.rule import NoRule
from cachedata.transforms.specs import common_spec
from tests.support import gpus
from tests.support.catalogue import BICUBIC, BILINEAR, BY_POINTS, CASES, SCRIPTED, Case, numbers_for, photo
from tests.support.common import FEW_KINDS, HAS_KEY_POINTS, Listed, as_kind, cache, loader, pixels

pytestmark = pytest.mark.usefixtures("one_thread")

UNLIKELY = 1e-5
#: The value of CACHEDATA_KERNELS for each set, and what stands for `Runner.launch`.
SETS = {
    "numba": ("numba", Runner.launch),
    "torch": ("torch", Runner.launch),
    "emulated": ("numba", gpus.launch_emulated),
    "fused on a GPU": ("numba", gpus.launch_on_gpu),
    "torch on a GPU": ("torch", gpus.launch_on_gpu),
}
#: Bounds checks change nothing in the other sets.
ON_CPU = ("numba",) if FEW_KINDS else ("numba", "torch", "emulated")
ON_GPU = "fused on a GPU", "torch on a GPU"
RAGGED = [(24, 31), (37, 20), (26, 26), (45, 52)]
EVERY = [
    pytest.param(case, module, id=f"{'v2' if module is v2 else 'v1'}.{case.name}-{number}")
    for number, case in enumerate(CASES)
    for module in case.modules
]


@pytest.fixture
def launch(monkeypatch):
    def run(step, items, keys, kernels="numba"):
        variable, launch = SETS[kernels]
        monkeypatch.setenv("CACHEDATA_KERNELS", variable)
        spec, runner = common_spec(items), Runner(BufferPool())
        action, images = bind(step, spec), pack(items, spec, runner)
        batch = Lowering(spec, images.sizes, images.planar)
        action(batch, BatchRNG(keys, 0))
        return unpack(launch(runner, images, batch.passes())[0], batch.spec, ())

    return run


@pytest.fixture(params=[ON_CPU, pytest.param(ON_GPU, marks=pytest.mark.cuda)], ids=["cpu", "gpu"])
def sets(request):
    return request.param


def make_items(kind, channels, sizes):
    items = [as_kind(photo(*size, channels, n), kind.replace("typed", "chw")) for n, size in enumerate(sizes)]
    return [tv_tensors.Image(item) for item in items] if kind == "typed" else items


def levels_of(image):
    """[channel, row, column], on a scale on which 1 is a grey level."""
    if isinstance(image, Image.Image):
        return np.atleast_3d(image).transpose(2, 0, 1).astype(float)
    return image.numpy() * (255.0 if image.is_floating_point() else 1.0)


def check_pixels(launch, case, step, reference, items, sets=ON_CPU):
    """Returns whether a rule took these items."""
    numbers = numbers_for(step)
    try:
        with numbers.ours():
            keys = np.arange(len(items), dtype=np.uint64)
            results = [launch(step, items, keys, kernels) for kernels in sets]
    except NoRule:
        return False
    with numbers.theirs(reference) as run:
        expected = [run(*pair) for pair in enumerate(items)]
    is_float = torch.is_tensor(expected[0]) and expected[0].is_floating_point()
    for ours in results:
        for number, (one, other) in enumerate(zip(ours, expected, strict=True)):
            assert type(one) is type(other)
            assert getattr(one, "dtype", None) == getattr(other, "dtype", None)
            one, other = levels_of(one), levels_of(other)
            assert one.shape == other.shape
            off = (~(abs(one - other) <= (255e-5 if is_float else case.levels))).any(axis=0)
            assert off.mean() <= case.strays, f"sample {number} is off by up to {abs(one - other).max()}"
    return True


def test_every_rule_has_a_case():
    covered = {getattr(module, case.name) for case in CASES + SCRIPTED for module in case.modules}
    covered |= {getattr(v2, name) for name in BY_POINTS if hasattr(v2, name)}
    assert set(RULES) - covered == {torch.nn.Identity, torch.nn.Sequential}


@pytest.mark.skipif(not HAS_KEY_POINTS, reason="the manual names later transforms")
def test_the_manual_says_how_every_transform_runs():
    sections = (Path(__file__).parents[2] / "docs" / "transforms.md").read_text().split("\n## ")
    batched, others = (
        set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^- .*", s)))) for s in sections[1:3]
    )
    public = {
        name: cls
        for m in (v1, v2)
        for name, cls in vars(m).items()
        if isinstance(cls, type) and name[0] != "_"
    }
    steps = {name for name, cls in public.items() if not issubclass(cls, Enum)} - {"Transform"}
    assert batched == {name for name in steps if public[name] in RULES}
    assert others >= steps - batched


@pytest.mark.parametrize(("case", "module"), EVERY)
def test_pixels(launch, sets, case, module):
    taken = set()
    for kind in ("pil", "chw") if FEW_KINDS else ("pil", "chw", "float", "typed"):
        step = case.make(module, 1 if kind == "float" else 255)
        for channels in (3,) if kind == "typed" or FEW_KINDS else (1, 3, 4):
            count = 3 if channels != 3 or kind == "typed" else 16 if "Augment" in case.name else 3
            sizes = RAGGED * count if channels == 3 else RAGGED[:1] * 2 * count
            if check_pixels(launch, case, step, step, make_items(kind, channels, sizes), sets):
                taken.add((kind, channels))
            elif module is v2 and kind != "typed":
                assert is_excused(step, make_items(kind, channels, RAGGED)), (
                    f"{kind} x {channels} is not batched"
                )
    assert taken or FEW_KINDS


def is_excused(step, items):
    """Whether torchvision refuses these items or hands them back, or PIL would weight them by alpha."""
    try:
        hands_back = {step(item) is item for item in items * 10} == {True}
        return hands_back or getattr(items[0], "mode", "") == "RGBA"
    except Exception:
        return True


@pytest.mark.parametrize(
    "name", ["ColorJitter", "TrivialAugmentWide", "RandomAffine", "GaussianBlur", "RandomErasing"]
)
@pytest.mark.parametrize("kind", ["pil", "chw"])
def test_pixels_at_real_sizes(launch, sets, name, kind):
    case = next(case for case in CASES if case.name == name)
    items = make_items(kind, 3, [(375, 500), (224, 224), (5, 2100)] * (8 if "Augment" in name else 1))
    assert check_pixels(launch, case, case.make(v2), case.make(v2), items, sets)


@pytest.mark.parametrize(
    "name", ["ColorJitter", "TrivialAugmentWide", "RandomAdjustSharpness", "RandomRotation"]
)
@pytest.mark.parametrize("module", [v1, v2])
def test_pixels_of_tiny_and_flat_images(launch, sets, name, module):
    case = next(case for case in CASES if case.name == name)
    arrays = [photo(*size, 3, 0) for size in [(1, 1), (2, 5), (3, 3)]] + [np.full((20, 20, 3), 77, np.uint8)]
    for kind in ("pil", "chw"):
        items = [as_kind(array, kind) for array in arrays * 14]
        lenient = case._replace(strays=case.strays * 50)
        assert check_pixels(launch, lenient, case.make(module), case.make(module), items, sets)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomRotation", {"degrees": 170, "expand": True}),
        ("RandomAffine", {"degrees": 30, "translate": (0.1, 0.3), "scale": (0.7, 1.5), "shear": 20}),
        ("RandomPerspective", {"p": 0.8}),
        ("TrivialAugmentWide", {}),
    ],
)
def test_bicubic_warps_of_pil_images(launch, sets, module, name, arguments):
    case = Case(name, {"interpolation": BICUBIC, "fill": 77, **arguments}, 1, 0.001)
    for channels in (1, 3):
        # With many values of 0 and 255, between which a cubic overshoots.
        items = [as_kind(pixels(*size, channels), "pil") for size in RAGGED * 4]
        assert check_pixels(launch, case, case.make(module), case.make(module), items, sets)


@pytest.mark.parametrize(("module", "turn"), [(v1, 0.07), (v2, -0.3), (v1, -0.002), (v2, 0.5), (v1, 0.2)])
def test_the_hue_of_pil_images_is_exact(launch, sets, module, turn):
    """A hue depends on the channels' differences alone, and the first image has them all."""
    one, other = np.mgrid[:256, :256].astype(np.uint8)
    pairs = np.stack((one, other, 0 * one), axis=2)
    arrays = np.concatenate([np.roll(pairs, by, axis=2) for by in range(3)]), pixels(200, 200, 3)
    items, step = [*map(Image.fromarray, arrays)], module.ColorJitter(hue=(turn, turn))
    for kernels in sets:
        for ours, item in zip(
            launch(step, items, np.arange(2, dtype=np.uint64), kernels), items, strict=True
        ):
            assert np.array_equal(ours, step(item)), kernels


def features(images):
    """Each image's shape, some random projections, and its mean and spread."""
    rows, alike = np.empty((len(images), 8)), defaultdict(dict)
    for number, image in enumerate(map(levels_of, images)):
        alike[image.shape][number] = image.ravel()
    for shape, group in alike.items():
        weights = WEIGHTS[:, : shape[0], : shape[1], : shape[2]].reshape(len(WEIGHTS), -1)
        flat, numbers = np.array([*group.values()]), [*group]
        rows[numbers, :3], rows[numbers, 3:6] = shape, np.einsum("ij,kj->ik", flat, weights)
        rows[numbers, 6], rows[numbers, 7] = flat.mean(axis=1) * 9, flat.std(axis=1) * 9
    return rows


WEIGHTS = np.random.default_rng(0).normal(size=(3, 3, 64, 64)) / 3


def least_likely(launch, step, reference):
    """The p-value of the most different feature, and that of the strongest tie between neighbours."""
    image = as_kind(photo(16, 18, 3, 0), "chw")
    torch.manual_seed(0)
    random.seed(0)
    ours = features(launch(step, [image] * 1500, sample_keys(7, 0, np.zeros(1500, int))))
    theirs = features([reference(image) for _ in range(400)])
    # Smeared, so that a last bit does not move a value that many samples share.
    blur = np.random.default_rng(0).uniform(-1, 1, (1900, ours.shape[1])) * np.r_[0, 0, 0, [20] * 3, 8, 8]
    pairs = zip((ours + blur[:1500]).T, (theirs + blur[1500:]).T, strict=True)
    varies = ours[:, ours.std(axis=0) > 1e-6].T
    ties = [stats.spearmanr(column[1:], column[:-1]).pvalue for column in varies]
    assert len(varies) or theirs.std(axis=0).max() < 1e-6, "every sample got the same draw"
    return min(stats.ks_2samp(a, b, method="asymp").pvalue for a, b in pairs), min(ties, default=1)


def is_random(parameters):
    """Leaves out bilinear warps, whose nearest twins draw the same."""
    case, module = parameters.values
    twin = getattr(case.make(module), "interpolation", None) is BILINEAR and case.strays
    return not twin and any(word in case.name for word in ("Random", "Jitter", "Augment", "Blur"))


@pytest.mark.parametrize(("case", "module"), [*filter(is_random, EVERY)])
def test_distribution_and_independence(launch, case, module):
    step = case.make(module)
    assert min(least_likely(launch, step, step)) > UNLIKELY


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("RandomInvert", {"p": 0.5}, {"p": 0.7}),
        ("RandomErasing", {"p": 0.9}, {"p": 0.6}),
        ("ColorJitter", {"brightness": 0.4}, {"brightness": (0.6, 1.1)}),
        ("RandomRotation", {"degrees": 30}, {"degrees": 10}),
        ("RandAugment", {"magnitude": 20}, {"magnitude": 5}),
        ("RandomRotation", {"degrees": 30}, {"degrees": 30, "fill": 60}),
        ("RandomPerspective", {"interpolation": BILINEAR}, {"interpolation": BILINEAR, "fill": 90}),
    ],
)
def test_the_contract_fails_for_a_wrong_probability_range_or_fill(launch, name, right, wrong):
    case, items = Case(name, right, 1, 0.005), make_items("chw", 3, RAGGED * 6)
    right, wrong = case.make(v2), case._replace(arguments=wrong).make(v2)
    assert check_pixels(launch, case, right, right, items)
    with pytest.raises(AssertionError, match="off by"):
        check_pixels(launch, case, wrong, right, items)
    assert least_likely(launch, wrong, right)[0] < UNLIKELY


def test_the_contract_fails_for_one_draw_that_neighbours_share(launch):
    def paired(step, items, keys):
        return launch(step, items, keys[::2].repeat(2))

    assert least_likely(paired, v2.ColorJitter(0.4), v2.ColorJitter(0.4))[1] < UNLIKELY


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize(
    "step",
    [
        v2.GaussianNoise(0.1, 0.3),
        v2.GaussianNoise(-0.1, 0.5, clip=False),
        v1.RandomErasing(1, (0.5, 0.6), value="random"),
        v2.RandomErasing(1, (0.5, 0.6), value="random"),
    ],
)
@pytest.mark.parametrize("value", [torch.tensor(0.75), torch.tensor(100, dtype=torch.uint8)])
def test_noise_follows_torchvision(launch, kernels, step, value):
    if value.dtype == torch.uint8 and type(step) is v2.GaussianNoise:
        pytest.importorskip("torchvision", "0.24")
    items = [value.expand(3, 64, 70)] * 12
    torch.manual_seed(0)
    ours = torch.stack(launch(step, items, sample_keys(7, 0, np.arange(12)), kernels))
    theirs = torch.stack([step(item) for item in items])
    assert stats.ks_2samp(ours[ours != value], theirs[theirs != value], method="asymp").pvalue > UNLIKELY


def test_noise_is_normal_independent_and_the_same_in_every_set(launch, sets):
    items, keys = [torch.zeros(3, 199, 203)] * 8, sample_keys(7, 0, np.arange(8))
    step = v2.GaussianNoise(0, 1, clip=False)
    noise, *others = (torch.stack(launch(step, items, keys, name)).double() for name in ("numba", *sets))
    for other in others:
        torch.testing.assert_close(noise, other, rtol=0, atol=2e-5)
    assert stats.kstest(noise.flatten(), "norm").pvalue > UNLIKELY
    assert 35 < (noise.abs() > 4).sum() < 90  # 61 are expected.
    for power in (noise, noise**2 - 1):
        for dim in range(4):
            assert abs((power * power.roll(1, dim)).mean() / power.var()) < 4.5 / noise.numel() ** 0.5


@pytest.mark.parametrize("kind", ["pil", "float"])
def test_a_sample_does_not_depend_on_the_rest_of_its_batch(kind):
    """Small batches are drawn for together and cut apart, and in some of them no sample draws a step."""
    steps = [v2.RandomHorizontalFlip(), v2.RandomApply([v2.ColorJitter(0.4, 0.4)], 0.2), v2.Resize((21, 19))]
    steps += [v2.RandAugment(), v2.RandomChannelPermutation(), v2.ToImage(), v2.RandomErasing(value="random")]
    cached = cache(Listed(make_items(kind, 3, RAGGED * 12), v2.Compose(steps)))
    assert "per sample" not in str(cached.explain())
    orders = [[*range(48)]], [[n] for n in range(48)], BatchSampler(SequentialSampler(cached), 3, False)
    whole, *others = (
        torch.cat([x for x, _ in loader(cached, batch_sampler=order, seed=0)]) for order in orders
    )
    assert all(torch.equal(other, whole) for other in others)
