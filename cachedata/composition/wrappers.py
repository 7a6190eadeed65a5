"""Reads a wrapper's code: whether the samples that it reads can be made before it runs, and what it costs."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..introspect.bytecode import code_names, operands
from ..introspect.code_checks import READING, running, stored
from ..introspect.objects import attributes, reachable
from .structure import READERS, Member, Node, own_attributes, own_readers

_SEEDING = re.compile("seed|rng_state|[gs]et_?state|fork_rng|determinis|bit_generator", re.IGNORECASE)
_EDITING = {"append", "extend", "insert", "pop", "clear", "update", "add", "fill", "fill_", "copy_"}
_CONTAINERS = dict, list, set, deque
_DATA = int, float, bool, str, type(None), range, np.ndarray, torch.Tensor, TensorDataset
#: What code may name and still only pick, relabel or rearrange a sample.
_CHEAP_NAMES = frozenset(
    ("super", "__getitem__", "len", "isinstance", "int", "float", "tuple", "list", "dict", "zip", "get")
) | {"torch", "tensor", "as_tensor", "dtype", "long", "int64", "float32", "item"}


def steers_reads(wrappers: Sequence[Node], caches: Sequence[Member]) -> bool:
    """Return whether a wrapper may decide how its next read comes out, which is then not to be made ahead.

    It does so by seeding, as for an image and its mask, or by setting something on a dataset or a step.
    """
    if not wrappers:
        return False
    roots = [root for node in wrappers for root in (type(node.dataset), own_attributes(node.dataset))]
    own = running(roots, (*READING, *READERS), caches)
    names = _names(own)
    if "setattr" in names or any(map(_SEEDING.search, names)):
        return True
    pipelines = [cached._pipeline for cached in caches]
    sources = [pipeline.source for pipeline in pipelines]
    codes = own + running(sources, names - {*READING, *READERS})
    written = stored(codes).union(*(operands(code, "STORE_GLOBAL") for code in codes))
    if written and written & {*_held(sources), *_names(running(sources, READING))}:
        return True
    if not (names & _EDITING or any(operands(code, "STORE_SUBSCR") for code in codes)):
        return False
    # The change tracker sees edits to what the cached steps read, and none to what the live ones do.
    steps = [step.function for pipeline in pipelines for step in pipeline.plan.live]
    editable = {id(obj): obj for obj in reachable(steps, forward=False) if type(obj) in _CONTAINERS}
    if any(id(obj) in editable for obj in reachable(roots, caches, forward=False)):
        return True
    held = _held(steps)
    editable_types = *_CONTAINERS, np.ndarray, torch.Tensor
    return any(issubclass(type(value), editable_types) for name in names for value in held.get(name, ()))


def _held(roots: list[Any]) -> dict[str, list[Any]]:
    """Return the values that the objects within reach of `roots` have under each attribute name."""
    held = defaultdict(list)
    for obj in reachable(roots, forward=False):
        for name, value in () if issubclass(type(obj), type) else attributes(obj).items():
            held[name].append(value)
    return held


def is_cheap(node: Node) -> bool:
    """Return whether its own share of a sample is plainly less work than sending that from a worker."""
    if not node.is_wrapper:
        return node.has_cache or _is_data(node.dataset)
    readers, parts = own_readers(node.dataset), {id(part.dataset) for part in node.parts}
    if any(
        type(each) is not FunctionType or {*each.__code__.co_freevars} - {"__class__"} for each in readers
    ):
        return False
    known = {name for name, value in own_attributes(node.dataset).items() if _is_data(value, parts)}
    known |= {cls.__name__ for cls in type(node.dataset).__mro__}  # As in `super(Wrapper, self)`.
    return _names([reader.__code__ for reader in readers]) <= known | _CHEAP_NAMES


def only_reads(node: Node) -> bool:
    """Return whether a wrapper plainly changes no object."""
    writes = "STORE_ATTR", "STORE_SUBSCR"
    return is_cheap(node) and not any(
        operands(r.__code__, w) for r in own_readers(node.dataset) for w in writes
    )


def _names(codes: Sequence[CodeType]) -> set[str]:
    return {name for code in codes for name in code_names(code)}


def _is_data(value: Any, parts: set[int] | frozenset[int] = frozenset()) -> bool:
    """Return whether it is plain values or one of the datasets `parts`, as far as its first item shows."""
    for _ in range(4):
        if type(value) in (list, tuple, dict):
            value = next(iter(value.values() if type(value) is dict else value), None)
    return type(value) in _DATA or isinstance(value, np.generic) or id(value) in parts
