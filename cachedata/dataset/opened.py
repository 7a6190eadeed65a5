"""A cache on its own, without the dataset that it was built from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..batching.pipeline import Pipeline
from ..builder.build import planning
from ..builder.probing import probe
from ..errors import CacheError, Damaged
from ..runtime import rng
from ..storage.disk import DiskStore
from ..storage.fetching import copies_from, fetch, say_offline
from ..storage.files import STALE
from ..storage.labels import NAMES, unpack_label
from ..storage.local import stale_reason
from ..storage.locations import root_at
from ..storage.manifest import Manifest
from ..storage.remote import RemoteRoot
from ..storage.rewrite import redeferred
from ..storage.root import Cache, Folder
from ..storage.stored_schemas import StoredSchemas
from ..storage.urls import Unreachable, Url, is_url
from ..tracing.plan import Plan, Unsplittable
from ..tracing.transformed_dataset import TransformedDataset


class Stored:
    """The object that takes the dataset's role for a cache that is opened without its source."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        if manifest.classes is not None:
            self.classes = manifest.classes

    def __len__(self) -> int:
        return self._manifest.length

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(f"A cache that is opened without its source takes whole numbers, not {index!r}.")

    def __getattr__(self, name: str) -> Any:
        if name not in NAMES or name not in self._manifest.labels:
            raise AttributeError(f"A cache that is opened without its source has no attribute {name!r}.")
        try:
            setattr(self, name, value := unpack_label(self._manifest.labels[name]))
        except ValueError as error:
            raise Damaged(f"the manifest's {name} cannot be read ({error})", self._folder) from None
        return value

    def _cachedata_identity(self) -> str:
        return self._manifest.id


def locate(path: Any, whole: bool = True) -> Stored:
    """Return the cache at `path`: its folder, or a root with just one. With `whole`, refuse a partial one."""
    if is_url(path):
        with rng.fork_rng():  # Network clients draw the pauses between their retries.
            path = _local_copy(Url.of(path), whole)
    root = root_at(path)
    cache = _the_one(root.find(), root.location, whole)
    assert cache.manifest is not None
    return Stored(cache.folder, cache.manifest)


def _local_copy(url: Url, whole: bool) -> Path:
    try:
        caches = RemoteRoot(url).find()
    except Unreachable:
        if not (copies := [copy for copy in copies_from(url) if copy.state == "ready"]):
            raise
        say_offline(url)
        # The URL may have been pruned since, and then no copy says that it replaces another.
        copies.sort(key=lambda copy: copy.manifest.created if copy.manifest else 0)
        copies = list({_recipe_key(copy): copy for copy in copies}.values())
        return _the_one(copies, copies[0].folder.parent, whole).folder
    return fetch(_the_one(caches, url, whole), shown=True)


def _recipe_key(cache: Cache[Path]) -> str:
    """Return a key that is equal for builds that differ only in their source files."""
    manifest = cache.manifest
    return repr(manifest and (manifest.recipe["parts"], manifest.recipe["cuts"], manifest.partial))


def _the_one(caches: Sequence[Cache[Folder]], root: Folder, whole: bool) -> Cache[Folder]:
    finished = [c for c in caches if c.state not in ("building", "unfinished")] or list(caches[:1])
    finished = [cache for cache in finished if cache.state not in ("replaced", "stale")] or finished
    finished = [cache for cache in finished if not (cache.manifest and cache.manifest.partial)] or finished
    finished = [cache for cache in finished if not (cache.manifest and cache.manifest.loads)] or finished
    if not finished:
        raise CacheError(f"There is no cache in {root}. `cachedata build` makes one.")
    if len(finished) > 1 and not (whole and all(each.manifest and each.manifest.loads for each in finished)):
        raise CacheError(
            f"{root} holds {len(finished)} caches. Name the folder of one, such as {finished[0].folder}. "
            f"`cachedata ls {root}` tells them apart."
        )
    cache = finished[0]
    folder, manifest = cache.folder, cache.manifest
    if cache.error:
        raise cache.error
    if whole and manifest and manifest.loads:
        raise CacheError(
            f"The cache {folder} holds no samples, only what {manifest.dataset} loads. That dataset's "
            "own code makes the samples in each epoch.",
            "Wrap the dataset with CachedDataset(dataset, path=...), which finds this cache in its root.",
        )
    if cache.state == "stale" and isinstance(folder, Path):
        raise CacheError(
            f"The cache {folder} is known to be wrong: {stale_reason(folder)}. Build it again or, to use it "
            f"as it is, remove {folder / STALE}."
        )
    if whole and manifest and manifest.partial:
        raise CacheError(
            f"The cache {folder} was built with max_bytes, and holds only the first {manifest.count:,} of "
            f"{manifest.total:,} samples. Wrap the dataset with CachedDataset(dataset, path=..., "
            f"max_bytes={manifest.partial['max_bytes']}), or build the cache without max_bytes."
        )
    return cache


def open_pipeline(stored: Stored, transform: Callable[[Any], Any] | None) -> Pipeline:
    """Return the cache's pipeline. Every step of `transform` is live, since nothing is written."""
    plain = Pipeline(stored, Plan(), _store(stored, []))
    if plain.length:
        plain.sample(0)  # What cannot be read without the source is refused now.
    if transform is None or not plain.length:
        return plain
    return Pipeline(stored, _live_plan(plain, transform), _store(stored, [0]))


def _store(stored: Stored, sites: list[int]) -> DiskStore:
    folder, manifest = stored._folder, stored._manifest
    joint = [transform["site"] for transform in manifest.transforms if transform["joint"]]
    return DiskStore(folder, manifest, StoredSchemas(folder, manifest, (), partial(redeferred, joint, sites)))


class _Samples:
    def __init__(self, pipeline: Pipeline) -> None:
        self._read, self._length = pipeline.sample, pipeline.length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._read(index)


def _live_plan(plain: Pipeline, transform: Callable[[Any], Any]) -> Plan:
    try:
        with planning(TransformedDataset(_Samples(plain), transform)) as planner:
            planner.stop_tracing_into()  # The stored schemas have one call.
            probe(planner, skip=False)
            (cut,) = planner.unproved_plan().values()
    except Unsplittable as reason:
        raise CacheError(f"The transform cannot be applied to this cache: {reason}.") from None
    return Plan({0: replace(cut, at=0, reasons=("passed to open",) * len(cut.steps), frozen=frozenset())})
