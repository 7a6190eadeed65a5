"""A cache on disk: found, or else built once however many processes ask for it."""

import errno
import os
import shutil
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from ..errors import CacheError, Damaged, warn
from ..runtime.hashing import hash_of
from ..runtime.log import ignoring_errors
from ..runtime.progress import say
from ..storage.backends.lmdb_backend import require_lmdb
from ..storage.disk import DiskStore
from ..storage.files import UNFINISHED
from ..storage.local import LocalRoot
from ..storage.locations import resolve_root
from ..storage.lock import holding
from ..storage.root import not_a_root
from ..storage.urls import Url
from ..tracing.plan import Unsplittable
from ..tracing.planner import Planner
from ..tracing.transformed_dataset import without_added_transform
from .build import build
from .fingerprint.recipe import Fingerprint
from .fingerprint.source_watch import SourceWatch
from .limited import LimitedDiskBuild
from .options import BuildResult, Options
from .probing import probe_these
from .remote.disk_build import RemoteDiskBuild
from .remote.search import RemoteSearch
from .reuse import Search

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ROOM = 16 << 20


def find_or_build(planner: Planner, options: Options, root: Path | Url) -> BuildResult:
    """Return a fitting cache from `root`, or build one there. Raises Unsplittable or CacheError."""
    if isinstance(root, Path) and LocalRoot(root).examine(root):
        raise not_a_root(root)
    fingerprint = Fingerprint(planner.sites)
    local = root if isinstance(root, Path) else resolve_root(None)
    source = fingerprint.is_folder and Path(without_added_transform(planner.sites.dataset).root).resolve()
    if source and local.resolve().is_relative_to(source):
        raise CacheError(
            f"path is inside {source}, where a cache would become a class. Pass a folder outside it."
        )
    tracker = SourceWatch(planner.sites, absolute=fingerprint.is_folder)
    search = (RemoteSearch if isinstance(root, Url) else Search)(
        local, planner, fingerprint, tracker, options
    )
    # Network clients draw the pauses between retries.
    with tracker.watching(), planner.watching(tracker), planner.monitor.fork_globals():
        built = search.find() or _build_once(planner, options, fingerprint, tracker, search)
    if isinstance(built.store, DiskStore):
        with ignoring_errors("noting what reads have left in memos"):  # The cache only fits less often.
            fingerprint.remember_memos(built.store.manifest.recipe["parts"])
    if missing := getattr(built.store.schemas, "substitutes", None):
        message = f"Some samples hold a {missing[0]}, which is not imported, so they get a substitute for it."
        warn(f"{message} Import it before wrapping the dataset.")
    return built


def _build_once(
    planner: Planner, options: Options, fingerprint: Fingerprint, tracker: SourceWatch, search: Search
) -> BuildResult:
    if options.backend in (None, "lmdb"):
        require_lmdb()
    fingerprint.leave_out_scratch()
    # The cut may yet move, but every process that wants this cache starts from the same one.
    recipe = fingerprint.parts(search.plan, planner.wary), fingerprint.cuts(search.plan)
    key: list[object] = [recipe, options.backend or "lmdb", options.compression]
    if is_remote := isinstance(options.root, Url):
        key.append(str(options.root))
    if options.max_bytes is not None:
        key.append(options.max_bytes)
    folder = search.root / (hash_of(key) + UNFINISHED)
    build_class = RemoteDiskBuild if is_remote else LimitedDiskBuild
    try:
        with holding(folder, cache(partial(say, f"waiting for another process that is building {folder}"))):
            disk_build = build_class(folder, planner, fingerprint, tracker, options)
            try:
                if found := search.find():
                    disk_build.abandon()
                    return found
                if reason := search.why_not():
                    say(reason)
                if hints := disk_build.hints:
                    planner.adopt(hints)
                    probe_these(planner, hints["probes"], options.skip)
                built = build(planner, options, disk_build.fill, disk_build.discard)
                return disk_build.publish(built, search.replaced)
            except BaseException as error:
                with suppress(OSError, CacheError):
                    if isinstance(error, Unsplittable | Damaged) or not disk_build.has_shards:
                        disk_build.abandon()
                raise
    except OSError as error:
        raise cannot_write(search.root, error) from error


def cannot_write(root: Path, error: OSError) -> CacheError:
    # LMDB reports a write that the disk cut short as an I/O error.
    cut_short = error.errno == errno.EIO and shutil.disk_usage(root).free < _NO_ROOM
    if error.errno in _FULL or cut_short or any(os.strerror(code) in str(error) for code in _FULL):
        fix = "The disk is full. Make room and run again: the finished part is kept, and the build resumes."
    elif error.errno in (errno.ENOLCK, errno.ENOSYS):
        fix = "That file system has no locks. Build on a local disk, and copy the cache's folder there."
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = "It is read-only, and no cache there fits this dataset. Pass a path that you can write to."
    else:
        fix = "Check the path and the disk, and run again: the build resumes from the finished part."
    return CacheError(f"The cache cannot be written in {root}: {error}", fix)
