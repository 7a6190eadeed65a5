"""The decoder, which turns a record back into values. Everything that comes out is a copy."""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..errors import Damaged
from . import pil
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

    @classmethod
    def of_row(cls, rows: RecordBatch, row: int, resolve: Resolver | None = None) -> "Decoder":
        return cls(rows.data[rows.starts[row] :], rows.words[:, row].tolist(), resolve)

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
        return pil.unpack_info(self._pil(schema)[1])

    def _mutable(self, schema: Schema) -> Any:
        tag, meta, children, word = schema
        if tag == "pil":
            height, width = self._words[word + 1 : word + 3]
            return pil.unpack(meta, (width, height), *self._pil(schema))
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

    def _pil(self, schema: Schema) -> tuple[np.ndarray, bytes]:
        pixels, _, extras = self._words[schema.word + 3 : schema.word + 6]
        return self._bytes(schema.word, pixels), self._bytes(schema.word + 4, extras).tobytes()

    def _tensor(self, schema: Schema) -> torch.Tensor:
        dtype, ndim, hwc = schema.meta
        shape = self._words[schema.word + 1 : schema.word + 1 + ndim]
        flat = torch.empty(math.prod(shape), dtype=dtype, device="cpu")
        flat.view(torch.uint8).numpy()[:] = self._bytes(schema.word, flat.nbytes)
        return flat.view(*shape[1:], shape[0]).permute(2, 0, 1) if hwc else flat.view(shape)

    def _array(self, schema: Schema) -> np.ndarray:
        dtype, ndim = schema.meta
        shape = self._words[schema.word + 1 : schema.word + 1 + ndim]
        return np.ndarray(shape, dtype, self._bytes(schema.word, math.prod(shape) * dtype.itemsize)).copy()

    def _bytes(self, word: int, count: int) -> np.ndarray:
        return self._data[self._words[word] : self._words[word] + count]
