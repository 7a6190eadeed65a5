"""The one loop that reads a span of samples into a sink: memory, a shard on disk, or a measurement."""

from contextlib import closing
from typing import Protocol, TypeVar

from ..introspect.naming import files_of
from ..records.layout import Record
from .fingerprint.file_tracker import FileTracker
from .options import Skipped
from .record_reader import RecordReader

Result = TypeVar("Result", covariant=True)


class RecordSink(Protocol[Result]):
    @property
    def tracker(self) -> FileTracker:
        """Where the span's source files are noted."""

    #: Whether the files that the dataset lists for each sample count too. A C library may open them unseen.
    notes_listed_files: bool

    def add(self, record: Record | None) -> None:
        """Take the next sample's record, or None if it is skipped."""

    def finish(self, skipped: list[Skipped]) -> Result: ...


def fill_span(reader: RecordReader, span: range, sink: RecordSink[Result], each_read: bool = True) -> Result:
    """Read the samples into `sink`, and return its result. Raises PlanViolation.

    Without `each_read` the tracker listens throughout, which is faster. Then the sink must open no file.
    """
    if sink.notes_listed_files:
        for index in span:
            for file in files_of(reader.dataset, index):
                sink.tracker.note(file)
    skipped = []
    with closing(reader.tracked(span, sink.tracker, each_read)) as records:
        for record in records:
            if isinstance(record, Skipped):
                skipped.append(record)
                sink.add(None)
            else:
                sink.add(record)
    return sink.finish(skipped)
