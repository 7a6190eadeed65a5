"""A dataset's `targets`, `class_to_idx` and `classes`, packed for the manifest's optional key `labels`."""

import base64
import math
import zlib
from typing import Any

import numpy as np
import torch

from ..runtime.log import ignoring_errors
from .manifest import conforms

NAMES = "targets", "class_to_idx", "classes"
#: For each array, as it is and as it is stored.
_MOST_BYTES, _MOST_PACKED = 256 << 20, 4 << 20
_KINDS = "biufU"
_FORMS: dict[str, Any] = {
    "list": np.ndarray.tolist,
    "tuple": lambda array: tuple(array.tolist()),
    "array": lambda array: array,
    "tensor": torch.from_numpy,
}


def pack_labels(dataset: Any, names: list[str], skipped: list[int]) -> dict[str, Any]:
    """Return those of the attributes that are plain enough to store. `targets` loses the skipped samples."""
    labels = {}
    for name in names:
        with ignoring_errors(f"storing the dataset's {name}"):
            value = getattr(dataset, name, None)
            if name == "class_to_idx" and isinstance(value, dict):
                labels[name] = {"keys": _pack(list(value), []), "values": _pack(list(value.values()), [])}
            elif value is not None and (name != "targets" or len(value) == len(dataset)):
                labels[name] = _pack(value, skipped if name == "targets" else [])
    return labels


def unpack_label(packed: Any) -> Any:
    """Return one attribute. Raises ValueError if it is malformed."""
    try:
        if conforms(packed, {"keys": dict, "values": dict}):
            return dict(zip(_unpack(packed["keys"]), _unpack(packed["values"]), strict=True))
        return _unpack(packed)
    except (TypeError, SyntaxError, zlib.error) as error:
        raise ValueError(str(error)) from None


def _pack(value: Any, without: list[int]) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        form, array = "tensor", value.numpy()
    elif isinstance(value, np.ndarray):
        form, array = "array", np.asarray(value)
    elif type(value) in (list, tuple, range) and _is_plain(value):
        form, array = "tuple" if type(value) is tuple else "list", np.array(value)
        if array.tolist() != list(value):
            raise ValueError("its items differ in type")
    else:
        raise ValueError("it is no array, and no list of numbers or strings")
    if array.dtype.kind not in _KINDS or array.nbytes > _MOST_BYTES:
        raise ValueError("it is too large, or holds objects")
    array = np.delete(array, without, axis=0)
    if len(data := zlib.compress(array.tobytes(), 1)) > _MOST_PACKED:
        raise ValueError("it is too large")
    text = base64.b64encode(data).decode()
    return {"type": form, "dtype": array.dtype.str, "shape": list(array.shape), "data": text}


def _is_plain(items: Any) -> bool:
    """Return whether the first item is a number, a string or a list of those. Masks would be converted."""
    first = items[0] if items else 0
    return _is_plain(first) if type(first) is list else isinstance(first, int | float | str | np.generic)


def _unpack(packed: Any) -> Any:
    if not conforms(packed, {"type": _FORMS.__contains__, "dtype": str, "shape": [int], "data": str}):
        raise ValueError("a key is missing or malformed")
    dtype, shape = np.dtype(packed["dtype"]), packed["shape"]
    if dtype.kind not in _KINDS or math.prod(max(n, 1) for n in shape) * dtype.itemsize > _MOST_BYTES:
        raise ValueError("it is over its limit")
    data = zlib.decompressobj().decompress(base64.b64decode(packed["data"]), _MOST_BYTES)
    return _FORMS[packed["type"]](np.frombuffer(data, dtype).reshape(shape).copy())
