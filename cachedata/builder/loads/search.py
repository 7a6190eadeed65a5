"""Looks in a root for a cache that holds what the dataset loads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import CacheError, Damaged
from ...recording.results import Tier
from ...runtime.log import log_ignored
from ...storage.fetching import copies_from, copy_of, fetch, has_copy, say_offline
from ...storage.loads import Keys, StoredLoads
from ...storage.local import LocalRoot, stale_reason
from ...storage.manifest import Manifest
from ...storage.permissions import Permissions
from ...storage.remote import RemoteRoot
from ...storage.root import Cache
from ...storage.sources import Stamp, first_change, reading_sources, stored_entries
from ...storage.urls import Unreachable, Url
from ..options import Options
from ..probing import spread
from ..remote.search import sparse_copy
from ..reuse import other_options
from ..sealing import manifest_name
from .reading import Probed, wanted

_FIRST_PROBES, _PROBES, _PROBES_IF_GROWN = 4, 32, 256
#: In thousandths of the bytes that the first probes ask for: with fewer, a cache is of other data.
_RELATED = 30
#: A cache fits if it answers this share of what it did when it was built.
_ENOUGH = 0.9


class Found(NamedTuple):
    folder: Path
    manifest: Manifest
    #: None for a cache at a URL that is not to be fetched.
    stored: StoredLoads | None


def hits(sizes: dict[bytes, int], keys: Keys) -> int:
    """Return how many thousandths of these bytes a cache has."""
    held = sum(size for key, size in sizes.items() if keys.row(key) is not None)
    return 1000 * held // max(sum(sizes.values()), 1)


def probes_of(covered: int) -> list[int]:
    """Return the samples by which a cache of the first `covered` is judged."""
    return spread(max(covered, 1), _PROBES)


class LoadsSearch:
    def __init__(self, probed: Probed, options: Options) -> None:
        self._probed, self._options, self._length = probed, options, len(probed.recorder.source)
        self._seen: set[str] = set()
        #: The ids of the builds that a new one takes the place of, and why the first does not fit.
        self.replaced: list[str] = []
        self.reason: str | None = None
        #: A cache that does not fit, from which a build can take some entries.
        self.nearest: StoredLoads | None = None

    def find(self) -> Found | None:
        """Calling it again looks only at what is new."""
        for cache in sorted(
            self._listed(), key=lambda cache: -cache.manifest.created if cache.manifest else 0
        ):
            manifest = cache.manifest
            if manifest is None or manifest.loads is None or manifest.id in self._seen:
                continue
            self._seen.add(manifest.id)
            try:
                if found := self._opened(cache, manifest):
                    return found
            except Damaged as error:
                if self._is_same_dataset(manifest):
                    self._reject(cache, manifest, f"it is damaged: {error.cause}")
            except CacheError:  # It is another user's.
                log_ignored("opening a cache")
        return None

    def _listed(self) -> Sequence[Cache[Any]]:
        root = self._options.root
        if not isinstance(root, Url):
            assert root is not None
            return LocalRoot(root).list()
        try:
            return [cache for cache in RemoteRoot(root).list() if cache.state == "ready"]
        except Unreachable:
            if not (root.fetching and (copies := copies_from(root))):
                raise
            say_offline(root)
            return copies

    def _opened(self, cache: Cache[Any], manifest: Manifest) -> Found | None:
        if cache.error:
            raise cache.error
        with _local(cache, manifest) as (folder, is_whole):
            keys = Keys.read(folder, manifest)
            is_related = hits(self._first_wanted, keys) >= _RELATED
            if not is_related and not self._is_same_dataset(manifest):
                return None
            is_related = is_related or manifest.budget is not None  # It may have little of those probes.
            change = _change(folder, manifest)
            stored = StoredLoads(folder, manifest) if is_whole and is_related else None
            self.nearest = self.nearest or stored
            if names := other_options(manifest, self._options):
                self._explain(cache, f"Changed: {', '.join(names)}", is_related)
            elif change or cache.state == "stale":
                self._reject(cache, manifest, change or stale_reason(folder))
            elif not is_related or not self._has_enough(manifest, keys, stored):
                self._explain(cache, "It lacks some of what the dataset loads", is_related)
            elif is_whole:
                return Found(folder, manifest, stored)
            elif not cache.folder.fetching:
                return Found(Path(cache.folder.name), manifest, None)
            else:
                folder = fetch(cache, self._options.progress)
                return Found(folder, manifest, StoredLoads(folder, manifest))
        return None

    @cached_property
    def _first_wanted(self) -> dict[bytes, int]:
        return wanted(self._probed, spread(self._length, _FIRST_PROBES))

    def _is_same_dataset(self, manifest: Manifest) -> bool:
        assert manifest.loads is not None
        name = manifest_name(self._probed.recorder.source)
        return (manifest.dataset, manifest.loads["samples"]) == (name, self._length)

    def _has_enough(self, manifest: Manifest, keys: Keys, at_hand: Tier | None) -> bool:
        assert manifest.loads is not None
        samples, covered, expected = (manifest.loads[name] for name in ("samples", "covered", "hits"))
        if covered == samples < self._length:
            indices, least = spread(self._length, _PROBES_IF_GROWN), expected * (expected == 1000 or _ENOUGH)
        else:
            indices, least = probes_of(min(covered, self._length)), expected * _ENOUGH
        return hits(wanted(self._probed, indices, at_hand), keys) >= least

    def _reject(self, cache: Cache[Any], manifest: Manifest, reason: str) -> None:
        if not self.replaced:
            self.reason = f"rebuilding the cache {cache.folder.name}: {reason}"
        self.replaced.append(manifest.id)

    def _explain(self, cache: Cache[Any], reason: str, is_related: bool) -> None:
        if is_related and self.reason is None:
            self.reason = f"building a new cache beside {cache.folder.name}. {reason}"


@contextmanager
def _local(cache: Cache[Any], manifest: Manifest) -> Iterator[tuple[Path, bool]]:
    """Yield a folder with the cache's keys and sources, and whether it has the records too."""
    if isinstance(cache.folder, Path):
        yield cache.folder, True
    elif has_copy(cache.folder, manifest):
        yield copy_of(cache.folder), True
    else:
        with sparse_copy(cache.folder, manifest) as folder:
            yield folder, False


def _change(folder: Path, manifest: Manifest) -> str | None:
    """Describe a source file that has other content now, and so would miss in every run.

    One that is gone does not count. It may have moved, and then it is still found.
    """
    touched: list[str] = []

    def seen(path: str, _: Stamp, is_touched: bool) -> None:
        if is_touched:  # As by `chmod`.
            touched.append(path)

    with reading_sources(folder):
        if change := first_change(stored_entries(folder, manifest), folder, seen):
            present = [entry for entry in stored_entries(folder, manifest) if os.path.exists(entry[0])]
            change = first_change(present, folder, seen)
            touched += (entry[0] for entry in present if change)
    Permissions(folder).restrict_to(touched)
    return change
