"""A field whose steps are called by keywords, as albumentations' are. Its numpy images and masks are members.

Boxes and key points are moved by the library, sample by sample, with the parameters that the rules drew.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch

from ..kernels.primitives import Images, Pass, PendingImages, common_size
from ..kernels.runner import Runner
from ..records.decode import Decoder, Outline
from ..records.layout import RecordBatch, Schema
from ..runtime import turns
from ..transforms.adapters import WrappedStep
from ..transforms.arrays import ArrayLowering, Note, blank
from ..transforms.rule import Action, NoRule
from ..transforms.specs import ArraySpec, InputSpec, Keywords, KeywordSpec, keyword_spec
from .field_batch import FieldPlan, StepFailed
from .joint_batch import JointFieldBatch, Members, with_refs
from .kernel_launch import KernelLaunch
from .packing import pack, stored_images


def field_batch(plan: FieldPlan, rows: RecordBatch, keys: np.ndarray) -> JointFieldBatch:
    by_keywords = plan.spreads and plan.source.tag == "mapping"
    return (KeywordFieldBatch if by_keywords else JointFieldBatch)(plan, rows, keys)


class _Sources(NamedTuple):
    images: dict[str, Images]
    #: Makes a row's keywords, with these in place of the members.
    rebuild: Callable[[int, list[Any]], dict[str, Any]]
    #: If the values are still in the store: their schema, with a result ref for each member.
    schema: Schema | None = None


class _Lowered(NamedTuple):
    batches: dict[str, ArrayLowering]
    #: For each step: its notes, and the images' sizes after it.
    steps: list[tuple[list[Note], np.ndarray]]


class _Work(NamedTuple):
    """One member's passes, and the arrays or tensors that they make."""

    passes: list[Pass]
    size: np.ndarray
    spec: ArraySpec
    channels_first: bool
    is_tensor: bool

    @classmethod
    def of(cls, batch: ArrayLowering) -> "_Work":
        return cls(batch.passes(), batch.size, batch.array_spec, batch.channels_first, batch.is_tensor)

    def part(self, rows: slice) -> "_Work":
        return self._replace(passes=[work.part(rows) for work in self.passes], size=self.size[:, rows])


@dataclass
class KeywordFieldBatch(JointFieldBatch):
    #: If all steps were drawn for ahead of the launch: each stored member, and its work.
    _ahead: tuple[dict[str, ArraySpec], dict[str, _Work]] | None = None

    def part(self, rows: slice) -> Self:
        part = super().part(rows)
        if self._ahead:
            part._ahead = self._ahead[0], {key: work.part(rows) for key, work in self._ahead[1].items()}
        return part

    def lower(self, runner: Runner) -> None:
        """Draw ahead, if the kernels do it all. Where they stop may depend on the samples of a batch."""
        if self._ahead or not self._is_stored() or self.finished or self._step(0).runs_python:
            return
        spec, members = self._members()
        if members and (sources := self._stored(members)):
            lowered = self._lower_members(spec, sources.images)
            if len(lowered.steps) == len(self.plan.steps):
                self._ahead = members, {key: _Work.of(batch) for key, batch in lowered.batches.items()}

    def launch(self, runner: Runner) -> None:
        if self.finished or self.state.computed:
            return
        if self._ahead and self._is_stored() and (sources := self._stored(self._ahead[0])):
            return self._start(sources, self._ahead[1], len(self.plan.steps), runner)
        (spec, members), first = self._members(), self.state.done
        if not members:
            return
        sources = (self.state.values is None and self._stored(members)) or self._packed(members, runner)
        if sources is None or not (lowered := self._lower_members(spec, sources.images)).steps:
            return
        if self._step(first).runs_python:
            sources = _Sources(sources.images, _from_values(self._annotated(sources, lowered), [*members]))
        works = {key: _Work.of(batch) for key, batch in lowered.batches.items()}
        self._start(sources, works, first + len(lowered.steps), runner)

    def _is_stored(self) -> bool:
        return self.state.done == 0 and self.state.values is None

    def _members(self) -> tuple[KeywordSpec, dict[str, ArraySpec]]:
        values = self.state.values
        spec = keyword_spec(values[0] if values else Outline.of_row(self.rows, 0).read(self.plan.source))
        return spec, {key: spec.arrays[key] for key in self._bound(self.state.done, spec)}

    def _start(self, sources: _Sources, works: dict[str, _Work], done: int, runner: Runner) -> None:
        may_defer = done == len(self.plan.steps) and sources.schema is not None
        fields = [ArrayBatch(sources.images[key], work, runner, may_defer) for key, work in works.items()]
        self.members = Members(dict(enumerate(fields)), sources.rebuild, sources.schema)
        self.state = replace(self.state, done=done, values=None, computed=True)

    def _call(self, position: int, value: Any) -> Any:
        result = self._step(position)(**value)
        return result if position + 1 == len(self.plan.steps) else Keywords(result)

    def _step(self, position: int) -> WrappedStep:
        return cast(WrappedStep, self.plan.steps[position].function)

    def _bound(self, position: int, spec: KeywordSpec) -> dict[str, Action]:
        try:
            return self._step(position).bind(spec)
        except NoRule:
            return {}

    def _stored(self, members: dict[str, ArraySpec]) -> _Sources | None:
        rows, source, images = self.rows, self.plan.source, {}
        nodes = [source.children[source.meta[1].index(key)] for key in members]
        for (key, (dtype, channels, dimensions)), node in zip(members.items(), nodes, strict=True):
            shapes = rows.words[node.word + 1 :][:dimensions]
            if node.tag != "array" or (shapes[2:] != channels).any() or not shapes.all():
                return None
            images[key] = stored_images(rows, node, dtype, shapes[:2], channels, planar=False)
        schema = with_refs(source, nodes)

        def rebuild(row: int, values: list[Any]) -> dict[str, Any]:
            return Decoder.of_row(rows, row, lambda ref: values[ref.call]).read(schema)

        return _Sources(images, rebuild, schema)

    def _packed(self, members: dict[str, ArraySpec], runner: Runner) -> _Sources | None:
        values = self.values()
        if len({tuple((key, each is None) for key, each in value.items()) for value in values}) > 1:
            return None
        if not all(members.items() <= keyword_spec(value).arrays.items() for value in values):
            return None
        images = {
            key: pack([value[key] for value in values], InputSpec("array", dtype, channels), runner)
            for key, (dtype, channels, _) in members.items()
        }
        return _Sources(images, _from_values(values, [*members]))

    def _lower_members(
        self, spec: KeywordSpec, images: dict[str, Images], end: int | None = None
    ) -> _Lowered:
        batches = {key: ArrayLowering(spec.arrays[key], own.sizes) for key, own in images.items()}
        lowered, image = _Lowered(batches, []), next(iter(batches.values()))
        if any((batch.size != image.size).any() for batch in batches.values()):
            return lowered
        for position in range(self.state.done, len(self.plan.steps) if end is None else end):
            arrays = {**spec.arrays, **{key: batch.array_spec for key, batch in batches.items()}}
            if image.is_tensor or not (actions := self._bound(position, spec._replace(arrays=arrays))):
                break
            try:
                for key, action in actions.items():
                    self.apply(action, batches[key], position)
            except NoRule:  # Not for images of these sizes.
                return self._lower_members(spec, images, position)
            lowered.steps.append((image.notes, image.size))
            image.notes = []
        return lowered

    def _annotated(self, sources: _Sources, lowered: _Lowered) -> list[dict[str, Any]]:
        """Return each row's keywords after the lowered steps, with blanks for the members."""
        values = []
        with turns.EXCLUSIVE:  # The library keeps state from a call's start to its end.
            for row in range(len(self.rows)):
                value = sources.rebuild(row, [blank(own.sizes[:, row]) for own in sources.images.values()])
                for position, (notes, size) in enumerate(lowered.steps, self.state.done):
                    try:
                        value = self._step(position).annotate(value, row, notes, size)
                    except Exception as error:
                        raise StepFailed(row, self.plan.steps[position].name) from error
                values.append(value)
        return values


def _from_values(values: list[dict[str, Any]], keys: list[str]) -> Callable[[int, list[Any]], dict[str, Any]]:
    return lambda row, members: {**values[row], **dict(zip(keys, members, strict=True))}


class ArrayBatch:
    """One member in the kernels."""

    def __init__(self, source: Images, work: _Work, runner: Runner, may_defer: bool) -> None:
        self._work, self._size = work, common_size(work.size)
        leading = (len(source),) if work.spec.dimensions == 2 else None
        can_defer = bool(self._size and (leading or work.channels_first))
        pending = PendingImages(source, work.passes, leading)
        self._launch = KernelLaunch(pending, runner, may_defer and can_defer and runner.defers)
        self._values: list[Any] | None = None
        self._taken = False

    def stacked(self) -> torch.Tensor | PendingImages | None:
        if self._size is None or self._taken:
            return None
        self._taken = True
        return self._launch.deferred or self._launch.output().data.view(-1, *self._shape(*self._size))

    def values(self) -> list[Any]:
        if self._values is None:
            images = self._launch.output()
            parts = images.data.split((images.sizes.prod(axis=0) * images.channels).tolist())
            tensors = [*map(torch.Tensor.view, parts, map(self._shape, *images.sizes.tolist()))]
            self._values = tensors if self._work.is_tensor else [tensor.numpy() for tensor in tensors]
        return self._values

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        channels = self._work.spec.channels
        if self._work.channels_first:
            return channels, height, width
        return (height, width, channels)[: self._work.spec.dimensions]
