"""A lane whose value may be a bundle: an image with its masks, boxes and key points.

Each member goes through the same steps with the same draws. A draw is a hash, so members of one size get the
same parameters without knowing of each other.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.utils._pytree import tree_flatten, tree_unflatten

from ..kernels.runner import Runner
from ..records.decode import Decoder
from ..records.layout import Pick, ResultRef, Schema
from ..transforms.lowering import Lowering
from ..transforms.points import Points
from ..transforms.registry import draws_by_size, rule_for
from ..transforms.specs import InputSpec, JointSpec, joint_spec_in
from .field_batch import FieldBatch, Lowered, Progress
from .targets import Masks, Moved, Stacks

_CONTAINERS = "sequence", "mapping"
#: Forms of what is neither a container nor a plain value.
_OBJECTS = "pil", "tensor", "typed", "array", "object"


class _Opened(NamedTuple):
    """Bundles taken apart."""

    bundle: JointSpec
    image: FieldBatch
    #: For each target, its Stacks, or else its values.
    targets: list[Any]
    #: Makes a row's bundle again, from its members.
    close: Callable[[int, list[Any]], Any]
    #: If the bundles are still in the store: their form, with a hole for each member.
    schema: Schema | None = None


@dataclass
class JointFieldBatch(FieldBatch):
    #: While kernels hold a bundle's members.
    members: tuple[_Opened, dict[int, Any]] | None = None

    def launch(self, runner: Runner) -> None:
        if self.finished or self.state.computed or self.lower(runner):
            super().launch(runner)
        elif rule_for(self.route.steps[self.state.done].function) and (opened := self._open()):
            self._launch_members(opened, runner)

    def values(self) -> list[Any]:
        if self.members:
            (opened, members), self.members = self.members, None
            rows = zip(*(member.values() for member in members.values()), strict=True)
            self.state.values = [opened.close(row, list(values)) for row, values in enumerate(rows)]
            self.state.computed = False
        return super().values()

    def part_at(self, path: tuple[Pick, ...]) -> tuple[Schema, dict[int, Any]] | None:
        """The form of a part of the finished bundles, and the members that fill its holes."""
        if not self.members or (schema := self.members[0].schema) is None:
            return None
        for key, length in path:
            keys: Any = schema.meta[1] if schema.tag == "mapping" else range(len(schema.children))
            unpacks = length is None or (schema.tag, length) == ("sequence", len(keys))
            if schema.tag not in _CONTAINERS or key not in keys or not unpacks:
                return None
            schema = schema.children[keys.index(key)]
        return schema, self.members[1]

    def _open(self) -> _Opened | None:
        if self.state.values is None:
            if self.route.source.tag not in _CONTAINERS:
                return None
            if opened := self._open_stored():
                return opened
        values = self.values()
        if not isinstance(values[0], tuple | list | dict):
            return None
        flat = [tree_flatten(value) for value in values]
        found = [joint_spec_in(leaves) for leaves, _ in flat]
        places = [one[1] for one in found if one and found[0] and one[0] == found[0][0]]
        if not found[0] or len(places) < len(values):
            return None
        image, *targets = zip(
            *([leaves[n] for n in own] for (leaves, _), own in zip(flat, places, strict=True)), strict=True
        )
        if any(len({value.ndim for value in target}) > 1 for target in targets):
            return None

        def close(row: int, members: list[Any]) -> Any:
            leaves, spec = flat[row]
            for place, member in zip(places[row], members, strict=True):
                leaves[place] = member
            return tree_unflatten(leaves, spec)

        kinds = found[0][0].members[1:]
        sources = [
            Stacks.packed(t) if k.type == "mask" else list(t) for k, t in zip(kinds, targets, strict=True)
        ]
        lane = FieldBatch(self.route, self.rows, self.keys, Progress(self.state.done, list(image)))
        return _Opened(found[0][0], lane, sources, close)

    def _open_stored(self) -> _Opened | None:
        rows, objects = self.rows, list(_objects(self.route.source))
        decoders = [Decoder.of_row(rows, row) for row in range(len(rows))]
        if not (found := joint_spec_in([decoders[0].read(node) for node in objects])):
            return None
        nodes = [objects[place] for place in found[1]]
        targets = [
            Stacks.stored(rows, node) if kind.type == "mask" else [decoder.read(node) for decoder in decoders]
            for kind, node in zip(found[0].members[1:], nodes[1:], strict=True)
        ]
        if any(target is None for target in targets):
            return None
        schema = _with_refs(self.route.source, nodes)

        def close(row: int, members: list[Any]) -> Any:
            return Decoder.of_row(rows, row, lambda ref: members[ref.call]).read(schema)

        return _Opened(
            found[0],
            FieldBatch(self.route._replace(source=nodes[0]), rows, self.keys),
            targets,
            close,
            schema,
        )

    def _launch_members(self, opened: _Opened, runner: Runner) -> None:
        image, (bundle, _, targets, *_) = opened.image, opened
        if (source := image.source(runner)) is None:
            return
        kind, images = source
        batches = [Lowering(kind, images.sizes, images.planar), *map(_lowering, bundle.members[1:], targets)]
        place = self.state.done
        while actions := self.action(place, bundle._replace(members=tuple(b.kind for b in batches))):
            alike = all((batch.size == batches[0].size).all() for batch in batches)
            if not alike and draws_by_size(self.route.steps[place].function):
                break
            for batch, action in zip(batches, actions, strict=True):
                self.apply(action, batch, place)
            place += 1
        if place == self.state.done:
            return
        image.start(Lowered.of(images, batches[0], place), runner)
        last = place == len(self.route.steps) and opened.schema is not None
        members = [
            Moved(batch) if isinstance(batch, Points) else Masks(target, batch, runner, last)
            for batch, target in zip(batches[1:], targets, strict=True)
        ]
        self.members = opened, dict(enumerate((image, *members)))
        self.state = replace(self.state, done=place, values=None, computed=True)


def _lowering(kind: InputSpec, target: Any) -> Lowering:
    return Lowering(kind, target.shapes[-2:], True) if kind.type == "mask" else Points(kind, list(target))


def _objects(schema: Schema) -> Iterator[Schema]:
    if schema.tag in _OBJECTS:
        yield schema
    else:
        for child in schema.children:
            yield from _objects(child)


def _with_refs(schema: Schema, members: list[Schema]) -> Schema:
    if schema in members:
        return Schema("hole", ResultRef(members.index(schema)))
    return schema._replace(children=tuple(_with_refs(child, members) for child in schema.children))
