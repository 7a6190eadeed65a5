"""The images in a record that may be encoded, and how its header says that one is.

An encoded image has the schema and the words of the raw one, so a batch may have both. Only its offset word
differs: that is negative, and its complement has the payload's length above the offset's 32 bits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from .layout import Schema

#: Only in a record below this size are images encoded.
LARGEST_RECORD = 1 << 31
_PIL_CHANNELS = {"L": 1, "RGB": 3}


def encoded_word(offset: Any, length: Any) -> Any:
    return ~(length << 32 | offset)


def offset_in(word: Any) -> Any:
    """Return where a payload starts. Like `length_in`, it takes a number or an array."""
    return word + (word < 0) * ((~word & 0xFFFFFFFF) - word)


def length_in(word: Any) -> Any:
    """Return an encoded image's bytes, or 0 for any other payload."""
    return (word < 0) * (~word >> 32)


def may_be_encoded(node: Schema) -> bool:
    tag, meta = node.tag, node.meta
    if tag == "pil":
        return meta in _PIL_CHANNELS
    if tag == "array":
        return meta[0] == np.uint8 and meta[1] in (2, 3)
    return tag == "tensor" and meta[:2] == (torch.uint8, 3)


def image_nodes(schema: Schema) -> Iterator[Schema]:
    """Yield the nodes that may be encoded. A typed mask never is."""
    if may_be_encoded(schema):
        yield schema
    elif schema.tag != "typed" or schema.meta[0] is tv_tensors.Image:
        for child in schema.children:
            yield from image_nodes(child)


def is_planar(node: Schema) -> bool:
    return node.tag == "tensor" and not node.meta[2]


def shape_of(node: Schema, words: Sequence[int]) -> tuple[int, int, int]:
    """Return the height, width and channels of a node that may be encoded."""
    first, second = words[node.word + 1 : node.word + 3]
    if node.tag == "pil":
        return first, second, _PIL_CHANNELS[node.meta]
    third = words[node.word + 3] if node.meta[1] == 3 else 1
    return (second, third, first) if node.tag == "tensor" else (first, second, third)


def flattened(node: Schema, pixels: np.ndarray) -> np.ndarray:
    """Return [height, width, channels] as a raw record holds them."""
    return (pixels.transpose(2, 0, 1) if is_planar(node) else pixels).ravel()
