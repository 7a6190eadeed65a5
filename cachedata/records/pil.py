"""What a PIL image holds beside its pixels: a palette, `info` (transparency, EXIF), and other frames."""

import io
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import IFDRational

from ..errors import Damaged

_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
#: Pillow leaves a palette on the later frames of a GIF too, which are RGB.
_WITH_PALETTE = "P", "PA"


def pack_extras(image: Image.Image) -> bytes:
    """Return the palette and `info` as JSON, or b"" without any. Values of unusual types become None."""
    palette = None
    if image.palette and image.mode in _WITH_PALETTE:
        palette = [image.palette.mode, image.getpalette(image.palette.mode)]
    if not palette and not image.info:
        return b""
    return json.dumps([palette, _tagged(image.info)], separators=(",", ":")).encode()


def unpack(mode: str, size: tuple[int, int], pixels: np.ndarray, extras: bytes) -> Image.Image:
    image = Image.frombytes(mode, size, pixels.data)
    if extras:
        try:
            palette, info = json.loads(extras)
            image.info = dict(_untagged(info))
            if palette and mode in _WITH_PALETTE:
                image.putpalette(palette[1], palette[0])
        except _MALFORMED as error:
            raise Damaged(f"a stored image's palette or info cannot be read ({error})") from None
    return image


def unpack_info(extras: bytes) -> dict[Any, Any]:
    try:
        return dict(_untagged(json.loads(extras)[1])) if extras else {}
    except _MALFORMED as error:
        raise Damaged(f"a stored image's info cannot be read ({error})") from None


def file_with_frames(image: Image.Image) -> bytes | None:
    """Return the image's file, if other frames can be read from it. Raises OSError if it is out of reach.

    The image itself is not asked: to answer, a GIF seeks, which drops any edits to its pixels.
    """
    state = vars(image)
    if not state.get("is_animated", hasattr(type(image), "is_animated")):
        return None
    if (file := state.get("_fp")) is None:
        data = Path(state.get("filename", "")).read_bytes()
    else:
        try:
            position = file.tell()
        except ValueError:  # It has been closed.
            return None
        file.seek(0)
        data = file.read()
        file.seek(position)
    return data if state.get("is_animated") or getattr(open_at(data, 0), "is_animated", False) else None


def open_at(data: bytes, frame: int) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.seek(frame)
    return image


@cache
def bits_per_pixel(mode: str) -> int:
    """Return the bits that `tobytes` takes for a pixel. Raise ValueError for a mode that Pillow lacks."""
    return len(Image.new(mode, (8, 1)).tobytes())


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, IFDRational):
        return ["rational", [_tagged(value.numerator), _tagged(value.denominator)]]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", [_tagged(item) for item in value]]
    if isinstance(value, dict):
        return ["dict", [_tagged(item) for item in value.items()]]
    return None


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, content = value
    if tag == "bytes":
        return bytes.fromhex(content)
    items = [_untagged(item) for item in content]
    if tag == "rational":
        return IFDRational(*items)
    return dict(items) if tag == "dict" else tuple(items) if tag == "tuple" else items
