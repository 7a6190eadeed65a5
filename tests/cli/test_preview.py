"""`cachedata preview`, and `explain()` in a notebook."""

import json
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

from cachedata.cli import main
from cachedata.cli.preview.grid import CELL, GAP, LEFT, TOP
from tests.support.common import Custom, Listed, cache, pictures

PICTURES = pictures(4, (16, 16))
STEPS = [v1.CenterCrop(8), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.4, 0.5, 0.6], [0.2] * 3)]
flipped = Listed(PICTURES, v1.Compose(STEPS))
inline = Custom(lambda self, i: self.items[i].rotate(90 * random.random()), PICTURES)
volumes = Listed([{"image": torch.arange(512.0).reshape(1, 8, 8, 8)}] * 2)
texts = Listed(["a", "b"])


def preview(name, path, *options):
    return main(["preview", f"{__name__}:{name}", "-o", str(path), *options])


def cell(path, row, column):
    left, top = LEFT + column * (CELL + 3 * GAP), TOP + row * (CELL + GAP)
    with Image.open(path) as grid:
        return np.asarray(grid)[top : top + CELL : CELL // 8, left : left + CELL : CELL // 8].tolist()


def test_each_sample_is_drawn_as_cached_and_as_augmented_without_its_normalization(tmp_path, capsys):
    path = tmp_path / "grid.png"
    assert preview("flipped", path, "--draws", "12", "--json") == 0
    assert json.loads(capsys.readouterr().out)["samples"] == [0, 1, 2, 3]
    for row, picture in enumerate(PICTURES):
        centre = np.asarray(picture)[4:12, 4:12]
        assert cell(path, row, 0) == centre.tolist()
        draws = {str(cell(path, row, column)) for column in range(1, 13)}
        assert draws == {str(centre.tolist()), str(centre[:, ::-1].tolist())}


def test_other_datasets(tmp_path, folder, capsys):
    path = tmp_path / "grid.png"
    assert preview("inline", path) == 0
    assert "would run uncached" in capsys.readouterr().out
    assert cell(path, 0, 1) != cell(path, 0, 2)
    assert preview("volumes", path) == 0
    assert [cell(path, 0, 1)[n][n][0] for n in (0, 7)] == [0, 255]
    assert main(["preview", str(folder), "-o", str(path), "--samples", "1"]) == 0
    assert "nothing random" in capsys.readouterr().out
    assert preview("texts", path) == 1
    assert "nothing to draw" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine.png", "not an earlier preview"), ("a.jpg", "a.png"), ("no/a.png", "no folder")],
)
def test_it_overwrites_no_other_file(tmp_path, capsys, name, message):
    PICTURES[0].save(tmp_path / "mine.png")
    before = (tmp_path / "mine.png").read_bytes()
    assert preview("flipped", tmp_path / name) == 1
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_explain_renders_in_a_notebook():
    explanation = cache(Listed(PICTURES, v1.Compose([lambda x: x, v1.RandomCrop(4)]))).explain()
    page = ElementTree.fromstring(f"<div>{explanation._repr_html_()}</div>")
    rows = [[cell.text for cell in row][1:3] for row in page.iter("tr")]
    assert rows[2:] == [["<lambda>", "cached"], ["RandomCrop", "batched"]]
    assert list(page.find("p").itertext()) == str(explanation).splitlines()[-2:]
