"""Writes schemas as JSON: a flat table of nodes, in which equal subtrees are stored once."""

import enum
import json
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ..errors import CacheError
from ..records.encode import Unstorable
from ..records.layout import Schema
from .classes import name_class

#: The most nodes of one schema: about as many values as one sample may hold.
MOST_NODES = 1_000_000


class SchemaTable:
    """A table that numbers schemas as they come. Merging tables needs none of the samples' classes."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}
        self._nodes: list[Any] = []
        self._node_numbers: dict[str, int] = {}
        self._roots: dict[int, int] = {}
        self._seen: dict[Schema, int] = {}

    def as_json(self) -> dict[str, Any]:
        return {"classes": self._classes, "nodes": self._nodes, "roots": list(self._roots)}

    def add(self, schema: Schema) -> int:
        number = self._seen.get(schema)
        if number is None:
            if sum(1 for _ in schema.walk()) > MOST_NODES:
                raise Unstorable(f"a container of over {MOST_NODES:,} separate values")
            number = self._seen[schema] = self._roots.setdefault(self._tree(schema), len(self._roots))
        return number

    def merge(self, other: dict[str, Any]) -> list[int]:
        """Add another table's JSON, and return the numbers that its schemas have here."""
        self._classes.update(other["classes"])
        nodes: list[int] = []
        for tag, meta, children in other["nodes"]:
            nodes.append(self._node(tag, meta, [nodes[child] for child in children]))
        return [self._roots.setdefault(nodes[root], len(self._roots)) for root in other["roots"]]

    def _tree(self, schema: Schema) -> int:
        return self._node(schema.tag, self._meta(schema), [self._tree(child) for child in schema.children])

    def _node(self, *node: Any) -> int:
        number = self._node_numbers.setdefault(json.dumps(node), len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append(list(node))
        return number

    def _meta(self, schema: Schema) -> Any:
        tag, meta = schema.tag, schema.meta
        if tag == "const":
            return self._constant(meta)
        if tag in ("text", "sequence"):
            return name_class(meta, self._classes)
        if tag in ("scalar", "array"):
            return [self._constant(meta[0]), meta[1]]
        if tag == "tensor":
            return [self._constant(meta[0]), *meta[1:]]
        if tag in ("mapping", "object", "typed"):
            return [name_class(meta[0], self._classes), [self._constant(key) for key in meta[1]]]
        if tag == "hole":
            return [
                meta.call,
                [[key, length] if given is None else [key, list(given)] for key, length, given in meta.path],
            ]
        return None if tag in ("record", "bytes") else meta

    def _constant(self, value: Any) -> Any:
        """Encode a value. JSON's own stand for themselves, and others are lists that start with a kind."""
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls in (float, bytes):
            return [cls.__name__, value.hex()]
        if cls in (tuple, list):
            return [cls.__name__, *map(self._constant, value)]
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return ["enum", name_class(cls, self._classes), member]
        if cls is torch.dtype:
            return ["torch", str(value).removeprefix("torch.")]
        if isinstance(value, np.dtype):
            return ["numpy", self._constant(np.lib.format.dtype_to_descr(value))]
        if cls is np.str_ or isinstance(value, PurePath):
            return ["text", name_class(cls, self._classes), str(value)]
        if isinstance(value, np.number | np.bool_):
            return ["scalar", self._constant(value.dtype), value.tobytes().hex()]
        raise CacheError(
            f"A sample has a dict with the key {value!r}, and a {cls.__name__} cannot be a key in a cache on "
            "disk. Use strings, numbers, bytes, enums or tuples of those."
        )
