"""Compares records whose floats depend, in their last bits, on the batch and the device that made them."""

import math
import struct
from typing import Any

import numpy as np
import torch

from .decode import Decoder
from .layout import Record

#: Of an array's norm. A GPU's convolutions keep 10 bits by default, and bfloat16 has 7.
TOLERANCE = 0.02


class ApproximateRecord(Record):
    """A record that equals another if their float arrays are close, and all else is the same."""

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Record) or (self.schema, len(self.data)) != (other.schema, len(other.data)):
            return False
        if self.data == other.data:
            return True
        words = struct.unpack_from(f"{self.schema.meta}q", self.data)
        if words != struct.unpack_from(f"{self.schema.meta}q", other.data):
            return False
        rest = bytearray(self.data)
        for node in self.schema.walk():
            if node.tag in ("tensor", "array", "scalar") and _is_inexact(dtype := node.meta[0]):
                if not _are_close(*(Decoder.of_record(record).read(node) for record in (self, other))):
                    return False
                start, *shape = words[node.word : node.word + 1 + node.meta[1]]
                span = slice(start, start + math.prod(shape) * dtype.itemsize)
                rest[span] = other.data[span]
        return rest == other.data

    def __ne__(self, other: Any) -> bool:
        return not self == other


def _is_inexact(dtype: Any) -> bool:
    return dtype.is_floating_point or dtype.is_complex if type(dtype) is torch.dtype else dtype.kind in "fc"


def _are_close(*values: Any) -> bool:
    one, other = (
        value.to(torch.complex128).numpy() if isinstance(value, torch.Tensor) else np.asarray(value, complex)
        for value in values
    )
    finite = np.isfinite(one)
    if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
        return False
    return bool(np.linalg.norm(one[finite] - other[finite]) <= TOLERANCE * np.linalg.norm(one[finite]))
