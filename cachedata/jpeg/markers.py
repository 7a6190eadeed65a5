"""Reads a JPEG file as far as its coefficients. Any bytes are safe to pass.

It need not notice every fault in a file: what it makes of one is compared with the pixels that were wanted.
"""

import re
import struct
from typing import NamedTuple

import numpy as np
from PIL import Image

from . import scans

#: Baseline, extended and progressive: those with Huffman codes.
_FRAMES = 0xC0, 0xC1, 0xC2
_HUFFMAN, _END, _SCAN, _QUANTIZATION, _INTERVAL = 0xC4, 0xD9, 0xDA, 0xDB, 0xDD
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
#: Encoders write about ten. Each is a pass over the image, however few bytes it has.
_MOST_SCANS = 64


class Unsupported(Exception):
    """The file is malformed, is of another size, or is of a kind that no payload holds."""


class Plane(NamedTuple):
    #: int16 [rows, columns, 64], in zigzag order. It may have blocks beyond the image.
    blocks: np.ndarray
    #: The quantization table, in the same order.
    steps: np.ndarray


class Coefficients(NamedTuple):
    planes: list[Plane]
    #: How many pixels share a chroma sample.
    across: int
    down: int


class _Component(NamedTuple):
    name: int
    across: int
    down: int
    table: int


def read(file: bytes, height: int, width: int) -> Coefficients:
    """Return the coefficients of a file of this size. Raises Unsupported."""
    try:
        return _read(file, height, width)
    except (struct.error, LookupError, ValueError) as error:
        raise Unsupported(f"it is malformed ({error})") from None


def _read(file: bytes, height: int, width: int) -> Coefficients:
    frame, interval = None, 0
    steps: dict[int, np.ndarray] = {}
    codes: dict[int, bytes] = {}
    _require(file.startswith(b"\xff\xd8"), "it is no JPEG")
    data, at = np.frombuffer(bytearray(file), np.uint8), 2
    while (found := _MARKER.search(file, at)) and (marker := found[0][1]) != _END:
        at = found.end() + max(2, int.from_bytes(file[found.end() : found.end() + 2]))
        body = file[found.end() + 2 : at]
        if marker in _FRAMES:
            _require(frame is None, "it has two frames")
            frame = _Frame(body, height, width)
        elif marker == _QUANTIZATION:
            while body:
                table = np.frombuffer(body, ">u2" if body[0] >> 4 else "u1", 64, 1)
                steps[body[0] & 15], body = table, body[1 + table.nbytes :]
        elif marker == _HUFFMAN:
            while body:
                end = 17 + sum(body[1:17])
                codes[body[0]], body = body[1:end], body[end:]
        elif marker == _INTERVAL:
            (interval,) = struct.unpack(">H", body)
        elif marker == _SCAN:
            if frame is None:
                break
            at += frame.scan(body, data[at:], codes, interval)
    if frame is None:
        raise Unsupported("it has no frame with Huffman codes")
    planes = [
        Plane(*pair) for pair in zip(frame.blocks, (steps[c.table] for c in frame.components), strict=True)
    ]
    first, last = frame.components[0], frame.components[-1]
    return Coefficients(planes, first.across // last.across, first.down // last.down)


class _Frame:
    def __init__(self, body: bytes, height: int, width: int) -> None:
        *shape, count = struct.unpack_from(">BHHB", body)
        _require(shape == [8, height, width] and height * width > 0, "it has another size or depth")
        # PIL only warns up to twice its limit.
        limit = Image.MAX_IMAGE_PIXELS
        _require(limit is None or height * width <= 2 * limit, "it is past PIL's limit on pixels")
        _require(count in (1, 3) and len(body) == 6 + 3 * count, "it is neither grey nor YCbCr")
        self.components = [
            _Component(name, sampling >> 4, sampling & 15, table)
            if count > 1
            else _Component(name, 1, 1, table)
            for name, sampling, table in struct.iter_unpack("BBB", body[6:])
        ]
        luma, *chroma = self.components
        _require(all({c.across, c.down} <= {1, 2, 4} for c in self.components), "its sampling is unusual")
        _require(
            all(c[1:3] == chroma[0][1:3] and c.across <= luma.across and c.down <= luma.down for c in chroma),
            "its sampling is unusual",
        )
        self._size, self._scans = (height, width), 0
        #: The rows and columns of MCUs.
        self._units = -(-height // (8 * luma.down)), -(-width // (8 * luma.across))
        shapes = [(self._units[0] * c.down, self._units[1] * c.across, 64) for c in self.components]
        self._starts = np.cumsum([0, *(rows * columns * 64 for rows, columns, _ in shapes)]).tolist()
        self._all = np.zeros(self._starts[-1], np.int16)
        self.blocks = [
            self._all[self._starts[n] : self._starts[n + 1]].reshape(s) for n, s in enumerate(shapes)
        ]

    def scan(self, header: bytes, data: np.ndarray, codes: dict[int, bytes], interval: int) -> int:
        """Read the scan at the start of `data`, and return its length."""
        count, luma = header[0], self.components[0]
        first, last, bits = header[1 + 2 * count :]
        self._scans += 1
        _require(0 < count <= 3 and first <= last < 64 and bits & 15 < 14, "a scan is malformed")
        _require(self._scans <= _MOST_SCANS, "it has too many scans")
        parts: list[tuple[int, ...]] = []
        tables, units = [], self._units
        for position, (name, chosen) in enumerate(struct.iter_unpack("BB", header[1 : 1 + 2 * count])):
            number = [component.name for component in self.components].index(name)
            _, across, down, _ = self.components[number]
            if count == 1:  # Then its blocks come one by one, and only those in the image.
                units = (
                    -(-self._size[0] * down // (8 * luma.down)),
                    -(-self._size[1] * across // (8 * luma.across)),
                )
                across = down = 1
            start, row = self._starts[number], 64 * self.blocks[number].shape[1]
            corners = (start + y * row + 64 * x for y in range(down) for x in range(across))
            parts += [(position, corner, down * row, 64 * across) for corner in corners]
            tables += [codes.get(key, b"") for key in (chosen >> 4, 16 | chosen & 15)]
        _require(all(len(table) <= scans.TABLE_BYTES for table in tables), "a Huffman table is too long")
        padded = np.frombuffer(bytearray().join(t.ljust(scans.TABLE_BYTES, b"\0") for t in tables), np.uint8)
        band = first, last, bits >> 4, bits & 15
        arguments = padded, np.array(parts, np.int64), *units, interval or units[0] * units[1]
        _require((length := scans.read_scan(data, *arguments, *band, self._all)) >= 0, "a scan is cut short")
        return length


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)
