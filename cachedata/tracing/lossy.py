"""`quality=`: gives a record's photographs the pixels that they have after a trip through JPEG."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from ..records.encoded import flattened, may_be_encoded
from ..records.layout import Record, Schema
from ..records.objects import Parts
from ..records.transcode import pixels_of, with_payloads
from ..transforms import roles
from .plan import Plan

#: A map of labels may have so many values: beside other pictures, and as its sample's only one.
_LABEL_COLOURS, _LABEL_LEVELS = 256, 32
_PIXELS_COUNTED = 1 << 12
#: In a photograph, more than this share of the changes along a row are followed at once by another.
_GRAIN = 0.5
_LONGEST_SIDE = 65_500
_NO_PHOTO = (
    roles.MASK_NAMES,
    roles.MAP_NAMES,
    roles.TARGET_NAMES,
    roles.words("gt|annotation|anno|alpha|matte"),
)

_Path = tuple[Any, ...]


def degraded(record: Record, plan: Plan, quality: int) -> Record:
    """Return the record with lossy photographs. In doubt a picture stays exact: that costs only room."""
    *calls, sample = record.schema.children
    names: dict[Schema, _Path] = {}
    for node, path in _pictures(sample, (), calls, plan):
        names[node] = (*names.get(node, ()), *path)
    names = {n: path for n, path in names.items() if not any(roles.is_named(path, no) for no in _NO_PHOTO)}
    payloads = {}
    for node, path in names.items():
        if may_be_encoded(node):
            pixels = pixels_of(record, node)
            if _is_photo(pixels, len(names) == 1 or roles.is_named(path, roles.IMAGE_NAMES)):
                payloads[node.word] = flattened(node, _through_jpeg(pixels, quality)).tobytes()
    return with_payloads(record, payloads)


def _pictures(node: Schema, path: _Path, calls: list[Schema], plan: Plan) -> Iterator[tuple[Schema, _Path]]:
    """Yield each picture that is not typed as something else, with the keys and transforms on its way."""
    tag, meta, children, _ = node
    if tag == "hole":
        call = calls[meta.call]
        # What a joint transform takes does not all land where one of its results does.
        keys = () if meta.path else (*path, plan[call.meta].name.rpartition(".")[2])
        yield from _pictures(call.children[0], keys, calls, plan)
    elif tag == "pil" or (tag in ("array", "tensor") and meta[1] > 1):
        yield node, path
    elif tag == "typed":
        if meta[0] is tv_tensors.Image:
            yield children[0], path
    elif tag == "sequence" or (tag in ("mapping", "object") and meta[0] is not Parts):
        names: Any = getattr(meta, "_fields", range(len(children))) if tag == "sequence" else meta[1]
        for key, child in zip(names, children, strict=True):
            yield from _pictures(child, (*path, key), calls, plan)


def _is_photo(pixels: np.ndarray, is_the_image: bool) -> bool:
    height, width, channels = pixels.shape
    if (
        channels not in (1, 3)
        or not roles.TABLE_COLUMNS < min(height, width) <= max(height, width) <= _LONGEST_SIDE
    ):
        return False
    step = max(1, int((height * width / _PIXELS_COUNTED) ** 0.5))
    rows = pixels[::step] @ 256 ** np.arange(channels)
    # However many labels a map has, they come in regions, so one change seldom follows another.
    changes = rows[:, 1:] != rows[:, :-1]
    if np.count_nonzero(changes[:, 1:] & changes[:, :-1]) <= _GRAIN * np.count_nonzero(changes):
        return False
    return len(np.unique(rows[:, ::step])) > (_LABEL_LEVELS if is_the_image else _LABEL_COLOURS)


def _through_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    """The build hears this file being read, as it would a source's, and so stores it encoded."""
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling="4:2:0")
    return np.asarray(Image.open(file)).reshape(pixels.shape)
