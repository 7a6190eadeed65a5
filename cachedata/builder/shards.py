"""Writes one shard, and makes the note that says it is finished. It needs nothing from the other shards."""

import json
import os
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any

from ..introspect.naming import files_of
from ..records.layout import Record
from ..records.transcode import raw_size, with_raw_images
from ..storage.backends.protocol import ShardWriter, Writer
from ..storage.backends.zarr_fields import Field
from ..storage.backends.zarr_writer import field_file, records_file
from ..storage.files import WORK, write_file
from ..storage.permissions import Permissions
from ..storage.schema_table import SchemaTable
from ..tracing.planner import Planner
from .fill import fill_span
from .fingerprint.file_tracker import FileTracker, entries_of
from .fingerprint.source_watch import SourceWatch
from .mix import stays_raw
from .options import Skipped
from .record_reader import RecordReader

#: The content of a build's `job.json`: all that is settled before its first shard. See `DiskBuild._start`.
Job = dict[str, Any]


def encodes(job: Job) -> bool:
    return job.get("raw_from") is not None


def shards_of(job: Job) -> range:
    return range(-(-job["count"] // job["shard_size"]))


def span_of(job: Job, number: int) -> range:
    return range(number * job["shard_size"], min((number + 1) * job["shard_size"], job["count"]))


def write_note(folder: Path, name: str, content: dict[str, Any]) -> None:
    text = json.dumps(content, separators=(",", ":")).encode()
    write_file(folder, name, b'{"checksum":%10d,"content":' % zlib.crc32(text), text, b"}")


def read_note(folder: Path, name: str) -> dict[str, Any] | None:
    """Return a note's content, or None if it is missing or damaged."""
    try:
        head, _, text = (folder / name).read_bytes()[:-1].partition(b',"content":')
    except FileNotFoundError:
        return None
    return json.loads(text) if head == b'{"checksum":%10d' % zlib.crc32(text) else None


def note_name(number: int) -> str:
    return f"{WORK}/{number}.json"


def shard_note(folder: Path, job: Job, number: int) -> dict[str, Any] | None:
    note = read_note(folder, note_name(number))
    return note if note and note["job"] == job["id"] else None


def files_of_shard(job: Job, number: int) -> list[str]:
    """Return the names of a shard's files in a zarr cache."""
    return [records_file(number), *(field_file(Field.from_json(entry), number) for entry in job["fields"])]


class ShardJob:
    def __init__(
        self,
        planner: Planner,
        reader: RecordReader,
        job: Job,
        absolute: bool,
        writer: Writer,
        folder: Path | None = None,
    ) -> None:
        """`folder` is given where the build's driver is on this machine, and watches what C code reads."""
        self._sites, self._folder = planner.sites, folder
        self._reader, self._job, self._absolute, self._writer = reader, job, absolute, writer
        self._listed = any(os.path.isfile(f) for i in planner.probes for f in files_of(reader.dataset, i))

    def write(self, number: int) -> dict[str, Any]:
        """Write a shard, and return its note."""
        if self._folder:
            return self._write(number, Permissions(self._folder))
        watch = SourceWatch(self._sites, self._absolute)
        with watch.watching():
            note = self._write(number, None)
            watch.forget([*(entry[0] for entry in note["sources"]), *note["written"]])
            return note | {"sources": note["sources"] + entries_of(watch.take_last())}

    def _write(self, number: int, permissions: Permissions | None) -> dict[str, Any]:
        span = span_of(self._job, number)
        with closing(self._writer.shard(number)) as shard:
            sink = _ShardSink(
                shard, FileTracker(self._absolute), self._listed, permissions, self._job.get("raw_from")
            )
            # The id tells this attempt's notes from those of an earlier one.
            return {"job": self._job["id"], **fill_span(self._reader, span, sink)}


class _ShardSink:
    def __init__(
        self,
        shard: ShardWriter,
        tracker: FileTracker,
        listed: bool,
        permissions: Permissions | None,
        raw_from: float | None,
    ) -> None:
        self._raw_from, self._encoded = raw_from, 0
        self._permissions, self._checked = permissions, 0
        self.tracker, self.notes_listed_files = tracker, listed
        self._shard, self._schemas = shard, SchemaTable()
        self._schema_ids: list[int] = []
        self._checksums: list[int] = []

    def add(self, record: Record | None) -> None:
        paths = self.tracker.paths
        if self._permissions and len(paths) > self._checked:  # Before anything of those files is written.
            self._permissions.restrict_to(self.tracker.latest(len(paths) - self._checked))
            self._checked = len(paths)
        if record is not None and self._raw_from is not None:
            if stays_raw(len(record.data), raw_size(record), self._raw_from):
                record = with_raw_images(record)
            else:
                self._encoded += 1
        if record is not None:
            self._schema_ids.append(self._schemas.add(record.schema))
            self._checksums.append(zlib.crc32(record.data))
        self._shard.add(record)

    def finish(self, skipped: list[Skipped]) -> dict[str, Any]:
        written = self._shard.finish()
        return {
            "index": [written.starts, written.lengths, self._schema_ids, self._checksums],
            "forms": self._schemas.as_json(),
            "skipped": skipped,
            "encoded": self._encoded,
            "files": written.files,
            "sources": self.tracker.entries(),
            "written": sorted(self.tracker.written),
        }
