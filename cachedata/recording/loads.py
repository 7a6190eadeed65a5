"""Answers from the cache the functions that read a file or decode bytes. A miss just runs the call."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import PIL
import torch
from PIL import Image, ImageFile

from ..introspect.hooks import Hook
from ..records.encode import ChangedSince, Unstorable
from .arguments import Indescribable, arrays_in, content_of, describe, is_array, is_hashable, packed, unpacked
from .context import Recording, call_site, current, unrecorded
from .results import Jpeg, Results, key_of
from .sources import Source, of_bytes, source_of

#: Other formats may keep a part of an image in a second file.
_WHOLE_IMAGES = [
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".webp",
    ".gif",
    ".ppm",
    ".pgm",
    ".pfm",
    ".exr",
    ".hdr",
    ".tif",
    ".tiff",
]


def is_worth_keeping(recording: Recording, key: bytes, source: Source, arguments: Any) -> bool:
    """Return whether a load that missed will be made again. One of an image just encoded at random won't."""
    if recording.recurring is None or (source.is_data and not arguments):
        return True
    assert recording.results is not None
    return call_site(depth=3) in recording.recurring or recording.results.store.has_seen(key)


def note_load(recording: Recording, name: str, key: bytes, source: Source, arguments: Any) -> None:
    if recording.recurring is None and (survey := recording.survey):
        survey.note_load(name, key)
        survey.has_jpegs = survey.has_jpegs or source.jpeg() is not None
        survey.note_call(call_site(depth=3), None, repr((arguments, source.is_data or key)), key, ())


def version_of(name: str) -> Any:
    return getattr(sys.modules.get(name.partition(".")[0]), "__version__", None)


def keep(
    results: Results, key: bytes, result: Any, given: list[Any], *more: Any, jpeg: Jpeg | None = None
) -> None:
    """Store a call's result, if a copy of it would be the same to the caller."""
    with suppress(Unstorable, ChangedSince):
        dense, layouts = packed(result, given)
        results.put(key, (dense, layouts, *more), sum(array.nbytes for array in arrays_in(dense)), jpeg)


def cached_load(name: str, call: Callable[[], Any], thing: Any, arguments: Any, storage: Any = None) -> Any:
    """Return the result of `call`, which reads `thing` and depends on nothing else but `arguments`."""
    recording = current()
    if recording is None or (results := recording.results) is None:
        return call()
    try:
        described = describe(arguments)
    except Indescribable:
        return call()
    if (source := _source_of(thing, results)) is None:
        return call()
    position = thing.tell() if isinstance(thing, io.IOBase) else None
    path = getattr(thing, "name", None) if position is not None else thing
    suffixes = PurePath(path).suffixes[-2:] if isinstance(path, str | os.PathLike) else None
    settings = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, torch.get_default_dtype()
    key = key_of(
        name, version_of(name), PIL.__version__, settings, source.digest, suffixes, position, described
    )
    note_load(recording, name, key, source, described)
    if (found := (storage or Values).get(recording, key)) is None:
        result = unrecorded(call)
        after = source if source.data is thing else _source_of(thing, results)
        is_kept = after is not None and after.digest == source.digest and result is not None
        is_kept = is_kept and is_worth_keeping(recording, key, source, described)
        end = None if position is None or thing.closed else thing.tell()
        is_kept = is_kept and (end is None) == (position is None)
        found = (storage or Values).put(recording, key, result, end, source if is_kept else None)
    elif position is not None:
        thing.seek(found[1])
    if recording.recurring is None and (survey := recording.survey):
        survey.made.update({content_of(array): () for array in arrays_in(found[0]) if is_hashable(array)})
    return found[0]


class Values:
    """How results are kept. Both methods return the result for the caller, and the file's position after.

    `put` is given the source only if the result is to be kept.
    """

    @staticmethod
    def get(recording: Recording, key: bytes) -> tuple[Any, int | None] | None:
        assert recording.results is not None
        found = recording.results.get(key)
        return found and (unpacked(*found[:2]), found[2])

    @staticmethod
    def put(
        recording: Recording, key: bytes, result: Any, end: int | None, source: Source | None
    ) -> tuple[Any, Any]:
        if source and recording.results is not None:
            keep(recording.results, key, result, [], end, jpeg=source.jpeg)
        return result, end


def _source_of(thing: Any, results: Results) -> Source | None:
    if type(thing) is bytes:  # Some libraries take them for a path, in which there is no null.
        return of_bytes(thing) if b"\0" in thing else source_of(os.fsdecode(thing), results)
    if is_array(thing):
        fits = is_hashable(thing) and thing.ndim == 1 and thing.dtype in (np.uint8, torch.uint8)
        return of_bytes(np.asarray(thing).tobytes()) if fits else None
    return source_of(thing, results)


def loader(name: str, takes: Callable[..., bool] | None = None, storage: Any = None, first: str = "") -> Hook:
    """Hook a function whose first argument is what it reads. `takes` is given them all, and may decline."""
    shown = name.replace(":", ".")

    def handler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = partial(original, *args, **kwargs)
        if current() is None or not (args or first in kwargs) or (takes and not takes(*args, **kwargs)):
            return call()
        others = {key: value for key, value in kwargs.items() if args or key != first}
        return cached_load(shown, call, args[0] if args else kwargs[first], (args[1:], others), storage)

    return Hook(name, handler)


def _has_no_output(*args: Any, **kwargs: Any) -> bool:
    return not any(map(is_array, (*args[1:], *(kwargs.get(name) for name in ("dst", "out")))))


def _is_whole_image(thing: Any, *args: Any, **kwargs: Any) -> bool:
    name = str(os.fspath(thing) if isinstance(thing, str | os.PathLike) else ".png").lower()
    return (
        name.endswith(tuple(_WHOLE_IMAGES)) and ".ome." not in name and _has_no_output(thing, *args, **kwargs)
    )


def _is_unmapped_array(file: Any, mmap_mode: Any, *_: Any, **__: Any) -> bool:
    is_archive = isinstance(file, str | os.PathLike) and os.fspath(file)[-4:] == ".npz"
    return mmap_mode is None and not is_archive


def _is_unmapped(*_: Any, mmap: Any = None, **__: Any) -> bool:
    return not mmap


def _is_read_whole(thing: Any, *_: Any, **__: Any) -> bool:
    return isinstance(thing, str | os.PathLike | io.BytesIO)


def _archive_member(original: Callable[..., Any], archive: Any, name: Any) -> Any:
    call, file = partial(original, archive, name), getattr(archive.zip, "fp", None)
    if current() is None or file is None:
        return call()
    file.seek(0)  # A zip file seeks before each read, and the position is a part of the key.
    return cached_load("numpy.load", call, file, (name, archive.allow_pickle, archive.max_header_size))


def _volume(original: Callable[..., Any], proxy: Any, slicer: Any) -> Any:
    call = partial(original, proxy, slicer)
    if not isinstance(proxy.file_like, str):
        return call()
    layout = proxy.shape, proxy.dtype, proxy.offset, proxy.order
    return cached_load("nibabel.load", call, proxy.file_like, (*layout, slicer))


def _torch_load(file: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any) -> bool:
    return _is_unmapped(**kwargs) and pickle_module is None


HOOKS = [
    loader("cv2:imread", _has_no_output, first="filename"),
    loader("cv2:imdecode", _has_no_output, first="buf"),
    loader("imageio.v2:imread", _is_whole_image),
    loader("imageio.v3:imread", _is_whole_image),
    loader("skimage.io:imread", _is_whole_image),
    loader("tifffile:imread", _is_whole_image),
    loader("matplotlib.image:imread", _is_whole_image),
    loader("numpy:load", _is_unmapped_array),
    loader("numpy:loadtxt", _is_read_whole),
    loader("numpy:genfromtxt", _is_read_whole),
    Hook("numpy.lib.npyio:NpzFile.__getitem__", _archive_member),
    loader("torch:load", _torch_load),
    loader("soundfile:read", _has_no_output),
    loader("torchaudio:load"),
    loader("librosa.core.audio:load"),
    Hook("nibabel.arrayproxy:ArrayProxy._get_unscaled", _volume),
]
