"""From a dataset to a plan and a full store: probe, estimate, fill, audit, and start over on a surprise."""

import pickle
import random
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch

from .. import machine
from ..processes import can_fork
from ..split.capture import KEEPS_RESULTS, Capture
from ..split.detect import forgetting_new_generators
from ..split.placeholder import ResultUsed
from ..split.plan import Plan, Unsplittable
from ..split.planner import MOVE_RANDOMNESS, Planner
from ..store.layout import Form, Record, Store
from ..store.memory import INDEX_BYTES
from .budget import Budget
from .fill import Surprise, fill

_MOST_ATTEMPTS = 8
#: Builds shorter than this, in seconds, would spend longer on starting workers.
_WORTH_FORKING = 0.1
_CHUNK_SECONDS = 0.05


def build(dataset: Any, num_workers: int | None, progress: bool) -> tuple[Plan, Store]:
    """Raises Unsplittable if no cut is safe, and CacheError if a sample fails or the cache will not fit."""
    with forgetting_new_generators([dataset]), closing(Planner(dataset)) as planner:
        try:
            return _build(planner, num_workers, progress)
        except ResultUsed:
            raise Unsplittable(KEEPS_RESULTS, "Remove that memo: the cache takes its place.") from None


def _build(planner: Planner, num_workers: int | None, progress: bool) -> tuple[Plan, Store]:
    count = len(planner.sites.dataset)
    for index in _spread(count, min(max(count // 64, 4), 8)):
        planner.probe(index)
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        plan, budget = planner.plan(), Budget()
        budget.require(_estimate(planner, plan, budget), count)
        workers = _worker_count(planner, num_workers)
        chunk = max(1, min(int(_CHUNK_SECONDS / planner.seconds_per_record), count // (8 * max(workers, 1))))
        try:
            store = fill(planner, plan, workers, chunk, budget, progress)
            return _audit(planner, plan, store), store
        except Surprise as surprise:
            # A probe either explains the surprise, or raises the sample's own error with its traceback.
            if surprise.index is not None and planner.probe(surprise.index) and attempt < _MOST_ATTEMPTS:
                continue
            if surprise.error:
                raise surprise.error from surprise.__cause__
            cause = surprise.cause
            if planner.wary:
                break
            planner.wary = True
    raise Unsplittable(cause, MOVE_RANDOMNESS)


def _spread(count: int, wanted: int) -> list[int]:
    """The first and last sample and a scatter of others; even strides could all hit one sort of sample."""
    if count <= wanted:
        return list(range(count))
    return sorted([0, count - 1, *random.Random(count).sample(range(1, count - 1), wanted - 2)])


def _estimate(planner: Planner, plan: Plan, budget: Budget) -> float:
    count = len(planner.sites.dataset)
    sizes = [len(record.data) for record in planner.records.values()] or [0]
    if len(set(sizes)) > 1 and budget.limit / 4 < np.mean(sizes) * count < budget.limit * 4:
        capture = Capture(planner.sites, plan, planner.watch, careful=True)
        with planner.watch.borrowed(0):
            for index in _spread(count, 64):  # Too close to call from a few probes.
                with suppress(Exception):  # The build reports these.
                    sizes.append(len(capture.record(index).data))
    return (float(np.mean(sizes)) + INDEX_BYTES) * count


def _worker_count(planner: Planner, asked: int | None) -> int:
    count = len(planner.sites.dataset)
    try:
        pickle.dumps([record.form for record in planner.records.values()])
    except Exception:  # The samples have a local class, of which workers could not tell us.
        return 0
    if not can_fork():
        return 0
    if asked is not None:
        return min(asked, count)
    cores = min(machine.cores(), count)
    return cores if cores > 1 and planner.seconds_per_record * count > _WORTH_FORKING else 0


def _first_difference(planner: Planner, plan: Plan, store: Store) -> int | None:
    """A probe for which something else was stored than it gave at first."""
    if any(cut.frozen for cut in plan.values()):
        return None
    for index, record in planner.records.items():
        rows = store.rows(np.array([index]))
        stored = Record(rows.form, rows.data[rows.starts[0] :][: len(record.data)].tobytes())
        if stored != record and stored != _on_one_thread(planner, plan, index, record):
            return index
    return None


def _on_one_thread(planner: Planner, plan: Plan, index: int, first: Record) -> Record | None:
    """The record as a worker makes it: the last bit of a large sum depends on torch's thread count."""
    capture, threads = Capture(planner.sites, plan, planner.watch, careful=True), torch.get_num_threads()
    with planner.watch.borrowed(0), suppress(Exception):
        if capture.record(index) == first:
            try:
                torch.set_num_threads(1)
                return capture.record(index)
            finally:
                torch.set_num_threads(threads)
    return None


def _audit(planner: Planner, plan: Plan, store: Store) -> Plan:
    """Checks what was stored against the probes, and proves each sequence of calls that no probe made."""
    if (index := _first_difference(planner, plan, store)) is not None:
        raise Surprise(None, f"sample {index} differs from one read to the next")
    proved = {_calls(record.form) for record in planner.records.values()}
    unproved = {_calls(form): number for number, form in enumerate(store.forms) if _calls(form) not in proved}
    if not unproved:
        return plan
    form_ids = store.form_ids(np.arange(len(planner.sites.dataset)))
    for number in unproved.values():
        planner.probe(int(np.argmax(form_ids == number)))
    revised = planner.plan()
    if {site: cut.at for site, cut in revised.items()} != {site: cut.at for site, cut in plan.items()}:
        raise Surprise(None, "its samples call their transforms in different ways")
    return revised


def _calls(form: Form) -> tuple[int, ...]:
    return tuple(call.meta for call in form.children[:-1])
