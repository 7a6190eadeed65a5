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
    "monai",
    "torchio",
    "pydantic",
    "pandas",
    "pyarrow",
}
#: Windows has the compiled part of the standard library in a folder of its own.
_STANDARD = sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, "DLLs")
_STARTS = tuple(os.path.normcase(folder) + os.sep for folder in _STANDARD)
_PACKAGES, _DEBIANS = (f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_CODECS = ("jpg", "libjpeg_turbo", "jpg_2000", "libtiff", "webp", "avif")


def settings() -> dict[str, Any]:
    """Return what decides, for the whole process, how files decode and what steps compute."""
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
    if ImageFile.LOAD_TRUNCATED_IMAGES:  # Only when set: what was built without it is just as good with it.
        found["ImageFile.LOAD_TRUNCATED_IMAGES"] = True
    return found


def is_installed(path: str) -> bool:
    path = os.path.normcase(path)
    return path.startswith(_STARTS) or _PACKAGES in path or _DEBIANS in path


def is_users(module: str | None) -> bool:
    """Return whether a module's code is searched for randomness. That of an unknown library is, too."""
    return str(module).partition(".")[0] not in _UNSEARCHED


def is_library(module: Any) -> bool:
    """Return whether a module's name is a library's. Scripts, notebooks and editable installs are not."""
    if not isinstance(module, str) or module == "__main__":
        return False
    top = module.partition(".")[0]
    if top in _CORE or top in sys.builtin_module_names:
        return True
    path = _file_of(module) or _path_of(top)
    return is_installed(path) or _is_recorded(top) if path else top in sys.stdlib_module_names


def release(module: str, imported: bool = True) -> list[Any]:
    """Return what changes when the library does. Without `imported`, importing it changes nothing."""
    top = module.partition(".")[0]
    if top in _CORE or top in sys.stdlib_module_names:
        return [module]
    if not imported:
        return [module, _contents(_path_of(top))]
    version = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    return [module, str(version), _contents(_path_of(top)), _contents(_file_of(module))]


@cache
def _is_recorded(top: str) -> bool:
    """Return whether pip installed the package into a folder of another name, as with `--target`."""
    with suppress(OSError):
        if path := _path_of(top):
            mention = f"\n{os.path.basename(path)}{'/' if os.path.isdir(path) else ','}".encode()
            records = Path(path).parent.glob("*.dist-info/RECORD")
            return any(mention in b"\n" + record.read_bytes() for record in records)
    return False


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__")


def _path_of(top: str) -> str | None:
    """Return a top-level package's folder, or a module's file, without importing it."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            file = spec.origin if spec.has_location else None
            return next(iter(spec.submodule_search_locations or ()), file)
    return None


@cache
def _contents(path: str | None) -> Any:
    """Return a source file's hash, or the sizes of a package's top files. Neither depends on the path."""
    with suppress(OSError):
        if path and path.endswith(".py"):
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        if path and os.path.isdir(path):
            return sorted((f.name, f.stat().st_size) for f in Path(path).iterdir() if f.is_file())
    return None
