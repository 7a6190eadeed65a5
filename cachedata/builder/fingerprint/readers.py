"""Finds out from a dataset's code whether it may read files that Python does not open, and where."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ...introspect.bytecode import read_code, readable_names
from ...introspect.libraries import is_library
from ...tracing.sites import Sites
from .describe import Behaviour
from .hasher import ObjectHasher
from .reads import Reads
from .source_search import SourceSearch, may_hold_files

#: These open their files through Python, except in the modules and functions that `_UNSEEN` names.
_LIBRARIES = {"torch", "torchvision", "numpy", "PIL", "pandas", "cachedata", *sys.stdlib_module_names}
_UNSEEN = {
    *("sqlite3", "dbm", "gdbm", "shelve", "mmap", "ctypes", "ctypeslib", "ssl", "tkinter"),
    *("subprocess", "multiprocessing", "concurrent", "asyncio", "threading", "queue", "pty"),
    *("system", "popen", "fork", "posix_spawn", "posix_spawnp", "spawnl", "spawnlp", "spawnv", "spawnvp"),
    *("socket", "http", "urllib", "xmlrpc", "importlib", "import", "runpy", "modules", "globals"),
    *("from_file", "jit", "ops", "package", "export", "distributed", "PyTorchFileReader"),
    *(
        "ImageFont",
        "ImageCms",
        "HDFStore",
        "ExcelFile",
        "VideoReader",
        "video",
        "video_utils",
        "decode_image",
    ),
}
#: Other functions whose names start like these hand the path to a C library.
_SEEN_READS = {"read_csv", "read_json", "read_text", "read_bytes"}
#: torchvision's other datasets import such libraries when they need them.
_DATASETS = {"folder", "vision", "mnist", "cifar", "svhn"}


class _Walk(ObjectHasher):
    """Takes objects apart without hashing their arrays, and keeps those that are inside a part."""

    def __init__(self) -> None:
        super().__init__({})
        self.inner: defaultdict[str, list[Any]] = defaultdict(list)
        self._label = ""

    def _add(self, label: str, value: Any) -> None:
        outer, self._label = self._label, label
        super()._add(label, value)
        self._label = outer

    def _object(self, value: Any, label: str | None) -> str:
        self.inner[self._label if label else ""].append(value)
        return super()._object(value, label)

    def _array(self, array: Any, label: str | None) -> str:
        has_objects = isinstance(array, np.ndarray) and array.dtype.hasobject
        return self._hash(array.tolist(), None) if has_objects else ""


class Readers:
    """The code that a dataset and its transforms may run, and the objects that this code reads."""

    def __init__(self, sites: Sites) -> None:
        walk = _Walk()
        walk.add("dataset", sites.dataset)
        for number, transform in enumerate(sites.transforms):
            walk.add(f"transform {number}", transform)
        reads = Reads(walk, "dataset")
        labels = set(walk.parts) if reads.is_reflective else reads.labels
        used = (value for label in ("", *labels) for value in walk.inner[label])
        #: Whether each file that they read is opened by Python.
        self.are_python = not reads.is_reflective and all(map(_opens_in_python, used))
        # A dataset's own attributes count even if they are not read: that is how a user names a folder.
        own = {
            label
            for node in walk.nodes.values()
            if isinstance(node.value, Dataset)
            for _, label in node.children
            if label not in walk.nodes and label not in walk.aliases
        }
        self._values = [walk.values[label] for label in walk.parts if label in labels or label in own]
        self._read_in_part = [
            node.value
            for label, node in walk.nodes.items()
            if label in labels and any(below not in labels for _, below in node.children)
        ]

    def search(self) -> SourceSearch:
        return SourceSearch(self._values, passed_over=self._read_in_part)


def _opens_in_python(value: Any) -> bool:
    value = value.cls if type(value) is Behaviour else value
    cls = type(value)
    if issubclass(cls, ModuleType):
        return _is_seen(value.__name__)
    if cls is FunctionType:
        module = str(value.__globals__.get("__name__"))
        if is_library(module):
            return _is_seen(module, [value.__name__])
        imports = read_code(value.__code__).imports
        return _are_seen(readable_names(value.__code__)) and all(_is_seen(*each) for each in imports)
    if cls is BuiltinFunctionType:
        return _is_seen(value.__module__ or "builtins", [value.__name__])
    cls = value if issubclass(cls, type) else cls
    if hasattr(cls, "_cachedata_identity") or may_hold_files(cls):
        return False
    return all(_is_seen(str(base.__module__), [base.__name__]) for base in cls.__mro__)


def _is_seen(module: str, names: Iterable[str] = ()) -> bool:
    library, *below = module.replace("torch.nn.modules", "torch.nn").split(".")  # Unlike `sys.modules`.
    if library not in _LIBRARIES and (not library or not is_library(library)):
        return True  # The user's own, whose functions are looked at one by one.
    if module.startswith("torchvision.datasets.") and below[1] not in _DATASETS:
        return False
    return library in _LIBRARIES and _are_seen([library, *below, *names])


def _are_seen(names: Iterable[str]) -> bool:
    return not any(
        name.strip("_") in _UNSEEN or (name.startswith("read_") and name not in _SEEN_READS) for name in names
    )
