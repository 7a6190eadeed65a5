"""Resolves what `path=` or a command's argument names: a local folder or a URL."""

import os
import re
from pathlib import Path
from typing import Any

from ..errors import CacheError
from ..runtime.platform.files import user_cache_folder, with_room_for_names
from .local import LocalRoot
from .remote import RemoteRoot
from .root import CacheRoot
from .urls import Url, is_url

_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|s?ftp|file|memory):[/\\]")


def root_at(path: Any) -> CacheRoot[Any]:
    """Return the root for a path that has to exist, unless it is the default."""
    root = resolve_location(path)
    if isinstance(root, Path) and path is not None and not root.exists():
        raise CacheError(f"There is no folder {root}. Name a cache's folder, or a root that holds caches.")
    return LocalRoot(root) if isinstance(root, Path) else RemoteRoot(root)


def resolve_location(path: Any) -> Path | Url:
    return Url.of(path) if is_url(path) else resolve_root(path)


def resolve_root(path: Any) -> Path:
    """Return the absolute root for `path=`, which may be None."""
    if path is None:
        path = os.environ.get("CACHEDATA_DIR") or user_cache_folder()
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CacheError(f"path is {path!r}. Pass a folder, as a string or a Path.")
    if is_url(path):
        raise CacheError(f"The local root cannot be {Url.of(str(path))}. Set CACHEDATA_DIR to a folder.")
    if _FLATTENED_URL.match(str(path)) and not os.path.isdir(path):
        raise CacheError(
            f"path is a {str(path).partition(':')[0]}:// URL that has lost a slash, as it does in a Path. "
            "Pass it as a string."
        )
    root = with_room_for_names(Path(os.path.abspath(os.path.expanduser(path))))
    if os.path.exists(root) and not root.is_dir():
        raise CacheError(f"{root} is a file. Pass a folder, in which each cache gets a subfolder.")
    return root
