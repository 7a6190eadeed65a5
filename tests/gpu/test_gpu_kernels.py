"""The fused CUDA kernels: that they compile, their self-test, and that the emulator notices mistakes.

`test_kernels` and `test_contract` compare their pixels with torchvision's.
"""

import re
import shutil
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from cachedata import CacheError, CacheWarning, stochastic
from cachedata.kernels.cuda import kernel_set, nvrtc, selftest
from cachedata.kernels.runner import Runner
from cachedata.loader import streams
from tests.support import emulator, gpus
from tests.support.catalogue import photo
from tests.support.common import Custom, Listed, as_kind, assert_same, cache, loader

pytestmark = pytest.mark.usefixtures("one_probe")

SIZES = (24, 31), (37, 20), (26, 26), (45, 52)
MASK_DTYPES = torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32


def images(kind="chw", channels=3):
    return [as_kind(photo(*size, channels, n), kind) for n, size in enumerate(SIZES)]


def every_inplace_op():
    steps = [
        v2.ColorJitter(0.4, 0.4, 0.4),
        v2.RandomEqualize(1),
        v2.RandomAutocontrast(1),
        v2.RandomRotation(40),
    ]
    return [*steps, v2.RandomAdjustSharpness(2, 1), v2.RandomErasing(1)]


def masked(dtype, *steps):
    scale = {torch.int16: 100, torch.int32: 10**7, torch.int64: 10**16}.get(dtype, 1)
    masks = [torch.from_numpy(photo(*size, 1, 9)[..., 0].astype(np.int64)) for size in SIZES]
    masks = [
        (mask > 90) if dtype == torch.bool else ((mask - 60 * (scale > 1)) * scale).to(dtype)
        for mask in masks
    ]
    items = list(zip(images(), map(tv_tensors.Mask, masks), strict=True))
    return Custom(lambda self, i: self.transform(*self.items[i]), items, stochastic(v2.Compose(steps)))


def samples(dataset, launch=Runner.launch):
    with patch.object(Runner, "launch", launch):
        return next(iter(loader(dataset, len(dataset), collate_fn=list, seed=0)))


@pytest.fixture(params=[gpus.launch_emulated, pytest.param(gpus.launch_on_gpu, marks=pytest.mark.cuda)])
def fused(request):
    """Makes a dataset's samples in the fused kernels alone."""

    def run(dataset):
        with patch.object(kernel_set, "torch_kernel", side_effect=AssertionError("torch ops ran")):
            return samples(dataset, request.param)

    return run


@pytest.mark.parametrize("dtype", MASK_DTYPES)
@pytest.mark.parametrize("interpolation", [InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT])
@pytest.mark.slow
def test_masks_of_every_dtype(fused, dtype, interpolation):
    steps = [v2.Resize((30, 17), interpolation), v2.Pad(2, 1), v2.RandomRotation((33, 33), fill=1)]
    wide = torch.float32 if dtype in (torch.bool, torch.float32) else torch.int64
    dataset = masked(dtype, *steps, v2.ToDtype({tv_tensors.Mask: wide, "others": None}))
    cached = cache(dataset)
    ours = fused(cached)
    assert_same(ours, samples(cached))
    if dtype in (torch.bool, torch.uint8, torch.int16):  # Torchvision takes larger ones through float32.
        assert_same(ours, [dataset[n] for n in range(len(dataset))])


@pytest.mark.parametrize("channels", [5, 9])
def test_many_channels(fused, channels):
    steps = [v2.Resize((11, 13)), v2.RandomChannelPermutation(), v2.RandomInvert(), v2.RandomRotation(40)]
    cached = cache(Listed(images("float", channels), stochastic(v2.Compose(steps))))
    assert_same(fused(cached), samples(cached), 1e-5)


@pytest.mark.parametrize("kind", ["pil", "chw"])
def test_as_many_threads_as_a_gpu_has(fused, monkeypatch, kind):
    monkeypatch.setattr(emulator.Emulator, "threads", None)
    cached = cache(Listed(images(kind), v2.Compose(every_inplace_op())))
    assert_same(fused(cached), samples(cached))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "blamed"),
    [
        ("inplace_ops.cu", "    __syncthreads();\n    return copy;", "    return copy;", "warp"),
        ("inplace_ops.cu", "        }\n        __syncthreads();", "        }", "in-place"),
        ("windows.cu", "blockIdx.x % blocks * blockDim.x + ", "", "window"),
    ],
    ids=["a barrier in an op", "the barrier between ops", "an image's later blocks"],
)
def test_the_self_test_notices_a_mistake_in_the_source(tmp_path, file, right, wrong, blamed):
    sources = shutil.copytree(emulator.SOURCES, tmp_path / "cuda")
    (sources / file).write_text((sources / file).read_text().replace(right, wrong))
    cached = cache(Listed(images(), v2.Compose([v2.RandomInvert(1), v2.RandomRotation(40)])))
    with (
        gpus.emulating(emulator.Emulator(sources)) as kernels,
        pytest.warns(CacheWarning, match=f"{blamed} kernel"),
    ):
        samples(cached, lambda *given: gpus.run_passes("cpu", kernels, *given))


@pytest.mark.parametrize("fill", [float("nan"), float("inf")])
def test_a_fill_that_is_not_finite_is_no_fault(fused, fill):
    for step in (
        v2.RandomCrop(20, 2, fill=fill),
        v2.RandomErasing(1, value=fill),
        v2.RandomRotation(20, fill=fill),
    ):
        cached = cache(Listed(images("float"), step))
        assert_same(fused(cached), samples(cached))


def test_the_emulator_notices_an_overrun(monkeypatch):
    launch = emulator.Emulator.launch

    def one_short(self, program, blocks, tensors, numbers):
        launch(self, program, blocks, (*tensors[:2], tensors[2][:-1]), numbers)

    monkeypatch.setattr(emulator.Emulator, "launch", one_short)
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        samples(cache(Listed(images(), v2.RandomCrop(9))), gpus.launch_emulated)


@pytest.fixture(scope="module")
def programs():
    """Every in-place kernel, and windows that between them take every value of every macro."""
    found = set()

    def note(self, stages):
        first = stages[0]
        in_place = first.out is first.source
        found.add(
            kernel_set.inplace_ops.program(first.source) if in_place else kernel_set.windows.program(first)
        )

    tail = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.3])]
    datasets = [
        *(masked(dtype, v2.RandomResizedCrop(9), v2.RandomRotation(9)) for dtype in MASK_DTYPES[2:]),
        Listed(images("pil"), v2.Compose([v2.RandomResizedCrop(9, interpolation=3), *tail])),
        *(Listed(images("pil"), v2.RandomResizedCrop(9, interpolation=n)) for n in (0, 1, 4, 5)),
        Listed(images("float", 5), v2.RandomResizedCrop(9, interpolation=3)),
        *(
            Listed(
                images("float", 4), v2.Compose([v2.RandomCrop(9, 2, padding_mode=mode), v2.ToDtype(dtype)])
            )
            for mode, dtype in (
                ("constant", torch.half),
                ("edge", torch.bfloat16),
                ("reflect", torch.float32),
            )
        ),
    ]
    with patch.object(kernel_set.KernelSet, "_launcher", note):
        for dataset in datasets:
            samples(cache(dataset), gpus.launch_emulated)
    return sorted(found)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_every_kernel_compiles_and_spills_no_register(programs, capability, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # What comes from NVRTC's cache has no log.
    assert len({program for program in programs if program.name == "inplace_ops"}) == 5
    for program in programs:
        image, log = nvrtc.compiled(capability, program)
        assert image.startswith(b"\x7fELF")
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0"] * 3, (program, log)


def test_a_gpu_that_nvrtc_does_not_know(programs):
    pytest.importorskip("cuda.bindings")
    assert b".target sm_1" in nvrtc.compiled((99, 0), programs[-1]).image
    assert b".target sm_90\n" in nvrtc.compiled((9, 9), programs[-1]).image
    with pytest.raises(CacheError, match="is older than"):
        nvrtc.compiled((2, 0), programs[-1])


@pytest.mark.cuda
def test_ptx_for_an_earlier_gpu_runs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 9))
    monkeypatch.setattr(
        streams, "kernel_set", lambda device: kernel_set.KernelSet(streams.side_stream(device))
    )
    cached = cache(Listed(images(), v2.Compose(every_inplace_op())))
    assert_same(samples(cached, gpus.launch_on_gpu), samples(cached))


def does_nothing(launch, program, blocks, tensors, numbers):
    pass


def misses_the_last_block(launch, program, blocks, tensors, numbers):
    launch(program, blocks - 1, tensors, numbers)


def is_one_level_off(launch, program, blocks, tensors, numbers):
    launch(program, blocks, tensors, numbers)
    tensors[1 if program.name == "inplace_ops" else 2].add_(1)


def fails_to_launch(launch, program, blocks, tensors, numbers):
    raise CacheError("CUDA reports CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES.")


@pytest.mark.parametrize("name", ["windows", "inplace_ops"])
@pytest.mark.parametrize("fault", [does_nothing, misses_the_last_block, is_one_level_off, fails_to_launch])
def test_torch_ops_take_over_from_a_faulty_kernel(monkeypatch, name, fault):
    right = emulator.shared().launch

    def launch(program, *arguments):
        return fault(right, program, *arguments) if program.name == name else right(program, *arguments)

    monkeypatch.setattr(emulator.shared(), "launch", launch)
    cached = cache(Listed(images(), v2.Compose([v2.RandomCrop(16), *every_inplace_op()])))
    with gpus.emulating() as kernels, pytest.warns(CacheWarning, match="slower torch ops") as warned:
        ours = [samples(cached, lambda *given: gpus.run_passes("cpu", kernels, *given)) for _ in range(2)]
    assert len(warned) == 1
    assert_same(ours, [samples(cached)] * 2)


def test_a_kernel_is_tested_once_for_each_way_through_it():
    cached = cache(
        Listed(images(), v2.Compose([v2.RandomCrop(16), v2.RandomRotation(9), v2.GaussianBlur(3)]))
    )
    with gpus.emulating() as kernels, patch.object(selftest, "agrees", wraps=selftest.agrees) as agrees:
        for _ in range(2):
            samples(cached, lambda *given: gpus.run_passes("cpu", kernels, *given))
    assert (agrees.call_count, kernels.failure) == (3, None)


@pytest.mark.parametrize(
    ("broken", "advice"),
    [
        ({"import_module": lambda name: __import__("not_installed")}, "Install cuda-bindings"),
        (
            {"compiled": lambda *_: nvrtc._checked(type("Status", (), {"value": 6, "name": "ERROR"}))},
            "report",
        ),
    ],
)
def test_torch_ops_take_over_from_a_kernel_that_does_not_compile(monkeypatch, broken, advice):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    cached, kernels = cache(Listed(images(), v2.RandomRotation(9))), kernel_set.KernelSet(gpus.Stream())
    with patch.multiple(nvrtc, **broken):
        with pytest.warns(CacheWarning, match=advice):
            first = samples(cached, lambda *given: gpus.run_passes("cpu", kernels, *given))
        with warnings.catch_warnings(action="error"):
            second = samples(cached, lambda *given: gpus.run_passes("cpu", kernels, *given))
    assert_same([first, second], [samples(cached)] * 2)
