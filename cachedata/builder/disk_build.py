"""Fills an unfinished folder shard by shard, resuming an interrupted build, and publishes it."""

import math
import os
import time
import zlib
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..records.encoded import image_nodes
from ..records.layout import Record
from ..records.transcode import with_raw_images
from ..runtime.hashing import hash_of
from ..runtime.log import ignoring_errors
from ..runtime.progress import progress_bar, say
from ..storage import files
from ..storage.backends import BACKENDS, load_class
from ..storage.backends.protocol import CHECKSUM, ENTRY_BYTES, Writer
from ..storage.backends.zarr_fields import Field, common_fields
from ..storage.backends.zarr_writer import LARGEST_PIECE, FieldMismatch
from ..storage.disk import DiskStore
from ..storage.local import LocalRoot, remove_own_files
from ..storage.manifest import FORMAT, Manifest
from ..storage.permissions import Permissions
from ..storage.schema_table import SchemaTable
from ..storage.sources import SourceFiles, first_change, stored_entries
from ..storage.stored_schemas import StoredSchemas
from ..tracing.batched_steps import BATCH_SIZE, cached_batched_steps
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .budget import Budget, DiskBudget
from .build import first_difference
from .destinations import FolderDestination, ShardDestination
from .estimate import estimate
from .executors.dispatch import Dispatch, workers_of
from .fingerprint.file_tracker import entries_of, live_steps
from .fingerprint.recipe import Fingerprint
from .fingerprint.source_watch import SourceWatch
from .jpeg_watch import JpegWatch
from .options import BuildResult, Options
from .probing import on_one_thread, one_thread, recompute, spread
from .record_reader import RecordReader
from .reuse import offered_classes
from .sealing import seal
from .shards import Job, ShardJob, encodes, note_name, read_note, shard_note, shards_of, span_of, write_note
from .spawning import reader_for

#: A shard is what an interruption can cost. It is the smallest that any of these asks for.
_FEWEST_SHARDS = 8
_SHARD_BYTES = 256 << 20
_SHARD_SECONDS = 10
_SHARD_SAMPLES = range(8, 1 << 16)
#: Each is a memory map, and a process may have some 65,000.
_MOST_FILES = 8192


class DiskBuild:
    """One build in a local folder, whose lock the caller holds."""

    def __init__(
        self, folder: Path, planner: Planner, fingerprint: Fingerprint, tracker: SourceWatch, options: Options
    ) -> None:
        self._folder, self._planner, self._fingerprint, self._options = folder, planner, fingerprint, options
        self._tracker, self._local = tracker, LocalRoot(folder.parent)
        self._backend = options.backend or "lmdb"
        self._count = len(planner.sites.dataset)
        job = read_note(folder, files.JOB)
        self._job: Job = job if job and job.get("release") == [FORMAT, __version__] else {}
        self._done: set[int] = set()
        self._inherited = bool(self._job)
        #: The hash of the source files, once all shards are there.
        self._sources = ""
        self._holds_folder = True
        #: The store in the unfinished folder, from its sealing until its files move or go.
        self._audited: DiskStore | None = None
        #: The most that the folder may take: `max_bytes`, or less if the disk lacks the room.
        self._limit = options.max_bytes
        #: See `mix.stays_raw`. None if no image is encoded.
        self._raw_from: float | None = None

    @property
    def hints(self) -> dict[str, Any] | None:
        """The planner's hints from the interrupted build, if there was one."""
        return self._job.get("hints")

    @property
    def has_shards(self) -> bool:
        return any(path.stem.isdigit() for path in (self._folder / files.WORK).glob("*.json"))

    def abandon(self) -> None:
        """Remove the folder, unless it is gone: by then another process may be building under its name."""
        if self._holds_folder:
            self._holds_folder = False
            self._unmap()
            remove_own_files(self._folder)

    def _unmap(self) -> None:
        if self._audited is not None:
            self._audited.close()

    def discard(self) -> None:
        self._unmap()
        remove_own_files(self._folder, keeping=(files.LOCK, files.OWNER))
        self._job, self._done = {}, set()

    def fill_shards(self, plan: Plan, workers: int) -> BuildResult:
        """Write the missing shards and seal them. Raises PlanViolation if the plan does not hold."""
        self._unmap()
        workers, recipe = self._writers(workers), hash_of(self._recipe(plan))
        if self._job.get("recipe") != recipe or not self._resume(plan):
            self.discard()
        elif self._inherited and self._done:
            say(f"resuming an interrupted build: {self._finished():,} of {self._count:,} samples are done")
        self._inherited = False
        size = self._check_space(plan)
        if not self._job:
            fields = self._common_fields
            self._start(plan, recipe, self._shard_size(self._count, size, workers, 1 + len(fields)), fields)
        while True:
            try:
                self._write_shards(plan, workers)
                return self._seal(plan)
            except FieldMismatch as error:  # A field's size varies, so it cannot be an ordinary array.
                fields = [f for f in map(Field.from_json, self._job["fields"]) if f in error.args[0]]
                shard_size = self._job["shard_size"]
                self.discard()
                self._start(plan, recipe, shard_size, fields)

    def _writers(self, workers: int) -> int:
        executor = self._options.executor
        return workers if executor is None else workers_of(executor, self._options.num_workers)

    @property
    def _common_fields(self) -> list[Field]:
        records = list(self._planner.records.values())
        fields = common_fields(records) if self._backend == "zarr" else []
        if self._raw_from is None:
            return fields
        images = {node.word for record in records for node in image_nodes(record.schema)}
        return [field for field in fields if field.word not in images]

    def _complete(self, built: BuildResult, replaces: list[str]) -> tuple[Manifest, str]:
        """Fill in the rest of the manifest, and return it with the cache's name."""
        assert isinstance(built.store, DiskStore)
        manifest, planner = built.store.manifest, self._planner
        repeatable = not built.plan.freezes_randomness or first_difference(planner, built) is None
        recipe = self._recipe(built.plan)
        manifest.recipe = {**recipe, "repeatable": repeatable}
        if built.fitted is not None:
            manifest.recipe["fitted"] = True
        if self._tracker.is_watching:
            manifest.recipe["watched"] = True
        manifest.hints = planner.hints(planner.essential_probes())
        manifest.replaces = replaces
        skipped = [entry.index for entry in built.skipped]
        name = hash_of([FORMAT, recipe, self._backend, manifest.compression, self._sources, skipped])
        return manifest, name

    def publish(self, built: BuildResult, replaces: list[str]) -> BuildResult:
        manifest, name = self._complete(built, replaces)
        self._unmap()
        cache = self._local.publish(self._folder, manifest, name)
        self._holds_folder = False
        return built._replace(store=self._store(cache.folder, manifest))

    def _recipe(self, plan: Plan) -> dict[str, Any]:
        fingerprint = self._fingerprint
        return {"parts": fingerprint.parts(plan, self._planner.wary), "cuts": fingerprint.cuts(plan)}

    def _writer(self) -> Writer:
        return load_class(BACKENDS[self._backend].writer)(self._folder, self._job)

    def _destination(self) -> ShardDestination:
        return FolderDestination(self._folder, self._job["id"])

    def _budget(self) -> Budget:
        return DiskBudget(self._folder.parent, self.has_shards)

    def _has_files(self, listing: files.Listing) -> bool:
        return all(files.has_size(self._folder / name, size) for name, (size, _) in listing.items())

    def _finished(self) -> int:
        return sum(len(span_of(self._job, number)) for number in self._done)

    def _resume(self, plan: Plan) -> bool:
        """Find the finished shards. Return False if the source has changed, since any may be stale."""
        files.remove_temporaries(self._folder)
        if not self._writer().is_intact() or first_change(self._job["sources"]):
            return False
        self._done = set()
        firsts: list[tuple[int, int]] = []
        for number in shards_of(self._job):
            note = shard_note(self._folder, self._job, number)
            if note is None or (note["skipped"] and not self._options.skip):
                continue
            if first_change(note["sources"]):
                return False
            if self._has_files(note["files"]):
                self._done.add(number)
                stored = sorted(set(span_of(self._job, number)) - {entry[0] for entry in note["skipped"]})
                firsts += zip(stored[:1], note["index"][CHECKSUM], strict=False)
        self._tracker.disregard()
        if plan.freezes_randomness:
            return True
        return all(self._still_gives(plan, *firsts[position]) for position in spread(len(firsts), 8))

    def _still_gives(self, plan: Plan, index: int, checksum: int) -> bool:
        watch = JpegWatch() if encodes(self._job) else None
        for make in (recompute, on_one_thread):
            with ignoring_errors("rechecking a finished shard"):
                with watch or nullcontext():
                    record = make(self._planner, plan, index)
                forms = [record, watch.encoded(record)] if record and watch else [record]
                if any(form and zlib.crc32(form.data) == checksum for form in forms):
                    return True
        return bool(cached_batched_steps(plan)) and self._batch_still_gives(plan, index, checksum)

    def _batch_still_gives(self, plan: Plan, index: int, checksum: int) -> bool:
        """Read a shard's first sample in the batch that it was in, since its last bits depend on that."""
        planner, span = self._planner, span_of(self._job, index // self._job["shard_size"])[:BATCH_SIZE]
        options: dict[str, Any] = {"rechecked": (), "encodes": encodes(self._job)}
        reader = RecordReader(planner.sites, planner.monitor, plan, 0, self._options.skip, **options)
        for threads in (nullcontext(), one_thread()):
            with ignoring_errors("rechecking a finished shard"), threads, planner.monitor.fork_rng(0):
                record = list(reader.records(span, planner.files))[index - span.start]
                forms = (record, with_raw_images(record)) if isinstance(record, Record) else ()
                if any(zlib.crc32(form.data) == checksum for form in forms):
                    return True
        return False

    def _check_space(self, plan: Plan) -> float:
        """Raise as `Budget.require` does unless the remaining samples fit. Return the bytes for each."""
        budget, left = self._budget(), self._count - self._finished()
        for record in self._planner.records.values():
            SchemaTable().add(record.schema)  # Refuses now what it would refuse later.
        size = estimate(self._planner, plan, budget.limit, ENTRY_BYTES, self._options.compression).mean
        if self._limit is not None:
            size = min(size, max(self._limit, 1) / max(self._count, 1))
        budget.require(size * left, left)
        return size

    def _shard_size(self, count: int, sample_bytes: float, workers: int, files_each: int) -> int:
        seconds = self._planner.seconds_per_record
        # Enough to keep many workers busy to the end, unless the build is over at once anyway.
        fewest = max(_FEWEST_SHARDS, min(4 * workers, int(10 * seconds * count)))
        size = min(count / fewest, _SHARD_BYTES / sample_bytes, _SHARD_SECONDS / seconds, _SHARD_SAMPLES.stop)
        shards = math.ceil(count / max(size, _SHARD_SAMPLES.start))
        return max(1, math.ceil(count / max(1, min(shards, _MOST_FILES // files_each))))

    def _start(self, plan: Plan, recipe: str, shard_size: int, fields: list[Field]) -> None:
        planner, piece = self._planner, None
        if self._options.compression == "zstd":
            moved = sum(field.nbytes for field in fields if field.moved)
            rest = float(np.mean([len(record.data) - moved for record in planner.records.values()] or [1]))
            piece = min(max(1 << math.ceil(math.log2(max(rest, 1))), 1 << 12), LARGEST_PIECE)
        for file in self._fingerprint.files(plan, planner.wary):
            self._tracker.note(file)
        self._job = {
            "release": [FORMAT, __version__],
            "id": f"{time.time_ns():x}-{os.getpid():x}",
            "recipe": recipe,
            "backend": self._backend,
            "compression": self._options.compression,
            "hints": planner.hints(planner.probes),
            "count": self._count,
            "shard_size": shard_size,
            "fields": fields,
            "piece": piece,
            "raw_from": self._raw_from,
            "fitted": None if self._limit == self._options.max_bytes else self._limit,
            "sources": self._tracker.entries(ignoring=live_steps(plan)),
        }
        self._restrict(self._job["sources"])
        # The dataset may have loaded what it names before it was wrapped.
        named = self._tracker.named
        Permissions(self._folder).restrict_to(
            filter(os.path.isfile, named) if self._job["sources"] else named
        )
        self._local.begin(self._folder)
        self._writer().create()
        write_note(self._folder, files.JOB, self._job)

    def _write_shards(self, plan: Plan, workers: int) -> None:
        planner, options = self._planner, self._options
        todo = [number for number in shards_of(self._job) if number not in self._done]
        self._restrict(self._job["sources"])
        if options.executor is None or not todo:
            reader = reader_for(planner, plan, min(workers, len(todo)), options, encodes(self._job))
            write, span = self._shard_writer(reader), partial(span_of, self._job)
            if self._tracker.is_watching:  # Then only this process knows all the sources.
                written = self._amending(reader.run(lambda number: (number, write(number)), todo, span))
            else:
                written = reader.run(lambda number: self._keep_note(number, write(number)), todo, span)
        else:
            dispatch = Dispatch(planner, self._fingerprint, plan, options, self._job, self._destination())
            written = dispatch.run(todo, self._keep_note)
        with progress_bar(self._count, self._options.progress, self._finished()) as bar, closing(written):
            for number in written:
                bar.update(len(span_of(self._job, number)))
        if rest := entries_of(self._tracker.take_last()):
            self._restrict(rest)
            self._job["sources"] += rest
            write_note(self._folder, files.JOB, self._job)

    def _amending(self, notes: Generator[Any, None, None]) -> Generator[int, None, None]:
        with closing(notes):
            yield from starmap(self._keep_note, notes)

    def _restrict(self, sources: list[Any]) -> None:
        """Keep the folder from all who cannot read these sources."""
        Permissions(self._folder).restrict_to(entry[0] for entry in sources)

    def _shard_writer(self, reader: RecordReader) -> Callable[[int], dict[str, Any]]:
        """Return a function that writes a shard on this machine, and returns its note."""
        absolute = self._fingerprint.is_folder
        return ShardJob(self._planner, reader, self._job, absolute, self._writer(), self._folder).write

    def _keep_note(self, number: int, note: dict[str, Any]) -> int:
        """Write a note, with the files that C code has read for any shard so far."""
        self._tracker.forget([*(entry[0] for entry in note["sources"]), *note["written"]])
        if self._tracker.hidden:  # Otherwise they are likely the files of shards that will list them.
            note["sources"] = [*note["sources"], *entries_of(self._tracker.take())]
        if self._tracker.hidden or self._options.executor:  # Otherwise the shard's writer has seen to it.
            self._restrict(note["sources"])
        write_note(self._folder, note_name(number), note)
        return number

    def _seal(self, plan: Plan) -> BuildResult:
        """Join the shards into a store that can be audited. Only the manifest is left to write."""
        dataset = self._planner.sites.dataset
        manifest, self._sources = seal(self._folder, self._job, self._writer(), dataset, plan)
        sources = SourceFiles()
        for path, size, written, changed, _ in stored_entries(self._folder, manifest):
            sources.add(path, (size, written, changed))
        sources.add_mapped(self._tracker.mapped)
        self._audited, encoded = self._unpublished(manifest), manifest.encoded or 0
        return BuildResult(plan, self._audited, manifest.skipped, sources=sources, encoded=encoded)

    def _unpublished(self, manifest: Manifest) -> DiskStore:
        return self._store(self._folder, manifest)

    def _store(self, folder: Path, manifest: Manifest) -> DiskStore:
        classes = offered_classes(self._planner, self._fingerprint)
        return DiskStore(folder, manifest, StoredSchemas(folder, manifest, classes))
