"""From a dataset to a plan and a full store: probe, fill, audit, and start over on a surprise."""

import pickle
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np

from .. import machine
from ..processes import can_fork
from ..split.capture import KEEPS_RESULTS
from ..split.detect import forgetting_new_generators
from ..split.placeholder import ResultUsed
from ..split.plan import Plan, Unsplittable
from ..split.planner import MOVE_RANDOMNESS, Planner
from ..store.layout import Form
from .options import Built, Options
from .probing import on_one_thread, probe, recompute, stored_record
from .reading import Surprise

_MOST_ATTEMPTS = 8
#: Builds shorter than this, in seconds, would spend longer on starting workers.
_WORTH_FORKING = 0.1


@contextmanager
def planning(dataset: Any) -> Iterator[Planner]:
    """Raises Unsplittable if no cut is safe."""
    with forgetting_new_generators([dataset]), closing(Planner(dataset)) as planner:
        try:
            yield planner
        except ResultUsed:
            raise Unsplittable(KEEPS_RESULTS, "Remove that memo: the cache takes its place.") from None


def build(
    planner: Planner,
    options: Options,
    fill_store: Callable[[Plan, int], Built],
    discard: Callable[[], None] = lambda: None,
) -> Built:
    """`fill_store` takes a plan and a number of workers. `discard` forgets records that proved wrong."""
    probe(planner, options.skip)
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        plan = planner.plan()
        try:
            return _audit(planner, fill_store(plan, _worker_count(planner, options.num_workers)))
        except Surprise as surprise:
            # A probe either explains the surprise, or raises the sample's own error with its traceback.
            if surprise.index is not None and planner.probe(surprise.index) and attempt < _MOST_ATTEMPTS:
                continue
            if surprise.error:
                raise surprise.error from surprise.__cause__
            cause = surprise.cause
            discard()
            if planner.wary:
                break
            planner.wary = True
    raise Unsplittable(cause, MOVE_RANDOMNESS)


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


def first_difference(planner: Planner, built: Built) -> int | None:
    """A probe for which something else was stored than it gave at first."""
    skipped = [entry.index for entry in built.skipped]
    for index, record in planner.records.items():
        before = bisect_left(skipped, index)
        if skipped[before : before + 1] == [index]:
            continue
        if (stored := stored_record(built.store, index - before)) == record:
            continue
        with suppress(Exception):
            if recompute(planner, built.plan, index) == record and stored == on_one_thread(
                planner, built.plan, index
            ):
                continue
        return index
    return None


def _audit(planner: Planner, built: Built) -> Built:
    """Checks what was stored against the probes, and proves each sequence of calls that no probe made."""
    plan, store = built.plan, built.store
    if (
        not any(cut.frozen for cut in plan.values())
        and (index := first_difference(planner, built)) is not None
    ):
        raise Surprise(None, f"sample {index} differs from one read to the next")
    proved = {_calls(record.form) for record in planner.records.values()}
    unproved = {_calls(form): number for number, form in enumerate(store.forms) if _calls(form) not in proved}
    if not unproved:
        return built
    origins = np.delete(np.arange(len(planner.sites.dataset)), [entry.index for entry in built.skipped])
    form_ids = store.form_ids(np.arange(len(origins)))
    for number in unproved.values():
        planner.probe(int(origins[np.argmax(form_ids == number)]))
    revised = planner.plan()
    if {site: cut.at for site, cut in revised.items()} != {site: cut.at for site, cut in plan.items()}:
        raise Surprise(None, "its samples call their transforms in different ways")
    return built._replace(plan=revised)


def _calls(form: Form) -> tuple[int, ...]:
    return tuple(call.meta for call in form.children[:-1])
