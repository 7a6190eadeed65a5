"""A folder of classes, of images or of tar shards, without its hidden files and folders."""

import os
import re
from itertools import islice

from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import is_image_file

from ..errors import CacheError
from ..runtime.progress import say
from .shared import listed

_ENTRIES_SEEN = 16
_SPLIT = re.compile(r"(?<![A-Za-z])(?i:(train|val|test|dev|eval)(ing|id|idation|uation|val)?(set)?)(?![a-z])")
_PARTS = re.compile(r"(jpeg)?(images?|imgs?)|masks?|labels?|annotations?", re.IGNORECASE)


def files_in(root: str) -> tuple[list[str], list[str], list[str]]:
    """Return the names of a folder's files, of its subfolders and of what is hidden, each sorted."""
    with os.scandir(root) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    return (
        [entry.name for entry in visible if not entry.is_dir()],
        [entry.name for entry in visible if entry.is_dir()],
        [entry.name for entry in entries if entry.name.startswith(".")],
    )


def check_shards(shards: list[str]) -> None:
    """Refuse shards of several splits, which would become one dataset."""
    splits = {
        found[1].lower(): shard for shard in shards if (found := _SPLIT.search(os.path.basename(shard)))
    }
    if len(splits) > 1:
        raise CacheError(
            f"These shards look like splits, and would be mixed: {listed(list(splits.values()))}.",
            "Name those of one split with a pattern in quotes, such as 'shards/train-*.tar'.",
        )


def image_folder(root: str) -> tuple[ImageFolder, list[str]]:
    """Return the dataset, and the hidden names that were left out, relative to the root."""
    root = os.path.abspath(root)
    hidden: set[str] = set()

    def is_visible(path: str) -> bool:
        parts = path[len(root) :].lstrip(os.sep).split(os.sep)
        depth = next((depth for depth, part in enumerate(parts, 1) if part.startswith(".")), 0)
        if depth:
            hidden.add("/".join(parts[:depth]))
        return not depth

    class Visible(ImageFolder):
        def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
            entries = (entry for entry in os.scandir(directory) if is_visible(entry.path))
            classes = sorted(entry.name for entry in entries if entry.is_dir())
            if not classes:
                raise FileNotFoundError(f"{root} has no images, tar shards or subfolders.")
            _check_classes(root, classes)
            return classes, {name: number for number, name in enumerate(classes)}

    try:
        dataset = Visible(root, is_valid_file=lambda p: is_visible(p) and is_image_file(p))
    except FileNotFoundError as error:
        raise CacheError(error, "An image folder has a subfolder of images for each class.") from None
    except OSError as error:
        raise CacheError(f"{root} cannot be read: {error}. Check its permissions.") from None
    dataset.__class__ = ImageFolder  # Only the listing was ours, and a script's ImageFolder is to match.
    return dataset, sorted(hidden)


def _check_classes(root: str, classes: list[str]) -> None:
    """Refuse folders that are a dataset's splits, and mention those that may be. A train is a class too."""
    splits = {name: found[1].lower() for name in classes if (found := _SPLIT.search(name))}
    kinds = len(set(splits.values()))
    if (kinds > 1 and 3 * len(splits) >= len(classes)) or all(map(_SPLIT.fullmatch, classes)):
        first = next((name for name, kind in splits.items() if kind == "train"), next(iter(splits)))
        raise CacheError(
            f"The folders in {root} look like splits, and would become classes: {listed(list(splits))}.",
            f"Name one of them, such as {os.path.join(root, first)}. If they are classes, make the "
            "ImageFolder in a script, and pass file.py:name.",
        )
    if len(parts := list(filter(_PARTS.fullmatch, classes))) > 1 and 2 * len(parts) >= len(classes):
        raise CacheError(
            f"The folders in {root} look like parts of samples, and would become classes: {listed(parts)}.",
            "Pass your own dataset, as file.py:name.",
        )
    nested = [name for name in classes if _starts_with_folder(os.path.join(root, name))]
    if doubtful := nested or (list(splits) if kinds > 1 else []):
        say(f"each of these folders is one class, with all the images below it: {listed(doubtful)}")


def _starts_with_folder(folder: str) -> bool:
    """Return whether a folder is among its first entries. Listing it whole would double the time."""
    with os.scandir(folder) as entries:
        return any(entry.is_dir() and entry.name[0] != "." for entry in islice(entries, _ENTRIES_SEEN))
