"""`default_collate`'s result for records of one form, made field by field, not sample by sample."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..store.decode import Decoder
from ..store.layout import Form, Rows
from .lane import Lane
from .layout import leaf_key
from .packing import stacked


def collate(form: Form, rows: Rows, lanes: dict[int, Lane], container: type = list) -> Any:
    """`container` is what `default_collate` would hold this node's values in. It shows for strings."""
    tag, meta, children, word = form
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
    batch = None
    if tag == "hole" and not meta.path:
        batch = _from_kernels(lanes[meta.call])
    elif tag in ("tensor", "typed") and leaf_key(form) in lanes:
        batch = _from_kernels(lanes[leaf_key(form)])
    elif tag in ("tensor", "array", "scalar"):
        batch = _from_store(form, rows)
    return default_collate(container(separate(form, rows, lanes))) if batch is None else batch


def separate(form: Form, rows: Rows, lanes: dict[int, Lane]) -> list[Any]:
    """One node's value in each sample."""
    tag, meta, children, word = form
    if tag == "int":
        return rows.words[word].tolist()
    if tag == "hole" and not meta.path:
        return lanes[meta.call].values()
    if tag in ("tensor", "typed") and leaf_key(form) in lanes:
        return lanes[leaf_key(form)].values()
    if tag == "sequence" and children:
        fields = zip(*(separate(child, rows, lanes) for child in children), strict=True)
        return list(map(getattr(meta, "_make", meta), fields))
    results = {call: lane.values() for call, lane in lanes.items() if call >= 0}

    def read(row: int) -> Any:
        return Decoder.of_row(rows, row, lambda hole: hole.picked(results[hole.call][row])).read(form)

    return [read(row) for row in range(len(rows))]


def _from_kernels(lane: Lane) -> torch.Tensor | None:
    images = lane.output()
    batch = stacked(images) if images and lane.state.kind and lane.state.kind.is_tensor else None
    # One result may land in two fields, as an autoencoder's input and target. They must not share memory.
    taken, lane.taken = lane.taken, True
    return batch.clone() if taken and batch is not None else batch


def _from_store(form: Form, rows: Rows) -> torch.Tensor | None:
    dtype, ndim, *hwc = form.meta
    shapes = rows.words[form.word + 1 : form.word + 1 + ndim]
    shape = shapes[:, 0].tolist()
    nbytes = math.prod(shape) * dtype.itemsize
    numeric = form.tag == "tensor" or (dtype.kind in "biufc" and dtype.isnative)
    if any(hwc) or not numeric or nbytes == 0 or (shapes != shapes[:, :1]).any():
        return None
    data = np.lib.stride_tricks.sliding_window_view(rows.data, nbytes)[rows.starts + rows.words[form.word]]
    flat = torch.from_numpy(data).view(dtype) if form.tag == "tensor" else torch.from_numpy(data.view(dtype))
    return flat.view(len(rows), *shape)
