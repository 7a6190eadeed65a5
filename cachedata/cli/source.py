"""Turns a command's SOURCE into a dataset."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import CacheError

HELP = "file.py:name or module:name (a dataset, or a function that returns one), or an image folder"


def load_source(source: str, folder_transform: Callable[[Any], Any]) -> Any:
    if Path(source).is_dir():
        from torchvision.datasets import ImageFolder

        try:
            return ImageFolder(source, folder_transform)
        except FileNotFoundError as error:
            raise CacheError(f"{error}\nAn image folder has a subfolder of images for each class.") from None
    place, _, name = source.rpartition(":")
    if not place or not name.isidentifier():
        raise CacheError(f"{source!r} is not a folder, and names no object. SOURCE is {HELP}.")
    with _blaming(f"Importing {place}"):
        module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not hasattr(module, name):
        raise CacheError(f"{place} has no {name!r} at its top level. Name a dataset or a function there.")
    dataset = getattr(module, name)
    if isinstance(dataset, type) or (callable(dataset) and not hasattr(dataset, "__getitem__")):
        with _blaming(f"Calling {name}()"):
            dataset = dataset()
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise CacheError(
            f"{source} gives a {type(dataset).__name__}, not a dataset with __getitem__ and __len__."
        )
    return dataset


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, "")
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_cachedata_source_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise CacheError(f"There is no file {path}. SOURCE is {HELP}.")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _blaming(action: str) -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = frame.filename == __file__ or frame.filename.startswith("<")
        where = "" if ours else f" ({frame.filename}, line {frame.lineno})"
        raise CacheError(f"{action} failed{where}: {type(error).__name__}: {error}") from error
