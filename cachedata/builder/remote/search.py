"""Looks for a fitting cache at a URL. It is checked against the source first, and fetched only then."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ...errors import Damaged
from ...storage.backends.zarr_writer import INDEX_FILE
from ...storage.disk import DiskStore
from ...storage.fetching import copies_from, copy_of, download, fetch, has_copy, say_offline
from ...storage.files import KEYS, SOURCES, STALE, STAMPS
from ...storage.local import remove_own_files, stale_reason
from ...storage.manifest import Manifest
from ...storage.remote import RemoteRoot, is_marked
from ...storage.root import Cache, not_a_root
from ...storage.sampled import SampledStore, make_sparse_files
from ...storage.urls import Unreachable, Url
from ..options import BuildResult
from ..reuse import Search, Stale


class RemoteSearch(Search):
    """A search at the URL in the options. Its own root is the local one, where copies go."""

    #: By the name of their folders. None while the URL cannot be reached.
    _remote: dict[str, Cache[Url]] | None = None
    #: Where the samples are, while a cache is checked that has not been fetched.
    _sampled: Url | None = None

    @property
    def _url(self) -> Url:
        assert isinstance(self._options.root, Url)
        return self._options.root

    def find(self) -> BuildResult | None:
        try:
            if is_marked(self._url):
                raise not_a_root(self._url)
            self._remote = {cache.folder.name: cache for cache in RemoteRoot(self._url).list()}
        except Unreachable:
            self._remote = None
            if not (self._url.fetching and copies_from(self._url) and (built := super().find())):
                raise
            say_offline(self._url)
            return built
        return super().find()

    def _listed(self) -> Sequence[Cache[Path]]:
        if self._remote is None:
            return copies_from(self._url)
        return [Cache(Path(name), c.state, c.manifest, c.error) for name, c in self._remote.items()]

    def _open(self, cache: Cache[Path], manifest: Manifest) -> BuildResult:
        if self._remote is None:
            return super()._open(cache, manifest)
        remote = self._remote[cache.folder.name]
        if remote.error:  # It is refused as a local one would be.
            return super()._open(replace(cache, error=None) if cache.state == "stale" else cache, manifest)
        if remote.state == "replaced" and not remote.folder.fetching:
            # The build is for others, whose `open` would take the later cache.
            raise Stale("a later build has taken its place")
        url, copy = remote.folder, copy_of(remote.folder)
        if url.fetching and has_copy(url, manifest):
            try:
                return self._open_at(copy, url, manifest)
            except Damaged:  # That says nothing of the original.
                remove_own_files(copy, manifest)
        with sparse_copy(url, manifest) as folder:
            self._sampled = url
            try:
                built = self._open_at(folder, url, manifest)
            finally:
                self._sampled = None
            if not url.fetching:
                return built
            assert isinstance(built.store, DiskStore)
            built.store.close()
            fetch(remote, self._options.progress)
            with suppress(OSError):  # It saves reading the source files again.
                shutil.copyfile(folder / STAMPS, copy / STAMPS)
        return built._replace(store=DiskStore(copy, manifest, built.store.schemas))

    def _open_at(self, folder: Path, url: Url, manifest: Manifest) -> BuildResult:
        """Open a copy. If a sample proves it wrong, mark the cache at the URL as stale too."""
        try:
            return super()._open(Cache(folder, "ready", manifest), manifest)
        except Exception as error:
            if (folder / STALE).exists() and (self._sampled or not isinstance(error, Damaged)):
                RemoteRoot.mark_stale(url, stale_reason(folder))
            raise

    def _recheck(self, store: DiskStore) -> None:
        url = self._sampled
        super()._recheck(SampledStore(url, store.folder, store.manifest, store.schemas) if url else store)


@contextmanager
def sparse_copy(url: Url, manifest: Manifest) -> Iterator[Path]:
    """Yield a temporary folder with the cache's index and its sources, and sparse files for the rest."""
    with tempfile.TemporaryDirectory(prefix="cachedata-", ignore_cleanup_errors=True) as scratch:
        (folder := Path(scratch, url.name)).mkdir()
        for name in manifest.files.keys() & {SOURCES, INDEX_FILE, KEYS}:
            download(url, manifest, folder, name)
        make_sparse_files(folder, manifest)
        yield folder
