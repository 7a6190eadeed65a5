"""Records the calls of a live step that has no rule, so that its pixel work is batched all the same."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from ..kernels.primitives import Images
from ..kernels.runner import Runner
from ..recording.context import FEWEST_PIXELS, Recording
from ..recording.lower import Piece, lower, run
from ..recording.nodes import CHANNELS, Node, palette_of
from ..recording.pil_core import DeferredCore
from ..recording.results import Pixels
from ..records import pil
from ..records.decode import Decoder, Resolver
from ..records.layout import RecordBatch, Schema
from ..transforms.specs import PIL_MODES, InputSpec


class RecordingDecoder(Decoder):
    """Gives stand-ins for a row's large PIL images, which leave their pixels where they lie."""

    _recording: Recording
    _buffer: np.ndarray
    _start: int

    @classmethod
    def within(
        cls, recording: Recording, rows: RecordBatch, row: int, resolve: Resolver | None = None
    ) -> Decoder:
        decoder: Any = cls.of_row(rows, row, resolve)
        decoder._recording, decoder._buffer, decoder._start = recording, rows.data, int(rows.starts[row])
        return decoder

    def _mutable(self, schema: Schema) -> Any:
        if schema.tag != "pil" or schema.meta not in CHANNELS:
            return super()._mutable(schema)
        offset, height, width, nbytes = self._words[schema.word : schema.word + 4]
        if not self._recording.defers((height, width)):
            return super()._mutable(schema)
        if offset < 0:
            pixels = Pixels(data := self.decoded(schema), 0, len(data))
        else:
            pixels = Pixels(self._buffer, self._start + offset, nbytes)
        extras = self._extras(schema)
        image = _stand_in(self._recording, pixels, _model(schema.meta, extras), (width, height))
        image.info |= {
            key: copy.deepcopy(x) for key, x in image.info.items() if isinstance(x, list | dict | tuple)
        }
        return image


@lru_cache(maxsize=16)
def _model(mode: str, extras: bytes) -> Image.Image:
    """Masks mostly have one palette, which takes longer to parse than their calls take to record."""
    return pil.unpack(mode, (1, 1), np.zeros(3, np.uint8), extras)


def _stand_in(recording: Recording, pixels: Pixels, model: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return an image with the mode, the palette and the `info` of `model`."""
    node = Node.of_pixels(recording, pixels, model.mode, size)
    node.palette = palette_of(model.im) if model.mode == "P" else None
    return DeferredCore(node).image_like(model)


def is_worth_recording(images: Images, spec: InputSpec) -> bool:
    is_large = images.sizes[0] @ images.sizes[1] >= FEWEST_PIXELS * len(images)
    return spec.type == "pil" and spec.channels in (1, 3) and is_large and bool(images.sizes.all())


def stand_ins(recording: Recording, images: Images, infos: Sequence[dict[Any, Any]]) -> list[Any]:
    buffer, model, pictures = images.data.numpy(), Image.new(PIL_MODES[images.channels], (1, 1)), []
    for offset, height, width in zip(images.offsets.tolist(), *images.sizes.tolist(), strict=True):
        pixels = Pixels(buffer, offset, height * width * images.channels)
        pictures.append(_stand_in(recording, pixels, model, (width, height)))
    for picture, info in zip(pictures, infos, strict=False):
        picture.info = info
    return pictures


def computed(values: Sequence[Any], spec: InputSpec, runner: Runner) -> Images | None:
    """Run what was recorded of images with one spec. Return None if they are to be packed as they are."""
    if spec.type != "pil" or not any(type(value._im) is DeferredCore for value in values):
        return None
    pieces = [Piece.of_image(value) for value in values]
    if None in pieces or len({piece and piece.group for piece in pieces}) > 1:
        return None
    return run(lower(list(filter(None, pieces)), planar=False), runner)
