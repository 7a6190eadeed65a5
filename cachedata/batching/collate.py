"""`default_collate`'s result for records of one schema, made field by field, not sample by sample."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..records.decode import Decoder
from ..records.layout import RecordBatch, Schema
from .batch_plan import leaf_key
from .joint_batch import Fields, JointFieldBatch


def collate(schema: Schema, rows: RecordBatch, fields: Fields, container: type = list) -> Any:
    """Collate one node. `container` is what `default_collate` would hold its values in, as strings show."""
    tag, meta, children, word = schema
    if tag == "int":
        return torch.from_numpy(rows.words[word].copy())
    if tag in ("float", "bool"):
        words = rows.words[word]
        return torch.from_numpy(words.view(np.float64).copy() if tag == "float" else words.astype(bool))
    if tag == "sequence" and meta is not torch.Size:
        items = [collate(child, rows, fields, tuple) for child in children]
        return meta._make(items) if hasattr(meta, "_make") else items
    if tag == "mapping":
        return meta[0](zip(meta[1], (collate(child, rows, fields) for child in children), strict=True))
    owner = fields[meta.call] if tag == "hole" else None
    if isinstance(owner, JointFieldBatch) and (part := owner.part_at(meta.path)):
        return collate(part[0], rows, part[1], container)
    batch = None
    if (key := _field_key(schema, fields)) is not None:
        batch = fields[key].stacked()
    elif tag in ("tensor", "array", "scalar"):
        batch = _from_store(schema, rows)
    return default_collate(container(separate(schema, rows, fields))) if batch is None else batch


def separate(schema: Schema, rows: RecordBatch, fields: Fields) -> list[Any]:
    """Return one node's value in each sample."""
    tag, meta, children, word = schema
    if tag == "int":
        return rows.words[word].tolist()
    if (key := _field_key(schema, fields)) is not None:
        return fields[key].values()
    if tag == "sequence" and children:
        items = zip(*(separate(child, rows, fields) for child in children), strict=True)
        return list(map(getattr(meta, "_make", meta), items))

    # Only a result ref asks a field for values: a file name must not bring deferred kernels to the host.
    def read(row: int) -> Any:
        return Decoder.of_row(rows, row, lambda ref: ref.select(fields[ref.call].values()[row])).read(schema)

    return [read(row) for row in range(len(rows))]


def joinable_bytes(schema: Schema, rows: RecordBatch, fields: dict[int, JointFieldBatch]) -> int | None:
    """Return what a sample adds to a collation, if any span of the rows collates to a slice of the whole.

    An image counts as the largest that it is on its way. The fields have been lowered.
    """
    tag, meta, children, _ = schema
    if tag in ("int", "float", "bool"):
        return 8
    if tag == "mapping" or (tag == "sequence" and meta is not torch.Size):
        parts = [joinable_bytes(child, rows, fields) for child in children]
        return None if None in parts else sum(filter(None, parts))
    if (key := _field_key(schema, fields)) is not None:
        return fields[key].bytes_each()
    shape = _stored_shape(schema, rows) if tag in ("tensor", "array", "scalar") else None
    return None if shape is None else math.prod(shape) * meta[0].itemsize


def _field_key(schema: Schema, fields: Fields) -> int | None:
    """Return the key of the field whose values are exactly this node's."""
    if schema.tag == "hole":
        return None if schema.meta.path else schema.meta.call
    return key if schema.tag in ("tensor", "typed") and (key := leaf_key(schema)) in fields else None


def _stored_shape(schema: Schema, rows: RecordBatch) -> list[int] | None:
    """Return the shape of all rows, if they hold numbers in one shape and as they would lie in a batch."""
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
    if schema.tag == "tensor":
        return torch.from_numpy(data).view(dtype).view(len(rows), *shape)
    return torch.from_numpy(data.view(dtype)).view(len(rows), *shape)
