"""Captures every sample into a store, and keeps watching for what the probes missed."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ..errors import CacheError
from ..naming import sample_error
from ..processes import Failure, Workers, WorkersLost
from ..split.capture import Capture, CutFails
from ..split.entropy import counted_by
from ..split.plan import Plan
from ..split.planner import Planner
from ..store.layout import Form, Record
from ..store.memory import INDEX_BYTES, MemoryStore, MemoryWriter
from .budget import Budget
from .progress import progress_bar

_WRITE_SIZE = 1 << 18


class Surprise(Exception):
    """A sample did something that no probe did. `index` is None if it would not do it again."""

    def __init__(self, index: int | None, cause: str, error: CacheError | None = None) -> None:
        super().__init__(index, cause, error)
        self.index, self.cause, self.error = index, cause, error


class _Filled(NamedTuple):
    span: range
    starts: np.ndarray
    forms: list[Form]
    form_ids: np.ndarray
    nbytes: int


class _Filler:
    """Captures a span of samples, and writes them straight into the store."""

    def __init__(self, planner: Planner, plan: Plan, writer: MemoryWriter, careful: bool) -> None:
        self._capture = Capture(planner.sites, plan, planner.watch, careful)
        self._dataset = planner.sites.dataset
        self._watch = planner.watch
        self._writer = writer

    def __call__(self, span: range) -> _Filled:
        with counted_by(self._watch):
            return self._fill(span)

    def _fill(self, span: range) -> _Filled:
        before = self._watch.snapshot()
        starts, form_ids = np.empty(len(span), np.int64), np.empty(len(span), np.int32)
        forms: dict[Form, int] = {}
        pending: list[bytes] = []
        size = total = 0
        for row, index in enumerate(span):
            form, data = self._record(index)
            starts[row], form_ids[row] = size, forms.setdefault(form, len(forms))
            pending.append(data)
            size += len(data)
            if size >= _WRITE_SIZE or index == span[-1]:
                starts[row + 1 - len(pending) : row + 1] += self._writer.append(b"".join(pending))
                pending, size, total = [], 0, total + size
        if self._watch.snapshot() != before:
            raise Surprise(self._first_to_draw(span), "it drew random numbers during the build")
        return _Filled(span, starts, list(forms), form_ids, total)

    def _record(self, index: int) -> Record:
        try:
            return self._capture.record(index)
        except CutFails as failure:
            raise Surprise(index, str(failure)) from None
        except Exception as error:
            named = sample_error(self._dataset, index, self._capture.blame(error), error)
            raise Surprise(index, str(error), named) from error

    def _first_to_draw(self, span: range) -> int | None:
        for index in span:
            before = self._watch.snapshot()
            self._record(index)
            if self._watch.snapshot() != before:
                return index
        return None


def fill(
    planner: Planner, plan: Plan, workers: int, chunk: int, budget: Budget, progress: bool
) -> MemoryStore:
    """Raises Surprise if the plan turns out not to hold."""
    count = len(planner.sites.dataset)
    spans = (range(start, min(start + chunk, count)) for start in range(0, count, chunk))
    starts, form_ids = np.empty(count, np.int64), np.empty(count, np.int32)
    forms: dict[Form, int] = {}
    done = nbytes = 0
    planner.sites.release()
    with closing(MemoryWriter()) as writer, progress_bar(count, progress) as bar:
        filler = _Filler(planner, plan, writer, careful=not workers)
        results = _in_workers(filler, spans, workers) if workers else _in_process(filler, spans, planner)
        with closing(results):
            for filled in results:
                numbers = np.array([forms.setdefault(form, len(forms)) for form in filled.forms])
                starts[filled.span.start : filled.span.stop] = filled.starts
                form_ids[filled.span.start : filled.span.stop] = numbers[filled.form_ids]
                done, nbytes = (
                    done + len(filled.span),
                    nbytes + filled.nbytes + INDEX_BYTES * len(filled.span),
                )
                if nbytes > budget.limit:  # The estimate was too low.
                    budget.require(nbytes * count / done, count)
                bar.update(len(filled.span))
        return writer.publish(forms, starts, form_ids)


def _in_process(filler: _Filler, spans: Iterator[range], planner: Planner) -> Generator[_Filled, None, None]:
    with planner.watch.borrowed(0):
        yield from map(filler, spans)


def _in_workers(filler: _Filler, spans: Iterator[range], count: int) -> Generator[_Filled, None, None]:
    options = {"num_workers": count, "multiprocessing_context": "fork", "in_order": False}
    with closing(Workers(filler, None, **options)) as workers:
        try:
            workers.start(spans, seed=0)
            for _, result in iter(workers.receive, None):
                if isinstance(result, Failure):
                    raise result.rebuilt()
                yield result
        except WorkersLost as error:
            raise CacheError(
                f"A worker was lost while building the cache: {error}\n"
                "It crashed or ran out of memory. Pass num_workers=0 to build in this process and see why."
            ) from error
