"""CachedDataset: ties the split, the build and the store together."""

import copy
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, SupportsIndex

import numpy as np
from torch.utils.data import Dataset, IterableDataset, Subset, get_worker_info

from . import portable
from .batch.direct import Direct
from .batch.pipeline import Pipeline
from .build.basis import Basis
from .build.builder import planning
from .build.in_memory import build_in_memory
from .build.lasting import find_or_build
from .build.options import Options
from .build.probing import spread
from .build.progress import say
from .caches.opened import Stored, locate, open_pipeline
from .errors import CacheError, CacheWarning
from .explanation import (
    FOR_LABELS,
    Explanation,
    explain_cache,
    explain_declined,
    explain_only,
    explain_opened,
    list_skipped,
)
from .loading import Loaded, loads_of
from .skipping import aligned, is_per_sample
from .split.batches import check_batches, reads_batches
from .split.bytecode import catches, running
from .split.copies import shallow_copy, transform_reading
from .split.extended import Extended
from .split.plan import Unsplittable

_BATCH_PROBES = 8


class CachedDataset(Dataset[Any]):
    """A dataset whose deterministic work is done once, and whose random steps run in every epoch.

    From equal global RNG states, `cached[i]` equals `dataset[i]` bit for bit. A dataset that cannot be
    split safely runs uncached, with one CacheWarning. The constructor returns with the cache built or, on
    disk, found: one whose cached steps, dataset and source files are as they are now. If you change the
    dataset or its steps after that, cachedata's DataLoader sees it when the next epoch starts.

    Args:
        dataset: A map-style dataset. It is not changed, and its attributes are forwarded.
        transform: Runs after the dataset's own, on the first element of a tuple or list sample, and on
            any other sample whole.
        only: The name of a loading method. Just its results are cached, and the rest of `__getitem__` runs
            as written: for a dataset that cannot be split.
        backend: "memory", "lmdb" or "zarr". Left out: memory without a `path`. With one, a cache of
            either kind that is there already, or else lmdb.
        path: A root that holds many caches, each in a subfolder. The default for lmdb and zarr is
            $CACHEDATA_DIR, or else your cache folder.
        compression: "zstd" makes a smaller zarr cache, without loss, that is slower to read.
        on_error: "skip" leaves out samples that cannot be read. `explain().skipped` lists them.
        num_workers: Processes for the build. Left out, all cores; 0 builds in this process.
        progress: Whether to show a progress bar on stderr.

    Raises:
        CacheError: A sample fails to load or cannot be stored, or the cache will not fit.
    """

    #: The source's indices of the samples, if some were skipped.
    _kept: np.ndarray | None
    #: The time spent on building or finding caches, which a loader's `stats` reports.
    _build_seconds = 0.0
    _only: str | None = None
    #: What the cache was made from. None if there is no cache, or no source.
    _basis: Basis | None = None
    #: With `only`, the dataset that answers from the cache.
    _loaded: Loaded | None = None
    #: Once an assignment has made `_wrapped` a copy: the original, and its attributes when last looked at.
    _original: tuple[Any, dict[str, Any]] | None = None

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        only: str | None = None,
        backend: str | None = None,
        path: str | os.PathLike[str] | None = None,
        compression: str | None = None,
        on_error: str = "raise",
        num_workers: int | None = None,
        progress: bool = True,
    ) -> None:
        _check_dataset(dataset)
        self._options = Options.checked(backend, path, compression, on_error, num_workers, progress)
        if only is not None and self._options.skip:
            raise CacheError('only= cannot skip samples. Leave on_error="skip" out, or wrap a Subset.')
        self._only, self._direct = only, Direct()
        self._wrap(dataset, transform)

    @classmethod
    def open(cls, path: str | os.PathLike[str], transform: Callable[[Any], Any] | None = None) -> Self:
        """A built cache, without its source. `path` is the cache's folder, or a root with just one.

        It yields what the cached steps gave. The steps that followed them are not stored: `explain()` names
        them, and they belong in `transform`. Whether the source has changed since is not checked.

        Raises:
            CacheError: There is no cache, or several; or it is unfinished, damaged or of a newer format.
        """
        opened = cls.__new__(cls)
        opened._direct = Direct()
        opened._wrap(locate(path), transform)
        missing = [line for line in opened.explain()._lines if line.runs == "not stored"]
        if transform is None and (steps := [line.step for line in missing if line.reason != FOR_LABELS]):
            say(f"these steps are not stored in the cache, and belong in transform=: {', '.join(steps)}")
        if steps := [line.step for line in missing if line.reason == FOR_LABELS]:
            message = f"The labels in this cache have not been through {', '.join(steps)}"
            warnings.warn(
                f"{message}, and transform= does not reach them. Apply that yourself.", CacheWarning, 2
            )
        return opened

    def _wrap(self, dataset: Any, transform: Any, rewired: bool = False, replaced: Any = None) -> None:
        """With `rewired`, only transforms differ from the last time. `replaced` was assigned over."""
        _check_transform(transform)
        started = time.perf_counter()
        source: Any = dataset if transform is None else Extended(dataset, transform)
        try:
            if type(dataset) is Stored:
                self._pipeline = open_pipeline(dataset, transform)
                self._explanation = explain_opened(self._pipeline.plan, self._pipeline.store)
                self._kept, self._found = None, True
            elif self._only is not None:
                self._build_only(dataset, transform, self._loaded if rewired else None)
            else:
                self._build(source, self._options, self._basis if rewired else None, replaced)
                if skipped := self._explanation.skipped:
                    say(list_skipped(skipped))
        except Unsplittable as reason:
            skips = ", and skips no samples" * self._options.skip
            message = f"{type(dataset).__name__} runs uncached{skips}: {reason}. {reason.fix}"
            warnings.warn(message, CacheWarning, stacklevel=3)
            self._pipeline = Pipeline(source, {}, None)
            self._explanation = explain_declined(source, str(reason))
            self._kept, self._found, self._basis, self._loaded = None, False, None, None
        self._build_seconds += time.perf_counter() - started
        self._aligned: dict[str, Any] = {}
        self._wrapped, self._added, self._source_length = dataset, transform, len(dataset)

    def _build(self, source: Any, options: Options, earlier: Basis | None, replaced: Any) -> None:
        kept: np.ndarray | None = None
        with planning(source) as planner:
            if reads_batches(source):
                check_batches(planner.sites, planner.watch, spread(len(source), _BATCH_PROBES))
            if options.root is None:
                built = earlier and earlier.reused(planner, options, replaced)
                built = built or build_in_memory(planner, options)
            else:
                built = find_or_build(planner, options, options.root)
            self._basis = Basis(planner, built)
        if built.skipped:
            kept = np.delete(np.arange(len(source)), [entry.index for entry in built.skipped])
            source = Subset(source, kept)  # type: ignore[arg-type]
        self._pipeline = Pipeline(source, built.plan, built.store)
        self._explanation = explain_cache(built.plan, len(source), built.store, built.skipped)
        self._kept, self._found = kept, built.found

    def _build_only(self, dataset: Any, transform: Any, earlier: Loaded | None) -> None:
        assert self._only is not None
        if earlier is not None:
            loaded, self._found = Loaded(dataset, earlier.loads, earlier.results), True
        else:
            loads = loads_of(dataset, self._only)
            # A call that fails is left to run as written, if the dataset may know what to do then.
            skip = catches(running([type(dataset)], ["__getitem__"], without=self._only))
            try:
                self._build(loads, replace(self._options, skip=skip), None, None)
            except Unsplittable as reason:
                fix = f"Move that out of `{self._only}`, or name a method that only loads."
                raise Unsplittable(f"in `{self._only}`, {reason}", fix) from None
            results, self._kept = replace(self._explanation, skipped=()), None
            self._explanation = explain_only(self._only, results, len(dataset))
            loaded = Loaded(dataset, loads, self._pipeline)
            loaded.prove()
        self._loaded = loaded
        self._pipeline = Pipeline(loaded if transform is None else Extended(loaded, transform), {}, None)

    def explain(self) -> Explanation:
        """Each step as cached, batched or per sample, with the reason; and the size of the cache."""
        return self._explanation

    def __len__(self) -> int:
        # Samplers, schedulers and progress bars ask before the epoch starts.
        self._follow_original()
        resized = False
        with suppress(Exception):  # The cache outlives a source that has been closed.
            resized = len(self._wrapped) != self._source_length
        if resized and get_worker_info() is None:
            self._for_epoch()
        return self._pipeline.length

    def __getitem__(self, index: Any) -> Any:
        return self._pipeline.sample(index)

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], list[Any]]:
        """The batched path for other loaders, keyed by one draw from torch's global generator.

        It would bypass the `__getitem__` of a subclass, or of a wrapper that forwards its attributes to us,
        so they do not get it.
        """
        if type(self).__getitem__ is not CachedDataset.__getitem__ or _is_forwarded("__getitems__"):
            raise AttributeError("__getitems__")
        return self._batched

    def _batched(self, indices: Sequence[Any]) -> list[Any]:
        return self._direct.samples(self._pipeline, indices)

    def _for_epoch(self) -> Pipeline:
        """The pipeline for an epoch that starts now. Our loader asks at each epoch's first `next()`."""
        self._follow_original()
        if self._pipeline.store is None and len(self._pipeline.source) != self._pipeline.length:
            self._pipeline = Pipeline(self._pipeline.source, {}, None)
            self._source_length = self._pipeline.length
        if (basis := self._basis) is None:
            return self._pipeline
        if change := basis.stale_because() or (self._loaded and self._loaded.drift(basis.reads)):
            say(f"{change} has changed, so the cache is brought up to date")
            self._wrap(self._wrapped, self._added)
        elif basis.is_rewired():
            self._wrap(self._wrapped, self._added, rewired=self._only is None)
        return self._pipeline

    def _follow_original(self) -> None:
        """What is set on the user's dataset still counts when we have come to work on a copy of it."""
        if self._original is not None:
            original, known = self._original
            news = {k: v for k, v in vars(original).items() if k not in known or known[k] is not v}
            vars(self._wrapped).update(news)
            self._original = original, {**known, **news}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_wrapped" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if self._is_added_transform(name):
            return self._added
        value = getattr(self._wrapped, name)
        if self._kept is None or not is_per_sample(name, value, len(self._wrapped)):
            return value
        if name not in self._aligned:
            self._aligned[name] = aligned(name, value, self._kept)
        return self._aligned[name]

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to one of the dataset's attributes does so on a copy of it, and updates the cache."""
        if (
            name.startswith("_")
            or "_wrapped" not in vars(self)
            or name in vars(self)
            or hasattr(type(self), name)
        ):
            super().__setattr__(name, value)
        elif get_worker_info() is not None:
            self._set_in_worker(name, value)
        elif self._is_added_transform(name):
            self._wrap(self._wrapped, value, rewired=True, replaced=self._added)
        elif type(self._wrapped) is not Stored and hasattr(self._wrapped, name):
            if self._kept is not None and is_per_sample(
                name, getattr(self._wrapped, name), len(self._wrapped)
            ):
                raise CacheError(
                    f"Some samples were skipped, so a new {name!r} would not line up with the dataset's. "
                    "Set it on the dataset, and wrap that."
                )
            self._assign(name, value)
        elif name == "transform" and self._explanation._lines:
            warnings.warn(
                f"{type(self._wrapped).__name__} has no `transform` of its own, so this changes no sample. "
                "Set it on the dataset inside, or pass CachedDataset's transform=.",
                CacheWarning,
                stacklevel=2,
            )
            super().__setattr__(name, value)
        elif name == "transform":
            self._wrap(self._wrapped, value, rewired=True)
        else:
            super().__setattr__(name, value)

    def _assign(self, name: str, value: Any) -> None:
        self._follow_original()
        before, old = self._wrapped, getattr(self._wrapped, name)
        if reader := transform_reading(before if self._original is None else self._original[0], before, name):
            raise CacheError(
                f"`{reader}` reads {name!r} from the dataset that you wrapped, and an assignment here goes "
                "to a copy. Set it on the dataset: cachedata's DataLoader sees it at the next epoch."
            )
        dataset = shallow_copy(before)
        setattr(dataset, name, value)
        # A setter may have changed anything.
        alone = name in getattr(before, "__dict__", ()) and not hasattr(type(before), name)
        rewired = alone and self._basis is not None and self._leaves_the_data(self._basis, name, old, value)
        self._wrap(dataset, self._added, rewired, old)
        if self._original is None and hasattr(before, "__dict__"):
            self._original = before, dict(vars(before))

    def _leaves_the_data(self, basis: Basis, name: str, old: Any, new: Any) -> bool:
        if self._loaded is not None:
            return not basis.reads(name)
        # Of other datasets we do not know that they pass every sample through a transform if there is one.
        known = type(self._wrapped).__getitem__.__module__.startswith("torchvision.datasets.")
        optional = known and name == "transform"
        swapped = (basis.is_transform(old) or (optional and old is None)) and (callable(new) or optional)
        return swapped or not basis.reads(name)

    def _set_in_worker(self, name: str, value: Any) -> None:
        """As a `worker_init_fn` does. The dataset is this worker's own, and the cache is everyone's."""
        if self._pipeline.store is not None and hasattr(self, name):
            message = f"Setting {name!r} in a worker does not change cached samples. Set it before wrapping."
            if callable(value):
                raise CacheError(message)
            warnings.warn(message, CacheWarning, stacklevel=3)
        setattr(self._pipeline.source if self._is_added_transform(name) else self._wrapped, name, value)

    def _is_added_transform(self, name: str) -> bool:
        added = self._added is not None or type(self._wrapped) is Stored
        return name == "transform" and added and getattr(self._wrapped, name, None) is None

    def _cachedata_identity(self) -> Any:
        """What stands for this object in the fingerprint of a dataset that holds it."""
        path = self._explanation.path
        return self._wrapped, self._added, self._kept, path and path.name

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Lambdas, local classes and a notebook's definitions go by value, so that they can be spawned."""
        if portable.is_packing() or not portable.needs_packing(self):
            return super().__reduce_ex__(protocol)
        return pickle.loads, (portable.dumps(self),)

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._wrapped).__name__}, {self._pipeline.length:,} samples)"


def _is_forwarded(name: str) -> bool:
    """Whether the attribute is being fetched for someone else: a near caller was passed its name."""
    frame = sys._getframe(1).f_back
    for _ in range(4):
        if frame is None:
            break
        code = frame.f_code
        if code.co_name in ("__getattr__", "__getattribute__"):
            return True
        if code.co_name == "<lambda>" and any(value is name for value in frame.f_locals.values()):
            return True
        frame = frame.f_back
    return False


def _check_dataset(dataset: Any) -> None:
    indexable = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
    if isinstance(dataset, str | bytes):
        raise CacheError("CachedDataset takes a dataset, not a path. Try CachedDataset(ImageFolder(path)).")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise CacheError(
            f"{type(dataset).__name__} cannot be cached: that takes a dataset with __getitem__ and __len__. "
            "cachedata.DataLoader loads an iterable dataset without the wrapper."
        )


def _check_transform(transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise CacheError(
            f"transform must be callable, not a {type(transform).__name__}. Put steps in a Compose."
        )
