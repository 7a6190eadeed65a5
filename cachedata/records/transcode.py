"""Turns a record with raw images into one with encoded images, and back."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ..jpeg import codec
from .decode import Decoder
from .encoded import LARGEST_RECORD, encoded_word, image_nodes, is_planar, length_in, offset_in, shape_of
from .extents import payloads_of
from .layout import ALIGN, Record, Schema


def with_encoded_images(record: Record, files: Callable[[], Iterable[bytes]]) -> Record:
    """Encode each image that one of these JPEG files is shown to decode to, if that makes it smaller."""
    payloads = {}
    for node in _images(record.schema) if len(record.data) < LARGEST_RECORD else ():
        pixels = pixels_of(record, node)
        payload = next(filter(None, (codec.encode(file, pixels) for file in files())), None)
        if payload and _padded(len(payload)) < _padded(pixels.size):
            payloads[node.word] = payload
    return with_payloads(record, payloads, are_encoded=True)


def with_raw_images(record: Record) -> Record:
    """Return the record as it was before any image was encoded. Raises Damaged."""
    words, decoder = _header(record), Decoder.of_record(record)
    encoded = (node for node in _images(record.schema) if words[node.word] < 0)
    return with_payloads(record, {node.word: decoder.decoded(node).tobytes() for node in encoded})


def raw_size(record: Record) -> int:
    """Return the bytes of `with_raw_images`. It is more than the record's own if it has an encoded image."""
    words = _header(record)
    return len(record.data) + sum(
        _padded(math.prod(shape_of(node, words))) - _padded(length_in(words[node.word]))
        for node in _images(record.schema)
        if words[node.word] < 0
    )


def pixels_of(record: Record, node: Schema) -> np.ndarray:
    """View a raw image as [height, width, channels]."""
    height, width, channels = shape_of(node, words := _header(record))
    flat = np.frombuffer(record.data, np.uint8, height * width * channels, words[node.word])
    if is_planar(node):
        return flat.reshape(channels, height, width).transpose(1, 2, 0)
    return flat.reshape(height, width, channels)


def with_payloads(record: Record, payloads: Mapping[int, bytes], are_encoded: bool = False) -> Record:
    """Replace some payloads, by their offset words. No other may be encoded."""
    if not payloads:
        return record
    words, order, data = _header(record), _offset_words(record.schema), memoryview(record.data)
    starts = [offset_in(words[word]) for word in order]
    parts: list[bytes | memoryview] = []
    at = ALIGN * len(words)
    for word, start, end in zip(order, starts, [*starts[1:], len(data)], strict=True):
        payload = payloads.get(word, data[start:end])
        words[word] = encoded_word(at, len(payload)) if are_encoded and word in payloads else at
        parts += payload, bytes(-len(payload) % ALIGN)
        at += _padded(len(payload))
    return Record(record.schema, b"".join([struct.pack(f"{len(words)}q", *words), *parts]))


def _header(record: Record) -> list[int]:
    return list(struct.unpack_from(f"{record.schema.meta}q", record.data))


def _padded(size: int) -> int:
    return size + -size % ALIGN


def _images(schema: Schema) -> tuple[Schema, ...]:
    return tuple(dict.fromkeys(image_nodes(schema)))


def _offset_words(schema: Schema) -> list[int]:
    return sorted({payload.word for node in schema.walk() for payload in payloads_of(node)})
