"""The parts of a batch that go to a device."""

from collections.abc import Mapping
from typing import Any

import torch

from ..introspect.tree import Tree, children
from ..kernels.interleaved import InterleavedImages
from ..kernels.primitives import PendingImages


def movable_parts(batch: Any, unfinished: bool = False) -> Tree:
    """Flatten a batch into its tensors, its pending images, and the objects that can move or pin themselves.

    An `unfinished` batch may hold pending images or joined tensors, which a named tuple's `to` must not meet.
    """

    def is_leaf(value: Any) -> bool:
        if type(value) in (list, tuple, dict):
            return False
        if isinstance(value, (torch.Tensor, PendingImages, InterleavedImages)):
            return True
        # It knows best: a PackedSequence keeps one of its tensors on the host.
        if callable(getattr(value, "to", None)) and not unfinished and not isinstance(value, Mapping):
            return True
        return hasattr(value, "pin_memory") and children(value) is None

    return Tree(batch, is_leaf)
