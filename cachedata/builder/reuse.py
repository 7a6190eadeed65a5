"""Looks in a root for a cache that fits a dataset, or else explains why there is none."""

import os
import random
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CacheError, Damaged
from ..introspect.naming import name_sample, sample_error
from ..records.encode import Unstorable
from ..records.layout import Record, Schema
from ..runtime.log import log_ignored
from ..runtime.platform.file_use import hides_mapped_writes
from ..storage.disk import DiskStore
from ..storage.local import LocalRoot, stale_reason
from ..storage.manifest import Manifest
from ..storage.permissions import Permissions
from ..storage.rewrite import redeferred, with_call, without_last_call
from ..storage.root import Cache
from ..storage.sources import Move, SourceFiles, Stamp, first_change, reading_sources, stored_entries
from ..storage.stored_schemas import StoredSchemas
from ..tracing.capture import CutFails
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .fingerprint.file_tracker import live_steps
from .fingerprint.recipe import Fingerprint
from .fingerprint.source_watch import SourceWatch
from .options import BuildResult, Options, Skipped
from .probing import on_one_thread, probe, probe_these, recompute, stored_record
from .sealing import manifest_name

#: Reopening reads the source this often at most. Beyond the probes, it stops after this many seconds.
MOST_READS = 32
RECHECK_SECONDS = 0.25
_PROBES = 4
_MOST_STORED_PROBES = 5
_RETRIED = 3
#: So many of the most similar caches are tried for having been built before the files moved.
_MOST_MOVED = 4


class Stale(Exception):
    """A cache no longer matches its source. The message is the reason."""


class Search:
    def __init__(
        self, root: Path, planner: Planner, fingerprint: Fingerprint, watch: SourceWatch, options: Options
    ) -> None:
        self.root, self._planner, self._fingerprint, self._options = root, planner, fingerprint, options
        self.plan, self._watch = Plan(), watch
        #: By build: how its source files have moved since, or None if that does not explain its differences.
        self._moves: dict[str, Move | None] = {}
        self._planned = False
        self._caches: Sequence[Cache[Path]] = []
        #: By build: the folder and the reason, for each cache that had the right recipe and would not do.
        self._rejected: dict[str, tuple[str, str]] = {}

    @property
    def replaced(self) -> list[str]:
        """The ids of the builds that a new cache takes the place of."""
        return list(self._rejected)

    def find(self) -> BuildResult | None:
        """Return a fitting cache, and set `plan`. Calling it again looks only at what is new."""
        self._caches = [cache for cache in self._listed() if not (cache.manifest and cache.manifest.loads)]
        fitting = [(c, c.manifest) for c in self._caches if c.manifest and self._fits(c.manifest)]
        fitting.sort(key=lambda pair: _preference(pair[1]))
        self._make_plan([manifest for _, manifest in fitting])
        for cache, manifest in fitting:
            if manifest.recipe["cuts"] == self._fingerprint.cuts(self.plan):
                try:
                    return self._open(cache, manifest)
                except Stale as reason:
                    self._rejected[manifest.id] = cache.folder.name, str(reason)
                except Damaged as error:
                    self._rejected[manifest.id] = cache.folder.name, f"it is damaged: {error.cause}"
        return self._find_moved()

    def _find_moved(self) -> BuildResult | None:
        """Return a cache that was built from the same files in another folder."""
        near = [
            (len(labels), -manifest.created, manifest.id, cache, manifest)
            for cache in self._caches
            if (manifest := cache.manifest)
            and manifest.id not in self._moves
            and self._may_fit(manifest)
            and (labels := self._fingerprint.differences(manifest.recipe["parts"]))
        ]
        for *_, cache, manifest in sorted(near, key=lambda each: each[:3])[:_MOST_MOVED]:
            self._moves[manifest.id] = None
            with suppress(Stale, CacheError):
                move = self._move_of(cache, manifest)
                if move and self._fingerprint.fits_after(move, manifest.recipe["parts"]):
                    self._moves[manifest.id] = move
                    self._make_plan([manifest])
                    if manifest.recipe["cuts"] == self._fingerprint.cuts(self.plan):
                        return self._open(cache, manifest)
        return None

    def _move_of(self, cache: Cache[Path], manifest: Manifest) -> Move | None:
        """Return the move that takes one of the cache's files to one that the probes have read."""
        read = {os.path.basename(path): path for path, stamp in self._probed_files().items() if stamp[0] >= 0}
        if not read or not cache.folder.is_dir():
            return None
        best, move = 0, None
        with reading_sources(cache.folder):
            for path, *_ in stored_entries(cache.folder, manifest):
                if (now := read.get(os.path.basename(path))) is not None:
                    old, new = (
                        each.replace(os.altsep or os.sep, os.sep).split(os.sep) for each in (path, now)
                    )
                    same = sum(takewhile(bool, map(eq, old[:0:-1], new[:0:-1])))
                    if now == path:  # That file has stayed, and others of its name say nothing.
                        del read[old[-1]]
                    elif same > best and old[:-same] != [""] != new[:-same]:
                        kept = len(os.sep.join(old[-same:])) + 1
                        best, move = same, Move(path[:-kept], now[:-kept])
        return move

    def _probed_files(self) -> dict[str, Stamp]:
        self._watch.after_probes(self.plan)
        return self._watch.stamps(ignoring=live_steps(self.plan))

    def _listed(self) -> Sequence[Cache[Path]]:
        return LocalRoot(self.root).list()

    def why_not(self) -> str | None:
        """Return one line on why a cache is built, or None if no cache in the root resembles this one."""
        if self._rejected:
            name, reason = next(iter(self._rejected.values()))
            return f"rebuilding the cache {name}: {reason}"
        dataset = manifest_name(self._planner.sites.dataset)
        near = [
            (len(changes), -manifest.created, cache.folder.name, changes)
            for cache in self._caches
            if (manifest := cache.manifest)
            and manifest.dataset == dataset
            and (changes := self._changes(manifest))
        ]
        if near:
            *_, name, changes = min(near)
            more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
            return f"building a new cache. Changed since {name}: {'; '.join(changes[:3])}{more}"
        unusable = [c.error for c in self._caches if c.state in ("damaged", "newer", "unreadable")]
        return f"building a new cache. {str(unusable[0]).splitlines()[0]}" if unusable else None

    def _fits(self, manifest: Manifest) -> bool:
        return self._may_fit(manifest) and not self._fingerprint.differences(manifest.recipe["parts"])

    def _may_fit(self, manifest: Manifest) -> bool:
        return (
            manifest.id not in self._rejected
            and manifest.total == len(self._planner.sites.dataset)
            and not other_options(manifest, self._options)
        )

    def _changes(self, manifest: Manifest) -> list[str]:
        labels = self._fingerprint.differences(manifest.recipe["parts"])
        changes: list[str] = []
        for label in labels:  # A part that is gone takes all below it along.
            last = changes[-1] if changes else label
            if last == label or not label.startswith(last) or label[len(last)].isalnum():
                changes.append(label)
        changes = [_short(label) for label in changes]
        if not changes:
            old, new = manifest.recipe["cuts"], self._fingerprint.cuts(self.plan)
            names = (name for name in {**old, **new} if old.get(name) != new.get(name))
            changes = [
                name if name in ("short_side", "quality") else f"the cached steps of {name}" for name in names
            ]
        return changes + other_options(manifest, self._options)

    def _make_plan(self, manifests: list[Manifest]) -> None:
        """Plan with the probes and hints that moved the cut when those caches were built."""
        planner, skip = self._planner, self._options.skip
        before = planner.probes
        news = [planner.adopt(manifest.hints) for manifest in manifests]
        stored = [index for manifest in manifests for index in manifest.hints["probes"]]
        most = max([_MOST_STORED_PROBES, *(len(manifest.hints["probes"]) for manifest in manifests[:1])])
        probe_these(planner, list(dict.fromkeys(stored))[:most], skip)
        probe(planner, skip, _PROBES, {entry[0] for manifest in manifests for entry in manifest.all_skipped})
        if any(news) or planner.probes != before or not self._planned:
            self.plan, self._planned = planner.plan(), True

    def _open(self, cache: Cache[Path], manifest: Manifest) -> BuildResult:
        if cache.error:
            raise cache.error
        if cache.state == "stale":
            raise Stale(stale_reason(cache.folder))
        recipe = manifest.recipe
        if not recipe.get("watched") and (label := self._fingerprint.unrecorded_dict(recipe["parts"])):
            raise Stale(f"it was built without a record of {label}")
        sources = self._checked_sources(cache.folder, manifest)
        classes = offered_classes(self._planner, self._fingerprint)
        schemas = StoredSchemas(cache.folder, manifest, classes, self._adapter(manifest))
        store = DiskStore(cache.folder, manifest, schemas)
        if manifest.recipe["repeatable"]:
            self._recheck(store)
        skipped = list(map(Skipped._make, manifest.all_skipped))
        end = manifest.count if manifest.partial else None
        fitted = manifest.budget if manifest.recipe.get("fitted") else None
        return BuildResult(self.plan, store, skipped, True, end, sources, manifest.encoded or 0, fitted)

    def _checked_sources(self, folder: Path, manifest: Manifest) -> SourceFiles:
        """Return the cache's source files as they are now. Raises Stale if one has changed."""
        probed, move = self._probed_files(), self._moves.get(manifest.id)
        # Earlier releases did not list what C code reads. After a move, the same files must be read.
        expected = probed if move else () if manifest.recipe.get("watched") else self._watch.hidden
        unlisted = set(expected)
        mapped = set(filter(hides_mapped_writes, self._watch.mapped))
        sources, touched = SourceFiles(), list(probed)

        def seen(path: str, stamp: Stamp, is_touched: bool) -> None:
            sources.add(path, stamp)
            unlisted.discard(path)
            if is_touched:  # As by `chmod`.
                touched.append(path)

        with reading_sources(folder):
            change = first_change(
                self._entries(folder, manifest, move, mapped), None if mapped else folder, seen
            )
        self._watch.disregard()
        if not move:
            Permissions(folder).restrict_to(touched)
        if change or unlisted:
            raise Stale(change or f"it was built without a record of {min(unlisted)}")
        sources.add_mapped(self._watch.mapped)
        return sources

    def _entries(
        self, folder: Path, manifest: Manifest, move: Move | None, mapped: set[str]
    ) -> Iterator[Any]:
        is_copy = move is not None and os.path.exists(move.old)
        for path, size, written, changed, content in stored_entries(folder, manifest):
            now = move.apply(path) if move else path
            # Equal times prove nothing of another file, or of one that may be written through a map.
            if content and ((is_copy and now != path) or now in mapped):
                written = changed = 0
            yield now, size, written, changed, content

    def _adapter(self, manifest: Manifest) -> Callable[[Schema], Schema] | None:
        """Return a schema rewriter if the cache has live steps and the plan none, or the reverse."""
        stored = {transform["site"] for transform in manifest.transforms if transform["live"]}
        deferred = {site for site, cut in self.plan.items() if cut.live}
        first = [site for site in self._fingerprint.first_sites if site in deferred]
        if stored == deferred:
            return None
        if self._fingerprint.is_folder:
            return partial(redeferred, (), first)
        if stored > deferred:
            return without_last_call
        nodes = manifest.forms["nodes"]
        samples = (children[-1:] for tag, _, children in nodes if tag == "record")
        if not first or any(n < len(nodes) and nodes[n][0] == "numbers" for last in samples for n in last):
            raise Stale("its samples are stored whole, and the transform needs their first element")
        return partial(with_call, first[0])

    def _recheck(self, store: DiskStore) -> None:
        """Compare the store with the probes, and then with samples that differ at each opening."""
        planner, chance = self._planner, random.Random(time.time_ns())
        for index, record in planner.records.items():
            self._compare(store, index, record)
        skipped = [entry[0] for entry in store.manifest.all_skipped]
        positions = chance.sample(range(len(store.origins)), min(len(store.origins), MOST_READS))
        others = [*chance.sample(skipped, min(len(skipped), _RETRIED)), *store.origins[positions].tolist()]
        deadline = time.perf_counter() + RECHECK_SECONDS
        for index in (index for index in others if index not in planner.records):
            if planner.sites.reads + 3 > MOST_READS or time.perf_counter() > deadline:
                break
            try:
                record = recompute(planner, self.plan, index)
            except (CutFails, Unstorable):
                raise self._mark_stale(store, index) from None
            except Exception as error:
                log_ignored("rechecking a cache")
                if index in skipped:
                    continue
                if not self._options.skip:
                    raise sample_error(planner.sites.dataset, index, None, error, skippable=True) from error
                raise Stale(f"{name_sample(planner.sites.dataset, index)} no longer loads") from None
            self._compare(store, index, record)

    def _compare(self, store: DiskStore, index: int, record: Record) -> None:
        if index >= store.manifest.count and all(entry[0] != index for entry in store.manifest.all_skipped):
            return  # It is beyond the budget.
        position = int(np.searchsorted(store.origins, index))
        if store.origins[position : position + 1].tolist() != [index]:
            raise Stale(f"{name_sample(self._planner.sites.dataset, index)} was skipped, and now loads")
        stored = stored_record(store, position)
        if stored != record:
            if not store.manifest.encoded and zlib.crc32(stored.data) != store.checksums[position]:
                self._mark_stale(store, index)
                raise Damaged(f"sample {position} does not match its checksum")
            if stored != on_one_thread(self._planner, self.plan, index):
                raise self._mark_stale(store, index)

    def _mark_stale(self, store: DiskStore, index: int) -> Stale:
        """Record the difference on disk, since the next opening would probably pick other samples."""
        reason = f"{name_sample(self._planner.sites.dataset, index)} differs from what is stored for it"
        if not self._moves.get(store.manifest.id):  # It may be right for the folder that it was built from.
            LocalRoot.mark_stale(store.folder, reason)
        return Stale(reason)


def other_options(manifest: Manifest, options: Options) -> list[str]:
    """Return the names of the options that rule a cache out."""
    names = []
    if options.backend is not None and options.backend != manifest.backend:
        names.append("backend")
    elif (options.backend or options.compression) and options.compression != manifest.compression:
        names.append("compression")
    limit, rest = options.max_bytes, manifest.partial
    # A cache that fits a smaller budget holds all that that one could. A fitted one had no more room.
    budget = None if manifest.recipe.get("fitted") else manifest.budget
    if (limit is not None and manifest.nbytes > limit) or (
        budget is not None and (limit is None or limit > budget)
    ):
        names.append("max_bytes")
    unread = rest is not None and rest["skipped"] is None
    if unread if options.skip else manifest.all_skipped:
        names.append("on_error")
    return names


def offered_classes(planner: Planner, fingerprint: Fingerprint) -> list[type]:
    """Return the classes that stored samples may hold, starting with those in the probes."""
    metas = (node.meta for record in planner.records.values() for node in record.schema.walk())
    found: list[type] = []
    for meta in metas:
        things = (meta[0], *meta[1]) if type(meta) is tuple and type(meta[1]) is tuple else (meta,)
        found += (thing if isinstance(thing, type) else type(thing) for thing in things)
    return list(dict.fromkeys([*found, *fingerprint.classes]))


def _preference(manifest: Manifest) -> tuple[int, int, bool, bool, int]:
    """Return a sort key: the most samples and steps cached, then the fastest to read, then the newest."""
    steps = sum(len(transform["cached"]) for transform in manifest.transforms)
    compressed = manifest.compression is not None or bool(manifest.encoded)
    return -manifest.count, -steps, compressed, manifest.backend != "lmdb", -manifest.created


def _short(label: str) -> str:
    first, *rest = label.replace(".__class__.", ".").replace(".__class__", "'s class").split(" > ")
    return " > ".join([first, *rest] if len(rest) < 3 else [first, "...", *rest[-2:]])
