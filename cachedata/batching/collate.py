"""`default_collate`'s result for records of one schema, made field by field, not sample by sample."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate
from torchvision.tv_tensors import TVTensor

from ..kernels.primitives import Convert, Window
from ..records.conversions import cast_by
from ..records.decode import Decoder
from ..records.layout import RecordBatch, ResultRef, Schema
from .batch_plan import leaf_key
from .joint_batch import Fields, JointFieldBatch

#: The entries of `default_collate_fn_map` that this module does the work of.
_TORCHS_OWN: dict[Any, Any] = {
    torch.Tensor: torch_collate.collate_tensor_fn,
    np.ndarray: torch_collate.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): torch_collate.collate_numpy_scalar_fn,
    float: torch_collate.collate_float_fn,
    int: torch_collate.collate_int_fn,
    str: torch_collate.collate_str_fn,
    bytes: torch_collate.collate_str_fn,
}
_NUMBERS = {"int": int, "float": float, "bool": bool}


def collate(
    schema: Schema, rows: RecordBatch, fields: Fields, container: type = list, joined: bool = False
) -> Any:
    """Collate one node. `container` is what `default_collate` would hold its values in, as strings show.

    Rows that were `joined` are collated as `joinable_bytes` foresaw, whatever has been registered since.
    """
    tag, meta, children, word = schema
    if not joined and _has_registered_function(schema):
        return default_collate(container(separate(schema, rows, fields)))
    if tag == "int":
        return torch.from_numpy(rows.words[word].copy())
    if tag in ("float", "bool"):
        words = rows.words[word]
        return torch.from_numpy(words.view(np.float64).copy() if tag == "float" else words.astype(bool))
    if tag == "sequence" and meta is not torch.Size:
        items = [collate(child, rows, fields, tuple, joined) for child in children]
        return meta._make(items) if hasattr(meta, "_make") else items
    if tag == "mapping":
        items = [collate(child, rows, fields, list, joined) for child in children]
        return meta[0](zip(meta[1], items, strict=True))
    if tag == "hole" and any(pick.arguments is not None for pick in meta.path):
        return _converted(meta, rows, fields, container)
    owner = fields[meta.call] if tag == "hole" else None
    if isinstance(owner, JointFieldBatch) and (part := owner.part_at(meta.path)):
        return collate(part[0], rows, part[1], container, joined)
    batch = None
    if (key := _field_key(schema, fields)) is not None:
        batch = fields[key].stacked()
    elif tag in ("tensor", "array", "scalar"):
        batch = _from_store(schema, rows)
    return default_collate(container(separate(schema, rows, fields))) if batch is None else batch


def _converted(ref: ResultRef, rows: RecordBatch, fields: Fields, container: type) -> Any:
    """Collate a result that the dataset converts. The other members of its call stay in the kernels."""
    first = next(n for n, pick in enumerate(ref.path) if pick.arguments is not None)
    schema, rest = Schema("hole", ResultRef(ref.call, ref.path[:first])), ResultRef(0, ref.path[first:])
    owner = fields[ref.call]
    if isinstance(owner, JointFieldBatch) and (part := owner.part_at(schema.meta.path)):
        schema, fields = part
    (name, _, arguments), *others = rest.path
    dtype, key = None if others else cast_by(str(name), arguments or ()), _field_key(schema, fields)
    if dtype is None or key is None or (batch := fields[key].stacked()) is None:
        return default_collate(
            container(rest.select(x, may_share=True) for x in separate(schema, rows, fields))
        )
    if isinstance(batch, torch.Tensor):
        return batch.to(dtype)
    if dtype == batch.dtype:
        return batch
    cast = Window.copy_of(batch.last_window.size, batch.dtype).then(Convert(dtype, "none"))
    return batch._replace(passes=[*batch.passes, cast])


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
    if _has_registered_function(schema):
        return None
    if tag in ("int", "float", "bool"):
        return 8
    if tag == "mapping" or (tag == "sequence" and meta is not torch.Size):
        parts = [joinable_bytes(child, rows, fields) for child in children]
        return None if None in parts else sum(filter(None, parts))
    if (key := _field_key(schema, fields)) is not None:
        return fields[key].bytes_each()
    shape = _stored_shape(schema, rows) if tag in ("tensor", "array", "scalar") else None
    return None if shape is None else math.prod(shape) * meta[0].itemsize


def _has_registered_function(schema: Schema) -> bool:
    """Return whether `default_collate` may give the node's values to a function that is not torch's own."""
    functions = torch_collate.default_collate_fn_map
    if functions == _TORCHS_OWN:
        return False
    keys = tuple(
        key for key in {**_TORCHS_OWN, **functions} if functions.get(key) is not _TORCHS_OWN.get(key)
    )
    tag, meta, *_ = schema
    if tag in _NUMBERS:
        classes = [_NUMBERS[tag]]
    elif tag in ("sequence", "mapping"):
        classes = [meta if tag == "sequence" else meta[0]]
    elif tag in ("tensor", "array", "scalar", "typed"):
        own = {"tensor": torch.Tensor, "array": np.ndarray, "typed": meta[0]}.get(tag) or meta[0].type
        classes = [own, torch.Tensor]
    elif tag == "hole":  # What the kernels can make of it: a tensor of any of torchvision's types.
        classes = [torch.Tensor, np.ndarray, *_with_subclasses(TVTensor)]
    else:
        return False
    return any(issubclass(cls, keys) for cls in classes)


def _with_subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [cls, *(each for child in children for each in _with_subclasses(child))]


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
    is_raw = rows.words[schema.word].min() >= 0
    if any(hwc) or not (numeric and is_raw) or not shapes[:, 0].all() or (shapes != shapes[:, :1]).any():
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
