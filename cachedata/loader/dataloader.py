"""The DataLoader: PyTorch's, with a faster path for cached datasets."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils import data

from ..batching.pipeline import Pipeline
from ..composition.composition import Composition
from ..composition.structure import behind_subsets, is_plain
from ..dataset.cached_dataset import CachedDataset
from ..dataset.check_schedule import schedules
from ..dataset.wrapping import update_caches_in
from ..errors import CacheError, CacheWarning
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..runtime import machine, turns
from ..runtime.platform import forks
from ..runtime.processes import GUARD_MAIN, Workers, is_bootstrapping
from ..tracing.batches import reads_batches
from . import frameworks, streams
from .batch_splitter import ON_CPU, BatchSplitter
from .clock import Clock, TimedRunner, timed_collate
from .default_workers import default_workers
from .device import Device, check_device, pick_device
from .device_prefetcher import DevicePrefetcher, Pack
from .epoch_state import EpochSeed, EpochState
from .formats import Format, check_format, transform_results
from .gpu import Gpu
from .host import HostPendingBatch
from .iterator import DataLoaderIter, Producer
from .library_collate import library_collate
from .lookahead import Lookahead
from .order import Subsets, max_early, tasks
from .prefetch import Prefetcher
from .samplers import Samplers
from .state import check_state
from .stats import Stats
from .torch_iterator import IndexTracker, TorchIterator, length_of, read_past
from .workers import WorkerJob, WorkerProducer, may_change_dataset

_BATCHES_AHEAD = 2


class _Unspecified(int):
    """The 0 that `num_workers` is when left out. It stays so in the loaders that frameworks rebuild."""


_UNSPECIFIED = _Unspecified()


class DataLoader(data.DataLoader[Any]):
    """PyTorch's DataLoader, with all its arguments, that batches the live steps of a CachedDataset.

    A batch belongs to its caller, and its augmentation does not depend on workers, threads or timing.
    `num_workers` counts processes for Python steps and a `collate_fn`; when there are none, none start.
    Left out, some start for a dataset on the recorded route, if they pay and cannot change its samples.
    Any other dataset loads as with PyTorch's DataLoader, and is then moved to the device.

    Args:
        device: Where batches arrive. "auto" is the current CUDA device when iteration starts, else the CPU.
        seed: Fixes the shuffle and the augmentation of every epoch. Left out, both follow torch's generator.
        dtype: A float type for the images. Labels, masks and boxes keep theirs.
        memory_format: `torch.channels_last` or `torch.contiguous_format`, for the images.
        resident: Whether the cache lives on the GPU. Left out, it does if it fits in 5% of the free memory.
        stats: Another loader's, to carry on from it. This is how the loaders that frameworks rebuild do so.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = _UNSPECIFIED,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Device = "auto",
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
        resident: bool | None = None,
        stats: Stats | None = None,
    ) -> None:
        if collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = library_collate(find_cache(dataset)[0])
        # By keyword: Lightning may record this call, and repeat it with another sampler.
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor if num_workers else None,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if prefetch_factor is not None and prefetch_factor < 0:
            raise ValueError("prefetch_factor option should be non-negative")
        check_device(device)
        check_format(dtype, memory_format)
        if resident is not None and not isinstance(resident, bool):
            raise CacheError(f"resident is {resident!r}. Pass True or False, or leave it out.")
        if seed is not None and not hasattr(seed, "__index__"):
            raise CacheError(f"seed is {seed!r}. Pass a whole number, or leave it out.")
        if stats is not None and not isinstance(stats, Stats):
            raise CacheError(f"stats is {stats!r}. Pass another loader's stats, or leave it out.")
        # Frameworks rebuild a loader from its public attributes, so those are exactly the arguments.
        self.device = device
        self.seed = seed
        self.dtype = dtype
        self.memory_format = memory_format
        self.resident = resident
        self.stats = stats or Stats()
        self._loader_state = self.stats._loader_state_for(dataset)
        # The attribute stays None: accelerate passes it to PyTorch's DataLoader, which would refuse it.
        if prefetch_factor and not num_workers:
            self._loader_state.batches_ahead = prefetch_factor
        #: The pairs of fields that `dtype=` has told apart.
        self._told_apart: set[Any] = set()
        self._gpu: tuple[tuple[Pipeline | None, torch.device, bool | None], Gpu] | None = None
        self._tracker = IndexTracker()
        self._buffers = BufferPool()
        self._idle: tuple[Pipeline | None, list[Workers]] = None, []
        #: The last epoch's, with what it has learnt of the wrappers.
        self._composition: Composition | None = None
        #: Set by `accelerated`: the device is looked up there when an epoch starts.
        self._device_now: Callable[[], Device] | None = None
        if stats is None:
            cached = find_cache(dataset)[0]
            self.stats.build_seconds = 0.0 if cached is None else cached._build_seconds
        frameworks.carry_through_rebuilds(self, "stats", "_loader_state")

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch, and tell the sampler if it has a `set_epoch`. Epochs count from 0."""
        self._loader_state.set_epoch(epoch, Samplers(self))

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as a few kilobytes of plain values. After a last batch, the next epoch's."""
        cached = self._find_caches()[0] is not None
        if (samplers := Samplers(self)).told_by_lightning and length_of(self) is None:
            frameworks.warn_of_reading_ahead()
        return self._loader_state.state_dict(samplers, self.seed, cached, self._sizes())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iterator yield the batches that remained, without making those before them.

        Raises:
            CacheError: The state is not a loader's, or is from within an epoch of other batches.
        """
        within = check_state(state, self._sizes())
        if within and not self.in_order and self.num_workers > 1 and self._find_caches()[0] is None:
            message = (
                "With in_order=False and no CachedDataset, a resumed epoch may repeat or miss a few batches."
            )
            warnings.warn(f"{message} Wrap the dataset, or pass in_order=True.", CacheWarning, stacklevel=2)
        self._loader_state.load_state_dict(state, Samplers(self))

    def __iter__(self) -> Any:
        if self.num_workers and is_bootstrapping():  # Even if this loader needs none, as the stock one would.
            raise CacheError("A worker process is running the script's own loop over again.", GUARD_MAIN)
        cached, subsets = self._find_caches()
        epoch = self._loader_state.open(Samplers(self), self.seed, cached is not None)
        if cached is not None:
            start = partial(self._start_cached, epoch, cached, subsets)
        else:
            early = []
            if epoch.seed is None and not self._loader_state.to_resume:
                with epoch.start_early():  # PyTorch's DataLoader draws and starts its workers now.
                    early.append(self._torch_iterator(epoch))
            start = partial(self._start_uncached, epoch, early)
        repeatable = cached is not None or self._is_repeatable()
        return DataLoaderIter(start, self.__len__, self._loader_state, epoch, repeatable)

    def _find_caches(self) -> tuple[CachedDataset | Composition | None, Subsets]:
        """Return what batches are made from, or None if torch's iterator makes them."""
        dataset, subsets = behind_subsets(self.dataset)
        if is_plain(dataset, CachedDataset):
            return dataset, subsets
        return Composition.of(
            dataset
        ) if schedules and not self._loader_state.resumes_uncached else None, subsets

    @property
    def _index_sampler(self) -> Any:
        """The source of indices for torch's iterators."""
        return super()._index_sampler if self._tracker.epoch is None else self._tracker

    def _is_repeatable(self) -> bool:
        """Return whether it is known which batches torch's iterator has yet to deliver."""
        return not isinstance(self.dataset, data.IterableDataset) and (self.in_order or self.num_workers < 2)

    def _format(self) -> Format:
        return Format(self.dtype, self.memory_format, self._told_apart)

    def _sizes(self) -> dict[str, int | None]:
        samples = None if isinstance(self.dataset, data.IterableDataset) else length_of(self.dataset)
        return {"number of samples": samples, "batch size": self.batch_size and int(self.batch_size)}

    def _begin(self, epoch: EpochState, default_stage: str) -> tuple[EpochSeed, torch.device]:
        device = pick_device(self.device if self._device_now is None else self._device_now())
        epoch.clock.start(default_stage)
        epoch_seed = self._loader_state.begin(epoch)
        self.stats._add(epoch.clock, epoch_seed.epoch, resumed=bool(epoch.done or epoch.beyond))
        return epoch_seed, device

    def _pipeline_for(self, epoch: EpochState, cached: CachedDataset | Composition) -> Pipeline:
        if isinstance(cached, CachedDataset):
            return cached._pipeline if epoch.begun else cached._for_epoch(self._release_pipeline)
        if not epoch.begun:
            cached = self._composition = cached.for_epoch(lambda: self._composition, self._release_pipeline)
        cached.batched = epoch.samplers.batched
        cached.reads_batches = cached.is_recorded and cached.batched and reads_batches(cached.source)
        cached.stacks = cached.batched and self.collate_fn is data.default_collate
        return cached

    def _start_cached(
        self, epoch: EpochState, cached: CachedDataset | Composition, subsets: Subsets
    ) -> Producer:
        before = cached._build_seconds
        pipeline = self._pipeline_for(epoch, cached)
        self.stats.build_seconds += cached._build_seconds - before
        if pipeline.reads_batches and not epoch.samplers.batched:
            pipeline = pipeline.unbatched
        self.stats._describe(pipeline, self.num_workers)
        epoch_seed, device = self._begin(epoch, _default_stage(pipeline))
        samplers, clock, format = epoch.samplers, epoch.clock, self._format()
        key = epoch_seed.key(samplers.rank)
        work = epoch.remaining(tasks(samplers.order, samplers.batched, subsets, key))
        collate: Any = self.collate_fn if samplers.batched else partial(_convert_one, self.collate_fn)
        own_collate = self.collate_fn not in (data.default_collate, data.default_convert)
        stacks, gpu = collate is data.default_collate, self._gpu_for(pipeline, device, clock)
        defers = stacks and bool(gpu or format.changes_anything)
        runner = TimedRunner(clock, self._buffers, machine.cores(), defers)
        runner.device = device
        runner.defers_recorded = bool(gpu or format.changes_anything)
        depth = self.prefetch_factor or self._loader_state.batches_ahead or _BATCHES_AHEAD
        producer: Producer
        wanted = self.num_workers or self._default_workers(pipeline)
        python_workers = bool(wanted) and (
            pipeline.runs_python or own_collate or may_change_dataset(self.worker_init_fn)
        )
        if workers := wanted if python_workers else _record_workers(pipeline, self.num_workers):
            if self._idle[0] is not pipeline:
                self._idle = pipeline, []
            init = self.worker_init_fn if self.num_workers else None
            job = WorkerJob(self.dataset, pipeline, collate, init, only_records=not python_workers)
            job.cached = cached if isinstance(cached, CachedDataset) else None
            job.is_unasked = python_workers and not self.num_workers
            idle = self._idle[1] if self.persistent_workers else None
            work = Lookahead(pipeline, work, 0)  # Tasks wait in the workers' queues, which is early enough.
            producer = WorkerProducer(job, work, runner, key, self._worker_options(workers), idle, epoch)
            depth = depth if stacks or python_workers else 0
        else:
            join = gpu.join if stacks and gpu else None
            if stacks and not defers:
                join = ON_CPU
            # Only batches that follow each other can be drawn for in one go.
            early = 0 if epoch.beyond else max_early(samplers, 2 * depth) - epoch.done
            producer = Prefetcher(pipeline, work, timed_collate(collate, clock), runner, depth, early, join)
            producer = BatchSplitter(producer) if join is ON_CPU else producer
            # The user's code may refill what it has returned, so nothing is held across a call to it.
            depth = depth if stacks else 0
        if format.changes_anything and not own_collate:
            format = format._replace(results=transform_results(pipeline))
        if gpu:
            pack: Pack = partial(gpu.pack, runner=runner, format=format)
            return DevicePrefetcher(producer, pack, depth, clock, "device")
        pin = self.pin_memory and torch.cuda.is_available()
        if pin or device.type != "cpu" or format.changes_anything:
            pack = partial(HostPendingBatch, runner=runner, format=format, device=device, pin=pin)
            stage = "device" if pin or device.type != "cpu" else "kernels"
            return DevicePrefetcher(producer, pack, depth if defers else 0, clock, stage)
        return producer

    def _default_workers(self, pipeline: Pipeline) -> int:
        if type(self.num_workers) is not _Unspecified:
            return 0
        return default_workers(pipeline, (length_of(self) or 0) * (self.batch_size or 1), self.collate_fn)

    def _release_pipeline(self) -> None:
        self._idle, self._gpu, self._composition = (None, []), None, None

    def _start_uncached(self, epoch: EpochState, early: list[Iterator[Any]]) -> Producer:
        self.stats._describe(None, self.num_workers)
        if epoch.begun and self._is_repeatable():  # After Ctrl-C, workers are in no known state.
            early.clear()
            self._iterator = None
        elif epoch.start is None:  # A state that was loaded since `iter()` has replaced the start.
            early.clear()
        _, device = self._begin(epoch, "dataset")
        if early:
            batches = early.pop()
        else:
            with epoch.making_torch_iterator():
                batches = self._torch_iterator(epoch)
                if epoch.done and isinstance(self.dataset, data.IterableDataset):
                    read_past(batches, epoch.done)
        epoch.set_length(length_of(self))
        runner, format = Runner(self._buffers, machine.cores()), self._format()
        # Other threads need not wait while this one waits for workers. The sampler takes its own turns.
        is_idle = self.num_workers and epoch.data_stream is turns.SHARED
        producer = TorchIterator(batches, nullcontext() if is_idle else epoch.data_stream, runner)
        # Never ahead: that would change the order in which the dataset and the trainer draw random numbers.
        if gpu := self._gpu_for(None, device, epoch.clock):
            fresh = self.pin_memory and self.num_workers > 0
            pack: Pack = partial(gpu.pack, runner=runner, format=format, fresh=fresh)
        elif device.type != "cpu" or format.changes_anything:
            pin = self.pin_memory and device.type == "cpu" and torch.cuda.is_available()
            pack = partial(HostPendingBatch, runner=runner, format=format, device=device, pin=pin)
        else:
            return producer
        return DevicePrefetcher(producer, pack, 0, epoch.clock, "device")

    def _torch_iterator(self, epoch: EpochState) -> Iterator[Any]:
        if self.num_workers:
            update_caches_in(self.dataset)
        self._tracker.epoch = None if isinstance(self.dataset, data.IterableDataset) else epoch
        try:
            return super().__iter__()
        finally:
            self._tracker.epoch = None

    def _gpu_for(self, pipeline: Pipeline | None, device: torch.device, clock: Clock) -> Gpu | None:
        key = pipeline, device, self.resident
        if not streams.serves(device):
            self._gpu = None
            return None
        if self._gpu is None or self._gpu[0] != key:
            self._gpu = key, Gpu(device, None if pipeline is None else pipeline.store, self.resident)
        self._gpu[1].clock = clock
        return self._gpu[1]

    def _worker_options(self, workers: int) -> dict[str, Any]:
        if not self.num_workers:  # They were not asked for, so they must need nothing of the program.
            return {"num_workers": workers, "multiprocessing_context": "fork", "in_order": True}
        names = "num_workers", "timeout", "prefetch_factor", "persistent_workers", "in_order"
        context = self.multiprocessing_context
        # Left to itself, Python 3.14 would take forkserver, which needs a __main__ guard.
        if context is None and forks.IS_SAFE and multiprocessing.get_start_method(allow_none=True) is None:
            context = "fork"
        return {"multiprocessing_context": context, **{name: getattr(self, name) for name in names}}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": (None, []), "_gpu": None, "_composition": None, "_device_now": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.stats._follow(self._loader_state)


def find_cache(dataset: Any) -> tuple[CachedDataset | None, Subsets]:
    """Return the cache behind a dataset and the Subsets before it, unless that bypasses a user's code."""
    dataset, subsets = behind_subsets(dataset)
    return dataset if is_plain(dataset, CachedDataset) else None, subsets


def _default_stage(pipeline: Pipeline) -> str:
    """Return the stage that gets all waiting which is not timed on its own."""
    if pipeline.store is not None and pipeline.runs_python:
        return "steps"
    return "dataset" if pipeline.runs_python or pipeline.partial else "kernels"


def _record_workers(pipeline: Pipeline, asked: int) -> int:
    """Return how many processes make the samples beyond `max_bytes`: the loader's, or else a build's."""
    if (store := pipeline.partial) is None:
        return 0
    return asked or store.maker.workers(pipeline.computed)


def _convert_one(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
