"""Prepares the recorded route: learns what recurs, proves it against the dataset, and fills the cache."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..errors import CacheError
from ..introspect.code_checks import READING, keeps_state, running
from ..introspect.handles import first_handle
from ..introspect.naming import file_of
from ..introspect.randomness import RNGMonitor, forgetting_new_generators, reads_worker_seed
from ..introspect.values import digest
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..recording.context import Recording
from ..recording.recorder import Level, Recorder, read, tells_classes_apart
from ..recording.results import Results
from ..recording.survey import Survey
from ..runtime import machine
from ..runtime.log import ignoring_errors, logger
from ..runtime.platform import limits
from ..runtime.platform.forks import end_with_parent, stop_sharing
from ..runtime.processes import Failure, TimedOut, Workers, WorkersLost, can_fork
from ..runtime.progress import progress_bar
from ..storage.keyed import KeyedStore
from ..tracing.batches import reads_batches
from ..tracing.copies import Copy
from ..tracing.counters import Counters
from .options import Options, Skipped
from .probing import spread

_PROBES, _SEEDS = 4, 3
_LEVELS: tuple[Level, ...] = "tensors", "images", "loads"
#: Of the memory that is free at the start, so much is left for training.
_SPARED = 0.3
_ENTRIES_A_SAMPLE = 4
_SPAN_SECONDS, _WORTH_FORKING = 0.1, 0.1
#: A build ends when so many samples in a row add nothing: a dataset may be much longer than its data.
_MOST_IDLE = 2048
#: Seconds in which no worker finishes a span, beyond what that should take, before they count as hung.
_PATIENCE = 20.0
_LONGEST_ERROR = 300


class Report(NamedTuple):
    """What `explain` shows."""

    #: The functions whose results are cached: those that load, and the others.
    loaders: tuple[str, ...]
    recurring: tuple[str, ...]
    #: Lines of the user's code that look at pixels, each with its share of a sample's time.
    forcing: tuple[tuple[str, float], ...]
    #: Whether a sample takes longer than without the cache.
    is_slower: bool


class Recorded(NamedTuple):
    recorder: Recorder
    report: Report
    skipped: list[Skipped]


def build_recorded(source: Any, options: Options, earlier: Recorder | None = None) -> Recorded | None:
    """Return None if the dataset loads nothing that this route caches. An `earlier` cache is taken over."""
    with forgetting_new_generators([source]):
        probes = _Probes(source)
        if (surveyed := probes.survey()) is None:
            return None
        recorder, report = surveyed
        results = earlier.results if earlier else Results(_memory_store(len(source), options.max_bytes))
        recorder = replace(recorder, source=source, results=results)
        skipped = fill(recorder, options, probes.plain_seconds) if options.skip or not earlier else []
        return Recorded(recorder, report, skipped)


def _memory_store(samples: int, max_bytes: int | None) -> KeyedStore:
    free = limits.free_memory()
    capacity = free if max_bytes is None else min(max_bytes, free)
    return KeyedStore.create(capacity, _ENTRIES_A_SAMPLE * samples, int(_SPARED * free))


class _Probes:
    """A few samples, read from a shallow copy of the dataset with every generator put back afterwards."""

    def __init__(self, source: Any) -> None:
        self._source, self._copy = source, Copy(source, set())
        self._dataset, self._monitor = self._copy.root, RNGMonitor([source])
        self._indices = spread(len(source), _PROBES)
        self._runner = Runner(BufferPool())
        self.plain_seconds = 0.0

    def _read(self, index: int, run: int, recorder: Recorder | None, *how: Any) -> Any:
        with self._monitor.fork_rng(index * _SEEDS + run):
            if recorder is None:
                return self._dataset[index]
            with recorder.recording(*how) as recording:
                return _read(recording, self._dataset, index)

    def survey(self) -> tuple[Recorder, Report] | None:
        survey, counters = Survey(), Counters([self._dataset], lengths=True)
        scratch = KeyedStore.create(limits.free_memory() // 4, 0)
        recorder = Recorder(self._dataset, Results(scratch), None, "images")
        readable = []
        for survey.sample in self._indices:
            with ignoring_errors("surveying a sample"):
                for survey.run in range(_SEEDS):
                    counters.note()
                    self._read(survey.sample, survey.run, recorder, None, survey)
                    self._monitor.extend([self._dataset])
                    counters.compare()
                readable.append(survey.sample)
        self._indices, recurring = readable, survey.recurring()
        names = tuple(dict.fromkeys(name for site, name in survey.names.items() if site in recurring))
        if not readable or not (survey.loaders or names):
            return None
        expected, seconds = zip(*map(self._plain, readable), strict=True)
        self.plain_seconds = statistics.median(seconds)
        for level in _LEVELS[tells_classes_apart(self._source, READING) :]:
            recorder = Recorder(self._dataset, recorder.results, recurring, level)
            if self._agrees(recorder, expected):
                break
            logger.debug("Samples differ with %s put off", level)
        else:
            return None
        forcing = self._measure(recorder)
        is_repeatable = None not in expected and not counters.counting
        recorder.may_use_workers = is_repeatable and self._keeps_no_state()
        is_slower = recorder.seconds > 1.2 * self.plain_seconds + 1e-4
        return recorder, Report(tuple(survey.loaders), names, forcing, is_slower)

    def _plain(self, index: int) -> tuple[Any, float]:
        """Return the digest of the dataset's own sample (None if no seed fixes it), and its time."""
        digests, seconds = [], []
        with ignoring_errors("reading a sample without recording"):
            for _ in range(2):
                start = time.perf_counter()
                with self._monitor.fork_rng(index * _SEEDS):
                    batches = reads_batches(self._dataset)
                    sample = self._dataset.__getitems__([index]) if batches else self._dataset[index]
                seconds.append(time.perf_counter() - start)
                digests.append(digest(sample))
        return digests[0] if len(digests) == 2 and digests[0] == digests[1] else None, min(seconds, default=0)

    def _agrees(self, recorder: Recorder, expected: tuple[Any, ...]) -> bool:
        with ignoring_errors("proving the recorded route"):
            for index, wanted in zip(self._indices, expected, strict=True):
                if wanted is not None and digest(self._read(index, 0, recorder, None)) != wanted:
                    return False
                self._read(index, 0, recorder, self._runner, None)
            return True
        return False

    def _measure(self, recorder: Recorder) -> tuple[tuple[str, float], ...]:
        survey, seconds = Survey(), []
        for index in self._indices:
            with (
                ignoring_errors("timing a sample"),
                self._monitor.fork_rng(index * _SEEDS + 1),
                recorder.recording(self._runner, survey) as recording,
            ):
                start = time.perf_counter()
                _read(recording, self._dataset, index)
                seconds.append(time.perf_counter() - start)
        recorder.seconds = statistics.median(seconds or [0])
        return tuple((line, min(spent / sum(seconds), 1)) for line, spent in survey.forcing.most_common())

    def _keeps_no_state(self) -> bool:
        """Return whether nothing would be lost, or be different, if workers read the samples."""
        if keeps_state(self._source, READING) or reads_worker_seed(running([self._source], READING)):
            return False
        return (
            next(self._copy.changes(), None) is None and first_handle([self._source, self._dataset]) is None
        )


def fill(recorder: Recorder, options: Options, seconds: float) -> list[Skipped]:
    """Read the samples, which caches what they load. Return those that fail, if they are to be skipped."""
    source = recorder.source
    workers = machine.cores() if options.num_workers is None else options.num_workers
    if options.num_workers is None and (workers < 2 or seconds * len(source) < _WORTH_FORKING):
        workers = 0
    if workers and can_fork() and first_handle([source]) is None:
        try:
            return _fill(recorder, options, seconds, workers)
        except WorkersLost as error:
            logger.debug("Filling the cache without workers: %s", str(error))
    return _fill(recorder, options, seconds, 0)


def _fill(recorder: Recorder, options: Options, seconds: float, workers: int) -> list[Skipped]:
    source, store = recorder.source, recorder.results.store
    size = max(1, min(int(_SPAN_SECONDS / max(seconds, 1e-6)), len(source) // (8 * max(workers, 1))))
    spans = (range(start, min(start + size, len(source))) for start in range(0, len(source), size))
    job = partial(_read_span, replace(recorder, source=Copy(source, set()).root))
    failed: list[Skipped] = []
    count = idle = 0
    with (
        progress_bar(len(source), options.progress) as bar,
        _results(job, spans, source, workers, _PATIENCE + 20 * size * seconds) as results,
    ):
        for done, errors in results:
            bar.update(done)
            failed += errors
            count, idle = store.count, idle + done if store.count == count else 0
            if not options.skip and (store.refused or idle > _MOST_IDLE):
                break
    if not options.skip:
        return []  # Such a sample raises when it is read, as it does without the cache.
    # What fails in a worker may work here.
    with RNGMonitor([source]).fork_rng(0):
        failed = [entry for old in sorted(failed) for entry in job(range(old.index, old.index + 1))[1]]
    if failed and len(failed) == len(source):
        raise CacheError(
            f"All samples failed, so none are skipped. The first: {failed[0].error}",
            "Correct the dataset or its transform.",
        )
    return failed


@contextmanager
def _results(job: Any, spans: Iterator[range], source: Any, workers: int, timeout: float) -> Iterator[Any]:
    if not workers:
        with RNGMonitor([source]).fork_rng(0):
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


def _read(recording: Recording, dataset: Any, index: int) -> Any:
    if reads_batches(dataset):
        return read(recording, dataset.__getitems__, [index])
    return read(recording, dataset.__getitem__, index)


def _read_span(recorder: Recorder, span: range) -> tuple[int, list[Skipped]]:
    dataset, failed = recorder.source, []
    with recorder.recording(Runner(BufferPool())) as recording:
        for index in span:
            try:
                _read(recording, dataset, index)
            except MemoryError:
                raise
            except Exception as error:
                text = " ".join(f"{type(error).__name__}: {error}".split())
                failed.append(Skipped(index, file_of(dataset, index), text[:_LONGEST_ERROR]))
    return len(span), failed
