"""Finds the fields that have one size in every sample. The zarr back end keeps each as an ordinary array."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...records.layout import Record, Schema

#: Each takes a file in every shard, so the smallest of any more stay in the records.
_MOST_FIELDS = 16
ZARR_DTYPES = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_NUMBERS = {"int": "int64", "float": "float64", "bool": "bool"}
_PIL_DTYPES = {"L": "uint8", "P": "uint8", "I": "int32", "F": "float32", "I;16": "uint16"}
_PIL_BANDS = {"LA": 2, "PA": 2, "RGB": 3, "YCbCr": 3, "HSV": 3, "RGBA": 4, "CMYK": 4}


class Field(NamedTuple):
    name: str
    word: int
    dtype: str
    #: Of one sample's value, as it lies in memory.
    shape: tuple[int, ...]
    #: Whether it is a payload, and so leaves the record. A number stays in the header too.
    moved: bool
    #: What zarr's dtype and shape cannot say.
    holds: str

    @classmethod
    def from_json(cls, entry: Sequence[Any]) -> "Field":
        return cls._make(entry)._replace(shape=tuple(entry[3]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def fields_in(record: Record) -> list[Field]:
    words = header_of(record)
    found = (_field(name, node, words) for name, node in _leaves(record.schema))
    return [field for field in found if field is not None and field.nbytes]


def common_fields(records: Sequence[Record]) -> list[Field]:
    if not records:
        return []
    everywhere = set.intersection(*(set(fields_in(record)) for record in records))
    by_name = {field.name.lower(): field for field in fields_in(records[0]) if field in everywhere}
    return sorted(by_name.values(), key=lambda field: -field.nbytes)[:_MOST_FIELDS]


def header_of(record: Record) -> list[int]:
    return memoryview(record.data)[: 8 * record.schema.meta].cast("q").tolist()


def _leaves(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield each value with its path in the sample. A call's input is named for where the result lands."""
    *calls, sample = schema.children
    inputs = {number: call.children[0] for number, call in enumerate(calls)}

    def visit(node: Schema, path: tuple[Any, ...]) -> Iterator[tuple[str, Schema]]:
        if node.tag == "hole" and node.meta.call in inputs:
            yield from visit(inputs.pop(node.meta.call), ("input", *path) if node.meta.path else path)
        elif node.tag == "typed":
            yield from visit(node.children[0], path)
        elif node.children:
            keys = getattr(node.meta, "_fields", None) if node.tag == "sequence" else node.meta[1]
            for key, child in zip(keys or range(len(node.children)), node.children, strict=True):
                yield from visit(child, (*path, key))
        else:
            name = ".".join(re.sub(r"\W", "_", str(key), flags=re.ASCII) or "_" for key in path) or "sample"
            if len(name) <= 100 and name != "zarr.json" and not name.startswith("__"):
                yield name, node

    return visit(sample, ())


def _field(name: str, node: Schema, words: list[int]) -> Field | None:
    tag, meta, _, word = node
    if tag in _NUMBERS:
        return Field(name, word, _NUMBERS[tag], (), False, tag)
    if tag == "numbers":
        return Field(name, word, meta, (words[word + 1],), True, "list")
    if tag == "pil" and (meta in _PIL_DTYPES or meta in _PIL_BANDS):
        sides = (*words[word + 1 : word + 3], *([_PIL_BANDS[meta]] if meta in _PIL_BANDS else []))
        return Field(name, word, _PIL_DTYPES.get(meta, "uint8"), sides, True, f"PIL image, mode {meta}")
    if tag not in ("scalar", "array", "tensor"):
        return None
    dtype, shape, holds = str(meta[0]).removeprefix("torch."), words[word + 1 : word + 1 + meta[1]], tag
    if tag == "tensor" and meta[2]:
        shape, holds = [*shape[1:], shape[0]], "tensor, channels last"
    if meta[0] is torch.bfloat16:
        dtype, holds = "uint16", f"{holds}, bits of bfloat16"
    return Field(name, word, dtype, tuple(shape), True, holds) if dtype in ZARR_DTYPES else None
