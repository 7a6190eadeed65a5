"""The cache in memory. The first rank of a machine fills it, and all of them read it and add to it."""

import os
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...recording.results import Results
from ...records.transcode import with_raw_images
from ...runtime import machine
from ...runtime.hashing import hash_of
from ...runtime.platform import limits
from ...runtime.platform.rendezvous import IS_AVAILABLE, Host, claim, meet, run_id
from ...runtime.progress import say
from ...storage.keyed import KeyedStore
from ...storage.manifest import Manifest
from ..budget import MemoryBudget
from ..options import Options, Skipped
from .fill import fill
from .mix import describe_mix, keep_encoding, would_fit_raw
from .reading import Probed, name_of

ENTRIES_A_SAMPLE = 4
#: Builds longer than this, in seconds, borrow the cores of the ranks that wait.
_LONG = 1.0
#: The stores that this process offers to other ranks, by name.
_offered: weakref.WeakValueDictionary[str, KeyedStore] = weakref.WeakValueDictionary()


class Loads(NamedTuple):
    """A cache, and how it came about."""

    results: Results
    skipped: list[Skipped]
    #: Whether it was there already.
    found: bool = False
    #: Those of a cache on disk.
    folder: Path | None = None
    manifest: Manifest | None = None


def memory_store(samples: int, max_bytes: int | None, shared_by_ranks: bool = False) -> KeyedStore:
    budget = MemoryBudget(shared_by_ranks)
    capacity = budget.limit if max_bytes is None else min(max_bytes, budget.room_now())
    return KeyedStore.create(capacity, ENTRIES_A_SAMPLE * samples, budget.floor)


def taken_over(probed: Probed, results: Results, options: Options) -> Loads:
    """Use a cache that is filled. Which samples fail depends on the dataset's code, so that is tried anew."""
    keep_encoding(results, options)
    return Loads(results, fill(probed, results, options).skipped if options.skip else [], found=True)


def build_in_memory(probed: Probed, options: Options) -> Loads:
    if not (IS_AVAILABLE and machine.may_have_neighbours()):
        return _build(probed, options)
    asked = len(probed.recorder.source), options.max_bytes, options.compression
    name = hash_of([run_id(), "loads", name_of(probed), *asked])
    if store := _offered.get(name):
        return taken_over(probed, Results(store), options)
    waiting = "waiting for another rank on this machine that is building the cache"
    met = meet(name, cache(partial(say, waiting)))
    if isinstance(met, Host):
        loads = _build_for_all(probed, options, met)
        _offered[name] = loads.results.store
        return loads
    return taken_over(probed, Results(KeyedStore(*met)), options) if met else _build(probed, options)


def _build(probed: Probed, options: Options, shared_by_ranks: bool = False) -> Loads:
    samples = len(probed.recorder.source)
    results = Results(store := memory_store(samples, options.max_bytes, shared_by_ranks))
    filled = fill(probed, results, options, store.capacity)
    if would_fit_raw(store, options, min(store.capacity, limits.free_memory() - store.spared)):
        results.store = KeyedStore.create(store.capacity, ENTRIES_A_SAMPLE * samples, store.spared)
        for at, key in store.listing():
            results.store.put(key, with_raw_images(store.entry(at).record()))
    fitted = None if store.capacity == options.max_bytes else store.capacity
    if line := describe_mix(options, fitted, results.store.encoded, samples - filled.covered):
        say(line)
    return Loads(keep_encoding(results, options), filled.skipped)


def _build_for_all(probed: Probed, options: Options, host: Host) -> Loads:
    with ExitStack() as unless_served:
        unless_served.callback(host.close)
        with ExitStack() as building:
            is_long = probed.seconds * len(probed.recorder.source) > _LONG
            if is_long and options.num_workers is None and (cores := claim(hash_of([run_id(), "cores"]))):
                building.callback(cores.close)
                options = replace(options, num_workers=limits.all_cores())
            loads = _build(probed, options, shared_by_ranks=True)
        host.serve([os.dup(loads.results.store.fileno())])
        weakref.finalize(loads.results.store, host.close)
        unless_served.pop_all()
        return loads
