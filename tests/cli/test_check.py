"""`cachedata check`."""

import json

import pytest
import torch

from cachedata.cli import main
from cachedata.cli.check import cases, run
from cachedata.kernels.blends import Blend, Mix
from cachedata.kernels.cpu import kernel_set as fused
from cachedata.kernels.cuda import selftest
from cachedata.kernels.cuda.kernel_set import KernelSet
from cachedata.kernels.inplace_ops import Blur, Colour, InPlaceOp, Interpolation, Op, Warp
from cachedata.loader import streams
from cachedata.transforms.lowering import Lowering
from tests.support import gpus

pytestmark = pytest.mark.usefixtures("one_probe")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(run, "_SECONDS", 0.001)


def narrow(monkeypatch, *names):
    chosen = [case for case in cases.primitives() if case.name in names and case.input != "float32"]
    monkeypatch.setattr(run, "primitives", lambda: chosen)
    monkeypatch.setattr(run, "workloads", dict)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_everything_passes_and_every_primitive_is_tried(capsys, monkeypatch, device):
    applied, apply = [], Lowering.add_inplace
    monkeypatch.setattr(Lowering, "add_inplace", lambda self, op: (applied.append(op), apply(self, op)))
    code, result = main(["check", "--json", "--device", device]), json.loads(capsys.readouterr().out)
    (report,) = result["devices"]
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert (code, result["passed"]) == (0, True)
    assert report["kernels"] == ("numba" if device == "cpu" else "fused CUDA")
    assert torch.__version__.startswith(result["versions"]["torch"])
    assert all(check["samples_per_second"] > 0 for check in report["checks"] if "loader" in check["name"])
    assert set(map(type, applied)) == {Mix, *InPlaceOp.__subclasses__()} - {Blend}
    assert {one.interpolation for one in applied if type(one) is Warp} == set(Interpolation)
    ops = {op for one in applied if type(one) is Colour for op in one.numbers[..., 0].flat}
    assert ops == set(Op) - {Op.SOLARIZE_ADD}, "torchvision has every operation but timm's"


def test_a_wrong_kernel_and_an_error_are_reported_and_the_rest_goes_on(capsys, monkeypatch):
    def prepare(images, op, right=fused.prepare_inplace):
        if type(op) is Warp:
            raise OSError("no room")
        return (lambda first, last: None) if type(op) is Blur else right(images, op)

    narrow(monkeypatch, "blur", "bilinear warp", "hue")
    monkeypatch.setattr(fused, "prepare_inplace", prepare)
    assert main(["check", "--device", "cpu"]) == 1
    *_, blur, _, hue, warp, _, differs, raises, verdict = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in (blur, hue, warp)] == ["FAIL", "pass", "FAIL"]
    assert differs.startswith("cpu, blur (PIL): ")
    assert "differ from torchvision's" in differs
    assert (raises, verdict) == ("cpu, bilinear warp (PIL): OSError: no room", "2 of 4 checks failed.")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The fused CUDA kernels")
def test_torch_ops_that_took_over_are_a_failure(capsys, monkeypatch):
    narrow(monkeypatch, "blur")
    kernels = KernelSet(streams.side_stream(gpus.Real.device))
    monkeypatch.setattr(streams, "kernel_set", lambda device: kernels)
    monkeypatch.setattr(selftest, "agrees", lambda stage, run: False)
    assert main(["check", "--device", "cuda"]) == 1
    *_, problem, verdict = capsys.readouterr().out.splitlines()
    assert "torch ops took over" in problem
    assert verdict == "1 of 2 checks failed."


def test_a_device_that_is_none(capsys):
    assert main(["check", "--device", "gpu"]) == 1
    assert "not a device" in capsys.readouterr().err
