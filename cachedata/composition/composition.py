"""A dataset that is made of cached ones, in the role of a pipeline."""

import mmap
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import StackDataset

from ..batching.pipeline import Pipeline
from ..introspect.bytecode import asks_for_class
from ..introspect.code_checks import READING, running
from ..recording.recorder import BatchRecorder, CompositionRecorder
from ..runtime.log import ignoring_errors, logger
from ..runtime.progress import say
from ..tracing.batches import reads_batches
from ..tracing.plan import Plan
from .structure import Member, Node, is_plain, structure_of
from .wrappers import is_cheap, only_reads, steers_reads

#: A read is one number: the member's number from 1, above the bits of its index. 0 is no read.
INDEX_BITS = 40
#: So many reads are remembered for each of so many samples.
_MOST_READS, _MOST_SAMPLES = 16, 1 << 21
_NO_READS = -1


class Composition(Pipeline):
    """The dataset runs as written, and the samples that it reads from its members are made in batches."""

    def __init__(self, root: Node) -> None:
        super().__init__(root.dataset, Plan(), None)
        self.reads_batches = False  # ComposedBatch asks `has_getitems`.
        self._history: ReadHistory | None = None
        self._take_stock(root)
        if any(node.is_wrapper for node in root.walk()):
            self._history = ReadHistory(self.length)
        #: Whether the loader has a batch size, and whether it collates by default. It sets these.
        self.batched, self.stacks = True, False
        #: What a sample adds to a joined batch, once that is known.
        self.sample_bytes: int | None = None

    @classmethod
    def of(cls, dataset: Any) -> "Composition | None":
        """Return None if it holds no cache, or if their samples cannot be made ahead."""
        root = structure_of(dataset)
        if not root.has_cache or not hasattr(type(dataset), "__len__"):
            return None
        if steers_reads([node for node in root.walk() if node.is_wrapper], _members(root)):
            name = type(dataset).__name__
            logger.debug("%s is read sample by sample: it may seed a generator or change a step", name)
            return None
        return cls(root)

    def _take_stock(self, root: Node) -> None:
        self._root, self.members, nodes = root, _members(root), list(root.walk())
        self.pipelines = [member._pipeline for member in self.members]
        #: Where each member would start in their concatenation.
        self.starts: list[int] = np.cumsum([0, *(each.length for each in self.pipelines)]).tolist()
        #: Whether each sample is a member's, as it is.
        self.only_selects = all(
            node.has_cache and not node.is_wrapper and not is_plain(node.dataset, StackDataset)
            for node in nodes
        )
        #: Whether a member may change while a batch is read.
        self.may_write = not all(only_reads(node) for node in nodes if node.is_wrapper)
        vars(self).pop("batch_recorder", None)
        self._is_cheap = all(map(is_cheap, nodes))
        self.has_getitems = reads_batches(self.source) or (
            is_plain(self.source, StackDataset) and any(each.reads_batches for each in self.pipelines)
        )

    def for_epoch(self, last: Callable[[], Any], release: Callable[[], None]) -> "Composition":
        """Have each member checked, and return the epoch's pipeline: `last()`, if nothing has changed."""
        self.pipelines = []  # They would keep an old cache alive while the new one is built.
        for member in self.members:
            member._for_epoch(release)
        self.length = len(self.source)
        self._take_stock(self._root)
        if (earlier := last()) is not None and earlier._outline() == self._outline():
            earlier._take_stock(self._root)
            return earlier
        return self

    def update(self) -> None:
        """Follow what a `worker_init_fn` has changed."""
        root = structure_of(self.source)
        for member in _members(root):
            member._update(settings=True)
        self._take_stock(root)

    def _outline(self) -> list[Any]:
        return [self.length, self.pipelines, [id(node.dataset) for node in self._root.walk()]]

    @property
    def _build_seconds(self) -> float:
        return sum(member._build_seconds for member in self.members)

    @property
    def is_recorded(self) -> bool:
        return any(each.is_recorded for each in self.pipelines) and not any(map(is_batched, self.pipelines))

    @cached_property
    def batch_recorder(self) -> BatchRecorder:
        recorders = [each.recorder for each in self.pipelines if each.recorder]
        around = running([self.source], READING, self.members)
        return CompositionRecorder(self.source, recorders, not any(map(asks_for_class, around)))

    @property
    def runs_python(self) -> bool:
        return not self._is_cheap or any(each.runs_python or each.partial for each in self.pipelines)

    def numbers(self) -> dict[int, int]:
        """Return, by its id, the number of each member that gains from batches."""
        return {id(self.members[n]): n for n, each in enumerate(self.pipelines) if is_batched(each)}

    def predict(self, indices: Sequence[Any]) -> np.ndarray:
        """Return the reads that are to be expected, as [a sample's nth read, sample]."""
        reads = np.zeros((0, len(indices)), np.int64)
        with ignoring_errors("predicting what a batch reads"):  # The dataset itself reports a wrong index.
            if (normalized := np.array(indices)).ndim == 1 and normalized.dtype.kind in "iu":
                normalized = normalized.astype(np.int64, copy=False)
                with ignoring_errors("following a batch's indices to the caches"):
                    reads = self._follow(normalized)
                if self._history is not None:
                    reads = self._history.corrected(normalized, reads)
        return reads

    def _follow(self, indices: np.ndarray) -> np.ndarray:
        numbers, count = self.numbers(), len(indices)
        reads, made = np.zeros((_MOST_READS, count), np.int64), np.zeros(count, np.int64)
        for member, rows, inner in self._root.reads(np.arange(count), indices):
            if (number := numbers.get(id(member))) is not None:
                fits = (inner >= 0) & (inner < self.pipelines[number].length)
                reads[made[rows], rows] = np.where(fits, inner + (number + 1 << INDEX_BITS), 0)
                made[rows] += 1
        return reads[: made.max()]

    def remember(self, indices: Sequence[Any], reads: np.ndarray) -> None:
        """Note what a batch has read, which `predict` had got wrong."""
        if self._history is not None:
            with ignoring_errors("noting what a batch has read"):  # Its keys may not be numbers.
                if self._history.note(np.array(indices, np.int64), reads[:_MOST_READS]):
                    say(
                        f"{type(self.source).__name__} reads other samples from its cache in each epoch, so"
                        " those are not batched. With small images that is slower than no cache. Choose"
                        " samples in a sampler, or mix them in your loop."
                    )


def is_batched(pipeline: Pipeline) -> bool:
    """Return whether making its samples together is faster than making them one by one."""
    return pipeline.store is not None


def _members(root: Node) -> list[Member]:
    return list({id(node.dataset): node.dataset for node in root.walk() if node.is_cache}.values())


class ReadHistory:
    """What each sample read last time. Forked workers share it with no lock: it can only cost speed."""

    def __init__(self, length: int) -> None:
        self._length = max(1, min(length, _MOST_SAMPLES))
        # Pages that are never touched take no memory.
        memory = np.frombuffer(mmap.mmap(-1, 8 * ((_MOST_READS + 1) * self._length + 1)), np.int64)
        self._has_varied, self._reads = memory[:1], memory[1:].reshape(-1, self._length)

    def note(self, indices: np.ndarray, reads: np.ndarray) -> bool:
        """Return whether this is the first batch in which most samples have read others than last time."""
        ended = np.concatenate([reads, np.zeros((1, len(indices)), np.int64)])
        ended, columns = np.where(ended, ended, _NO_READS), indices % self._length
        is_first = False
        if not self._has_varied[0]:
            earlier = self._reads[: len(ended), columns]
            if is_first := bool(((earlier > 0) & (earlier != ended)).any(axis=0).mean() > 0.5):
                self._has_varied[0] = True
        self._reads[: len(ended), columns] = ended
        return is_first

    def corrected(self, indices: np.ndarray, guess: np.ndarray) -> np.ndarray:
        columns = indices % self._length
        if not (known := self._reads[0, columns] != 0).any():
            return guess
        reads, going = np.zeros((_MOST_READS, len(indices)), np.int64), known
        reads[: len(guess)] = guess * ~known
        for read, noted in zip(reads, self._reads, strict=False):
            if not (going := going & (noted[columns] > 0)).any():
                break
            read[going] = noted[columns[going]]
        return reads[np.flatnonzero(reads.any(axis=1))]

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadHistory, (self._length,)
