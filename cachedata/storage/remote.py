"""A root at a URL.

There are no locks. Each build has a folder of its own, which is marked first and gets its manifest last.
"""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from ..errors import CacheError, Damaged, NewerFormat
from .files import MANIFEST, MARKER, STALE, STORED_NAME, Listing
from .manifest import Manifest
from .root import FOLDER_NAME, MARKER_TEXT, Cache, CacheRoot, mark_replaced
from .urls import Listed, Url, at_once

#: A build that has written nothing for this many seconds is taken to have ended.
QUIET_SECONDS = 3600
#: The files of shards, which a build's workers upload themselves.
SHARD_FILE = re.compile(r"(records|fields)/[^/]+/c(\.\d+)+")


class RemoteRoot(CacheRoot[Url]):
    def list(self) -> Sequence[Cache[Url]]:
        folders = [self.location / name for name in self.location.children() if FOLDER_NAME.fullmatch(name)]
        caches = [cache for cache in at_once(self.examine, folders) if cache is not None]
        mark_replaced(caches, ("ready", "damaged"))  # A rebuild removes nothing here.
        # Builders that finish at the same moment all publish. Everyone takes the first of those duplicates.
        contents: set[str] = set()
        for cache in caches:
            if cache.state == "ready" and (content := _content_of(cache.manifest)):
                cache.state = "replaced" if content in contents else "ready"
                contents.add(content)
        return caches

    def examine(self, folder: Url) -> Cache[Url] | None:
        if not is_marked(folder):
            return None
        # In this order, since all the rest is there before the manifest is.
        text, objects = (folder / MANIFEST).read_if_there(), folder.objects()
        own = {n: o for n, o in objects.items() if n in (MANIFEST, STALE) or STORED_NAME.fullmatch(n)}
        cache = Cache(folder, "ready", objects=own)
        if text is None:
            latest = max((entry.written or time.time() for entry in own.values()), default=0)
            cache.state = "building" if time.time() - latest < QUIET_SECONDS else "unfinished"
            fix = "Wait for it, or run the same build again"
            cache.error = CacheError(f"The build of {folder} has not finished. {fix}.")
            return cache
        try:
            manifest = cache.manifest = Manifest.parse(text, folder)
            listed = {*manifest.files, MANIFEST, STALE}
            cache.objects = {name: entry for name, entry in objects.items() if name in listed}
            # A web server may list nothing. What is missing then shows when it is fetched.
            if MARKER in objects and (problem := first_mismatch(manifest.files, objects)):
                raise Damaged(problem, folder)
        except NewerFormat as error:
            cache.state, cache.error = "newer", error
        except Damaged as error:
            cache.state, cache.error = "damaged", error
        else:
            if reason := (folder / STALE).read_if_there():
                cache.state, said = "stale", reason[:300].decode(errors="replace").strip()
                cache.error = CacheError(f"The cache {folder} is known to be wrong: {said}. Build it again.")
        return cache

    def publish(self, work: Path, manifest: Manifest, name: str) -> Cache[Url]:
        """Complete the folder that has the shards, unless another builder has published the same content."""
        for cache in self.list():
            same = cache.state == "ready" and _content_of(cache.manifest) == manifest.recipe["content"]
            if same and cache.manifest and cache.manifest.id not in manifest.replaces:
                return cache
        return self._upload(work, manifest, self.location / name)

    def _upload(self, work: Path, manifest: Manifest, url: Url) -> Cache[Url]:
        def send(name: str) -> None:
            (url / name).write((work / name).read_bytes())

        manifest.write(work)
        list(at_once(send, [name for name in manifest.files if not SHARD_FILE.fullmatch(name)]))
        if problem := first_mismatch(manifest.files, url.objects()):
            raise CacheError(f"In {url}, {problem}, though it was written. Run again: the build resumes.")
        send(MANIFEST)
        return Cache(url, "ready", manifest)

    def remove(self, cache: Cache[Url]) -> bool:
        # The cache is absent from the first step, and the folder is recognized as ours until the last.
        if MANIFEST in cache.objects:
            (cache.folder / MANIFEST).delete()
        rest = [cache.folder / name for name in cache.objects if name not in (MANIFEST, MARKER)]
        list(at_once(Url.delete, rest))
        (cache.folder / MARKER).delete()
        return True

    def nbytes(self, cache: Cache[Url]) -> int:
        listed = sum(entry.size or 0 for entry in cache.objects.values())
        return listed or (cache.manifest.nbytes if cache.manifest else 0)  # A web server lists no sizes.

    @staticmethod
    def _write(folder: Url, name: str, data: bytes) -> None:
        (folder / name).write(data)


def is_marked(folder: Url) -> bool:
    return (folder / MARKER).read_if_there() == MARKER_TEXT


def first_mismatch(files: Listing, objects: dict[str, Listed]) -> str | None:
    for name, (size, _) in files.items():
        if name not in objects:
            return f"{name} is missing"
        if objects[name].size not in (size, None):
            return f"{name} has {objects[name].size:,} bytes, not {size:,}"
    return None


def _content_of(manifest: Manifest | None) -> str | None:
    """Return a hash that is equal for builds of the same samples from the same source."""
    content = manifest and manifest.recipe.get("content")
    return content if isinstance(content, str) else None
