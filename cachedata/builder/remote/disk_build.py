"""Builds a cache at a URL. The local folder has the lock, the notes and the index, and no samples."""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...runtime.hashing import hash_of
from ...runtime.machine import DISK_SHARE
from ...runtime.sizes import LARGEST, format_bytes
from ...storage import files
from ...storage.backends.zarr_fields import Field
from ...storage.disk import DiskStore
from ...storage.fetching import fetch
from ...storage.manifest import Manifest
from ...storage.remote import SHARD_FILE, RemoteRoot, first_mismatch
from ...storage.sampled import SampledStore, make_sparse_files
from ...storage.urls import Listed, Url
from ...tracing.plan import Plan
from ..budget import Budget
from ..destinations import ShardDestination, UrlDestination
from ..executors.shard_task import DestinationJob
from ..limited import LimitedDiskBuild
from ..options import BuildResult
from ..record_reader import RecordReader
from ..shards import files_of_shard, shards_of


class RemoteDiskBuild(LimitedDiskBuild):
    #: What the interrupted build left at the URL.
    _left: dict[str, Listed]

    @property
    def _root(self) -> RemoteRoot:
        assert isinstance(self._options.root, Url)
        return RemoteRoot(self._options.root)

    @property
    def _url(self) -> Url:
        """The build's folder. It is named by the recipe and the job, so no two attempts share an object."""
        return self._root.location / f"{self._job['recipe']}-{int(hash_of(self._job['id'])[:12], 16)}"

    def abandon(self) -> None:
        try:
            if self._holds_folder:
                self.discard()
        finally:
            super().abandon()

    def discard(self) -> None:
        # With a manifest it is published, and somebody may be using it.
        if self._job and (cache := self._root.examine(self._url)) and files.MANIFEST not in cache.objects:
            self._root.remove(cache)
        super().discard()

    def publish(self, built: BuildResult, replaces: list[str]) -> BuildResult:
        manifest, name = self._complete(built, replaces)
        assert isinstance(built.store, DiskStore)
        manifest.recipe["content"] = hash_of([name, zlib.crc32(built.store.checksums.data)])
        remote = self._root.publish(self._folder, manifest, self._url.name)
        self.abandon()
        if not self._root.location.fetching:  # Nothing will be read. The name is for the command to show.
            built.store.folder = Path(remote.folder.name)
            return built
        folder = fetch(remote, self._options.progress)
        return built._replace(store=self._store(folder, remote.manifest or manifest))

    def _destination(self) -> ShardDestination:
        return UrlDestination(self._url)

    def _budget(self) -> Budget:
        if not self._root.location.fetching:
            return Budget(LARGEST, "a cache can be no larger")
        local = self._folder.parent
        return Budget(
            DISK_SHARE * (free := shutil.disk_usage(local).free),
            f"{format_bytes(free)} is free in {local}, where it would be fetched to",
            "set CACHEDATA_DIR to a folder on a larger disk",
            "build it with `cachedata build`, which fetches nothing",
        )

    def _has_files(self, listing: files.Listing) -> bool:
        return first_mismatch(listing, self._left) is None

    def _resume(self, plan: Plan) -> bool:
        self._left = self._url.objects()
        if files.MARKER not in self._left or files.MANIFEST in self._left or not super()._resume(plan):
            return False
        undone = set(shards_of(self._job)) - self._done
        leftovers = self._left.keys() & {name for n in undone for name in files_of_shard(self._job, n)}
        self._destination().clear(leftovers)
        self._root.begin(self._url)  # The marker's time shows that the build goes on.
        return True

    def _start(self, plan: Plan, recipe: str, shard_size: int, fields: list[Field]) -> None:
        super()._start(plan, recipe, shard_size, fields)
        self._root.begin(self._url)

    def _shard_writer(self, reader: RecordReader) -> Callable[[int], dict[str, Any]]:
        absolute, destination = self._fingerprint.is_folder, self._destination()
        job = DestinationJob(self._planner, reader, self._job, absolute, destination)
        return lambda number: job(number)[0]

    def _unpublished(self, manifest: Manifest) -> DiskStore:
        for name in filter(SHARD_FILE.fullmatch, manifest.files):
            (self._folder / name).unlink(missing_ok=True)  # From an earlier sealing.
        make_sparse_files(self._folder, manifest)
        return SampledStore(self._url, self._folder, manifest, super()._unpublished(manifest).schemas)
