"""What looks like the same dataset and is not: a folder whose name matters, and a memo that holds data."""

import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision.datasets import ImageFolder

from tests.support import disk
from tests.support.common import Custom, write_image_folder
from tests.support.disk import write_files

blind, wrap = disk.blind, disk.wrap


def text(path):
    with open(path) as file:
        return file.read()


def is_noisy(path):
    return "noisy" in path


def from_row(self, index):
    path, label = self.rows[index]
    return text(path), label


#: Whether a cache fits after a move, and what a sample has besides its file's text.
USES = {
    "joined": (True, lambda self, i: text(os.path.join(self.root, f"{i}.txt"))),
    "added": (True, lambda self, i: text(self.root + "/" + str(i) + ".txt")),
    "pathlib": (True, lambda self, i: (Path(self.root) / f"{i:d}.txt").read_text()),
    "row": (True, from_row),
    "searched": (False, lambda self, i: i == 21 and "noisy" in self.root),
    "in a helper": (False, lambda self, i: i == 21 and is_noisy(self.root)),
    "measured": (False, lambda self, i: i == 21 and len(self.root)),
    "returned": (False, lambda self, i: self.rows[i][0] if i == 21 else ""),
    "split": (False, lambda self, i: i == 21 and Path(self.rows[i][0]).parent.stem),
    "by name": (False, lambda self, i: i == 21 and getattr(self, "root", "")),
    "either": (False, lambda self, i: i == 21 and (is_noisy if i else text)(self.rows[i][0])),
    "beside": (False, lambda self, i: i == 21 and os.path.exists(f"{self.root}_masks")),
}


class Texts(Dataset):
    def __init__(self, root, extra):
        self.root, self.extra = str(root), extra
        self.rows = [(f"{root}/{n}.txt", n) for n in range(30)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return text(f"{self.root}/{index}.txt"), self.extra(self, index)


@pytest.mark.parametrize("use", USES)
def test_a_copy_fits_only_if_its_path_is_just_opened(wrap, blind, tmp_path, use):
    fits, extra = USES[use]
    wrap(Texts(write_files(tmp_path / "old", 30).folder, extra))
    assert (wrap(Texts(shutil.copytree(tmp_path / "old", tmp_path / "noisy"), extra)) is None) == fits


def passes_on(path):
    return Image.open(path).convert("RGB")


def looks(path):
    return passes_on(path).rotate(90 * path.endswith("noisy/class0/003.jpg"))


@pytest.mark.parametrize("outer", [lambda folder: folder, lambda folder: Subset(folder, range(12))])
@pytest.mark.parametrize("loader", [passes_on, looks])
def test_an_image_folders_loader(wrap, blind, tmp_path, loader, outer):
    (tmp_path / "old").mkdir()
    write_image_folder(tmp_path / "old", 24)
    wrap(outer(ImageFolder(tmp_path / "old", loader=loader)))
    copy = ImageFolder(shutil.copytree(tmp_path / "old", tmp_path / "noisy"), loader=loader)
    assert (wrap(outer(copy)) is None) == (loader is passes_on)


def fills_once(self, index):
    if self.memo is None:
        self.memo = {}
    return self.memo.get(index, 1)


@pytest.mark.parametrize(
    ("getitem", "empty", "filled"),
    [
        (lambda self, i: self.memo[i], lambda: defaultdict(int), lambda: defaultdict(int, {21: 5})),
        (lambda self, i: self.memo.setdefault(i, 1), dict, lambda: {21: 5}),
        (fills_once, lambda: None, lambda: {21: 5}),
    ],
)
def test_a_memo_that_is_filled_beforehand(wrap, blind, getitem, empty, filled):
    def make(memo):
        dataset = Custom(getitem, range(30))
        dataset.memo = memo
        return dataset

    first = make(empty())
    assert (wrap(first), wrap(first), wrap(first), wrap(make(empty()))) == ("", None, None, None)
    assert "dataset.memo" in wrap(make(filled()), truth=make(filled()))


def test_a_dict_that_an_earlier_release_took_for_a_memo(wrap, blind):
    dataset = Custom(lambda self, i: self.weights[i], range(30))
    dataset.weights = defaultdict(int)
    wrap(dataset, truth=False)
    manifest = disk.read_manifest(folder := disk.folder_of(wrap.cached))
    recipe = manifest["recipe"]
    recipe["parts"] = {label: part for label, part in recipe["parts"].items() if "weights" not in label}
    recipe.pop("watched", None)
    disk.write_manifest(folder, manifest)
    assert wrap(dataset, truth=False) is None
    dataset.weights[21] = 5
    assert "without a record of dataset.weights" in wrap(dataset)
