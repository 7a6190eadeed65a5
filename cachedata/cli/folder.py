"""An ImageFolder without its hidden files and folders."""

import os
from typing import Any

from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import is_image_file

from ..errors import CacheError
from ..runtime.progress import say

_SHOWN = 5


def image_folder(root: str, transform: Any) -> tuple[ImageFolder, list[str]]:
    """Return the dataset, and the hidden names that were left out, relative to the root."""
    root = os.path.abspath(root)
    hidden: set[str] = set()

    def is_visible(path: str) -> bool:
        parts = path[len(root) :].lstrip(os.sep).split(os.sep)
        depth = next((depth for depth, part in enumerate(parts, 1) if part.startswith(".")), 0)
        if depth:
            hidden.add(os.path.join(*parts[:depth]))
        return not depth

    class Visible(ImageFolder):
        def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
            entries = (entry for entry in os.scandir(directory) if is_visible(entry.path))
            classes = sorted(entry.name for entry in entries if entry.is_dir())
            if not classes:
                raise FileNotFoundError(f"{root} has no subfolders.")
            return classes, {name: number for number, name in enumerate(classes)}

    try:
        dataset = Visible(root, transform, is_valid_file=lambda p: is_visible(p) and is_image_file(p))
    except FileNotFoundError as error:
        raise CacheError(f"{error}\nAn image folder has a subfolder of images for each class.") from None
    except OSError as error:
        raise CacheError(f"{root} cannot be read: {error}. Check its permissions.") from None
    dataset.__class__ = ImageFolder  # Only the listing was ours, and a script's ImageFolder is to match.
    names = sorted(hidden)
    if names:
        more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        say(f"skipped hidden files and folders: {', '.join(names[:_SHOWN])}{more}")
    return dataset, names
