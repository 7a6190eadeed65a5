"""Names reach the terminal as text, and splits do not become classes."""

import ast
import pickle
from pathlib import Path

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

import cachedata
from cachedata import CachedDataset, CacheError, CacheWarning
from cachedata.cli import main
from tests.support.common import Custom, cache

NAME = "é\x1b]0;x\x07\r\nforged\x9b\u202e"
SHOWN = r"é\x1b]0;x\x07\r\nforged\x9b\u202e"


def write(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(root / folder / "0.png")
    return str(root)


def assert_is_text(text):
    assert SHOWN in text
    assert all(line.isprintable() and not line.startswith("forged") for line in text.split("\n"))


def test_our_own_line_breaks_are_separate_arguments():
    """One inside an argument is taken for a file name's, and shows escaped."""
    found = [
        f"{file}:{text.lineno}"
        for file in Path(cachedata.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Raise)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("CacheError", "say", "warnings.warn"))
        for text in ast.walk(node)
        if isinstance(text, ast.Constant) and isinstance(text.value, str) and "\n" in text.value
    ]
    assert not found


@pytest.mark.posix
def test_an_error_keeps_its_own_line_break_alone(tmp_path):
    write(tmp_path, "a")
    (tmp_path / "a" / f"{NAME}.png").write_bytes(b"")
    with pytest.raises(CacheError) as caught:
        cache(ImageFolder(tmp_path))
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert_is_text(text)
    assert text.split("\n")[1].startswith("Repair")


def test_a_datasets_own_error_a_path_and_a_warning(tmp_path):
    def fail(self, index):
        raise OSError(NAME)

    for action in (lambda: cache(Custom(fail, [0])), lambda: CachedDataset.open(tmp_path / NAME)):
        with pytest.raises(CacheError) as caught:
            action()
        assert_is_text(str(caught.value))
    assert str(CacheWarning(NAME)) == SHOWN


@pytest.mark.posix
def test_skipped_files_and_explain(tmp_path, capsys):
    write(tmp_path / "images", "a")
    (tmp_path / "images" / "a" / f"{NAME}.png").write_bytes(b"")
    cached = cache(ImageFolder(tmp_path / "images"), on_error="skip", path=tmp_path / NAME)
    for text in (capsys.readouterr().err, str(cached.explain())):
        assert_is_text(text)
        assert "\n  sample 1" in text


@pytest.mark.posix
def test_the_commands(tmp_path, capsys):
    root, images = str(tmp_path / NAME), write(tmp_path / "images", "a", f".{NAME}")
    assert main(["build", images, "--path", root, "--num-workers", "0"]) == 0
    assert_is_text(capsys.readouterr().err.replace("\rcaching", ""))
    for command in (["ls", root], ["verify", root], ["prune", root, "--all"]):
        assert main(command) == 0
        assert_is_text(capsys.readouterr().out)
    with pytest.raises(SystemExit):
        main(["ls", root, NAME])
    assert_is_text(capsys.readouterr().err)


@pytest.mark.parametrize(
    "folders",
    [
        ("train/cat", "val/cat"),
        ("Training", "Testing", "extra"),
        ("train2017", "val2017"),
        ("seg_train/a", "seg_test/a"),
        ("trainA", "trainB", "testA"),
        ("train/cat", "train/dog"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, capsys, folders):
    assert main(["build", write(tmp_path / "data", *folders), "--path", str(tmp_path / "caches")]) == 1
    assert "look like splits" in capsys.readouterr().err
    assert not (tmp_path / "caches").exists()


@pytest.mark.parametrize(
    ("folders", "is_mentioned"),
    [(("bus", "train"), False), (("valley", "trainer"), False), (("fold1/cat", "fold2/cat"), True)],
)
def test_other_folders_are_classes(tmp_path, capsys, folders, is_mentioned):
    assert main(["explain", write(tmp_path, *folders)]) == 0
    assert ("is one class" in capsys.readouterr().err) == is_mentioned
