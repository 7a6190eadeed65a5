"""What making a batch of one schema takes: which fields go through which steps."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..records.layout import Schema
from ..tracing.batchability import batchable_schema, results_in
from ..tracing.plan import Plan
from ..transforms.batch_rng import combine
from .field_batch import FieldPlan
from .patches import pipeline_steps


class BatchPlan(NamedTuple):
    #: By call number for deferred calls; by `leaf_key` for image tensors that are stored finished.
    fields: dict[int, FieldPlan]
    #: The sample's schema. None if each sample must be replayed whole instead.
    sample: Schema | None


def leaf_key(schema: Schema) -> int:
    return -1 - (schema.children[0] if schema.tag == "typed" else schema).word


def plan_batch(schema: Schema, plan: Plan) -> BatchPlan:
    if pipeline_steps(schema, plan) or (record := batchable_schema(schema, plan)) is None:
        return BatchPlan({}, None)
    *calls, sample = record.children
    fields: dict[int, FieldPlan] = {}
    for number, call in enumerate(calls):
        cut, source = plan[call.meta], call.children[0]
        given = source.children[bool(source.children[1].children)] if cut.joint else source
        first = FieldPlan(given, (), (), cut.joint)
        field = fields[source.meta.call] if source.tag == "hole" else first
        if source.tag == "hole" and results_in(record).count(source.meta.call) > 1:
            field = field._replace(forks=(*field.forks, len(field.steps)))
        streams = tuple(combine(number, position) for position in range(cut.at, len(cut.steps)))
        fields[number] = field._replace(steps=field.steps + cut.live, streams=field.streams + streams)
    fields = {number: fields[number] for number in sorted(set(results_in(sample)))}
    # Stored images also go through the kernels, for their threads and recycled buffers.
    fields.update({leaf_key(leaf): FieldPlan(leaf, (), ()) for leaf in _kernel_inputs(sample)})
    return BatchPlan(fields, sample)


def _kernel_inputs(schema: Schema) -> Iterator[Schema]:
    tensor = schema.children[0] if schema.tag == "typed" else schema
    if tensor.tag == "object":  # The decoder reads it whole.
        return
    if tensor.tag != "tensor":
        for child in schema.children:
            yield from _kernel_inputs(child)
    elif tensor.meta[1] == 3 and tensor.meta[0] in (torch.uint8, torch.float32):
        yield schema
