"""Copies a cache from a URL into the local root: once for all processes, resumably, and checked."""

import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import cache, partial
from pathlib import Path

from ..errors import CacheError, Damaged
from ..runtime.hashing import hash_of
from ..runtime.machine import DISK_SHARE
from ..runtime.progress import progress_bar, say
from ..runtime.sizes import format_bytes
from . import files
from .local import LocalRoot, remove_own_files
from .locations import resolve_root
from .lock import holding
from .manifest import Manifest
from .permissions import Permissions
from .remote import RemoteRoot
from .root import Cache
from .sources import reading_sources, stored_entries
from .urls import Absent, Url, at_once
from .verify import damaged_samples

_BLOCK_BYTES = 32 << 20
_ATTEMPTS = 3


def copy_of(folder: Url) -> Path:
    """Return the path of a cache's local copy. The names of copies from one root start alike."""
    root, _, name = str(folder).rpartition("/")
    return resolve_root(None) / f"{hash_of(root)}-{int(hash_of(name)[:12], 16)}"


def copies_from(url: Url) -> list[Cache[Path]]:
    """Return the local copies of the cache that `url` is, or of those in it."""
    own, start = copy_of(url), f"{hash_of(str(url))}-"
    return [c for c in LocalRoot(own.parent).list() if c.folder == own or c.folder.name.startswith(start)]


def has_copy(folder: Url, manifest: Manifest) -> bool:
    path = copy_of(folder)
    copy = LocalRoot(path.parent).examine(path)
    return bool(copy and copy.state == "ready" and copy.manifest and copy.manifest.id == manifest.id)


def say_offline(url: Url) -> None:
    say(f"{url} cannot be reached, so the copy that was fetched from it is used")


def fetch(remote: Cache[Url], shown: bool) -> Path:
    """Return the local copy, fetching it if need be. Raises Damaged if an object is not as listed."""
    url, manifest, target = remote.folder, remote.manifest, copy_of(remote.folder)
    if remote.error or manifest is None:
        raise remote.error or Damaged(f"{files.MANIFEST} is missing", url)
    if has_copy(url, manifest):
        return target
    root = LocalRoot(target.parent)
    folder = target.with_name(hash_of([target.name, manifest.id]) + files.UNFINISHED)
    try:
        with holding(folder, cache(partial(say, f"waiting for another process that is fetching {url}"))):
            if has_copy(url, manifest):
                remove_own_files(folder)
                return target
            if old := root.examine(target):
                root.remove(old)
            _fill(url, manifest, folder, shown)
            root.publish(folder, manifest, target.name, renumber=False)
    except OSError as error:
        raise CacheError(
            f"{url} cannot be fetched into {target.parent}: {error}",
            "Set CACHEDATA_DIR to a local folder with room that you can write to, and run again.",
        ) from error
    return target


def _fill(url: Url, manifest: Manifest, folder: Path, shown: bool) -> None:
    """Download the missing files. A file gets its name only when checked, so those with one are done."""
    files.remove_temporaries(folder)
    if files.SOURCES in manifest.files:  # First, since they decide who may read the rest.
        if not files.has_size(folder / files.SOURCES, manifest.files[files.SOURCES][0]):
            download(url, manifest, folder, files.SOURCES)
        with reading_sources(folder):
            Permissions(folder).restrict_to(entry[0] for entry in stored_entries(folder, manifest))
    todo = [name for name, (size, _) in manifest.files.items() if not files.has_size(folder / name, size)]
    left, free = sum(manifest.files[name][0] for name in todo), shutil.disk_usage(folder).free
    if left > DISK_SHARE * free:
        raise OSError(f"it needs {format_bytes(left)} more, and {format_bytes(free)} is free")
    with (
        progress_bar(manifest.nbytes, shown, manifest.nbytes - left, "fetching", in_bytes=True) as bar,
        closing(at_once(partial(download, url, manifest, folder), todo)) as sizes,  # type: ignore[type-var]
    ):
        for size in sizes:
            bar.update(size)
    # A cache that was built in a folder and then uploaded has checksums for its samples alone.
    if any(checksum is None for _, checksum in manifest.files.values()):
        try:
            if damaged := damaged_samples(folder, manifest, int):
                raise Damaged(f"sample {damaged[0]} does not match its checksum")
        except Damaged as error:
            remove_own_files(folder)
            raise Damaged(error.cause, url) from None


def download(url: Url, manifest: Manifest, folder: Path, name: str) -> int:
    """Download and check one file, and return its size."""
    if not _transfer(url, manifest, folder, name):
        raise Damaged(f"{name} is missing, or does not match its checksum", url)
    return manifest.files[name][0]


def damaged_objects(url: Url, manifest: Manifest, advance: Callable[[int], object]) -> list[str]:
    """Read all objects, and return the names of the damaged. Any damage marks the cache as stale."""
    if any(checksum is None for _, checksum in manifest.files.values()):
        raise CacheError(
            f"{url} was built in a folder, so only its samples have checksums. "
            f"`cachedata explain {url}` fetches it, and checks those."
        )
    damaged = []
    verdicts = at_once(partial(_transfer, url, manifest, None), manifest.files)
    for (name, (size, _)), intact in zip(manifest.files.items(), verdicts, strict=True):
        if not intact:
            damaged.append(name)
        advance(size)
    if damaged:
        RemoteRoot.mark_stale(url, f"checksums differ for {damaged[0]}")
    return damaged


def _transfer(url: Url, manifest: Manifest, folder: Path | None, name: str) -> bool:
    """Read an object, and return whether it is as the manifest says. If so, keep it in `folder`."""
    listed_size, listed_checksum = manifest.files[name]
    for _ in range(_ATTEMPTS):  # Bytes may be lost on the way.
        with closing(files.NewFile(folder, name, checked=False)) if folder else nullcontext() as file:
            size = checksum = 0
            try:
                for block in _blocks(url / name, listed_size):
                    size, checksum = size + len(block), zlib.crc32(block, checksum)
                    if file:
                        file.write(block)
            except Absent:
                return False
            if size == listed_size and listed_checksum in (checksum, None):
                if file:
                    file.commit()
                return True
    return False


def _blocks(url: Url, size: int) -> Iterator[bytes]:
    if size <= _BLOCK_BYTES:
        yield url.read()
        return
    for start in range(0, size, _BLOCK_BYTES):
        yield (block := url.read(start, min(start + _BLOCK_BYTES, size)))
        if len(block) == size:  # The server knows nothing of ranges.
            return
