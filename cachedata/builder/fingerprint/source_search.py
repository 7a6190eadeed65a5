"""Finds where a dataset's files may be: the folders that its strings lead to, and the files that it holds."""

import builtins
import io
import os
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from logging import Logger
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ...introspect.bytecode import strings_in
from ...introspect.libraries import is_installed, is_library
from ...introspect.objects import breadth_first, neighbours
from ...runtime.log import ignoring_errors
from ...runtime.platform.file_use import SYSTEM_FOLDERS, mapped_files, open_files
from ...storage.files import LOCK, MARKER
from ...storage.root import FOLDER_NAME
from ...storage.sources import unlocked

_MOST_OBJECTS = 30_000
#: Of a longer list, this many items from all over it are looked at.
_MOST_ITEMS = 512
_LONGEST_PATH = 1024
_MOST_FOLDERS = 50_000
#: So many folders side by side are taken for a sample of all that are there.
_MANY_SIBLINGS = 8
_NUMBERS = int, float, type(None)
#: Their objects hold no file that Python cannot see.
_TRANSPARENT = {"torch", "torchvision", "numpy", "PIL", "cachedata", "pandas", *sys.stdlib_module_names}
_TRANSPARENT -= {"sqlite3", "_dbm", "_gdbm", "mmap"}
_CACHE_FOLDER = re.compile(rf"(?<![^/]){FOLDER_NAME.pattern}/")
_START = 1 << 16
_WORD = re.compile(rb"(?:\b[A-Za-z]:)?[\w./%s+@-]{6,}" % re.escape(os.fsencode(os.sep)))
_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,11}$")


class SourceSearch:
    """The strings, arrays and objects of C libraries that some objects lead to."""

    def __init__(self, roots: Iterable[Any], passed_over: Iterable[Any] = ()) -> None:
        self._strings: set[str] = set()
        self._addresses: list[int] = []
        self._has_handles = False
        self.has_file_objects = False
        self._opened: set[str] = set()
        seen = {id(value): value for value in passed_over}
        for _ in breadth_first(roots, self._parts, seen, _MOST_OBJECTS, _NUMBERS):
            pass
        self._strings -= {text for text in self._strings if "." in text and text in sys.modules}
        self._strings |= {os.environ[name] for name in self._strings & set(os.environ)}
        #: The endings of the files in the working folder that may be the dataset's.
        self.suffixes = tuple({m[0] for s in self._strings if "/" not in s and (m := _SUFFIX.search(s))})

    def _parts(self, value: Any) -> Iterable[Any]:
        with ignoring_errors("looking for a dataset's paths"):
            return self._visit(value)
        return ()

    def _visit(self, value: Any) -> Iterable[Any]:
        cls = type(value)
        if issubclass(cls, str | bytes | PurePath):
            text = os.fsdecode(value) if issubclass(cls, PurePath) or len(value) < _LONGEST_PATH else ""
            if text and text.isprintable():
                self._strings.add(str(text).replace(os.sep, "/"))
            return ()
        if issubclass(cls, np.ndarray):
            if value.base is not None:
                self._addresses.append(value.ctypes.data)
            return value.flat[:: _stride(value.size)].tolist() if value.dtype.kind in "OSUT" else ()
        if issubclass(cls, torch.Tensor):
            self._addresses.append(value.data_ptr())
            return ()
        if issubclass(cls, Logger | ModuleType | np.generic) or hasattr(cls, "_cachedata_identity"):
            return ()
        if cls is FunctionType and not is_library(value.__globals__.get("__name__")):
            self._strings.update(text for text in strings_in(value.__code__) if re.search(r"\w", text))
        self.has_file_objects |= issubclass(cls, io.IOBase)
        if (
            cls is io.FileIO
            and not value.closed
            and value.readable()
            and isinstance(value.name, str | PurePath)
        ):
            self._opened.add(str(value.name))
        if str(cls.__module__).startswith("pandas") and cls.__name__ in ("DataFrame", "Series"):
            return value.iloc[:: _stride(len(value))].to_numpy().ravel().tolist()
        self._has_handles = self._has_handles or may_hold_files(cls)
        if (issubclass(cls, type) or cls is FunctionType) and is_library(value.__module__):
            return ()
        found = neighbours(value, forward=False)
        if issubclass(cls, dict):
            found += islice(dict.items(value), 0, None, _stride(dict.__len__(value)))
        elif cls in (list, tuple) and len(value) > 8:
            found += value[:: _stride(len(value))]
        return found

    def named(self) -> list[str]:
        """Return the files and folders that the strings name."""
        paths = {os.path.expanduser(text.removeprefix("file://")) for text in self._strings}
        return sorted(path for path in paths if path.strip("/") and os.path.exists(path) and is_data(path))

    def folders(self, most_entries: int) -> Iterator[str]:
        """Yield the folders that the strings lead to, the nearest first. It lists about `most_entries`."""
        named = self.named()
        trees = {path.rstrip("/") for path in named if os.path.isdir(path)}
        # A string may be a file, or the start of a name or of a pattern.
        starts = {
            os.path.dirname(re.split(r"[{%*?]", text.removeprefix("file:"))[0]) for text in self._strings
        }
        parents = {
            path for path in map(os.path.expanduser, starts) if path.strip("/") and os.path.isdir(path)
        }
        trees |= parents - set(map(os.path.dirname, named))
        siblings = Counter(map(os.path.dirname, trees | parents))
        trees |= {
            folder for folder, count in siblings.items() if count >= _MANY_SIBLINGS and folder.strip("/")
        }
        trees |= self._beside(trees | parents)
        yield from filter(is_data, sorted(parents - trees))
        queue = deque(sorted(trees))
        seen: set[tuple[int, int]] = set()
        while queue and len(seen) < _MOST_FOLDERS:
            with suppress(OSError):
                status = os.stat(folder := queue.popleft())
                if (status.st_dev, status.st_ino) in seen or not is_data(os.path.join(folder, "")):
                    continue
                seen.add((status.st_dev, status.st_ino))
                yield folder
                with os.scandir(folder) as entries:
                    for entry in islice(entries, max(most_entries, 0)):
                        most_entries -= 1
                        if entry.is_dir() and not entry.name.startswith("."):
                            queue.append(entry.path)
                        elif entry.is_symlink():
                            queue.append(os.path.dirname(os.path.realpath(entry.path)))

    def _beside(self, folders: set[str]) -> set[str]:
        """Return the folders that code like `path.replace("images", "masks")` comes to."""
        words = {word for text in self._strings if len(text) < 40 for word in text.split("/")} - {
            "",
            ".",
            "..",
        }
        above = {str(parent) for folder in folders for parent in PurePath(folder).parents} - {"/", "."}
        found = set()
        for parent in sorted(above, key=len)[:_MOST_ITEMS]:
            with suppress(OSError), os.scandir(parent) as entries:
                found |= {e.path for e in islice(entries, _MOST_ITEMS) if e.name in words and e.is_dir()}
        return found - above

    def held(self, folders: Iterable[str], read: Iterable[str]) -> tuple[list[str], list[str]]:
        """Return the files that the objects may hold open, and those that they may map.

        Nothing says whose a descriptor is, so with any object of a C library all count: but one that can be
        written only if it is in `folders`. A map also counts if its file is among those that were `read`.
        """
        opened, read = self._opened, set(map(os.path.realpath, read))
        if not (self._has_handles or self._addresses or read):
            return sorted(opened), []
        maps = [(span, path) for span, path in mapped_files() if is_data(path)]
        mapped = {
            path
            for span, path in maps
            if self._has_handles or path in read or any(a in span for a in self._addresses)
        }
        if not self._has_handles:
            return sorted(opened), sorted(mapped)
        near = set(map(os.path.realpath, folders))
        readable = (file for file in open_files() if file.readable and is_data(file.path))
        opened |= {file.path for file in readable if not file.writable or os.path.dirname(file.path) in near}
        return sorted(opened), sorted(mapped)


def paths_in(files: Iterable[str]) -> list[str]:
    """Return the existing files that these name near their start, as an index or an annotation does."""
    found: set[str] = set()
    for path in unlocked(filter(os.path.isfile, files)):
        with suppress(OSError), open(path, "rb") as file:
            words = (word for word in _WORD.findall(file.read(_START)) if os.path.dirname(word))
            found.update(filter(os.path.isfile, map(os.fsdecode, islice(words, _MOST_ITEMS))))
    return sorted(found)


def is_data(path: str) -> bool:
    """Return whether a file may be a source: it is no code, and belongs to neither the system nor a cache."""
    return not (
        path.endswith((".py", ".pyc", ".so", ".pyd", ".dll", " (deleted)"))
        or path.startswith(SYSTEM_FOLDERS)
        or (path.startswith("/dev/") and not path.startswith("/dev/shm/"))
        or is_installed(path)
        or any(map(_is_cache, _CACHE_FOLDER.finditer(path.replace(os.sep, "/"))))
    )


def may_hold_files(cls: type) -> bool:
    """Return whether a class, or a base of it, is written in C by a library that we know nothing of."""
    if issubclass(cls, type) or "function" in cls.__name__:  # As Cython has its own.
        return False
    for base in cls.__mro__[:-1]:
        library, name, members = str(base.__module__).partition(".")[0], base.__name__, vars(base)
        if library == "builtins":  # Also where an extension names no module.
            if name[:1].isupper() and not hasattr(builtins, name):
                return True
        elif library not in _TRANSPARENT and (
            type(members.get("__new__")) is BuiltinFunctionType
            or not (base.__dictoffset__ or "__slots__" in members)
        ):
            return True
    return False


def _is_cache(folder: re.Match[str]) -> bool:
    return any(os.path.lexists(folder.string[: folder.end()] + name) for name in (MARKER, LOCK))


def _stride(length: int) -> int:
    return length // _MOST_ITEMS + 1
