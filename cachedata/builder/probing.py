"""Chooses the samples to probe, and compares samples with what a store holds for them."""

import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch

from ..errors import CacheError, Damaged
from ..introspect.objects import users_functions
from ..records.extents import Extents
from ..records.layout import Record, Store
from ..records.transcode import with_raw_images
from ..runtime.log import ignoring_errors
from ..tracing.capture import Capture, Uncut
from ..tracing.plan import Plan
from ..tracing.planner import Planner

#: With on_error="skip", this many failed probes and no good one mean that the fault is not the samples'.
_MOST_FAILURES = 100
_RECHECKED = 600
_READS_FOR_A_SITE = 8


def spread(count: int, wanted: int) -> list[int]:
    """Return the first and last index and a scatter of others. Even strides could hit one sort of sample."""
    if count <= wanted:
        return list(range(count))
    return sorted([0, count - 1, *random.Random(count).sample(range(1, count - 1), wanted - 2)])


def to_recheck(count: int) -> list[int]:
    """Return the samples to read twice. They miss what one in a hundred does once in 400 builds or less."""
    return spread(count, max(_RECHECKED, count // 200))


def probe(planner: Planner, skip: bool, wanted: int | None = None, unreadable: Collection[int] = ()) -> None:
    """Probe until the planner has seen `wanted` samples: by default, enough for a build."""
    count = len(planner.sites.dataset)
    # Without code of the user's there is little to find out, and a short build would feel each probe.
    fewest = 4 if any(users_functions([planner.sites.dataset])) else 2
    wanted = wanted or min(max(count // 512, fewest), 8)
    spare = random.Random(count).sample(range(count), min(count, 2 * _MOST_FAILURES)) if skip else []
    errors: list[CacheError] = []
    for index in dict.fromkeys(chain(spread(count, wanted), spare)):
        if len(planner.probes) >= wanted or len(errors) == _MOST_FAILURES:
            break
        if index not in unreadable:
            errors += probe_these(planner, [index], skip)
    if count and not planner.probes:
        if unreadable:
            return probe(planner, skip, wanted)
        first = str(errors[0]).rpartition("\n")[0]
        raise CacheError(
            f"All {len(errors)} samples that were tried failed, so none are skipped. The first: {first}",
            "Correct the dataset or its transform.",
        ) from errors[0].__cause__


def probe_these(planner: Planner, indices: Iterable[int], skip: bool) -> list[CacheError]:
    """Probe the samples. With `skip`, return their errors instead of raising them."""
    errors = []
    for index in indices:
        try:
            planner.probe(index)
        except CacheError as error:
            if not skip:
                raise
            errors.append(error)
    return errors


def probe_uncut_sites(planner: Planner, plan: Plan, skip: bool) -> None:
    """Probe a sample for each transform that the plan lacks, as far as a scatter of samples finds them."""
    sites, found = planner.sites, dict[int, int]()
    capture = Capture(sites, plan, planner.monitor, careful=True)
    with planner.monitor.fork_rng(0):
        for index in spread(len(sites.dataset), _READS_FOR_A_SITE * len(set(sites.in_use) - set(plan)) + 2):
            with ignoring_errors("looking for transforms that no probe calls"):  # The build reports these.
                try:
                    capture.exact(index, planner.files)
                except Uncut as failure:
                    found.setdefault(failure.called, index)
    probe_these(planner, found.values(), skip)


def stored_record(store: Store, position: int) -> Record:
    """Return a sample's record as the dataset made it, with no image encoded."""
    rows = store.rows(np.array([position]))
    try:
        return with_raw_images(next(Extents(rows.schema).records(rows)))
    except Damaged:
        raise rows.damaged(rows.starts[0]) from None


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch to one thread, as it is in a build's workers."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(threads)


def on_one_thread(planner: Planner, plan: Plan, index: int) -> Record | None:
    """Return the record as a worker makes it, or None. A large sum's last bit depends on the threads."""
    with one_thread(), ignoring_errors("reading a sample on one thread"):
        return recompute(planner, plan, index)
    return None


def recompute(planner: Planner, plan: Plan, index: int) -> Record:
    """Make a sample's record again. Raises CutFails, or what the dataset raises."""
    with planner.monitor.fork_rng(0):
        return Capture(planner.sites, plan, planner.monitor, careful=True).record(index, planner.files)
