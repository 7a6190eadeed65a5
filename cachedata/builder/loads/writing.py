"""Moves the entries that a build has gathered into a back end, and publishes the cache."""

import json
import math
import os
import time
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...records.layout import Schema
from ...records.transcode import raw_size, with_raw_images
from ...runtime.hashing import hash_of
from ...runtime.progress import progress_bar
from ...storage import files
from ...storage.backends import BACKENDS, load_class
from ...storage.backends.protocol import ENTRY_BYTES, Writer
from ...storage.backends.zarr_writer import LARGEST_PIECE, ZarrWriter
from ...storage.fetching import fetch
from ...storage.keyed import KeyedStore
from ...storage.loads import Keys, StoredLoads
from ...storage.local import LocalRoot, remove_own_files
from ...storage.manifest import KEY_ROW_BYTES, MOST_BYTES, NEWEST_FORMAT, Manifest
from ...storage.remote import RemoteRoot
from ...storage.schema_table import SchemaTable
from ...storage.sources import Entry as Source
from ...storage.urls import Url
from ...tracing.plan import Plan
from ..destinations import UrlDestination
from ..options import Options
from ..sealing import seal
from ..shards import Job, note_name, shards_of, span_of, write_note
from .mix import would_fit_raw
from .reading import Probed, wanted
from .search import Found, LoadsSearch, hits, probes_of

_SHARD_BYTES = 256 << 20
#: Each is a memory map, and a process may have some 65,000.
_MOST_SHARDS = 8192
#: Padding, and each shard's own files, grow with the cache.
_PADDING = 1.005


class Staged(NamedTuple):
    store: KeyedStore
    #: How many of the first samples it has the loads of.
    covered: int
    sources: list[Source]
    #: Its capacity, if that is for want of disk space.
    fitted: int | None


def publish(
    probed: Probed, options: Options, folder: Path, staged: Staged, search: LoadsSearch
) -> Found | None:
    """Return None, and leave no folder, if not even one entry fits."""
    store, source, backend = staged.store, probed.recorder.source, options.backend or "lmdb"
    limit = options.max_bytes if staged.fitted is None else staged.fitted
    assert limit is not None
    room = limit - BACKENDS[backend].overhead - len(json.dumps([staged.sources, probed.functions]))
    places, keys, nbytes = _fitting(store, room)
    is_decoded = would_fit_raw(store, options, store.nbytes + (room - nbytes) / _PADDING)
    covered = staged.covered if len(keys) == store.count else staged.covered * nbytes // store.nbytes
    table = Keys.of(keys)
    if not (answered := hits(wanted(probed, probes_of(covered), store), table)):
        store.unmap()
        remove_own_files(folder)
        return None
    is_partial = bool(store.refused) or nbytes >= room
    job: Job = {
        "id": f"{time.time_ns():x}-{os.getpid():x}",
        "backend": backend,
        "compression": options.compression,
        "count": len(keys),
        "shard_size": math.ceil(len(keys) / min(math.ceil(nbytes / _SHARD_BYTES), _MOST_SHARDS)),
        "fields": [],
        "piece": LARGEST_PIECE if options.compression == "zstd" else None,
        "sources": staged.sources,
    }
    is_mixed = options.compression is None and store.encoded > 0 and not is_decoded
    kind = [backend, options.compression, *([limit] if is_mixed else [])]
    name = hash_of([NEWEST_FORMAT, table.columns[:2].tobytes().hex(), *kind])
    url = (
        options.root / f"{name}-{int(hash_of(job['id'])[:12], 16)}" if isinstance(options.root, Url) else None
    )
    writer = _writer(folder, job, url)
    _write_shards(folder, job, writer, store, places, is_decoded, options.progress)
    store.unmap()
    manifest = seal(folder, job, writer, source, Plan())[0]
    manifest.files |= files.write_file(folder, files.KEYS, table.data)
    manifest.labels, manifest.classes = {}, None
    manifest.hints = {"probes": [], "needed": [], "wary": False}
    manifest.recipe = {"parts": {}, "cuts": {}, "repeatable": True, "content": name}
    if is_partial or is_mixed:
        manifest.recipe |= {"max_bytes": limit, "fitted": staged.fitted is not None, "whole": not is_partial}
    functions = list(probed.functions)
    manifest.loads = {"samples": len(source), "covered": covered, "hits": answered, "functions": functions}
    manifest.replaces = [*search.replaced, *_contained(search.nearest, manifest, table)]
    if url is None:
        published = LocalRoot(folder.parent).publish(folder, manifest, name).folder
        return Found(published, manifest, StoredLoads(published, manifest))
    return _uploaded(folder, manifest, url, options)


def _fitting(store: KeyedStore, room: int) -> tuple[list[int], list[bytes], int]:
    """Return the places and keys of the first entries that fit, and their size, or `room` if some do not."""
    places, keys, nbytes, described = list[int](), list[bytes](), 0.0, 0
    schemas: set[Schema] = set()
    for at, key in store.listing():
        entry, text = store.entry(at), 0
        if entry.schema not in schemas:
            (table := SchemaTable()).add(entry.schema)
            if described + (text := len(json.dumps(table.as_json()))) > MOST_BYTES // 2:
                continue  # The manifest has no room for it.
        if (nbytes := nbytes + _PADDING * (entry.length + ENTRY_BYTES + KEY_ROW_BYTES) + text) >= room:
            return places, keys, max(room, 0)
        schemas.add(entry.schema)
        described += text
        places.append(at)
        keys.append(key)
    return places, keys, int(nbytes)


def _writer(folder: Path, job: Job, url: Url | None) -> Writer:
    if url is not None:
        RemoteRoot(url).begin(url)
        return ZarrWriter(folder, job, UrlDestination(url).new_file)
    writer: Writer = load_class(BACKENDS[job["backend"]].writer)(folder, job)
    writer.create()
    return writer


def _write_shards(
    folder: Path,
    job: Job,
    writer: Writer,
    store: KeyedStore,
    places: list[int],
    is_decoded: bool,
    shown: bool,
) -> None:
    """Write the last shard first, so that the store can give back its room as it goes."""
    shards = shards_of(job)
    with progress_bar(len(shards), shown and len(shards) > 1, verb="writing") as bar:
        bar.unit = " shards"
        for number in reversed(shards):
            span, schemas, schema_ids, checksums = span_of(job, number), SchemaTable(), [], []
            encoded = 0
            with closing(writer.shard(number)) as shard:
                for at in places[span.start : span.stop]:
                    record = store.entry(at).record()
                    shard.add(record := with_raw_images(record) if is_decoded else record)
                    encoded += raw_size(record) > len(record.data)
                    schema_ids.append(schemas.add(record.schema))
                    checksums.append(zlib.crc32(record.data))
                written = shard.finish()
            note: dict[str, Any] = {
                "job": job["id"],
                "index": [written.starts, written.lengths, schema_ids, checksums],
                "forms": schemas.as_json(),
                "skipped": [],
                "files": written.files,
                "sources": [],
                "encoded": encoded,
            }
            write_note(folder, note_name(number), note)
            store.cut(places[span.start])
            bar.update(1)


def _contained(earlier: StoredLoads | None, manifest: Manifest, keys: Keys) -> list[str]:
    """Return the id of an earlier cache, if the new one is of its kind and has all its entries."""
    if earlier is None:
        return []
    old = earlier.manifest
    is_alike = (old.backend, old.compression, old.budget) == (manifest.backend, manifest.compression, None)
    is_alike = is_alike and bool(old.encoded) == bool(manifest.encoded)
    return [old.id] if is_alike and np.isin(earlier.keys.columns[0], keys.columns[0]).all() else []


def _uploaded(folder: Path, manifest: Manifest, url: Url, options: Options) -> Found:
    assert isinstance(options.root, Url)
    root = RemoteRoot(options.root)
    remote = root.publish(folder, manifest, url.name)
    if remote.folder.name != url.name and (own := root.examine(url)):  # Another builder has the same there.
        root.remove(own)
    remove_own_files(folder)
    manifest = remote.manifest or manifest
    if not options.root.fetching:
        return Found(Path(remote.folder.name), manifest, None)
    copy = fetch(remote, options.progress)
    return Found(copy, manifest, StoredLoads(copy, manifest))
