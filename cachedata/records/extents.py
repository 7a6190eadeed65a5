"""Where records' payloads must lie, worked out from their sizes, so that no offset is taken on trust."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..jpeg.layout import MOST_GAIN
from ..runtime.sizes import LARGEST
from . import pil
from .encoded import encoded_word, image_nodes, length_in, offset_in
from .layout import ALIGN, Record, RecordBatch, Schema


class Payload(NamedTuple):
    #: The word that holds its offset.
    word: int
    #: Its size is this, times each of these words.
    unit: int
    factors: tuple[int, ...]


class ExternalPayload(NamedTuple):
    """A payload that is kept outside its record: where that of each row starts, and its size."""

    addresses: np.ndarray
    nbytes: int


class BadRow(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def payloads_of(node: Schema) -> Iterator[Payload]:
    tag, meta, _, word = node
    if tag in ("text", "bytes", "numbers"):
        yield Payload(word, 8 if tag == "numbers" else 1, (word + 1,))
    elif tag in ("scalar", "array", "tensor"):
        yield Payload(word, meta[0].itemsize, tuple(range(word + 1, word + 1 + meta[1])))
    elif tag == "pil":
        yield from (Payload(word, 1, (word + 3,)), Payload(word + 4, 1, (word + 5,)))


class Extents:
    """The payloads of one schema's records. Arrays are [payload, row], with payloads in written order."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        payloads = sorted({payload for node in schema.walk() for payload in payloads_of(node)})
        self.words = np.array([payload.word for payload in payloads], np.intp)
        self._positions = {payload.word: position for position, payload in enumerate(payloads)}
        self._units = np.array([payload.unit for payload in payloads], np.float64)[:, None]
        most = max((len(payload.factors) for payload in payloads), default=0)
        factors = [payload.factors + (-1,) * (most - len(payload.factors)) for payload in payloads]
        self._factors = np.array(factors, np.intp).reshape(len(payloads), most)
        self._unused = self._factors < 0
        self._are_images = np.isin(self.words, [node.word for node in image_nodes(schema)])[:, None]
        self._pil_images = [(n.word, pil.bits_per_pixel(n.meta)) for n in schema.walk() if n.tag == "pil"]

    def checked(
        self,
        data: np.ndarray,
        starts: np.ndarray,
        lengths: np.ndarray,
        external: Mapping[int, ExternalPayload],
    ) -> RecordBatch:
        """Return the rows, or raise BadRow unless each header accounts for just `lengths` bytes at `starts`.

        `external` is keyed by offset word. In the result, those words lead to where the payloads really are.
        """
        header = ALIGN * self.schema.meta
        _require(lengths >= header)
        rows = RecordBatch.at(self.schema, data, starts)
        sizes = self._sizes(rows.words)
        padded = _padded(sizes)
        _require(rows.words[self.words] == self._offset_words(rows.words, padded))
        for word, (_, nbytes) in external.items():
            if word not in self._positions:
                raise BadRow(0)
            _require((sizes[self._positions[word]] == nbytes) & (rows.words[word] >= 0))
            padded[self._positions[word]] = 0
        _require(lengths == header + padded.sum(0))
        if external:
            rows.words[self.words] = self._offset_words(rows.words, padded)
            for word, (addresses, _) in external.items():
                rows.words[word] = addresses - starts
        return rows

    def records(self, rows: RecordBatch) -> Iterator[Record]:
        """Yield each row's record as it was written, wherever its payloads lie now."""
        sizes, words = self._sizes(rows.words), rows.words.copy()
        words[self.words] = self._offset_words(words, _padded(sizes))
        addresses = offset_in(rows.words[self.words]) + rows.starts
        for header, starts, counts in zip(words.T, addresses.T.tolist(), sizes.T.tolist(), strict=True):
            parts = [header.tobytes()]
            for start, count in zip(starts, counts, strict=True):
                parts += (rows.data[start : start + count].data, bytes(-count % ALIGN))
            yield Record(self.schema, b"".join(parts))

    def _offset_words(self, words: np.ndarray, padded: np.ndarray) -> np.ndarray:
        """Return the offset words of payloads that take so much room, and are encoded where these are."""
        offsets, given = ALIGN * self.schema.meta + padded.cumsum(0) - padded, words[self.words]
        if not (encoded := given < 0).any():
            return offsets
        _require(~encoded | (offsets >> 32 == 0))
        return np.where(encoded, encoded_word(offsets, length_in(given)), offsets)

    def _sizes(self, words: np.ndarray) -> np.ndarray:
        # Floats cannot wrap around, and are exact up to the limit.
        factors = words[self._factors].astype(np.float64)
        factors[self._unused] = 1
        _require(factors >= 0)
        with np.errstate(over="ignore"):
            _require((np.maximum(factors, 1).prod(1) * np.maximum(self._units, 1)).sum(0) <= LARGEST)
        for word, bits in self._pil_images:
            height, width, length = sides = words[word + 1 : word + 4].astype(np.float64)
            _require((sides[:2] >= 0) & (sides[:2] < 2**31) & (height * np.ceil(width * bits / 8) == length))
        sizes, given = (factors.prod(1) * self._units).astype(np.int64), words[self.words]
        if not (encoded := given < 0).any():
            return sizes
        lengths = length_in(given)
        _require(
            ~encoded | (self._are_images & (lengths > 0) & (lengths < sizes) & (sizes <= MOST_GAIN * lengths))
        )
        return np.where(encoded, lengths, sizes)


def _padded(sizes: np.ndarray) -> np.ndarray:
    return (sizes + (ALIGN - 1)) & -ALIGN


def _require(holds: np.ndarray) -> None:
    if not holds.all():
        raise BadRow(int(np.nonzero(~holds)[-1][0]))
