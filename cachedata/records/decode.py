"""The decoder, which turns a record back into values. Everything that comes out is a copy."""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch

from ..errors import Damaged
from ..jpeg import codec
from . import pil
from .encoded import flattened, length_in, offset_in, shape_of
from .layout import Record, RecordBatch, ResultRef, Schema
from .objects import Parts

Resolver = Callable[[ResultRef], Any]


class Decoder:
    """A reader of one record. `resolve` gives the value that a result ref (a "hole" node) stands for.

    A record with "again" nodes must be read whole and in order.
    """

    def __init__(self, data: np.ndarray, words: list[int], resolve: Resolver | None = None) -> None:
        self._data, self._words, self._resolve = data, words, resolve
        self._objects: list[Any] = []
        self._damaged: Callable[[], Exception] = codec.undecodable

    @classmethod
    def of_row(cls, rows: RecordBatch, row: int, resolve: Resolver | None = None) -> Self:
        decoder = cls(rows.data[(start := rows.starts[row]) :], rows.words[:, row].tolist(), resolve)
        decoder._damaged = lambda: rows.damaged(start)
        return decoder

    @classmethod
    def of_record(cls, record: Record, resolve: Resolver | None = None) -> "Decoder":
        words = list(struct.unpack_from(f"{record.schema.meta}q", record.data))
        return cls(np.frombuffer(record.data, np.uint8), words, resolve)

    def read(self, schema: Schema) -> Any:
        tag, meta, children, word = schema
        if tag == "int":
            return self._words[word]
        if tag == "hole" and self._resolve is not None:
            return self._resolve(meta)
        if tag == "sequence" and meta is not list:
            return getattr(meta, "_make", meta)([self.read(child) for child in children])
        if tag == "const":
            return meta
        if tag == "bool":
            return bool(self._words[word])
        if tag == "float":
            return struct.unpack("d", struct.pack("q", self._words[word]))[0]
        if tag in ("text", "bytes"):
            data = self._bytes(word, self._words[word + 1]).tobytes()
            try:
                return data if tag == "bytes" else meta(data.decode(errors="surrogatepass"))
            except ValueError as error:
                raise Damaged(f"a stored text cannot be read ({error})") from None
        if tag == "scalar":
            return self._array(schema)[()]
        if tag == "again":
            return self._objects[meta]
        self._objects.append(value := self._mutable(schema))
        return value

    def pil_info(self, schema: Schema) -> dict[Any, Any]:
        """Return the `info` of a stored PIL image, without copying its pixels."""
        return pil.unpack_info(self._extras(schema))

    def decoded(self, schema: Schema) -> np.ndarray:
        """Return the bytes that an encoded image would have in a raw record."""
        word = self._words[schema.word]
        with suppress(Damaged):
            pixels = codec.decode(self._data[offset_in(word) :][: length_in(word)])
            if pixels.shape == shape_of(schema, self._words):
                return flattened(schema, pixels)
        raise self._damaged()

    def _mutable(self, schema: Schema) -> Any:
        tag, meta, children, word = schema
        if tag == "pil":
            height, width = self._words[word + 1 : word + 3]
            return pil.unpack(
                meta, (width, height), self._payload(schema, self._words[word + 3]), self._extras(schema)
            )
        if tag == "tensor":
            return self._tensor(schema)
        if tag == "array":
            return self._array(schema)
        if tag == "numbers":
            return self._bytes(word, 8 * self._words[word + 1]).view(meta).tolist()
        if tag == "sequence":
            return [self.read(child) for child in children]
        cls, keys = meta
        if tag == "mapping":
            return cls(zip(keys, map(self.read, children), strict=True))
        if tag == "typed":
            value, children = self._tensor(children[0]).as_subclass(cls), children[1:]
        else:
            value = cls.__new__(cls)
        for key, child in zip(keys, children, strict=True):
            object.__setattr__(value, key, self.read(child))
        return value.build() if cls is Parts else value

    def _extras(self, schema: Schema) -> bytes:
        return self._bytes(schema.word + 4, self._words[schema.word + 5]).tobytes()

    def _tensor(self, schema: Schema) -> torch.Tensor:
        dtype, ndim, hwc = schema.meta
        shape = self._words[schema.word + 1 : schema.word + 1 + ndim]
        flat = torch.empty(math.prod(shape), dtype=dtype, device="cpu")
        flat.view(torch.uint8).numpy()[:] = self._payload(schema, flat.nbytes)
        return flat.view(*shape[1:], shape[0]).permute(2, 0, 1) if hwc else flat.view(shape)

    def _array(self, schema: Schema) -> np.ndarray:
        dtype, ndim = schema.meta
        shape = self._words[schema.word + 1 : schema.word + 1 + ndim]
        return np.ndarray(shape, dtype, self._payload(schema, math.prod(shape) * dtype.itemsize)).copy()

    def _payload(self, schema: Schema, count: int) -> np.ndarray:
        return self.decoded(schema) if self._words[schema.word] < 0 else self._bytes(schema.word, count)

    def _bytes(self, word: int, count: int) -> np.ndarray:
        return self._data[self._words[word] : self._words[word] + count]


class Outline(Decoder):
    """A decoder for those who look at types and shapes alone. Encoded images come out black."""

    def decoded(self, schema: Schema) -> np.ndarray:
        return np.zeros(math.prod(shape_of(schema, self._words)), np.uint8)
