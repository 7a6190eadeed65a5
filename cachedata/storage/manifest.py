"""A cache's manifest. It is read as untrusted data, and without importing torch."""

import json
import os
import stat
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..errors import CacheError, Damaged, NewerFormat
from ..runtime.sizes import LARGEST, format_bytes
from .backends import BACKENDS
from .files import KEYS, MANIFEST, SOURCES, STORED_NAME, write_file
from .urls import Url

#: What a cache has unless it uses something that came later. It is in every cache's name.
FORMAT = 1
#: Format 2 adds the keys of `_FORMAT_2`, and format 3 those of `_FORMAT_3`.
NEWEST_FORMAT = 3
MOST_BYTES = 64 << 20
MOST_NESTING = 64
COMPRESSIONS = ("jpeg", "zstd")
#: What a record takes in `keys.bin`.
KEY_ROW_BYTES = 24


@dataclass
class Manifest:
    """The description of a cache. docs/format.md explains each field."""

    cachedata: str
    id: str
    created: int
    backend: str
    compression: str | None
    dataset: str
    source: str | None
    count: int
    shard_size: int
    skipped: list[Any]
    transforms: list[dict[str, Any]]
    classes: list[str] | None
    recipe: dict[str, Any]
    hints: dict[str, Any]
    replaces: list[str]
    forms: dict[str, Any]
    layout: dict[str, Any]
    files: dict[str, Any]
    short_side: int | None = None
    partial: dict[str, Any] | None = None
    encoded: int | None = None
    quality: int | None = None
    #: Set if the records are no samples, but what the dataset's code loads.
    loads: dict[str, Any] | None = None
    #: Optional in every format, and checked only when it is used.
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def total(self) -> int:
        """The samples in the source. A partial cache covers the first `count`."""
        return self.partial["samples"] if self.partial else self.count

    @property
    def all_skipped(self) -> list[Any]:
        """The skipped samples, including those beyond a partial cache."""
        return [*self.skipped, *((self.partial and self.partial["skipped"]) or ())]

    @property
    def length(self) -> int:
        """The samples that are stored."""
        return self.count - len(self.skipped)

    @property
    def budget(self) -> int | None:
        """The budget under which samples were left out or encoded. A larger one gives a faster cache."""
        return self.partial["max_bytes"] if self.partial else self.recipe.get("max_bytes")

    @property
    def shards(self) -> int:
        return -(-self.count // self.shard_size)

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in self.files.values())

    def write(self, folder: Path) -> None:
        content = {"format": NEWEST_FORMAT, **vars(self)}
        if not self.labels:
            del content["labels"]
        content = {
            name: value for name, value in content.items() if value is not None or name not in _FORMAT_3
        }
        if content.keys().isdisjoint(_FORMAT_3) and not _has_conversions(self.forms):
            content["format"] = 2
            if all(content[name] is None for name in _FORMAT_2):
                content = {name: value for name, value in content.items() if name not in _FORMAT_2}
                content["format"] = FORMAT
        data = _text({**content, "checksum": checksum(content)})
        if len(data) > MOST_BYTES:
            raise CacheError(
                f"The cache's manifest would take {format_bytes(len(data))}, which is over its limit of "
                f"{MOST_BYTES >> 20} MiB. It lists the skipped samples ({len(self.skipped):,}) and each "
                f"structure that a sample has ({len(self.forms['roots']):,}). Give the samples the same "
                "dict keys, use arrays for long lists, or use the memory backend."
            )
        write_file(folder, MANIFEST, data)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read a folder's manifest. Raises Damaged, NewerFormat, or CacheError if it cannot be read."""
        try:
            if not (folder / MANIFEST).is_file():
                raise Damaged(f"{MANIFEST} is missing", folder)
            _check_size((folder / MANIFEST).stat().st_size, folder)
            return cls.parse((folder / MANIFEST).read_bytes(), folder)
        except OSError as error:
            raise unreadable(folder, error) from error

    @classmethod
    def parse(cls, text: bytes, folder: Path | Url) -> "Manifest":
        _check_size(len(text), folder)
        content = _load_json(text, folder)
        version = content.get("format") if isinstance(content, dict) else None
        if type(version) is int and version > NEWEST_FORMAT and "cachedata" in content:
            raise NewerFormat(
                f"The cache {folder} has format {version}, and this release of cachedata reads up to format "
                f"{NEWEST_FORMAT}. Upgrade cachedata, or build the cache again with this release."
            )
        if version not in range(FORMAT, NEWEST_FORMAT + 1):
            raise Damaged(f"{MANIFEST} is not a manifest of cachedata", folder)
        if content.pop("checksum", None) != checksum(content):
            raise Damaged(f"{MANIFEST} does not match its checksum", folder)
        shapes = _SHAPES if version == FORMAT else _SHAPES | _FORMAT_2
        if version == 3:
            shapes = shapes | {name: shape for name, shape in _FORMAT_3.items() if name in content}
        for name, shape in shapes.items():
            if name not in content or not conforms(content[name], shape):
                raise Damaged(f"{name!r} in {MANIFEST} is malformed or over its limit", folder)
        manifest = cls(**{name: content[name] for name in shapes})
        if type(content.get("labels")) is dict:
            manifest.labels = content["labels"]
        if problem := manifest._inconsistency():
            raise Damaged(f"{MANIFEST} {problem}", folder)
        return manifest

    def check_files(self, folder: Path) -> None:
        """Raise Damaged unless every file is there, at its size."""
        for name, (size, _) in self.files.items():
            try:
                status = os.stat(folder / name)
            except (FileNotFoundError, NotADirectoryError):
                raise Damaged(f"{name} is missing", folder) from None
            except OSError as error:
                raise unreadable(folder, error) from error
            if status.st_size != size or not stat.S_ISREG(status.st_mode):
                raise Damaged(f"{name} has {status.st_size:,} bytes, not {size:,}", folder)

    def _inconsistency(self) -> str | None:
        if self.backend not in BACKENDS or self.compression not in (None, *COMPRESSIONS):
            return "names an unknown backend or compression"
        if not conforms(self.budget, {int, None}) or (self.encoded or 0) > self.count:
            return "has a malformed budget or count of encoded samples"
        if not all(map(STORED_NAME.fullmatch, self.files)):
            return "lists a file that no cache has"
        if not self.shard_size or self.length < 0 or 32 * self.count > self.nbytes:
            return "counts more samples than its files can hold"
        if self.loads and (
            self.files.get(KEYS, [None])[0] != KEY_ROW_BYTES * self.count
            or SOURCES not in self.files
            or any((self.skipped, self.partial, self.layout.get("fields")))
        ):
            return "does not give each record a key"
        beyond = [self.count - 1, *(s[0] for s in self.all_skipped[len(self.skipped) :]), self.total]
        if (
            any(index >= self.total for index in self.hints["probes"])
            or any(entry[0] >= self.count for entry in self.skipped)
            or any(first >= second for first, second in pairwise(beyond))
        ):
            return "names a sample that it does not have"
        return None


#: What a build learned about a dataset, beyond what a few probes show.
HINTS = {"probes": [int], "needed": [int], "wary": bool}
FORMS = {"classes": dict, "nodes": [(str, lambda _: True, [int])], "roots": [int]}
_SKIPPED = [(int, {str, None}, str)]
_SHAPES: dict[str, Any] = {
    "cachedata": str,
    "id": str,
    "created": lambda value: conforms(value, int) and value < 1 << 36,
    "backend": str,
    "compression": {str, None},
    "dataset": str,
    "source": {str, None},
    "count": int,
    "shard_size": int,
    "skipped": _SKIPPED,
    "transforms": [{"site": int, "name": str, "joint": bool, "cached": [str], "live": [str]}],
    "classes": lambda value: value is None or conforms(value, [str]),
    "recipe": {"parts": {str: str}, "cuts": {str: str}, "repeatable": bool},
    "hints": HINTS,
    "replaces": [str],
    "forms": FORMS,
    "layout": dict,
    "files": {str: (int, {int, None})},
}
_PARTIAL = {
    "samples": int,
    "max_bytes": int,
    "skipped": lambda value: value is None or conforms(value, _SKIPPED),
}
_FORMAT_2: dict[str, Any] = {
    "short_side": {int, None},
    "partial": lambda value: value is None or conforms(value, _PARTIAL),
}
#: Each is a field of Manifest, and is written only if it is not None. A cache with any of them has format 3.
_FORMAT_3: dict[str, Any] = {
    "encoded": int,
    "quality": int,
    "loads": {"samples": int, "covered": int, "hits": int, "functions": [str]},
}


def conforms(value: Any, shape: Any) -> bool:
    """Check a value. A list stands for any number of its item, a tuple for its items, a set for any one."""
    if shape is int:
        return type(value) is int and 0 <= value <= LARGEST
    if shape is None or isinstance(shape, type):
        return type(value) is (shape or type(None))
    if isinstance(shape, set):
        return any(conforms(value, option) for option in shape)
    if isinstance(shape, list):
        return type(value) is list and all(conforms(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return type(value) is list and len(value) == len(shape) and all(map(conforms, value, shape))
    if not isinstance(shape, dict):
        return shape(value)
    if str in shape:
        return type(value) is dict and all(conforms(item, shape[str]) for item in value.values())
    return type(value) is dict and all(key in value and conforms(value[key], shape[key]) for key in shape)


def checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(_text(content))


def unreadable(folder: Path, error: OSError) -> CacheError:
    return CacheError(f"The cache {folder} cannot be read: {error}. Check the folder and its permissions.")


def _has_conversions(forms: dict[str, Any]) -> bool:
    """Return whether a result ref calls a method, which takes format 3."""
    return any(type(pick[1]) is list for tag, meta, _ in forms["nodes"] if tag == "hole" for pick in meta[1])


def _text(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _check_size(nbytes: int, folder: Path | Url) -> None:
    if nbytes > MOST_BYTES:
        raise Damaged(f"{MANIFEST} is over the limit of {MOST_BYTES >> 20} MiB", folder)


def _load_json(text: bytes, folder: Path | Url) -> Any:
    with suppress(RecursionError):
        try:
            level = [content := json.loads(text)]
        except ValueError as error:
            raise Damaged(f"{MANIFEST} is not valid JSON ({error})", folder) from None
        for _ in range(MOST_NESTING + 1):
            containers = [item for item in level if type(item) in (dict, list)]
            if not containers:
                return content
            level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    raise Damaged(f"{MANIFEST} is nested over the limit of {MOST_NESTING} levels", folder)
