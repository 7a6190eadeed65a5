"""A failure here breaks users' caches, checkpoints or seeded runs. Do not record again to make it pass."""

import json
import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from cachedata.builder.fingerprint.recipe import Fingerprint
from cachedata.tracing.sites import Sites

from . import cases

EXPECTED = json.loads((cases.RECORDED / "caches.json").read_text())
same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11) or not version("torchvision").startswith("0.29."),
    reason="recorded with Python 3.11 and torchvision 0.29",
)


def assert_recorded(name, fields):
    with np.load(cases.RECORDED / "batches.npz") as recorded:
        expected = [recorded[key] for key in recorded if key.startswith(f"{name}/")]
    for ours, theirs in zip(fields, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        # Another processor may round a rare pixel the other way. Labels must be equal.
        level = 0 if ours.ndim == 1 else 1 if ours.dtype == np.uint8 else 1 / 255 / 0.2
        difference = np.abs(ours.astype(float) - theirs)
        assert difference.max() <= level + 1e-5
        assert (difference > 1e-5).mean() < 0.01


@same_bytecode
@pytest.mark.parametrize("name", cases.FINGERPRINTS)
def test_fingerprints(name, tmp_path):
    if name == "albumentations" and not (find_spec(name) and version(name) == "2.0.8"):
        pytest.skip("recorded with albumentations 2.0.8")
    found, expected = cases.fingerprint(name, tmp_path), EXPECTED["fingerprints"][name]
    if name == "functions":  # The release also recorded a setting that nothing reads. Its cache still fits.
        with cases.fixed_versions():
            fingerprint = Fingerprint(Sites(cases.FINGERPRINTS[name](tmp_path)[0]))
        assert fingerprint.differences(expected["recipe"]["parts"]) == []
        found["recipe"]["parts"], found["name"] = expected["recipe"]["parts"], expected["name"]
    assert found == expected


@same_bytecode
@pytest.mark.parametrize("kind", cases.KINDS)
def test_the_files_of_a_cache(kind, tmp_path):
    dataset = cases.cache_of_kind(kind, tmp_path)
    if kind == "lmdb":  # Its two headers hold the writer's map size and flags, which no reader uses.
        released = next(cases.RECORDED.glob("lmdb/*/data.mdb")).read_bytes()
        with (dataset.explain().path / "data.mdb").open("r+b") as file:
            for start, length in ((32, 8), (44, 2), (4096 + 32, 8), (4096 + 44, 2)):
                file.seek(start)
                file.write(released[start : start + length])
    assert cases.files_of(dataset) == EXPECTED["files"][kind]


@same_bytecode
@pytest.mark.parametrize("kind", ["lmdb", "partial"])
def test_a_released_cache_is_found_and_reused(kind, tmp_path):
    shutil.copytree(cases.RECORDED / kind, tmp_path, dirs_exist_ok=True)
    (manifest,) = tmp_path.glob("*/manifest.json")
    before = manifest.read_bytes()
    dataset = cases.cache_of_kind(kind, tmp_path)
    assert list(tmp_path.glob("*/manifest.json")) == [manifest]
    assert manifest.read_bytes() == before
    assert str(dataset.explain().path) == str(manifest.parent)
    for index in (0, 39):
        image, label = dataset[index]
        assert label == index
        assert cases.picture(index).tobytes() in (image.tobytes(), image.transpose(0).tobytes())


@pytest.mark.parametrize("name", cases.BATCHES)
def test_seeded_batches(name):
    assert_recorded(name, cases.seeded_batches(name))


@pytest.mark.parametrize("name", cases.RESUMED)
def test_a_released_state_resumes(name):
    torch.manual_seed(11)
    loader = cases.resumable(name)
    loader.load_state_dict(torch.load(cases.RECORDED / "states.pt", weights_only=True)[name])
    assert_recorded(f"resumed, {name}", cases.fields([*loader, *loader]))


@pytest.mark.parametrize("name", cases.RESUMED)
def test_a_state_is_the_released_one(name):
    state, rest = cases.interrupted(name)
    expected = torch.load(cases.RECORDED / "states.pt", weights_only=True)[name]
    assert state == expected | {"loader": state["loader"]}  # That one is an address.
    assert_recorded(f"resumed, {name}", rest)


def without_added_keys(found, released):
    if type(found) is type(released) is dict:
        return {key: without_added_keys(found[key], released[key]) for key in found.keys() & released}
    if type(found) is type(released) is list and found and released:
        return [without_added_keys(found[0], released[0])]
    return found


def test_json_keys(tmp_path):
    released = EXPECTED["json keys"]
    assert without_added_keys(cases.json_keys(tmp_path), released) == released
