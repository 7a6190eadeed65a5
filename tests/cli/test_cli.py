"""The command line."""

import json
import sys

import pytest

from cachedata import CachedDataset
from cachedata.cli import main
from cachedata.cli.bench import compare
from cachedata.cli.bench.advice import advice
from cachedata.cli.commands import bench
from tests.support.common import cache, run_python

SOURCE = """
from tests.support.common import Custom, Listed, augmentation, pictures
print("chatter")
ready = Listed(pictures(30), augmentation())
number = 3
def make():
    return ready
def broken():
    return 1 / 0
def wrapped():
    import cachedata
    return cachedata.CachedDataset(ready)
empty = []
ragged = [[1], [1, 2]]
def bare(count):
    return Listed(pictures(count))
def steps():
    import time, torch, torchvision
    def dawdle(image):
        time.sleep(0.002)
        return image + torch.rand(1)
    return torchvision.transforms.Compose([augmentation(), dawdle])
holed = Custom(lambda self, index: 1 // (index != 3), range(10))
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "_LEAST", 0.02)
    monkeypatch.setattr(compare, "_PAUSE", 0)
    monkeypatch.setattr(bench, "_OWN_IMAGES", 12)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("source", ["mine.py:ready", "mine:make", "mine.py:wrapped"])
def test_json(capsys, source):
    options = "--json", "--batch-size", "8", "--device", "cpu", "--backend", "memory"
    assert main(["bench", source, *options]) == 0
    result = json.loads(capsys.readouterr().out)
    theirs, ours = result["stock"], result["cachedata"]
    assert (result["samples"], result["batch_size"], result["device"]) == (30, 8, "cpu")
    assert result["ratio"] == pytest.approx(ours["samples_per_second"] / theirs["samples_per_second"])
    assert 30 * 12 * 14 * 3 <= result["cache_bytes"] < 30 * 12 * 14 * 4
    assert min(theirs["peak_memory_bytes"], ours["peak_memory_bytes"]) > 10**7


def test_a_folder(capsys, folder):
    assert main(["bench", str(folder)]) == 0
    out = capsys.readouterr().out
    assert "reading the cache and batched steps" in out and "to change" in out
    for words in ("24 samples", "samples/s", "ratio", "build time", "cache size", "peak memory", "paid off"):
        assert words in out


def test_it_names_the_step_that_takes_the_time(capsys):
    assert main(["bench", "mine.py:bare", "--arg", "count=16", "--transform", "mine:steps", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["samples"], result["route"]) == (16, "split")
    assert sum(result["stages"].values()) == pytest.approx(1) and result["stages"]["steps"] > 0
    cached = cache(sys.modules["mine"].bare(4), sys.modules["mine"].steps())
    assert "dawdle" in advice({"steps": 0.9, "kernels": 0.1}, cached.explain())[0]


def test_it_takes_the_options_of_build(capsys, tmp_path):
    options = "mine.py:holed", "--path", "here", "--compression", "zstd", "--on-error", "skip", "--json"
    assert main(["bench", *options]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["backend"], result["compression"], result["built"]) == ("zarr", "zstd", True)
    assert len(CachedDataset.open("here")) == 9


def test_without_a_source_it_says_what_it_made(capsys):
    assert main(["bench", "--backend", "lmdb"]) == 0
    out = capsys.readouterr().out
    assert "12 synthetic JPEGs" in out and "(lmdb)" in out


@pytest.mark.parametrize(("build", "ours", "epoch"), [(0.5, 1, 1), (18, 1, 2), (19, 1, 3), (1, 10, None)])
def test_break_even(build, ours, epoch):
    assert compare.break_even(build, 10, ours) == epoch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "not a folder"),
        (["."], "subfolder"),
        (["absent.py:x"], "no file absent.py"),
        (["absent:x"], "No module named 'absent'"),
        (["mine.py:nothing"], "has no 'nothing'"),
        (["mine.py:number"], "not a dataset"),
        (["mine.py:broken"], "mine.py, line 9): ZeroDivisionError"),
        (["mine.py:empty"], "no samples"),
        (["mine.py:ragged"], "PyTorch's DataLoader cannot load"),
        (["--device", "gpu"], "not a device"),
    ],
)
def test_mistakes_get_a_message(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["bench", "--batch-size", "0"], ["bench", "--backend", "tape"]])
def test_wrong_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_help_does_not_import_torch():
    result = run_python("-X", "importtime", "-m", "cachedata", "bench", "--help")
    assert "--batch-size" in result.stdout
    assert "torch" not in result.stderr
