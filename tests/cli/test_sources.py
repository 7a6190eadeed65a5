"""The kinds of SOURCE, against ImageFolder or against what the script itself makes."""

import io
import json
import os
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest
from torch.utils import data
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, CacheError
from cachedata.cli import main
from cachedata.cli.source import load_source
from tests.support.common import assert_same_samples, write_image_folder


@pytest.fixture(autouse=True)
def truth(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path / "root"))
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    yield ImageFolder(write_image_folder(Path("images"), 4))
    sys.modules.pop("script", None)


@pytest.fixture
def build(capsys):
    def build(*arguments):
        capsys.readouterr()
        assert main(["build", *arguments, "--json", "--num-workers", "0"]) == 0
        return json.loads(capsys.readouterr().out)

    return build


def test_a_flat_folder(build, truth):
    Path("images/class0/._hidden.jpg").write_text("no image")
    Path("images/class0/notes.txt").write_text("no image")
    result = build("images/class0")
    assert result["hidden"] == ["._hidden.jpg"]
    assert_same_samples(CachedDataset.open(result["path"]), [truth[0][0], truth[1][0]])


def test_images_beside_splits_or_classes(capsys):
    Path("images/loose.jpg").write_bytes(Path("images/class0/000.jpg").read_bytes())
    assert len(load_source("images", {})[0]) == 4
    assert "loose.jpg" in capsys.readouterr().err
    os.rename("images/class0", "images/train")
    os.rename("images/class1", "images/val")
    with pytest.raises(CacheError, match="look like splits"):
        load_source("images", {})


def test_images_and_their_masks_are_not_two_classes():
    os.rename("images/class0", "images/Images")
    os.rename("images/class1", "images/masks")
    with pytest.raises(CacheError, match="parts of samples"):
        load_source("images", {})


def test_a_script_without_a_name_and_a_pattern_without_quotes(capsys):
    assert main(["bench", "train.py"]) == 1
    assert "cachedata run --build-only" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["build", "train-0.tar", "train-1.tar"])
    assert "Put it in quotes" in capsys.readouterr().err


def test_either_encoding_of_an_accent_finds_the_file():
    os.rename("images/class0", "images/\u00e9meu")
    Path("list.csv").write_bytes("images/e\u0301meu/000.jpg,1".encode())
    assert load_source("list.csv", {})[0][0][0].size == (70, 40)


ROWS = "".join(f"images/class{n % 3}/00{n}.jpg,class{n % 3}\n" for n in (0, 3, 1, 2))
TABLE = "path,label\n" + ROWS
FORMS = {
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "a separator line": "sep=;\n" + TABLE.replace(",", ";"),
    "a byte-order mark": "\ufeff" + TABLE,
    "a byte-order mark and no header": "\ufeff" + ROWS,
    "capitals": "PATH,Label,Note\n" + ROWS,
    "empty rows": "\n,\n" + TABLE.replace("\n", "\n\n,\n"),
    "a title": "Animals, by hand, 2024\n\n" + TABLE,
    "a title and semicolons": "Animals, all;\n;\n" + TABLE.replace(",", ";"),
    "a title and no header": "Animals\n" + ROWS,
    "windows": TABLE.replace("\n", "\r\n").replace("/", "\\"),
    "quotes and spaces": "".join('"{}", "{}" \n'.format(*row.split(",")) for row in TABLE.split()).replace(
        '" \n', '"\n'
    ),
    "row numbers": "".join(f"{n - 1 if n else ''},{row}\n" for n, row in enumerate(TABLE.split())),
    "the label first": "".join("{1};{0}\n".format(*row.split(",")) for row in TABLE.split()),
    "empty columns": "".join(f",{row},,\n" for row in TABLE.split()),
}


def test_a_csv_file_in_every_form_gives_one_cache(build, truth):
    Path("list.csv").write_text(TABLE)
    path = build("list.csv")["path"]
    opened = CachedDataset.open(path)
    assert_same_samples(opened, truth)
    assert (opened.targets, opened.class_to_idx) == (truth.targets, truth.class_to_idx)
    for form, text in FORMS.items():
        Path("LIST.CSV").write_bytes(text.encode())
        result = build("LIST.CSV")
        assert (result["path"], result["built"]) == (path, False), form


def test_an_opened_cache_gives_a_weighted_sampler_its_targets(build):
    opened = CachedDataset.open(build("images")["path"])
    weights = [float(target == opened.class_to_idx["class1"]) for target in opened.targets]
    assert {opened[index][1] for index in data.WeightedRandomSampler(weights, 9)} == {1}


@pytest.mark.parametrize(
    ("labels", "targets"),
    [("10 2 2.0", [10, 2, 2]), ("0.5 -1 1e2", [0.5, -1.0, 100.0]), ("b c a", [1, 2, 0])],
)
def test_labels_and_the_arguments_for_a_csv_file(labels, targets):
    rows = (f"00{n}.jpg,class{n}/00{n}.jpg,x,{label}\n" for n, label in enumerate(labels.split()))
    Path("list.csv").write_text("mask,photo,site,2024\n" + "".join(rows))
    dataset, _ = load_source("list.csv", {"root": "images", "image": "Photo", "label": "2024"})
    assert repr(dataset.targets) == repr(targets)
    assert dataset.files[1] == os.path.abspath("images/class1/001.jpg")


def test_names_that_look_like_numbers_or_like_each_other():
    labels = "7", "a", "A", "N/A", "\u00e9", "e\u0301"
    Path("list.csv").write_bytes("".join(f"images/class0/000.jpg,{label}\n" for label in labels).encode())
    dataset, _ = load_source("list.csv", {"classes": "true"})
    assert (dataset.classes, dataset.targets) == (["7", "A", "N/A", "a", "\u00e9"], [0, 3, 1, 2, 4, 4])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("utf-16"), "CSV UTF-8"),
        (TABLE.replace("label", "catégorie").encode("cp1252"), "CSV UTF-8"),
        ("", "names no image"),
        (TABLE.upper(), "line 2: there is no file .*IMAGES/CLASS0"),
        (TABLE.replace(",class0", ",Class0", 1), r"'Class0' \(line 2\) and 'class0' \(line 3\)"),
        (TABLE.replace(",class0", ",class0\u200b", 1), r"\(line 2\) and 'class0' \(line 3\)"),
        (TABLE.replace(",class1", ","), "line 4 has no label"),
        (TABLE.replace(",class1", ",#N/A"), "line 4 has no label"),
        (TABLE.replace(",class1", ",big,cat"), "line 4 has 3 cells"),
        (TABLE.replace(",class1", ',"class1'), "double quotes"),
        (TABLE.replace(",class", ";1,").replace(",label", ";label"), "'1,0' on line 2 is no plain one"),
        (TABLE.replace(",class", ",").replace(",1", ",inf"), "'inf' on line 4"),
        (TABLE.replace(",class", ",").replace(",1", ",1.200"), "could separate thousands"),
        (TABLE.replace("000.jpg", "000"), "line 2 has no path"),
        (TABLE + "Total,4\n", "line 6: 'Total' is not the path"),
        ("path,age,breed\n" + ROWS, "--arg label=COLUMN"),
    ],
)
def test_a_csv_file_that_is_unclear_gets_a_message(content, message):
    Path("list.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(CacheError, match=message):
        load_source("list.csv", {})


def write_tar(name, members, mode="w"):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, mode) as archive:
        for member, content in members.items():
            info = tarfile.TarInfo(member)
            if content is None:
                info.type, info.linkname = tarfile.SYMTYPE, "elsewhere"
            info.size = len(content or b"")
            archive.addfile(info, io.BytesIO(content or b""))


def write_shards(truth, shift=0):
    for shard in range(2):
        members = {"._0.jpg": b"hidden", "LICENSE": b"text"}
        for n, (file, target) in enumerate(truth.samples[2 * shard :][:2]):
            members[f"../v1.0/{n}.JPG"] = Path(file).read_bytes()
            members |= {f"../v1.0/{n}.cls": b"%d\n" % (target + shift), f"../v1.0/{n}.txt": b"caption %d" % n}
        write_tar(f"shards/train-{shard + 9:02}.tar", members)


@pytest.mark.parametrize("source", ["shards", "shards/train-*.tar", "shards/train-{09..10}.tar"])
def test_tar_shards_are_read_in_place(build, truth, tmp_path, source):
    write_shards(truth)
    before = set(tmp_path.rglob("*"))
    opened = CachedDataset.open(build(source)["path"])
    assert_same_samples(opened, truth)
    assert opened.targets == truth.targets
    assert {path.relative_to(tmp_path).parts[0] for path in set(tmp_path.rglob("*")) - before} == {"root"}
    assert not (tmp_path.parent / "v1.0").exists()


def test_another_label_and_a_changed_shard(build, truth):
    write_shards(truth)
    assert CachedDataset.open(build("shards", "--arg", "label=txt")["path"])[3][1] == "caption 1"
    shard = Path("shards/train-10.tar")
    shard.write_bytes(shard.read_bytes().replace(b"caption 1", b"changed 1"))
    assert CachedDataset.open(build("shards", "--arg", "label=txt")["path"])[3][1] == "changed 1"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"1.jpg": b"", "1.cls": b"1", "2.jpg": b""}, "has no 2.cls"),
        ({"1.jpg": b"", "1.cls": b"cat"}, "holds b'cat'"),
        ({"1.jpg": b"", "1.mask.png": b""}, "--arg image="),
        ({"1.cls": b"1"}, "has 0 images"),
        ({"1.jpg": None}, "is a link"),
        ({}, "no samples"),
    ],
)
def test_unclear_shards_get_a_message(members, message):
    write_tar("a.tar", members)
    with pytest.raises(CacheError, match=message):
        load_source("a.tar", {})


def test_shards_that_are_compressed_cut_off_missing_or_of_two_splits():
    for name, mode in (("a.tar.gz", "w:gz"), ("both/train-0.tar", "w"), ("both/val-0.tar", "w")):
        write_tar(name, {"1.jpg": b"x", "2.jpg": b"x"}, mode)
    Path("cut.tar").write_bytes(Path("both/val-0.tar").read_bytes()[:1024])
    problems = {
        "a.tar.gz": "gunzip",
        "cut.tar": "breaks off",
        "both": "splits",
        "both/val-{0..1}.tar": "val-1",
    }
    for source, message in problems.items():
        with pytest.raises(CacheError, match=message):
            load_source(source, {})


def write_script(text):
    Path("script.py").write_text(textwrap.dedent(text))


def test_a_function_takes_arguments(build, capsys):
    write_script("""
        from pathlib import Path
        def make(count, name: str = "", where: Path | None = None, year="", **more):
            global given
            given = count, name, where, year, more
            return range(count)
        ready = range(2)
    """)
    pairs = "count=3", "name=7", "where=a", "year=2024", "flip=false", "size=(1, 2)", "split=a=b"
    assert build("script.py:make", *(f"--arg={pair}" for pair in pairs))["samples"] == 3
    more = {"flip": False, "size": (1, 2), "split": "a=b"}
    assert sys.modules["script"].given == (3, "7", Path("a"), "2024", more)
    for source, message in {
        "script:make": "argument: 'count'",
        "script:ready": "no --arg",
        "images": "no --arg",
    }.items():
        assert main(["explain", source, "--arg", "name=1"]) == 1
        assert message in capsys.readouterr().err


START = """
import argparse, torch
from torch.utils.data import DataLoader
from tests.support.common import Listed
parser = argparse.ArgumentParser()
parser.add_argument("--count", type=int, default=4)
count = parser.parse_args().count
dataset = Listed([float(n) for n in range(count)])
mean = sum(float(x) for x, _ in DataLoader(dataset)) / count
dataset.transform = lambda x: x - mean
loader, weight = DataLoader(dataset), torch.ones(1, requires_grad=True)
def save():
    open("checkpoint", "w").close()
"""
TRAININGS = {
    "epochs": "for epoch in range(2):\n    save()",
    "batches": "for x, _ in loader:\n    save()",
    "a function": "def go():\n    save()\n    weight.sum().backward()\ngo()",
    "imported": "getattr(weight.sum(), 'backward')()",
    "a trainer": "trainer.fit(loader)",
    "a handler": "try:\n    list(loader)\nfinally:\n    save()",
}


@pytest.mark.parametrize("training", TRAININGS.values(), ids=list(TRAININGS))
@pytest.mark.parametrize("source", ["script.py:dataset", "script:dataset", "script.py:make"])
def test_a_script_without_a_guard_does_not_train(training, source, capsys):
    write_script(f"{START}{training}\nsave()\ndef make():\n    return dataset\n")
    dataset, _ = load_source(source, {})
    assert [x for x, _ in dataset] == [-1.5, -0.5, 0.5, 1.5]
    assert not Path("checkpoint").exists()
    assert "no __main__ guard" in capsys.readouterr().err
    assert len(list(data.DataLoader(dataset))) == 4


def test_a_dataset_that_is_made_after_training_is_an_error():
    write_script(f"{START}{TRAININGS['epochs']}\nlater = [1]")
    with pytest.raises(CacheError, match="trains from line 14, and has no 'later'"):
        load_source("script.py:later", {})


def test_a_module_that_does_not_train_runs_to_its_end(capsys):
    write_script(f"{START}dataset.items.append(9.0)")
    assert len(load_source("script.py:dataset", {})[0]) == 5
    assert not capsys.readouterr().err


def test_a_script_that_was_stopped_finds_its_cache(build):
    write_script("""
        from __future__ import annotations
        class Roots:
            def __len__(self) -> Undefined:
                return 3
            def __getitem__(self, index):
                return math.sqrt(index)
        import math
        dataset = Roots()
        for epoch in range(2):
            import math
    """)
    path, namespace = build("script.py:dataset")["path"], {"__name__": "__main__"}
    exec(Path("script.py").read_text(), namespace)
    assert str(CachedDataset(namespace["dataset"], path="root").explain().path) == path


@pytest.mark.filterwarnings("ignore:Crops is slower")
def test_the_commands_know_the_recorded_route(capsys):
    write_script("""
        import random
        from torchvision.datasets import ImageFolder
        class Crops(ImageFolder):
            def __getitem__(self, index):
                left = random.randrange(9)
                return self.loader(self.samples[index % 4][0]).crop((left, 0, left + 8, 8))
        dataset = Crops("images")
    """)
    assert main(["explain", "script.py:dataset", "--json"]) == 0
    expected = CachedDataset(sys.modules["script"].dataset).explain()
    forecast = json.loads(capsys.readouterr().out)
    assert (forecast["route"], forecast["cached"]) == ("recorded", expected.cached)
    assert forecast["nbytes"] == expected.nbytes
    assert main(["preview", "script:dataset"]) == 0
    assert "uncached" not in capsys.readouterr().out
