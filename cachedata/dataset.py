"""CachedDataset: ties the split, the build and the store together."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from . import rng
from .augment.draws import combine
from .batch.batch import Batch, Task
from .batch.pipeline import Pipeline
from .build.builder import build
from .errors import CacheError, CacheWarning
from .explanation import Explanation, explain_declined, explain_plan
from .kernels.buffers import BufferPool
from .kernels.runner import Runner
from .split.extended import Extended
from .split.plan import Unsplittable
from .split.sites import shallow_copy


class CachedDataset(Dataset[Any]):
    """A dataset whose deterministic work is done once, and whose random steps run in every epoch.

    From equal global RNG states, `cached[i]` equals `dataset[i]` bit for bit. A dataset that cannot be
    split safely runs uncached, with one CacheWarning. The cache is a snapshot: later changes to the
    original dataset or its files are not seen.

    Args:
        dataset: A map-style dataset. It is not changed, and its attributes are forwarded.
        transform: Runs after the dataset's own, on the first element of a tuple or list sample, and on
            any other sample whole.
        backend: Where the cache lives. Only "memory", the default, exists.
        num_workers: Processes for the build. Left out, all cores; 0 builds in this process.
        progress: Whether to show a progress bar on stderr.

    Raises:
        CacheError: A sample fails to load or cannot be stored, or the cache will not fit.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        backend: str | None = None,
        num_workers: int | None = None,
        progress: bool = True,
    ) -> None:
        _check_arguments(dataset, transform, backend, num_workers)
        self._build_options = num_workers, progress
        self._buffers = BufferPool()
        self._wrap(dataset, transform)

    def _wrap(self, dataset: Any, transform: Callable[[Any], Any] | None) -> None:
        source = dataset if transform is None else Extended(dataset, transform)
        try:
            plan, store = build(source, *self._build_options)
            self._pipeline = Pipeline(source, plan, store)
            self._explanation = explain_plan(plan, len(source), store.nbytes)
        except Unsplittable as reason:
            message = f"{type(dataset).__name__} runs uncached: {reason}. {reason.fix}"
            warnings.warn(message, CacheWarning, stacklevel=3)
            self._pipeline = Pipeline(source, {}, None)
            self._explanation = explain_declined(source, str(reason))
        self._wrapped, self._added = dataset, transform

    def explain(self) -> Explanation:
        """Each step as cached, batched or per sample, with the reason; and the size of the cache."""
        return self._explanation

    def __len__(self) -> int:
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
        if self._pipeline.store is None:
            return [self[index] for index in indices]
        task = Task(indices, combine(rng.draw_seed()), 0)
        return Batch(self._pipeline, task, Runner(self._buffers)).launch().samples()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_wrapped" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._added if self._is_added_transform(name) else getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to one of the dataset's attributes does so on a copy of it, and rebuilds the cache."""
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
            self._wrap(self._wrapped, value)
        elif hasattr(self._wrapped, name):
            dataset = shallow_copy(self._wrapped)
            setattr(dataset, name, value)
            self._wrap(dataset, self._added)
        else:
            super().__setattr__(name, value)

    def _set_in_worker(self, name: str, value: Any) -> None:
        """As a `worker_init_fn` does. The dataset is this worker's own, and the cache is everyone's."""
        if self._pipeline.store is not None and hasattr(self, name):
            message = f"Setting {name!r} in a worker does not change cached samples. Set it before wrapping."
            if callable(value):
                raise CacheError(message)
            warnings.warn(message, CacheWarning, stacklevel=3)
        setattr(self._pipeline.source if self._is_added_transform(name) else self._wrapped, name, value)

    def _is_added_transform(self, name: str) -> bool:
        return name == "transform" and self._added is not None and getattr(self._wrapped, name, None) is None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._wrapped).__name__}, {len(self):,} samples)"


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


def _check_arguments(dataset: Any, transform: Any, backend: str | None, num_workers: int | None) -> None:
    indexable = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
    if isinstance(dataset, str | bytes):
        raise CacheError("CachedDataset takes a dataset, not a path. Try CachedDataset(ImageFolder(path)).")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise CacheError(
            f"{type(dataset).__name__} cannot be cached: that takes a dataset with __getitem__ and __len__. "
            "cachedata.DataLoader loads an iterable dataset without the wrapper."
        )
    if transform is not None and not callable(transform):
        raise CacheError(
            f"transform must be callable, not a {type(transform).__name__}. Put steps in a Compose."
        )
    if backend not in (None, "memory"):
        raise CacheError(f"There is no backend {backend!r}. This version has 'memory'.")
    if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
        raise CacheError(f"num_workers is {num_workers!r}. Pass 0 or more, or leave it out to use all cores.")
