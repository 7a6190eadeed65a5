"""Helps an adapter to turn its library's objects into values that every cache holds, and back."""

from collections.abc import Callable
from typing import Any

import torch

Rewrite = Callable[[Any], Any]
VALUES = "cachedata.values"


def rewritten(root: Any, convert: Callable[[Any, Rewrite], Any]) -> Any:
    """Copy the dicts, lists and tuples in `root`. What occurs twice in it does so in the copy.

    `convert` is asked first, and is passed a function for the value's parts. It returns None to decline.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def rewrite(value: Any) -> Any:
        if type(value) in (str, int, float, bool):
            return value
        if id(value) not in done:
            done[id(value)] = value, value  # A cycle leads back to the original.
            done[id(value)] = value, anew(value)
        return done[id(value)][1]

    def anew(value: Any) -> Any:
        if (converted := convert(value, rewrite)) is not None:
            return converted
        if type(value) is dict:
            return {key: rewrite(item) for key, item in value.items()}
        return type(value)(map(rewrite, value)) if type(value) in (list, tuple) else value

    return rewrite(root)


def flattened(tensor: torch.Tensor) -> dict[str, Any]:
    """Return a volume's values in the order in which they lie, since the last bit of a sum depends on it.

    Flat, it is not taken for a picture either, which `short_side` would scale without its affine.
    """
    order = tensor.dim_order()
    return {VALUES: tensor.permute(order).reshape(-1), "shape": tuple(tensor.shape), "order": order}


def unflattened(parts: dict[str, Any]) -> torch.Tensor:
    order = parts["order"]
    dense = parts[VALUES].view([parts["shape"][axis] for axis in order])
    return dense.permute(sorted(range(len(order)), key=order.__getitem__))
