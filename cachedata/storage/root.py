"""A root and the caches in it. Nothing here needs torch."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import CacheError, Damaged, NewerFormat
from ..runtime.platform.files import user_cache_folder
from .files import LOCK, MANIFEST, MARKER, PASSING_NAME, REFUTED, STORED_NAME, UNFINISHED, WORK, write_file
from .lock import is_held
from .manifest import Manifest
from .sources import source_change
from .urls import Url, is_url

MARKER_TEXT = b"This folder is a cache of the Python package cachedata. `cachedata ls` describes it.\n"
FOLDER_NAME = re.compile(rf"[0-9a-f]{{16}}(-\d+|{re.escape(UNFINISHED)})?")
_OWN_FOLDER = re.compile(r"work|index|(records|fields)(/[^/]+)?")
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|s?ftp|file|memory):/")

StateSnapshot = Literal[
    "ready", "replaced", "stale", "building", "unfinished", "damaged", "newer", "unreadable"
]


@dataclass
class Cache:
    folder: Path
    state: StateSnapshot
    manifest: Manifest | None = None
    #: Why it cannot be opened.
    error: CacheError | None = None

    @property
    def nbytes(self) -> int:
        total = 0
        for path in own_files(self.folder, self.manifest):
            with suppress(OSError):  # A build's temporary files come and go.
                total += path.stat().st_size
        return total


def resolve_place(path: Any) -> Path | Url:
    return Url.of(path) if is_url(path) else resolve_root(path)


def resolve_root(path: Any) -> Path:
    """The absolute root for `path=`, which may be None."""
    if path is None:
        path = os.environ.get("CACHEDATA_DIR") or Path(user_cache_folder(), "cachedata")
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CacheError(f"path is {path!r}. Pass a folder, as a string or a Path.")
    if is_url(path):
        raise CacheError(f"The local root cannot be {Url.of(str(path))}. Set CACHEDATA_DIR to a folder.")
    if _FLATTENED_URL.match(str(path)) and not os.path.isdir(path):
        raise CacheError(
            f"path is a {str(path).partition(':')[0]}:// URL that has lost a slash, as it does in a Path. "
            "Pass it as a string."
        )
    root = Path(os.path.abspath(os.path.expanduser(path)))
    if os.path.exists(root) and not root.is_dir():
        raise CacheError(f"{root} is a file. Pass a folder, in which each cache gets a subfolder.")
    return root


def one_cache(folder: Path | Url) -> CacheError:
    return CacheError(
        f"{folder} is one cache's folder, and path is the root that holds such folders. "
        f"Pass {str(folder).rpartition('/')[0] or '/'}, or read the cache with CachedDataset.open."
    )


def caches_in(root: Path) -> list[Cache]:
    try:
        folders = sorted(Path(entry.path) for entry in os.scandir(root) if entry.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CacheError(f"The folder {root} cannot be read: {error}. Check its permissions.") from error
    caches = [cache for cache in map(examine, folders) if cache is not None]
    mark_replaced(caches)
    return caches


def mark_replaced(caches: Sequence[Any], states: Sequence[StateSnapshot] = ("ready",)) -> None:
    replaced = {build for c in caches if c.manifest and c.state == "ready" for build in c.manifest.replaces}
    for cache in caches:
        if cache.state in states and cache.manifest and cache.manifest.id in replaced:
            cache.state = "replaced"


def caches_at(path: Any) -> list[Cache]:
    """The one cache that `path` is, or else those in it."""
    root = resolve_root(path)
    if path is not None and not root.exists():
        raise CacheError(f"There is no folder {root}. Name a cache's folder, or a root that holds caches.")
    caches = [cache] if (cache := examine(root)) else caches_in(root)
    for cache in caches:  # Its files may have been put back since.
        with suppress(CacheError):
            if (
                cache.state == "replaced"
                and cache.manifest
                and not source_change(cache.folder, cache.manifest, False)
            ):
                cache.state = "ready"
    return caches


def refute(folder: Path, reason: str) -> None:
    """Leaves word that a cache is wrong, if the folder can be written to."""
    with suppress(OSError):
        write_file(folder, REFUTED, f"{reason}\n".encode(errors="replace"))


def refutation(folder: Path) -> str:
    with suppress(OSError), (folder / REFUTED).open(errors="replace") as file:
        return file.readline(300).strip()
    return "a sample was found to be wrong"


def examine(folder: Path) -> Cache | None:
    """None if the folder is not ours."""
    named = FOLDER_NAME.fullmatch(folder.name)
    if named and folder.name.endswith(UNFINISHED):
        if not os.path.exists(folder / LOCK) and not _is_marked(folder):
            return None
        state: StateSnapshot = "building" if is_held(folder) else "unfinished"
        fix = "Wait for it" if state == "building" else "Run the same build again to finish it"
        return Cache(folder, state, error=CacheError(f"The build of {folder} has not finished. {fix}."))
    manifest = None
    try:
        manifest = Manifest.read(folder)
        manifest.check_files(folder)
        return Cache(folder, "stale" if os.path.exists(folder / REFUTED) else "ready", manifest)
    except NewerFormat as error:
        return Cache(folder, "newer", error=error)
    except Damaged as error:
        return Cache(folder, "damaged", manifest, error) if manifest or _is_marked(folder) else None
    except CacheError as error:
        return Cache(folder, "unreadable", error=error) if named else None


def own_files(folder: Path, manifest: Manifest | None = None) -> Iterator[Path]:
    """What we wrote in a folder of ours: what its manifest lists or, without one, has one of our names."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            name = path.relative_to(folder).as_posix()
            stored = name in manifest.files if manifest else STORED_NAME.fullmatch(name)
            if (stored or PASSING_NAME.fullmatch(name)) and not path.is_symlink():
                yield path


def remove(folder: Path, manifest: Manifest | None = None, keeping: tuple[str, ...] = ()) -> None:
    """Removes our own files, and our folders if nothing else is in them."""
    # The cache is absent from the first step, and the folder can be told for ours until the last.
    order = {folder / MANIFEST: -1, folder / MARKER: 1, folder / LOCK: 2}
    for path in sorted(own_files(folder, manifest), key=lambda path: order.get(path, 0)):
        if path not in (folder / name for name in keeping):
            path.unlink(missing_ok=True)
    for parent, _, _ in os.walk(folder, topdown=False):
        if parent == str(folder) or _OWN_FOLDER.fullmatch(Path(parent).relative_to(folder).as_posix()):
            with suppress(OSError):
                os.rmdir(parent)


def remove_work(folder: Path) -> None:
    for path in list(own_files(folder)):
        if path.parent == folder / WORK:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / WORK).rmdir()


def _is_marked(folder: Path) -> bool:
    try:
        return (folder / MARKER).is_file() and (folder / MARKER).read_bytes() == MARKER_TEXT
    except OSError:
        return False
