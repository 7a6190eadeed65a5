"""The cache on disk: found, or else built once however many processes ask for it.

A build fills a file in its folder as it would fill memory, and then moves the entries into the back end.
"""

import errno
import os
import shutil
import stat
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ...errors import CacheError
from ...jpeg.codec import load_loops
from ...recording.results import Results
from ...runtime import machine
from ...runtime.hashing import hash_of
from ...runtime.platform import limits, memory
from ...runtime.progress import say
from ...storage import files
from ...storage.backends import BACKENDS
from ...storage.backends.lmdb_backend import require_lmdb
from ...storage.keyed import Entry, KeyedStore
from ...storage.loads import StoredLoads
from ...storage.local import LocalRoot, remove_own_files
from ...storage.locations import resolve_root
from ...storage.lock import holding
from ...storage.permissions import Permissions
from ...storage.sources import Entry as Source
from ...storage.urls import Url
from ...tracing.plan import Plan, Unsplittable
from ...tracing.sites import Sites
from ..fingerprint.file_tracker import entries_of
from ..fingerprint.source_watch import SourceWatch
from ..on_disk import cannot_write
from ..options import Options
from .fill import Filled, fill
from .in_memory import ENTRIES_A_SAMPLE, Loads, memory_store, taken_over
from .mix import describe_mix, keep_encoding, may_encode
from .reading import Probed, name_of, reading
from .search import Found, LoadsSearch
from .writing import Staged, publish

#: Of the free memory: what may be kept there of the loads that a cache on disk lacks.
_MEMORY_SHARE = 0.1
#: Of the free disk space. Entries are there twice while they are moved: a shard at a time, or all.
_DISK_SHARE = 0.8 if memory.RESIZES_MAPPED_FILES else 0.45
_WATCHED_PROBES = 4


def find_or_build(probed: Probed, options: Options, root: Path | Url) -> Loads:
    """Raises CacheError if there is no cache that fits, and none can be written."""
    search = LoadsSearch(probed, options)
    if found := search.find():
        return _reused(probed, options, found)
    if options.backend in (None, "lmdb"):
        require_lmdb()
    local = root if isinstance(root, Path) else resolve_root(None)
    asked = (
        options.backend or "lmdb",
        options.compression,
        options.max_bytes,
        isinstance(root, Url) and str(root),
    )
    folder = local / (hash_of(["loads", name_of(probed), *asked]) + files.UNFINISHED)
    try:
        with holding(folder, cache(partial(say, f"waiting for another process that is building {folder}"))):
            if not (found := search.find()):
                return _build(probed, options, search, folder)
            remove_own_files(folder)
    except OSError as error:
        raise cannot_write(local, error) from error
    return _reused(probed, options, found)


def _results(probed: Probed, options: Options, found: Found | None) -> Results:
    room = int(_MEMORY_SHARE * limits.free_memory())
    if options.max_bytes is not None:
        is_full = found and found.manifest.budget is not None
        room = (
            0 if is_full else min(room, max(options.max_bytes - (found.manifest.nbytes if found else 0), 0))
        )
    results = Results(memory_store(len(probed.recorder.source), room), found and found.stored)
    return keep_encoding(results, options)


def _reused(probed: Probed, options: Options, found: Found) -> Loads:
    loads = taken_over(probed, _results(probed, options, found), options)
    return loads._replace(folder=found.folder, manifest=found.manifest)


def _build(probed: Probed, options: Options, search: LoadsSearch, folder: Path) -> Loads:
    if search.reason:
        say(search.reason)
    if options.executor is not None:
        say("the dataset's loads are cached on this machine, since the executor takes only split datasets")
    remove_own_files(folder, keeping=(files.LOCK, files.OWNER, files.STAGED))
    LocalRoot(folder.parent).begin(folder)
    store, fitted = _staging_store(folder, options, len(probed.recorder.source))
    try:
        if store.count:
            say("resuming an interrupted build")
        sources = _Sources(probed, folder)
        earlier = _alike(search.nearest, options, may_encode(probed, options, store))
        filled = sources.watch(options, _Copying(store, earlier))
        staged = Staged(store, filled.covered, sources.entries, fitted)
        found = publish(probed, options, folder, staged, search)
    except CacheError:
        remove_own_files(folder)
        raise
    finally:
        store.unmap()
    encoded, covered = 0, 0
    if found and found.manifest.loads:
        encoded, covered = found.manifest.encoded or 0, found.manifest.loads["covered"]
    if line := describe_mix(options, fitted, encoded, len(probed.recorder.source) - covered):
        say(line)
    loads = Loads(_results(probed, options, found), filled.skipped)
    return loads._replace(folder=found.folder, manifest=found.manifest) if found else loads


def _staging_store(folder: Path, options: Options, samples: int) -> tuple[KeyedStore, int | None]:
    """Return the store, and its capacity if that is for want of disk space."""
    path, used = folder / files.STAGED, 0
    with suppress(FileNotFoundError):
        if not stat.S_ISREG((status := path.lstat()).st_mode) or not os.access(path, os.R_OK | os.W_OK):
            path.unlink()
        elif memory.RESIZES_MAPPED_FILES:
            used = status.st_size
    room = int(_DISK_SHARE * machine.DISK_SHARE * (shutil.disk_usage(folder).free + used))
    fitted = room if options.max_bytes is None or room < options.max_bytes else None
    # It is its owner's alone, since the sources are not known yet.
    with open(
        path, "r+b", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)
    ) as file:
        capacity = room if options.max_bytes is None else min(room, options.max_bytes)
        while True:
            try:
                return KeyedStore.in_file(file.fileno(), capacity, ENTRIES_A_SAMPLE * samples), fitted
            except OSError as error:  # A disk may have more room than a process may map.
                if error.errno != errno.ENOMEM or not capacity:
                    raise
                fitted = capacity = capacity // 2


def _alike(earlier: StoredLoads | None, options: Options, may_encode: bool) -> StoredLoads | None:
    """Return an earlier cache, if it keeps images as the new one is to."""
    if earlier is None or earlier.manifest.compression == options.compression == "jpeg":
        return earlier
    return None if may_encode or earlier.manifest.encoded else earlier


class _Copying(Results):
    """Takes from an earlier cache what the samples ask for, and nothing else."""

    def __init__(self, store: KeyedStore, earlier: StoredLoads | None) -> None:
        super().__init__(store)
        self._earlier = earlier

    def _entry(self, key: bytes) -> Entry | None:
        if (entry := self.store.get(key)) is None and self._earlier and (entry := self._earlier.get(key)):
            self.store.put(key, entry.record())
        return entry


class _Sources:
    """Learns a build's source files, and keeps its folder from all who cannot read them."""

    def __init__(self, probed: Probed, folder: Path) -> None:
        self._probed, self._folder, self._permissions = probed, folder, Permissions(folder)
        self._sites = Sites(probed.recorder.source)
        self._watch, self._started = SourceWatch(self._sites, absolute=True), time.time_ns()
        self._entries: dict[str, Source] = {}

    @property
    def entries(self) -> list[Source]:
        return list(self._entries.values())

    def watch(self, options: Options, results: Results) -> Filled:
        """Fill the store."""
        watch, recorder = self._watch, self._probed.recorder
        room = results.store.capacity - BACKENDS[options.backend or "lmdb"].overhead
        if may_encode(self._probed, options, results.store):
            load_loops()  # Before files are watched.
            results.raw_until = 0
        with watch.watching():
            try:
                with reading(recorder, results, self._sites.answering_to(None)) as reader:
                    reader.read(range(min(len(recorder.source), _WATCHED_PROBES)), 0, watch)
                watch.after_probes(Plan())
            except Unsplittable:  # C code reads files that cannot be found.
                with suppress(OSError):
                    self._folder.chmod(stat.S_IMODE(self._folder.stat().st_mode) & stat.S_IRWXU)
            finally:
                self._sites.release()
            self._add(watch.entries(), set())
            filled = fill(self._probed, results, options, room, self._add)
            self._add(entries_of(watch.take_last()), set())
        # The dataset may have loaded what it names before it was wrapped.
        self._permissions.restrict_to(filter(os.path.isfile, watch.named) if self._entries else watch.named)
        return filled

    def _add(self, entries: list[Source], written: set[str]) -> None:
        own = os.path.join(self._folder, "")
        new = [entry for entry in entries if entry[0] not in self._entries and not entry[0].startswith(own)]
        self._watch.forget([*(entry[0] for entry in entries), *written])
        self._permissions.restrict_to(entry[0] for entry in new)
        # A file that was written during the build is the dataset's scratch file, and will change again.
        self._entries.update({entry[0]: entry for entry in new if entry[3] < self._started})
