"""Joins the notes of finished shards into an index, a list of source files and a manifest."""

import hashlib
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..runtime.hashing import hash_of
from ..storage import files
from ..storage.backends.protocol import SCHEMA, Writer
from ..storage.labels import NAMES, pack_labels
from ..storage.manifest import Manifest
from ..storage.root import MARKER_TEXT
from ..storage.schema_table import SchemaTable
from ..tracing.plan import Plan
from ..tracing.transformed_dataset import without_added_transform
from .options import Skipped
from .shards import Job, note_name, shard_note, shards_of, span_of


def seal(folder: Path, job: Job, writer: Writer, dataset: Any, plan: Plan) -> tuple[Manifest, str]:
    """Return the manifest, unwritten and with nothing yet about reuse, and the hash of the source files."""
    own, count = without_added_transform(dataset), job["count"]
    index, schemas = np.zeros((count, 4), np.int64), SchemaTable()
    index[:, SCHEMA] = -1
    listing = files.write_file(folder, files.MARKER, MARKER_TEXT)
    skipped: list[Skipped] = []
    encoded = 0
    with files.new_file(folder, files.SOURCES) as file:
        hashes = [_write_sources(file, job["sources"])]
        for number in shards_of(job):
            if (note := shard_note(folder, job, number)) is None:
                raise OSError(f"{note_name(number)} was removed during the build")
            span, entries = span_of(job, number), np.array(note["index"], np.int64).T
            entries[:, SCHEMA] = np.array(schemas.merge(note["forms"]), np.int64)[entries[:, SCHEMA]]
            index[np.delete(span, [entry[0] - span.start for entry in note["skipped"]])] = entries
            skipped += map(Skipped._make, note["skipped"])
            encoded += note.get("encoded", 0)
            listing |= note["files"]
            hashes.append(_write_sources(file, note["sources"]))
    layout, written = writer.seal(index)
    root = getattr(own, "__dict__", {}).get("root")
    manifest = Manifest(
        cachedata=__version__,
        id=job["id"],
        created=int(time.time()),
        backend=job["backend"],
        compression=job["compression"],
        dataset=manifest_name(dataset),
        source=os.fspath(root) if isinstance(root, str | Path) else None,
        count=count,
        shard_size=job["shard_size"],
        skipped=skipped,
        transforms=_transforms(plan),
        classes=_class_names(own),
        recipe={},
        hints={},
        replaces=[],
        forms=schemas.as_json(),
        layout=json.loads(json.dumps({**layout, "checksum": zlib.crc32(index.reshape(-1).data)})),
        files={**listing, files.SOURCES: (file.size, file.checksum), **written},
        encoded=encoded if encoded or job["compression"] == "jpeg" else None,
    )
    if count == len(dataset):  # A partial cache is never opened on its own.
        names = [name for name in NAMES if name != "classes" or manifest.classes is None]
        manifest.labels = pack_labels(own, names, [entry.index for entry in skipped])
    # Sorted, so that it does not matter how the shards divided the files.
    return manifest, hashlib.sha256(np.unique(np.concatenate(hashes)).tobytes()).hexdigest()


def manifest_name(dataset: Any) -> str:
    """Return a manifest's "dataset". The calls of `only=` keep the name that released caches have."""
    cls = type(without_added_transform(dataset))
    is_method_calls = cls.__name__ == "MethodCalls" and cls.__module__.startswith("cachedata.")
    return "Loads" if is_method_calls else cls.__name__


def _write_sources(file: files.NewFile, entries: list[Any]) -> np.ndarray:
    """Write a line of source files, and return a hash of each file's path and content."""
    file.write(json.dumps(entries, separators=(",", ":")).encode() + b"\n")
    contents = (hash_of([path, size, content or times]) for path, size, *times, content in entries)
    return np.array([int(content, 16) for content in contents], np.uint64)


def _transforms(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "site": site,
            "name": cut.name,
            "joint": cut.joint,
            "cached": [str(step.name) for step in cut.cached],
            "live": [str(step.name) for step in cut.live],
        }
        for site, cut in plan.items()
    ]


def _class_names(dataset: Any) -> list[str] | None:
    names = getattr(dataset, "classes", None)
    listed = isinstance(names, list | tuple) and len(names) <= 100_000 and all(type(n) is str for n in names)
    return list(names or ()) if listed else None
