"""Reads a copy of the dataset under the recorder, for what the samples load and not for the samples."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ...introspect.naming import file_of
from ...introspect.randomness import RNGMonitor
from ...kernels.buffers import BufferPool
from ...kernels.runner import Runner
from ...recording.context import Recording
from ...recording.recorder import Recorder, read
from ...recording.results import Jpeg, Results, Tier
from ...records.layout import Record
from ...records.transcode import raw_size
from ...runtime import rng
from ...runtime.hashing import hash_of
from ...storage.keyed import Entry, KeyedStore
from ...tracing.batches import reads_batches
from ...tracing.copies import Copy
from ...transforms.batch_rng import combine
from ..options import Skipped
from ..probing import spread
from ..sealing import manifest_name

_LONGEST_ERROR = 300
_NAMING_PROBES, _NAMING_DRAWS = 4, 3


class Probed(NamedTuple):
    """What the survey has made."""

    #: Its `results` hold what the probes have loaded.
    recorder: Recorder
    #: How long a sample takes without the cache.
    seconds: float
    #: The names of the functions whose results are cached.
    functions: tuple[str, ...]
    #: Roughly what a sample's loads take raw, and whether any of them is of a JPEG.
    nbytes: float
    has_jpegs: bool


def read_sample(recording: Recording, dataset: Any, index: int) -> Any:
    if reads_batches(dataset):
        return read(recording, dataset.__getitems__, [index])
    return read(recording, dataset.__getitem__, index)


class SampleReader:
    def __init__(self, recorder: Recorder, monitor: RNGMonitor) -> None:
        self._recorder, self._monitor, self._runner = recorder, monitor, Runner(BufferPool())

    def read(
        self, indices: Iterable[int], draw: int | str, files: AbstractContextManager[Any] | None = None
    ) -> list[Skipped]:
        """Return the samples that fail. Each one's seed follows from its index and `draw`."""
        dataset, failed = self._recorder.source, []
        with self._recorder.recording(self._runner) as recording:
            for index in indices:
                rng.seed_globals(seed := combine(draw, index))
                self._monitor.reseed(seed)
                try:
                    with files or nullcontext():
                        read_sample(recording, dataset, index)
                except MemoryError:
                    raise
                except Exception as error:
                    text = " ".join(f"{type(error).__name__}: {error}".split())
                    failed.append(Skipped(index, file_of(dataset, index), text[:_LONGEST_ERROR]))
        return failed


@contextmanager
def reading(recorder: Recorder, results: Results, dataset: Any = None) -> Iterator[SampleReader]:
    """Yield a reader of `dataset` or else of a new copy. Afterwards, all generators are as they were."""
    copy, monitor = Copy(recorder.source, set()), RNGMonitor([recorder.source])
    source = copy.root if dataset is None else dataset
    try:
        with monitor.fork_rng(0):
            yield SampleReader(replace(recorder, source=source, results=results), monitor)
    finally:
        copy.forget()  # It may have opened what can be open only once.


class _Counting(Results):
    """Notes the raw size of every result that is asked for, whether it is there or has to be made."""

    def __init__(self, store: KeyedStore, stored: Tier | None) -> None:
        super().__init__(store, stored)
        self.sizes: dict[bytes, int] = {}
        self._uncounted = Results(store, stored)

    @property
    def digests(self) -> Results:
        return self._uncounted

    def has_room(self, nbytes: int, jpeg: Jpeg | None = None) -> bool:
        return True

    def _entry(self, key: bytes) -> Entry | None:
        if (entry := super()._entry(key)) is not None:
            self.sizes[key] = raw_size(entry.record())
        return entry

    def _add(self, key: bytes, record: Record) -> None:
        self.sizes[key] = len(record.data)
        super()._add(key, record)


def wanted(
    probed: Probed, indices: Iterable[int], at_hand: Tier | None = None, draw: int = 0
) -> dict[bytes, int]:
    """Return the keys that these samples ask for, with their records' sizes. `at_hand` only saves time."""
    results = _Counting(probed.recorder.results.store, at_hand)
    with reading(probed.recorder, results) as reader:
        reader.read(indices, f"probe {draw}")
    return results.sizes


def name_of(probed: Probed) -> str:
    """Return a name on which processes agree if their datasets load the same, whatever follows."""
    source = probed.recorder.source
    indices = spread(len(source), _NAMING_PROBES)
    always = set.intersection(*(set(wanted(probed, indices, draw=draw)) for draw in range(_NAMING_DRAWS)))
    return hash_of([manifest_name(source), sorted(always)])
