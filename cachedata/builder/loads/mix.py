"""Chooses which loaded JPEGs stay raw and which are encoded, and says what came of it.

Nothing shows beforehand what a dataset will load. So a build spends its room at an even pace over the
samples, and encodes whenever it is ahead.
"""

import math
import mmap

from ...recording.results import Results
from ...storage.keyed import KeyedStore
from ..mix import RESERVE, describe_fit
from ..options import Options
from .reading import Probed

#: This share of the room may be spent at once, so that a large first image is not encoded for nothing.
_HEAD_START = 0.01


def may_encode(probed: Probed, options: Options, store: KeyedStore) -> bool:
    is_tight = probed.has_jpegs and probed.nbytes * len(probed.recorder.source) > store.capacity / 4 > 0
    return options.compression == "jpeg" or (options.compression is None and is_tight)


def keep_encoding(results: Results, options: Options) -> Results:
    """Have what is loaded from now on encoded, if that was asked for or the room is short."""
    results.raw_until = 0 if options.compression == "jpeg" or results.store.encoded else math.inf
    return results


def would_fit_raw(store: KeyedStore, options: Options, room: float) -> bool:
    """Return whether images were encoded in vain, as when a dataset is much longer than its data."""
    return (
        options.compression is None and store.encoded > 0 and not store.refused and store.raw_nbytes <= room
    )


class Pace:
    """Gives each of `samples` its part of the room, in all workers that are forked later."""

    def __init__(self, results: Results, room: int, samples: int) -> None:
        self._results, self._room, self._samples = results, (1 - RESERVE) * room, samples
        # Without a lock, a sample may go uncounted. That only leaves its part unspent.
        self._begun = memoryview(mmap.mmap(-1, 8)).cast("q")

    def begin_sample(self) -> None:
        self._begun[0] += 1
        self._results.raw_until = self._room * min(_HEAD_START + self._begun[0] / self._samples, 1)


def describe_mix(options: Options, fitted: int | None, encoded: int, uncovered: int) -> str | None:
    """Return one line on how the loads are kept, unless that is just as was asked."""
    if not uncovered and options.compression == "jpeg":
        return None if encoded else "nothing is kept encoded, since no JPEG is cached as it was decoded"
    kinds = [f"{encoded:,} loaded images are stored as JPEG"] if encoded else []
    if uncovered:
        kinds.append(f"about {uncovered:,} samples are read from the source in each epoch")
    return describe_fit(options, fitted, " and ".join(kinds), bool(uncovered)) if kinds else None
