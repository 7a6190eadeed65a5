"""Writes one shard, and then the note that says it is finished. It needs nothing from the other shards."""

import json
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..fingerprint.opens import Opens
from ..naming import files_of
from ..split.sites import Sites
from ..store.backend import Writer
from ..store.files import WORK, write_file
from ..store.form_table import FormTable
from .options import Skipped
from .reading import Reading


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


@dataclass
class ShardJob:
    folder: Path
    #: Tells this attempt's notes from those of an earlier one.
    job_id: str
    shard_size: int
    count: int
    writer: Writer
    reading: Reading
    sites: Sites
    absolute_paths: bool
    #: Whether the dataset lists a file for each sample. Those count even if a C library opens them.
    lists_files: bool

    def __call__(self, number: int) -> int:
        """Returns how many samples the shard covers."""
        span = span_of(number, self.shard_size, self.count)
        forms, form_ids, checksums, skipped = FormTable(), [], [], []
        opens = Opens(self.absolute_paths)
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
                        form_ids.append(forms.add(record.form))
                        checksums.append(zlib.crc32(record.data))
                        shard.add(record)
                written = shard.finish()
        finally:
            self.sites.opens = outer
        note = {
            "job": self.job_id,
            "index": [written.starts, written.lengths, form_ids, checksums],
            "forms": forms.as_json(),
            "skipped": skipped,
            "files": written.files,
            "sources": opens.entries(),
        }
        write_note(self.folder, note_name(number), note)
        return len(span)
