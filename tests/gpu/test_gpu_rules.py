"""Every rule, on fake CUDA tensors and on real ones. A new rule comes here with its case in the catalogue."""

from contextlib import suppress

import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from cachedata import CacheError, stochastic
from cachedata.transforms.registry import bind
from cachedata.transforms.rule import NoRule
from cachedata.transforms.rules.containers import CONTAINERS
from cachedata.transforms.specs import spec_of
from tests.support import gpus
from tests.support.catalogue import CASES, SCRIPTED, Case, photo
from tests.support.common import Custom, Listed, as_kind, assert_same, cache, loader, pictures, pixels

pytestmark = pytest.mark.usefixtures("one_probe")

#: Beside the catalogue's: the settings that take other ways through the windows.
EVERY = [
    *CASES,
    *SCRIPTED[1:4],
    *(Case("Pad", {"padding": 2, "padding_mode": mode}) for mode in ("edge", "symmetric")),
    *(
        Case("Resize", {"size": (9, 8), "interpolation": InterpolationMode(name)}, 2)
        for name in ("bicubic", "nearest", "nearest-exact")
    ),
    *(
        Case("ConvertImageDtype", {"dtype": dtype})
        for dtype in (torch.float16, torch.bfloat16, torch.float64)
    ),
    Case("GaussianNoise", {}, 1),
    Case("RandomErasing", {"p": 1, "value": "random"}, 0, 0.001),
]


def examples(case):
    """Return datasets that give a case each back end's arithmetic, on ragged and on equal images."""
    found = []
    for module, kind, growth in ((v1, "pil", 1), (v1, "chw", 0), (v2, "float", 1)):
        step = case.make(module if module in case.modules else v2, 1 if kind == "float" else 255)
        items = [as_kind(photo(24 + growth * n, 25, 3, n), kind) for n in range(4)]
        with suppress(NoRule):
            bind(step, spec_of(items[0]))
            steps = [step, v2.ToImage(), v2.CenterCrop(8)]
            found.append(cache(Listed(items, stochastic(v1.Compose(steps)))))
    assert found, f"no setting of {case.name} is batched"
    return found


def first_batch(cached, device):
    return next(iter(loader(cached, 32, sampler=[0, 1, 2, 3] * 8, device=device, seed=0)))


@pytest.fixture
def fake(monkeypatch):
    return gpus.Fake(monkeypatch)


#: Fake tensors are slow, so they get one setting of each rule, and more only where the kernels differ.
SOME = [*{case.name: case for case in CASES}.values(), *EVERY[len(CASES) :]]
SOME += [next(case for case in CASES if case.name == name) for name in ("RandomAffine", "RandomPerspective")]


@pytest.mark.parametrize("case", SOME, ids=lambda case: case.name)
def test_a_rule_on_fake_tensors(fake, case):
    # These only combine other rules.
    combines = "Aug" in case.name or getattr(v2, case.name) in CONTAINERS
    for cached in examples(case)[: 1 if combines else None]:
        before = len(fake.operations)
        (images, labels), expected = (first_batch(cached, device) for device in (fake.device, "cpu"))
        assert (images.device, labels.device) == (fake.device, fake.device)
        assert (images.shape, images.dtype) == (expected[0].shape, expected[0].dtype)
        assert {*fake.operations[before:]} - {"_to_copy", "clone"}, "the pixels were made on the host"


@pytest.mark.cuda
@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.name)
def test_a_rule_on_a_gpu(kernels, case):
    for cached in examples(case):
        ours, expected = (first_batch(cached, device)[0].cpu() for device in ("cuda", "cpu"))
        tolerance = case.levels if expected.dtype == torch.uint8 else 2e-5
        assert ours.dtype == expected.dtype
        assert ((ours.double() - expected.double()).abs() > tolerance).double().mean() <= case.strays


@pytest.mark.parametrize("device", ["late", pytest.param("real", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("resident", [True, False])
def test_in_place_ops_and_masks_reach_the_device(monkeypatch, device, resident):
    gpu = gpus.Late(monkeypatch) if device == "late" else gpus.Real()
    steps = [v2.RandomCrop(16), v2.RandomRotation(30), v2.ColorJitter(0.4), v2.Grayscale(), v2.ToImage()]
    steps += [v2.ToDtype({tv_tensors.Mask: torch.int64, "others": torch.float32}), v2.RandomInvert()]
    items = [
        (image, tv_tensors.Mask(pixels(20, 22, 1, n)[..., 0]))
        for n, image in enumerate(pictures(6, (20, 22)))
    ]
    cached = cache(Custom(lambda self, index: self.transform(*self.items[index]), items, v2.Compose(steps)))
    batches = [gpu.read(batch) for batch in loader(cached, 3, device=gpu.device, seed=0, resident=resident)]
    gpu.synchronize()
    assert_same(batches, list(loader(cached, 3, seed=0)))


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + HOST, "host"),
        (lambda x: x.sum().item(), "synchronizes"),
        (lambda x: x.nonzero(), "synchronizes"),
        (lambda x: x[x < 0], "nonzero"),
        (lambda x: x.cpu(), "host"),
        (lambda x: HOST.to(x.device), "blocking"),
        (lambda x: x[HOST], "host"),
        (lambda x: torch.logical_or(x, x), "logical_or"),
    ],
)
def test_fake_tensors_catch_mistakes(fake, mistake, error):
    with fake.on_side_stream(fake.side), pytest.raises((AssertionError, RuntimeError), match=error):
        mistake(torch.empty(4, device="cuda:0"))


HOST = torch.zeros(4, dtype=torch.int64)


def test_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(CacheError, match="from 0 to 1"):
        loader([1], device="cuda:2")
