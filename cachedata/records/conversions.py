"""The methods and functions that a dataset may call on a live transform's result, as in `mask.long()`.

A record names them, and so the list is closed. Each leaves its object as it is.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
}
_TORCH_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in _CASTS.values()}
_NUMPY_DTYPES = {name: np.dtype(name) for name in _TORCH_DTYPES}
#: The methods that take a dtype, which a record holds by name.
_DTYPES: dict[str, dict[str, Any]] = {"to": _TORCH_DTYPES, "type": _TORCH_DTYPES, "astype": _NUMPY_DTYPES}
_OF_AXES = "squeeze", "unsqueeze", "permute", "transpose"
#: No other divisor is allowed: one that differs between samples would give each a schema of its own.
DIVISION, _WHITE = "__truediv__", 255
METHODS = frozenset({*_CASTS, *_DTYPES, *_OF_AXES, "contiguous", DIVISION})
#: Torch's functions that make a tensor of their argument.
FUNCTIONS = "from_numpy", "as_tensor", "tensor"
_MOST_AXES = 8


def stored_arguments(name: str, given: Sequence[Any]) -> tuple[int | str, ...] | None:
    """Return a call's arguments as a record holds them, or None if it cannot."""
    only = given[0] if len(given) == 1 else None
    if name == DIVISION:
        return (_WHITE,) if type(only) in (int, float) and only == _WHITE else None
    if name in FUNCTIONS:
        return stored_arguments("to", given) if given else ()
    if name in _DTYPES:
        spellings = ((key, (dtype, getattr(dtype, "type", dtype))) for key, dtype in _DTYPES[name].items())
        is_named = name == "astype" and type(only) is str
        found = (
            key for key, own in spellings if any(only is each for each in own) or (is_named and only == key)
        )
        return next(((key,) for key in found), None)
    is_listed = type(only) in (tuple, list) and name in ("permute", "transpose")
    axes = tuple(given[0] if is_listed else given)
    return axes if is_allowed(name, axes) else None


def is_allowed(name: Any, stored: Sequence[Any]) -> bool:
    if name in FUNCTIONS:
        return not stored or (name != "from_numpy" and is_allowed("to", stored))
    if name in _DTYPES:
        return len(stored) == 1 and type(stored[0]) is str and stored[0] in _DTYPES[name]
    if name in _OF_AXES:
        return all(type(axis) is int and abs(axis) <= _MOST_AXES for axis in stored)
    return name in METHODS and list(stored) == [_WHITE] * (name == DIVISION)


def convert(value: Any, name: str, stored: Sequence[Any], may_share: bool = False) -> Any:
    """With `may_share`, an array is not copied for the sake of it."""
    may_share = may_share and type(value) is np.ndarray and value.flags.writeable
    if name in FUNCTIONS:
        function = getattr(torch, "as_tensor" if may_share and name == "tensor" else name)
        return function(value, dtype=_TORCH_DTYPES[stored[0]]) if stored else function(value)
    if may_share and name == "astype":
        return value.astype(stored[0], copy=False)
    return getattr(value, name)(*([_DTYPES[name][stored[0]]] if name in _DTYPES else stored))


def cast_by(name: str, stored: Sequence[Any]) -> torch.dtype | None:
    """Return the dtype, if the call does no more than give a tensor that."""
    return _TORCH_DTYPES[stored[0]] if name in ("to", "type") else _CASTS.get(name)
