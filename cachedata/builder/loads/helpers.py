"""Helper processes for a long fill on systems that cannot fork.

They read the samples that come next, and offer what those load. This process still reads every sample, and
takes an offer only under a key that it has worked out itself. So a helper that sees the dataset in another
way wastes its time, and does no harm.
"""

import math
import pickle
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from typing import Any

import torch

from ...introspect.handles import first_handle
from ...recording.recorder import Recorder
from ...recording.results import Results
from ...records.layout import Record
from ...runtime import pickling
from ...runtime.log import ignoring_errors
from ...storage.keyed import Entry, KeyedStore
from .. import spawning
from ..replica import Settings
from .reading import SampleReader, reading

#: For so many seconds this process reads alone, to see how long the rest will take.
_TRIAL = 0.5
_MOST_IN_AN_ANSWER, _ENTRIES = 256 << 20, 4096

#: In a helper: its reader and what that writes to.
_reader: SampleReader
_made: "_Made"
_open = ExitStack()


@dataclass
class _Wishes:
    """It goes to a helper with each span, as it is at that moment."""

    encodes: bool


class Offered(Results):
    """Other results, to which an offer is added when a sample asks for it."""

    def __init__(self, results: Results, helpers: int) -> None:
        self._results, self._helpers = results, helpers
        self._offers: dict[bytes, Record] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def _entry(self, key: bytes) -> Entry | None:
        if (entry := self._results._entry(key)) is None and (record := self._offers.pop(key, None)):
            self._add(key, record)
            return self._results._entry(key)
        return entry

    def _add(self, key: bytes, record: Record) -> None:
        self._results._add(key, record)

    def helped(
        self, recorder: Recorder, spans: Iterator[range], patience: float
    ) -> Generator[range, None, None]:
        """Yield the spans of the first pass, each once its offers are here or no helper has taken it."""
        start, length = time.perf_counter(), len(recorder.source)
        for span in spans:
            yield span
            seconds = time.perf_counter() - start
            if seconds >= _TRIAL and spawning.is_worth_helpers(seconds * (length / span.stop - 1)):
                break
        else:
            return
        if (setup := self._setup(recorder)) is None:
            yield from spans
            return
        (spans, ahead), wishes, largest = tee(spans), _Wishes(self.store.nbytes >= self.raw_until), 0
        read = partial(_read, wishes)
        with closing(spawning.Helpers(self._helpers, (_prepare, setup), read, ahead, patience)) as pool:
            for span in spans:
                is_encoded, offers = pool.take(span) or (True, {})
                nbytes = 0 if is_encoded else sum(len(record.data) for record in offers.values())
                self._offers = offers if is_encoded or self.store.nbytes + nbytes <= self.raw_until else {}
                largest = max(largest, nbytes)
                wishes.encodes = self.store.nbytes + largest * self._helpers >= self.raw_until
                yield span
        self._offers = {}

    def _setup(self, recorder: Recorder) -> bytes | None:
        with ignoring_errors("preparing the dataset for helper processes"):
            if first_handle([recorder.source]) is None:
                packed = pickling.dumps_for_cluster(replace(recorder, results=None))  # type: ignore[arg-type]
                return pickle.dumps((packed, Settings.current(), self.created_ns))
        return None


class _Made(Results):
    """A helper's results for one span."""

    def __init__(self, created_ns: int) -> None:
        super().__init__(KeyedStore.create(_MOST_IN_AN_ANSWER, _ENTRIES))
        self.created_ns = created_ns
        # They are not offered: the driver opens each file itself, and so learns its sources.
        self._digests = Results(KeyedStore.create(_MOST_IN_AN_ANSWER, _ENTRIES))
        self._sent: set[bytes] = set()

    @property
    def digests(self) -> Results:
        return self._digests

    def take(self) -> dict[bytes, Record]:
        """Return what has not been offered before."""
        store = self.store
        new = {key: store.entry(at).record() for at, key in store.listing() if key not in self._sent}
        self._sent.update(new)
        self.store = KeyedStore.create(_MOST_IN_AN_ANSWER, _ENTRIES)
        return new


def _prepare(setup: bytes) -> bytes:
    def prepare() -> None:
        global _reader, _made
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        packed, settings, created_ns = pickle.loads(setup)
        settings.apply()
        _made = _Made(created_ns)
        _reader = _open.enter_context(reading(pickle.loads(packed), _made))

    return spawning.answer(prepare, repr)


def _read(wishes: _Wishes, span: range) -> bytes:
    def read() -> tuple[bool, dict[bytes, Record]]:
        _made.raw_until = 0 if wishes.encodes else math.inf
        _reader.read(span, 0)
        return wishes.encodes, _made.take()

    return spawning.answer(read)
