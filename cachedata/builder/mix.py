"""Under a budget, chooses which samples stay raw and which are encoded, and says what came of it."""

import math
from typing import NamedTuple

import numpy as np

from ..records.encoded import image_nodes
from ..runtime.sizes import format_bytes
from ..storage.backends.protocol import ENTRY_BYTES
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .estimate import Estimate, estimate, smaller_side
from .options import BuildResult, Options

#: The share of a budget that is kept for large samples near the end. One that is left out slows all batches.
RESERVE = 0.02


def may_mix(planner: Planner, options: Options) -> bool:
    """Return whether it is left to the build to encode, and there are images that it might."""
    has_images = any(next(image_nodes(record.schema), None) for record in planner.records.values())
    return options.compression is None and has_images


def has_jpegs(encoded: Estimate) -> bool:
    return bool((encoded.sizes[:, 0] < encoded.sizes[:, 1]).any())


def stays_raw(encoded: float, raw: float, raw_from: float) -> bool:
    """`raw_from` is a share of the raw size. Images that shrink least also take longest to decode."""
    return encoded == raw or encoded / raw >= raw_from


def raw_from(sizes: np.ndarray, spare: float) -> float:
    """Return the lowest share at which samples can stay raw, for `spare` bytes more than all encoded.

    `sizes` is [sample, 2]: encoded and raw.
    """
    shares = sizes[:, 0] / sizes[:, 1]
    order = np.argsort(-shares)
    fitting = int(np.searchsorted((sizes[:, 1] - sizes[:, 0])[order].cumsum(), spare, "right"))
    return 0.0 if fitting == len(order) else math.nextafter(shares[order[fitting]], math.inf)


class Steering:
    """Spends a budget in one pass. It knows the samples to come by an estimate, and corrects as it goes."""

    def __init__(self, encoded: Estimate, max_bytes: int) -> None:
        self._estimate, self._reserve = encoded, RESERVE * max_bytes
        #: The bytes for a sample, if none stays raw.
        self.least = encoded.mean

    def choose(self, sizes: list[tuple[int, int]], room: int, later: int) -> list[bool]:
        """Return which of these stay raw. `later` samples follow them, and all have `room`."""
        mean, known = self._estimate
        doubt = min(self._reserve, later * mean) + 3 * known[:, 0].std() * math.sqrt(later)
        spare = room - sum(encoded for encoded, _ in sizes) - later * mean - doubt
        share = raw_from(known, spare * len(known) / (len(sizes) + later))
        chosen = []
        for encoded, raw in sizes:
            chosen.append(stays_raw(encoded, raw, share) and raw - encoded <= spare)
            spare -= chosen[-1] * (raw - encoded)
        return chosen


class Forecast(NamedTuple):
    nbytes: int
    #: Counts of samples.
    encoded: int
    computed: int


def forecast(planner: Planner, plan: Plan, options: Options) -> Forecast:
    """Return what a build would store, given the room."""
    count, limit = len(planner.sites.dataset), options.max_bytes
    sizes, share = estimate(planner, plan, None, ENTRY_BYTES, options.compression), 1.0
    nbytes, encodes = sizes.mean * count, options.compression == "jpeg"
    if limit is not None and nbytes > limit and may_mix(planner, options):
        sizes, encodes = estimate(planner, plan, None, ENTRY_BYTES, "jpeg"), True
        share = raw_from(sizes.sizes, (limit / count - sizes.mean) * len(sizes.sizes))
        nbytes = max(sizes.mean * count, limit)
    size = nbytes if limit is None else min(nbytes, limit)
    stored = int(count * (size / nbytes)) if nbytes else count
    chosen = [not stays_raw(encoded, raw, share) for encoded, raw in sizes.sizes if encodes]
    return Forecast(int(size), round(stored * np.mean(chosen or [False])), count - stored)


def describe_mix(planner: Planner, built: BuildResult, options: Options) -> str | None:
    """Return one line on how the samples are kept, unless that is just as was asked."""
    count = len(planner.sites.dataset) - len(built.skipped)
    stored = (
        count if built.end is None else built.end - sum(entry.index < built.end for entry in built.skipped)
    )
    raw, computed = stored - built.encoded, count - stored
    if not computed and (options.compression == "jpeg" or not built.encoded):
        if options.compression != "jpeg" or raw <= built.encoded:
            return None
        cause = "no 8-bit photograph" if options.quality else "no JPEG file's pixels as they were decoded"
        return f"{raw:,} of {count:,} samples stay raw, since they hold {cause}"
    if built.fitted is None and options.max_bytes is None:  # It was found, and whoever built it chose.
        return None
    kinds = (
        (raw, "stored raw"),
        (built.encoded, "stored as JPEG"),
        (computed, "read from the source in each epoch"),
    )
    chosen = f"samples are {', '.join(f'{how} ({number:,})' for number, how in kinds if number)}"
    side = None if options.short_side else smaller_side(planner, built.plan)
    return describe_fit(options, built.fitted, chosen, bool(computed), side)


def describe_fit(
    options: Options, fitted: int | None, chosen: str, is_partial: bool, side: int | None = None
) -> str:
    """Say what was `chosen` to fit `max_bytes` or else a budget of our own, and what would be faster."""
    where = "memory" if options.root is None else "disk space"
    budget, limit = (
        ("max_bytes", options.max_bytes) if fitted is None else (f"the {where} that can be spared", fitted)
    )
    faster = ["a larger max_bytes" if fitted is None else f"more {where}"]
    if is_partial and options.root is None:
        faster.append("path= on a fast disk")
    if side:
        faster.append(f"short_side={side}, which changes the samples")
    advice = f"Batches are the same. Faster: {', or '.join(faster)}"
    return f"to fit {budget} ({format_bytes(limit or 0)}), {chosen}. {advice}"
