"""Builds a cache at a URL. The local folder has the lock, the notes and the index, and no samples."""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import CacheError
from ...runtime.hashing import hash_of
from ...runtime.machine import DISK_SHARE
from ...runtime.sizes import LARGEST, format_bytes
from ...storage import files
from ...storage.backends.zarr_fields import Field
from ...storage.disk import DiskStore
from ...storage.fetching import fetch
from ...storage.manifest import Manifest
from ...storage.remote import (
    RemoteCache,
    content_of,
    examine_remote,
    first_misfit,
    remote_caches_in,
    remove_remote,
)
from ...storage.root import MARKER_TEXT
from ...storage.sampled import SampledStore, make_refs
from ...storage.urls import Listed, Url, at_once
from ...tracing.plan import Plan
from ..budget import Budget
from ..destinations import ShardDestination, UrlDestination
from ..executors.shard_task import Delivery
from ..limited import LimitedDiskBuild
from ..options import BuildResult
from ..record_reader import RecordReader
from ..shards import zarr_writer


class RemoteDiskBuild(LimitedDiskBuild):
    #: What the interrupted build left at the URL.
    _left: dict[str, Listed]

    @property
    def _root(self) -> Url:
        assert isinstance(self._options.root, Url)
        return self._options.root

    @property
    def _url(self) -> Url:
        """Named by the recipe and by the job, so no two attempts share an object."""
        return self._root / f"{self._job['recipe']}-{int(hash_of(self._job['id'])[:12], 16)}"

    def abandon(self) -> None:
        try:
            self.discard()
        finally:
            super().abandon()

    def discard(self) -> None:
        # With a manifest it is published, and somebody may be using it.
        if self._job and (cache := examine_remote(self._url)) and files.MANIFEST not in cache.own:
            remove_remote(cache)
        super().discard()

    def publish(self, built: BuildResult, replaces: list[str]) -> BuildResult:
        manifest, name = self._complete(built, replaces)
        assert isinstance(built.store, DiskStore)
        content = manifest.recipe["content"] = hash_of([name, zlib.crc32(built.store.checksums.data)])
        twins = (c for c in remote_caches_in(self._root) if c.state == "ready" and content_of(c) == content)
        twin = next((c for c in twins if c.manifest and c.manifest.id not in replaces), None)
        remote = twin or self._upload(manifest)
        manifest = remote.manifest or manifest
        self.abandon()
        if not self._root.fetching:  # Nothing will be read. The name is for the command to show.
            built.store.folder = Path(remote.folder.name)
            return built
        folder = fetch(remote, self._options.progress)
        return built._replace(store=DiskStore(folder, manifest, self._schemas(folder, manifest)))

    def _upload(self, manifest: Manifest) -> RemoteCache:
        """What no shard has, and then the manifest."""
        url, writer = self._url, zarr_writer(self._job)
        shards = {name for number in self._shards() for name in writer.files_of(number)}

        def send(name: str) -> None:
            (url / name).write((self._folder / name).read_bytes())

        manifest.write(self._folder)
        list(at_once(send, manifest.files.keys() - shards))
        if problem := first_misfit(manifest.files, url.objects()):
            raise CacheError(f"In {url}, {problem}, though it was written. Run again: the build resumes.")
        send(files.MANIFEST)
        return RemoteCache(url, "ready", manifest)

    def _destination(self) -> ShardDestination:
        return UrlDestination(self._url)

    def _budget(self) -> Budget:
        if not self._root.fetching:
            return Budget(LARGEST, "a cache can be no larger")
        local = self._folder.parent
        return Budget(
            DISK_SHARE * (free := shutil.disk_usage(local).free),
            f"{format_bytes(free)} is free in {local}, where it would be fetched to",
            "set CACHEDATA_DIR to a folder on a larger disk",
            "build it with `cachedata build`, which fetches nothing",
        )

    def _has_files(self, listing: files.Listing) -> bool:
        return first_misfit(listing, self._left) is None

    def _take_up(self, plan: Plan) -> bool:
        self._left = self._url.objects()
        if files.MARKER not in self._left or files.MANIFEST in self._left or not super()._take_up(plan):
            return False
        writer = zarr_writer(self._job)
        undone = (name for n in self._shards() if n not in self._done for name in writer.files_of(n))
        self._destination().clear(name for name in undone if name in self._left)
        (self._url / files.MARKER).write(MARKER_TEXT)  # Its time shows that the build goes on.
        return True

    def _start(self, plan: Plan, recipe: str, shard_size: int, fields: list[Field]) -> None:
        super()._start(plan, recipe, shard_size, fields)
        (self._url / files.MARKER).write(MARKER_TEXT)

    def _shard_writer(self, reader: RecordReader) -> Callable[[int], dict[str, Any]]:
        deliver = Delivery(self._planner, reader, self._job, self._fingerprint.is_folder, self._destination())
        return lambda number: deliver(number)[0]

    def _unpublished(self, manifest: Manifest) -> DiskStore:
        writer = zarr_writer(self._job)
        for name in (name for number in self._shards() for name in writer.files_of(number)):
            (self._folder / name).unlink(missing_ok=True)  # From an earlier sealing.
        make_refs(self._folder, manifest)
        return SampledStore(self._url, self._folder, manifest, self._schemas(self._folder, manifest))
