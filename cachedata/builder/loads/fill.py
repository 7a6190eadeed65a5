"""Fills a store by reading the samples, in forked workers or with helpers where that pays."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from ...errors import CacheError
from ...introspect.handles import first_handle
from ...jpeg.codec import load_loops
from ...recording.results import Results
from ...runtime import machine
from ...runtime.log import logger
from ...runtime.platform.forks import end_with_parent, stop_sharing
from ...runtime.processes import Failure, TimedOut, Workers, WorkersLost, can_fork
from ...runtime.progress import progress_bar
from ...storage.keyed import KeyedStore
from ...storage.sources import Entry
from ..fingerprint.file_tracker import FileTracker
from ..options import Options, Skipped
from ..spawning import helper_count
from .helpers import Offered
from .mix import Pace, keep_encoding, may_encode
from .reading import Probed, SampleReader, reading

_SPAN_SECONDS, _WORTH_FORKING = 0.1, 0.1
#: The first pass ends when so many samples in a row add nothing: a dataset may be much longer than its data.
_MOST_IDLE = 2048
#: The same for the later passes, whose order is scattered: an eighth of the samples, within these bounds.
_LATER_IDLE = 64, 512
_MOST_PASSES = 10
#: A pass that adds more than this share of what the last one did is not coming to an end.
_CONVERGING = 0.8
#: Seconds in which no worker finishes a span, beyond what that should take, before they count as hung.
_PATIENCE = 20.0


class Filled(NamedTuple):
    #: The samples that fail, if they are to be skipped.
    skipped: list[Skipped]
    #: How many of the first samples were read before the store was full.
    covered: int


class _Span(NamedTuple):
    count: int  # type: ignore[assignment]
    failed: list[Skipped]
    #: The first of its samples after which the store was full.
    full_at: int | None
    sources: list[Entry]
    written: set[str]


#: It is given the files that some samples have read, and those that they have written.
FileListener = Callable[[list[Entry], set[str]], None]


def fill(
    probed: Probed, results: Results, options: Options, room: int = 0, listener: FileListener | None = None
) -> Filled:
    """Read the samples, which caches what they load. JPEGs are encoded to fit `room`, if there is any.

    With a `listener` the store is for the disk, where it cannot grow later. So it is read over again for as
    long as that finds files which the samples pick at random.
    """
    source, filler = probed.recorder.source, _Filler(probed, results, options, room, listener)
    workers = machine.cores() if options.num_workers is None else options.num_workers
    if options.num_workers is None and (workers < 2 or probed.seconds * len(source) < _WORTH_FORKING):
        workers = 0
    if workers and can_fork() and first_handle([source]) is None:
        try:
            return filler.run(workers)
        except WorkersLost as error:
            logger.debug("Filling the cache without workers: %s", str(error))
    return filler.run(0)


class _Filler:
    def __init__(
        self, probed: Probed, results: Results, options: Options, room: int, listener: FileListener | None
    ) -> None:
        self._probed, self._results, self._options, self._listener = probed, results, options, listener
        self._length = len(probed.recorder.source)
        self._offered = Offered(results, helpers) if (helpers := helper_count(options)) else None
        if encodes := may_encode(probed, options, results.store):
            load_loops()
        self._room = room if encodes and options.compression is None else 0

    def run(self, workers: int) -> Filled:
        store, failed, read, full_at = self._results.store, list[Skipped](), 0, list[int]()
        keep_encoding(self._results, self._options)
        pace = Pace(self._results, self._room, self._length) if self._room > 0 else None
        with reading(self._probed.recorder, self._offered or self._results) as reader:
            with progress_bar(self._length, self._options.progress) as bar:
                most_idle = math.inf if self._options.skip else _MOST_IDLE
                for span in self._pass(reader, workers, 0, most_idle, pace):
                    bar.update(span.count)
                    failed += span.failed
                    read += span.count
                    full_at += [] if span.full_at is None else [span.full_at]
                # The pass may end before the span that filled the store has come back.
                covered = min([read, *full_at]) if store.refused else self._length
                keep_encoding(self._results, self._options)
                if self._listener and not store.refused:
                    self._read_again(reader, workers, bar)
            if not self._options.skip:
                return Filled([], covered)  # Such a sample raises when it is read, as without the cache.
            # What fails in a worker, or under one seed, may work here.
            failed = reader.read(sorted(entry.index for entry in failed), "again")
        if failed and len(failed) == self._length:
            raise CacheError(
                f"All samples failed, so none are skipped. The first: {failed[0].error}",
                "Correct the dataset or its transform.",
            )
        return Filled(failed, covered)

    def _read_again(self, reader: SampleReader, workers: int, bar: Any) -> None:
        store, last = self._results.store, math.inf
        most_idle = min(max(self._length // 8, _LATER_IDLE[0]), _LATER_IDLE[1])
        for draw in range(1, _MOST_PASSES):
            before, total, done = store.count, bar.n + self._length, 0
            for span in self._pass(reader, workers, draw, most_idle):
                done += span.count
                if store.count > before:
                    bar.total = total
                    bar.update(total - self._length + done - bar.n)
            if not 0 < (added := store.count - before) <= _CONVERGING * last or store.refused:
                return
            last = added

    def _pass(
        self, reader: SampleReader, workers: int, draw: int, most_idle: float, pace: Pace | None = None
    ) -> Iterator[_Span]:
        store, length, seconds = self._results.store, self._length, self._probed.seconds
        size = max(1, min(int(_SPAN_SECONDS / max(seconds, 1e-6)), length // (8 * max(workers, 1))))
        spans = (range(start, min(start + size, length)) for start in range(0, length, size))
        job = partial(_read_span, reader, store, draw, length, self._listener is not None, pace)
        count, idle, patience = store.count, 0, _PATIENCE + 20 * size * seconds
        if self._offered and not draw:
            spans = self._offered.helped(self._probed.recorder, spans, patience)
        with closing(spans), _outcomes(job, spans, workers, patience) as outcomes:
            for span in outcomes:
                if self._listener:
                    self._listener(span.sources, span.written)
                yield span
                count, idle = store.count, idle + span.count if store.count == count else 0
                if idle > most_idle or (store.refused and most_idle < math.inf):
                    return


def _read_span(
    reader: SampleReader,
    store: KeyedStore,
    draw: int,
    length: int,
    notes_files: bool,
    pace: Pace | None,
    span: range,
) -> _Span:
    full: list[int] = []
    step = _stride(length) if draw else 1

    def indices() -> Iterator[int]:
        for position in span:
            if pace:
                pace.begin_sample()
            yield (index := position * step % length)
            if store.refused:
                full.append(index)

    tracker = FileTracker(absolute=True) if notes_files else None
    failed = reader.read(indices(), draw, tracker)
    sources, written = (tracker.entries(), tracker.written) if tracker else ([], set())
    return _Span(len(span), failed, full[0] if full else None, sources, written)


def _stride(length: int) -> int:
    """Return a step that comes to every index, and soon to every part of the dataset."""
    return next(step for step in range(int(0.618 * length), length + 2) if math.gcd(step, length) == 1)


@contextmanager
def _outcomes(job: Any, spans: Iterator[range], workers: int, timeout: float) -> Iterator[Iterator[_Span]]:
    if not workers:
        yield map(job, spans)
        return
    options = {"num_workers": workers, "multiprocessing_context": "fork", "in_order": False}
    with closing(Workers(job, partial(_start_worker, os.getpid()), timeout=timeout, **options)) as pool:
        pool.start(spans, seed=0)
        try:
            yield (_unless_failure(result) for _, result in iter(pool.receive, None))
        except TimedOut:
            pool.terminate()
            raise


def _start_worker(parent: int, worker: int) -> None:
    end_with_parent(parent, worker)
    stop_sharing()


def _unless_failure(result: Any) -> Any:
    if isinstance(result, Failure):
        raise result.to_exception()
    return result
