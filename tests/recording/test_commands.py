"""The commands, on a dataset that takes the recorded route."""

import gc
import json
import sys

import pytest
from PIL import Image

from cachedata.cli import main
from tests.support.common import assert_same_samples
from tests.support.disk import both_backends, find_bytes, overwrite
from tests.support.recorded import Crops, recorded

pytestmark = pytest.mark.filterwarnings("ignore:.* is slower with")


@pytest.fixture
def run(photos, root, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CACHEDATA_DIR", str(root))
    monkeypatch.chdir(tmp_path)
    source = f"from tests.support.recorded import Crops\ndataset = Crops({list(map(str, photos))})"
    (tmp_path / "crops.py").write_text(source)

    def run(*arguments, code=0):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == code
        output = capsys.readouterr()
        return json.loads(output.out) if output.out else output.err

    yield run
    sys.modules.pop("crops", None)


@both_backends
def test_from_explain_to_prune(run, kind, photos, root, decodes):
    pixels = sum(len(Image.open(photo).tobytes()) for photo in photos)
    forecast = run("explain", "crops:dataset")
    assert (forecast["route"], forecast["nbytes"]) == ("recorded", pytest.approx(pixels, 0.05))
    built = run("build", "crops:dataset", "--backend", kind, "--num-workers", 0)
    assert (built["built"], built["route"], built["backend"]) == (True, "recorded", kind)
    assert not run("build", "crops:dataset")["built"]

    cached = recorded(Crops(photos, 8), path=root)
    decodes.clear()
    cached.__getitems__(range(12))
    assert str(cached.explain().path) == built["path"] and not decodes

    (listed,), explained = run("ls"), run("explain", built["path"])
    for entry in (listed, explained):
        assert (entry["route"], entry["samples"], entry["cached"]) == ("recorded", 12, ["PIL.Image.open"])
    assert run("verify")[0]["ok"] and not run("prune")["removed"]

    file, at = find_bytes(root, Image.open(photos[7]).tobytes())
    overwrite(file, at + 9, bytes(9))
    assert "checksums differ for record " in run("verify", code=1)[0]["problem"]
    assert_same_samples(cached, Crops(photos, 8))
    del cached  # Windows keeps the folder of a file that is mapped.
    gc.collect()
    assert len(run("prune")["removed"]) == 1 and not list(root.iterdir())


def test_build_fails_if_nothing_goes_to_disk(run, photos):
    assert "cannot be written" in str(run("build", "crops:dataset", "--path", photos[0] / "root", code=1))
    assert "Nothing was built" in str(run("build", "crops:dataset", "--max-bytes", "1kB", code=1))
