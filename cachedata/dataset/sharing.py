"""A CachedDataset around another one, or around a Subset of it, which uses that one's store."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ..batching.pipeline import Pipeline
from ..batching.shared_pipeline import SharedPipeline
from ..builder.build import planning
from ..builder.fingerprint.comparing import differs
from ..builder.probing import probe, spread
from ..builder.recorded import share_recorded
from ..composition.structure import Member, behind_subsets, look_up, own_readers
from ..introspect.randomness import RNGMonitor
from ..recording.context import current
from ..runtime.log import ignoring_errors
from ..tracing.plan import Cut
from ..tracing.transformed_dataset import TransformedDataset
from ..transforms.adapters import unwrapped
from ..transforms.steps import steps_of
from .change_tracker import is_torchvisions
from .explanation import Explanation, explain_shared, explain_shared_loads
from .updating import Updating
from .wrapping import is_busy

_PROBES = 4


class Sharing(Updating, Member):
    """The part of CachedDataset that shares a store, and follows its owner through changes."""

    #: The added transform's steps when the store was shared, and the settings of each.
    _shared_steps: Sequence[tuple[Any, dict[str, Any]]] = ()

    def _share(self, dataset: Any, transform: Any) -> bool:
        """Make the pipeline on the store of a cache in `dataset`, if there is one and that costs no speed."""
        options, (owner, subsets) = self._options, _owner_of(dataset)
        is_lossy = options.skip or options.short_side or options.quality
        wants_own = options.root or is_lossy or options.max_bytes is not None
        if owner is None or wants_own or ((inner := owner._pipeline).store is None and not inner.recorder):
            return False
        with ignoring_errors("sharing a cache"):  # A build of its own says what is wrong.
            places = _places(subsets, np.arange(len(dataset)))
            inner.normalize_indices(places)
            if (shared := _shared(owner, places, transform)) is None:
                return False
            self._pipeline, self._explanation = shared
            self._shared_steps = [(step, dict(getattr(step, "__dict__", {}))) for step in _steps(transform)]
            self._kept, self._found, self._change_tracker = None, True, None
            return True
        return False

    def _owner(self) -> "Sharing | None":
        return _owner_of(self._wrapped)[0] if type(self._pipeline) is SharedPipeline else None

    def _for_epoch(self, release: Callable[[], None] | None = None) -> Pipeline:
        if (owner := self._owner()) is not None:
            owner._for_epoch(release)
            self._follow_owner(None, settings=True)
            if self._owner() is not None:
                return self._pipeline
        return super()._for_epoch(release)

    def _update(self, settings: bool, count: int = 0, release: Callable[[], None] | None = None) -> None:
        super()._update(settings, count, release)
        if (owner := self._owner()) is not None:
            owner._update(settings, count, release)
        self._follow_owner(None, settings)

    def _for_reading(self, indices: Sequence[Any] | None) -> Pipeline:
        pipeline = self._up_to_date(indices)
        # A dataset on the recorded route that holds this one has cached its loads, and records its calls.
        return pipeline.unrecorded if (outer := current()) and outer.results else pipeline

    def _up_to_date(self, indices: Sequence[Any] | None) -> Pipeline:
        if type(self._pipeline) is SharedPipeline and not is_busy():
            self._follow_original()
            if (owner := self._owner()) is not None:
                owner._for_reading(indices)
            self._follow_owner(indices or (), settings=False)
            if type(self._pipeline) is SharedPipeline:
                return self._pipeline
        return super()._for_reading(indices)

    def _may_have_changed(self, indices: Sequence[Any]) -> bool:
        """Return whether the quick check shows a change that these samples should have."""
        if type(pipeline := self._pipeline) is SharedPipeline:
            owner = self._owner()
            return not owner or owner._may_have_changed(()) or not self._is_current(pipeline, indices, False)
        return self._change_tracker is not None and self._change_tracker.quick_check()

    def _follow_owner(self, indices: Sequence[Any] | None, settings: bool) -> None:
        pipeline = self._pipeline
        if type(pipeline) is not SharedPipeline or self._is_current(pipeline, indices, settings):
            return
        if get_worker_info() is None:
            self._wrap(self._wrapped, self._added)
        else:
            self._read_from_source()

    def _is_current(self, pipeline: SharedPipeline, indices: Sequence[Any] | None, settings: bool) -> bool:
        """Return whether it gives these samples, or all, as the dataset would now."""
        (owner, subsets), steps = _owner_of(self._wrapped), _steps(self._added)
        if owner is None or owner._pipeline is not pipeline.inner:
            return False
        if list(map(id, steps)) != [id(step) for step, _ in self._shared_steps]:
            return False
        # A batched step is read in the loader's process, and so must not differ from its copy in a worker.
        known = [(step, old) for step, old in self._shared_steps if settings and is_torchvisions(step)]
        if any(differs(vars(step), old) for step, old in known):
            return False
        length = pipeline.length
        if length != (len(subsets[0]) if subsets else pipeline.inner.length):
            return False
        if indices is None:
            asked = np.arange(length)
        else:
            asked = np.array(
                [i for i in indices if isinstance(i, int | np.integer) and -length <= i < length]
            )
        with ignoring_errors("following a Subset's indices"):
            return not len(asked) or np.array_equal(_places(subsets, asked % length), pipeline.places[asked])
        return False


def _owner_of(dataset: Any) -> tuple[Sharing | None, list[Any]]:
    """Return the cache behind any Subsets and the indices of those, unless that bypasses a user's code."""
    dataset, subsets = behind_subsets(dataset)
    return dataset if issubclass(type(dataset), Sharing) and not own_readers(dataset) else None, subsets


def _shared(owner: Sharing, places: np.ndarray, transform: Any) -> tuple[Pipeline, Explanation] | None:
    inner, explanation = owner._pipeline, owner._explanation
    if inner.recorder is None:
        cut = None if transform is None else _live_cut(inner, places, transform)
        if transform is not None and cut is None:
            return None
        pipeline = SharedPipeline(inner, places, transform, cut)
        return pipeline, explain_shared(explanation, pipeline)
    pipeline = SharedPipeline(inner, places, transform, None)
    if (recorded := share_recorded(pipeline.source, inner.recorder)) is None:
        return None
    pipeline.recorder = recorded.recorder
    return pipeline, explain_shared_loads(explanation, recorded, pipeline.length)


def _places(subsets: list[Any], indices: np.ndarray) -> np.ndarray:
    for subset in subsets:
        indices = look_up(subset, indices)
    return indices


def _steps(transform: Any) -> list[Any]:
    return [] if transform is None else [unwrapped(step.function) for step in steps_of(transform)]


def _live_cut(inner: Pipeline, places: np.ndarray, transform: Any) -> Cut | None:
    """Return the transform with every step live, or None if a cache of its own would serve it better."""
    with RNGMonitor([inner.source]).fork_rng(0):
        samples = [inner.sample(int(places[n])) for n in spread(len(places), _PROBES)]
    with planning(TransformedDataset(samples, transform), in_memory=True) as planner:
        if planner.sites.traced_into:  # As one step, it would run sample by sample.
            return None
        probe(planner, skip=False)
        (cut,) = planner.unproved_plan().values()
    if any(step.mark == "deterministic" for step in cut.cached) or any(cut.fallback_reasons[: cut.at]):
        return None
    return replace(cut, at=0, reasons=("the cache is shared",) * cut.at + cut.reasons[cut.at :])
