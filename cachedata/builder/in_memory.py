"""Builds a cache in memory, once for all ranks of a machine: the first builds it, and the others map it."""

import gc
import math
import os
import pickle
import random
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..runtime import machine
from ..runtime.hashing import hash_of
from ..runtime.log import ignoring_errors, log_ignored
from ..runtime.platform import limits
from ..runtime.platform.files import anonymous_file, reopen, write_at
from ..runtime.platform.rendezvous import IS_AVAILABLE, Host, claim, meet, run_id
from ..runtime.progress import say
from ..storage.memory import MemoryStore
from ..storage.sources import SourceFiles
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .build import build, origins_of
from .fingerprint.recipe import Fingerprint
from .fingerprint.source_watch import SourceWatch
from .memory_fill import fill_memory
from .options import BuildResult, Options, Skipped
from .probing import on_one_thread, probe, probe_these, recompute, stored_record
from .reuse import MOST_READS, RECHECK_SECONDS

#: Builds longer than this, in seconds, borrow the cores of the ranks that wait.
_LONG = 1.0
#: Wrapping a dataset again builds it again, as in one process. So each living store has a name of its own.
_stores: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class _Offer(NamedTuple):
    """All that a rank needs to take over a store, and to check that it would have built the same."""

    details: tuple[Any, ...]
    skipped: list[Skipped]
    hints: dict[str, Any]
    recipe: str
    sources: SourceFiles | None
    end: int | None
    encoded: int
    fitted: int | None


def build_in_memory(planner: Planner, options: Options) -> BuildResult:
    """Return a memory cache. Raises CacheError if a sample fails."""
    fingerprint = None
    if IS_AVAILABLE and machine.may_have_neighbours():
        with ignoring_errors("fingerprinting the dataset"):  # Then nothing shows that ranks have the same.
            fingerprint = Fingerprint(planner.sites)
    watch = SourceWatch(planner.sites, absolute=False)
    with watch.watching(), planner.watching(watch):
        if fingerprint:
            return _build_shared(planner, options, fingerprint, watch)
        return build(planner, options, partial(fill_memory, planner, options, watch, False))


def _build_shared(
    planner: Planner, options: Options, fingerprint: Fingerprint, watch: SourceWatch
) -> BuildResult:
    """Build the cache for all ranks, or take over another's. A rank that is in doubt builds its own."""
    name = _store_name(planner, options, fingerprint)
    waiting = "waiting for another rank on this machine that is building the cache"
    met = meet(name, cache(partial(say, waiting)))
    built = None
    if isinstance(met, Host):
        built = _build_for_all(planner, options, fingerprint, watch, met)
    elif met and not (built := _taken_over(planner, options, fingerprint, *met)):
        say("another rank's cache does not match what this one reads, so it builds its own")
    built = built or build(planner, options, partial(fill_memory, planner, options, watch, False))
    _stores[name] = built.store
    return built


def _store_name(planner: Planner, options: Options, fingerprint: Fingerprint) -> str:
    probe(planner, options.skip)
    plan = planner.plan()
    with ignoring_errors("finding the dataset's scratch attributes"):  # The recipe only matches less often.
        fingerprint.leave_out_scratch()
    asked = options.skip, options.max_bytes, options.compression
    wanted = hash_of([run_id(), *asked, _recipe(planner, fingerprint, plan)])
    if any(name.startswith(wanted) for name in _stores):
        gc.collect()  # Ranks must agree on which stores live, whenever their collectors last ran.
    return next(name for name in (f"{wanted}-{n}" for n in count(1)) if name not in _stores)


def _recipe(planner: Planner, fingerprint: Fingerprint, plan: Plan) -> str:
    cuts = [(site, cut.at, cut.joint, bool(cut.live)) for site, cut in sorted(plan.items())]
    return hash_of(
        [fingerprint.parts(plan, planner.wary), cuts, planner.sites.short_side, planner.sites.quality]
    )


def _build_for_all(
    planner: Planner, options: Options, fingerprint: Fingerprint, watch: SourceWatch, host: Host
) -> BuildResult:
    with ExitStack() as unless_served:
        unless_served.callback(host.close)
        for file in fingerprint.files(planner.unproved_plan(), planner.wary):
            watch.note(file)
        with ExitStack() as building:
            long = planner.seconds_per_record * len(planner.sites.dataset) > _LONG
            # Ranks with different datasets build side by side, and only one of them may take all cores.
            if long and options.num_workers is None and (cores := claim(hash_of([run_id(), "cores"]))):
                building.callback(cores.close)
                options = replace(options, num_workers=limits.all_cores())
            built = build(planner, options, partial(fill_memory, planner, options, watch, True))
        store = built.store
        assert isinstance(store, MemoryStore)
        recipe, hints = _recipe(planner, fingerprint, built.plan), planner.hints(planner.probes)
        offer = _Offer(
            store.details, built.skipped, hints, recipe, built.sources, built.end, built.encoded, built.fitted
        )
        try:
            message = pickle.dumps(offer)
        except Exception:  # The samples have a local class.
            log_ignored("offering the cache to other ranks")
            return built
        with anonymous_file("cachedata-offer") as note:
            write_at(note.fileno(), message, 0)
            host.serve([os.dup(store.fileno()), os.dup(note.fileno())])
        weakref.finalize(store, host.close)
        unless_served.pop_all()
        return built


def _taken_over(
    planner: Planner, options: Options, fingerprint: Fingerprint, data: int, note: int
) -> BuildResult | None:
    with ExitStack() as files:
        files.callback(os.close, data)
        files.callback(os.close, note)
        try:
            # Opened anew, since all ranks share the position of the descriptor that they were sent.
            with reopen(note) as file:
                offer: _Offer = pickle.load(file)
        except Exception:  # The samples have a class that this rank lacks.
            log_ignored("reading another rank's offer")
            return None
        store = MemoryStore(os.dup(data), *offer.details)
    planner.adopt(offer.hints)
    probe_these(planner, offer.hints["probes"], options.skip)
    built = BuildResult(
        planner.plan(), store, offer.skipped, False, offer.end, offer.sources, offer.encoded, offer.fitted
    )
    if _recipe(planner, fingerprint, built.plan) != offer.recipe:
        return None
    if offer.sources and offer.sources.first_changed(math.inf):
        return None
    return built if built.plan.freezes_randomness or _reads_the_same(planner, built) else None


def _reads_the_same(planner: Planner, built: BuildResult) -> bool:
    """Compare samples with the store: a dataset may depend on its rank, which no fingerprint shows."""
    origins = origins_of(planner, built)
    positions = np.flatnonzero(np.isin(origins, planner.probes)).tolist()
    if len(positions) != sum(map(built.covers, planner.probes)):
        return False
    others = random.Random(machine.rank()).sample(range(len(origins)), min(len(origins), MOST_READS))
    deadline = time.perf_counter() + RECHECK_SECONDS
    for position in dict.fromkeys(positions + others):
        index, stored = int(origins[position]), stored_record(built.store, position)
        if index not in planner.records and time.perf_counter() > deadline:
            break
        record = planner.records.get(index)
        with ignoring_errors("rechecking another rank's cache"):  # Its own build will report that.
            record = record or recompute(planner, built.plan, index)
        if stored != record and stored != on_one_thread(planner, built.plan, index):
            return False
    return True
