"""Ties the split, the build and the store together, and does so again when the dataset changes."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ..batching.pipeline import Pipeline
from ..builder.build import planning
from ..builder.in_memory import build_in_memory
from ..builder.limited import NothingFits
from ..builder.on_demand import partial_store, release_idle
from ..builder.on_disk import find_or_build
from ..builder.options import BuildResult, Options
from ..builder.probing import spread
from ..errors import CacheError, CacheWarning
from ..introspect.code_checks import catches, running
from ..records.layout import Store
from ..runtime.progress import say
from ..storage.urls import Url
from ..tracing.batches import check_batches, reads_batches
from ..tracing.downscale import has_image
from ..tracing.pixels import measured_in_pixels, sized_already
from ..tracing.plan import Plan, Unsplittable
from ..tracing.planner import Planner
from ..tracing.transformed_dataset import TransformedDataset
from .change_tracker import ChangeTracker
from .explanation import explain_cache, explain_declined, explain_only, explain_opened, list_skipped
from .method_calls import MethodCachedDataset, calls_of
from .opened import Stored, open_pipeline

_BATCH_PROBES = 8


class Wrapping:
    """The half of CachedDataset that makes its pipeline. No name is public: those are the dataset's."""

    _options: Options
    #: The source's indices of the samples, if some were skipped.
    _kept: np.ndarray | None
    #: The time spent on building or finding caches, which a loader's `stats` reports.
    _build_seconds = 0.0
    _only: str | None = None
    #: What the cache was made from. None if there is no cache, or no source.
    _change_tracker: ChangeTracker | None = None
    #: With `only`, the dataset that answers from the cache.
    _loaded: MethodCachedDataset | None = None
    #: Once an assignment has made `_wrapped` a copy: the original, and its attributes when last looked at.
    _original: tuple[Any, dict[str, Any]] | None = None

    def _wrap(self, dataset: Any, transform: Any, rewired: bool = False, replaced: Any = None) -> None:
        """Make the pipeline. With `rewired`, only transforms have changed. `replaced` was assigned over."""
        _check_transform(transform)
        started = time.perf_counter()
        release_idle()
        source: Any = dataset if transform is None else TransformedDataset(dataset, transform)
        try:
            if type(dataset) is Stored:
                self._pipeline = open_pipeline(dataset, transform)
                self._explanation = explain_opened(self._pipeline.plan, self._pipeline.store)
                self._kept, self._found = None, True
            elif self._only is not None:
                self._build_only(dataset, transform, self._loaded if rewired else None)
            else:
                self._build(source, self._options, self._change_tracker if rewired else None, replaced)
                if skipped := self._explanation.skipped:
                    say(list_skipped(skipped))
        except Unsplittable as reason:
            size = ", at full size" if self._options.short_side else ""
            skips = ", and skips no samples" if self._options.skip else ""
            message = f"{type(dataset).__name__} runs uncached{size}{skips}: {reason}. {reason.fix}"
            warnings.warn(message, CacheWarning, stacklevel=3)
            self._pipeline = Pipeline(source, Plan(), None)
            self._explanation = explain_declined(source, str(reason))
            self._kept, self._found, self._change_tracker, self._loaded = None, False, None, None
        self._build_seconds += time.perf_counter() - started
        self._aligned: dict[str, Any] = {}
        self._wrapped, self._added, self._source_length = dataset, transform, len(dataset)

    def _build(self, source: Any, options: Options, earlier: ChangeTracker | None, replaced: Any) -> None:
        kept: np.ndarray | None = None
        with planning(source, options.short_side) as planner:
            if reads_batches(source):
                check_batches(planner.sites, planner.monitor, spread(len(source), _BATCH_PROBES))
            if options.root is None:
                built = earlier and earlier.reused(planner, options, replaced)
                built = built or build_in_memory(planner, options)
            else:
                built = _on_disk(planner, options, options.root)
            self._change_tracker = ChangeTracker(planner, built)
        store: Store = built.store if built.end is None else partial_store(planner, built, options)
        if options.short_side and (message := _about_short_side(planner, built, options.short_side)):
            warnings.warn(message, CacheWarning, stacklevel=4)
        if built.skipped:
            kept = np.delete(np.arange(len(source)), [entry.index for entry in built.skipped])
            source = Subset(source, kept)  # type: ignore[arg-type]
        self._pipeline = Pipeline(source, built.plan, store)
        explanation = explain_cache(built.plan, len(source), store, built.skipped)
        short_side = planner.sites.short_side
        self._explanation = replace(explanation, max_bytes=options.max_bytes, short_side=short_side)
        self._kept, self._found = kept, built.found

    def _build_only(self, dataset: Any, transform: Any, earlier: MethodCachedDataset | None) -> None:
        assert self._only is not None
        if earlier is not None:
            loaded, self._found = MethodCachedDataset(dataset, earlier.method, earlier.results), True
        else:
            calls = calls_of(dataset, self._only)
            # A call that fails is left to run as written, if the dataset may know what to do then.
            skip = catches(running([type(dataset)], ["__getitem__"], without=self._only))
            try:
                self._build(calls, replace(self._options, skip=skip), None, None)
            except Unsplittable as reason:
                fix = f"Move that out of `{self._only}`, or name a method that only loads."
                raise Unsplittable(f"in `{self._only}`, {reason}", fix) from None
            results, self._kept = replace(self._explanation, skipped=()), None
            self._explanation = explain_only(self._only, results, len(dataset))
            loaded = MethodCachedDataset(dataset, calls, self._pipeline)
            loaded.prove()
        self._loaded = loaded
        source = loaded if transform is None else TransformedDataset(loaded, transform)
        self._pipeline = Pipeline(source, Plan(), None)

    def _for_epoch(self) -> Pipeline:
        """Return the pipeline for an epoch that starts now. Our loader asks at its first `next()`."""
        self._follow_original()
        if self._pipeline.store is None and len(self._pipeline.source) != self._pipeline.length:
            self._pipeline = Pipeline(self._pipeline.source, Plan(), None)
            self._source_length = self._pipeline.length
        if (tracker := self._change_tracker) is None:
            return self._pipeline
        if change := tracker.stale_because() or (self._loaded and self._loaded.drift(tracker.reads)):
            say(f"{change} has changed, so the cache is brought up to date")
            self._wrap(self._wrapped, self._added)
        elif tracker.is_rewired():
            self._wrap(self._wrapped, self._added, rewired=self._only is None)
        return self._pipeline

    def _follow_original(self) -> None:
        """Copy over what was set on the user's dataset since we began to work on a copy of it."""
        if self._original is not None:
            original, known = self._original
            news = {k: v for k, v in vars(original).items() if k not in known or known[k] is not v}
            vars(self._wrapped).update(news)
            self._original = original, {**known, **news}


def _on_disk(planner: Planner, options: Options, root: Path | Url) -> BuildResult:
    try:
        return find_or_build(planner, options, root)
    except NothingFits:
        return build_in_memory(planner, replace(options, max_bytes=0))


def _about_short_side(planner: Planner, built: BuildResult, side: int) -> str | None:
    if step := sized_already(built.plan):
        return f"short_side={side} has no effect: the cached step {step} sets the size. Leave it out."
    if planner.records and not any(has_image(record, built.plan) for record in planner.records.values()):
        return f"short_side={side} has no effect: no sample has an image of 1, 3 or 4 channels. Leave it out."
    if steps := measured_in_pixels(built.plan, side):
        return (
            f"{' and '.join(steps)} {'is' if len(steps) == 1 else 'are'} measured in pixels, and now "
            f"{'gets' if len(steps) == 1 else 'get'} images that short_side={side} has made smaller. "
            "Check that the sizes still suit, or leave short_side out."
        )
    return None


def _check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise CacheError(
            f"transform must be callable, not a {type(transform).__name__}. Put steps in a Compose."
        )
