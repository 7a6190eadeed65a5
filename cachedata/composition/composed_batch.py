"""One batch of a composition."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ..batching.batch import Batch, JoinedBatches, JoinLimits, Task
from ..batching.collate import collate, joinable_bytes
from ..batching.pipeline import Pipeline
from ..introspect.naming import name_samples
from ..introspect.tree import Tree
from ..kernels.buffers import BufferPool
from ..kernels.interleaved import InterleavedImages
from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..kernels.threads import Job
from ..runtime import rng
from ..transforms.batch_rng import combine
from .composition import Composition
from .member_batches import MemberBatches
from .reading import Reader
from .stacking import Stack, collate_in_place


class _Collations(NamedTuple):
    """The members' own collations, which are alike but for their lengths, and the `rows` of each."""

    trees: list[Tree]
    rows: list[np.ndarray]
    sample_bytes: int


class ComposedBatch:
    """A `Batch` whose samples come from several caches, or through the user's wrappers.

    A concatenation's batch is collated field by field, as a cache's is. Otherwise the dataset runs.
    """

    def __init__(self, pipeline: Composition, task: Task, runner: Runner, made: None = None) -> None:
        self._composition, self._task, self._runner = pipeline, task, runner
        self._members = MemberBatches(pipeline, task, runner)
        self._collations = self._collate_members() if pipeline.only_selects and pipeline.stacks else None
        #: By leaf: its images, and once they are launched, their batch and jobs.
        self._images: dict[int, InterleavedImages] = {}
        self._launched: dict[int, tuple[torch.Tensor, list[Job]]] = {}
        self._sizes = [len(task.indices)]

    @classmethod
    def several(
        cls, pipeline: Composition, tasks: Sequence[Task], runner: Runner, join: JoinLimits | None = None
    ) -> list["ComposedBatch"] | None:
        """Join small batches of a concatenation. Return None if they have to be made one by one."""
        if (
            not join
            or not pipeline.only_selects
            or pipeline.runs_python
            or not all(len(t.indices) for t in tasks)
        ):
            return None
        if any(each.store is None or each.store.buffer is None for each in pipeline.pipelines):
            return None
        if pipeline.sample_bytes is None:
            first = cls(pipeline, tasks[0], runner)._collations
            pipeline.sample_bytes = first.sample_bytes if first else 0
        largest = pipeline.sample_bytes * max(len(task.indices) for task in tasks)
        if not largest or (most := min(join.batches, join.nbytes // largest)) < 2:
            return None
        together, batches = math.ceil(len(tasks) / math.ceil(len(tasks) / most)), []
        for start in range(0, len(tasks), together):
            parts = [task.indices for task in tasks[start : start + together]]
            indices = np.concatenate(parts) if type(parts[0]) is np.ndarray else [i for p in parts for i in p]
            batches.append(batch := cls(pipeline, tasks[start]._replace(indices=indices), runner))
            if batch._collations is None:
                return None
            batch._sizes = list(map(len, parts))
        return batches

    def _collate_members(self) -> _Collations | None:
        groups = list(self._members.groups())
        sizes = [joinable_bytes(group.sample, group.rows, group.fields) for _, group in groups]
        rows = [part.rows[group.members] for part, group in groups]
        if not groups or None in sizes or sum(map(len, rows)) != len(self._task.indices):
            return None
        self._members.leave_kernels()
        batches = (collate(group.sample, group.rows, group.fields, joined=True) for _, group in groups)
        trees = [
            Tree(batch, lambda leaf: isinstance(leaf, torch.Tensor | PendingImages)) for batch in batches
        ]
        if any(_outline(tree) != _outline(trees[0]) for tree in trees[1:]):
            return None
        return _Collations(trees, rows, max(size or 0 for size in sizes))

    def launch(self) -> "ComposedBatch":
        if self._collations is None:
            self._members.launch()
            return self
        trees, rows, _ = self._collations
        for n, leaf in enumerate(trees[0].leaves):
            if isinstance(leaf, PendingImages):
                parts = [(own, tree.leaves[n]) for own, tree in zip(rows, trees, strict=True)]
                self._images[n] = InterleavedImages(parts, len(self._task.indices))
        if not self._runner.defers:
            self._launched = {n: images.launch(self._runner) for n, images in self._images.items()}
        return self

    def collated(self, collate_fn: Callable[[Any], Any], sends: bool = False) -> Any:
        if self._collations is not None:
            batch = self._interleaved(self._collations)
            return JoinedBatches(batch, self._sizes) if len(self._sizes) > 1 else batch
        composition, task = self._composition, self._task
        ready, stacks = self._members.finish()
        with rng.fork_rng(combine(task.key, task.position, _first_number(task.indices))):
            samples = Reader(composition, task, Runner(BufferPool()), ready).samples(composition.batched)
            try:
                return self._collate(samples, stacks, collate_fn)
            except Exception as error:
                error.add_note(f"While collating {name_samples(composition.source, task.indices)}.")
                raise

    def _collate(self, samples: Any, stacks: list[Stack], collate_fn: Callable[[Any], Any]) -> Any:
        # A worker's default_collate stacks straight into shared memory.
        if collate_fn is not default_collate or get_worker_info() is not None or type(samples) is not list:
            return collate_fn(samples)
        return collate_in_place(samples, stacks, self._runner)

    def _interleaved(self, collations: _Collations) -> Any:
        trees, rows, _ = collations
        order, leaves = torch.from_numpy(np.concatenate(rows).argsort()), list[Any]()
        for n, column in enumerate(zip(*(tree.leaves for tree in trees), strict=True)):
            if n in self._launched:
                for job in self._launched[n][1]:
                    job.wait()
                leaves.append(self._launched[n][0])
            else:
                leaves.append(self._images[n] if n in self._images else torch.cat(column)[order])
        return trees[0].unflatten(leaves)


def batch_class(pipeline: Pipeline) -> Any:
    return ComposedBatch if isinstance(pipeline, Composition) else Batch


def _outline(tree: Tree) -> list[Any]:
    """Return what must be equal for two collations to be parts of one."""
    planar = [leaf.last_window.planar for leaf in tree.leaves if isinstance(leaf, PendingImages)]
    kinds = [(type(leaf), tuple(leaf.shape[1:]), leaf.dtype) for leaf in tree.leaves]
    return [repr(tree.unflatten(count())), kinds, planar]


def _first_number(indices: Sequence[Any]) -> int:
    """Return what keeps apart the draws of ranks that have one seed and one position."""
    return int(indices[0]) if len(indices) and isinstance(indices[0], int | np.integer) else 0
