"""Every rule, on fake CUDA tensors and on real ones. A new rule is tested here as soon as it is listed."""

import inspect
import warnings

import gpus
import pytest
import torch
from support import Listed, as_kind, assert_same, cache, loader, pictures, pixels, tail
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from cachedata import CacheError, CacheWarning, stochastic
from cachedata.augment.kinds import kind_of
from cachedata.augment.rule import NoRule
from cachedata.augment.rules import RULES, bind
from cachedata.kernels import cuda, nvrtc
from cachedata.kernels.primitives import Border, Filter

#: Values for constructors' arguments, by name. The first of each is used, and then the others one at a time.
SETTINGS = {
    "size": [(9, 8)],
    "padding": [2],
    "padding_mode": ["constant", "edge", "reflect", "symmetric"],
    "interpolation": [
        InterpolationMode(name) for name in ("bilinear", "bicubic", "nearest", "nearest-exact")
    ],
    "mean": [[0.5]],
    "std": [[0.2]],
    "dtype": [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8],
}


def examples(cls):
    """Datasets that give `cls`, in each of its settings, each kind of ragged image that its rule takes."""
    first = {
        name: values[0] for name, values in SETTINGS.items() if name in inspect.signature(cls).parameters
    }
    found = []
    for settings in [first, *({**first, name: value} for name in first for value in SETTINGS[name][1:])]:
        for kind in ("pil", "chw", "float"):
            step, items = cls(**settings), [as_kind(pixels(12 + n, 15, 3, n), kind) for n in range(3)]
            try:
                bind(step, kind_of(items[0]))
            except NoRule:
                continue
            steps = [step, v2.ToImage(), v2.CenterCrop(8)]
            found.append(cache(Listed(items, stochastic(v1.Compose(steps)))))
    assert found, f"no setting of {cls.__name__} is batched"
    return found


def named(cls):
    return ("v2." if "v2" in cls.__module__ else "v1.") + cls.__name__


@pytest.fixture
def fake(monkeypatch):
    return gpus.Fake(monkeypatch)


@pytest.mark.parametrize("cls", RULES, ids=named)
def test_a_rule_on_fake_tensors(fake, cls):
    for cached in examples(cls):
        before = len(fake.operations)
        (images, labels), expected = (next(iter(loader(cached, 3, device=d))) for d in (fake.device, "cpu"))
        assert (images.device, labels.device) == (fake.device, fake.device)
        assert (images.shape, images.dtype) == (expected[0].shape, expected[0].dtype)
        assert "index" in fake.operations[before:], "the pixels were made on the host"


@pytest.mark.cuda
@pytest.mark.parametrize("cls", RULES, ids=named)
def test_a_rule_on_a_gpu(kernels, cls):
    for cached in examples(cls):
        ours, expected = (next(iter(loader(cached, 3, device=d, seed=0)))[0] for d in ("cuda", "cpu"))
        resamples = not RULES[cls].free
        assert_same(ours.cpu(), expected, resamples * (2 if expected.dtype == torch.uint8 else 1e-5))


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + HOST, "host"),
        (lambda x: x.sum().item(), "synchronizes"),
        (lambda x: x.nonzero(), "synchronizes"),
        (lambda x: x[x > 0], "synchronizes"),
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


def operations(fake, items, steps, batch_size, resident):
    batches = loader(
        cache(Listed(items, v1.Compose([*steps, *tail(v1, "pil", 3)]))),
        batch_size,
        device=fake.device,
        resident=resident,
        sampler=range(batch_size),
    )
    list(batches)
    fake.operations.clear()
    list(batches)
    return list(fake.operations)


@pytest.mark.parametrize("resident", [True, False])
def test_operations_on_small(fake, resident):
    steps = [v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip()]
    few, many = (operations(fake, pictures(256, (32, 32)), steps, size, resident) for size in (2, 256))
    assert few == many
    assert len(many) <= (12 if resident else 13)


def test_operations_on_ragged_images_do_not_grow_with_the_batch(fake):
    items = [as_kind(pixels(60 + n % 31, 90 - n % 23, 3), "pil") for n in range(256)]
    steps = [v1.RandomResizedCrop(32), v1.RandomHorizontalFlip()]
    few, many = (len(operations(fake, items, steps, size, True)) for size in (4, 256))
    assert many <= few + 3  # Rows that end near the buffer's end are read another way.


KERNELS = [
    cuda.Settings(True, 3, False, Filter.BILINEAR, Border.NONE, True, 4, False),
    cuda.Settings(False, 1, True, Filter.NONE, Border.REFLECT, False, 2, False),
]


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
@pytest.mark.parametrize("settings", KERNELS)
def test_the_kernel_compiles(capability, settings):
    pytest.importorskip("cuda.bindings")
    assert nvrtc.compiled(capability, settings).startswith(b"\x7fELF")


def test_without_the_bindings_torch_ops_take_over(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(nvrtc, "import_module", lambda name: __import__("not_installed"))
    stream = gpus.Stream()
    with pytest.warns(CacheWarning, match="slower torch ops"):
        assert nvrtc.launcher(stream, KERNELS[0]) is None
    with warnings.catch_warnings(action="error"):
        assert nvrtc.launcher(stream, KERNELS[0]) is None


def test_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(CacheError, match="from 0 to 1"):
        loader([1], device="cuda:2")
