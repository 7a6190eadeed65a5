"""CachedDataset: its arguments, and how it forwards to the dataset that it wraps."""

import copy
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from ..batching.fetcher import BatchFetcher
from ..builder.options import Options
from ..composition.other_loaders import made_ahead
from ..composition.reading import this_thread
from ..errors import CacheError, CacheWarning
from ..introspect.objects import ABSENT
from ..runtime import pickling
from ..runtime.log import ignoring_errors, log_ignored
from ..runtime.progress import say
from ..tracing.copies import shallow_copy, transform_reading
from .check_schedule import CheckSchedule, fetching_frame
from .explanation import FOR_LABELS, Explanation
from .opened import Stored, locate
from .sharing import Sharing
from .skipping import aligned, is_per_sample
from .wrapping import is_busy

if TYPE_CHECKING:
    _constructor = classmethod
else:

    class _constructor(classmethod):
        """A class method that, on an instance, gives way to the dataset's own attribute of its name."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is not None and hasattr(vars(instance).get("_wrapped"), self.__name__):
                return instance.__getattr__(self.__name__)
            return super().__get__(instance, owner)


class CachedDataset(Sharing, Dataset[Any]):
    """A dataset whose deterministic work is done once, and whose random steps run in every epoch.

    From equal global RNG states, `cached[i]` equals `dataset[i]` bit for bit. A dataset that cannot be
    split safely runs uncached, with one CacheWarning. The constructor returns with the cache built or, on
    disk, found: one whose cached steps, dataset and source files are as they are now. If you change the
    dataset or its steps after that, the next epoch has the change, under any loader.

    Args:
        dataset: A map-style dataset. It is not changed, and its attributes are forwarded. Another
            CachedDataset, or a Subset of one, shares its cache.
        transform: Runs after the dataset's own, on the first element of a tuple or list sample, and on
            any other sample whole.
        only: The name of a loading method. Just its results are cached, and the rest of `__getitem__` runs
            as written: for a dataset that cannot be split.
        backend: "memory", "lmdb" or "zarr". Left out: memory without a `path`. With one, a cache of
            either kind that is there already, or else lmdb; zarr with a URL or an `executor`.
        path: A root that holds many caches, each in a subfolder. The default for lmdb and zarr is
            $CACHEDATA_DIR, or else your cache folder. A cache at a URL, such as s3://bucket/caches, is
            fetched into that default root once.
        compression: "jpeg" keeps images that came from JPEG files encoded, and "zstd" compresses a zarr
            cache. Both are without loss, and slower to read.
        quality: Re-encodes the stored photographs as JPEG, at this quality. It changes the samples.
        max_bytes: The most that the cache may take: a number, or text such as "20GB" or "1.5 GiB". Left out,
            it is what can be spared. To fit, JPEGs are kept encoded, and then the last samples are
            computed in each epoch, with the same results.
        short_side: Stores images downscaled to this, with their masks and boxes. It changes the samples.
        on_error: "skip" leaves out samples that cannot be read. `explain().skipped` lists them.
        num_workers: Processes for the build, and for the samples beyond `max_bytes` under a loader that has
            none. Left out, all cores; 0 uses this process.
        executor: A concurrent.futures.Executor, such as Dask's, whose workers write the shards to `path`.
        progress: Whether to show a progress bar on stderr.

    Raises:
        CacheError: A sample fails to load or cannot be stored, or labels might not line up under
            `short_side`.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        only: str | None = None,
        backend: str | None = None,
        path: str | os.PathLike[str] | None = None,
        compression: str | None = None,
        quality: int | None = None,
        max_bytes: float | str | None = None,
        short_side: int | None = None,
        on_error: str = "raise",
        num_workers: int | None = None,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> None:
        _check_dataset(dataset)
        options = Options.checked(backend, path, compression, on_error, num_workers, progress, quality)
        options = options.limited(max_bytes, short_side)
        if only is not None and short_side is not None:
            raise CacheError(
                "short_side= cannot be used with only=, since the rest of __getitem__ may count on the "
                "image's size. Resize in the loading method instead."
            )
        if only is not None and quality is not None:
            raise CacheError(
                'quality= cannot be used with only=, whose results must be exact. Pass compression="jpeg".'
            )
        if only is not None and options.skip:
            raise CacheError('only= cannot skip samples. Leave on_error="skip" out, or wrap a Subset.')
        self._only, self._fetcher, self._schedule = only, BatchFetcher(), CheckSchedule()
        self._options = options.with_executor(executor)
        self._wrap(dataset, transform)
        # An executor cannot be pickled, and may be shut down by the time of another build.
        self._options = replace(self._options, executor=None)

    @_constructor
    def open(cls, path: str | os.PathLike[str], transform: Callable[[Any], Any] | None = None) -> Self:
        """Open a built cache without its source. `path` is the cache's folder, or a root with just one.
        From a URL, it is first fetched into the default root.

        It yields what the cached steps gave. The steps that followed them are not stored: `explain()` names
        them, and they belong in `transform`. Whether the source has changed since is not checked.

        Raises:
            CacheError: There is no cache, or several; or it is unfinished, partial, damaged or too new.
        """
        opened = cls.__new__(cls)
        opened._fetcher, opened._schedule = BatchFetcher(), CheckSchedule()
        opened._wrap(locate(path), transform)
        if side := opened.explain().short_side:
            say(f"this cache was built with short_side={side}, so its images are downscaled")
        if quality := opened.explain().quality:
            say(f"this cache was built with quality={quality}, so its photographs are re-encoded")
        missing = [line for line in opened.explain()._lines if line.runs == "not stored"]
        if transform is None and (steps := [line.step for line in missing if line.reason != FOR_LABELS]):
            say(f"these steps are not stored in the cache, and belong in transform=: {', '.join(steps)}")
        if steps := [line.step for line in missing if line.reason == FOR_LABELS]:
            problem = f"The labels in this cache have not been through {', '.join(steps)}, and transform="
            warnings.warn(f"{problem} does not reach them. Apply that yourself.", CacheWarning, stacklevel=2)
        return opened

    def explain(self) -> Explanation:
        """Report each step as cached, batched or per sample, with the reason, and the size of the cache."""
        return self._explanation

    def __len__(self) -> int:
        # Samplers, schedulers and progress bars ask before the epoch starts. Under a loader with workers,
        # that is all that this process hears of it.
        try:
            self._for_reading(None)
            with ignoring_errors("following the source's length"):  # The cache outlives a closed source.
                self._follow_length()
            if self._change_tracker is not None and self._is_resized():
                self._update(settings=False)
        except CacheError:  # The dataset may be halfway through a change. Reading a sample tries again.
            log_ignored("rebuilding the cache for its length")
        return self._pipeline.length

    def _is_resized(self) -> bool:
        with ignoring_errors("asking the source for its length"):
            return len(self._wrapped) != self._source_length
        return False

    def __getitem__(self, index: Any) -> Any:
        if (reader := this_thread.reader) is not None and not is_busy():
            return reader.sample(self, index)
        pipeline = self._for_reading((index,))
        fetch = None if is_busy() else fetching_frame(sys._getframe(1))
        sample = made_ahead(self, index, fetch) if fetch else ABSENT
        return pipeline.sample(index) if sample is ABSENT else sample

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
        if (reader := this_thread.reader) is not None and not is_busy() and not self._pipeline.reads_batches:
            return [reader.sample(self, index) for index in indices]
        return self._fetcher.samples(self._for_reading(indices), indices)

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
        """Set an attribute. One of the dataset's is set on a copy of the dataset, and updates the cache."""
        is_own = name.startswith("_") or name in vars(self) or (name != "open" and hasattr(type(self), name))
        if is_own or "_wrapped" not in vars(self):
            super().__setattr__(name, value)
        elif get_worker_info() is not None:
            self._set_in_worker(name, value)
        elif self._is_added_transform(name):
            self._count_wasted(name, is_rewired=True)
            self._wrap(self._wrapped, value, rewired=True, replaced=self._added)
        elif type(self._wrapped) is not Stored and hasattr(self._wrapped, name):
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
        if self._kept is not None and is_per_sample(name, getattr(self._wrapped, name), len(self._wrapped)):
            raise CacheError(
                f"Some samples were skipped, so a new {name!r} would not line up with the dataset's. "
                "Set it on the dataset, and wrap that."
            )
        self._follow_original()
        before, old = self._wrapped, getattr(self._wrapped, name)
        if reader := transform_reading(before if self._original is None else self._original[0], before, name):
            raise CacheError(
                f"`{reader}` reads {name!r} from the dataset that you wrapped, and an assignment here goes "
                "to a copy. Set it on the dataset: the next epoch has the change."
            )
        dataset = shallow_copy(before)
        setattr(dataset, name, value)
        # A setter may have changed anything.
        is_plain = name in getattr(before, "__dict__", ()) and not hasattr(type(before), name)
        is_rewired = is_plain and self._keeps_source_data(name, old, value)
        if not is_rewired or callable(old):
            self._count_wasted(f"dataset.{name}", is_rewired)
        self._wrap(dataset, self._added, is_rewired, old)
        if self._original is None and hasattr(before, "__dict__"):
            self._original = before, dict(vars(before))

    def _keeps_source_data(self, name: str, old: Any, new: Any) -> bool:
        """Return whether an assignment only swaps a transform, or sets what loading a sample never reads."""
        if (tracker := self._change_tracker) is None:
            return False
        if self._loaded is not None:
            return not tracker.reads(name)
        # Of other datasets we do not know that they pass every sample through a transform if there is one.
        known = type(self._wrapped).__getitem__.__module__.startswith("torchvision.datasets.")
        optional = known and name == "transform"
        was_transform = tracker.is_transform(old) or (optional and old is None)
        return (was_transform and (callable(new) or optional)) or not tracker.reads(name)

    def _set_in_worker(self, name: str, value: Any) -> None:
        """Set an attribute of this worker's own dataset, as a `worker_init_fn` does."""
        if not self._is_added_transform(name):
            setattr(self._wrapped, name, value)
            self._schedule.owe_check()
        elif type(self._wrapped) is Stored:
            self._wrap(self._wrapped, value)
        else:
            self._added = value
            self._drop_cache()
            self._read_from_source()

    def _is_added_transform(self, name: str) -> bool:
        added = self._added is not None or type(self._wrapped) is Stored
        return name == "transform" and added and getattr(self._wrapped, name, None) is None

    def _cachedata_identity(self) -> tuple[Any, ...]:
        """Return what stands for this object in the fingerprint of a dataset that holds it."""
        path, short_side = self._explanation.path, self._explanation.short_side
        identity = self._wrapped, self._added, self._kept, path and path.name
        if quality := self._explanation.quality:
            return *identity, short_side, quality
        return (*identity, short_side) if short_side else identity

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle lambdas, local classes and a notebook's definitions by value, for spawned workers."""
        if pickling.is_packing() or not pickling.needs_packing(self):
            return super().__reduce_ex__(protocol)
        return pickle.loads, (pickling.dumps(self),)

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
    """Return whether a wrapper is forwarding the attribute, that is, a near caller was passed its name."""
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
