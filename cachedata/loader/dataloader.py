"""The DataLoader: torch's, with a faster way through cached datasets."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils import data

from .. import machine, rng
from ..augment.draws import combine
from ..batch.pipeline import Pipeline
from ..dataset import CachedDataset
from ..errors import CacheError
from ..kernels.buffers import BufferPool
from ..kernels.runner import Runner
from ..processes import Workers
from . import link
from .device import Device, check_device, pick_device
from .epoch import Epoch, Producer, Stock
from .feed import Feed
from .formats import Format, check_format, transform_results
from .gpu import Gpu
from .host import HostParcel
from .order import foresight, sampler_attribute, shuffle_stream, tasks
from .prefetch import Prefetcher
from .workers import FromWorkers, Job

_BATCHES_AHEAD = 2


class DataLoader(data.DataLoader[Any]):
    """Torch's DataLoader, with all its arguments, that batches the live steps of a CachedDataset.

    A batch belongs to its caller, and its augmentation does not depend on workers, threads or timing.
    `num_workers` counts processes for Python steps and a `collate_fn`; when there are none, none start.
    Any other dataset loads as under the stock loader, and is then moved to the device.

    Args:
        device: Where batches arrive. "auto" is the current CUDA device when iteration starts, else the CPU.
        seed: Fixes the shuffle and the augmentation of every epoch. Left out, both follow torch's generator.
        dtype: A float type for the images. Labels, masks and boxes keep theirs.
        memory_format: `torch.channels_last` or `torch.contiguous_format`, for the images.
        resident: Whether the cache lives on the GPU. Left out, it does if it fits in 5% of the free memory.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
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
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        check_device(device)
        check_format(dtype, memory_format)
        if resident is not None and not isinstance(resident, bool):
            raise CacheError(f"resident is {resident!r}. Pass True or False, or leave it out.")
        if seed is not None and not hasattr(seed, "__index__"):
            raise CacheError(f"seed is {seed!r}. Pass a whole number, or leave it out.")
        # Frameworks rebuild a loader from its public attributes, so those are exactly the arguments.
        self.device = device
        self.seed = seed
        self.dtype = dtype
        self.memory_format = memory_format
        self.resident = resident
        self._gpu: tuple[Any, Gpu] | None = None
        self._next_epoch = self._announced_epoch = 0
        self._buffers = BufferPool()
        self._idle: tuple[Pipeline | None, list[Workers]] = None, []

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next epoch, and tells the sampler if it has a `set_epoch`. Epochs count from 0."""
        self._next_epoch = self._announced_epoch = int(epoch)
        if set_epoch := sampler_attribute(self._order, "set_epoch"):
            set_epoch(epoch)

    def __iter__(self) -> Any:
        cached, subsets = _find_cache(self.dataset)
        if cached is not None:
            # The stock loader makes this draw even when it has no use for it, and its shuffle comes after.
            drawn = rng.draw_seed(self.generator) if self.seed is None or self.generator else 0
            return Epoch(partial(self._start, cached, subsets, drawn), self.__len__)
        if self.seed is not None:
            return Epoch(partial(self._start_stock, None), self.__len__)
        batches = super().__iter__()
        if pick_device(self.device) == torch.device("cpu") and not self._format.changes_anything:
            return batches
        return Epoch(partial(self._start_stock, batches), self.__len__)

    @property
    def _order(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def _format(self) -> Format:
        return Format(self.dtype, self.memory_format)

    def _advance(self, drawn: int) -> tuple[int, int | None]:
        """Begins an epoch. Returns its augmentation key, and its shuffle's seed if `seed=` fixes that."""
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        rank = str(sampler_attribute(self._order, "rank") or 0)
        if self.seed is None:
            # Not the running count: reseeding torch must repeat an epoch, as it does under the stock loader.
            return combine(drawn, self._announced_epoch, rank), None
        # Ranks share the shuffle, since a sampler may count on that to shard the data.
        return combine(int(self.seed), epoch, rank), combine(int(self.seed), epoch)

    def _start(self, cached: CachedDataset, subsets: list[Sequence[int]], drawn: int) -> Producer:
        pipeline = cached._for_epoch()
        device, format = pick_device(self.device), self._format
        key, shuffle_seed = self._advance(drawn)
        batched = self.batch_sampler is not None
        work = tasks(self._order, batched, subsets, key, shuffle_stream(self._order, shuffle_seed))
        collate: Any = self.collate_fn if batched else partial(_convert_one, self.collate_fn)
        own_collate = self.collate_fn not in (data.default_collate, data.default_convert)
        stacks, gpu = collate is data.default_collate, self._gpu_for(pipeline, device)
        runner = Runner(
            self._buffers, machine.cores(), defers=stacks and bool(gpu or format.changes_anything)
        )
        depth = self.prefetch_factor or _BATCHES_AHEAD
        producer: Producer
        if self.num_workers and (pipeline.runs_python or own_collate):
            if self._idle[0] is not pipeline:
                self._idle = pipeline, []
            job = Job(self.dataset, pipeline, collate, self.worker_init_fn)
            idle = self._idle[1] if self.persistent_workers else None
            producer = FromWorkers(job, work, runner, key, self._worker_options(), idle)
        else:
            join = gpu.join if gpu and stacks else 0
            producer = Prefetcher(pipeline, work, collate, runner, depth, foresight(self._order), join)
            # The user's code may refill what it has returned, so nothing is held across a call to it.
            depth = depth if stacks else 0
        if format.changes_anything and not own_collate:
            format = format._replace(results=transform_results(pipeline))
        if gpu:
            return Feed(producer, partial(gpu.pack, runner=runner, format=format), depth)
        pin = self.pin_memory and torch.cuda.is_available()
        if pin or device.type != "cpu" or format.changes_anything:
            pack = partial(HostParcel, runner=runner, format=format, device=device, pin=pin)
            return Feed(producer, pack, depth if runner.defers else 0)
        return producer

    def _start_stock(self, batches: Any) -> Producer:
        device, seed = pick_device(self.device), self._advance(0)[1]
        stream = nullcontext() if seed is None else rng.Stream(seed)
        with stream:
            batches = super().__iter__() if batches is None else batches
        runner = Runner(self._buffers, machine.cores())
        producer = Stock(batches, stream, runner)
        # Never ahead: that would change the order in which the dataset and the trainer draw random numbers.
        if gpu := self._gpu_for(None, device):
            fresh = self.pin_memory and self.num_workers > 0
            return Feed(producer, partial(gpu.pack, runner=runner, format=self._format, fresh=fresh), 0)
        if device.type != "cpu" or self._format.changes_anything:
            pin = self.pin_memory and device.type == "cpu" and torch.cuda.is_available()
            return Feed(
                producer, partial(HostParcel, runner=runner, format=self._format, device=device, pin=pin), 0
            )
        return producer

    def _gpu_for(self, pipeline: Pipeline | None, device: torch.device) -> Gpu | None:
        key = pipeline, device, self.resident
        if not link.serves(device):
            self._gpu = None
        elif self._gpu is None or self._gpu[0] != key:
            self._gpu = key, Gpu(device, None if pipeline is None else pipeline.store, self.resident)
        return self._gpu and self._gpu[1]

    def _worker_options(self) -> dict[str, Any]:
        names = "num_workers", "timeout", "prefetch_factor", "persistent_workers", "in_order"
        context = self.multiprocessing_context
        # Python 3.14 defaults to forkserver, which needs a __main__ guard and cannot take lambdas.
        if context is None and sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn":
            context = "fork"
        return {"multiprocessing_context": context, **{name: getattr(self, name) for name in names}}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": (None, []), "_gpu": None}


def _find_cache(dataset: Any) -> tuple[CachedDataset | None, list[Sequence[int]]]:
    """The cache behind a dataset and the Subsets on the way to it, unless that would bypass a user's code."""
    subsets = []
    while _is_plain(dataset, data.Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return dataset if _is_plain(dataset, CachedDataset) else None, subsets


def _is_plain(dataset: Any, base: type) -> bool:
    cls = type(dataset)
    return issubclass(cls, base) and all(
        getattr(cls, name) is getattr(base, name) for name in ("__getitem__", "__getitems__")
    )


def _convert_one(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
