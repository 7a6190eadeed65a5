"""Hashes all that an object leads to, part by part, so that a difference can be named."""

import hashlib
import os
import pickle
from collections import OrderedDict, defaultdict, deque
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...introspect.libraries import is_library
from ...runtime.hashing import hash_of
from ...storage.sources import Move
from .describe import Behaviour, Parts, constructors, describe

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_NESTING = frozenset({list, tuple, dict})
_SEQUENCES, _MAPPINGS = (list, tuple, deque), (dict, OrderedDict, defaultdict)
_DATA = (torch.Tensor, np.ndarray, dict, tuple)
#: A larger dict, or a longer list of datasets or steps, gets one hash.
_FEW = 64
_FEW_OBJECTS = 1024
_LONGEST_LABEL = 160
_LARGE = 1 << 16
#: So few plain values, or only these, may be a counter or a memo that has yet to be filled.
_COUNTER = 4
_BLANK = (None, 0)
_COUNTING_DTYPES = (torch.int32, torch.int64)


class Node(NamedTuple):
    """An object that was taken apart, with the name and the label of each child."""

    value: Any
    head: Any
    children: list[tuple[str, str]]


class ObjectHasher:
    """A hash in `parts` for each label, such as `dataset.root`. Each leaves out the labelled parts below.

    Nothing in them depends on addresses, on hash seeds, or on the name of the module that holds the code.
    """

    def __init__(self, large: dict[int, tuple[Any, str]], move: Move | None = None) -> None:
        """`large` remembers the hashes of large arrays, between hashers. Paths are hashed after `move`."""
        self.parts: dict[str, str] = {}
        self.roots: list[str] = []
        self.values: dict[str, Any] = {}
        #: The strings that look like the names of environment variables.
        self.variable_names: set[str] = set()
        self.nodes: dict[str, Node] = {}
        #: The user's functions that are inside a part, as in a long list.
        self.unlabelled_functions: list[FunctionType] = []
        #: The labels of objects, and of containers that hold data, as opposed to counters and empty memos.
        self.filled: set[str] = set()
        #: The lengths of lists, since one that grows is a log.
        self.lengths: dict[str, int] = {}
        #: The labels of objects that have had another label before, and that label.
        self.aliases: dict[str, str] = {}
        self.files: set[str] = set()
        self.classes: dict[type, None] = {}
        self._large, self._move = large, move
        self._seen: dict[Any, tuple[Any, str]] = {}
        self._labels: dict[Any, str] = {}
        self._opaque = 0

    def add(self, label: str, value: Any) -> None:
        self.roots.append(label)
        self._add(label, value)

    def whole(self, value: Any) -> str:
        """Return one hash for all that an object leads to."""
        return self._hash(value, None)

    def _add(self, label: str, value: Any) -> None:
        self.parts[label], self.values[label] = "", value  # Parents come first.
        self.parts[label] = self._hash(value, label)

    def _hash(self, value: Any, label: str | None) -> str:
        cls = type(value)
        if cls is str and value.isidentifier() and (value.isupper() or value in os.environ):
            self.variable_names.add(value)
        if cls in _PLAIN:
            return hash_of(hashlib.sha256(value).digest() if cls is bytes else self._moved(value))
        if issubclass(cls, PurePath):
            return hash_of(["path", self._moved(str(value))])
        if issubclass(cls, np.generic) and not value.dtype.hasobject:
            return hash_of([value.dtype.descr, value.tobytes()])
        if issubclass(cls, np.ndarray | torch.Tensor):
            return self._array(value, label)
        if cls in (set, frozenset):
            return hash_of(["set", sorted(self._hash(item, None) for item in value)])
        if cls is tuple:  # Whether two equal tuples are one object is up to the compiler.
            return self._container(value, label)
        # A hash without a label must not depend on what has a label.
        key = label is None, cls is Behaviour, id(value.cls if cls is Behaviour else value)
        if key not in self._seen:
            self._seen[key] = value, hash_of(["same as", label])
            if label is not None:
                self._labels[key] = label
            digest = (self._container if cls in _SEQUENCES + _MAPPINGS else self._object)(value, label)
            if label is None:
                self._seen[key] = value, digest
            return digest
        if label is not None:
            self.aliases[label] = self._labels[key]
        return self._seen[key][1]

    def _moved(self, value: Any) -> Any:
        if self._move is None:
            return value
        if type(value) is dict:
            return {self._moved(key): self._moved(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        return self._move.apply(value) if type(value) is str else value

    def _object(self, value: Any, label: str | None) -> str:
        cls, parts, opaque = type(value), describe(value), self._opaque
        if cls is Behaviour or issubclass(cls, type):
            self.classes[value.cls if cls is Behaviour else value] = None
        if parts.file:
            self.files.add(str(parts.file))
        if parts.opaque:
            self._opaque += 1
        if cls is FunctionType and label is None and not is_library(value.__globals__.get("__name__")):
            self.unlabelled_functions.append(value)
        digest = self._joined(
            value, parts._replace(head=self._moved(parts.head)) if parts.file else parts, label
        )
        if parts.head == "object" and label is not None:
            self.filled.add(label)
            if self._opaque > opaque:  # Only its constructor tells how that was set up.
                self._joined(value, Parts(None, constructors(cls)), label)
        return digest

    def _joined(self, value: Any, parts: Parts, label: str | None) -> str:
        if label is None:
            return hash_of([parts.head, [(name, self._hash(child, None)) for name, child in parts.children]])
        node = self.nodes.setdefault(label, Node(value, parts.head, []))
        if len(label) > _LONGEST_LABEL:
            label = f"{label[:40]}...{hash_of(label)}...{label[-40:]}"
        for name, child in parts.children:
            while label + name in self.parts:
                name += "'"
            node.children.append((name, label + name))
            self._add(label + name, child)
        return hash_of([parts.head, [name for name, _ in parts.children]])

    def _container(self, value: Any, label: str | None) -> str:
        name, mapping = type(value).__name__, type(value) in _MAPPINGS
        if type(value) is defaultdict:
            name += self._hash(value.default_factory, None)
        if label is not None:
            if len(value) if mapping else _is_bulk(value):
                self.filled.add(label)
            if type(value) in (list, deque):
                self.lengths[label] = len(value)
            if mapping and len(value) <= _FEW and all(type(key) in (str, int) for key in value):
                return self._joined(
                    value, Parts(name, [(f"[{key!r}]", item) for key, item in value.items()]), label
                )
            if not mapping and len(value) <= _FEW_OBJECTS and any(map(_has_behaviour, value)):
                return self._joined(
                    value, Parts(name, [(f"[{n}]", item) for n, item in enumerate(value)]), label
                )
        items = dict(value) if mapping else list(value)
        hasher = hashlib.sha256(name.encode())
        # Pickle is only a fast way to the bytes of plain data. `fast` makes them independent of identity.
        pickler = pickle.Pickler(SimpleNamespace(write=hasher.update), 3)
        pickler.fast = True
        pickler.persistent_id = self._unless_plain  # type: ignore[method-assign]
        try:
            pickler.dump(self._moved(items))
        except (ValueError, RecursionError):  # It contains itself.
            entries = value.items() if mapping else value
            return self._joined(value, Parts(name, [("", entry) for entry in entries]), None)
        return hasher.hexdigest()[:16]

    def _unless_plain(self, value: Any) -> str | None:
        return None if type(value) in _PLAIN or type(value) in _NESTING else self._hash(value, None)

    def _array(self, array: Any, label: str | None) -> str:
        if id(array) in self._large:
            digest = self._large[id(array)][1]
        else:
            digest = hash_of([type(array).__name__, str(array.dtype), self._contents(array)])
        size = array.size if isinstance(array, np.ndarray) else array.numel()
        if size >= _LARGE and not isinstance(array, np.memmap):
            self._large[id(array)] = array, digest
        if label is not None and size > _COUNTER and not _is_blank(array, size):
            self.filled.add(label)
        return digest

    def _contents(self, array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            if array.is_nested or array.is_meta:
                return self._hash(None if array.is_meta else list(array.unbind()), None)
            extras, plain = self._hash(dict(vars(array)), None), array.detach().cpu()
            if plain.layout != torch.strided:
                sparse = plain.to_sparse_coo().coalesce()
                return tuple(array.shape), self._contents(sparse.indices()), self._contents(sparse.values())
            plain = plain.dequantize() if plain.is_quantized else plain.as_subclass(torch.Tensor)
            flat = plain.resolve_conj().resolve_neg().contiguous().as_strided((plain.numel(),), (1,))
            return tuple(array.shape), extras, self._contents(flat.view(torch.uint8).numpy())
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if isinstance(whole, np.memmap) and whole.filename and whole.mode != "c":  # Its file stands for it.
            self.files.add(str(whole.filename))
            start = whole.offset + array.ctypes.data - whole.ctypes.data
            return self._moved(str(whole.filename)), start, array.shape, array.strides
        if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return array.shape, self._hash(array.tolist(), None)
        hasher, rows = hashlib.sha256(), np.atleast_1d(np.asarray(array))
        step = max(1, (1 << 24) * len(rows) // max(rows.nbytes, 1))
        for first in range(0, len(rows) if rows.nbytes else 0, step):  # A strided array is copied, in parts.
            hasher.update(np.ascontiguousarray(rows[first : first + step]).reshape(-1).view(np.uint8).data)
        return array.shape, hasher.hexdigest()


def are_alike(one: Any, other: Any) -> bool:
    """Return whether two objects have the same fingerprint."""
    hashers = ObjectHasher({}), ObjectHasher({})
    try:
        for hasher, value in zip(hashers, (one, other), strict=True):
            hasher.add("value", value)
    except RecursionError:
        return False
    return hashers[0].parts == hashers[1].parts


def _is_bulk(items: Any) -> bool:
    return any(type(item) not in _PLAIN or (len(items) > _COUNTER and item not in _BLANK) for item in items)


def _is_blank(array: Any, size: int) -> bool:
    numeric = array.dtype.kind in "biuf" if isinstance(array, np.ndarray) else array.dtype in _COUNTING_DTYPES
    return size < _LARGE and numeric and not array.any()


def _has_behaviour(value: Any) -> bool:
    """Return whether it may hold a counter or code, which should not be hashed with its neighbours."""
    cls = type(value)
    is_data = issubclass(cls, _DATA)
    return callable(value) or (hasattr(cls, "__getitem__") and cls.__dictoffset__ != 0 and not is_data)
