"""The commands that make and look after caches."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.cli import main
from tests.support.common import (
    assert_same_samples,
    augmentation,
    cache,
    pictures,
    run_python,
    write_image_folder,
)
from tests.support.disk import (
    both_backends,
    builds,
    files_in,
    folder_of,
    lasting,
    needs,
    read_manifest,
    snapshot,
    write_files,
    write_manifest,
)

SOURCE = """
import random
from tests.support.common import Custom, Listed, augmentation, pictures
from torchvision import transforms
print("chatter")
plain = Listed(pictures(30))
ready = Listed(pictures(30), transforms.Compose([transforms.Resize(11), augmentation()]))
steps = ready.transform
def make_steps(size=11):
    return steps
def step(picture):
    return picture.rotate(9)
noisy = Custom(lambda self, i: random.random(), range(9))
failing = Custom(lambda self, i: 1 // (i != 37), range(80))
number = 3
def wrapped():
    import cachedata
    return cachedata.CachedDataset(ready)
def exits():
    raise SystemExit(2)
"""


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path / "root"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)
    yield tmp_path / "root"
    sys.modules.pop("mine", None)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@both_backends
def test_a_script_finds_what_build_made(run, folder, kind, capsys):
    result = run("build", os.path.relpath(folder), "--backend", kind, "--path", "here", "--num-workers", 2)
    assert (result["built"], result["samples"], result["backend"]) == (True, 24, kind)
    for dataset in (ImageFolder(folder), ImageFolder(folder, augmentation())):
        cached = cache(dataset, path="here")
        assert str(folder_of(cached)) == result["path"]
        assert_same_samples(cached, dataset)
    assert main(["build", str(folder), "--path", "here"]) == 0
    assert "Up to date" in capsys.readouterr().out


@needs("lmdb")
@pytest.mark.parametrize("name", ["steps", "make_steps", "step"])
def test_build_with_a_transform(run, root, folder, name):
    results = [run("build", source, "--transform", f"mine:{name}") for source in (folder, "mine.py:plain")]
    mine = sys.modules["mine"]
    transform = mine.step if name == "step" else mine.steps
    assert results[0]["cached"] == ["step" if name == "step" else "Resize"]
    found = [cache(ImageFolder(folder, transform), path=root), cache(mine.plain, transform, path=root)]
    assert [str(folder_of(cached)) for cached in found] == [result["path"] for result in results]


def test_awkward_images_and_hidden_files(run, root, tmp_path, capsys):
    picture, exif = pictures(1)[0], Image.Exif()
    exif[0x0112] = 6  # To be turned, which ImageFolder does not do.
    (awkward := tmp_path / "my images" / "crème brûlée" / "deeper").mkdir(parents=True)
    (other := tmp_path / "my images" / "B").mkdir()
    picture.save(awkward / "turned.JPEG", exif=exif)
    picture.convert("CMYK").save(awkward / "ink é.Jpg")
    picture.convert("L").save(other / "grey one.jpg")
    picture.quantize(5).save(other / "palette.PNG")
    Image.fromarray(np.arange(0, 600, 5, dtype=np.uint16).reshape(10, 12)).save(other / "deep.png")
    picture.save(other / "plain.TIF")
    (other / "notes.txt").write_text("no image")
    truth = ImageFolder(other.parent)
    for name in (".ipynb_checkpoints/a.jpg", "B/._grey one.jpg", "B/.ipynb_checkpoints/b.jpg", ".DS_Store"):
        (other.parent / name).parent.mkdir(exist_ok=True)
        (other.parent / name).write_text("no image")
    result = run("build", "my images", "--backend", "zarr")
    assert result["hidden"] == [".DS_Store", ".ipynb_checkpoints", "B/._grey one.jpg", "B/.ipynb_checkpoints"]
    opened = CachedDataset.open(root)
    assert (len(opened), opened.classes) == (6, ["B", "crème brûlée"])
    assert_same_samples(opened, truth)
    assert str(folder_of(cache(truth, path=root))) == result["path"]
    assert main(["build", "my images"]) == 0
    assert (
        "skipped hidden files and folders: .DS_Store, .ipynb_checkpoints, B/._grey" in capsys.readouterr().err
    )


@needs("numcodecs")
def test_build_skips_and_compresses(run):
    result = run("build", "mine:failing", "--on-error", "skip", "--compression", "zstd")
    assert (result["samples"], result["backend"], result["compression"]) == (79, "zarr", "zstd")
    assert [entry["index"] for entry in result["skipped"]] == [37]


def test_explain(run, root, capsys):
    forecast = run("explain", "mine.py:ready")
    assert not root.exists()
    built = run("build", "mine.py:ready", "--backend", "zarr")
    assert (
        forecast["steps"]
        == built["steps"]
        == run("explain", "mine:plain", "--transform", "mine:steps")["steps"]
    )
    assert forecast["nbytes"] == pytest.approx(built["nbytes"], rel=0.5)
    stored = run("explain", built["path"])
    assert (stored["cached"], stored["not_stored"]) == (["Resize"], built["live"])
    assert "draws random numbers" in run("explain", "mine:noisy")["uncached_because"]
    assert main(["explain", str(root)]) == 0
    assert "belongs in transform=" in capsys.readouterr().out


@pytest.fixture
def crowd(root, tmp_path):
    """Caches in every state, by state, among things that are not ours."""
    dataset = write_files(tmp_path / "files", 80)
    folders = {"replaced": folder_of(lasting(dataset, root))}
    (dataset.folder / "37.txt").write_text("1")
    folders["ready"] = folder_of(lasting(dataset, root))
    folders["damaged"] = folder_of(lasting(range(3), root))
    (folders["damaged"] / "manifest.json").unlink()
    dataset.count = 79
    (dataset.folder / "37.txt").write_text("no number")
    with pytest.raises(CacheError):
        lasting(dataset, root)
    (folders["unfinished"],) = root.glob("*.partial")
    for name in (
        "notes.txt",
        "0123456789abcdef/data.mdb",
        "mine/manifest.json",
        "0123456789abcdef.partial/zarr.json",
    ):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text('{"format": 1}')
    return folders


def test_ls(run, root, crowd, capsys):
    entries = {entry["state"]: entry for entry in run("ls")}
    assert {state: entry["path"] for state, entry in entries.items()} == {s: str(f) for s, f in crowd.items()}
    ready = entries["ready"]
    assert (ready["samples"], ready["backend"], ready["dataset"]) == (80, "zarr", "Files")
    assert ready["nbytes"] == sum(map(os.path.getsize, files_in(crowd["ready"])))
    assert run("ls", crowd["ready"]) == run("ls", "--path", crowd["ready"]) == [ready]
    assert main(["ls", str(root)]) == 0
    assert f"{crowd['unfinished'].name}  unfinished" in capsys.readouterr().out


def test_prune(run, root, crowd):
    ours = {path for folder in crowd.values() for path in files_in(folder)}
    for name in ("README", "fields/mine/zarr.json", "work/mine.json"):
        (crowd["replaced"] / name).parent.mkdir(exist_ok=True)
        (crowd["replaced"] / name).write_text("mine")
    (crowd["damaged"] / "link").symlink_to(crowd["ready"])
    before = snapshot(root)
    planned = run("prune", "--dry-run")["removed"]
    assert snapshot(root) == before
    assert sorted(entry["state"] for entry in planned) == ["damaged", "replaced", "unfinished"]
    assert run("prune")["removed"] == planned
    assert [entry["state"] for entry in run("ls")] == ["ready"]
    assert len(CachedDataset.open(root)) == 80
    assert run("prune", "--older-than", 1)["removed"] == []
    manifest = read_manifest(crowd["ready"])
    write_manifest(crowd["ready"], manifest | {"created": manifest["created"] - 2 * 86400})
    assert len(run("prune", "--older-than", 1, "--dry-run")["removed"]) == 1
    run("prune", root, "--all")
    assert snapshot(root) == {path: content for path, content in before.items() if path not in ours}
    assert not crowd["ready"].exists()


def test_a_rebuild_spares_other_files_in_the_caches_folder(root):
    folder = folder_of(lasting(range(3), root))
    (folder / "mine.txt").write_text("mine")
    (folder / "zarr.json").unlink()
    assert list(lasting(range(3), root)) == [0, 1, 2]
    assert (os.listdir(folder), len(builds(root))) == (["mine.txt"], 1)


def test_a_missing_source_is_neither_damage_nor_a_reason_to_prune(run, root, tmp_path):
    (images := tmp_path / "images").mkdir()
    run("build", write_image_folder(images), "--backend", "zarr")
    shutil.rmtree(images)
    (result,) = run("verify")
    assert result["ok"]
    assert "is gone" in result["source_change"]
    assert run("prune")["removed"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build nowhere", "not a folder"),
        ("build .", "subfolder"),
        ("build mine:plain --transform steps", "module:name"),
        ("build mine:plain --transform mine:number", "not a transform"),
        ("build mine:plain --transform mine:nothing", "has no 'nothing'"),
        ("build mine:plain --path mine.py", "is a file"),
        ("build mine:plain --backend lmdb --compression zstd", "no compression"),
        ("build mine:wrapped", "CachedDataset already"),
        ("build mine:exits", "SystemExit"),
        ("build mine:noisy --backend zarr", "Nothing was built. Custom runs uncached"),
        ("build mine:failing --backend zarr", "--on-error skip"),
        ("explain mine:number", "not a dataset"),
        ("ls nowhere", "no folder"),
        ("prune mine.py", "is a file"),
        ("verify", "no cache in"),
    ],
)
def test_mistakes_get_a_message(capsys, arguments, message):
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", ["build", "build x --backend memory", "build x --num-workers -1", "ls a --path b", "explain"]
)
def test_wrong_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())


def test_help_ls_and_prune_do_not_import_torch(root):
    lasting(range(3), root)
    script = """
        import contextlib, sys
        from cachedata.cli import main
        for command in ("build", "explain", "ls", "verify", "prune"):
            with contextlib.suppress(SystemExit):
                main([command, "--help"])
        print(main(["ls"]), main(["prune", "--all"]), {"torch", "numpy"} & set(sys.modules))
    """
    out = run_python("-c", script).stdout
    assert (out.count("--json  "), out.splitlines()[-1]) == (5, "0 0 set()")
    assert os.listdir(root) == []


@both_backends
def test_bench_on_disk_leaves_nothing(run, root, kind, monkeypatch):
    from cachedata.cli.bench import compare

    monkeypatch.setattr(compare, "_LEAST", 0.01)
    monkeypatch.setattr(compare, "_PAUSE", 0)
    assert run("bench", "mine:ready", "--backend", kind, "--device", "cpu")["backend"] == kind
    assert not root.exists()


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.load(index)

    def load(self, index):
        return index * index


def test_ls_prints_the_released_names(root, capsys):
    CachedDataset(Squares(), only="load", path=root, progress=False)
    assert main(["ls"]) == 0
    header, row, _ = capsys.readouterr().out.splitlines()
    assert " ".join(header.split()) == "Name State Backend Samples Size Built Dataset Cached steps"
    assert row.split()[-1] == "Loads"
