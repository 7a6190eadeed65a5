"""A field whose value may be a video, or an image together with its masks, boxes and key points: its members.

Each member goes through the same steps with the same draws. A draw is a hash, so members of one size get the
same parameters without knowing of each other.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..recording.context import Recording
from ..records.decode import Decoder, Outline
from ..records.layout import Pick, ResultRef, Schema
from ..transforms.lowering import Lowering
from ..transforms.points import Points
from ..transforms.registry import bind_members, draws_by_size, rule_for
from ..transforms.rule import Action, NoRule
from ..transforms.specs import InputSpec, JointSpec, frame_spec, joint_spec_in
from .field_batch import FieldBatch, FieldState, LoweredSteps
from .targets import PackedStacks, PointsBatch, StackBatch


class Field(Protocol):
    def stacked(self) -> torch.Tensor | PendingImages | None: ...

    def values(self) -> list[Any]: ...


#: What a schema's result refs and stored images stand for: a batch's fields, or one field's members.
Fields = Mapping[int, Field]

_CONTAINERS = "sequence", "mapping"
#: The tags of what is neither a container nor a plain value.
_OBJECTS = "pil", "tensor", "typed", "array", "object"


class _Parts(NamedTuple):
    """A joint field, taken apart into its members."""

    joint: JointSpec
    image: FieldBatch | PackedStacks
    #: For each target, its masks, or else its boxes or key points.
    targets: Sequence[PackedStacks | list[Any]]
    #: Makes a row's value again, from its members.
    rebuild: Callable[[int, list[Any]], Any]
    #: If the values are still in the store: their schema, with a result ref for each member.
    schema: Schema | None = None


class Members(NamedTuple):
    """The members that kernels hold. `rebuild` and `schema` are as above."""

    fields: Fields
    rebuild: Callable[[int, list[Any]], Any]
    schema: Schema | None


@dataclass
class JointFieldBatch(FieldBatch):
    #: Set while kernels hold the members.
    members: Members | None = None

    def launch(self, runner: Runner) -> None:
        if self.finished or self.state.computed or self.lower(runner):
            super().launch(runner)
        elif rule_for(self.plan.steps[self.state.done].function) and (parts := self._split()):
            self._launch_members(parts, runner)

    def values(self, recording: Recording | None = None) -> list[Any]:
        if self.members:
            (members, rebuild, _), self.members = self.members, None
            rows = zip(*(member.values() for member in members.values()), strict=True)
            self.state.values = [rebuild(row, list(values)) for row, values in enumerate(rows)]
            self.state.computed = False
        return super().values(recording)

    def part_at(self, path: tuple[Pick, ...]) -> tuple[Schema, Fields] | None:
        """Return the schema of a part of the finished values, and the members that its result refs name."""
        if not self.members or (schema := self.members.schema) is None:
            return None
        for key, length, _ in path:
            keys: Any = schema.meta[1] if schema.tag == "mapping" else range(len(schema.children))
            unpacks = length is None or (schema.tag, length) == ("sequence", len(keys))
            if schema.tag not in _CONTAINERS or key not in keys or not unpacks:
                return None
            schema = schema.children[keys.index(key)]
        return schema, self.members.fields

    def _split(self) -> _Parts | None:
        if self.state.values is None:
            if self.plan.source.tag not in _CONTAINERS and not _may_be_video(self.plan.source):
                return None
            if parts := self._split_stored():
                return parts
        values = self.values()
        if not isinstance(values[0], tuple | list | dict) and not frame_spec(values[0]):
            return None
        flat = [tree_flatten(value) for value in values]
        found = [joint_spec_in(leaves, tree.is_leaf()) for leaves, tree in flat]
        indices = [one[1] for one in found if one and found[0] and one[0] == found[0][0]]
        if not found[0] or len(indices) < len(values):
            return None
        by_row = [[leaves[n] for n in own] for (leaves, _), own in zip(flat, indices, strict=True)]
        image, *targets = zip(*by_row, strict=True)
        if any(len({value.ndim for value in target}) > 1 for target in targets):
            return None

        def rebuild(row: int, members: list[Any]) -> Any:
            leaves, tree = flat[row]
            for index, member in zip(indices[row], members, strict=True):
                leaves[index] = member
            return tree_unflatten(leaves, tree)

        specs = found[0][0].members[1:]
        sources = [
            PackedStacks.packed(t) if s.type == "mask" else list(t)
            for s, t in zip(specs, targets, strict=True)
        ]
        if found[0][0].frames:
            return _Parts(found[0][0], PackedStacks.packed(image), sources, rebuild)
        field = FieldBatch(self.plan, self.rows, self.keys, FieldState(self.state.done, list(image)))
        return _Parts(found[0][0], field, sources, rebuild)

    def _split_stored(self) -> _Parts | None:
        rows, objects = self.rows, list(_objects(self.plan.source))
        decoders = [Decoder.of_row(rows, row) for row in range(len(rows))]
        leaves = list(map(Outline.of_row(rows, 0).read, objects))
        # A transform looks into some objects too, such as a defaultdict.
        if not all(tree_flatten(leaf)[1].is_leaf() for leaf in leaves):
            return None
        if not (found := joint_spec_in(leaves, self.plan.source.tag not in _CONTAINERS)):
            return None
        nodes = [objects[index] for index in found[1]]
        targets: list[PackedStacks | list[Any]] = []
        for spec, node in zip(found[0].members[1:], nodes[1:], strict=True):
            target = (
                PackedStacks.stored(rows, node) if spec.type == "mask" else [d.read(node) for d in decoders]
            )
            if target is None:
                return None
            targets.append(target)
        schema = with_refs(self.plan.source, nodes)

        def rebuild(row: int, members: list[Any]) -> Any:
            return Decoder.of_row(rows, row, lambda ref: members[ref.call]).read(schema)

        if found[0].frames:
            videos = PackedStacks.stored(rows, nodes[0])
            if videos is None or not videos.shapes.all() or np.ptp(videos.shapes[1]):
                return None
            return _Parts(found[0], videos, targets, rebuild, schema)
        image = FieldBatch(self.plan._replace(source=nodes[0]), rows, self.keys)
        return _Parts(found[0], image, targets, rebuild, schema)

    def _launch_members(self, parts: _Parts, runner: Runner) -> None:
        image, (joint, _, targets, *_) = parts.image, parts
        if isinstance(image, PackedStacks):
            first = _lowering(joint.members[0], image)
        elif source := image.source(runner):
            spec, images = source
            first = Lowering(spec, images.sizes, images.planar)
        else:
            return
        batches = [first, *map(_lowering, joint.members[1:], targets)]
        for batch in batches:
            batch.shared = first.shared
        position = self.state.done
        while actions := self._actions(position, joint._replace(members=tuple(b.spec for b in batches))):
            alike = all((batch.size == batches[0].size).all() for batch in batches)
            if not alike and draws_by_size(self.plan.steps[position].function):
                break
            pairs = zip(batches, actions, strict=True)
            for batch, action in sorted(pairs, key=lambda pair: pair[0].spec.type != "boxes"):
                self.apply(action, batch, position)
            position += 1
        if position == self.state.done:
            return
        if isinstance(image, FieldBatch):
            image.start(LoweredSteps.of(images, first, position), runner)
        last = position == len(self.plan.steps) and parts.schema is not None
        members = [_member(*pair, runner, last) for pair in zip((image, *targets), batches, strict=True)]
        self.members = Members(dict(enumerate(members)), parts.rebuild, parts.schema)
        self.state = replace(self.state, done=position, values=None, computed=True)

    def _actions(self, position: int, spec: JointSpec) -> list[Action]:
        """Return what the step at `position` does to each member, or [] where `action` gives None."""
        steps = self.plan.steps
        try:
            return bind_members(steps[position].function, spec) if position < len(steps) else []
        except NoRule:
            return []


def _lowering(spec: InputSpec, target: PackedStacks | list[Any]) -> Lowering:
    if isinstance(target, PackedStacks):
        return Lowering(spec, target.shapes[-2:], planar=True)
    return Points(spec, list(target))


def _member(source: Any, batch: Lowering, runner: Runner, last: bool) -> Field:
    if isinstance(source, PackedStacks):
        return StackBatch(source, batch, runner, last)
    return PointsBatch(batch) if isinstance(batch, Points) else source


def _may_be_video(schema: Schema) -> bool:
    tensor = schema.children[0] if schema.tag == "typed" else schema
    return tensor.tag == "tensor" and tensor.meta[1] == 4


def _objects(schema: Schema) -> Iterator[Schema]:
    if schema.tag in _OBJECTS:
        yield schema
    else:
        for child in schema.children:
            yield from _objects(child)


def with_refs(schema: Schema, members: list[Schema]) -> Schema:
    if schema in members:
        return Schema("hole", ResultRef(members.index(schema)))
    return schema._replace(children=tuple(with_refs(child, members) for child in schema.children))
