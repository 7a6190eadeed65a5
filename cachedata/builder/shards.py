"""Writes one shard, and makes the note that says it is finished. It needs nothing from the other shards."""

import json
import os
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..introspect.naming import files_of
from ..storage.backends.protocol import Writer
from ..storage.backends.zarr_fields import Field
from ..storage.backends.zarr_writer import Opener, ZarrWriter
from ..storage.files import WORK, write_file
from ..storage.schema_table import SchemaTable
from ..tracing.planner import Planner
from ..tracing.sites import Sites
from .fingerprint.file_tracker import FileTracker
from .options import Skipped
from .record_reader import RecordReader


def span_of(number: int, shard_size: int, count: int) -> range:
    return range(number * shard_size, min((number + 1) * shard_size, count))


def write_note(folder: Path, name: str, content: dict[str, Any]) -> None:
    text = json.dumps(content, separators=(",", ":")).encode()
    write_file(folder, name, b'{"checksum":%10d,"content":' % zlib.crc32(text), text, b"}")


def read_note(folder: Path, name: str) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        head, _, text = (folder / name).read_bytes()[:-1].partition(b',"content":')
    except FileNotFoundError:
        return None
    return json.loads(text) if head == b'{"checksum":%10d' % zlib.crc32(text) else None


def note_name(number: int) -> str:
    return f"{WORK}/{number}.json"


def zarr_writer(job: dict[str, Any], folder: Path = Path(), opener: Opener | None = None) -> ZarrWriter:
    return ZarrWriter(
        folder, job["shard_size"], list(map(Field.from_json, job["fields"])), job["piece"], opener
    )


@dataclass
class ShardJob:
    #: Tells this attempt's notes from those of an earlier one.
    job_id: str
    shard_size: int
    count: int
    writer: Writer
    reading: RecordReader
    sites: Sites
    absolute_paths: bool
    #: Whether the dataset lists a file for each sample. Those count even if a C library opens them.
    lists_files: bool

    @classmethod
    def of(
        cls,
        planner: Planner,
        reading: RecordReader,
        job: dict[str, Any],
        absolute_paths: bool,
        writer: Writer,
    ) -> "ShardJob":
        sites = planner.sites
        listed = any(os.path.isfile(f) for index in planner.probes for f in files_of(sites.dataset, index))
        return cls(job["id"], job["shard_size"], job["count"], writer, reading, sites, absolute_paths, listed)

    def write(self, number: int) -> dict[str, Any]:
        """Returns the shard's note."""
        span = span_of(number, self.shard_size, self.count)
        schemas, schema_ids, checksums, skipped = SchemaTable(), [], [], []
        opens = FileTracker(self.absolute_paths)
        for index in span if self.lists_files else ():
            for file in dict.fromkeys(files_of(self.sites.dataset, index)):
                opens.note(file)
        outer, self.sites.opens = self.sites.opens, opens
        try:
            with closing(self.writer.shard(number)) as shard:
                for record in self.reading.records(span):
                    if isinstance(record, Skipped):
                        skipped.append(record)
                        shard.add(None)
                    else:
                        schema_ids.append(schemas.add(record.schema))
                        checksums.append(zlib.crc32(record.data))
                        shard.add(record)
                written = shard.finish()
        finally:
            self.sites.opens = outer
        return {
            "job": self.job_id,
            "index": [written.starts, written.lengths, schema_ids, checksums],
            "forms": schemas.as_json(),
            "skipped": skipped,
            "files": written.files,
            "sources": opens.entries(),
        }
