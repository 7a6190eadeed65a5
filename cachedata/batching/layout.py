"""What making a batch of one form takes: which fields go through which steps."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..records.layout import Schema
from ..tracing.batchability import batchable_schema, results_in
from ..tracing.plan import Plan
from ..transforms.batch_rng import combine
from .field_batch import FieldPlan


class Layout(NamedTuple):
    #: By call number for deferred calls; by `leaf_key` for image tensors that are stored finished.
    routes: dict[int, FieldPlan]
    #: The sample's form. None if each sample must be replayed whole instead.
    sample: Schema | None


def leaf_key(schema: Schema) -> int:
    return -1 - (schema.children[0] if schema.tag == "typed" else schema).word


def layout_of(schema: Schema, plan: Plan) -> Layout:
    if (record := batchable_schema(schema, plan)) is None:
        return Layout({}, None)
    *calls, sample = record.children
    routes: dict[int, FieldPlan] = {}
    for number, call in enumerate(calls):
        cut, source = plan[call.meta], call.children[0]
        first = FieldPlan(source.children[0] if cut.joint else source, (), (), cut.joint)
        route = routes[source.meta.call] if source.tag == "hole" else first
        if source.tag == "hole" and results_in(record).count(source.meta.call) > 1:
            route = route._replace(forks=(*route.forks, len(route.steps)))
        streams = tuple(combine(number, place) for place in range(cut.at, len(cut.steps)))
        routes[number] = route._replace(steps=route.steps + cut.live, streams=route.streams + streams)
    routes = {number: routes[number] for number in sorted(set(results_in(sample)))}
    # Stored images also go through the kernels, for their threads and recycled buffers.
    routes.update({leaf_key(leaf): FieldPlan(leaf, (), ()) for leaf in _kernel_inputs(sample)})
    return Layout(routes, sample)


def _kernel_inputs(schema: Schema) -> Iterator[Schema]:
    tensor = schema.children[0] if schema.tag == "typed" else schema
    if tensor.tag != "tensor":
        for child in schema.children:
            yield from _kernel_inputs(child)
    elif tensor.meta[1] == 3 and tensor.meta[0] in (torch.uint8, torch.float32):
        yield schema
