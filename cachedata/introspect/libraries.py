"""Tells installed libraries from the user's code. A library is known by its release, and not read."""

import hashlib
import importlib.util
import os
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from PIL import ImageFile, features

#: `settings` has their versions, where those matter.
_CORE = frozenset({"torch", "torchvision", "numpy", "PIL", "cachedata"})
#: Their code is not searched for generators; their objects are.
_UNSEARCHED = {
    *_CORE,
    *sys.stdlib_module_names,
    "albumentations",
    "albucore",
    "pydantic",
    "pandas",
    "pyarrow",
}
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_CODECS = ("jpg", "libjpeg_turbo", "jpg_2000", "libtiff", "webp", "avif")


def settings() -> dict[str, Any]:
    """What decides, for the whole process, how files decode and what steps compute."""
    found = {
        "the version of Pillow": PIL.__version__,
        "the version of numpy": np.__version__,
        "the version of torch": torch.__version__.partition("+")[0],
        "the version of torchvision": torchvision.__version__.partition("+")[0],
        "torch's default dtype": str(torch.get_default_dtype()),
        "torchvision's image backend": torchvision.get_image_backend(),
    }
    known = {*features.codecs, *features.modules, *features.features}
    found |= {f"the version of Pillow's {name}": features.version(name) for name in _CODECS if name in known}
    # Only when set: what was built without it is just as good with it.
    return found | ({"ImageFile.LOAD_TRUNCATED_IMAGES": True} if ImageFile.LOAD_TRUNCATED_IMAGES else {})


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD) or "/site-packages/" in path or "/dist-packages/" in path


def is_users(module: str | None) -> bool:
    """Return whether a module's code is searched for randomness. That of an unknown library is, too."""
    return str(module).partition(".")[0] not in _UNSEARCHED


def is_library(module: Any) -> bool:
    """By a module's name. A script, a notebook and an editable install are the user's."""
    if not isinstance(module, str) or module == "__main__":
        return False
    top = module.partition(".")[0]
    if top in _CORE or top in sys.builtin_module_names:
        return True
    place = _file_of(module) or _place_of(top)
    return is_installed(place) or _is_recorded(top) if place else top in sys.stdlib_module_names


def release(module: str, imported: bool = True) -> list[Any]:
    """What changes when the library does. Without `imported`, the same whether it has been or not."""
    top = module.partition(".")[0]
    if top in _CORE or top in sys.stdlib_module_names:
        return [module]
    if not imported:
        return [module, _contents(_place_of(top))]
    version = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    return [module, str(version), _contents(_place_of(top)), _contents(_file_of(module))]


@cache
def _is_recorded(top: str) -> bool:
    """Whether pip put it in a folder of another name, as with `--target`."""
    with suppress(OSError):
        if place := _place_of(top):
            mention = f"\n{os.path.basename(place)}{'/' if os.path.isdir(place) else ','}".encode()
            return any(
                mention in b"\n" + r.read_bytes() for r in Path(place).parent.glob("*.dist-info/RECORD")
            )
    return False


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__")


def _place_of(top: str) -> str | None:
    """A top-level package's folder, or module's file. Looking for it imports nothing."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            return next(
                iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None
            )
    return None


@cache
def _contents(place: str | None) -> Any:
    """A source file's hash, or the sizes of a package's top files. Neither depends on its place."""
    with suppress(OSError):
        if place and place.endswith(".py"):
            return hashlib.sha256(Path(place).read_bytes()).hexdigest()
        if place and os.path.isdir(place):
            return sorted(
                (file.name, file.stat().st_size) for file in Path(place).iterdir() if file.is_file()
            )
    return None
