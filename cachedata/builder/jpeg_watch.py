"""Finds the JPEG files behind a sample. A wrong or missed file costs room, since each has to be proved."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from PIL.JpegImagePlugin import JpegImageFile

from ..records.layout import Record
from ..records.transcode import with_encoded_images
from ..runtime.log import ignoring_errors
from .fingerprint.file_tracker import FileTracker

_SUFFIXES = ".jpg", ".jpeg", ".jpe", ".jfif"
#: By thread.
_watches: dict[int, "JpegWatch"] = {}
_patched: list[tuple[Any, str, Any]] = []


class JpegWatch:
    """What PIL or `cv2.imdecode` decode inside `with`, from anywhere, and the JPEG files that are opened."""

    def __enter__(self) -> None:
        #: By id: an object that was decoded, and the pieces of its file.
        self._read: dict[int, tuple[Any, list[bytes]]] = {}
        self._tracker = FileTracker(absolute=True)
        self._tracker.__enter__()
        if not _patched:
            _patch()
        _watches[threading.get_ident()] = self

    def __exit__(self, *error: object) -> None:
        _watches.pop(threading.get_ident(), None)
        while _patched and not _watches:
            setattr(*_patched.pop())
        self._tracker.__exit__(*error)

    def encoded(self, record: Record) -> Record:
        """Return the latest read's record, with the images encoded that came straight from a file."""
        return with_encoded_images(record, self._files)

    def _files(self) -> Iterator[bytes]:
        # The latest first: under `quality`, that is the one.
        heard = [b"".join(pieces) for _, pieces in reversed(self._read.values())]
        yield from heard
        for path in list(self._tracker.paths):
            with suppress(OSError):
                if path.lower().endswith(_SUFFIXES) and (file := Path(path).read_bytes()) not in heard:
                    yield file


def _note(source: Any, data: Any) -> None:
    if watch := _watches.get(threading.get_ident()):
        with ignoring_errors("noting a JPEG's bytes"):
            watch._read.setdefault(id(source), (source, []))[1].append(bytes(data))


def _patch() -> None:
    for holder, name, wrap in (
        (JpegImageFile, "load_read", _load_read),
        (sys.modules.get("cv2"), "imdecode", _imdecode),
    ):
        if (function := getattr(holder, name, None)) is not None:
            _patched.append((holder, name, function))
            setattr(holder, name, wraps(function)(wrap(function)))


def _load_read(function: Callable[..., bytes]) -> Callable[..., bytes]:
    def load_read(image: Any, *args: Any, **kwargs: Any) -> bytes:
        _note(image, data := function(image, *args, **kwargs))
        return data

    return load_read


def _imdecode(function: Callable[..., Any]) -> Callable[..., Any]:
    def imdecode(*args: Any, **kwargs: Any) -> Any:
        image = function(*args, **kwargs)
        _note(object(), args[0] if args else kwargs["buf"])
        return image

    return imdecode
