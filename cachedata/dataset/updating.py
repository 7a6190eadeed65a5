"""Checks a dataset for changes, and acts on one: builds the cache again, or takes another route."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from ..batching.pipeline import Pipeline
from ..errors import CacheError, warn
from ..runtime import machine
from ..runtime.progress import say
from ..tracing.plan import Plan
from .change_tracker import Change
from .explanation import explain_declined
from .wrapping import REWIRED, Wrapping, busy, is_busy

#: A cache that served fewer epochs than this, which is about two, was not worth its build.
_WORTHWHILE_EPOCHS = 1.5
#: When one thing has cost more such builds than this, with no other between, the split is given up: for the
#: recorded route, or else for no cache.
_WASTED_BEFORE_RECORDING, _MOST_WASTED = 2, 4
_KEEPS_CHANGING = "{} keeps changing, and each time the cache has to be built again"


class Updating(Wrapping):
    """The part of CachedDataset that keeps its pipeline up to date."""

    #: Once an assignment has made `_wrapped` a copy: the original, and its attributes when last looked at.
    _original: tuple[Any, dict[str, Any]] | None = None
    #: The changes that ended caches which were not worth their builds, since the last that was.
    _wasted: tuple[str, ...] = ()
    #: How many caches were found to be wrong by recomputing a sample.
    _differences = 0

    def _for_epoch(self, release: Callable[[], None] | None = None) -> Pipeline:
        """Return the pipeline for an epoch that starts now. Our loader asks at its first `next()`.

        `release` is called before a rebuild, for the caller to drop what it has of the old pipeline.
        """
        if self._change_tracker is not None:
            self._change_tracker.spot_check.serve(self._pipeline.length)
        self._update(True, self._pipeline.length, release)
        self._schedule.is_in_our_loader = True
        return self._pipeline

    def _for_reading(self, indices: Sequence[Any] | None) -> Pipeline:
        """Return the pipeline for samples that anyone else asks for or, with None, for the length."""
        if is_busy():  # Whoever is watching which files are read has to see those that are cached here.
            return self._pipeline.unrecorded
        is_due = self._original is not None and self._follow_original()
        count = 0 if indices is None else len(indices)
        if (tracker := self._change_tracker) is not None:
            tracker.spot_check.serve(count)
            is_due = self._schedule.is_due(indices, self._pipeline.length) or is_due or tracker.quick_check()
        if is_due or (self._owed is not None and indices is not None):
            del tracker  # It holds the old cache.
            try:
                self._update(False, count)
            except CacheError as error:
                if indices is None:
                    raise
                # As with the plain dataset, only a read of the sample that fails is an error.
                say(f"the cache cannot be rebuilt, so samples come from the dataset itself: {error}")
                self._stop_caching(str(error).partition("\n")[0])
        return self._pipeline

    def _update(self, settings: bool, count: int = 0, release: Callable[[], None] | None = None) -> None:
        """Check the dataset in full before `count` samples are read, and act on a change.

        With `settings`, those of the live steps count too.
        """
        self._follow_original()
        with self._schedule.checking():
            if (change := self._owed or self._change(settings)) is not None:
                if release is not None:
                    release()
                self._act_on(change, count)
        if change is not None:
            self._schedule.forget_cost()
            if self._change_tracker is not None:
                self._change_tracker.spot_check.serve(count)
        self._follow_length()

    def _change(self, settings: bool) -> Change | None:
        if (tracker := self._change_tracker) is None:
            return None
        if change := tracker.stale_because(strict=settings or self._schedule.is_in_loader):
            return change
        if self._loaded and (name := self._loaded.drift(tracker.reads)):
            return Change(name)
        if tracker.is_rewired(settings):
            return REWIRED
        with busy():
            return tracker.look_further(self._pipeline.length)

    def _act_on(self, change: Change, count: int) -> None:
        if (worker := get_worker_info()) is not None:
            if worker.id == 0:
                say(f"{change.name} has changed, so the workers read from the dataset itself")
            self._drop_cache()
            self._owed = None
            return
        if self._change_tracker is not None and (cause := self._reason_to_give_up(change, count)):
            self._give_up(cause)
            return
        self._owed = change
        if change is REWIRED and self._change_tracker is not None:
            self._used |= {self._change_tracker.build_id}
            self._wrap(self._wrapped, self._added, rewired=self._only is None)
            return
        say(f"{change.name} has changed, so the cache is brought up to date")
        # While the old cache lives, another rank's copy of it is not taken for the new one.
        held = [self._pipeline] if change.is_unhashed and machine.may_have_neighbours() else []
        current = {self._change_tracker.build_id if self._change_tracker else None}
        self._used |= current
        if change.is_unhashed:
            self._rejected |= self._used
        self._drop_cache()
        # If the fingerprint leads back to the same cache, it is blind to this change.
        lasting, self._rejected = self._rejected, self._rejected | current
        self._wrap(self._wrapped, self._added)
        self._rejected = lasting
        held.clear()

    def _reason_to_give_up(self, change: Change, count: int) -> str | None:
        """Count the change, and say why another build would be of no use, if it would."""
        self._differences += change.difference is not None
        if change.is_to_memo:
            return f"{change.name} is a memo of its reads, and something else has written to it"
        if change.difference and self._differences > 1:
            return f"{change.name} differs from its record again, and nothing shows why"
        if self._count_wasted(change.name, change is REWIRED, count) > _MOST_WASTED:
            return _KEEPS_CHANGING.format(change.name)
        return None

    def _count_wasted(self, name: str, is_rewired: bool, count: int = 0) -> int:
        """Return how many caches in a row `name` has cut short. After a few, ask for the recorded route."""
        if self._change_tracker is None:
            return 0
        epochs = (self._change_tracker.spot_check.served - count) / max(self._pipeline.length, 1)
        # A new transform may well keep the records, and then it costs little.
        is_cheap = is_rewired and self._found
        self._wasted = () if epochs >= (1 if is_cheap else _WORTHWHILE_EPOCHS) else (*self._wasted, name)
        wasted = self._wasted.count(name)
        if wasted > _WASTED_BEFORE_RECORDING and epochs > 0 and not is_cheap and self._may_record:
            self._unsplit = _KEEPS_CHANGING.format(name)
        return wasted

    def _stop_caching(self, cause: str) -> None:
        self._drop_cache()
        self._wasted, self._owed = (), None
        declined = explain_declined(self._plain_source(), cause)
        self._explanation = replace(declined, _count=self._pipeline.length, skipped=self._explanation.skipped)

    def _give_up(self, cause: str) -> None:
        self._stop_caching(cause)
        if self._leave_split(self._plain_source(), cause):
            return
        size = ", at full size" if self._options.short_side else ""
        warn(
            f"{type(self._wrapped).__name__} runs uncached from now on{size}: {cause}. Move what changes "
            'into a step marked stochastic(), or cache just the loading method, with only="its_name".'
        )

    def _follow_length(self) -> None:
        if self._pipeline.store is None and len(self._pipeline.source) != self._pipeline.length:
            self._pipeline = Pipeline(self._pipeline.source, Plan(), None, self._pipeline.recorder)
            self._source_length = self._pipeline.length

    def _follow_original(self) -> bool:
        """Copy over what was set on the user's dataset since we began to work on a copy. Say if any was."""
        if self._original is None:
            return False
        original, known = self._original
        if news := {k: v for k, v in vars(original).items() if k not in known or known[k] is not v}:
            vars(self._wrapped).update(news)
            self._original = original, {**known, **news}
        return bool(news)
