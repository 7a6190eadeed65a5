"""The first run on a machine: what stands in for a loop gives its bits, while a helper compiles it."""

import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from cachedata.kernels import stand_ins
from cachedata.kernels.cpu import background
from tests.support.common import Listed, as_kind, assert_same, cache, loader, pixels, run_python

TAIL = [v1.ToTensor(), v1.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
BICUBIC = InterpolationMode.BICUBIC
PIPELINES = {
    "small": [v1.RandomCrop(20, padding=4), v1.RandomHorizontalFlip(), *TAIL],
    "reflect": [v1.RandomCrop(20, padding=4, padding_mode="reflect"), v1.PILToTensor()],
    "train": [v1.RandomResizedCrop(37), v1.RandomHorizontalFlip(), *TAIL],
    "bicubic": [v2.RandomVerticalFlip(), v2.RandomResizedCrop((9, 50), interpolation=BICUBIC), *TAIL],
    "heavy": [v1.RandomResizedCrop(31), v1.TrivialAugmentWide(), *TAIL, v1.RandomErasing(0.5, value=0.3)],
    "policy": [v1.RandAugment(3, 14, fill=(9, 99, 199)), v1.AutoAugment(), v1.CenterCrop(20), *TAIL],
    "jitter": [v2.ColorJitter(0.9, 0.9, 0.9, 0.2), v2.RandomGrayscale(), v2.RandomCrop(20), *TAIL],
    "warps": [
        v1.RandomRotation(90, expand=True),
        v1.RandomPerspective(interpolation=InterpolationMode.NEAREST),
        v1.Resize((20, 20)),
        *TAIL,
    ],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_stand_ins_give_the_loops_bits(name, monkeypatch, one_probe, one_thread):
    sides = np.random.default_rng(0).integers(20, 90, (192, 2))
    items = [as_kind(pixels(*size, 3, seed) // (1 + seed % 3), "pil") for seed, size in enumerate(sides)]
    cached, stood_in = cache(Listed(items, v1.Compose(PIPELINES[name]))), []
    expected = list(loader(cached, 48, seed=1))

    def never_compiled(stand_in, loop, first, last):
        stood_in.append(loop)
        for span in (first, first + 5), (first + 5, last):
            stand_in(*span)

    monkeypatch.delenv("CACHEDATA_KERNELS")
    monkeypatch.setattr(background, "or_else", never_compiled)
    assert_same(list(loader(cached, 48, seed=1)), expected)
    assert stood_in


def test_a_fused_sum_is_rounded_once():
    """The products lie halfway between two float32s, and what is added is too small for a float64."""
    a = np.full(4, 1 + 2**-12, np.float32)
    c = np.array([2**-80, -(2**-80), 0, 3], np.float32)
    exact = [Fraction(float(a[0])) ** 2 + Fraction(float(each)) for each in c]
    found = stand_ins.fused(a, a, c)
    for value, truth in zip(found, exact, strict=True):
        error = abs(Fraction(float(value)) - truth)
        assert all(
            error <= abs(Fraction(float(np.nextafter(value, way))) - truth) for way in np.float32([0, 9])
        )
    assert found[0] > found[1]


FIRST_RUN = """
import sys, time, torch, zlib
from cachedata.kernels.cpu import background, gather
from tests.support.common import Listed, cache, loader, pictures, v1

steps = [v1.RandomCrop(16, padding=2), v1.ToTensor()]
cached = cache(Listed(pictures(8, (16, 20)), v1.Compose(steps)))
for epoch in range(2):
    batch = next(iter(loader(cached, 8, seed=0)))[0]
    loop = gather.gather
    print(zlib.crc32(batch.numpy()), len(loop.signatures), sum(loop.stats.cache_misses.values()))
    while any(helper.is_running() for helper in background._requests.values()):
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_two_ranks_start_at_once_on_an_empty_cache(tmp_path, monkeypatch):
    checksum = run_python("-c", FIRST_RUN).stdout.split()[0]
    monkeypatch.delenv("CACHEDATA_KERNELS")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", FIRST_RUN], **options) for _ in range(2)]
    outputs = [rank.communicate(timeout=240)[0].splitlines() for rank in ranks]
    # No loop for the first batch; then one that the rank has not compiled itself.
    assert [f"{checksum} 0 0", f"{checksum} 1 0"] in outputs
    assert all(first.startswith(checksum) and last == f"{checksum} 1 0" for first, last in outputs)


def test_a_loop_that_no_helper_delivers_is_compiled_here_and_says_so(tmp_path, monkeypatch, capsys):
    """As when the disk is full, so that a helper cannot save it. Here the helper just ends."""
    import numba

    from cachedata.kernels.cpu.jit import entry_point

    monkeypatch.delenv("CACHEDATA_KERNELS")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(background.interpreters, "command", lambda _: [sys.executable, "-c", "input()"])
    monkeypatch.setattr(background, "_OPEN_SECONDS", 0.2)
    background._explain_wait.cache_clear()

    @entry_point
    def double(values, first, last):
        for index in range(first, last):
            values[index] *= 2

    values, stood_in = torch.ones(3).numpy(), []
    background.or_else(lambda *span: stood_in.append(span), lambda *span: double(values, *span), 0, 2)
    assert (stood_in, values.tolist(), capsys.readouterr().err) == ([(0, 2)], [1, 1, 1], "")
    double(values, 0, 2)
    assert values.tolist() == [2, 2, 1]
    assert capsys.readouterr().err.count("compiling kernels") == 1
