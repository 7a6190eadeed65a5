"""Reads a table of schemas from a manifest, and refuses any that the decoder could not safely follow."""

import enum
import inspect
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..errors import Damaged
from ..records import pil
from ..records.conversions import is_allowed
from ..records.layout import Pick, ResultRef, Schema
from .classes import KNOWN, find_class, is_substitute, kind_of
from .manifest import FORMS, Manifest, conforms
from .schema_table import MOST_NODES

MOST_DEPTH = 128
MOST_DIMENSIONS = 64
_WORDS = {"bool": 1, "int": 1, "float": 1, "text": 2, "bytes": 2, "numbers": 2, "pil": 6}
_PARENTS = ("record", "call", "sequence", "mapping", "object", "typed")
_MUTABLE = ("pil", "tensor", "array", "numbers", "mapping", "object", "typed")
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, AttributeError)


class StoredSchemas(Sequence[Schema]):
    """A cache's schemas. Each is assembled when first needed, since every sample may have its own.

    `offered` are classes that the samples may hold, and `adapt` rewrites each schema.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        offered: Iterable[type] = (),
        adapt: Callable[[Schema], Schema] | None = None,
    ) -> None:
        self._read(folder, manifest.forms, {each["site"] for each in manifest.transforms}, offered, adapt)

    def _read(
        self,
        folder: Path | None,
        forms: dict[str, Any],
        sites: set[int],
        offered: Iterable[type],
        adapt: Callable[[Schema], Schema] | None,
    ) -> None:
        self._folder, self._sites, self._adapt = folder, sites, adapt
        self._roots: list[int] = forms["roots"]
        self._schemas: dict[int, Schema] = {}
        self._nodes: list[tuple[str, Any, list[int]]] = []
        try:
            classes, descriptions = list(offered), forms["classes"]
            self._classes = {name: find_class(entry, classes) for name, entry in descriptions.items()}
            self._read_nodes(forms["nodes"])
            _require(all(self._nodes[root][0] == "record" for root in self._roots))
        except _MALFORMED as error:
            raise self._damaged(error) from None

    @property
    def substitutes(self) -> list[str]:
        """The names of the classes that were not found."""
        return [cls.__name__ for cls in self._classes.values() if is_substitute(cls)]

    def __len__(self) -> int:
        return len(self._roots)

    def __getitem__(self, number: Any) -> Any:
        if number not in self._schemas:
            schema = self.as_written(number)
            self._schemas[number] = self._adapt(schema) if self._adapt else schema
        return self._schemas[number]

    def as_written(self, number: int) -> Schema:
        """Return the schema that accounts for all of a record. An adapted one may leave parts out."""
        root = self._roots[number]
        try:
            return _Assembly(self._nodes).record(root)
        except _MALFORMED as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> Damaged:
        return Damaged(f"the manifest's table of schemas cannot be used ({error})", self._folder)

    def _read_nodes(self, nodes: list[Any]) -> None:
        sizes: list[int] = []
        depths: list[int] = []
        for tag, meta, children in nodes:
            _require(not children or tag in _PARENTS)
            sizes.append(1 + sum(sizes[child] for child in children))
            depths.append(1 + max((depths[child] for child in children), default=0))
            if sizes[-1] > MOST_NODES or depths[-1] > MOST_DEPTH:
                raise ValueError(f"a schema is over the limit of {MOST_NODES:,} nodes or {MOST_DEPTH} levels")
            self._nodes.append((tag, self._meta(tag, meta, children), children))

    def _meta(self, tag: str, meta: Any, children: list[int]) -> Any:
        if tag in ("record", "bool", "int", "float", "bytes"):
            return bytes if tag == "bytes" else None
        if tag == "const":
            _require((value := self._constant(meta)) is None or isinstance(value, enum.Enum | torch.dtype))
            return value
        if tag == "text":
            return self._class(meta, int, complex, str, np.str_, "path")
        if tag == "sequence":
            cls = self._class(meta, tuple, list, torch.Size, "namedtuple")
            _require(len(getattr(cls, "_fields", children)) == len(children))
            _require(cls is not torch.Size or all(self._nodes[child][0] == "int" for child in children))
            return cls
        if tag in ("mapping", "object", "typed"):
            return self._keyed(tag, meta[0], meta[1], children)
        if tag in ("scalar", "array", "tensor"):
            return self._dense(tag, self._constant(meta[0]), *meta[1:])
        if tag == "hole":
            _require(conforms(meta, (int, [(lambda key: type(key) in (int, str), {int, None, list})])))
            _require(all(is_allowed(key, more) for key, more in meta[1] if type(more) is list))
            picks = (
                Pick(key, None, tuple(more)) if type(more) is list else Pick(key, more)
                for key, more in meta[1]
            )
            return ResultRef(meta[0], tuple(picks))
        if tag == "pil":
            _require(type(meta) is str and pil.bits_per_pixel(meta) > 0)
        elif tag == "numbers":
            _require(meta in ("int64", "float64"))
        elif tag == "call":
            _require(type(meta) is int and meta in self._sites and len(children) == 1)
        else:
            _require(tag == "again" and conforms(meta, int))
        return meta

    def _keyed(self, tag: str, name: str, written: list[Any], children: list[int]) -> Any:
        keys = tuple(map(self._constant, written))
        _require(len(set(keys)) == len(children[1:] if tag == "typed" else children) == len(keys))
        if tag == "mapping":
            return self._class(name, dict, OrderedDict), keys
        _require(tag == "object" or self._nodes[children[0]][0] == "tensor")
        cls = self._class(name, *(("tv_tensor",) if tag == "typed" else (SimpleNamespace, "dataclass")))
        for key in keys:  # Setting one must run no code.
            _require(type(key) is str and not key.startswith("__"))
            found = inspect.getattr_static(cls, key, None)
            _require(type(found) is MemberDescriptorType or not hasattr(type(found), "__set__"))
        return cls, keys

    def _dense(self, tag: str, dtype: Any, ndim: int, *hwc: bool) -> Any:
        _require(type(ndim) is int and 0 <= ndim <= (0 if tag == "scalar" else MOST_DIMENSIONS))
        if tag == "tensor":
            _require(type(dtype) is torch.dtype and not str(dtype).startswith("torch.q"))
            _require(hwc == (False,) or (hwc == (True,) and ndim == 3))
        else:
            _require(isinstance(dtype, np.dtype) and not (hwc or dtype.hasobject or dtype.subdtype))
        return dtype, ndim, *hwc

    def _class(self, name: str, *allowed: Any) -> Any:
        cls = KNOWN.get(name) or self._classes[name]
        _require(cls in allowed or kind_of(cls) in allowed)
        return cls

    def _constant(self, written: Any) -> Any:
        if type(written) is not list:
            _require(type(written) is not dict)
            return written
        kind, *content = written
        if kind in ("tuple", "list"):
            return (tuple if kind == "tuple" else list)(map(self._constant, content))
        if kind in ("float", "bytes"):
            return (float if kind == "float" else bytes).fromhex(*content)
        if kind == "enum":
            cls = self._class(content[0], "enum", "intenum", "strenum", "flag", "intflag")
            return cls(int(content[1])) if issubclass(cls, enum.Flag) else cls[content[1]]
        if kind == "torch":
            _require(type(dtype := vars(torch).get(content[0])) is torch.dtype)
            return dtype
        if kind == "numpy":
            return np.lib.format.descr_to_dtype(self._constant(content[0]))
        if kind == "text":
            return self._class(content[0], np.str_, "path")(str(content[1]))
        _require(kind == "scalar")
        return np.frombuffer(bytes.fromhex(content[1]), self._constant(content[0]))[0]


def schema_in(text: bytes) -> Schema:
    """Return the one schema of a table that is in no manifest. Raises Damaged."""
    schemas = StoredSchemas.__new__(StoredSchemas)
    try:
        _require(conforms(forms := json.loads(text), FORMS) and len(forms["roots"]) == 1)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"a table of schemas cannot be used ({error})") from None
    schemas._read(None, forms, set(), (), None)
    return schemas.as_written(0)


class _Assembly:
    """One pass that gives each node its words, as the encoder did, and checks references to earlier nodes."""

    def __init__(self, nodes: list[tuple[str, Any, list[int]]]) -> None:
        self._nodes = nodes
        self._words = self._calls = self._objects = 0

    def record(self, root: int) -> Schema:
        *calls, sample = self._nodes[root][2]
        children = []
        for call in calls:
            tag, site, (argument,) = self._nodes[call]
            _require(tag == "call")
            children.append(Schema(tag, site, (self._value(argument),)))
            self._calls += 1
        children.append(self._value(sample))
        return Schema("record", self._words, tuple(children))

    def _value(self, number: int) -> Schema:
        tag, meta, children = self._nodes[number]
        _require(tag not in ("record", "call"))
        _require(tag != "hole" or meta.call < self._calls)
        _require(tag != "again" or meta < self._objects)
        words = 1 + meta[1] if tag in ("scalar", "array", "tensor") else _WORDS.get(tag, 0)
        word, self._words = self._words if words else 0, self._words + words
        if tag == "typed":  # Its plain tensor has no number of its own.
            self._objects -= 1
        schema = Schema(tag, meta, tuple(map(self._value, children)), word)
        if is_numbered(tag, meta):
            self._objects += 1
        return schema


def is_numbered(tag: str, meta: Any) -> bool:
    """Return whether "again" can refer to such a node."""
    return tag in _MUTABLE or (tag == "sequence" and meta is list)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a node is malformed")
