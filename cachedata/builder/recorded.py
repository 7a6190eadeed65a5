"""Prepares the recorded route: learns what recurs, proves it against the dataset, and fills the cache."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CacheError
from ..introspect.code_checks import READING, first_use_attributes, keeps_state
from ..introspect.handles import first_handle
from ..introspect.randomness import RNGMonitor, forgetting_new_generators
from ..introspect.values import digest
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..recording.recorder import Level, Recorder, tells_classes_apart
from ..recording.results import Results
from ..recording.survey import Survey
from ..runtime import rng
from ..runtime.log import ignoring_errors, logger
from ..runtime.platform import limits
from ..storage.keyed import KeyedStore
from ..storage.local import LocalRoot
from ..storage.root import not_a_root
from ..tracing.batches import reads_batches
from ..tracing.copies import Copy
from ..tracing.counters import Counters
from .loads.in_memory import Loads, build_in_memory, taken_over
from .loads.on_disk import find_or_build
from .loads.reading import Probed, read_sample
from .options import Options
from .probing import spread

_PROBES, _SEEDS = 4, 3
_LEVELS: tuple[Level, ...] = "tensors", "images", "loads"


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
    loads: Loads
    #: Why the cache is in memory, although it was to go to disk.
    refusal: CacheError | None = None


def _surveyed(source: Any) -> tuple[Probed, Report] | None:
    # A dataset that keeps its latest samples loads nothing for those that the planner has just read.
    for shift in (0, len(source) // 3) if keeps_state(source, READING) else (0,):
        with forgetting_new_generators([source]), closing(_Probes(source, shift)) as probes:
            if surveyed := probes.survey():
                break
    else:
        return None
    recorder, report = surveyed
    nbytes = recorder.results.store.nbytes / min(len(source), _PROBES)
    functions = report.loaders + report.recurring
    return Probed(
        replace(recorder, source=source), probes.plain_seconds, functions, nbytes, probes.has_jpegs
    ), report


def build_recorded(source: Any, options: Options, earlier: Recorder | None = None) -> Recorded | None:
    """Return None if the dataset loads nothing that is known. In memory, an `earlier` cache is kept."""
    if (surveyed := _surveyed(source)) is None:
        return None
    (probed, report), root, refusal, loads = surveyed, options.root, None, None
    if isinstance(root, Path) and LocalRoot(root).examine(root):
        raise not_a_root(root)
    with forgetting_new_generators([source]):
        if root is not None:
            try:
                with rng.fork_rng():  # Network clients draw the pauses between retries.
                    loads = find_or_build(probed, options, root)
            except CacheError as error:
                refusal = error
        if loads is None and earlier and earlier.results.stored is None:
            loads = taken_over(probed, earlier.results, options)
        loads = loads or build_in_memory(probed, options)
    return Recorded(replace(probed.recorder, results=loads.results), report, loads, refusal)


def share_recorded(source: Any, owner: Recorder) -> Recorded | None:
    """Record a dataset that reads another's, on that one's cache. Further recurring work is added in use."""
    if (surveyed := _surveyed(source)) is None:
        return None
    probed, report = surveyed
    return Recorded(replace(probed.recorder, results=owner.results), report, Loads(owner.results, [], True))


class _Probes:
    """A few samples, read from a shallow copy of the dataset with every generator put back afterwards."""

    def __init__(self, source: Any, shift: int) -> None:
        self._source, self._copy = source, Copy(source, set())
        self._dataset, self._monitor = self._copy.root, RNGMonitor([source])
        self._indices = [(index + shift) % len(source) for index in spread(len(source), _PROBES)]
        self._runner = Runner(BufferPool())
        self.plain_seconds, self.has_jpegs = 0.0, False

    def close(self) -> None:
        self._copy.forget()  # It may have opened what can be open only once.

    @contextmanager
    def _seeded(self, index: int, run: int) -> Iterator[None]:
        with self._monitor.fork_rng(seed := index * _SEEDS + run):
            self._monitor.reseed(seed)
            yield

    def _read(self, index: int, run: int, recorder: Recorder | None, *how: Any) -> Any:
        with self._seeded(index, run):
            if recorder is None:
                return self._dataset[index]
            with recorder.recording(*how) as recording:
                return read_sample(recording, self._dataset, index)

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
        self.plain_seconds, self.has_jpegs = statistics.median(seconds), survey.has_jpegs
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
                with self._seeded(index, 0):
                    batches = reads_batches(self._dataset)
                    sample = self._dataset.__getitems__([index]) if batches else self._dataset[index]
                seconds.append(time.perf_counter() - start)
                digests.append(digest(sample))
        return digests[0] if len(digests) == 2 and digests[0] == digests[1] else None, min(seconds, default=0)

    def _agrees(self, recorder: Recorder, expected: tuple[Any, ...]) -> bool:
        with ignoring_errors("proving the recorded route"):
            for index, truth in zip(self._indices, expected, strict=True):
                differs = truth is not None and digest(self._read(index, 0, recorder, None)) != truth
                if differs and self._plain(index)[0] == truth:  # Else the dataset's state has moved on.
                    return False
                self._read(index, 0, recorder, self._runner, None)
            return True
        return False

    def _measure(self, recorder: Recorder) -> tuple[tuple[str, float], ...]:
        survey, seconds = Survey(), []
        for index in self._indices:
            with (
                ignoring_errors("timing a sample"),
                self._seeded(index, 0),
                recorder.recording(self._runner, survey) as recording,
            ):
                start = time.perf_counter()
                read_sample(recording, self._dataset, index)
                seconds.append(time.perf_counter() - start)
        recorder.seconds = statistics.median(seconds or [0])
        longest_first = sorted(survey.forcing.items(), key=lambda item: -item[1])
        return tuple((line, min(spent / sum(seconds), 1)) for line, spent in longest_first)

    def _keeps_no_state(self) -> bool:
        """Return whether nothing that the probes show would be lost if workers read the samples."""
        changed = {name for _, name in self._copy.changes()} - first_use_attributes(self._source, READING)
        return not changed and first_handle([self._source, self._dataset]) is None
