"""Answers the decoding of a PIL image from the cache.

`Image.open` runs as ever, so the image has its class, its `info` and its errors. Decoding is put off only for
content that has been decoded before, so a damaged file raises where it always did.
"""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import ExifTags, Image, ImageFile

from ..errors import CacheError
from ..introspect.hooks import Hook
from ..introspect.libraries import settings
from ..runtime.platform.files import read_at
from .context import current, unrecorded
from .loads import is_worth_keeping, note_load
from .nodes import Core, Node
from .pil_core import DeferredCore, real
from .results import key_of
from .sources import Source, descriptor_of, of_bytes, source_of

#: The classes whose `load` is known, and how their files start.
_STARTS = {
    "JpegImageFile": (b"\xff\xd8",),
    "MpoImageFile": (b"\xff\xd8",),
    "PngImageFile": (b"\x89PNG",),
    "BmpImageFile": (b"BM",),
    "PpmImageFile": (b"P",),
    "TiffImageFile": (b"II", b"MM"),
    "WebPImageFile": (b"RIFF",),
}
_DECODERS = key_of([item for item in settings().items() if "Pillow" in item[0]])


def _load(original: Callable[..., Any], image: Any) -> Any:
    recording = current()
    if image._im is not None or recording is None or recording.results is None or not _is_ordinary(image):
        return original(image)
    if (source := source_of(image.fp, recording.results)) is None:
        return unrecorded(original, image)
    state = image.mode, image.size, list(image.tile), image.decoderconfig
    key = key_of(_DECODERS, source.digest, type(image).__name__, state, ImageFile.LOAD_TRUNCATED_IMAGES)
    node = Node(recording, None, None, image.mode, image.size)
    node.origin = key
    node.jpeg = source.jpeg if image.format in ("JPEG", "MPO") else None
    note_load(recording, "PIL.Image.open", key, source, ())
    if (loaded := recording.results.get(key)) is not None:
        node.become_base(key, None, True)
        if node._find() is None and not _hold_file(node, image, source, state):
            return unrecorded(original, image)
        _finish_loading(image, DeferredCore(node), *loaded)
    elif not _decode(original, image, node, source, key, is_worth_keeping(recording, key, source, ())):
        return Image.Image.load(image)
    if not recording.defers(image.size):
        image._im = real(image._im)
    return Image.Image.load(image)


def _is_ordinary(image: Any) -> bool:
    """Return whether it is the only frame of a file, or the photograph in an MPO, and has yet to be read."""
    cls = type(image)
    if cls.__name__ not in _STARTS or not cls.__module__.startswith("PIL.") or image.fp is None:
        return False
    if image.tell() or (vars(image).get("is_animated") and image.format != "MPO"):
        return False
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        return False
    return bool(image.tile) or (image.format == "WEBP" and hasattr(image, "_WebPImageFile__loaded"))


def _decode(original: Any, image: Any, node: Node, source: Source, key: bytes, is_kept: bool) -> bool:
    """Load the image, and tell the cache that it can be. Return False if it is not to be put off."""
    recording, info, fd = node.recording, dict(image.info), descriptor_of(image.fp)
    assert recording.results is not None
    chunks = len(getattr(image, "private_chunks", ()))
    start = read_at(fd, 4) if source.data is None and fd is not None else source.data or b""
    with _Duplicate(image.fp) as file:
        unrecorded(original, image)
        after = source if file is None else source_of(file, recording.results)
    later = {name: value for name, value in image.info.items() if info.get(name) is not value}
    if (
        not start.startswith(_STARTS[type(image).__name__])
        or (image.mode, image.size) != (node.mode, node.size)
        or len(getattr(image, "private_chunks", ())) != chunks
        or not all(type(k) is str and type(v) in (str, bytes, int) for k, v in later.items())
        or info.keys() - image.info.keys()
        or after is None
        or after.digest != source.digest
    ):
        return False
    node.become_base(key, image._im, is_kept)
    if is_kept:
        recording.results.put(key, (later, int(image.readonly)))
    image.im = DeferredCore(node)
    return True


class _Duplicate:
    """A second handle of an ordinary file, which outlasts the first."""

    def __init__(self, file: Any) -> None:
        self._file = None
        if (fd := descriptor_of(file)) is not None:
            raw = io.FileIO(os.dup(fd))
            raw.name = file.name
            self._file = io.BufferedReader(raw, 1)

    def __enter__(self) -> Any:
        return self._file

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    __del__ = __exit__


def _hold_file(node: Node, image: Any, source: Source, state: tuple[Any, ...]) -> bool:
    """Keep the content at hand. The cache may have only what is made from it, and the file is now closed."""
    try:
        held = _Duplicate(image.fp) if source.data is None else None
    except OSError:
        return False
    node.replay = partial(_decode_again, type(image), source, held, state, image.filename)
    return True


def _decode_again(
    cls: type, source: Source, held: _Duplicate | None, state: tuple[Any, ...], name: str, _: None
) -> Core:
    data = source.data
    if held is not None:
        data = read_at(held.__enter__().fileno(), source.size)
        if of_bytes(data).digest != source.digest:
            raise CacheError(f"{name} was overwritten while a sample was being read from it. Read it again.")
    image = cls(io.BytesIO(data or b""))
    image._mode, image._size, image.tile, image.decoderconfig = state[0], state[1], list(state[2]), state[3]
    image.load()
    return image.im


def _finish_loading(image: Any, core: DeferredCore, later_info: dict[str, Any], readonly: int) -> None:
    """Leave the image as its own `load` would."""
    image.im, image.tile, image.readonly, image.map = core, [], readonly, None
    image.info.update(later_info)
    if image.format == "PNG":
        texts = {name: value for name, value in later_info.items() if type(value) is str}
        image._text = {**image.png.im_text, **texts}
        image.png.close()
        image.png = None
    elif image.format == "WEBP":
        image._WebPImageFile__loaded = 0
    elif image.format == "TIFF":
        image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None


HOOKS = [
    Hook("PIL.ImageFile:ImageFile.load", _load),
    Hook("PIL.TiffImagePlugin:TiffImageFile.load", _load),
    Hook("PIL.WebPImagePlugin:WebPImageFile.load", _load),
]
