"""A root at a URL, and the caches in it. Nothing here needs torch.

There are no locks. Each build has a folder of its own, which is marked first and gets its manifest last.
"""

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import CacheError, Damaged, NewerFormat
from .files import MANIFEST, MARKER, REFUTED, STORED_NAME
from .manifest import Manifest
from .root import FOLDER_NAME, MARKER_TEXT, Cache, StateSnapshot, caches_at, mark_replaced
from .urls import Listed, Url, at_once, is_url

#: A build that has written nothing for this many seconds is taken to have ended.
QUIET_SECONDS = 3600


@dataclass
class RemoteCache:
    folder: Url
    state: StateSnapshot
    manifest: Manifest | None = None
    #: Why it cannot be opened.
    error: CacheError | None = None
    #: The objects in it that we wrote.
    own: dict[str, Listed] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        listed = sum(entry.size or 0 for entry in self.own.values())
        return listed or (self.manifest.nbytes if self.manifest else 0)  # A web server lists no sizes.


def remote_caches_in(root: Url) -> list[RemoteCache]:
    folders = [root / name for name in root.children() if FOLDER_NAME.fullmatch(name)]
    caches = [cache for cache in at_once(examine_remote, folders) if cache is not None]
    mark_replaced(caches, ("ready", "damaged"))  # A rebuild removes nothing here.
    # Builders that finish at one moment all publish. Everyone takes the same one of those twins.
    contents: set[str] = set()
    for cache in caches:
        if cache.state == "ready" and (content := content_of(cache)):
            cache.state = "replaced" if content in contents else "ready"
            contents.add(content)
    return caches


def remote_caches_at(url: Url) -> list[RemoteCache]:
    """The one cache that `url` is, or else those in it."""
    return [cache] if (cache := examine_remote(url)) else remote_caches_in(url)


def caches_anywhere(path: Any) -> list[Cache | RemoteCache]:
    return [*(remote_caches_at(Url.of(path)) if is_url(path) else caches_at(path))]


def content_of(cache: RemoteCache) -> str | None:
    """Equal for builds of the same samples from the same source."""
    content = cache.manifest and cache.manifest.recipe.get("content")
    return content if isinstance(content, str) else None


def is_marked(folder: Url) -> bool:
    return (folder / MARKER).read_if_there() == MARKER_TEXT


def examine_remote(folder: Url) -> RemoteCache | None:
    """None if the folder is not ours."""
    if not is_marked(folder):
        return None
    # In this order, since all the rest is there before the manifest is.
    text, objects = (folder / MANIFEST).read_if_there(), folder.objects()
    cache = RemoteCache(folder, "ready", own={n: o for n, o in objects.items() if _may_be_ours(n)})
    if text is None:
        times = [entry.written or time.time() for entry in cache.own.values()]
        cache.state = "building" if time.time() - max(times, default=0) < QUIET_SECONDS else "unfinished"
        fix = "Wait for it, or run the same build again"
        cache.error = CacheError(f"The build of {folder} has not finished. {fix}.")
        return cache
    try:
        manifest = cache.manifest = _parsed(text, folder)
        cache.own = {n: o for n, o in objects.items() if n in manifest.files or n in (MANIFEST, REFUTED)}
        # A web server may list nothing. What is missing then shows when it is fetched.
        if MARKER in objects and (problem := first_misfit(manifest.files, objects)):
            raise Damaged(problem, folder)
    except NewerFormat as error:
        cache.state, cache.error = "newer", error
    except Damaged as error:
        cache.state, cache.error = "damaged", error
    else:
        if reason := (folder / REFUTED).read_if_there():
            cache.state, said = "stale", reason[:300].decode(errors="replace").strip()
            cache.error = CacheError(f"The cache {folder} is known to be wrong: {said}. Build it again.")
    return cache


def first_misfit(files: dict[str, tuple[int, int | None]], objects: dict[str, Listed]) -> str | None:
    for name, (size, _) in files.items():
        if name not in objects:
            return f"{name} is missing"
        if objects[name].size not in (size, None):
            return f"{name} has {objects[name].size:,} bytes, not {size:,}"
    return None


def refute_remote(folder: Url, reason: str) -> None:
    """Leaves word that a cache is wrong, if we may write there."""
    with suppress(CacheError):
        (folder / REFUTED).write(f"{reason}\n".encode(errors="replace"))


def remove_remote(cache: RemoteCache) -> None:
    """Only our own objects. The cache is absent from the first step, and known as ours until the last."""
    rest = [name for name in cache.own if name not in (MANIFEST, MARKER)]
    for names in ([MANIFEST] * (MANIFEST in cache.own), rest, [MARKER]):
        list(at_once(Url.delete, [cache.folder / name for name in names]))


def _may_be_ours(name: str) -> bool:
    return name in (MANIFEST, REFUTED) or STORED_NAME.fullmatch(name) is not None


def _parsed(text: bytes, folder: Url) -> Manifest:
    with tempfile.TemporaryDirectory(prefix="cachedata-") as scratch:
        Path(scratch, MANIFEST).write_bytes(text)
        try:
            return Manifest.read(Path(scratch))
        except Damaged as error:
            raise Damaged(error.cause, folder) from None
        except NewerFormat as error:
            raise NewerFormat(str(error).replace(scratch, str(folder))) from None
