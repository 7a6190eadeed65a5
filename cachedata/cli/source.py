"""The dataset and the transform that a command's SOURCE and --transform name."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from ..errors import CacheError

HELP = "file.py:name or module:name (a dataset, or a function that returns one), or an image folder"
TRANSFORM_HELP = (
    "a transform, or a function without arguments that returns one; file.py:name works too. "
    "It runs after the dataset's own"
)


def load_source(source: str, folder_transform: Callable[[Any], Any] | None) -> tuple[Any, list[str]]:
    """Return the dataset and, for an image folder, the hidden files and folders that were left out."""
    if os.path.isdir(source):
        from .folder import image_folder

        return image_folder(source, folder_transform)
    dataset, name = _look_up(source, f"{source!r} is not a folder, and names no object. SOURCE is {HELP}.")
    if isinstance(dataset, type) or (callable(dataset) and not hasattr(dataset, "__getitem__")):
        with _reporting_errors(f"Calling {name}()"):
            dataset = dataset()
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise CacheError(
            f"{source} gives a {type(dataset).__name__}, not a dataset with __getitem__ and __len__."
        )
    with _reporting_errors(f"len({name})"):
        len(dataset)
    return dataset, []


def load_with_transform(source: str, transform: str | None) -> tuple[Any, Any, list[str]]:
    """Return the dataset, CachedDataset's `transform=`, and the hidden names that were left out."""
    from ..dataset.cached_dataset import CachedDataset

    added = load_transform(transform) if transform is not None else None
    dataset, hidden = load_source(source, None)
    if isinstance(dataset, CachedDataset):
        raise CacheError(f"{source} is a CachedDataset already. Name the dataset that it wraps.")
    return dataset, added, hidden


def load_transform(text: str) -> Any:
    transform, name = _look_up(text, f"--transform is {text!r}. Write it as module:name or file.py:name.")
    if isinstance(transform, type) or (inspect.isfunction(transform) and not _takes_a_sample(transform)):
        with _reporting_errors(f"Calling {name}()"):
            transform = transform()
    if not callable(transform):
        raise CacheError(
            f"{text} gives a {type(transform).__name__}, not a transform. Put steps in a Compose."
        )
    return transform


def _takes_a_sample(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.default is parameter.empty for parameter in parameters)


def _look_up(text: str, usage_error: str) -> tuple[Any, str]:
    """Import `module:name` or `file.py:name`, and return the object with its name."""
    where, _, name = text.rpartition(":")
    if not where or not name.isidentifier():
        raise CacheError(usage_error)
    with _reporting_errors(f"Importing {where}"):
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    if not hasattr(module, name):
        raise CacheError(f"{where} has no {name!r} at its top level. Name something that is defined there.")
    return getattr(module, name), name


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, "")
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_cachedata_source_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise CacheError(f"There is no file {path}. Give its path from the current folder.")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # A cluster's workers could not import it.
    return module


@contextmanager
def _reporting_errors(action: str) -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except (Exception, SystemExit) as error:  # A script may parse its arguments as it is imported.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = frame.filename == __file__ or frame.filename.startswith("<")
        where = "" if ours else f" ({frame.filename}, line {frame.lineno})"
        raise CacheError(f"{action} failed{where}: {type(error).__name__}: {error}") from error
