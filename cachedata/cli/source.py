"""The dataset and the transform that a command's SOURCE and --transform name."""

import argparse
import ast
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from ..errors import CacheError
from .shared import listed

HELP = (
    "file.py:name or module:name (a dataset, or a function that returns one), an image folder, "
    "a CSV file of paths and labels, or WebDataset tar shards"
)
_TRANSFORM_HELP = (
    "a transform, or a function without arguments that returns one; file.py:name works too. "
    "It runs after the dataset's own"
)
_TABLES, _SHARDS = (".csv", ".tsv"), (".tar", ".tar.gz", ".tgz")
_NEEDS_ARGUMENTS = "To give a script its own command line, use `cachedata run --build-only` or `--bench`."
_NO_NAME = "To take the datasets of a script's loaders, use `cachedata run --build-only` or `--bench`."
_WORDS = {"true": True, "false": False, "none": None}


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that go with a SOURCE."""

    def pair(text: str) -> tuple[str, str]:
        key, equals, value = text.partition("=")
        if not equals or not key.isidentifier():
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form key=value")
        return key, value

    parser.add_argument("--transform", metavar="module:name", help=_TRANSFORM_HELP)
    help = "an argument for SOURCE's function, or a setting of a CSV file or shards, such as label=breed"
    parser.add_argument("--arg", type=pair, action="append", default=[], metavar="KEY=VALUE", help=help)


def names_files(source: str) -> bool:
    """Return whether a SOURCE is images, and not Python code."""
    return os.path.isdir(source) or source.lower().endswith(_TABLES + _SHARDS)


def load_source(source: str, given: dict[str, str]) -> tuple[Any, list[str]]:
    """Return the dataset and, for a folder, the hidden names that were left out. `given` is from --arg."""
    if names_files(source):
        return _load_files(source, given)
    if source.endswith(".py"):
        raise CacheError(f"Name the dataset in {source}, as in {source}:train_set.", _NO_NAME)
    dataset, name = _look_up(source, f"{source!r} is not a folder, and names no object. SOURCE is {HELP}.")
    if isinstance(dataset, type) or (callable(dataset) and not hasattr(dataset, "__getitem__")):
        keywords = _keywords(dataset, source, given)
        with _reporting_errors(f"Calling {name}()"), _own_command_line(source):
            dataset = dataset(**keywords)
    elif given:
        raise CacheError(f"{source} is no function, so it takes no --arg.", _NEEDS_ARGUMENTS)
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise CacheError(
            f"{source} gives a {type(dataset).__name__}, not a dataset with __getitem__ and __len__."
        )
    with _reporting_errors(f"len({name})"):
        len(dataset)
    return dataset, []


def load_with_transform(arguments: argparse.Namespace) -> tuple[Any, Any, list[str]]:
    """Return the dataset, CachedDataset's `transform=`, and the hidden names that were left out."""
    from ..dataset.cached_dataset import CachedDataset

    added = load_transform(arguments.transform) if arguments.transform is not None else None
    dataset, hidden = load_source(arguments.source, dict(arguments.arg))
    if isinstance(dataset, CachedDataset):
        raise CacheError(f"{arguments.source} is a CachedDataset already. Name the dataset that it wraps.")
    return dataset, added, hidden


def _load_files(source: str, given: dict[str, str]) -> tuple[Any, list[str]]:
    from torchvision.datasets.folder import is_image_file

    from ..runtime.progress import say
    from .folder import check_shards, files_in, image_folder
    from .sources.image_list import ImageList
    from .sources.shards import shards_named, tar_shards
    from .sources.table import image_table

    def load(reader: Callable[..., Any], files: Any) -> Any:
        return reader(files, **_keywords(partial(reader, files), source, given))

    if not os.path.isdir(source) and source.lower().endswith(_TABLES):
        return load(image_table, source), []
    if not os.path.isdir(source):
        check_shards(shards := shards_named(source))
        return load(tar_shards, shards), []
    names, folders, hidden = files_in(source)
    paths = [os.path.join(os.path.abspath(source), name) for name in names]
    images, shards = list(filter(is_image_file, paths)), [p for p in paths if p.lower().endswith(_SHARDS)]
    dataset: Any
    if shards and not folders and not images:
        check_shards(shards)
        dataset = load(tar_shards, shards)
    elif given:
        raise CacheError(f"{source} is a folder of images, so it takes no --arg.")
    elif images and not folders:
        say(f"{source} has no subfolders for classes, so a sample is the image alone")
        dataset = ImageList(images)
    else:
        dataset, hidden = image_folder(source)
        if images:
            say(f"skipped the images that are in no class's folder: {listed(images)}")
    if hidden:
        say(f"skipped hidden files and folders: {listed(hidden)}")
    return dataset, hidden


def _keywords(function: Callable[..., Any], source: str, given: dict[str, str]) -> dict[str, Any]:
    """Check --arg against a function's parameters, and return the values."""
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**given)
        signature.bind(**given)
    except TypeError as error:
        takes = f"Pass --arg KEY=VALUE for: {', '.join(signature.parameters)}."
        raise CacheError(
            f"{source}: {error}.", takes if signature.parameters else "It takes no --arg."
        ) from None
    return {key: _value(text, signature.parameters.get(key)) for key, text in given.items()}


def _value(text: str, parameter: inspect.Parameter | None) -> Any:
    """Read a Python literal, unless the parameter's annotation or default asks for text or a path."""
    if parameter is not None:
        annotation = parameter.annotation
        kinds = {getattr(annotation, "__name__", None), *re.split(r" \| |^pathlib\.", str(annotation))}
        if kinds & {"str", "Path"} or isinstance(parameter.default, str | Path):
            return Path(text) if "Path" in kinds or isinstance(parameter.default, Path) else text
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        return text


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
    with _reporting_errors(f"Importing {where}"), _own_command_line(where):
        module = _import_file(Path(where), name) if where.endswith(".py") else _import_module(where, name)
    if not hasattr(module, name):
        problem = f"{where} has no {name!r} at its top level. Name something that is defined there."
        raise CacheError(problem, _NO_NAME)
    return getattr(module, name), name


def _import_module(where: str, name: str) -> ModuleType:
    from ..introspect.libraries import is_installed

    sys.path.insert(0, "")
    spec = None if where in sys.modules else importlib.util.find_spec(where)
    # Looking for a module imports its package, which may import it.
    if spec is None or where in sys.modules or not str(spec.origin).endswith(".py"):
        return importlib.import_module(where)
    return importlib.import_module(where) if is_installed(str(spec.origin)) else _execute(spec, name)


def _import_file(path: Path, name: str) -> ModuleType:
    module_name = path.stem if path.stem not in sys.modules else f"_cachedata_source_{path.stem}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or spec is None:
        raise CacheError(f"There is no file {path}. Give its path from the current folder.")
    sys.path.insert(0, str(path.resolve().parent))
    module = _execute(spec, name)
    cloudpickle.register_pickle_by_value(module)  # A cluster's workers could not import it.
    return module


def _execute(spec: ModuleSpec, name: str) -> ModuleType:
    from .sources.script import import_until_training

    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    import_until_training(module, Path(str(spec.origin)).read_bytes(), name)
    package, _, child = spec.name.rpartition(".")
    if package in sys.modules:
        setattr(sys.modules[package], child, module)
    return module


@contextmanager
def _own_command_line(script: str) -> Iterator[None]:
    """Hide our arguments, so that a script that parses its own gets its defaults."""
    ours, sys.argv = sys.argv, [script]
    try:
        yield
    finally:
        sys.argv = ours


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
        fix = [_NEEDS_ARGUMENTS] if isinstance(error, SystemExit) else []
        raise CacheError(f"{action} failed{where}: {type(error).__name__}: {error}", *fix) from error
