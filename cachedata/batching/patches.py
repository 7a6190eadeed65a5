"""Replays a sample whose live steps are a library's own pipeline, reading only what a crop takes.

The crop is given views of the store. What it returns is then moved to buffers as large as the volumes, so the
patches have the strides, and share the memory, that they would have if all had been copied.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ..introspect import tree
from ..kernels.buffers import BufferPool
from ..records.decode import Decoder
from ..records.layout import RecordBatch, Schema
from ..runtime import rng
from ..tracing.plan import Plan
from ..transforms.adapters import PipelineStep
from ..transforms.steps import Arguments, Chain

#: A smaller tensor is quicker to copy.
_SMALLEST_BYTES = 1 << 16
#: Volumes lie in a sample's dict, or in the dict that stands for one in it. Deeper down are metadata.
_DEPTH = 2


def pipeline_steps(schema: Schema, plan: Plan) -> list[PipelineStep]:
    """Return the live steps of a record that has one call, if all are of a library's pipeline."""
    if len(schema.children) != 2:
        return []
    steps: list[Any] = [step.function for step in plan[schema.children[0].meta].live]
    return steps if all(isinstance(step, PipelineStep) for step in steps) else []


def replay_pipeline(rows: RecordBatch, plan: Plan, chain: Chain, buffers: BufferPool, seeded: bool) -> Any:
    """Return the sample of a record that has `pipeline_steps`. With `seeded`, they draw as torch says."""
    (call, sample), steps = rows.schema.children, pipeline_steps(rows.schema, plan)
    if seeded:
        for step in steps:
            step.seed(rng.draw_seed())
    results: list[Any] = []
    decoder = _Lender.of_row(rows, 0, lambda ref: ref.select(results[0]))
    # The sample itself must get no view, and neither must an object in which none would be found again.
    is_plain = all(n.tag != "again" for n in sample.walk()) and all(n.tag != "object" for n in call.walk())
    decoder.lendable = set(_near(call.children[0], _DEPTH)) if steps[0].only_crops and is_plain else set()
    decoder.lent = set()
    crop, *rest = plan[call.meta].live
    patches = chain.run([crop], Arguments((decoder.read(call.children[0]),), {}))
    if decoder.lent:
        _take_over(patches, decoder.lent, buffers)
    results.append(chain.run(rest, Arguments((patches,), {})))
    return decoder.read(sample)


class _Lender(Decoder):
    """A decoder that gives views of the store for the large tensors among `lendable`."""

    lendable: set[Schema]
    #: The address of each view's storage.
    lent: set[int]

    def _tensor(self, schema: Schema) -> torch.Tensor:
        dtype, ndim, hwc = schema.meta
        shape = self._words[schema.word + 1 : schema.word + 1 + ndim]
        if (
            hwc
            or self._words[schema.word] < 0  # It is encoded.
            or (nbytes := math.prod(shape) * dtype.itemsize) < _SMALLEST_BYTES
            or schema not in self.lendable
        ):
            return super()._tensor(schema)
        view = torch.frombuffer(self._bytes(schema.word, nbytes), dtype=dtype)
        self.lent.add(view.data_ptr())
        return view.view(shape)


def _near(schema: Schema, depth: int) -> Iterator[Schema]:
    if schema.tag == "tensor":
        yield schema
    elif schema.tag == "mapping" and depth:
        for child in schema.children:
            yield from _near(child, depth - 1)


def _take_over(result: Any, lent: set[int], buffers: BufferPool) -> None:
    """Point each view of the store at a buffer, which gets just the values that such views show."""
    volumes: dict[int, torch.Tensor] = {}
    for _, leaf in tree.leaves(result):
        if isinstance(leaf, torch.Tensor):
            view = leaf.as_subclass(torch.Tensor)
            if view.layout == torch.strided and (address := view.untyped_storage().data_ptr()) in lent:
                if address not in volumes:
                    volumes[address] = buffers.take(view.untyped_storage().nbytes(), torch.uint8)
                own = volumes[address].view(view.dtype)
                leaf.data = own.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(view)
