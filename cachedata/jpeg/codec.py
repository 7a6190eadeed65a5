"""Makes payloads from JPEG files, and decodes them: whole, or just what a batch's windows read."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from PIL import Image

from ..errors import Damaged
from ..kernels.boxes import EncodedImages, box_copier, boxes_of
from ..kernels.cpu.kernel_set import RangeKernel
from ..kernels.primitives import Images, Window
from . import layout, markers, reading, writing


def encode(file: bytes, pixels: np.ndarray) -> bytes | None:
    """Return a payload that is shown to decode to `pixels`, or None if the file does not give those.

    `pixels` are uint8: [height, width], or [height, width, channels] in grey, RGB or BGR.
    """
    pixels = pixels[:, :, None] if pixels.ndim == 2 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        return None
    height, width, channels = pixels.shape
    try:
        planes, across, down = markers.read(file, height, width)
    except markers.Unsupported:
        return None
    kinds = (
        [layout.GREY]
        if channels == 1
        else [layout.GREY_AS_RGB]
        if len(planes) == 1
        else [layout.RGB, layout.BGR]
    )
    sizes = [(height, width), *[(-(-height // down), -(-width // across))] * 2]
    # A decoder that is asked for grey gives the luma plane.
    body = b"".join(map(_plane, planes[:channels], sizes))
    for colours in kinds:
        payload = layout.HEADER.pack(height, width, colours, across, down) + body
        if np.array_equal(decode(payload), pixels):
            return payload
    return None


@cache
def load_loops() -> None:
    """Compile or load the loops now, so that processes which are forked later need not each do so."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "JPEG")
    encode(file.getvalue(), np.zeros((1, 1), np.uint8))


def _plane(plane: markers.Plane, size: tuple[int, int]) -> bytes:
    rows, columns = (-(-side // 8) for side in size)
    lengths = np.empty(layout.SYMBOLS, np.uint8)
    segments = np.empty(rows * -(-columns // layout.SEGMENT), "<u2")
    out = np.empty(rows * columns * writing.BLOCK_BYTES + 8, np.uint8)
    stride = 64 * plane.blocks.shape[1]
    count = writing.write_plane(plane.blocks.reshape(-1), stride, rows, columns, lengths, segments, out)
    arrays = out[:count], plane.steps.astype("<u2"), lengths[::2] | lengths[1::2] << 4, segments
    return b"".join([count.to_bytes(4, "little"), *(array.data for array in arrays)])


def decode(payload: bytes | np.ndarray) -> np.ndarray:
    """Return a payload's pixels, as a new uint8 [height, width, channels]. Raises Damaged."""
    # A copy, since numba would compile the loop again for a read-only array.
    data = np.frombuffer(payload, np.uint8).copy()
    if len(data) < layout.HEADER_BYTES:
        raise undecodable()
    height, width, colours, *_ = layout.HEADER.unpack_from(data.data)
    channels = 1 if colours == layout.GREY else 3
    if not 0 < (count := height * width * channels) <= layout.MOST_GAIN * len(data):
        raise undecodable()
    out = np.empty(count + reading.SPARE, np.uint8)
    places = np.array([0, len(data), height, width, 0, 0, height, width, 0], np.int64).reshape(-1, 1)
    if reading.read_boxes(data, places, channels, False, out, 0, 1) >= 0:
        raise undecodable()
    return out[:count].reshape(height, width, channels)


def undecodable(offset: int = 0) -> Exception:
    return Damaged("an encoded image cannot be decoded")


@dataclass
class Payloads(EncodedImages):
    """Images of uint8 in one buffer, of which some or all are payloads.

    They go wherever the source of a batch's passes does: `Runner.launch` and `cut_out` decode them.
    """

    #: The bytes of each payload, or 0 for an image that lies there as pixels.
    lengths: np.ndarray
    #: Makes the error for the payload that starts at this offset.
    damaged: Callable[[int], Exception] = undecodable

    def part(self, samples: slice | np.ndarray) -> "Payloads":
        sizes, lengths = self.sizes[:, samples], self.lengths[samples]
        return replace(self, offsets=self.offsets[samples], sizes=sizes, lengths=lengths)

    def decoded(
        self, window: Window, allocate: Callable[[int], torch.Tensor]
    ) -> tuple[Images, Window, RangeKernel]:
        corners, extent, window = boxes_of(window)
        counts = extent[0] * extent[1] * self.channels + reading.SPARE
        ends = counts.cumsum()
        boxes = Images(allocate(int(ends[-1])), ends - counts, extent, self.channels, self.planar)
        places = np.array(
            (self.offsets, self.lengths, *self.sizes, *corners, *extent, boxes.offsets), np.int64
        )
        data, out, is_raw = self.data.numpy(), boxes.data.numpy(), self.lengths == 0
        copy = box_copier(self, corners, extent * is_raw, boxes) if is_raw.any() else None

        def kernel(first: int, last: int) -> None:
            if copy:
                copy(first, last)
            if (
                number := reading.read_boxes(data, places, self.channels, self.planar, out, first, last)
            ) >= 0:
                raise self.damaged(int(self.offsets[number]))

        return boxes, window, kernel
