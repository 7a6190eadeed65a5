"""Estimates a cache's size from some samples, and from the headers of many more image files."""

import math
import os
import random
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..introspect.naming import files_of
from ..records.layout import Record
from ..runtime.log import ignoring_errors
from ..storage.backends.zarr_writer import LARGEST_PIECE, zstd
from ..tracing.capture import Capture
from ..tracing.downscale import downscaled
from ..tracing.pixels import sized_already
from ..tracing.plan import Plan
from ..tracing.planner import Planner
from .jpeg_watch import JpegWatch
from .probing import spread

_SHORT_SIDES = (256, 128, 64, 32, 16)
#: Samples are read in rounds of this many, until the standard error is this share of the mean.
_ROUND, _ERROR = 64, 0.015
_FEWEST, _MOST_READ, _MOST_SURVEYED = 8, 2048, 20_000
#: The most time for reading samples, and for reading headers.
_READING_SECONDS, _SECONDS = 10.0, 3.0
_IMAGE_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm"
#: A compressed piece's frame, and its entry in the table.
_PIECE_BYTES = 32


class Estimate(NamedTuple):
    #: The bytes for a sample.
    mean: float
    #: [sample, 2]: what each sample that was read takes as stored, and raw.
    sizes: np.ndarray


def estimate(
    planner: Planner, plan: Plan, limit: int | None, extra: int, compression: str | None = None
) -> Estimate:
    """Return the size of a sample, which takes `extra` beside its record.

    Where the probes say that the cache is far below `limit`, they are enough.
    """
    count, size_of = len(planner.sites.dataset), stored_size(compression)
    sizes = {index: (size_of(record.data), len(record.data)) for index, record in planner.records.items()}
    mean = float(np.mean([stored for stored, _ in sizes.values()] or [0]))
    if sizes and (limit is None or mean * count > limit / 4):
        capture = Capture(planner.sites, plan, planner.monitor, careful=True)
        watch = JpegWatch() if compression == "jpeg" else None

        def measure(index: int) -> tuple[int, int]:
            with watch or nullcontext():
                record: Record = capture.record(index, planner.files)
            stored = watch.encoded(record) if watch else record
            return size_of(stored.data), len(record.data)

        sizes = {} if watch else sizes
        with planner.monitor.fork_rng(0):
            mean = _refined(planner, sizes, measure) or mean
    return Estimate(mean + extra, np.array(list(sizes.values()), float).reshape(-1, 2) + extra)


def _refined(
    planner: Planner, sizes: dict[int, tuple[int, int]], measure: Callable[[int], tuple[int, int]]
) -> float:
    """Add to `sizes` until their mean is known well enough, and return that."""
    count, chance = len(planner.sites.dataset), random.Random(0)
    # The first round is of the samples that a build under a budget reads anyway. The ends go first.
    first = spread(count, _ROUND)
    first[1:-1] = chance.sample(first[1:-1], len(first[1:-1]))
    order = list(
        dict.fromkeys([0, count - 1, *first, *chance.sample(range(count), min(count, _MOST_SURVEYED))])
    )
    deadline, mean, survey = math.inf, 0.0, None
    header = cache(partial(_header, planner))
    for start in range(0, min(len(order), _MOST_READ), _ROUND):
        for index in order[start : start + _ROUND]:
            if len(sizes) >= _FEWEST:  # The first ones may have had to compile the codec.
                deadline = min(deadline, time.perf_counter() + _READING_SECONDS)
            if index not in sizes and time.perf_counter() < deadline:
                with ignoring_errors("estimating the cache's size"):  # The build reports these.
                    sizes[index] = measure(index)
        known = np.array([stored for stored, _ in sizes.values()], float)
        if not len(known) or len(known) == count:
            return float(known.mean()) if len(known) else 0.0
        # The ends were not drawn by chance, so they stand for themselves alone.
        drawn = [index for index in sizes if 0 < index < count - 1] or list(sizes)
        values = np.array([sizes[index][0] for index in drawn], float)
        if survey is None and values.std():
            survey = _survey(map(header, (index for index in order if index not in sizes)))
        own = np.array(list(map(header, drawn))) if survey is not None and survey.any() else None
        rest, error = _fitted(values, own, survey)
        mean = (known.sum() + rest * (count - len(known))) / count
        if error <= _ERROR * rest or time.perf_counter() > deadline:
            break
    return float(mean)


def _fitted(values: np.ndarray, own: np.ndarray | None, others: np.ndarray | None) -> tuple[float, float]:
    """Return the mean of the other samples, and its standard error. A few giants make much of it.

    If the sizes follow a column of their files' survey, `own`, that of the others says how large those are.
    """
    mean, scatter, best = values.mean(), values.std(), values.std() / 3
    for x, beyond in zip(own.T, others.T, strict=True) if own is not None and others is not None else ():
        if x.std():
            slope = ((x - x.mean()) * values).mean() / x.var()
            if (left := (values - slope * x).std()) < best:
                mean, scatter, best = values.mean() + slope * (beyond.mean() - x.mean()), left, left
    return float(mean), float(scatter) / math.sqrt(len(values))


def _survey(headers: Iterable[tuple[float, float]]) -> np.ndarray:
    """Return as many of these as there is time for, as [sample, 2]."""
    deadline, found = time.perf_counter() + _SECONDS, []
    for header in headers:
        found.append(header)
        if time.perf_counter() > deadline or (len(found) == _ROUND and not np.any(found)):
            break
    return np.array(found).reshape(-1, 2)


def _header(planner: Planner, index: int) -> tuple[float, float]:
    """Return the pixels that would be stored of a sample's image files, and the files' bytes."""
    side, pixels, nbytes = planner.sites.short_side or math.inf, 0.0, 0.0
    for file in files_of(planner.sites.dataset, index):
        if file.lower().endswith(_IMAGE_SUFFIXES) and os.path.isfile(file):
            with (
                warnings.catch_warnings(action="ignore"),  # The build gives these.
                ignoring_errors("reading an image's size"),
                Image.open(file) as image,
            ):
                pixels += image.width * image.height * min(1, side / min(image.size)) ** 2
                nbytes += os.path.getsize(file)
    return pixels, nbytes


def stored_size(compression: str | None) -> Callable[[bytes], int]:
    """Return a function that estimates what a record takes on disk."""
    if compression != "zstd":
        return len
    codec = zstd()

    def packed(data: bytes) -> int:
        pieces = (data[start : start + LARGEST_PIECE] for start in range(0, len(data), LARGEST_PIECE))
        return sum(min(len(codec.encode(piece)), len(piece)) + _PIECE_BYTES for piece in pieces)

    return packed


def smaller_side(planner: Planner, plan: Plan) -> int | None:
    """Return the largest usual `short_side` that saves a tenth of the probes' bytes."""
    if sized_already(plan):
        return None
    before = sum(len(record.data) for record in planner.records.values())
    with ignoring_errors("trying a short side"):  # The dataset may not allow one.
        for side in _SHORT_SIDES:
            smaller = (downscaled(record, plan, side, index) for index, record in planner.records.items())
            if sum(len(record.data) for record in smaller) < 0.9 * before:
                return side
    return None
