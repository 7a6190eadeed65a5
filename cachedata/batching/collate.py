"""`default_collate`'s result for records of one form, made field by field, not sample by sample."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..records.decode import Decoder
from ..records.layout import RecordBatch, Schema
from .joint_batch import JointFieldBatch
from .layout import leaf_key


def collate(
    schema: Schema, rows: RecordBatch, lanes: dict[int, JointFieldBatch], container: type = list
) -> Any:
    """`container` is what `default_collate` would hold this node's values in. It shows for strings."""
    tag, meta, children, word = schema
    if tag == "int":
        return torch.from_numpy(rows.words[word].copy())
    if tag in ("float", "bool"):
        words = rows.words[word]
        return torch.from_numpy(words.view(np.float64).copy() if tag == "float" else words.astype(bool))
    if tag == "sequence" and meta is not torch.Size:
        fields = [collate(child, rows, lanes, tuple) for child in children]
        return meta._make(fields) if hasattr(meta, "_make") else fields
    if tag == "mapping":
        return meta[0](zip(meta[1], (collate(child, rows, lanes) for child in children), strict=True))
    batch: Any = None
    if (
        tag == "hole"
        and isinstance(lane := lanes[meta.call], JointFieldBatch)
        and (part := lane.part_at(meta.path))
    ):
        return collate(part[0], rows, part[1], container)
    if tag == "hole" and not meta.path:
        batch = lanes[meta.call].stacked()
    elif tag in ("tensor", "typed") and leaf_key(schema) in lanes:
        batch = lanes[leaf_key(schema)].stacked()
    elif tag in ("tensor", "array", "scalar"):
        batch = _from_store(schema, rows)
    return default_collate(container(separate(schema, rows, lanes))) if batch is None else batch


def separate(schema: Schema, rows: RecordBatch, lanes: dict[int, JointFieldBatch]) -> list[Any]:
    """One node's value in each sample."""
    tag, meta, children, word = schema
    if tag == "int":
        return rows.words[word].tolist()
    if tag == "hole" and not meta.path:
        return lanes[meta.call].values()
    if tag in ("tensor", "typed") and leaf_key(schema) in lanes:
        return lanes[leaf_key(schema)].values()
    if tag == "sequence" and children:
        fields = zip(*(separate(child, rows, lanes) for child in children), strict=True)
        return list(map(getattr(meta, "_make", meta), fields))

    # A lane is asked only if a hole needs it: a file name must not bring deferred kernels back to the host.
    def read(row: int) -> Any:
        return Decoder.of_row(rows, row, lambda ref: ref.picked(lanes[ref.call].values()[row])).read(schema)

    return [read(row) for row in range(len(rows))]


def joinable_bytes(schema: Schema, rows: RecordBatch, lanes: dict[int, JointFieldBatch]) -> int | None:
    """What one sample adds to a collation, if every run of these rows would collate to a slice of the whole.

    An image counts as the largest that it is on its way. The lanes have been lowered.
    """
    tag, meta, children, _ = schema
    if tag in ("int", "float", "bool"):
        return 8
    if tag == "mapping" or (tag == "sequence" and meta is not torch.Size):
        parts = [joinable_bytes(child, rows, lanes) for child in children]
        return None if None in parts else sum(filter(None, parts))
    if tag == "hole" and not meta.path:
        return lanes[meta.call].bytes_each()
    if tag in ("tensor", "typed") and leaf_key(schema) in lanes:
        return lanes[leaf_key(schema)].bytes_each()
    shape = _stored_shape(schema, rows) if tag in ("tensor", "array", "scalar") else None
    return None if shape is None else math.prod(shape) * meta[0].itemsize


def _stored_shape(schema: Schema, rows: RecordBatch) -> list[int] | None:
    """None unless all rows hold numbers, in one shape and as they would lie in a batch."""
    dtype, ndim, *hwc = schema.meta
    shapes = rows.words[schema.word + 1 : schema.word + 1 + ndim]
    numeric = schema.tag == "tensor" or (dtype.kind in "biufc" and dtype.isnative)
    if any(hwc) or not numeric or not shapes[:, 0].all() or (shapes != shapes[:, :1]).any():
        return None
    return shapes[:, 0].tolist()


def _from_store(schema: Schema, rows: RecordBatch) -> torch.Tensor | None:
    if (shape := _stored_shape(schema, rows)) is None:
        return None
    dtype = schema.meta[0]
    nbytes = math.prod(shape) * dtype.itemsize
    data = np.lib.stride_tricks.sliding_window_view(rows.data, nbytes)[rows.starts + rows.words[schema.word]]
    flat = (
        torch.from_numpy(data).view(dtype) if schema.tag == "tensor" else torch.from_numpy(data.view(dtype))
    )
    return flat.view(len(rows), *shape)
